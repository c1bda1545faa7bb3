// What the user has chosen. All of it is kept in the address, so that a reload, Back and a link show the same.

const STATES = {
  running: { states: [RUNNING], filter: "state == running" },
  waiting: { states: [SLEEPING, IO, PREEMPTED], filter: "state != running" },
  blocked: { states: [SLEEPING, IO], filter: "state != running, state != preempted" },
  preempted: { states: [PREEMPTED], filter: "state == preempted" },
};

// Each choice is text, as in the address.
const DEFAULTS = {
  // The selection: which samples are shown.
  time: "", call: "", pid: "", tid: "", label: labels[0]?.name ?? "", value: "", state: "",
  // How they are shown. `zoom` has the keys of the boxes from the root to the one that fills the width.
  search: "", regex: "", first: facts.isInverted ? "callees" : "callers", zoom: "", show: "graph", sort: "own", function: "",
};
let view = { ...DEFAULTS };

// A time as `--time` takes it, and back.
const secondsOf = time => `${time / 1000000000n}.${String(time % 1000000000n).padStart(9, "0")}`.replace(/000$/, "");
const timeOf = text => text.split(".").reduce((whole, part) => BigInt(whole) * 1000000000n + BigInt(part.padEnd(9, "0")));
// The first and the last nanosecond of a range of cells.
const timesOf = ([first, last]) => [gridStart + BigInt(first) * BigInt(cellNs), gridStart + BigInt(last + 1) * BigInt(cellNs) - 1n];
const timeChoice = range => timesOf(range).map(secondsOf).join();

// The view's selection. A choice that the recording lacks counts as none.
function selection() {
  const call = calls.find(call => String(call.rank) === view.call);
  const isTime = hasMap && !call && /^\d+\.\d{1,9},\d+\.\d{1,9}$/.test(view.time);
  const label = labels.find(label => label.name === view.label);
  const value = view.value ? (label?.values.findIndex(([shown]) => shown === view.value) ?? -1) : -1;
  return {
    call,
    // The first and the last cell.
    range: isTime ? view.time.split(",").map(text => cellOfTime(timeOf(text))).sort((a, b) => a - b) : undefined,
    process: processes.find(([pid]) => String(pid) === view.pid),
    thread: threads.find(([, tid]) => String(tid) === view.tid),
    label: value < 0 ? undefined : { ...label, value, shown: view.value, filter: label.values[value][1] },
    state: facts.hasWaits && Object.hasOwn(STATES, view.state) ? STATES[view.state] : undefined,
  };
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  view = Object.fromEntries(Object.entries(DEFAULTS).map(([key, value]) => [key, given.get(key) ?? value]));
}

const addressOf = choices => "#" + new URLSearchParams(Object.entries(choices).filter(([key, value]) => value !== DEFAULTS[key]));

// The flags with which `report` shows the selection, or null if there are none.
function flagsOf({ call, range, process, thread, label, state }) {
  const excerpt = facts.excerpt, END = 2n ** 64n - 1n;
  const [from, to] = call ? [call.from, call.to] : range ? timesOf(range) : [0n, END];
  const ranges = (excerpt?.ranges ?? [[0n, END]])
    .map(([start, end]) => [BigInt(start) > from ? BigInt(start) : from, BigInt(end) < to ? BigInt(end) : to])
    .filter(([start, end]) => start <= end);
  if (!ranges.length || label?.filter === null) return null;
  const isWhole = ranges.length === 1 && ranges[0][0] === from && ranges[0][1] === to;
  const rank = call ? isWhole && call.rank : !range && excerpt?.call;
  const tids = new Set([thread?.[1], rank ? null : (call?.tid ?? excerpt?.tid)].filter(tid => tid != null));
  const filters = [
    process && `${facts.termPrefix}pid == ${process[0]}`,
    ...[...tids].map(tid => `${facts.termPrefix}tid == ${tid}`),
    label?.filter,
    state?.filter,
  ].filter(Boolean);
  const times = ranges.map(([start, end]) => `${start ? secondsOf(start) : ""},${end < END ? secondsOf(end) : ""}`).join(" ");
  const words = [
    ...facts.flags,
    ...(rank ? ["--call", String(rank)] : times === "," ? [] : ["--time", times]),
    ...(filters.length ? ["--filter", filters.join(", ")] : []),
  ];
  return words.map(word => (/^[\w.,:=/-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
}

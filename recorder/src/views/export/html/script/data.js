// Decodes the data that mod.rs embeds in the page.

function bytesOf(id) {
  const text = atob(byId(id).textContent), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

const facts = JSON.parse(new TextDecoder().decode(bytesOf("facts")));
const { cellNs, rows } = facts;
const { threads, processes, labels, rareName } = facts.tables;
const hasMap = !facts.whyNoMap;
const gridStart = BigInt(facts.start);

// As in folded.rs, and in `recorder_common::waits`.
const KINDS = ["user", "kernel", "inlined", "runtime", "owner", "state", "waker", "gap", "undecided"];
const [RUNNING, SLEEPING, IO, PREEMPTED] = [0, 1, 2, 3];

// A node is a box of the graph with callers first. Node 0 is the root, and each comes after its parent.
const { parents, nameOf, owners, groups, blocks, longWaits, runs, sums } = (() => {
  const bytes = bytesOf("numbers");
  let at = 0;
  const next = () => {
    let number = 0, scale = 1;
    for (; bytes[at] > 127; scale *= 128) number += (bytes[at++] - 128) * scale;
    return number + bytes[at++] * scale;
  };
  // Reads rows into an array for each column, from the index `first` on.
  const table = (Type, columnNames, first = 0) => {
    const length = first + next(), columns = columnNames.map(() => new Type(length));
    for (let row = first; row < length; row++) for (const column of columns) column[row] = next();
    return Object.fromEntries([["length", length], ...columnNames.map((name, index) => [name, columns[index]])]);
  };
  const { parents, nameOf } = table(Int32Array, ["parents", "nameOf"], 1);
  const owners = table(Int32Array, ["thread", "state", "labels"]);
  const groups = table(Int32Array, ["node", "leaf", "owner"]);
  // A block lasts from the cell `first` to `last`, either of which may be outside the map.
  const blocks = Array.from({ length: next() }, () => (
    { first: next() - 1, last: next() - 1, isInUse: next(), group: next(), samples: next(), period: next() }));
  const longWaits = table(Float64Array, ["start", "duration", "samples", "group"]);
  const runs = [];
  const sums = { group: new Int32Array(facts.sums), samples: new Float64Array(facts.sums), period: new Float64Array(facts.sums) };
  for (let index = 0; index < facts.sums; ) {
    const run = { slot: next(), start: index, end: index + next() };
    for (let group = 0; index < run.end; index++) {
      const word = next(), samples = word & 1 ? next() : 1;
      sums.group[index] = group += word >>> 2;
      sums.samples[index] = samples;
      sums.period[index] = word & 2 ? next() : samples * facts.usualPeriod;
    }
    runs.push(run);
  }
  return { parents, nameOf, owners, groups, blocks, longWaits, runs, sums };
})();

const firstChild = new Int32Array(parents.length), nextSibling = new Int32Array(parents.length);
for (let node = 1; node < parents.length; node++) {
  nextSibling[node] = firstChild[parents[node]];
  firstChild[parents[node]] = node;
}

// A short stand-in for a name in the address, which is the same in every page.
function keyOf(text) {
  let hash = 0x811c9dc5;
  for (let at = 0; at < text.length; at++) hash = Math.imul(hash ^ text.charCodeAt(at), 0x01000193);
  return (hash >>> 0).toString(36);
}

// The table's functions. One that is inlined in some places and called in others is one function.
const functions = [];
const names = (() => {
  const known = new Map();
  return facts.tables.names.map(([text, kindNumber, ...colours]) => {
    const kind = KINDS[kindNumber], isKernel = kind === "kernel", identity = (isKernel ? "[k] " : "") + text;
    const isFunction = kindNumber <= KINDS.indexOf("runtime");
    if (isFunction && !known.has(identity)) known.set(identity, functions.push({ text, identity }) - 1);
    return { text, kind, fills: colours.map(colour => `rgb(${colour})`), function: isFunction ? known.get(identity) : -1 };
  });
})();
[...names].sort((a, b) => (a.text < b.text ? -1 : +(a.text > b.text))).forEach((name, rank) => (name.rank = rank));
const functionOf = nameOf.map((name, node) => (node ? names[name].function : -1));

const calls = facts.calls.map((call, index) => (
  { ...call, slot: facts.cells + index, from: BigInt(call.start), to: BigInt(call.start) + BigInt(call.length) }));
const cellAt = ns => Math.max(0, Math.min(facts.cells - 1, Math.floor(ns / cellNs)));
const cellOfTime = time => cellAt(Number(time - gridStart));

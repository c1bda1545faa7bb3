// Figures in words, the tooltip, and what the canvases share.

const NUMBER_FORMAT = new Intl.NumberFormat("en");
const counted = (number, noun) => `${NUMBER_FORMAT.format(Math.round(number))} ${noun}${number === 1 ? "" : "s"}`;

function time(ns) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "us"]].find(([size]) => ns >= size) ?? [1, ns ? "ns" : "s"];
  return `${+(ns / size).toPrecision(ns >= 1e12 ? 5 : 3)} ${unit}`;
}

function size(bytes) {
  const [unit, name] = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"]].find(([unit]) => bytes >= unit) ?? [1, "B"];
  return `${+(bytes / unit).toPrecision(4)} ${name}`;
}

const amount = { ns: time, bytes: size, events: period => counted(period, "event") }[facts.unit];
const offset = ns => `+${(ns / 1e9).toFixed(Math.max(0, Math.ceil(9 - Math.log10(cellNs))))} s`;

const CLOCK_FORMAT = new Intl.DateTimeFormat("en",
  { hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3, hourCycle: "h23", timeZoneName: "short" });
const timeOfDay = ns => (facts.wallStart === null ? "" : ` (${CLOCK_FORMAT.format((facts.wallStart + ns) / 1e6)})`);

const describeCall = call =>
  `${call.rank}: ${call.atLeast ? "at least " : ""}${time(call.length)}, thread ${call.tid}${call.ending === "returned" ? "" : ", " + call.ending}`;

function describeSelection({ call, range, process, thread, label, state }, { total, ofState, whole }) {
  const times = call ? `call ${describeCall(call)}`
    : range && `${offset(range[0] * cellNs)} to ${offset((range[1] + 1) * cellNs)}${timeOfDay(range[0] * cellNs)}`;
  const parts = [
    facts.excerpt && !(call && call.rank === facts.excerpt.call) && facts.excerpt.text,
    times,
    process && `process ${process.join(" ")}`,
    thread && `thread ${thread[1]} ${thread[2]}`,
    label && `${label.name} = ${shortened(label.shown, 80)}`,
    state && view.state,
  ].filter(Boolean);
  const subject = parts.join("; ") || (facts.served ? "all of this time" : "the whole recording");
  const split = [
    facts.isWall && `${time(ofState[RUNNING])} running`,
    `${time(ofState[SLEEPING] + ofState[IO])} blocked`,
    `${time(ofState[PREEMPTED])} preempted`,
  ].filter(Boolean);
  const kind = facts.hasWaits ? ` (${split.join(", ")})` : facts.unit === "ns" ? " of CPU time" : "";
  const figures = whole ? `${counted(total.samples[0], "sample")}, ${amount(whole)}${kind}` : "no samples";
  return `${subject[0].toUpperCase()}${subject.slice(1)} — ${figures}`;
}

// A finger would cover a tooltip, and the same figures appear on the page when it taps.
function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines || event.pointerType === "touch";
  if (tip.hidden) return;
  tip.textContent = lines.map(line => shortened(line, 300)).join("\n");
  tip.style.left = "0";
  tip.style.left = Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24)) + "px";
  const below = event.clientY + 16;
  tip.style.top = (below + tip.offsetHeight < innerHeight ? below : Math.max(0, event.clientY - tip.offsetHeight - 8)) + "px";
}

// Shows a name, whole, where it can be copied from. `functionIndex` is -1 if it is no function's.
function showName(text, figures, functionIndex) {
  byId("name").value = text;
  byId("figures").textContent = figures;
  byId("copy").disabled = !text;
  byId("relate").disabled = functionIndex < 0;
  byId("relate").value = functions[functionIndex]?.identity ?? "";
}

// The clipboard's own interface is missing on a page that is served over plain HTTP.
function copyName() {
  const focused = document.activeElement;
  byId("name").focus({ preventScroll: true });
  byId("name").select();
  document.execCommand("copy");
  focused.focus({ preventScroll: true });
}

const DARK = matchMedia("(prefers-color-scheme: dark)");
const themed = name => getComputedStyle(document.documentElement).getPropertyValue("--" + name).trim();

// Resizes and clears a canvas. Returns its 2D context, scaled to CSS pixels.
function clear(canvas, height) {
  const scale = Math.min(devicePixelRatio, 16000 / height);
  canvas.style.height = height + "px";
  [canvas.width, canvas.height] = [canvas.clientWidth * scale, height * scale];
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = "12px ui-monospace, monospace";
  pen.textBaseline = "middle";
  return pen;
}

"use strict";
// Draws the heat map and the flame graph from the data that mod.rs embeds in the page. Text from
// the recording is shown only through textContent and the canvas, never as markup.
const byId = id => document.getElementById(id);

function bytesOf(id) {
  const text = atob(byId(id).textContent), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

const facts = JSON.parse(new TextDecoder().decode(bytesOf("facts")));
const { cellNs, rows, names } = facts;

// Decodes the LEB128 data. A `who` is twice a thread's index, plus 1 for a wait.
const { parents, nameOf, blocks, longWaits, sums } = (() => {
  const bytes = bytesOf("numbers");
  let at = 0;
  const next = () => {
    let number = 0, scale = 1;
    for (; bytes[at] > 127; scale *= 128) number += (bytes[at++] - 128) * scale;
    return number + bytes[at++] * scale;
  };
  const parents = new Int32Array(next() + 1), nameOf = new Int32Array(parents.length);
  for (let node = 1; node < parents.length; node++) [parents[node], nameOf[node]] = [next(), next()];
  // A block lasts from the cell `first` to `last`, either of which may be outside the map.
  const blocks = Array.from({ length: next() }, () => (
    { first: next() - 1, last: next() - 1, isInUse: next(), node: next(), who: next(), samples: next(), period: next() }));
  const longWaits = Array.from({ length: next() }, () => ({ start: next(), length: next(), node: next(), who: next() }));
  const room = (bytes.length - at) >> 2;
  const sums = {
    firstOfCell: new Int32Array(facts.cells + 1),
    node: new Int32Array(room), who: new Int32Array(room),
    samples: new Float64Array(room), period: new Float64Array(room),
  };
  for (let cell = 0, index = 0; cell < facts.cells; cell++) {
    for (let left = next(), node = 0; left > 0; left--, index++) {
      sums.node[index] = node += next();
      sums.who[index] = next();
      sums.samples[index] = next();
      sums.period[index] = next() * facts.periodUnit;
    }
    sums.firstOfCell[cell + 1] = index;
  }
  return { parents, nameOf, blocks, longWaits, sums };
})();

const firstChild = new Int32Array(parents.length), nextSibling = new Int32Array(parents.length);
for (let node = 1; node < parents.length; node++) {
  nextSibling[node] = firstChild[parents[node]];
  firstChild[parents[node]] = node;
}
const nameRank = new Int32Array(names.length);
[...names.keys()].sort((a, b) => (names[a][0] < names[b][0] ? -1 : 1)).forEach((name, rank) => (nameRank[name] = rank));

const view = {
  // The first and the last selected cell, or null for the whole recording.
  range: null,
  thread: -1,
  // The names of the boxes from the root to the one that fills the width.
  zoom: [],
  // Whether each name matches the search, and whether each node's stack does. Null if there is no
  // search.
  matches: null,
  // The boxes that are drawn, and how long the last redraw took.
  boxes: [],
  redrawMs: 0,
};

// Text

const count = number => Math.round(number).toLocaleString("en");
const percent = (part, whole) => (whole ? (100 * part) / whole : 0).toFixed(1) + "%";
const rgb = colour => `rgb(${colour})`;

function time(ns) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "us"]].find(([size]) => ns >= size) ?? [1, "ns"];
  return `${+(ns / size).toPrecision(3)} ${unit}`;
}

const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function size(bytes) {
  const [unit, name] = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"]].find(([unit]) => bytes >= unit) ?? [1, "B"];
  return `${+(bytes / unit).toPrecision(4)} ${name}`;
}

const amount = { ns: time, bytes: size, events: period => counted(period, "event") }[facts.unit];
const offset = ns => `+${(ns / 1e9).toFixed(Math.max(0, Math.ceil(9 - Math.log10(cellNs))))} s`;

function timeOfDay(ns) {
  if (facts.wallStart === null) return "";
  const format = { hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3, hourCycle: "h23", timeZoneName: "short" };
  return ` (${new Date((facts.wallStart + ns) / 1e6).toLocaleString("en", format)})`;
}

function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.textContent = lines.join("\n");
  tip.style.left = Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24)) + "px";
  tip.style.top = Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4) + "px";
}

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

// The heat map

const HEAT = { left: 56, top: 12, cellHeight: 4, bottom: 20 };
// There are few shades, so that the canvas can cache the parsed colours.
const SHADES = Array.from({ length: 49 }, (_, step) => `hsl(${48 - step} 90% ${90 - (52 * step) / 48}%)`);
const columns = Math.ceil(facts.cells / rows);
const cellWidth = () => (byId("heat").clientWidth - HEAT.left) / columns;
const cellAt = ns => Math.max(0, Math.min(facts.cells - 1, Math.floor(ns / cellNs)));
const cellsOfCall = call => [cellAt(call.start), cellAt(call.start + call.length)];
const isOfThread = who => view.thread < 0 || who >> 1 === view.thread;
let heat;
// For `heap`, the bytes that are in use at the end of each cell.
let usage;

function sumHeat() {
  const kind = facts.isWall ? +byId("kind").value : -1, found = view.matches?.nodes;
  const isShown = (node, who) => isOfThread(who) && (kind < 0 || (who & 1) === kind) && (!found || found[node]);
  heat = new Float64Array(facts.cells);
  for (let cell = 0; cell < facts.cells; cell++) {
    for (let index = sums.firstOfCell[cell]; index < sums.firstOfCell[cell + 1]; index++) {
      if (isShown(sums.node[index], sums.who[index])) heat[cell] += sums.period[index];
    }
  }
  usage = new Float64Array(facts.cells + 1);
  for (const { first, last, isInUse, node, who, period } of blocks) {
    if (!isShown(node, who)) continue;
    if (isInUse && first >= 0) heat[first] += period;
    usage[Math.max(first, 0)] += period;
    usage[last] -= period;
  }
  for (let cell = 1; cell < facts.cells; cell++) usage[cell] += usage[cell - 1];
  // The cells that a wait covers fully are stored as +1 at the first and -1 after the last. A
  // running sum then gives the number of such waits in each cell.
  const changes = new Int32Array(facts.cells + 1);
  for (const { start, length, node, who } of longWaits) {
    if (!isShown(node, who)) continue;
    const [first, last] = [cellAt(start), cellAt(start + length)];
    heat[first] += (first + 1) * cellNs - start;
    heat[last] += start + length - last * cellNs;
    changes[first + 1]++;
    changes[last]--;
  }
  for (let cell = 0, waiting = 0; cell < facts.cells; cell++) heat[cell] += (waiting += changes[cell]) * cellNs;
}

// Calls `draw` with one rectangle for each column that the range of cells touches.
function forEachRun([first, last], draw) {
  for (let cell = first, width = cellWidth(); cell <= last; cell += rows - (cell % rows)) {
    const length = Math.min(last + 1 - cell, rows - (cell % rows));
    draw(HEAT.left + Math.floor(cell / rows) * width, HEAT.top + (cell % rows) * HEAT.cellHeight, width, length * HEAT.cellHeight);
  }
}

function drawHeat() {
  const bottom = HEAT.top + rows * HEAT.cellHeight, pen = clear(byId("heat"), bottom + HEAT.bottom);
  const most = heat.reduce((a, b) => Math.max(a, b), 1), width = cellWidth();
  heat.forEach((period, cell) => {
    pen.fillStyle = period ? SHADES[Math.round((48 * period) / most)] : "#eee";
    forEachRun([cell, cell], (x, y, width, height) => pen.fillRect(x, y, Math.ceil(width), height));
  });
  pen.fillStyle = "#1b4fd8";
  for (const call of facts.calls.filter(call => view.thread < 0 || call.tid === facts.threads[view.thread][0])) {
    const [first, last] = cellsOfCall(call);
    forEachRun([first, last], (x, _, width) => pen.fillRect(x, bottom + 1, Math.ceil(width), 3));
    forEachRun([first, first], (x, y, width, height) => pen.fillRect(x + width / 2 - 2, y, 4, height));
  }
  if (view.range) {
    pen.fillStyle = "#fafafa99";
    [[0, view.range[0] - 1], [view.range[1] + 1, facts.cells - 1]].forEach(run => forEachRun(run, pen.fillRect.bind(pen)));
    forEachRun(view.range, pen.strokeRect.bind(pen));
  }
  pen.fillStyle = "#000";
  for (const [cell] of facts.losses) {
    forEachRun([cell, cell], (x, y, width, height) => {
      pen.fillRect(x, y, width, height);
      pen.fillText("▼", x + width / 2 - 4, 6);
    });
  }
  pen.fillStyle = "#555";
  const step = [1, 2, 5, 10, 20, 50].find(step => step * width >= 80) ?? 100;
  for (let column = 0; (columns - column) * width > 50; column += step) {
    pen.fillRect(HEAT.left + column * width, bottom, 1, 5);
    pen.fillText(column ? time(column * rows * cellNs) : "0", HEAT.left + column * width + 3, bottom + 13);
  }
  pen.textAlign = "right";
  for (let row = 0; row < rows; row += 10) {
    pen.fillText(row ? time(row * cellNs) : "0", HEAT.left - 4, HEAT.top + row * HEAT.cellHeight + 2);
  }
}

// The heap over time, on the same axis as the columns of the heat map

const USAGE = { top: 20, height: 120 };
const resident = new Float64Array(facts.cells);
facts.heap?.resident.forEach(([cell, bytes]) => resident.fill(bytes, cell));

function drawUsage() {
  const bottom = USAGE.top + USAGE.height, pen = clear(byId("usage"), bottom + 2), inUse = usage.subarray(0, facts.cells);
  const [peak, mostResident] = [inUse, resident].map(series => series.reduce((a, b) => Math.max(a, b), 0));
  const x = cell => HEAT.left + (cell * cellWidth()) / rows;
  const trace = series => {
    pen.beginPath();
    pen.moveTo(x(0), bottom);
    series.forEach((bytes, cell) => [cell, cell + 1].forEach(at => pen.lineTo(x(at), bottom - (USAGE.height * bytes) / Math.max(peak, mostResident, 1))));
  };
  trace(inUse);
  pen.lineTo(x(facts.cells), bottom);
  pen.fillStyle = "#e8913a";
  pen.fill();
  trace(resident);
  pen.strokeStyle = "#1b4fd8";
  pen.stroke();
  if (view.range) {
    pen.fillStyle = "#fafafa99";
    [[0, view.range[0]], [view.range[1] + 1, facts.cells]].forEach(([from, to]) => pen.fillRect(x(from), 0, x(to) - x(from), bottom));
  }
  const labels = [["#a85608", `heap in use, up to ${size(peak)}`], ["#1b4fd8", mostResident ? `resident, up to ${size(mostResident)}` : ""]];
  labels.reduce((left, [colour, text]) => {
    pen.fillStyle = colour;
    pen.fillText(text, left, 9);
    return left + pen.measureText(text).width + 24;
  }, HEAT.left);
}

function drawTime() {
  drawHeat();
  if (facts.heap) drawUsage();
}

const within = (value, end) => Math.max(0, Math.min(end - 1, Math.floor(value)));
const cellOnChart = event => within(((event.clientX - byId("usage").getBoundingClientRect().left - HEAT.left) * rows) / cellWidth(), facts.cells);

function cellUnder(event) {
  const area = byId("heat").getBoundingClientRect();
  const column = within((event.clientX - area.left - HEAT.left) / cellWidth(), columns);
  const row = within((event.clientY - area.top - HEAT.top) / HEAT.cellHeight, rows);
  return Math.min(column * rows + row, facts.cells - 1);
}

const describeCall = call => `#${call.rank}: ${call.atLeast ? "at least " : ""}${time(call.length)}, thread ${call.tid}${call.ending === "returned" ? "" : ", " + call.ending}`;

function describeCell(cell) {
  const calls = facts.calls.filter(call => cellsOfCall(call)[0] <= cell && cell <= cellsOfCall(call)[1]);
  return [
    `${offset(cell * cellNs)}${timeOfDay(cell * cellNs)}: ${amount(heat[cell])}`,
    ...(facts.heap ? [`${size(usage[cell])} in use then${resident[cell] ? `, and ${size(resident[cell])} resident` : ""}`] : []),
    ...facts.losses.filter(loss => Math.floor(loss[0] / rows) === Math.floor(cell / rows)).map(loss => loss[1]).slice(0, 5),
    ...calls.slice(0, 5).map(call => "Slow call " + describeCall(call)),
  ];
}

// The flame graph. A box has `name`, `period`, `waiting`, `samples` and `children()`.

const BOX_HEIGHT = 17;
const MAX_DEPTH = 900;
const newFigures = () => ({ period: new Float64Array(parents.length), waiting: new Float64Array(parents.length), samples: new Float64Array(parents.length) });
// For each node, the figures of the selected stacks that end in it.
let own;

function addOwn(node, who, samples, period) {
  if (period <= 0 || !isOfThread(who)) return;
  own.period[node] += period;
  own.samples[node] += samples;
  if (who & 1) own.waiting[node] += period;
}

function sumSelection() {
  const [first, last] = view.range ?? [0, facts.cells - 1];
  own = newFigures();
  for (let index = sums.firstOfCell[first], end = sums.firstOfCell[last + 1]; index < end; index++) {
    addOwn(sums.node[index], sums.who[index], sums.samples[index], sums.period[index]);
  }
  for (const block of blocks) {
    const isInUse = block.last > last || (block.isInUse && last >= facts.heap.lastAllocation);
    if (isInUse && (!view.range || (first <= block.first && block.first <= last))) addOwn(block.node, block.who, block.samples, block.period);
  }
  for (const { start, length, node, who } of longWaits) {
    addOwn(node, who, 1, Math.min(start + length, (last + 1) * cellNs) - Math.max(start, first * cellNs));
  }
}

function callersFirst() {
  const total = { period: own.period.slice(), waiting: own.waiting.slice(), samples: own.samples.slice() };
  for (const figure of Object.values(total)) {
    for (let node = parents.length - 1; node > 0; node--) figure[parents[node]] += figure[node];
  }
  const box = node => ({
    name: node ? nameOf[node] : -1,
    period: total.period[node], waiting: total.waiting[node], samples: total.samples[node],
    children() {
      const boxes = [];
      for (let child = firstChild[node]; child; child = nextSibling[child]) if (total.period[child]) boxes.push(box(child));
      return boxes;
    },
  });
  return box(0);
}

// Builds the inverted graph. For each stack in a box, `leaves` has the node that it ends in, and
// `callers` has the next node towards the root.
function calleesFirst() {
  const newBox = name => ({ name, period: 0, waiting: 0, samples: 0, leaves: [], callers: [], children });
  const add = (box, leaf, caller) => {
    box.period += own.period[leaf];
    box.waiting += own.waiting[leaf];
    box.samples += own.samples[leaf];
    box.leaves.push(leaf);
    box.callers.push(caller);
  };
  const byName = new Array(names.length).fill(null);
  function children() {
    const boxes = [];
    this.callers.forEach((node, index) => {
      if (!node) return;
      if (!byName[nameOf[node]]) boxes.push((byName[nameOf[node]] = newBox(nameOf[node])));
      add(byName[nameOf[node]], this.leaves[index], parents[node]);
    });
    boxes.forEach(box => (byName[box.name] = null));
    return boxes;
  }
  const root = newBox(-1);
  own.period.forEach((period, node) => period && add(root, node, node));
  return root;
}

function layOut(root) {
  const width = byId("flame").clientWidth, placed = [{ box: root, depth: 0, x: 0, width, above: null }];
  for (const name of view.zoom) {
    const above = placed.at(-1), box = above.box.children().find(box => box.name === name);
    if (!box) break;
    placed.push({ box, depth: placed.length, x: 0, width, above });
  }
  for (let next = placed.length - 1; next < placed.length; next++) {
    const above = placed[next], scale = above.width / above.box.period;
    let x = above.x;
    for (const box of above.depth < MAX_DEPTH ? above.box.children().sort((a, b) => nameRank[a.name] - nameRank[b.name]) : []) {
      if (box.period * scale >= 1) placed.push({ box, depth: above.depth + 1, x, width: box.period * scale, above });
      x += box.period * scale;
    }
  }
  return placed;
}

const labelOf = box => (box.name < 0 ? "all" : names[box.name][0]);
const fills = names.map(([, ...colours]) => colours.map(rgb));

function fillOf(box) {
  if (box.name < 0) return "#e1e1e1";
  if (view.matches?.names[box.name]) return "#f26be0";
  return fills[box.name][facts.isWall && 2 * box.waiting > box.period ? 1 : 0];
}

function shortened(text, most) {
  const back = most < 16 ? 0 : (most - 1) >> 1;
  return text.length <= most ? text : text.slice(0, most - 1 - back) + "…" + text.slice(text.length - back);
}

function drawFlame() {
  const root = byId("invert").checked ? calleesFirst() : callersFirst();
  view.boxes = layOut(root);
  const pen = clear(byId("flame"), (view.boxes.at(-1).depth + 1) * BOX_HEIGHT), letter = pen.measureText("m").width;
  for (const { box, depth, x, width } of view.boxes) {
    pen.fillStyle = fillOf(box);
    pen.fillRect(x, depth * BOX_HEIGHT, Math.max(width - 0.5, 1), BOX_HEIGHT - 1);
  }
  pen.fillStyle = "#111";
  for (const { box, depth, x, width } of view.boxes.filter(({ width }) => width > 5 * letter)) {
    pen.fillText(shortened(labelOf(box), Math.floor((width - 6) / letter)), x + 3, (depth + 0.5) * BOX_HEIGHT);
  }
  const [from, to] = view.range ? [view.range[0] * cellNs, (view.range[1] + 1) * cellNs] : [];
  const matched = view.matches && own.period.reduce((sum, period, node) => sum + period * view.matches.nodes[node], 0);
  byId("status").textContent =
    `${view.range ? `${offset(from)} to ${offset(to)}${timeOfDay(from)}` : "The whole recording"}: ` +
    (root.samples ? `${counted(root.samples, "sample")}, ${amount(root.period)}` : "no samples") +
    (view.matches ? `; ${percent(matched, root.period)} match the search` : "");
  byId("flag").textContent = view.range ? "--time " + [from, to].map(ns => ((facts.start + ns) / 1e9).toFixed(6)) : "";
}

function boxUnder(event) {
  const area = byId("flame").getBoundingClientRect(), x = event.clientX - area.left;
  const depth = Math.floor((event.clientY - area.top) / BOX_HEIGHT);
  return view.boxes.find(placed => placed.depth === depth && placed.x <= x && x < placed.x + placed.width);
}

function describeBox({ box }) {
  const waiting = facts.isWall && box.waiting ? `; ${time(box.waiting)} waiting` : "";
  return [labelOf(box), `${amount(box.period)}, ${counted(box.samples, "sample")}, ${percent(box.period, view.boxes[0].box.period)}${waiting}`];
}

// The controls

function redraw({ isHeatStale = false } = {}) {
  const began = performance.now();
  if (isHeatStale) sumHeat();
  sumSelection();
  drawTime();
  drawFlame();
  view.redrawMs = performance.now() - began;
}

function search(text) {
  if (!text) return null;
  let pattern = null;
  try {
    pattern = new RegExp(text, "i");
  } catch {
    // Not a valid regular expression, so it is matched only as plain text.
  }
  const found = names.map(([name]) => name.includes(text) || !!pattern?.test(name)), nodes = new Uint8Array(parents.length);
  for (let node = 1; node < parents.length; node++) nodes[node] = nodes[parents[node]] || found[nameOf[node]];
  return { names: found, nodes };
}

function applyControls() {
  view.thread = +byId("thread").value;
  view.matches = search(byId("search").value);
  redraw({ isHeatStale: true });
}

function reset() {
  [view.range, view.zoom, byId("thread").value, byId("call").value, byId("search").value] = [null, [], -1, -1, ""];
  applyControls();
}

function addKey(colour, meaning) {
  const key = byId("legend").appendChild(document.createElement("span")), swatch = document.createElement("span");
  [swatch.className, swatch.style.background] = ["swatch", colour];
  key.append(swatch, meaning);
}

document.title = byId("title").textContent = facts.title;
byId("caption").textContent = facts.caption;
byId("help").textContent =
  `Time runs down each column, ${time(cellNs)} to a cell; darker is more. Drag to choose a range, click a box to zoom, and press Esc to reset.` +
  (facts.heap ? " A range shows what was allocated in it and is still in use at its end." : "") +
  (facts.calls.length ? " Slow calls start at the blue dots, and are underlined." : "") + (facts.losses.length ? " ▼ and black cells mark losses." : "");
facts.legend.forEach(([colour, meaning]) => addKey(rgb(colour), meaning));
[...facts.threads.entries()].sort((a, b) => a[1][0] - b[1][0]).forEach(([index, [tid, name]]) => byId("thread").add(new Option(`${tid} ${name}`, index)));
facts.calls.forEach((call, index) => byId("call").add(new Option(describeCall(call), index)));
[byId("call-label").hidden, byId("kind-label").hidden] = [!facts.calls.length, !facts.isWall];
byId("usage").hidden = !facts.heap;
[byId("kind").value, byId("invert").checked] = [facts.isOfCalls ? -1 : 0, facts.isInverted];

// The cell at which a drag began, and how the canvas that it is on finds a cell.
let dragStart = null, cellOfDrag;
function drag(event) {
  view.range = [dragStart, cellOfDrag(event)].sort((a, b) => a - b);
  byId("call").value = -1;
  drawTime();
}
for (const [id, cellOf] of [["heat", cellUnder], ["usage", cellOnChart]]) {
  byId(id).onpointerdown = event => {
    [dragStart, cellOfDrag] = [cellOf(event), cellOf];
    drag(event);
  };
  byId(id).onpointermove = event => showTip(event, describeCell(cellOf(event)));
}
onpointermove = event => {
  if (dragStart !== null) drag(event);
};
onpointerup = event => {
  if (dragStart === null) return;
  drag(event);
  // A click on the chart shows the whole heap of that moment.
  if (cellOfDrag === cellOnChart && view.range[0] === view.range[1]) view.range[0] = 0;
  dragStart = null;
  redraw();
};
byId("flame").onpointermove = event => showTip(event, boxUnder(event) && describeBox(boxUnder(event)));
byId("flame").onclick = event => {
  let placed = boxUnder(event);
  if (!placed) return;
  for (view.zoom = []; placed.above; placed = placed.above) view.zoom.unshift(placed.box.name);
  drawFlame();
};
byId("heat").onpointerleave = byId("usage").onpointerleave = byId("flame").onpointerleave = event => showTip(event, null);
byId("thread").onchange = byId("kind").onchange = byId("search").oninput = applyControls;
byId("invert").onchange = () => {
  view.zoom = [];
  redraw();
};
byId("call").onchange = () => {
  const call = facts.calls[byId("call").value], thread = facts.threads.findIndex(([tid]) => tid === call?.tid);
  [view.range, byId("thread").value] = [call ? cellsOfCall(call) : null, thread];
  applyControls();
};
byId("reset").onclick = reset;
// A handler that returns false cancels its event, so none of these returns a condition.
onkeydown = event => {
  if (event.key === "Escape") reset();
};
onresize = () => redraw();
applyControls();

// The flame graph. A box has `name`, `period`, `waiting`, `samples`, `children()`, and `stacks()`, which
// gives for each node the period of the box's stacks that end there.

const BOX_HEIGHT = matchMedia("(pointer: coarse)").matches ? 24 : 17;
const MAX_DEPTH = 900;

const flame = {
  // The boxes that are drawn, row by row. Each is `{ box, depth, x, width, above }`.
  placed: [],
  // The one that fills the width, and the one that the keyboard is on.
  zoomed: null,
  cursor: null,
};

function callersFirst({ own, total }) {
  const newBox = node => ({
    node, name: node ? nameOf[node] : -1, period: total.period[node], waiting: total.waiting[node], samples: total.samples[node], children, stacks,
  });
  function children() {
    const boxes = [];
    for (let child = firstChild[this.node]; child; child = nextSibling[child]) if (total.period[child]) boxes.push(newBox(child));
    return boxes;
  }
  function stacks() {
    const isInside = new Uint8Array(parents.length);
    return own.period.map((period, node) => period * (isInside[node] = node === this.node || isInside[parents[node]]));
  }
  return newBox(0);
}

// For each stack in a box, `leaves` has the node that it ends in, and `callers` the next node towards the
// root. A box's stacks are a range of those, which its children divide among themselves.
function calleesFirst({ own, total }) {
  const leaves = new Int32Array(parents.length).map((_, node) => node).filter(node => own.period[node]);
  const callers = leaves.slice(), spare = [leaves.slice(), leaves.slice()], byName = new Array(names.length + 1).fill(null);
  const newBox = name => ({ name, period: 0, waiting: 0, samples: 0, start: 0, end: 0, known: null, children, stacks });
  // Stacks that have ended go into a box of their own, which is then left out.
  const nameAt = node => (node ? nameOf[node] : names.length);
  function children() {
    if (this.known) return this.known;
    const { start, end } = this, boxes = [];
    for (let index = start; index < end; index++) {
      const name = nameAt(callers[index]), leaf = leaves[index];
      if (!byName[name]) boxes.push((byName[name] = newBox(name)));
      const box = byName[name];
      box.period += own.period[leaf];
      box.waiting += own.waiting[leaf];
      box.samples += own.samples[leaf];
      box.end++;
      spare[0][index] = leaf;
      spare[1][index] = callers[index];
    }
    boxes.reduce((at, box) => {
      const count = box.end;
      box.start = box.end = at;
      return at + count;
    }, start);
    for (let index = start; index < end; index++) {
      const node = spare[1][index], to = byName[nameAt(node)].end++;
      leaves[to] = spare[0][index];
      callers[to] = parents[node];
    }
    boxes.forEach(box => (byName[box.name] = null));
    return (this.known = boxes.filter(box => box.name < names.length));
  }
  function stacks() {
    const periods = new Float64Array(parents.length);
    leaves.subarray(this.start, this.end).forEach(leaf => (periods[leaf] = own.period[leaf]));
    return periods;
  }
  return { ...newBox(-1), period: total.period[0], waiting: total.waiting[0], samples: total.samples[0], end: leaves.length };
}

const labelOf = box => (box.name < 0 ? "all" : names[box.name].text);
const keyOfBox = box => keyOf(names[box.name].kind + labelOf(box));
const pathOf = placed => (placed.above ? [...pathOf(placed.above), keyOfBox(placed.box)] : []);

// A zoom goes as far as the selection has its boxes.
function layOut(root) {
  const width = byId("flame").clientWidth, placed = [{ box: root, depth: 0, x: 0, width, above: null }];
  for (const key of view.zoom.split(".").slice(0, MAX_DEPTH)) {
    const above = placed.at(-1), box = key && above.box.children().find(box => keyOfBox(box) === key);
    if (!box) break;
    placed.push({ box, depth: placed.length, x: 0, width, above });
  }
  const zoomed = placed.at(-1), scale = width / zoomed.box.period;
  for (let next = zoomed.depth; next < placed.length && placed[next].depth < MAX_DEPTH; next++) {
    const above = placed[next], wide = above.box.children().filter(box => box.period * scale >= 1);
    let x = above.x;
    for (const box of wide.sort((a, b) => names[a.name].rank - names[b.name].rank)) {
      placed.push({ box, depth: above.depth + 1, x, width: box.period * scale, above });
      x += box.period * scale;
    }
  }
  const cursorPath = flame.cursor && pathOf(flame.cursor).join(".");
  const isCursor = it => it.depth === flame.cursor?.depth && it.box.name === flame.cursor.box.name && pathOf(it).join(".") === cursorPath;
  const isSameZoom = flame.zoomed && pathOf(flame.zoomed).join() === pathOf(zoomed).join();
  Object.assign(flame, { placed, zoomed, cursor: (isSameZoom && placed.find(isCursor)) || zoomed });
}

function fillOf(box) {
  if (box.name < 0) return "#d5d5d5";
  if (shown.matches?.ofName[box.name]) return "#f26be0";
  return names[box.name].fills[+(facts.isWall && 2 * box.waiting > box.period)];
}

function describeBox({ box }) {
  const waiting = facts.isWall && box.waiting ? `; ${time(box.waiting)} waiting` : "";
  const ofZoom = flame.zoomed.depth && box.period < flame.zoomed.box.period ? `, ${percent(box.period, flame.zoomed.box.period)} of the zoomed box` : "";
  return `${amount(box.period)}, ${counted(box.samples, "sample")}, ${percent(box.period, shown.figures.whole)} of all${ofZoom}${waiting}`;
}

function paintFlame() {
  const { placed, cursor } = flame;
  const pen = clear(byId("flame"), (placed.at(-1).depth + 1) * BOX_HEIGHT), letter = pen.measureText("m").width;
  for (const { box, depth, x, width } of placed) {
    pen.fillStyle = fillOf(box);
    pen.fillRect(x, depth * BOX_HEIGHT, Math.max(width - 0.5, 1), BOX_HEIGHT - 1);
  }
  pen.fillStyle = "#111";
  for (const { box, depth, x, width } of placed.filter(({ width }) => width > 5 * letter)) {
    pen.fillText(abbreviated(labelOf(box), Math.floor((width - 6) / letter)), x + 3, (depth + 0.5) * BOX_HEIGHT);
  }
  pen.fillStyle = themed("paper") + "66";
  pen.fillRect(0, 0, placed[0].width, flame.zoomed.depth * BOX_HEIGHT);
  if (byId("flame").matches(":focus-visible")) {
    [pen.strokeStyle, pen.lineWidth] = ["#0b2a8a", 3];
    pen.strokeRect(cursor.x + 1, cursor.depth * BOX_HEIGHT + 1, Math.max(cursor.width - 2, 1), BOX_HEIGHT - 3);
  }
  if (cursor.depth) showName(labelOf(cursor.box), describeBox(cursor), names[cursor.box.name].function);
  else showName("", "Click a box to zoom, or use the arrows, Enter and Backspace.", -1);
}

function drawFlame() {
  layOut((view.first === "callees" ? calleesFirst : callersFirst)(shown.figures));
  paintFlame();
}

function boxUnder(event) {
  const area = byId("flame").getBoundingClientRect(), x = event.clientX - area.left;
  const depth = Math.floor((event.clientY - area.top) / BOX_HEIGHT);
  return flame.placed.find(placed => placed.depth === depth && placed.x <= x && x < placed.x + placed.width);
}

function neighbour(from, key) {
  const { placed } = flame, inRow = index => (placed[index]?.depth === from.depth ? placed[index] : null);
  return {
    ArrowUp: () => from.above,
    ArrowDown: () => placed.filter(it => it.above === from).sort((a, b) => b.width - a.width)[0],
    ArrowLeft: () => inRow(placed.indexOf(from) - 1),
    ArrowRight: () => inRow(placed.indexOf(from) + 1),
  }[key]?.();
}

function listenToFlame(choose) {
  const canvas = byId("flame"), zoomTo = placed => placed && choose({ zoom: pathOf(placed).join(".") });
  canvas.onpointermove = event => {
    const placed = boxUnder(event);
    showTip(event, placed && [labelOf(placed.box), describeBox(placed)]);
  };
  canvas.onpointerleave = event => showTip(event, null);
  canvas.onclick = event => {
    zoomTo(boxUnder(event));
    showTip(event, null);
  };
  canvas.onfocus = canvas.onblur = () => {
    if (view.show !== "functions") paintFlame();
  };
  canvas.onkeydown = event => {
    if (event.altKey || event.metaKey || (event.ctrlKey && event.key !== "c")) return;
    if (event.key === "Enter") zoomTo(flame.cursor);
    else if (event.key === "Backspace") zoomTo(flame.zoomed.above);
    else if (event.key === "c") copyName();
    else if (event.key.startsWith("Arrow")) {
      flame.cursor = neighbour(flame.cursor, event.key) ?? flame.cursor;
      paintFlame();
      const y = canvas.getBoundingClientRect().top + flame.cursor.depth * BOX_HEIGHT;
      scrollBy(0, Math.min(0, y - byId("chosen").offsetHeight) + Math.max(0, y + 2 * BOX_HEIGHT - innerHeight));
    } else return;
    event.preventDefault();
  };
}

// The heat map of time, and for `heap` the chart of what is in use.

const HEAT = { left: 56, top: 12, cellHeight: Math.min(150 / rows, 12), bottom: 20 };
const USAGE = { top: 20, height: 120 };
// There are few shades, so that the canvas can cache the parsed colours. One list is for each theme.
const SHADES = [step => `hsl(${48 - step} 90% ${90 - (52 * step) / 48}%)`, step => `hsl(${step} 85% ${22 + (46 * step) / 48}%)`]
  .map(shade => Array.from({ length: 49 }, (_, step) => shade(step)));
const columns = Math.ceil(facts.cells / rows);
const cellWidth = () => (byId("heat").clientWidth - HEAT.left) / columns;
const cellsOfCall = call => [call.from, call.to].map(cellOfTime);
const resident = new Float64Array(facts.cells);
facts.heap?.resident.forEach(([cell, bytes]) => resident.fill(bytes, cell));

const map = {
  heat: null,
  usage: null,
  // The range of a drag in progress.
  dragged: null,
  // The cell of the keyboard's cursor, and the one from which Shift extends a range.
  cursor: 0,
  anchor: 0,
};

// The threads of a wall-clock profile add up to the same at all times, so its map is of running.
const mapsOnlyRunning = () => facts.isWall && !facts.isOfCalls && !shown.selected.state && !shown.matches;

function sumMap() {
  const isShown = shown.figures.isSelected.slice(), inThread = shown.matches?.inThread, onlyRunning = mapsOnlyRunning();
  for (let group = 0; group < groups.length; group++) {
    if ((inThread && !inThread[groups.node[group]]) || (onlyRunning && owners.state[groups.owner[group]] !== RUNNING)) isShown[group] = 0;
  }
  Object.assign(map, sumCells(isShown));
}

// Calls `draw` with one rectangle for each column that the range of cells touches.
function forEachRun([first, last], width, draw) {
  for (let cell = first; cell <= last; cell += rows - (cell % rows)) {
    const length = Math.min(last + 1 - cell, rows - (cell % rows));
    draw(HEAT.left + Math.floor(cell / rows) * width, HEAT.top + (cell % rows) * HEAT.cellHeight, width, length * HEAT.cellHeight);
  }
}

const markedCells = () => map.dragged ?? shown.selected.range ?? (shown.selected.call && cellsOfCall(shown.selected.call));

function drawHeat() {
  const bottom = HEAT.top + rows * HEAT.cellHeight, pen = clear(byId("heat"), bottom + HEAT.bottom);
  const most = map.heat.reduce((a, b) => Math.max(a, b), 1), width = cellWidth();
  const shades = SHADES[+DARK.matches], empty = themed("empty"), marked = markedCells(), tid = shown.selected.thread?.[1];
  map.heat.forEach((period, cell) => {
    pen.fillStyle = period ? shades[Math.round((48 * period) / most)] : empty;
    forEachRun([cell, cell], width, (x, y, width, height) => pen.fillRect(x, y, Math.ceil(width), height));
  });
  pen.fillStyle = themed("accent");
  for (const [first, last] of calls.filter(call => call.tid === (tid ?? call.tid)).map(cellsOfCall)) {
    forEachRun([first, last], width, x => pen.fillRect(x, bottom + 1, Math.ceil(width), 3));
    forEachRun([first, first], width, (x, y, width, height) => pen.fillRect(x + width / 2 - 2, y, 4, Math.min(height, 4)));
  }
  pen.strokeStyle = themed("ink");
  if (marked) {
    pen.fillStyle = themed("paper") + "b4";
    [[0, marked[0] - 1], [marked[1] + 1, facts.cells - 1]].forEach(run => forEachRun(run, width, pen.fillRect.bind(pen)));
    if (marked[1] - marked[0] < 2 * rows) forEachRun(marked, width, pen.strokeRect.bind(pen));
  }
  pen.fillStyle = themed("ink");
  for (const [cell] of facts.losses) {
    forEachRun([cell, cell], width, (x, y, width, height) => {
      pen.fillRect(x, y, width, height);
      pen.fillText("▼", x + width / 2 - 4, 6);
    });
  }
  if (byId("heat").matches(":focus-visible")) {
    [pen.strokeStyle, pen.lineWidth] = [themed("accent"), 2];
    forEachRun([map.cursor, map.cursor], width, (x, y, width, height) => pen.strokeRect(x - 2, y - 2, width + 4, height + 4));
  }
  pen.fillStyle = themed("faint");
  const step = [1, 2, 5, 10, 20, 50].find(step => step * width >= 80) ?? 100;
  for (let column = 0; (columns - column) * width > 50; column += step) {
    pen.fillRect(HEAT.left + column * width, bottom, 1, 5);
    pen.fillText(column ? time(column * rows * cellNs) : "0", HEAT.left + column * width + 3, bottom + 13);
  }
  pen.textAlign = "right";
  for (let row = 0; row < rows; row += rows / 5 < 2 ? 2 : rows / 5) {
    pen.fillText(row ? time(row * cellNs) : "0", HEAT.left - 4, HEAT.top + row * HEAT.cellHeight + 2);
  }
}

// It has the same axis as the columns of the heat map.
function drawUsage() {
  const bottom = USAGE.top + USAGE.height, pen = clear(byId("usage"), bottom + 2), inUse = map.usage.subarray(0, facts.cells);
  const [peak, mostResident] = [inUse, resident].map(series => series.reduce((a, b) => Math.max(a, b), 0));
  const width = cellWidth(), x = cell => HEAT.left + (cell * width) / rows, marked = markedCells();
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
  pen.strokeStyle = themed("accent");
  pen.stroke();
  if (marked) {
    pen.fillStyle = themed("paper") + "99";
    [[0, marked[0]], [marked[1] + 1, facts.cells]].forEach(([from, to]) => pen.fillRect(x(from), 0, x(to) - x(from), bottom));
  }
  const keys = [["heap", `heap in use, up to ${size(peak)}`], ["accent", mostResident ? `resident, up to ${size(mostResident)}` : ""]];
  keys.reduce((left, [colour, text]) => {
    pen.fillStyle = themed(colour);
    pen.fillText(text, left, 9);
    return left + pen.measureText(text).width + 24;
  }, width * columns > 400 ? HEAT.left : 0);
}

function drawMap() {
  byId("help").textContent = !hasMap ? `There is no map of time: ${facts.whyNoMap}.` : [
    `Time runs down each column, ${time(cellNs)} to a cell; ${DARK.matches ? "brighter" : "darker"} is more${mapsOnlyRunning() ? " running" : ""}.`,
    "Drag to choose a range, or use Shift and the arrows. Esc resets.",
    facts.heap && "A range shows what was allocated in it and is still in use at its end.",
    calls.length && "Slow calls start at the blue dots, and are underlined.",
    facts.losses.length && "▼ marks losses.",
  ].filter(Boolean).join(" ");
  if (!hasMap) return;
  drawHeat();
  if (facts.heap) drawUsage();
}

function describeCell(cell) {
  const inCell = calls.filter(call => cellsOfCall(call)[0] <= cell && cell <= cellsOfCall(call)[1]);
  return [
    `${offset(cell * cellNs)}${timeOfDay(cell * cellNs)}: ${amount(map.heat[cell])}`,
    ...(facts.heap ? [`${size(map.usage[cell])} in use then${resident[cell] ? `, and ${size(resident[cell])} resident` : ""}`] : []),
    ...facts.losses.filter(loss => Math.floor(loss[0] / rows) === Math.floor(cell / rows)).map(loss => loss[1]).slice(0, 5),
    ...inCell.slice(0, 5).map(call => "Slow call " + describeCall(call)),
  ];
}

const within = (value, end) => Math.max(0, Math.min(end - 1, Math.floor(value)));
const cellOnChart = event => within(((event.clientX - byId("usage").getBoundingClientRect().left - HEAT.left) * rows) / cellWidth(), facts.cells);

function cellUnder(event) {
  const area = byId("heat").getBoundingClientRect();
  const column = within((event.clientX - area.left - HEAT.left) / cellWidth(), columns);
  const row = within((event.clientY - area.top - HEAT.top) / HEAT.cellHeight, rows);
  return Math.min(column * rows + row, facts.cells - 1);
}

// `choose` changes the view.
function listenToMap(choose) {
  const ordered = (...cells) => cells.sort((a, b) => a - b);
  const chooseRange = (range, how) => choose({ time: timeChoice(range), call: "" }, how);
  for (const [canvas, cellOf] of [[byId("heat"), cellUnder], [byId("usage"), cellOnChart]]) {
    const drag = event => {
      map.dragged = ordered(map.anchor, (map.cursor = cellOf(event)));
      drawMap();
    };
    canvas.onpointerdown = event => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      map.anchor = cellOf(event);
      drag(event);
    };
    canvas.onpointermove = event => {
      if (map.dragged) drag(event);
      showTip(event, describeCell(cellOf(event)));
    };
    canvas.onpointerup = event => {
      if (!map.dragged) return;
      const [first, last] = ordered(map.anchor, cellOf(event));
      map.dragged = null;
      // A click on the chart shows the whole heap of that moment.
      chooseRange([cellOf === cellOnChart && first === last ? 0 : first, last]);
    };
    canvas.onpointercancel = () => {
      map.dragged = null;
      drawMap();
    };
    canvas.onpointerleave = event => showTip(event, null);
  }
  byId("heat").onfocus = byId("heat").onblur = drawMap;
  byId("heat").onkeydown = event => {
    const step = { ArrowUp: -1, ArrowDown: 1, ArrowLeft: -rows, ArrowRight: rows, Home: -facts.cells, End: facts.cells }[event.key];
    if (event.altKey || event.ctrlKey || event.metaKey || !(step || event.key === "Enter")) return;
    event.preventDefault();
    const top = map.cursor - (map.cursor % rows), isExtending = map.anchor !== map.cursor;
    if (!step) return chooseRange([top, Math.min(top + rows, facts.cells) - 1]);
    map.cursor = within(map.cursor + step, facts.cells);
    if (event.shiftKey) return chooseRange(ordered(map.anchor, map.cursor), isExtending ? "replaceState" : "pushState");
    map.anchor = map.cursor;
    drawMap();
  };
}

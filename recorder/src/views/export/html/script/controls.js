// Ties the controls to the view, and draws the page.

const SELECTS = ["pid", "tid", "call", "label", "value", "state"];

// Options for a list of threads, processes or values, the heaviest in all of the recording first. `keyOfOwner`
// gives an owner's index in `entries`, which are values and texts.
function heaviestFirst(entries, keyOfOwner, counts = () => true) {
  const periods = new Float64Array(entries.length);
  sumGroups({}).period.forEach((period, group) => counts(groups.owner[group]) && (periods[keyOfOwner(groups.owner[group])] += period));
  const whole = periods.reduce((sum, period) => sum + period, 0);
  return [...periods.keys()].sort((a, b) => periods[b] - periods[a]).map(key => [...entries[key], percent(periods[key], whole)]);
}

// All threads of a wall-clock profile have the same time, so they go by how much they ran.
const isBusy = owner => !facts.isWall || owners.state[owner] === RUNNING;
const withShare = ([value, text, share]) => [value, `${text} (${share}${facts.isWall ? " of running" : ""})`];

// The options of each list, as values and texts. Those of threads and values depend on another list.
const OPTIONS = {
  pid() {
    const indexes = new Map(processes.map(([pid], index) => [pid, index]));
    const entries = processes.map(([pid, name]) => [pid, `${pid} ${name}`]);
    return heaviestFirst(entries, owner => indexes.get(threads[owners.thread[owner]][0]), isBusy).map(withShare);
  },
  tid({ process }) {
    const own = new Set(threads.filter(([pid]) => pid === (process?.[0] ?? pid)).map(([, tid]) => tid));
    const entries = threads.map(([, tid, name]) => [tid, `${tid} ${name}`]);
    return heaviestFirst(entries, owner => owners.thread[owner], isBusy).filter(([tid]) => own.has(tid)).map(withShare);
  },
  call: () => calls.map(call => [call.rank, describeCall(call)]),
  label: () => labels.map(({ name }) => [name, name]),
  value() {
    const label = labels.find(({ name }) => name === view.label);
    return label ? heaviestFirst(label.values.map(([shown]) => [shown, shortened(shown, 100)]), owner => label.ofSet[owners.labels[owner]]) : [];
  },
  state: () => (facts.hasWaits ? Object.keys(STATES).slice(facts.isWall ? 0 : 2).map(state => [state, state]) : []),
};

// What each of the page's parts was last made from, so that a redraw skips those that have not changed.
const inputs = {};
function hasChanged(part, ...values) {
  const earlier = inputs[part];
  return earlier !== (inputs[part] = JSON.stringify(values));
}

function drawControls() {
  for (const id of SELECTS) {
    const select = byId(id);
    if (hasChanged(id, { tid: view.pid, value: view.label }[id])) {
      const options = OPTIONS[id](shown.selected);
      select.replaceChildren(...(id === "label" ? [] : [new Option(id === "call" ? "none" : "all", "")]));
      options.forEach(([value, text]) => select.add(new Option(text, value)));
      select.parentNode.hidden = options.length < (id === "pid" ? 2 : 1);
    }
    select.value = view[id];
    select.selectedIndex = Math.max(select.selectedIndex, 0);
  }
  if (byId("search").value !== view.search) byId("search").value = view.search;
  byId("regex").checked = !!view.regex;
  byId("invert").checked = view.first === "callees";
  const isTable = view.show === "functions";
  [byId("graph-tab").ariaPressed, byId("table-tab").ariaPressed] = [!isTable, isTable];
  byId("functions").hidden = !isTable;
  byId("flame").hidden = byId("legend").hidden = byId("invert").parentNode.hidden = byId("relate").hidden = byId("unzoom").hidden = isTable;
}

function drawStatus(searchFault) {
  const { selected, figures, matches } = shown, zoomed = view.show !== "functions" && flame.zoomed.depth ? flame.zoomed.box : null;
  const zoomText = zoomed ? `; zoomed to ${abbreviated(labelOf(zoomed), 60)}, ${percent(zoomed.period, figures.whole)} of that` : "";
  byId("status").textContent = describeSelection(selected, figures) + zoomText;
  byId("unzoom").disabled = !zoomed;
  const found = matches && sumMatches(matches, zoomed?.stacks() ?? figures.own.period);
  byId("matched").textContent = found ? describeMatches(found, zoomed?.period ?? figures.whole, zoomed ? "the zoomed box" : "the selection") : searchFault;
  byId("offer").hidden = !facts.flags;
  if (!facts.flags) return;
  const flags = flagsOf(selected);
  byId("offer-text").textContent = flags === null ? "No flags select this." : "The same samples:";
  byId("flag").textContent = flags === null ? "" : `recorder report ${flags}`.trim();
}

function redraw() {
  const began = performance.now(), owner = [view.pid, view.tid, view.label, view.value, view.state];
  let searchFault = "";
  shown.selected = selection();
  if (hasChanged("figures", view.time, view.call, owner)) shown.figures = sumSelection(shown.selected);
  try {
    shown.matches = view.search ? findMatches(view.search, !!view.regex) : null;
  } catch (error) {
    [shown.matches, searchFault] = [null, error.message];
  }
  if (hasChanged("map", owner, view.search, view.regex)) sumMap();
  drawControls();
  drawMap();
  if (view.show === "functions") drawTable();
  else drawFlame();
  drawStatus(searchFault);
  shown.redrawMs = performance.now() - began;
}

// `method` is "replaceState" for a change that Back should pass over.
function choose(changes, method = "pushState") {
  const before = addressOf(view);
  Object.assign(view, changes);
  if (addressOf(view) !== before) history[method](null, "", addressOf(view));
  redraw();
}

function reset() {
  const { first, show, sort } = view;
  choose({ ...DEFAULTS, first, show, sort });
}

function listenToControls() {
  // What a choice makes void.
  const cleared = { pid: { tid: "" }, call: { time: "", pid: "", tid: "" }, label: { value: "" } };
  for (const id of SELECTS) byId(id).onchange = () => choose({ ...cleared[id], [id]: byId(id).value });
  byId("search").oninput = () => choose({ search: byId("search").value }, view.search ? "replaceState" : "pushState");
  byId("regex").onchange = () => choose({ regex: byId("regex").checked ? "1" : "" });
  byId("invert").onchange = () => choose({ first: byId("invert").checked ? "callees" : "callers", zoom: "" });
  byId("graph-tab").onclick = () => choose({ show: "graph" });
  byId("table-tab").onclick = () => choose({ show: "functions" });
  byId("relate").onclick = () => {
    choose({ show: "functions", function: keyOf(byId("relate").value) });
    byId("copy").focus();
  };
  byId("unzoom").onclick = () => choose({ zoom: "" });
  byId("copy").onclick = copyName;
  byId("reset").onclick = reset;
  addEventListener("keydown", event => {
    if (event.key === "Escape" && event.target === byId("search") && view.search) choose({ search: "" });
    else if (event.key === "Escape" && !byId("served").contains(event.target)) reset();
    if (event.key !== "/" || event.ctrlKey || event.target.matches("input:not([type=checkbox], [readonly]), select")) return;
    event.preventDefault();
    byId("search").focus();
  });
  addEventListener("popstate", () => {
    readAddress();
    redraw();
  });
  addEventListener("resize", redraw);
  DARK.onchange = redraw;
}

document.title = byId("title").textContent = facts.title;
byId("caption").textContent = facts.caption;
for (const warning of facts.warnings) byId("warnings").appendChild(document.createElement("li")).textContent = warning;
for (const [colour, meaning] of facts.legend) {
  const key = byId("legend").appendChild(document.createElement("span")), swatch = document.createElement("span");
  [swatch.className, swatch.style.background] = ["swatch", `rgb(${colour})`];
  key.append(swatch, meaning);
}
byId("warnings").hidden = !facts.warnings.length;
byId("heat").hidden = !hasMap;
byId("usage").hidden = !hasMap || !facts.heap;
[listenToMap, listenToFlame, listenToTable].forEach(listen => listen(choose));
listenToControls();
startServed();
readAddress();
redraw();

// The table of functions, and the callers and callees of the chosen one. Own and total are the Self and
// Children of `report`: an inlined function has no time of its own, and a wait belongs to the function
// in which its thread left user space.

const ROWS_AT_ONCE = 100;
const table = { length: ROWS_AT_ONCE, own: null, total: null, lacksLeaf: null };

// For each group, whether its boxes lack the function that it counts for, as those of a rare stack can.
function groupsLackingLeaf() {
  return new Uint8Array(groups.length).map((_, group) => {
    const leaf = names[groups.leaf[group]].function;
    let node = groups.node[group];
    while (node && functionOf[node] !== leaf) node = parents[node];
    return !node;
  });
}

function sumFunctions() {
  const { ofGroup, total } = shown.figures;
  table.lacksLeaf ??= groupsLackingLeaf();
  table.own = new Float64Array(functions.length);
  table.total = sumByKey(total.period, functions.length, node => functionOf[node]);
  for (let group = 0; group < groups.length; group++) {
    const leaf = names[groups.leaf[group]].function;
    if (leaf < 0) continue;
    table.own[leaf] += ofGroup.period[group];
    if (table.lacksLeaf[group]) table.total[leaf] += ofGroup.period[group];
  }
}

// `figures` are periods, which are shown as shares of `whole`.
function newRow(index, figures, whole, letters) {
  const row = document.createElement("tr");
  for (const period of figures) {
    const cell = row.insertCell(), share = percent(period, whole);
    cell.appendChild(document.createElement("span")).textContent = period ? amount(period).replace(/ events?$/, "") + "\u2002" : "";
    cell.append(period ? share : "");
    cell.style.setProperty("--share", share);
  }
  const button = row.insertCell().appendChild(document.createElement("button")), { identity } = functions[index];
  [button.value, button.textContent, button.title] = [identity, abbreviated(identity, letters), shortened(identity, 300)];
  return row;
}

// How many letters fit in the last column of a table.
const lettersIn = id => Math.max(20, Math.floor((byId(id).parentNode.rows[0].lastElementChild.clientWidth - 12) / 7.3));

// Replaces a table's rows, and keeps the keyboard in it. Tab stops at one row, and the arrows reach the rest.
function fill(id, rowsOfTable) {
  const body = byId(id), focused = body.contains(document.activeElement) && document.activeElement.value;
  body.replaceChildren(...rowsOfTable);
  const buttons = [...body.querySelectorAll("button")], stop = buttons.find(button => button.value === focused) ?? buttons[0];
  buttons.forEach(button => (button.tabIndex = button === stop ? 0 : -1));
  if (focused !== false) (stop ?? byId("copy")).focus({ preventScroll: true });
}

function drawRelatives(chosen) {
  const keys = {
    callers: node => (functionOf[node] === chosen ? functionOf[parents[node]] : -1),
    callees: node => (functionOf[parents[node]] === chosen ? functionOf[node] : -1),
  };
  for (const [id, keyOfNode] of Object.entries(keys)) {
    const periods = chosen < 0 ? [] : sumByKey(shown.figures.total.period, functions.length, keyOfNode);
    const heaviest = [...periods.keys()].filter(index => periods[index]).sort((a, b) => periods[b] - periods[a]);
    const letters = lettersIn(id);
    fill(id, heaviest.slice(0, ROWS_AT_ONCE).map(index => newRow(index, [periods[index]], table.total[chosen], letters)));
  }
}

function drawTable() {
  sumFunctions();
  const { own, total } = table, { whole } = shown.figures;
  const orders = {
    own: (a, b) => own[b] - own[a] || total[b] - total[a],
    total: (a, b) => total[b] - total[a] || own[b] - own[a],
    name: (a, b) => (functions[a].text < functions[b].text ? -1 : 1),
  };
  const sort = Object.hasOwn(orders, view.sort) ? view.sort : "own";
  const listed = [...functions.keys()].filter(index => total[index] && (shown.matches?.matches(functions[index].text) ?? true)).sort(orders[sort]);
  const chosen = view.function ? functions.findIndex(({ identity }) => keyOf(identity) === view.function) : -1;
  byId("relatives").hidden = chosen < 0;
  const letters = lettersIn("rows");
  fill("rows", listed.slice(0, table.length).map(index => {
    const row = newRow(index, [own[index], total[index]], whole, letters);
    if (index === chosen) row.setAttribute("aria-current", "true");
    return row;
  }));
  for (const key in orders) byId("sort-" + key).parentNode.ariaSort = key !== sort ? null : key === "name" ? "ascending" : "descending";
  byId("more").hidden = listed.length <= table.length;
  byId("more").textContent = `Show more of the other ${counted(listed.length - table.length, "function")}`;
  byId("rare").hidden = rareName === null;
  drawRelatives(chosen);
  if (chosen < 0) return showName("", "Choose a function to see its callers and callees.", -1);
  const [ownText, totalText] = [own, total].map(periods => `${amount(periods[chosen])} (${percent(periods[chosen], whole)})`);
  showName(functions[chosen].text, `Own ${ownText}, total ${totalText}. The shares of its callers and callees are of that total, and overlap under recursion.`, chosen);
}

function listenToTable(choose) {
  for (const sort of ["own", "total", "name"]) byId("sort-" + sort).onclick = () => choose({ sort });
  for (const id of ["rows", "callers", "callees"]) {
    byId(id).onclick = event => {
      const button = event.target.closest("tr")?.querySelector("button");
      if (button) choose({ function: keyOf(button.value) });
    };
    byId(id).onkeydown = event => {
      const row = event.target.closest("tr"), next = { ArrowDown: row.nextSibling, ArrowUp: row.previousSibling }[event.key];
      if (!next) return;
      event.preventDefault();
      next.querySelector("button").focus();
    };
  }
  byId("more").onclick = () => {
    table.length *= 3;
    drawTable();
  };
}

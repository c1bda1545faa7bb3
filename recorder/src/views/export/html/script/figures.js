// Adds up the samples of a selection, and finds those that a search matches.

const newFigures = length => ({ period: new Float64Array(length), waiting: new Float64Array(length), samples: new Float64Array(length) });

// For each group, whether its thread, labels and state are selected.
function selectedGroups({ process, thread, label, state }) {
  const isSelected = new Uint8Array(owners.length).map((_, owner) => {
    const [pid, tid] = threads[owners.thread[owner]];
    return (!process || pid === process[0]) && (!thread || tid === thread[1]) &&
      (!label || label.ofSet[owners.labels[owner]] === label.value) && (!state || state.states.includes(owners.state[owner]));
  });
  const result = new Uint8Array(groups.length);
  for (let group = 0; group < groups.length; group++) result[group] = isSelected[groups.owner[group]];
  return result;
}

// The samples and the period of each group in a call, in a range of cells, or in all of them.
function sumGroups({ call, range }) {
  const samples = new Float64Array(groups.length), period = new Float64Array(groups.length);
  const [first, last] = call ? [call.slot, call.slot] : (range ?? [0, facts.cells - 1]);
  for (const { slot, start, end } of runs) {
    if (slot < first || slot > last) continue;
    for (let index = start; index < end; index++) {
      samples[sums.group[index]] += sums.samples[index];
      period[sums.group[index]] += sums.period[index];
    }
  }
  if (call) return { samples, period };
  for (const block of blocks) {
    const isInUse = block.last > last || (block.isInUse && last >= facts.heap.lastAllocation);
    if (!isInUse || (range && (block.first < first || block.first > last))) continue;
    samples[block.group] += block.samples;
    period[block.group] += block.period;
  }
  const from = first * cellNs, to = (last + 1) * cellNs - 1;
  for (let wait = 0; wait < longWaits.length; wait++) {
    const start = longWaits.start[wait], inside = Math.min(start + longWaits.duration[wait], to) - Math.max(start, from);
    if (inside <= 0) continue;
    // Of a wait's parts, the first one that is in the range counts as its sample.
    samples[longWaits.group[wait]] += longWaits.samples[wait] || +(start <= from);
    period[longWaits.group[wait]] += inside;
  }
  return { samples, period };
}

// The figures of a selection. `own` has those of the stacks that end in each node, and `total` those
// that pass through it.
function sumSelection(selected) {
  const isSelected = selectedGroups(selected), ofGroup = sumGroups(selected);
  const own = newFigures(parents.length), ofState = [0, 0, 0, 0];
  for (let group = 0; group < groups.length; group++) {
    if (!isSelected[group]) ofGroup.period[group] = ofGroup.samples[group] = 0;
    const node = groups.node[group], state = owners.state[groups.owner[group]], period = ofGroup.period[group];
    own.period[node] += period;
    own.samples[node] += ofGroup.samples[group];
    if (state !== RUNNING) own.waiting[node] += period;
    ofState[state] += period;
  }
  const total = { period: own.period.slice(), waiting: own.waiting.slice(), samples: own.samples.slice() };
  for (const figure of Object.values(total)) {
    for (let node = parents.length - 1; node > 0; node--) figure[parents[node]] += figure[node];
  }
  return { isSelected, ofGroup, own, total, ofState, whole: total.period[0] };
}

// Adds up the nodes' totals by a key below `keys`, or -1 for none. A key that recurs in a stack counts once.
function sumByKey(totals, keys, keyOfNode) {
  const sums = new Float64Array(keys), open = new Int32Array(keys);
  for (let node = firstChild[0]; node; ) {
    const key = keyOfNode(node);
    if (key >= 0 && open[key]++ === 0) sums[key] += totals[node];
    if (firstChild[node] && totals[node]) {
      node = firstChild[node];
      continue;
    }
    for (; node; node = parents[node]) {
      if (keyOfNode(node) >= 0) open[keyOfNode(node)]--;
      if (nextSibling[node]) break;
    }
    node = nextSibling[node];
  }
  return sums;
}

// Whether each name matches the search, and whether each node's stack does in the thread's frames and in
// a waker's. Throws if a regular expression is not valid.
function findMatches(text, isRegex) {
  // The table has `[k]` before the names of the kernel.
  const matches = matcher(text.replace(/^\[k\] (?=.)/, ""), isRegex), ofName = names.map(name => matches(name.text));
  const inThread = new Uint8Array(parents.length), inWaker = new Uint8Array(parents.length);
  for (let node = 1; node < parents.length; node++) {
    const isMatch = ofName[nameOf[node]], isWaker = names[nameOf[node]].kind === "waker";
    inThread[node] = inThread[parents[node]] || (isMatch && !isWaker);
    inWaker[node] = inWaker[parents[node]] || (isMatch && isWaker);
  }
  return { matches, ofName, inThread, inWaker };
}

// What `describeMatches` takes, for the stacks whose periods are in `own`, by their last nodes.
function sumMatches({ ofName, inThread, inWaker }, own) {
  const found = { names: new Map(), weight: 0, ofWakers: 0, unseen: 0 }, totals = own.slice();
  for (let node = parents.length - 1; node > 0; node--) {
    totals[parents[node]] += totals[node];
    if (inThread[node]) found.weight += own[node];
    else if (nameOf[node] === rareName) found.unseen += own[node];
    if (inWaker[node]) found.ofWakers += own[node];
  }
  // Names with the same text are listed as one.
  const texts = new Map(), keyOfName = names.map(({ text, kind }, name) => {
    if (!ofName[name] || kind === "waker") return -1;
    return texts.get(text) ?? texts.set(text, texts.size).size - 1;
  });
  const byText = sumByKey(totals, texts.size, node => keyOfName[nameOf[node]]);
  texts.forEach((key, text) => byText[key] && found.names.set(text, byText[key]));
  return found;
}

// The period in each cell of the groups that are shown, and for `heap` the bytes in use at its end.
function sumCells(isShown) {
  const heat = new Float64Array(facts.cells), usage = new Float64Array(facts.cells + 1);
  for (const { slot, start, end } of runs) {
    if (slot >= facts.cells) continue;
    let sum = 0;
    for (let index = start; index < end; index++) sum += isShown[sums.group[index]] * sums.period[index];
    heat[slot] += sum;
  }
  for (const { first, last, isInUse, period } of blocks.filter(block => isShown[block.group])) {
    if (isInUse && first >= 0) heat[first] += period;
    usage[Math.max(first, 0)] += period;
    usage[last] -= period;
  }
  for (let cell = 1; cell < facts.cells; cell++) usage[cell] += usage[cell - 1];
  // The cells that a wait covers fully are stored as +1 at the first and -1 after the last. A
  // running sum then gives the number of such waits in each cell.
  const changes = new Int32Array(facts.cells + 1);
  for (let wait = 0; wait < longWaits.length; wait++) {
    if (!isShown[longWaits.group[wait]]) continue;
    const start = longWaits.start[wait], end = start + longWaits.duration[wait], first = cellAt(start), last = cellAt(end);
    heat[first] += (first + 1) * cellNs - start;
    heat[last] += end - last * cellNs;
    changes[first + 1]++;
    changes[last]--;
  }
  for (let cell = 0, waiting = 0; cell < facts.cells; cell++) heat[cell] += (waiting += changes[cell]) * cellNs;
  return { heat, usage };
}

// What is on the screen: the selection, its figures, and the search's matches or null.
const shown = { selected: null, figures: null, matches: null, redrawMs: 0 };

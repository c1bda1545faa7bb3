// The SVG's zoom and search. Both are kept in the address, so that a reload, Back and a link show the same.

// Each box is followed by its callees. Its `start` and `weight` are percentages of the whole.
const boxes = [...byId("frames").children].map(element => {
  const rect = element.querySelector("rect"), number = attribute => parseFloat(rect.getAttribute(attribute));
  return {
    element, rect, label: element.querySelector("text"), y: number("y"), start: number("x"), weight: number("width"),
    name: element.dataset.name ?? element.firstChild.textContent.replace(/ \([^(]*$/, ""),
    hidden: +(element.dataset.hidden ?? 0), isWaker: element.classList.contains("waker"),
  };
});
boxes.reduce((path, box, index) => {
  while (path.length && path.at(-1).y >= box.y) path.pop().end = index;
  box.end = boxes.length;
  path.push(box);
  return path;
}, []);

const LETTER_WIDTH = 7.3;
// The index of the box that fills the width.
let zoom = 0;
const isCaller = index => index < zoom && zoom < boxes[index].end;
const isInside = index => zoom <= index && index < boxes[zoom].end;

function draw() {
  const top = boxes[zoom], pixels = (document.documentElement.getBoundingClientRect().width * 0.98) / 100;
  boxes.forEach((box, index) => {
    box.element.style.display = isCaller(index) || isInside(index) ? "" : "none";
    box.element.classList.toggle("caller", isCaller(index));
    if (box.element.style.display) return;
    const [x, width] = isCaller(index) ? [0, 100] : [box.start - top.start, box.weight].map(it => (100 * it) / top.weight);
    box.rect.setAttribute("x", x + "%");
    box.rect.setAttribute("width", width + "%");
    const letters = Math.floor((width * pixels - 6) / LETTER_WIDTH);
    if (letters < 3 && !box.label) return;
    box.label ??= box.element.appendChild(document.createElementNS(box.rect.namespaceURI, "text"));
    Object.entries({ x: x + "%", y: box.y + 12, dx: 3 }).forEach(pair => box.label.setAttribute(...pair));
    box.label.textContent = letters < 3 ? "" : abbreviated(box.name, letters);
  });
  byId("name").value = zoom ? top.name : "";
  byId("unzoom").disabled = !zoom;
}

function search() {
  const text = byId("search").value, found = { names: new Map(), weight: 0, ofWakers: 0, unseen: 0 };
  let matches = () => false, fault = "";
  try {
    if (text) matches = matcher(text, byId("regex").checked);
  } catch (error) {
    fault = error.message;
  }
  // For the thread's frames, a waker's, and each name: the end of the latest box that was counted.
  const counted = { weight: 0, ofWakers: 0, names: new Map() };
  boxes.forEach((box, index) => {
    const isMatch = index > 0 && matches(box.name);
    box.element.classList.toggle("match", isMatch);
    if (!isCaller(index) && !isInside(index)) return;
    const weight = Math.min(box.weight, boxes[zoom].weight), figure = box.isWaker ? "ofWakers" : "weight";
    if (isMatch && index >= counted[figure]) {
      found[figure] += weight;
      counted[figure] = box.end;
    }
    if (isMatch && !box.isWaker && index >= (counted.names.get(box.name) ?? 0)) {
      found.names.set(box.name, weight + (found.names.get(box.name) ?? 0));
      counted.names.set(box.name, box.end);
    }
    if (isInside(index) && index >= counted.weight && !box.isWaker) found.unseen += box.hidden;
  });
  const result = text && describeMatches(found, boxes[zoom].weight, zoom ? "the zoomed box" : "the graph");
  byId("matched").textContent = byId("matched").title = fault || result;
}

function readAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  zoom = /^\d+$/.test(state.get("zoom")) && boxes[+state.get("zoom")] ? +state.get("zoom") : 0;
  byId("search").value = state.get("search") ?? "";
  byId("regex").checked = state.has("regex");
  draw();
  search();
}

function writeAddress(method) {
  const state = { zoom, search: byId("search").value, regex: +byId("regex").checked };
  history[method](null, "", "#" + new URLSearchParams(Object.entries(state).filter(([, value]) => value)));
}

function zoomTo(index) {
  if (index === zoom) return;
  zoom = index;
  writeAddress("pushState");
  readAddress();
}

byId("frames").onclick = event => {
  const index = boxes.findIndex(box => box.element === event.target.parentNode);
  if (index >= 0) zoomTo(index);
};
byId("unzoom").onclick = () => zoomTo(0);
byId("search").oninput = byId("regex").onchange = () => {
  writeAddress("replaceState");
  search();
};
byId("name").onfocus = () => byId("name").select();
addEventListener("keydown", event => {
  if (event.key === "Escape") zoomTo(0);
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").focus();
});
addEventListener("popstate", readAddress);
addEventListener("resize", draw);
document.title = byId("title").textContent;
// As an image it has a fixed width, and as a document that of the window.
Object.assign(document.documentElement.style, { width: "100%", minWidth: "900px" });
readAddress();

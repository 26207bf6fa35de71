// The view of the graph, which follows the chosen kernel, and keeps its place when boxes come and go.

const graphFrame = one("#graph");
const graphCanvas = one(".canvas", graphFrame);
/** Text is easy to read at the first, and can just be read at the second. */
const [LEGIBLE_SCALE, LEAST_SCALE] = [0.8, 0.55];
let drawn = [];
/** The centre and size of each box that is drawn, and the size of the whole. */
let places = new Map();
let extent;

const graphZoom = d3
  .zoom()
  .scaleExtent([0.002, 3])
  .on("zoom", ({ transform: { x, y, k } }) => {
    graphCanvas.style.transform = `translate(${x}px, ${y}px) scale(${k})`;
  });
const moveGraph = zoomable(graphFrame, graphZoom, fitGraph);

const fittingScale = () => Math.min(graphFrame.clientWidth / extent.width, graphFrame.clientHeight / extent.height, 1);

function fitGraph() {
  moveGraph("scaleTo", fittingScale());
  moveGraph("translateTo", extent.width / 2, extent.height / 2);
}

function layOut() {
  drawn = drawnBoxes();
  const homeOf = (index) => data.homes[kernelOf(boxes[index])];
  const inOrder = [...boxes.keys()].sort((a, b) => homeOf(a) - homeOf(b));
  const shown = [...new Set(inOrder.map((index) => drawn[index]))].filter(Boolean);
  for (const box of all(".fold", graphCanvas)) box.remove();
  graphCanvas.append(...shown.filter((box) => box.layers));
  boxes.forEach((box, index) => (box.hidden = drawn[index] !== box));

  const edges = data.edges.map((ends) => ends.map((end) => drawn[end])).filter(([a, b]) => a && b && a !== b);
  ({ places, extent } = arrange(graphCanvas, shown, edges, { nodesep: 16, ranksep: 22, marginx: 16, marginy: 16 }));
}

function onScreen(box) {
  const { x, y } = places.get(box);
  return d3.zoomTransform(graphFrame).apply([x, y]);
}

function isInView(box) {
  if (!places.has(box)) return false;
  const [x, y] = onScreen(box);
  const { k } = d3.zoomTransform(graphFrame);
  const { width, height } = places.get(box);
  const fits = (at, size, room) => Math.abs(at - room / 2) + (size * k) / 2 <= room / 2;
  return fits(x, width, graphFrame.clientWidth) && fits(y, height, graphFrame.clientHeight);
}

const focalPoint = () =>
  isInView(drawn[chosen]) ? onScreen(drawn[chosen]) : [graphFrame.clientWidth / 2, graphFrame.clientHeight / 2];

/** Lays out again, and leaves whatever was nearest to `point` where it was. */
function layOutAround(point = focalPoint()) {
  const distance = ({ at }) => Math.hypot(at[0] - point[0], at[1] - point[1]);
  const before = drawn.flatMap((box, index) => (box ? [{ index, at: onScreen(box) }] : []));
  layOut();
  const [anchor] = before.filter(({ index }) => drawn[index]).sort((a, b) => distance(a) - distance(b));
  const { x, y } = places.get(drawn[anchor.index]);
  moveGraph("translateTo", x, y, anchor.at);
}

/** As nearly as it can without leaving the frame half empty. */
function centreOn({ x, y }) {
  const { k } = d3.zoomTransform(graphFrame);
  const within = (at, size, room) => (size < room ? size / 2 : Math.min(Math.max(at, room / 2), size - room / 2));
  moveGraph("translateTo", within(x, extent.width, graphFrame.clientWidth / k), within(y, extent.height, graphFrame.clientHeight / k));
}

function startGraph() {
  const running = data.names.length - data.firstRunning;
  showFixed.checked = boxes.length <= 12 || !running;
  showFixed.disabled = !running;
  fold.checked = running > 24;
  fold.parentNode.hidden = !data.layers.length;
  closeLayers();
  layOut();
  graphFrame.style.setProperty("--content-height", `${extent.height}px`);
  if (fittingScale() >= LEAST_SCALE) return fitGraph();
  moveGraph("scaleTo", Math.min(Math.max(graphFrame.clientWidth / extent.width, LEGIBLE_SCALE), 1));
  centreOn(places.get(drawn[chosen]) ?? { x: 0, y: 0 });
}

onChoice((kernel, origin) => {
  if (!drawn.length) startGraph();
  if (graphFrame.contains(origin ?? null)) return;
  if (drawn[kernel] !== boxes[kernel]) {
    showFixed.checked ||= kernel < data.firstRunning;
    openLayers.add(layerOf.get(kernel));
    layOutAround();
  }
  const { k } = d3.zoomTransform(graphFrame);
  if (k >= LEAST_SCALE && isInView(boxes[kernel])) return;
  moveGraph("scaleTo", Math.max(k, LEGIBLE_SCALE));
  centreOn(places.get(boxes[kernel]));
});

showFixed.addEventListener("change", () => layOutAround());
fold.addEventListener("change", () => {
  closeLayers();
  layOutAround();
});
graphFrame.addEventListener("click", ({ target }) => {
  const box = target.closest(".fold");
  if (!box) return;
  for (const layer of box.layers) openLayers.add(layer);
  layOutAround(onScreen(box));
});

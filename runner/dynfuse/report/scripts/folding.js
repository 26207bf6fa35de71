// Which of the graph's boxes are drawn. Repeated layers that lie closed, one after another, make a single box.

const boxes = all("#graph .box");
const showFixed = one("#show-fixed");
const fold = one("#fold");
const layerOf = new Map(data.layers.flat().flatMap((layer) => layer.map((kernel) => [kernel, layer])));
const openLayers = new Set();

function closeLayers() {
  openLayers.clear();
  for (const [first] of data.layers) openLayers.add(first);
  openLayers.add(layerOf.get(chosen));
}

function duration(microseconds) {
  const [scale, unit] = microseconds >= 1e6 ? [1e6, "s"] : microseconds >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${Number((microseconds / scale).toPrecision(3))} ${unit}`;
}

function foldBox(layers, stretch) {
  const kernels = layers.flat().filter((kernel) => kernel >= data.firstRunning);
  const time = kernels.reduce((sum, kernel) => sum + data.times[kernel], 0);
  const box = one("#fold-box").content.firstElementChild.cloneNode(true);
  const texts = [
    `${layers.length} of ${stretch.length} identical layers`,
    `from ${one("b", boxes[kernels[0]]).textContent}`,
    `${kernels.length} ${kernels.length === 1 ? "kernel" : "kernels"}${time ? `, ${duration(time)}` : ""}`,
  ];
  texts.forEach((text, line) => (box.children[line].textContent = text));
  return Object.assign(box, { layers });
}

/** For each box, the one that is drawn for it: itself, a new box for its fold, or none. */
function drawnBoxes() {
  const folds = new Map();
  for (const stretch of fold.checked ? data.layers : []) {
    const runs = [[]];
    for (const layer of stretch) openLayers.has(layer) ? runs.push([]) : runs.at(-1).push(layer);
    for (const layers of runs.filter((run) => run.length)) {
      const box = foldBox(layers, stretch);
      for (const layer of layers) folds.set(layer, box);
    }
  }
  const isHidden = (box) => box.matches(".fixed") && !showFixed.checked;
  return boxes.map((box) => (isHidden(box) ? null : (folds.get(layerOf.get(kernelOf(box))) ?? box)));
}

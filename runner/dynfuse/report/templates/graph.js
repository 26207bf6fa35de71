// The graph. Dagre lays out each kernel's operators, and then the kernels and the tensors between them.

const CHARACTER = 7.3;
const LINE = 22;
// Beyond these a layout takes too long and shows too little, so only a part is drawn.
const MOST_KERNELS = 120;
const MOST_OPERATORS = 60;
const MOST_READS = 24;
// A tensor with more readers, such as a mask, is drawn beside each: its long edges would hide the rest.
const MOST_READERS = 4;

const operators = new Map(report.operators.map((each) => [each.name, each]));
const buffers = new Map(report.buffers.map((each) => [each.name, each]));
const pane = document.getElementById("graph");
const showPrepare = document.getElementById("show-prepare");
const zoom = document.getElementById("zoom");
const drawn = new Map();

const isFixed = (buffer) => ["constant", "persistent", "prepare_only"].includes(buffer.lifetime);
const typeOf = (buffer) => `${buffer.dtype}[${buffer.shape.join(", ")}]`;
const widthOf = (...lines) => Math.max(...lines.map((line) => line.length)) * CHARACTER + 20;

function svg(parent, tag, attributes = {}, text = "") {
  const element = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function html(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

function newGraph(settings) {
  return new dagre.graphlib.Graph().setGraph(settings).setDefaultEdgeLabel(() => ({}));
}

function drawEdges(parent, graph) {
  for (const edge of graph.edges()) {
    const points = graph.edge(edge).points;
    const curves = points.slice(1, -1).map((point, index) => {
      const next = points[index + 2];
      return `Q${point.x},${point.y} ${(point.x + next.x) / 2},${(point.y + next.y) / 2}`;
    });
    const [first, last] = [points[0], points.at(-1)];
    svg(parent, "path", { class: "edge", d: `M${first.x},${first.y}${curves.join("")}L${last.x},${last.y}` });
  }
}

function drawBox(parent, node, className, radius) {
  const transform = `translate(${node.x - node.width / 2},${node.y - node.height / 2})`;
  const group = svg(parent, "g", { class: className, transform });
  svg(group, "rect", { width: node.width, height: node.height, rx: radius });
  return group;
}

function layOutOperators(kernel) {
  const graph = newGraph({ rankdir: "LR", nodesep: 8, ranksep: 20, edgesep: 6 });
  const members = kernel.operators.map((name) => operators.get(name)).filter(Boolean);
  const add = (id, label, title) => graph.setNode(id, { label, title, width: widthOf(label), height: LINE });
  if (!members.length || members.length > MOST_OPERATORS) {
    add("all", members.length ? `${members.length} operators` : "packing", "");
  } else {
    const writers = new Map(members.flatMap((each, id) => each.outputs.map((name) => [name, `n${id}`])));
    members.forEach((each, id) => add(`n${id}`, each.op, each.name));
    members.forEach((each, id) => {
      for (const name of each.inputs) if (writers.has(name)) graph.setEdge(writers.get(name), `n${id}`);
    });
  }
  dagre.layout(graph);
  if (graph.graph().width > 520) dagre.layout(graph.setGraph({ ...graph.graph(), rankdir: "TB", ranksep: 16 }));
  return graph;
}

function layOut(kernels) {
  const graph = newGraph({ nodesep: 24, ranksep: 22, marginx: 16, marginy: 16 });
  const readers = new Map();
  for (const name of kernels.flatMap((kernel) => kernel.reads)) readers.set(name, (readers.get(name) ?? 0) + 1);
  const tensorNode = (name, reader = "") => {
    const id = JSON.stringify([name, readers.get(name) > MOST_READERS ? reader : ""]);
    const buffer = buffers.get(name);
    const label = `${shortened(name, 28)} ${typeOf(buffer)}`;
    graph.setNode(id, { item: buffer, label, width: widthOf(label), height: LINE });
    return id;
  };
  for (const kernel of kernels) {
    const id = `kernel ${kernel.name}`;
    const inside = layOutOperators(kernel);
    const label = `${shortened(kernel.name, 32)}${kernel.time_us ? ` · ${duration(kernel.time_us)}` : ""}`;
    const width = Math.max(widthOf(label), inside.graph().width + 20);
    graph.setNode(id, { item: kernel, label, inside, width, height: inside.graph().height + LINE + 12 });
    const reads = kernel.reads.filter((name) => showPrepare.checked || !isFixed(buffers.get(name)));
    for (const name of reads.slice(0, MOST_READS)) graph.setEdge(tensorNode(name, id), id);
    for (const name of kernel.writes) graph.setEdge(id, tensorNode(name));
  }
  dagre.layout(graph);
  return graph;
}

function drawNode(parent, node) {
  const { item, inside } = node;
  const tone = inside ? (report.departure?.kernel === item.name ? "failed" : item.stage) : item.memory;
  const group = drawBox(parent, node, `item ${inside ? "group" : "tensor"} ${tone}`, inside ? 6 : LINE / 2);
  svg(group, "text", { class: "caption", x: node.width / 2, y: LINE / 2 + (inside ? 2 : 0) }, node.label);
  svg(group, "title", {}, [item.name, ...item.boundaries].join("\n"));
  if (inside) {
    const inner = svg(group, "g", { transform: `translate(${(node.width - inside.graph().width) / 2},${LINE + 4})` });
    drawEdges(inner, inside);
    for (const member of inside.nodes().map((id) => inside.node(id))) {
      const box = drawBox(inner, member, "operator", 4);
      svg(box, "text", { x: member.width / 2, y: LINE / 2 }, member.label);
      svg(box, "title", {}, member.title);
    }
  }
  group.setAttribute("tabindex", 0);
  for (const event of ["click", "focus"]) group.addEventListener(event, () => select(item));
  drawn.set(item, group);
}

/** `around` is the kernel to include if not all can be drawn. */
function drawGraph(around) {
  const all = report.kernels.filter((kernel) => showPrepare.checked || kernel.stage === "run");
  const start = Math.max(Math.min(all.indexOf(around) - MOST_KERNELS / 2, all.length - MOST_KERNELS), 0);
  const graph = layOut(all.slice(start, start + MOST_KERNELS));
  pane.replaceChildren();
  drawn.clear();
  if (all.length > MOST_KERNELS) {
    html(pane, "p", `Kernels ${start + 1} to ${start + MOST_KERNELS} of ${all.length}. Click a chart to see others.`);
  }
  if (!all.length) return;
  const root = svg(pane, "svg", { viewBox: `0 0 ${graph.graph().width} ${graph.graph().height}` });
  const arrow = { id: "arrow", markerWidth: 6, markerHeight: 6, refX: 6, refY: 3, orient: "auto" };
  svg(svg(root, "marker", arrow), "path", { d: "M0,0L6,3L0,6z" });
  drawEdges(root, graph);
  for (const id of graph.nodes()) drawNode(root, graph.node(id));
  zoom.value = Math.max(Math.min(Math.floor(((pane.clientWidth - 20) / graph.graph().width) * 20) / 20, 1), 0.7);
  applyZoom();
}

function applyZoom() {
  const root = pane.querySelector("svg");
  root?.setAttribute("width", root.viewBox.baseVal.width * zoom.value);
}

function kernelFacts(kernel) {
  const rate = (amount) => (amount / kernel.time_us) * 1e6;
  return {
    Schedule: [`${kernel.schedule}; ${kernel.stage} stage; ${kernel.origin} configuration`],
    Speed: kernel.time_us
      ? [`${duration(kernel.time_us)}; ${bytes(rate(kernel.bytes_moved))}/s; ${flops(rate(kernel.flops))}`]
      : [],
    Boundaries: kernel.boundaries,
    Operators: kernel.operators.map((name) => (operators.has(name) ? `${operators.get(name).op}: ${name}` : name)),
    Reads: kernel.reads,
    Writes: kernel.writes,
  };
}

function tensorFacts(buffer) {
  return {
    Type: [`${typeOf(buffer)}, ${bytes(buffer.bytes)}`],
    Memory: [`${buffer.memory}: ${buffer.lifetime.replace("_", " ")}`],
    Boundary: buffer.boundaries,
  };
}

function select(item) {
  pane.querySelector(".selected")?.classList.remove("selected");
  drawn.get(item)?.classList.add("selected");
  const details = document.getElementById("details");
  details.replaceChildren();
  html(details, "h3", item.name);
  if (item.source_file) {
    html(details, "button", "Show the source").addEventListener("click", () => {
      const source = document.getElementById(item.source_file);
      source.open = source.parentNode.open = true;
      source.scrollIntoView();
    });
  }
  const list = html(details, "dl");
  for (const [heading, lines] of Object.entries(item.source_file ? kernelFacts(item) : tensorFacts(item))) {
    if (lines.length) html(list, "dt", heading);
    for (const line of lines) html(list, "dd", line);
  }
}

/** Selects a kernel, and scrolls the graph to it. */
function reveal(kernel) {
  showPrepare.checked ||= kernel.stage === "prepare";
  if (!drawn.has(kernel)) drawGraph(kernel);
  select(kernel);
  const [box, frame] = [drawn.get(kernel).getBoundingClientRect(), pane.getBoundingClientRect()];
  pane.scrollBy(box.x - frame.x + (box.width - frame.width) / 2, box.y - frame.y + (box.height - frame.height) / 2);
}

zoom.addEventListener("input", applyZoom);
showPrepare.addEventListener("change", () => drawGraph());
showPrepare.checked = report.kernels.length <= 6 && report.buffers.length <= 16;
reveal(
  report.kernels.find((kernel) => kernel.name === report.departure?.kernel) ??
    report.kernels.find((kernel) => kernel.stage === "run") ??
    report.kernels[0],
);

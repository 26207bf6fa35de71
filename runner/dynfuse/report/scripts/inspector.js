// The chosen kernel's facts and source: beside the page if there is room, and else in a sheet at its foot.

const inspector = one("#inspector");
const kernelFacts = all("template.kernel-facts");
const hasRoom = matchMedia("(min-width: 1000px)");

/** Operators that would make too large a diagram are only listed. */
const MOST_OPERATORS = 40;

function drawOperators() {
  const diagram = one(".diagram", inspector);
  if (!diagram || !inspector.open) return;
  const operators = all(".box", diagram);
  const edges = data.operatorEdges[chosen].map((ends) => ends.map((end) => operators[end]));
  const room = diagram.parentNode.clientWidth;
  for (const rankdir of operators.length > MOST_OPERATORS ? [] : ["LR", "TB"]) {
    const { width, height } = arrange(diagram, operators, edges, { rankdir, nodesep: 6, ranksep: 14 }).extent;
    if (width <= room) return void Object.assign(diagram.style, { width: `${width}px`, height: `${height}px` });
  }
  one("svg", diagram).replaceChildren();
  diagram.classList.add("listed");
}

function showChosen(kernel, origin) {
  const hadFocus = one("dl", inspector).contains(document.activeElement);
  one("h2", inspector).textContent = data.names[kernel];
  one("dl", inspector).replaceChildren(kernelFacts[kernel].content.cloneNode(true));
  one("#source").textContent = data.sources.kernels[kernel].map((line) => data.sources.lines[line]).join("\n");
  Prism.highlightElement(one("#source"));
  for (const pane of all(".scrolling", inspector)) pane.scrollTop = 0;
  if (hadFocus) one("dl", inspector).focus();
  if (origin) inspector.open = true;
  drawOperators();
}

let viewLeft;

/** Enter takes the keyboard from a view to the panel, and Escape takes it back. */
function enterPanelFrom(view) {
  view.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.target !== view) return;
    viewLeft = view;
    inspector.open = true;
    one("dl", inspector).focus({ preventScroll: true });
  });
}

inspector.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape" || !viewLeft) return;
  inspector.open = hasRoom.matches;
  viewLeft.focus();
});

onChoice(showChosen);
inspector.addEventListener("toggle", () => showChosen(chosen));

inspector.open = hasRoom.matches || location.hash !== "";
hasRoom.addEventListener("change", () => (inspector.open = hasRoom.matches));

// Places the boxes of a diagram with dagre, and draws its edges.

/** Dagre recurses along paths, so a longer diagram is laid out in pieces, one below another. */
const MOST_BOXES_AT_ONCE = 1000;

function edgePath(points) {
  const curves = points.slice(1, -1).map((point, index) => {
    const next = points[index + 2];
    return `Q${point.x},${point.y} ${(point.x + next.x) / 2},${(point.y + next.y) / 2}`;
  });
  return `M${points[0].x},${points[0].y}${curves.join("")}L${points.at(-1).x},${points.at(-1).y}`;
}

function laidOut(boxes, edges, spacing) {
  const ids = new Map(boxes.map((box, id) => [box, `box${id}`]));
  const graph = new dagre.graphlib.Graph().setGraph({ edgesep: 10, ...spacing });
  for (const [box, id] of ids) graph.setNode(id, { box, width: box.offsetWidth, height: box.offsetHeight });
  for (const [from, to] of edges) if (ids.has(from) && ids.has(to)) graph.setEdge(ids.get(from), ids.get(to), {});
  dagre.layout(graph);
  return graph;
}

/** An edge is a pair of boxes. `spacing` is as dagre takes it. */
function arrange(diagram, boxes, edges, spacing) {
  const places = new Map();
  const routes = [];
  const extent = { width: 0, height: 0 };
  for (let start = 0; start < boxes.length; start += MOST_BOXES_AT_ONCE) {
    const graph = laidOut(boxes.slice(start, start + MOST_BOXES_AT_ONCE), edges, spacing);
    const lowered = (point) => ({ ...point, y: point.y + extent.height, piece: start });
    for (const node of graph.nodes().map((id) => graph.node(id))) places.set(node.box, lowered(node));
    routes.push(...graph.edges().map((edge) => graph.edge(edge).points.map(lowered)));
    extent.width = Math.max(extent.width, graph.graph().width);
    extent.height += graph.graph().height;
  }
  for (const [from, to] of edges.map((ends) => ends.map((box) => places.get(box)))) {
    if (from.piece === to.piece) continue;
    routes.push([{ x: from.x, y: from.y + from.height / 2 }, { x: to.x, y: to.y - to.height / 2 }]);
  }

  for (const [box, { x, y, width, height }] of places) {
    Object.assign(box.style, { left: `${x - width / 2}px`, top: `${y - height / 2}px` });
  }
  d3.select(diagram).select("svg").selectChildren("path").data(routes).join("path").attr("d", edgePath);
  return { places, extent };
}

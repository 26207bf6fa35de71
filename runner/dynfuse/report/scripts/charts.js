// The charts by kernel order, which stretch along it, and follow the chosen kernel.

const runningCount = data.names.length - data.firstRunning;
/** The most room that one kernel is given. */
const WIDEST_KERNEL = 160;

function followOrder(plot) {
  const canvas = one(".canvas", plot);
  const ends = all(".ends span", plot.parentNode);
  const behaviour = d3
    .zoom()
    .scaleExtent([1, Math.max((runningCount * WIDEST_KERNEL) / plot.clientWidth, 1)])
    // The wheel scrolls the page, unless Ctrl or a pinch asks for a zoom.
    .filter((event) => (event.type === "wheel" ? event.ctrlKey : !event.button))
    .constrain((transform, frame) => d3.zoom().constrain()(transform, frame, frame))
    .on("zoom", ({ transform: { x, k } }) => {
      const start = -x / plot.clientWidth;
      Object.assign(canvas.style, { left: `${-100 * start}%`, width: `${100 * k}%` });
      const shown = [Math.floor((start / k) * runningCount) + 1, Math.ceil(((start + 1) / k) * runningCount - 1e-6)];
      ends.forEach((end, side) => (end.textContent = `kernel ${data.firstRunning + shown[side]}`));
    });
  const move = zoomable(plot, behaviour, () => move("scaleTo", 1));

  onChoice((kernel) => {
    if (kernel < data.firstRunning) return;
    const middle = ((kernel - data.firstRunning + 0.5) / runningCount) * plot.clientWidth;
    const at = d3.zoomTransform(plot).applyX(middle);
    if (at < 0 || at > plot.clientWidth) move("translateTo", middle, 0);
  });
}

all(".by-order").forEach(followOrder);
onChoice((kernel) => one("#pool-cursor")?.style.setProperty("--at", kernel - data.firstRunning));

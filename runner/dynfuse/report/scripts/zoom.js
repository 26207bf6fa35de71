// Panning and zooming a frame: by pointer through d3-zoom, by its section's buttons, and by keys.

const PAN_PIXELS = 80;

/** Returns `move(method, ...values)`, which calls a method of `behaviour` on the frame. */
function zoomable(frame, behaviour, fit) {
  const selection = d3.select(frame).call(behaviour.clickDistance(4).duration(0));
  const move = (method, ...values) => behaviour[method](selection, ...values);
  const zooms = { "+": () => move("scaleBy", 1.5), "=": () => move("scaleBy", 1.5), "-": () => move("scaleBy", 1 / 1.5), 0: fit };
  const pans = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

  for (const button of all("[data-zoom]", frame.closest("section"))) {
    button.addEventListener("click", zooms[button.dataset.zoom]);
  }
  frame.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey) return;
    if (event.shiftKey && pans[event.key]) {
      move("translateBy", ...pans[event.key].map((sign) => (sign * PAN_PIXELS) / d3.zoomTransform(frame).k));
    } else if (zooms[event.key]) {
      zooms[event.key]();
    } else {
      return;
    }
    event.preventDefault();
  });
  // d3-zoom cancels the press that would give the frame the keyboard.
  frame.addEventListener("pointerdown", () => frame.focus({ preventScroll: true, focusVisible: false }));
  return move;
}

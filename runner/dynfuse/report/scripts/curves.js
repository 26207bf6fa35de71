// Reads out a curve's values under the pointer, or where the arrow keys lead.

function readOut(plot) {
  const readings = JSON.parse(plot.dataset.readings);
  const cursor = one(".reading", plot);
  let current = readings.length - 1;

  function show(index) {
    current = Math.min(Math.max(index, 0), readings.length - 1);
    const [position, text] = readings[current];
    cursor.hidden = false;
    cursor.style.left = `${position}%`;
    cursor.classList.toggle("late", position > 50);
    one("output", cursor).textContent = text;
  }

  plot.addEventListener("pointermove", ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    const distances = readings.map(([position]) => Math.abs(position - (100 * (clientX - left)) / width));
    show(distances.indexOf(Math.min(...distances)));
  });
  plot.addEventListener("keydown", (event) => {
    const index = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: readings.length }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    show(index);
  });
  plot.addEventListener("focus", () => show(current));
  for (const type of ["pointerleave", "blur"]) plot.addEventListener(type, () => (cursor.hidden = true));
}

all("[data-readings]").forEach(readOut);

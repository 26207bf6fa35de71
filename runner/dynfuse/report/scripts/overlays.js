// Pointing at a sweep's point, in the table or in a chart, picks it out in all of them.

const pointedLabel = Object.assign(document.createElement("div"), { id: "pointed", hidden: true });
document.body.append(pointedLabel);

function pickOut({ target, clientX, clientY }) {
  const mark = target.closest?.("[data-run]");
  for (const each of all(".is-pointed")) each.classList.remove("is-pointed");
  pointedLabel.hidden = !(mark?.dataset.label && clientX);
  if (!mark) return;
  for (const each of all(`[data-run="${mark.dataset.run}"]`, mark.closest(".sweep"))) each.classList.add("is-pointed");
  pointedLabel.textContent = mark.dataset.label;
  const left = Math.min(clientX + 12, document.documentElement.clientWidth - pointedLabel.offsetWidth);
  Object.assign(pointedLabel.style, { left: `${left}px`, top: `${clientY + 14}px` });
}

for (const type of ["pointerover", "focusin"]) document.addEventListener(type, pickOut);

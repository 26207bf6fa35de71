// Tables that sort by a column. A table's `data-sorts` selects what moves: its rows, or bodies of several.

const collator = new Intl.Collator("en", { numeric: true });

function compareValues(first, second) {
  const difference = first - second;
  return Number.isNaN(difference) ? collator.compare(first, second) : difference;
}

function sortBy(heading) {
  const table = heading.closest("table");
  const wasDescending = heading.ariaSort ? heading.ariaSort === "descending" : !heading.matches(".largest-first");
  const sign = wasDescending ? 1 : -1;
  for (const each of heading.parentNode.cells) each.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";

  const items = all(table.dataset.sorts, table);
  const entries = items.map((item) => {
    const cell = all("td", item)[heading.cellIndex];
    return { item, value: cell.dataset.value ?? cell.textContent };
  });
  // Empty cells come last in either order.
  entries.sort((a, b) => !a.value - !b.value || sign * compareValues(a.value, b.value));
  items[0].parentNode.append(...entries.map((entry) => entry.item));
  table.closest(".scrolling")?.scrollTo({ top: 0 });
}

for (const heading of all("[data-sorts] th")) heading.addEventListener("click", () => sortBy(heading));

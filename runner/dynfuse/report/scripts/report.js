// Gives each view its arrow keys, keeps the chosen row in sight, and makes the first choice.

const kernelTable = one("#table");
const kernelsIn = (elements) => elements.map(kernelOf);
const fromPosition = (first) => [...data.names.keys()].slice(first);

chooseWithArrows(graphFrame, () => fromPosition(showFixed.checked ? 0 : data.firstRunning));
chooseWithArrows(kernelTable, () => kernelsIn(all("tbody tr", kernelTable).filter((row) => row.checkVisibility())));
for (const plot of all(".by-order")) chooseWithArrows(plot, () => fromPosition(data.firstRunning));
for (const plot of all("#roofline")) {
  chooseWithArrows(plot, () => kernelsIn(all(".point", plot).sort((a, b) => a.offsetLeft - b.offsetLeft)));
}
all("#graph, #table, #roofline, .by-order").forEach(enterPanelFrom);

// Only the table scrolls, where `scrollIntoView` would move the page too.
onChoice((kernel) => {
  const row = one(`[data-kernel="${kernel}"]`, kernelTable);
  const highest = row.offsetTop - one("thead", kernelTable).offsetHeight;
  const lowest = row.offsetTop + row.offsetHeight - kernelTable.clientHeight;
  if (kernelTable.scrollTop < lowest || kernelTable.scrollTop > highest) kernelTable.scrollTop = (lowest + highest) / 2;
});

chooseFromAddress();

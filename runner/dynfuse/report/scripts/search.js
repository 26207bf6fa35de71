// Finds kernels by their names, tensors and operators. The table keeps the matches, and other views dim the rest.

const searchForm = one("#search");
const searchBox = one("input", searchForm);
const lowered = (terms) => terms.map((term) => term.toLowerCase());
const searchTerms = data.terms.map((groups) => groups.map(lowered));
/** A match unfolds its layer, so the search waits for a pause in the typing. */
const PAUSE_MILLISECONDS = 200;
let pendingSearch = null;
let matches = [];

/** Lower is better: a name as typed, in another case, and then in part. Within each: the kernel's own name if it is whole,
 * the run stage, and what a kernel computes before what it reads. */
function rankOf(kernel, typed) {
  const query = typed.toLowerCase();
  const ways = [
    [data.terms[kernel], (term) => term === typed],
    [searchTerms[kernel], (term) => term === query],
    [searchTerms[kernel], (term) => term.includes(query)],
  ];
  const way = ways.findIndex(([groups, fits]) => groups.flat().some(fits));
  if (way < 0) return Infinity;
  const [[own], fits] = ways[way];
  const isNamed = own[0].toLowerCase() === query && fits(own[0]);
  return 5 * way + (isNamed ? 0 : (own.some(fits) ? 1 : 2) + (kernel < data.firstRunning ? 2 : 0));
}

function showMatch(position) {
  const status = one("output", searchForm);
  status.value = searchBox.value.trim() && "no match";
  if (!matches.length) return;
  chooseByKey(matches[position % matches.length]);
  status.value = `${matches.indexOf(chosen) + 1} of ${matches.length}`;
}

function search() {
  pendingSearch = null;
  const query = searchBox.value.trim();
  const ranks = data.names.map((_, kernel) => (query ? rankOf(kernel, query) : Infinity));
  matches = [...ranks.keys()].filter((kernel) => ranks[kernel] < Infinity).sort((a, b) => ranks[a] - ranks[b]);
  for (const element of all("#kernels [data-kernel]")) {
    element.classList.toggle("unmatched", query !== "" && ranks[kernelOf(element)] === Infinity);
  }
  showMatch(0);
}

searchBox.addEventListener("input", () => {
  clearTimeout(pendingSearch);
  pendingSearch = setTimeout(search, PAUSE_MILLISECONDS);
});

searchForm.addEventListener("submit", (event) => {
  event.preventDefault();
  clearTimeout(pendingSearch);
  if (pendingSearch) search();
  else showMatch(matches.indexOf(chosen) + 1);
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === searchBox) return;
  event.preventDefault();
  searchBox.focus();
});

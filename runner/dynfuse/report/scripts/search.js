// Finds kernels by their names, tensors and operators. The table keeps the matches, and other views dim the rest.

const searchForm = one("#search");
const searchBox = one("input", searchForm);
const lowered = (terms) => terms.map((term) => term.toLowerCase());
const searchTerms = data.terms.map((groups) => groups.map(lowered));
/** A match unfolds its layer, so the search waits for a pause in the typing. */
const PAUSE_MILLISECONDS = 200;
let pendingSearch = null;
let matches = [];

/** Lower is better: a whole name before a part, what a kernel computes before what it reads, and runs first. */
function rankOf(kernel, query) {
  const [own, others] = searchTerms[kernel];
  if (own[0] === query) return 0;
  const hasPart = (terms) => terms.some((term) => term.includes(query));
  const ways = [own.includes(query), others.includes(query), hasPart(own), hasPart(others)];
  if (!ways.includes(true)) return Infinity;
  return 1 + ways.indexOf(true) + (kernel < data.firstRunning ? ways.length : 0);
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
  const query = searchBox.value.trim().toLowerCase();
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

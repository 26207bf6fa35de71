// The chosen kernel, which every view marks and the URL keeps. A kernel is known by its position in the plan.

const data = JSON.parse(one("#data").textContent);
const followers = [];
let chosen;
let pendingAddress;

const kernelOf = (element) => Number(element.dataset.kernel ?? element.dataset.beside);

/** `follow` is given the kernel, and the element that it was chosen by, if any. */
const onChoice = (follow) => followers.push(follow);

function mark(kernel, origin) {
  chosen = kernel;
  for (const element of all("[aria-current]")) element.ariaCurrent = null;
  for (const element of all(`[data-kernel="${kernel}"]`)) element.ariaCurrent = "true";
  for (const follow of followers) follow(kernel, origin);
}

const addressOf = (kernel) => `#${new URLSearchParams({ kernel: data.names[kernel] })}`;

/** A click is a step in the browser's history. */
function choose(kernel, origin) {
  clearTimeout(pendingAddress);
  if (location.hash !== addressOf(kernel)) history.pushState(null, "", addressOf(kernel));
  mark(kernel, origin);
}

/** A key is not. It may be held down, and browsers limit how often the address may change. */
function chooseByKey(kernel) {
  clearTimeout(pendingAddress);
  pendingAddress = setTimeout(() => history.replaceState(null, "", addressOf(kernel)), 100);
  mark(kernel);
}

function chooseFromAddress() {
  const named = data.names.indexOf(new URLSearchParams(location.hash.slice(1)).get("kernel"));
  mark(named < 0 ? data.opening : named);
}

/** Lets the arrow keys move through a view's kernels. `listed` gives those in its order. */
function chooseWithArrows(view, listed) {
  view.addEventListener("keydown", (event) => {
    const kernels = listed();
    const at = kernels.indexOf(chosen);
    const steps = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1, PageDown: 10, PageUp: -10 };
    const next = { Home: 0, End: kernels.length - 1 }[event.key] ?? at + steps[event.key];
    if (Number.isNaN(next) || !kernels.length || event.shiftKey || event.altKey) return;
    event.preventDefault();
    chooseByKey(kernels[Math.min(Math.max(next, 0), kernels.length - 1)]);
  });
}

addEventListener("hashchange", chooseFromAddress);
addEventListener("click", (event) => {
  const origin = event.target.closest("[data-kernel], [data-beside]");
  if (!origin || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  choose(kernelOf(origin), origin);
});

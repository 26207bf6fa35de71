// What every page shares: finding elements, the theme, and the button that copies the command.

const one = (selector, parent = document) => parent.querySelector(selector);
const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];

document.body.classList.add("is-read");

one("#theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});

one("#copy")?.addEventListener("click", async ({ target }) => {
  // Where a browser withholds the clipboard, the command is at least selected.
  getSelection().selectAllChildren(one("#command"));
  await navigator.clipboard?.writeText(one("#command").textContent);
  target.textContent = navigator.clipboard ? "Copied" : "Selected";
});

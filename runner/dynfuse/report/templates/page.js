// What every page shares: the theme, units, and charts that follow the theme.
"use strict";

const redraws = [];
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => redraws.forEach((redraw) => redraw()));
document.getElementById("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
  style.colorScheme = isDark ? "light" : "dark";
  redraws.forEach((redraw) => redraw());
});

/** A canvas cannot use the style sheet's variables, so they are read through an element. */
function colour(name) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${name})`;
  const value = getComputedStyle(probe).color;
  probe.remove();
  return value;
}

function scaled(value, units) {
  const step = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), units.length - 1);
  return `${Number((value / 1000 ** step).toPrecision(3))} ${units[step]}`;
}

const duration = (microseconds) => scaled(microseconds, ["µs", "ms", "s"]);
const bytes = (count) => scaled(count, ["B", "kB", "MB", "GB", "TB"]);
const flops = (rate) => `${scaled(rate, ["", "k", "M", "G", "T", "P"])}FLOP/s`;
const shortened = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);

function chart(id, configure) {
  const draw = () => {
    Chart.getChart(id)?.destroy();
    Object.assign(Chart.defaults, {
      animation: false,
      maintainAspectRatio: false,
      color: colour("muted"),
      borderColor: colour("line"),
    });
    Chart.defaults.datasets.bar.maxBarThickness = 48;
    Object.assign(Chart.defaults.plugins.legend.labels, { boxWidth: 10, boxHeight: 10 });
    new Chart(id, configure());
  };
  redraws.push(draw);
  draw();
}

// The report's charts. Each is of the run stage, and a click on a kernel shows it in the graph.

const running = report.kernels.filter((kernel) => kernel.stage === "run");
const names = running.map((kernel) => kernel.name);
const kernelAxis = { grid: { display: false }, ticks: { callback: (index) => shortened(names[index], 18) } };

function showInGraph(kernel) {
  if (!kernel) return;
  reveal(kernel);
  pane.scrollIntoView({ block: "nearest" });
}

const byKernel = {
  interaction: { mode: "index", intersect: false },
  onClick: (_, [element]) => showInGraph(running[element?.index]),
};

chart("times", () => ({
  type: "bar",
  data: { labels: names, datasets: [{ data: running.map((kernel) => kernel.time_us), backgroundColor: colour("run") }] },
  options: {
    ...byKernel,
    scales: { x: kernelAxis, y: { ticks: { callback: duration } } },
    plugins: {
      legend: { display: false },
      tooltip: { callbacks: { label: (item) => `${duration(item.raw)}, ${running[item.dataIndex].schedule}` } },
    },
  },
}));

chart("roofline", () => {
  const points = running
    .filter((kernel) => kernel.time_us && kernel.flops && kernel.bytes_moved)
    .map((kernel) => ({ x: kernel.flops / kernel.bytes_moved, y: (kernel.flops / kernel.time_us) * 1e6, kernel }));
  const ceilings = report.device.ceilings;
  const bandwidth = ceilings?.bytes_per_second;
  const peaks = [
    ["f32", ceilings?.f32_flops, "auxiliary"],
    ["tensor cores", ceilings?.tensor_flops, "prepare"],
  ].filter(([, peak]) => peak);
  const intensities = [1, ...points.map((point) => point.x), ...peaks.map(([, peak]) => peak / bandwidth)];
  const [min, max] = [Math.min(...intensities) / 4, Math.max(...intensities) * 4];
  const rates = [...points.map((point) => point.y), ...peaks.map(([, peak]) => peak)];
  const roofs = peaks.map(([name, peak, tone]) => ({
    label: `${name}: ${flops(peak)}, ${bytes(bandwidth)}/s`,
    data: [min, peak / bandwidth, max].map((x) => ({ x, y: Math.min(x * bandwidth, peak) })),
    showLine: true,
    pointRadius: 0,
    pointHitRadius: 0,
    borderWidth: 2,
    borderColor: colour(tone),
  }));
  const decades = (format) => ({
    autoSkip: false,
    maxRotation: 0,
    callback: (value) => (Math.abs(Math.log10(value) - Math.round(Math.log10(value))) < 1e-6 ? format(value) : null),
  });
  return {
    type: "scatter",
    data: { datasets: [{ label: "kernels", data: points, pointRadius: 4, backgroundColor: colour("run") }, ...roofs] },
    options: {
      onClick: (_, [element]) => showInGraph(element?.datasetIndex === 0 && points[element.index].kernel),
      scales: {
        x: { type: "logarithmic", min, max, ticks: decades(String), title: { display: true, text: "FLOP per byte" } },
        y: { type: "logarithmic", max: 2 * Math.max(1, ...rates), ticks: decades(flops) },
      },
      plugins: { tooltip: { callbacks: { label: ({ raw }) => `${raw.kernel?.name ?? "limit"}: ${flops(raw.y)}` } } },
    },
  };
});

chart("memory", () => {
  const firstRunning = report.kernels.length - running.length;
  const temporaries = running.map(() => 0);
  let kept = 0;
  for (const { lifetime, span, bytes: size } of report.buffers) {
    if (lifetime === "persistent" || lifetime === "state") kept += size;
    if (lifetime !== "temporary") continue;
    for (let position = span[0]; position <= span[1]; position++) temporaries[position - firstRunning] += size;
  }
  const series = (label, data, tone) => ({ label, data, backgroundColor: colour(tone), borderColor: colour(tone) });
  const allocated = series("allocated for temporaries", running.map(() => report.memory.auxiliary_bytes - kept), "muted");
  // Weights can dwarf the temporaries, which are what changes.
  const hidden = kept > 4 * Math.max(...temporaries) && temporaries.some(Boolean);
  return {
    type: "bar",
    data: {
      labels: names,
      datasets: [
        series("temporaries", temporaries, "auxiliary"),
        { ...allocated, type: "line", stack: "pool", borderWidth: 1, pointRadius: 0, order: -1 },
        { ...series(`prepared constants: ${bytes(kept)}`, running.map(() => kept), "prepare"), hidden },
      ],
    },
    options: {
      ...byKernel,
      scales: {
        x: { ...kernelAxis, stacked: true },
        y: { stacked: true, min: 0, ticks: { precision: 0, callback: bytes } },
      },
      plugins: { tooltip: { callbacks: { label: (item) => `${item.dataset.label}: ${bytes(item.raw)}` } } },
    },
  };
});

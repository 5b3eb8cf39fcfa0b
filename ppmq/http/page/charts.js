// Draws the charts. Each run of polls has a line of its own, so an outage shows as a gap.

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return unit * [2, 4, 6, 8, 10].find((factor) => factor * unit >= value);
}

function drawChart(id, series, format) {
  const svg = byId(id).querySelector("svg"), { width, height } = svg.getBoundingClientRect();
  if (!width) return;
  const [left, right, top, bottom] = [38, width - 2, 7, height - 18], now = nowS();
  const lines = runs.map((run) => run.filter((point) => series[0][0] in point)).filter((run) => run.length);
  const highest = roundedUp(Math.max(0, ...lines.flat().flatMap((point) => series.map(([field]) => point[field]))));
  const shown = Math.max(30, now - runs[0][0].at);
  const x = (at) => right - ((now - at) / shown) * (right - left);
  const y = (value) => bottom - (value / highest) * (bottom - top);
  svg.replaceChildren(
    ...[0, highest / 2, highest].flatMap((value) => [
      shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, short.format(value)),
    ]),
    shape("text", { x: left, y: height - 2 }, `${span(shown)} ago`),
    shape("text", { x: right, y: height - 2, "text-anchor": "end" }, "now"),
    ...series.flatMap(([field], index) => lines.map((points) => {
      const line = points.map((point) => `${x(point.at)},${y(point[field])}`).join(" ");
      const area = `${x(points[0].at)},${bottom} ${line} ${x(points.at(-1).at)},${bottom}`;
      return shape("g", { class: `series${index}` }, shape("polygon", { points: area }), shape("polyline", { points: line }));
    })),
  );
  const last = outage ? {} : runs.at(-1).at(-1);
  update(byId(id).querySelector(".legend"),
    series.map(([field, label], index) => element("span", `series${index}`, `${label} ${field in last ? format(last[field]) : "–"}`)));
}

function sparkline(values) {
  const highest = Math.max(1, ...values), step = 90 / Math.max(values.length - 1, 1);
  const points = values.map((value, index) => `${index * step},${18 - (16 * value) / highest}`).join(" ");
  return shape("svg", { class: "series0", viewBox: "0 0 90 20", "aria-hidden": "true" }, shape("polyline", { points }));
}

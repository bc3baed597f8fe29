// Throughput and latencies over the last minutes.

import { byId, count, duration, element, span, update } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const LEAST_INTERVALS = 30;
const AVERAGED = 5; // Tokens come in lumps, so a rate is the mean of this many intervals.

export function showCharts({ intervals, interval_s: intervalS }) {
  const width = Math.max(intervals.length, LEAST_INTERVALS);
  const ago = `${duration(width * intervalS).replace(".0", "")} ago`;
  for (const name of ["output", "prompt"]) {
    const rates = intervals.map((interval) => interval[`${name}_tokens_per_s`]);
    draw(name, { p50: rates.map(trailingMean) }, { format: count, width, ago });
  }
  for (const name of ["ttft", "itl"]) {
    const of = (percentile) => intervals.map((interval) => interval[`${name}_s`]?.[percentile]);
    draw(name, { p99: of("p99"), p50: of("p50") }, { format: duration, width, ago, named: true });
  }
}

function trailingMean(_, index, values) {
  const last = values.slice(Math.max(0, index + 1 - AVERAGED), index + 1);
  return last.reduce((sum, value) => sum + value) / last.length;
}

function draw(id, series, { format, width, ago, named }) {
  const top = Math.max(0, ...Object.values(series).flat().filter(Number.isFinite));
  const plot = svg("svg", { viewBox: `0 0 ${width - 1} 1`, preserveAspectRatio: "none" });
  const latest = span("latest");
  for (const [name, values] of Object.entries(series)) {
    plot.append(svg("path", { class: name, d: line(values, width, top) }));
    const last = values.slice(-LEAST_INTERVALS).findLast(Number.isFinite);
    const figure = element("b", {}, last === undefined ? "-" : format(last));
    latest.prepend(named ? span(`key ${name}`, `${name} `, figure) : figure);
  }
  const section = byId(id);
  update(section, [
    section.firstChild,
    element("div", { className: "ends" }, latest, span("axis", top ? `peak ${format(top)}` : "")),
    plot,
    element("div", { className: "ends axis" }, span("", ago), span("", "now")),
  ]);
}

// A long stretch without values is a gap in the line, and a value by itself is a dot.
function line(values, width, top) {
  let [path, previous] = ["", -Infinity];
  values.forEach((value, index) => {
    if (value === undefined) return;
    const point = `${width - values.length + index} ${1 - value / (top || 1)}`;
    path += index - previous > AVERAGED ? `M${point}h0` : `L${point}`;
    previous = index;
  });
  return path;
}

function svg(tag, attributes) {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

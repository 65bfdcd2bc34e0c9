// Plotly reads some tags in its texts, so no label or other text of a user's may be passed to it.

import { el, svg } from "./dom.js";
import { budget, duration, expectedRejection, hasOwnTable, moment, percent } from "./format.js";

const FEWEST_PERIODS = 12;
const ACTIONS = {
  recalibrate: "recalibrated",
  calibrate: "calibrated",
  drop_calibration: "calibration dropped",
  withdraw_recalibration: "recalibration withdrawn",
  correct_labels: "labels corrected",
  swap: "adapter swapped",
  rollback: "rolled back",
  promote: "new version",
  table: "new table",
  end_alarm: "alarms ended",
};

/** Plotly needs plain colours, and the stylesheet's depend on the theme. */
function colour(name, opacity = 1) {
  const probe = document.body.appendChild(el("i", { style: `color:var(--${name})` }));
  const [red, green, blue] = getComputedStyle(probe).color.match(/[\d.]+/g);
  probe.remove();
  return `rgba(${red},${green},${blue},${opacity})`;
}

function draw(element, description, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, fixedrange: true, automargin: true };
  element.setAttribute("aria-label", description);
  Plotly.react(element, traces, {
    font: { family: getComputedStyle(element).fontFamily, size: 11.5, color: colour("quiet") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 8, r: 8, t: 24, b: 8 },
    showlegend: true,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    xaxis: { ...axis, showgrid: false, showline: true, tickangle: 0, ticklabelstandoff: 7, ...xaxis },
    yaxis: { ...axis, rangemode: "tozero", ticklabelstandoff: 6, nticks: 6, ...yaxis },
    ...layout,
  }, { displayModeBar: false });
}

/** From the first traffic on, so that a young service fills the chart. */
function timeline({ series, step_seconds: step }) {
  const first = series.findIndex((period) => period.accepted + period.rejected);
  const periods = series.slice(Math.max(Math.min(first, series.length - FEWEST_PERIODS), 0));
  const shifted = (period, steps) => new Date(Date.parse(period.time) + 1000 * step * steps);
  const tickformat = step < 30 ? "%H:%M:%S" : step < 3600 ? "%H:%M" : "%b %-d";
  const range = [shifted(periods[0], 0), shifted(periods.at(-1), 1)];
  const line = (name, field, style, scale = 1) => ({
    name,
    x: periods.map((period) => shifted(period, 0.5)),
    y: periods.map((period) => (period[field] === null ? null : scale * period[field])),
    mode: "lines+markers",
    marker: { size: style.dash ? 2 : 4.5 },
    line: style,
  });
  return { periods, shifted, line, xaxis: { type: "date", range, tickformat, nticks: 6 } };
}

function describeChange({ action, changed }) {
  if (action in ACTIONS) return ACTIONS[action];
  if ("alpha" in changed) return `α ${Number(changed.alpha)}`;
  if (changed.max_risk) return `max_risk ${budget(changed.max_risk)}`;
  return "negate" in changed ? "negation" : "policy";
}

/** A period with no traffic ends no alarm. One that is up runs from its onset to now. */
function alarmBands(periods, shifted, since) {
  const bands = [];
  let isUp = false;
  for (const period of periods.filter((each) => each.accepted + each.rejected)) {
    if (period.drift && !isUp) bands.push({ x0: shifted(period, 0) });
    if (period.drift) bands.at(-1).x1 = shifted(period, 1);
    isUp = period.drift;
  }
  if (!since) return bands;
  const onset = Math.max(new Date(since), shifted(periods[0], 0));
  const start = Math.min(onset, ...bands.filter((band) => band.x1 >= onset).map((band) => band.x0));
  return [...bands.filter((band) => band.x1 < onset), { x0: new Date(start), x1: shifted(periods.at(-1), 1) }];
}

export function rejectionChart(element, stats) {
  const { periods, shifted, line, xaxis } = timeline(stats);
  const bands = alarmBands(periods, shifted, stats.drift.since);
  const changes = stats.changes.filter((change) => new Date(change.time) >= xaxis.range[0]);
  const tall = { yref: "paper", y0: 0, y1: 1, layer: "below" };
  // Text runs towards the middle, or a recent event's would be cut off at the edge.
  const side = (x) => (x - xaxis.range[0] > xaxis.range[1] - x ? "right" : "left");
  const note = (x, y, text, tone) => ({ x, y, text, yref: "paper", xanchor: side(x), yanchor: "top", showarrow: false, font: { color: colour(tone) } });
  const highest = Math.max(0.1, ...periods.flatMap((period) => [period.rejection_ratio, period.expected_rejection_ratio]));
  const [seen, expected] = [stats.totals.rejection_ratio, expectedRejection(stats)];
  draw(element, `Rejection rate over time: ${percent(seen)} in all, against ${percent(expected)} expected.`, [
    line("Rejected", "rejection_ratio", { color: colour("accent"), width: 2.2 }),
    { ...line("Expected", "expected_rejection_ratio", { color: colour("quiet"), width: 1.4, dash: "dash" }), visible: hasOwnTable(stats.tenant) },
  ], {
    xaxis,
    yaxis: { tickformat: ".0%", hoverformat: ".1%", range: [0, Math.min(1.3 * highest, 1.15)] },
    shapes: [
      ...bands.map((band) => ({ ...tall, ...band, type: "rect", fillcolor: colour("bad", 0.1), line: { width: 0 } })),
      ...changes.map(({ time }) => ({ ...tall, type: "line", x0: new Date(time), x1: new Date(time), line: { color: colour("text", 0.6), width: 1, dash: "dot" } })),
    ],
    annotations: [
      ...bands.slice(-1).map((band) => note(band.x0, 1, `drift alarm${stats.drift.since ? ` since ${moment(stats.drift.since)}` : ""}`, "bad")),
      ...changes.slice(-6).map((change, n) => note(new Date(change.time), 0.92 - 0.08 * (n % 3), describeChange(change), "text")),
    ],
  });
}

export function latencyChart(element, stats) {
  const { line, xaxis } = timeline(stats);
  const { latency_p50_seconds: median, latency_p95_seconds: slow } = stats.totals;
  draw(element, `Latency over time: median ${duration(median)}, 95th percentile ${duration(slow)}.`, [
    line("Median", "latency_p50_seconds", { color: colour("accent"), width: 1.8 }, 1000),
    line("p95", "latency_p95_seconds", { color: colour("warn"), width: 1.4 }, 1000),
  ], { xaxis: { ...xaxis, nticks: 4 }, yaxis: { ticksuffix: " ms", hoverformat: ".3~r" } });
}

export function scoreChart(element, { scores, score_threshold: threshold, drift }) {
  const { edges } = scores;
  const x = edges.slice(1).map((edge, n) => (edge + edges[n]) / 2);
  const marks = threshold !== null && threshold > edges[0] && threshold < edges.at(-1) ? [threshold] : [];
  draw(element, `Histogram of the last ${drift.images} scores against calibration's.`, [
    { name: "Recent", type: "bar", x, y: scores.recent, marker: { color: colour("accent", 0.8) } },
    { name: "Calibration", x, y: scores.calibration, mode: "lines", line: { color: colour("text", 0.75), width: 1.4, shape: "hvh" } },
  ], {
    bargap: 0.12,
    xaxis: { hoverformat: ".4~r", range: [edges[0] ?? 0, edges.at(-1) ?? 1] },
    yaxis: { tickformat: ".0%", hoverformat: ".1%" },
    shapes: marks.map((at) => ({ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line: { color: colour("warn"), width: 1.5, dash: "dot" } })),
    annotations: marks.map((at) => ({ x: at, y: 1, yref: "paper", xanchor: "left", yanchor: "top", text: "threshold", showarrow: false, font: { color: colour("warn") } })),
  });
}

/** Plain SVG, since the overview has one for every tenant. */
export function sparkline(ratios, expected) {
  const first = Math.max(Math.min(ratios.findIndex((ratio) => ratio !== null), ratios.length - FEWEST_PERIODS), 0);
  const shown = ratios.slice(first);
  const height = (ratio) => (34 - 32 * ratio).toFixed(1);
  const strokes = shown.map((ratio, n) => {
    if (ratio === null) return "";
    const point = `${((180 * n) / (shown.length - 1)).toFixed(1)} ${height(ratio)}`;
    return (shown[n - 1] ?? null) === null ? `M${point}h0` : `L${point}`;
  });
  return svg(
    "svg",
    { class: "spark", viewBox: "0 0 180 36", "aria-hidden": true },
    svg("path", { d: expected === null ? "" : `M0 ${height(expected)}H180` }),
    svg("path", { d: strokes.join("") }),
  );
}

// Draws each `.chart` with Plotly, in the style sheet's colours.
const DAY_MS = 86400000;
const FORMS = {
  usd: { tickformat: "$,.3~r", hoverformat: "$,.4~r" },
  percent: { tickformat: ".1~%", hoverformat: ".1%" },
  ms: { tickformat: ",.3~r", hoverformat: ",.3~r", ticksuffix: " ms" },
  count: { tickformat: ",~f", hoverformat: ",.0f" },
  number: { tickformat: ",.3~r", hoverformat: ",.3~r" },
  date: { type: "date", tickformat: "%-d %b", hoverformat: "%-d %b %Y" },
  text: { type: "category" },
};

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// Plotly reads links and other tags in a label, and users' names must stay text.
const asText = (text) =>
  String(text ?? "(none)").replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// The parts of a task's time have the waterfall's colours on every page, and what is pending is grey.
const FIXED = { Inference: 1, Network: 2, Tool: 3, Controller: 6, Queue: 8, Pending: 8 };

function colourNumbers({ series }) {
  const fixed = series.map(({ name }) => (Object.hasOwn(FIXED, name) ? FIXED[name] : null));
  const free = [1, 2, 3, 4, 5, 6, 7, 8].filter((number) => !fixed.includes(number));
  return fixed.map((number) => number ?? free.shift());
}

function trace(spec, series, place) {
  const xs = series.points.map(([x]) => (spec.x.form === "text" ? asText(x) : x));
  const ys = series.points.map(([, y]) => y);
  const color = colour(`series-${colourNumbers(spec)[place]}`);
  const common = { name: asText(series.name), x: xs, y: ys, marker: { color } };
  if (spec.style === "ranked") return { ...common, type: "bar", orientation: "h", x: ys, y: xs };
  // Plotly takes a bar's width from the gap between dates, and with one date draws a hair.
  const isOneDate = spec.x.form === "date" && spec.series.every(({ points }) => points.every(([x]) => x === xs[0]));
  const width = isOneDate ? (0.6 * DAY_MS) / (spec.style === "bars" ? spec.series.length : 1) : undefined;
  if (spec.style !== "line") return { ...common, type: "bar", width };
  return {
    ...common,
    type: "scatter",
    mode: xs.length > 45 ? "lines" : "lines+markers",
    marker: { color, size: xs.length > 2 ? 6 : 10, symbol: place % 2 ? "diamond-open" : "circle" },
    // Dashed in turn, so that two lines that coincide both show.
    line: { color, width: 2, dash: place % 2 ? "dash" : "solid" },
    ...(spec.interval && place === 0 && { error_y: whiskers(spec.interval, ys, color) }),
  };
}

function whiskers(ends, ys, color) {
  const reach = (end) => ends.map((pair, at) => (pair[end] === null ? null : Math.abs(pair[end] - ys[at])));
  return { array: reach(1), arrayminus: reach(0), color, thickness: 1, width: ys.length > 45 ? 0 : 3 };
}

function mark([label, x, y], place) {
  return {
    type: "scatter",
    mode: "markers",
    name: asText(label),
    x: [x],
    y: [y],
    marker: { size: 14, symbol: place % 2 ? "square" : "star", color: colour(`series-${place + 2}`) },
  };
}

// With a few days, Plotly would put ticks at hours and label them all alike.
function dateTicks(spec) {
  const days = [...new Set(spec.series.flatMap(({ points }) => points.map(([x]) => x)))].sort();
  if (spec.x.form !== "date" || days.length > 7) return {};
  const times = days.map((day) => Date.parse(day));
  // A label on each of some days that are close together and some far apart would overlap.
  if (times.slice(1).some((time, at) => 10 * (time - times[at]) < times.at(-1) - times[0])) return {};
  const margin = Math.max(DAY_MS, (times.at(-1) - times[0]) / days.length) * (days.length > 2 ? 0.7 : 2);
  const range = [times[0] - margin, times.at(-1) + margin].map((ms) => new Date(ms).toISOString());
  return { tickvals: days, range };
}

function draw(element) {
  const spec = JSON.parse(element.dataset.chart);
  const axis = { automargin: true, fixedrange: true, gridcolor: colour("line"), zerolinecolor: colour("edge") };
  const isNumeric = !["date", "text"].includes(spec.x.form);
  const titled = ({ title }) => (isNumeric ? { title: { text: asText(title), standoff: 10 } } : {});
  const along = { ...axis, ...FORMS[spec.x.form], ...dateTicks(spec), ...titled(spec.x), showgrid: isNumeric, ticklabelstandoff: 6 };
  const across = { ...axis, ...FORMS[spec.y.form], ...titled(spec.y), nticks: 6, rangemode: isNumeric ? "normal" : "tozero" };
  const isRanked = spec.style === "ranked";
  const traces = [...spec.series.map((series, place) => trace(spec, series, place)), ...spec.marks.map(mark)];
  const categories = Math.max(...spec.series.map(({ points }) => points.length));
  if (isRanked) element.style.height = `${70 + 34 * categories}px`;
  const layout = {
    xaxis: isRanked ? across : along,
    yaxis: isRanked ? { ...along, autorange: "reversed", ticklabelstandoff: 8 } : { ...across, ticklabelstandoff: 6 },
    barmode: spec.style === "bars" ? "group" : "relative",
    bargap: categories > 2 || isRanked ? 0.3 : 0.6,
    showlegend: traces.length > 1,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    hovermode: isNumeric ? "closest" : isRanked ? "y unified" : "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    margin: { t: 10, r: 16, b: 28, l: 10 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
  };
  return Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true });
}

const drawAll = () => document.querySelectorAll(".chart").forEach(draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
document.addEventListener("blocks-replaced", drawAll);
drawAll();

// The charts at the top, drawn by uPlot on one clock-time axis, and the choice of a period on them.

const Y_AXIS = 52; // As --y-axis in style.css.
const CHARTS_HEIGHT = 392; // Of all of them together.
const TALLEST_CHART = 76;
const X_AXIS = 22;
const MOST_CONTEXT = 8; // The charts show at most this many times the chosen period.
const UNITS = {
  time: { onAxis: roundDuration, exact: duration },
  count: { onAxis: number, exact: number },
  share: { onAxis: percent, exact: percent },
};

const bands = byId("bands");
let chartRange = WHOLE;
let plots = []; // Each has the `chart` from series.js, its `plot`, and its legend's `readouts`.

function rangeAround(period) {
  if (!period) return WHOLE;
  const wanted = Math.max((period[1] - period[0]) * MOST_CONTEXT, 20 * SECOND);
  const length = Math.min(wanted, WHOLE[1] - WHOLE[0]);
  const from = clamp((period[0] + period[1] - length) / 2, WHOLE[0], WHOLE[1] - length);
  return [from, from + length];
}

// A value between two gaps has no line to lie on, and is drawn as a dot.
const isAlone = (values, i) =>
  values[i] !== null && (values[i - 1] ?? values[i + 1] ?? null) === null;

function topOf(chart) {
  if (chart.unit === "share") return 1;
  let most = Math.max(chart.unit === "time" ? 1000 : 1,
    ...chart.lines.map((line) => highest(line.values) ?? 0));
  // One request that ran for minutes would flatten all else, so such a peak runs off the top.
  const { values } = chart.lines.at(-1);
  const [, second, ...others] = values.filter((value) => value !== null).sort((a, b) => b - a);
  const isOnLine = !isAlone(values, values.indexOf(most));
  if (chart.unit === "time" && others.length > 20 && isOnLine) most = clamp(3 * second, 1000, most);
  const power = 10 ** Math.floor(Math.log10(most));
  return [1, 1.5, 2, 3, 4, 5, 6, 8, 10].map((factor) => factor * power)
    .find((top) => top >= most && Number.isInteger(top));
}

// One server's charts have the scales of all, so that a look from one to the next compares them.
let sharedTops = { key: null, tops: null };

function topsOfServers(width) {
  const key = JSON.stringify([chartRange, width, state.tenant, state.model]);
  if (key !== sharedTops.key) {
    const tops = new Map();
    for (const { name } of overview.servers) {
      for (const chart of chartsOf({ ...state, server: name }, chartRange, width)) {
        tops.set(chart.id, Math.max(tops.get(chart.id) ?? 0, topOf(chart)));
      }
    }
    sharedTops = { key, tops };
  }
  return sharedTops.tops;
}

function seriesOf({ colour, values, isFilled, isBars }) {
  const stroke = colourOf(colour);
  if (isBars) {
    const paths = uPlot.paths.bars({ size: [0.9, 60, 2] });
    return { fill: stroke, width: 0, paths, points: { show: false } };
  }
  const alone = [...values.keys()].filter((i) => isAlone(values, i));
  const points = { show: false, filter: () => (alone.length ? alone : null), size: 4, fill: stroke };
  return { stroke, width: 1.5, fill: isFilled ? `${stroke}22` : undefined, points };
}

function plotOf(chart, holder, height, isLast) {
  const width = bands.clientWidth;
  const top = state.server ? topsOfServers(width).get(chart.id) : topOf(chart);
  const ticks = clockTicks(...chartRange, width / 80);
  // A label is centred on its tick, so one at the very end would be cut.
  const labelAt = ([time, label]) => ((1 - shareOfCharts(time)) * width < 26 ? "" : label);
  const axis = {
    stroke: colourOf("muted"), font: `11px ${colourOf("sans")}`, gap: 4, ticks: { show: false },
    grid: { stroke: colourOf("line"), width: 1 },
  };
  return new uPlot({
    width: width + Y_AXIS,
    height: height + (isLast ? X_AXIS - 3 : 0),
    padding: [8, 0, isLast ? 0 : 3, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false, range: () => chartRange }, y: { range: () => [0, top] } },
    axes: [
      {
        ...axis, size: isLast ? X_AXIS : 0,
        splits: () => ticks.map(([time]) => time),
        values: () => ticks.map((tick) => (isLast ? labelAt(tick) : "")),
      },
      {
        // Only the top has a label, set a little lower so that it is clear whose it is.
        ...axis, size: Y_AXIS, grid: { show: false }, space: 1,
        splits: () => [top * 0.88], values: () => [UNITS[chart.unit].onAxis(top)],
      },
    ],
    series: [{}, ...chart.lines.map(seriesOf)],
  }, [chart.buckets.times, ...chart.lines.map((line) => line.values)], holder);
}

function renderCharts() {
  chartRange = rangeAround(state.period);
  const charts = entries.length || blocks.length ? chartsOf(state, chartRange, bands.clientWidth) : [];
  for (const { plot } of plots) plot.destroy();
  const nodes = [];
  const height = Math.min(CHARTS_HEIGHT / charts.length, TALLEST_CHART);
  plots = charts.map((chart) => {
    const readouts = chart.lines.map(() => element("b", ""));
    const keys = chart.lines.map(({ colour, label }, i) =>
      element("span", "key", swatch(colour), label, " ", readouts[i]));
    const title = element("h2", "", chart.title, element("small", "", chart.note ?? ""));
    const holder = element("div", "");
    nodes.push(element("div", "chart", element("div", "label", title, ...keys), holder));
    nodes.at(-1).id = `chart-${chart.id}`;
    return { chart, readouts, plot: plotOf(chart, holder, height, chart === charts.at(-1)) };
  });
  byId("charts").replaceChildren(...nodes);
  byId("plots").hidden = !charts.length;
  renderMarks();
}

const shareOfCharts = (time) => (time - chartRange[0]) / (chartRange[1] - chartRange[0]);

function place(node, from, to) {
  const [left, right] = [from, to].map((time) => clamp(shareOfCharts(time), 0, 1));
  node.style.left = `${100 * left}%`;
  node.style.width = `${100 * (right - left)}%`;
  return node;
}

const shades = [element("div", "shade"), element("div", "shade")];
const crosshair = element("div", "crosshair", element("span", ""));

function shadeAround(period) {
  for (const shade of shades) shade.hidden = !period;
  if (!period) return;
  place(shades[0], -Infinity, period[0]);
  place(shades[1], period[1], Infinity);
}

// The bands of many replicas at one time would hide the charts.
function merged(spans) {
  const joined = [];
  for (const [from, to] of spans.sort((a, b) => a[0] - b[0])) {
    if (joined.length && from <= joined.at(-1)[1]) joined.at(-1)[1] = Math.max(joined.at(-1)[1], to);
    else joined.push([from, to]);
  }
  return joined;
}

function renderMarks() {
  const marks = incidents.filter((incident) => isOnServer(incident, state) && overlaps(incident, chartRange));
  const spanOf = ({ kind, start, end }) => (kind === "startup" || kind === "crash" ? [end, end] : [start, end]);
  crosshair.hidden = true;
  bands.replaceChildren(
    ...[...groupBy(marks, ({ kind }) => kind)].flatMap(([kind, own]) =>
      merged(own.map(spanOf)).map((span) => place(element("div", `band ${kind}`), ...span))),
    ...shades, crosshair);
  shadeAround(state.period);
  const leftOf = (mark) => clamp(shareOfCharts(spanOf(mark)[0]), 0, 1) * bands.clientWidth;
  redrawPart(byId("flags"), placeFlags(marks.sort((a, b) => leftOf(a) - leftOf(b)), leftOf));
}

const FLAG_LETTER = 7; // Pixels, at most.
const FLAG_EDGES = 12;
const MOST_SHIFT = 60;

// A flag moves aside for the one before it. Where that would take it too far, one stands for both.
function placeFlags(marks, leftOf) {
  const leadOf = (own) => own.find(({ kind }) => kind !== "startup") ?? own[0];
  const label = (own) => leadOf(own).flag + (own.length > 1 ? ` +${own.length - 1}` : "");
  const widthOf = (own) => label(own).length * FLAG_LETTER + FLAG_EDGES;
  const groups = [];
  for (const mark of marks) {
    const last = groups.at(-1);
    const free = last ? last.left + widthOf(last.own) + 2 : 0;
    const left = Math.min(Math.max(leftOf(mark), free), bands.clientWidth - widthOf([mark]));
    if (last && (left < free || left > leftOf(mark) + MOST_SHIFT)) last.own.push(mark);
    else groups.push({ left, own: [mark] });
  }
  // The last one may have outgrown its room.
  while (groups.length > 1 && groups.at(-1).left + widthOf(groups.at(-1).own) > bands.clientWidth) {
    const { own } = groups.pop();
    groups.at(-1).own.push(...own);
  }
  return groups.map(({ left, own }) => {
    const all = { start: own[0].start, end: highest(own.map(({ end }) => end)), server: "" };
    const flag = button(`flag ${leadOf(own).kind}`,
      () => chooseIncident(own.length > 1 ? all : own[0]), label(own));
    flag.title = own.slice(0, 12).map((mark) => `${moment(mark.start)} ${mark.title}`).join("\n");
    flag.style.left = `${Math.min(left, bands.clientWidth - widthOf(own))}px`;
    return flag;
  });
}

function timeOnCharts(event) {
  const box = bands.getBoundingClientRect();
  const share = clamp((event.clientX - box.left) / box.width, 0, 1);
  return chartRange[0] + share * (chartRange[1] - chartRange[0]);
}

// Puts the values at that time beside each chart, or takes them away for null.
function readCharts(time) {
  crosshair.hidden = time === null;
  if (time !== null) {
    place(crosshair, time, time);
    crosshair.classList.toggle("flipped", shareOfCharts(time) > 0.7);
    crosshair.firstChild.textContent = moment(time) + (zoneIfUnclear(time) ? "" : ` ${zone(time)}`);
  }
  for (const { chart, readouts } of plots) {
    chart.lines.forEach(({ values }, i) => {
      const value = time === null ? null : values[chart.buckets.indexOf(time)] ?? null;
      readouts[i].textContent = value === null ? "" : UNITS[chart.unit].exact(value);
    });
  }
}

// In whole seconds where a pixel is too coarse for more, as `explain --since` would take it.
function periodBetween(first, last) {
  const unit = chartRange[1] - chartRange[0] > 120 * SECOND ? SECOND : 1000;
  const times = [timeOnCharts(first), timeOnCharts(last)];
  return [Math.floor(Math.min(...times) / unit) * unit, Math.ceil(Math.max(...times) / unit) * unit];
}

// Numbers, clock times and small pieces of the document.

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const number = new Intl.NumberFormat("en-US", { maximumFractionDigits: 1 }).format;
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);

// The same steps as the Python side, so that the panel and its sentence agree.
function duration(us) {
  if (us === null || us === undefined) return "–";
  if (us === 0) return "0 ms";
  if (us < 999500) return `${(us / 1e3).toFixed(us < 995 ? 2 : us < 9950 ? 1 : 0)} ms`;
  if (us < 119.95e6) return `${(us / 1e6).toFixed(us < 9.995e6 ? 2 : 1)} s`;
  const seconds = Math.round(us / 1e6);
  const minutes = Math.floor(seconds / 60);
  if (minutes < 120) return `${minutes} min ${seconds % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

// For an axis, whose values are round.
const roundDuration = (us) => (us < 1e6 ? `${number(us / 1e3)} ms` : `${number(us / 1e6)} s`);

const dateOf = (time) => new Date(overview.originMs + Math.floor(time / 1000));
const zoneOffsetMs = (time) => (state.zone ? 0 : dateOf(time).getTimezoneOffset() * -60e3);
const zonedText = (time) => new Date(+dateOf(time) + zoneOffsetMs(time)).toISOString();
const day = (time) => zonedText(time).slice(0, 10);
const clock = (time, digits = 0) => zonedText(time).slice(11, digits ? 20 + digits : 19);
const localZoneFormat = new Intl.DateTimeFormat("en-US", { timeZoneName: "short" });

function localZone(time) {
  const parts = localZoneFormat.formatToParts(dateOf(time));
  return parts.find((part) => part.type === "timeZoneName").value;
}

const zone = (time) => (state.zone ? "UTC" : localZone(time));
const spansDays = () => day(WHOLE[0]) !== day(WHOLE[1]);
const moment = (time) => (spansDays() ? `${day(time)} ` : "") + clock(time);

function periodText(from, to) {
  const digits = to - from < 10 * SECOND ? 3 : 0;
  const [firstZone, lastZone] = [zone(from), zone(to)];
  const first = `${day(from)} ${clock(from, digits)}${firstZone === lastZone ? "" : ` ${firstZone}`}`;
  return `${first} to ${day(from) === day(to) ? "" : `${day(to)} `}${clock(to, digits)} ${lastZone}`;
}

const LONG_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600,
  43200, 86400].map((seconds) => seconds * SECOND);

// The shortest round length of time that is at least this long.
function roundStep(least) {
  if (least > SECOND) {
    return LONG_STEPS.find((step) => step >= least) ?? Math.ceil(least / 864e8) * 864e8;
  }
  const power = Math.max(10 ** Math.floor(Math.log10(least)), 1000);
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= least);
}

// Round times on the clock of the page's zone, about `most` of them, as [time, label].
function clockTicks(from, to, most) {
  const step = roundStep((to - from) / Math.max(most, 1));
  const shift = ((overview.originMs + zoneOffsetMs(from)) * 1000) % step;
  const digits = clamp(Math.ceil(6 - Math.log10(step) - 1e-9), 0, 3);
  const ticks = [];
  for (let time = Math.ceil((from + shift) / step) * step - shift; time <= to; time += step) {
    const label = step >= 60 * SECOND ? clock(time).slice(0, 5) : clock(time, digits);
    ticks.push([time, label === "00:00" ? day(time) : label]);
  }
  return ticks;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child !== null));
  return node;
}

function button(className, onClick, ...children) {
  const node = element("button", className, ...children);
  node.addEventListener("click", onClick);
  return node;
}

function swatch(colour) {
  const node = element("i", "swatch");
  node.style.background = `var(--${colour})`;
  return node;
}

function shareBar(share, colour) {
  const bar = swatch(colour);
  bar.style.width = `${100 * share}%`;
  return element("div", "track", bar);
}

// Text that is cut to its room, and whole on hover.
function cut(text) {
  const node = element("span", "cut", text);
  node.title = text;
  return node;
}

// The first column names a row, and the others hold its figures.
function table(headings, tableRows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "", element("thead", "", row("th", headings)),
    element("tbody", "", ...tableRows.map((cells) => row("td", cells))));
}

const colourOf = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

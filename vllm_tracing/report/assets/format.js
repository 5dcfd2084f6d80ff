// Numbers, clock times and small pieces of the document.

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const number = new Intl.NumberFormat("en-US", { maximumFractionDigits: 1 }).format;
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);

// Rounded down, so that a miss never looks like the target.
const shareMet = (share) => `${Math.floor(share * 1000 + 1e-6) / 10}%`;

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

// As an offset, since `explain` knows a zone's name only where that is its own.
function localZone(time) {
  const minutes = -dateOf(time).getTimezoneOffset();
  const [hours, rest] = [Math.floor(Math.abs(minutes) / 60), Math.abs(minutes) % 60];
  return minutes ? `UTC${minutes < 0 ? "-" : "+"}${hours}${rest ? `:${rest}` : ""}` : "UTC";
}

const zone = (time) => (state.zone ? "UTC" : localZone(time));
const spansDays = () => day(WHOLE[0]) !== day(WHOLE[1]);
// Where the clocks were changed, an hour comes twice.
const zoneIfUnclear = (time) => (zone(WHOLE[0]) === zone(WHOLE[1]) ? "" : ` ${zone(time)}`);
const moment = (time) => (spansDays() ? `${day(time)} ` : "") + clock(time) + zoneIfUnclear(time);

// Each end can be pasted after --since or --until.
function periodText(from, to, digits) {
  const text = (time) => `${clock(time, digits)} ${zone(time)}`;
  return `${day(from)} ${text(from)} to ${spansDays() ? `${day(to)} ` : ""}${text(to)}`;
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
  const digits = clamp(Math.ceil(6 - Math.log10(step) - 1e-9), 0, 3);
  const tickFrom = (time, inZoneOf = time) => {
    const shift = ((overview.originMs + zoneOffsetMs(inZoneOf)) * 1000) % step;
    return Math.ceil((time + shift) / step) * step - shift;
  };
  const ticks = [];
  // The next one is aligned in its own zone, which a change of the clocks moves.
  for (let time = tickFrom(from); time <= to; time = tickFrom(time + step / 2, time + step)) {
    const label = step >= 60 * SECOND ? clock(time).slice(0, 5) : clock(time, digits);
    const isNewZone = ticks.length && zone(time) !== zone(ticks.at(-1)[0]);
    ticks.push([time, (label === "00:00" ? day(time) : label) + (isNewZone ? ` ${zone(time)}` : "")]);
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

// A name that may be long. It wraps, and is cut only after a few lines.
function wrapped(text) {
  const node = element("span", "wrapped", text);
  node.title = text;
  return node;
}

// The keyboard keeps its place: on the same button, or else on the part that was drawn anew.
function redrawPart(part, children) {
  const label = part.contains(document.activeElement) ? document.activeElement.textContent : null;
  part.replaceChildren(...children.filter(Boolean));
  if (label === null) return;
  const same = [...part.querySelectorAll("button")].find((each) => each.textContent === label);
  if (!same) part.tabIndex = -1;
  (same ?? part).focus({ preventScroll: true });
}

// The first column names a row, and the others hold its figures. A cell of null is left out.
function table(headings, tableRows) {
  const row = (tag, cells) => element("tr", "",
    ...cells.filter((cell) => cell !== null).map((cell) => element(tag, "", cell)));
  return element("table", "", element("thead", "", row("th", headings)),
    element("tbody", "", ...tableRows.map((cells) => row("td", cells))));
}

const colourOf = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// The list of requests: which have a lane, in what order, and the stretch of time on its axis.

const AXIS = 26;
const MARGIN = 22;
const scroller = byId("scroller");

const view = {
  lanes: [],
  matching: [], // The lanes, without a selected request that the filters would hide.
  alignedRange: null, // Set by a zoom while every lane starts at zero.
  from: 0,
  to: 1,
  hovered: null,
  lane: 22, // A lane's height. On a narrow screen the name is above the bar, and it is taller.
  isNarrow: false,
  gutter: 0,
  width: 0,
  height: 0,
};

const ANY_UNSUCCESSFUL = "unsuccessful";
const NO_FILTERS = Object.fromEntries(FILTERS.map((name) => [name, ""]));
const ROLES = {
  victim: (request) => request.blame !== null,
  culprit: (request) => request.victims.length > 0,
  preempted: (request) => request.preemptions > 0,
};
// The choices of a filter that stand for several values, as [value, label, test].
const GROUPS = {
  outcome: [[ANY_UNSUCCESSFUL, "All unsuccessful", isUnsuccessful]],
  cause: [
    ["loss", "Any loss", (request) => CAUSES.get(request.cause)?.isLoss],
    ["queue", "Queue, for any reason", (request) => request.cause.startsWith("queue_")],
    ["slow_step", "Slow steps of any kind", (request) => request.cause.startsWith("slow_step_")],
  ],
};
const ORDERS = {
  slowest: { field: "length", heading: "Duration" },
  ttft: { field: "ttft", heading: "TTFT" },
  lost: { field: "lost", heading: "Lost" },
  cost: { field: "cost", heading: "Cost others" },
};

// In any order but that of arrival, every lane starts at zero, to compare lengths.
const isAligned = () => state.order !== "";
const startOf = (request) => (isAligned() ? 0 : request.start);
const plotWidth = () => Math.max(view.width - view.gutter - MARGIN, 1);
const xOf = (time) => view.gutter + ((time - view.from) / (view.to - view.from)) * plotWidth();
const timeAt = (x) => view.from + ((x - view.gutter) / plotWidth()) * (view.to - view.from);

// Browsers cap an element's height, so a very long list scrolls faster than its bar.
const TALLEST = 8e6;
function scrollRatio() {
  const height = view.lanes.length * view.lane;
  const room = view.height - AXIS;
  return height > TALLEST ? (height - room) / (TALLEST - room) : 1;
}
const scrolled = () => scroller.scrollTop * scrollRatio();
const scrollLanesTo = (pixels) => (scroller.scrollTop = pixels / scrollRatio());

function lanesInView() {
  const top = scrolled();
  const last = Math.ceil((top + view.height - AXIS) / view.lane);
  return view.lanes.slice(Math.floor(top / view.lane), last);
}

function extentOf(list) {
  let from = Infinity;
  let to = -Infinity;
  for (const request of list) {
    from = Math.min(from, startOf(request));
    to = Math.max(to, startOf(request) + request.length);
  }
  return list.length ? [from, Math.max(to, from + SHORTEST_PERIOD)] : WHOLE;
}

function axisFor(shown) {
  if (isAligned()) return view.alignedRange ?? extentOf(shown);
  if (!state.following) return state.period ?? WHOLE;
  const [from, to] = extentOf(shown);
  if (!state.period || shown.some((request) => !isInPeriod(request))) return [from, to];
  // A request that ran for minutes must not squeeze the period's own into a corner.
  const first = Math.max(from, state.period[0]);
  return [first, Math.max(Math.min(to, state.period[1]), first + SHORTEST_PERIOD)];
}

// On the clock's axis, a zoom or a pan chooses the period, so the lanes are always those in it.
function moveAxis(from, wanted) {
  const [first, last] = isAligned() ? extentOf(view.lanes) : WHOLE;
  const length = clamp(wanted, SHORTEST_PERIOD, last - first);
  view.from = clamp(from, first, last - length);
  view.to = view.from + length;
  const range = [view.from, view.to];
  if (isAligned()) {
    view.alignedRange = range;
    redraw();
  } else {
    change({ period: length < last - first ? range : null, following: false }, { gesture: "axis" });
  }
}

function zoom(factor, pivot = (view.from + view.to) / 2) {
  const length = view.to - view.from;
  const next = Math.max(length * factor, SHORTEST_PERIOD);
  moveAxis(pivot - ((pivot - view.from) * next) / length, next);
}

function pan(pixels) {
  const length = view.to - view.from;
  moveAxis(view.from + (pixels / plotWidth()) * length, length);
}

function zoomTo(request) {
  const [from, to] = extentOf([request, request.culprit ?? request]);
  moveAxis(from - (to - from) * 0.05, (to - from) * 1.1);
  reveal(request);
}

function testFor(name) {
  const group = GROUPS[name].find(([value]) => value === state[name]);
  return group?.[2] ?? ((request) => request[name] === state[name]);
}

function filterLanes() {
  const tests = [
    state.period && isInPeriod,
    SCOPES.some((name) => state[name]) && isInScope,
    state.role && ROLES[state.role],
    state.cause && testFor("cause"),
    state.outcome && testFor("outcome"),
    state.slower && ((request) => request.length > state.slower * SECOND),
  ];
  const found = state.search.trim() ? findRequests(state.search) : requests;
  view.matching = tests.filter(Boolean).reduce((list, test) => list.filter(test), found);
}

// The selected request keeps a lane whatever the filters, so a culprit is reached without losing them.
function arrangeLanes({ keepPlace }) {
  const before = keepPlace ? lanesInView().map((request) => [request, request.lane]) : [];
  const top = scrolled();
  for (const request of view.lanes) request.lane = -1;
  view.lanes = [...view.matching];
  const isExtra = state.selected && !view.lanes.includes(state.selected);
  if (isExtra) view.lanes.push(state.selected);
  const field = ORDERS[state.order]?.field;
  if (field || isExtra) view.lanes.sort((a, b) => (field && b[field] - a[field]) || a.index - b.index);
  view.lanes.forEach((request, lane) => (request.lane = lane));
  view.hovered = null;
  sizeScroller();
  const [anchor, lane] = before.findLast(([request]) => request === state.selected)
    ?? before.find(([request]) => request.lane >= 0) ?? [];
  scrollLanesTo(anchor && (top > 0 || anchor === state.selected) ? top + (anchor.lane - lane) * view.lane : 0);

  const some = view.matching.length < requests.length ? `${number(view.matching.length)} of ` : "";
  byId("shown").textContent =
    some + count(requests.length, trafficRows ? "traced request" : "request") + (isExtra ? ", and the selected one" : "");
  byId("reset").hidden = FILTERS.every((name) => !state[name]);
  byId("empty").hidden = view.lanes.length > 0;
  const elsewhere = view.lanes.length ? 0 : findRequests(state.search).length;
  byId("empty").textContent = elsewhere
    ? `The period or the filters hide ${count(elsewhere, "request")} with that id. Enter opens the first.`
    : "No request matches.";
}

function sizeScroller() {
  byId("spacer").style.height = `${Math.min(view.lanes.length * view.lane, TALLEST)}px`;
}

function reveal(request) {
  const y = request.lane * view.lane - scrolled();
  const room = view.height - AXIS;
  if (y < -view.lane || y > room + view.lane) scrollLanesTo(request.lane * view.lane - room / 3);
  else if (y < 0) scrollLanesTo(request.lane * view.lane);
  else if (y > room - view.lane) scrollLanesTo((request.lane + 1) * view.lane - room);
}

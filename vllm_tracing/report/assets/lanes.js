// The list of requests: which have a lane, in what order, and the stretch of time on its axis.

const AXIS = 26;
const MARGIN = 22;
const scroller = byId("scroller");

const view = {
  lanes: [],
  matching: [], // The lanes, without a selected request that the filters would hide.
  from: 0,
  to: 1,
  hovered: null,
  lane: 22, // A lane's height. On a narrow screen the name is above the bar, and it is taller.
  isNarrow: false,
  gutter: 0,
  width: 0,
  height: 0,
};

const isEveryRequestListed = requests.length >= weightOf(traffic);
const ANY_UNSUCCESSFUL = "unsuccessful";
const NO_FILTERS = Object.fromEntries(FILTERS.map((name) => [name, ""]));
const EVERYTHING = { ...NO_FILTERS, tenant: "", model: "", server: "", period: null, selected: null };
const lossesOf = (request) => request.losses.map((word) => words[word]);
const lostTo = (prefix) => (request) => lossesOf(request).some((cause) => cause.startsWith(prefix));
const ROLES = {
  victim: (request) => request.blame !== null,
  culprit: (request) => request.victims.length > 0,
  preempted: (request) => request.preemptions > 0,
  missed: (request) => request.isMissed,
};
// The choices of a filter that stand for several values, as [value, label, test].
const GROUPS = {
  outcome: [[ANY_UNSUCCESSFUL, "All unsuccessful", isUnsuccessful]],
  cause: [
    ["loss", "Any loss", lostTo("")],
    ["queue", "Queue, for any reason", lostTo("queue_")],
    ["slow_step", "Slow steps of any kind", lostTo("slow_step_")],
  ],
};
const VALUES = { outcome: (request) => [request.outcome], cause: lossesOf };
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
  if (state.axis) return state.axis;
  const [from, to] = extentOf(shown);
  const isInPeriod = state.period && shown.every((request) => overlaps(request, state.period));
  if (isAligned() || !isInPeriod) return [from, to];
  // A request that ran for minutes must not squeeze the period's own into a corner.
  const first = Math.max(from, state.period[0]);
  return [first, Math.max(Math.min(to, state.period[1]), first + SHORTEST_PERIOD)];
}

// A zoom or a pan moves only the axis. The list stays, and scrolls to where the axis has gone.
function moveAxis(from, wanted) {
  const [first, last] = isAligned() ? extentOf(view.lanes) : WHOLE;
  const length = clamp(wanted, SHORTEST_PERIOD, last - first);
  view.from = clamp(from, first, last - length);
  view.to = view.from + length;
  change({ axis: [view.from, view.to] }, { gesture: "axis" });
  const isOnAxis = (request) => overlaps(request, state.axis);
  if (isAligned() || 2 * lanesInView().filter(isOnAxis).length >= lanesInView().length) return;
  const next = view.lanes.find((request) => request.start >= view.from && isOnAxis(request));
  if (next) scrollLanesTo(next.lane * view.lane);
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
  return group?.[2] ?? ((request) => VALUES[name](request).includes(state[name]));
}

function filterLanes() {
  const tests = [
    state.blamed && (({ blame }) => blame && !blame.id && blame.tenant === state.blamed),
    state.role && ROLES[state.role],
    state.cause && testFor("cause"),
    state.outcome && testFor("outcome"),
    state.slower && ((request) => request.length > state.slower * SECOND),
  ];
  const found = state.search.trim() ? findRequests(state.search) : requests;
  view.matching = tests.filter(Boolean).reduce((list, test) => list.filter(test), within(found, state));
}

// All that narrows the list, in words.
function choicesInWords() {
  const chosen = (name) => state[name] && `“${byId(name).selectedOptions[0].text}”`;
  return [
    state.period && "the chosen period",
    ...SCOPES.map((name) => state[name] && `${name} ${state[name]}`),
    ...["role", "cause", "outcome"].map(chosen),
    state.slower && `over ${state.slower} s`,
    state.blamed && `victims of tenant ${state.blamed}`,
  ].filter(Boolean).join(", ");
}

function whyEmpty() {
  const [query, choices] = [state.search.trim(), choicesInWords()];
  const elsewhere = findRequests(state.search).length;
  if (elsewhere) return `These hide ${count(elsewhere, "request")} with that id: ${choices}. Enter opens the first.`;
  return `No request matches${query ? ` “${query.slice(0, 80)}”` : `: ${choices}`}.`
    + (isEveryRequestListed ? "" : " Only those with a trace here are listed.");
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
    some + count(requests.length, isEveryRequestListed ? "request" : "traced request")
    + (state.blamed ? `, victims of tenant ${state.blamed}` : "") + (isExtra ? ", and the selected one" : "");
  byId("reset").hidden = FILTERS.every((name) => !state[name]);
  byId("empty").hidden = view.matching.length > 0;
  if (!view.matching.length) byId("empty").textContent = whyEmpty();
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

// Changes to the view and what each must redraw, the controls, and the start of the page.

const SETTLE_MS = 150;
const GESTURE_PAUSE_MS = 1000;

const drawnFor = new Map();
let settleTimer = 0;
let lastGesture = { name: null, at: 0 };

// Whether these parts of the view differ from when this was last asked for that part of the page.
function isStale(part, fields) {
  const values = fields.map((name) => state[name]);
  const before = drawnFor.get(part);
  drawnFor.set(part, values);
  return !before || values.some((value, i) =>
    (Array.isArray(value) ? `${value}` !== `${before[i]}` : value !== before[i]));
}

// What must keep up with a gesture.
function renderList({ keepPlace = false } = {}) {
  for (const name of CONTROLS) if (byId(name).value !== state[name]) byId(name).value = state[name];
  const range = state.period ?? WHOLE;
  byId("period").replaceChildren(periodText(...range),
    element("span", "muted", ` ${duration(range[1] - range[0])}`));
  byId("whole").hidden = !state.period;
  const isNewList = isStale("list", ["period", ...SCOPES, ...FILTERS, "order"]);
  const isNewSelection = isStale("selection", ["selected"]);
  if (isNewList) {
    filterLanes();
    view.alignedRange = null;
  }
  if (isNewList || isNewSelection) arrangeLanes({ keepPlace: keepPlace || !isNewList });
  if (state.selected && (isNewSelection || (isNewList && !keepPlace))) reveal(state.selected);
  if (isStale("panel", ["selected", "zone"])) renderPanel();
  redraw();
}

// What can wait for a gesture to pause.
function renderFigures() {
  if (isStale("incidents", ["server", "zone"])) renderIncidents();
  markChosenIncident();
  if (isStale("charts", ["period", ...SCOPES, "zone"])) renderCharts();
  if (isStale("summary", ["period", ...SCOPES])) renderSummary();
  if (isStale("peak", ["period", ...SCOPES, ...FILTERS])) {
    const peak = peakInFlight(view.matching, state.period ?? WHOLE);
    byId("peak").textContent = peak ? `up to ${number(peak)} in flight` : "";
    if (!state.selected) renderPanel();
  }
}

function settle() {
  clearTimeout(settleTimer);
  settleTimer = 0;
  writeAddress({ replace: true });
  renderFigures();
}

// The changes of one gesture, such as a zoom or typing, make one step for Back.
function change(changes, { gesture = null } = {}) {
  const now = performance.now();
  const goesOn = gesture && gesture === lastGesture.name && now - lastGesture.at < GESTURE_PAUSE_MS;
  lastGesture = { name: gesture, at: now };
  if (settleTimer && !goesOn) writeAddress({ replace: true });
  Object.assign(state, changes);
  if (!goesOn) writeAddress({ replace: false });
  byId("message").hidden = true;
  renderList({ keepPlace: gesture === "axis" });
  if (!gesture) return settle();
  // Browsers also limit how often the address may change.
  clearTimeout(settleTimer);
  settleTimer = setTimeout(settle, SETTLE_MS);
}

function bringListIntoView() {
  document.querySelector("main").scrollIntoView({ block: "nearest" });
}

function openRequest(request) {
  change({ selected: request, following: state.following || !isInPeriod(request) });
  bringListIntoView();
}

function followAddress() {
  clearTimeout(settleTimer);
  settleTimer = 0;
  lastGesture = { name: null, at: 0 };
  const { view: named, problems } = readAddress();
  Object.assign(state, named);
  byId("message").textContent = problems.join(" ");
  byId("message").hidden = !problems.length;
  renderList();
  renderFigures();
}

function fillChoices(name) {
  const isScope = SCOPES.includes(name);
  const groups = groupBy(new Set([...requests, ...traffic]),
    (request) => request[name] || (isScope ? NONE : ""));
  groups.delete("");
  for (const [value, label, test] of GROUPS[name] ?? []) {
    if (requests.some(test)) byId(name).append(new Option(label, value));
  }
  for (const [value] of [...groups].sort((a, b) => b[1].length - a[1].length)) {
    byId(name).append(new Option(name === "cause" ? labelOf(value) : value, value));
  }
  byId(name).hidden = isScope && groups.size < 2;
}

function renderHeader() {
  byId("about").textContent = overview.about;
  byId("simulated").textContent = overview.simulated;
  byId("simulated").hidden = !overview.simulated;
  byId("notes").append(...overview.notes.map((note) => element("li", "", note)));
  byId("zone").options[0].text = `Local time (${localZone(WHOLE[0])})`;
  byId("zone").hidden = localZone(WHOLE[0]) === "UTC";
  const present = new Set(words);
  const keys = PHASES.filter((name) => present.has(name)).map((name) => [name, name]);
  if (requests.some(({ culprit, blame }) => culprit && blame.cause === "others_prefill")) {
    keys.push(["stall", "during its culprit's prefill"]);
  }
  byId("legend").append(...keys.map(([colour, label]) => element("span", "key", swatch(colour), label)));
  byId("summary").hidden = !traffic.length;
  document.querySelector("main").hidden = !requests.length;
}

for (const name of [...SCOPES, "cause", "outcome"]) fillChoices(name);
for (const name of CONTROLS) {
  const control = byId(name);
  const gesture = control.matches("input") ? name : null;
  control.addEventListener("input", () => change({ [name]: control.value }, { gesture }));
}
byId("reset").addEventListener("click", () => change(NO_FILTERS));
byId("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  const first = view.lanes.find((request) => view.matching.includes(request));
  const request = first ?? findRequests(state.search)[0];
  if (request) openRequest(request);
});

addEventListener("popstate", followAddress);
// A browser may refill the controls after Back, and the address is what counts.
addEventListener("pageshow", () => renderList());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  measureLanes();
  renderCharts();
});
new ResizeObserver(measureLanes).observe(byId("stage"));
addEventListener("resize", () => {
  if (plots.length && plots[0].plot.width !== bands.clientWidth + Y_AXIS) renderCharts();
});

renderHeader();
measureLanes();
followAddress();
if (state.selected) bringListIntoView();

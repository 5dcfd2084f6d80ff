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
function renderList() {
  for (const name of CONTROLS) if (byId(name).value !== state[name]) byId(name).value = state[name];
  const range = state.period ?? WHOLE;
  const digits = state.period?.some((time) => time % SECOND) ? 3 : 0;
  byId("period").replaceChildren(periodText(range[0], state.period ? range[1] : range[1] + SECOND - 1, digits),
    element("span", "muted", ` ${duration(range[1] - range[0])}`));
  byId("whole").hidden = !choicesInWords() && !state.search;
  const isNewList = isStale("list", ["period", ...SCOPES, ...FILTERS, "order"]);
  const isNewSelection = isStale("selection", ["selected"]);
  if (isNewList) filterLanes();
  if (isNewList || isNewSelection) arrangeLanes({ keepPlace: !isNewList });
  if (isStale("panel", ["selected", "zone"])) renderPanel();
  if (state.selected && (isNewSelection || isNewList)) reveal(state.selected);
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
    byId("peak").textContent = peak ? `up to ${number(peak)}${isEveryRequestListed ? "" : " of them"} in flight` : "";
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
  // Another list needs another axis, and a search is for another request than the selected one.
  if (["period", "order", ...SCOPES, ...FILTERS].some((name) => name in changes)) state.axis = null;
  if ("search" in changes) state.selected = null;
  Object.assign(state, changes);
  if (!goesOn) writeAddress({ replace: false });
  byId("message").hidden = true;
  renderList();
  if (!gesture) return settle();
  // Browsers also limit how often the address may change.
  clearTimeout(settleTimer);
  settleTimer = setTimeout(settle, SETTLE_MS);
}

function bringListIntoView() {
  document.querySelector("main").scrollIntoView({ block: "nearest" });
}

// The keys then act on it.
function openRequest(request) {
  change({ selected: request, axis: !isAligned() && overlaps(request, state.axis) ? state.axis : null });
  bringListIntoView();
  scroller.focus({ preventScroll: true });
}

function openCulprit(blame, request) {
  if (request) return openRequest(request);
  if (blame.id) return;
  change({ ...NO_FILTERS, blamed: blame.tenant });
  bringListIntoView();
}

function followAddress() {
  clearTimeout(settleTimer);
  settleTimer = 0;
  lastGesture = { name: null, at: 0 };
  const { view: named, problems } = readAddress();
  const isAnotherRequest = named.selected && named.selected !== state.selected;
  Object.assign(state, named);
  byId("message").textContent = problems.join(" ");
  byId("message").hidden = !problems.length;
  renderList();
  renderFigures();
  if (isAnotherRequest) bringListIntoView();
}

// The most frequent come first.
function fillChoices(name, values) {
  for (const [value, label, test] of GROUPS[name] ?? []) {
    if (requests.some(test)) byId(name).append(new Option(label, value));
  }
  const groups = [...groupBy(values, (value) => value)].sort((a, b) => b[1].length - a[1].length);
  const labels = { cause: labelOf, server: (value) => [value, aboutServer(value)].filter(Boolean).join(": ") };
  for (const [value] of groups) byId(name).append(new Option(labels[name]?.(value) ?? value, value));
  byId(name).hidden = SCOPES.includes(name) && groups.length < 2;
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
  if (!overview.slo) byId("role").lastElementChild.remove();
  byId("summary").hidden = !traffic.length;
  // With no trace there are no lanes, but the panel can still tell of a tenant.
  document.querySelector("main").classList.toggle("no-lanes", !requests.length);
}

byId("loading").remove();
fillChoices("tenant", [...entries.map(({ tenant }) => tenant), ...(exact[0]?.tenants ?? []).map(({ name }) => name)]
  .map((name) => name || NONE));
fillChoices("model", entries.map(({ model }) => model || NONE));
fillChoices("server", overview.servers.map(({ name }) => name)
  .sort(new Intl.Collator("en", { numeric: true }).compare));
for (const name of ["cause", "outcome"]) fillChoices(name, requests.flatMap(VALUES[name]));
for (const name of CONTROLS) {
  const control = byId(name);
  const gesture = control.matches("input") ? name : null;
  control.addEventListener("input", () => change({ [name]: control.value }, { gesture }));
}
byId("reset").addEventListener("click", () => change({ ...NO_FILTERS, selected: state.selected }));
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

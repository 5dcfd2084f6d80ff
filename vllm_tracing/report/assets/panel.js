// The side panel: what happened to the selected request, or else the slowest of those listed.

const MOST_VICTIMS = 20;
const MOST_SLOWEST = 8;

function linkTo(request, label, detail) {
  const link = button("link", () => openRequest(request), wrapped(label),
    element("span", "muted", detail));
  link.title = request ? label : `${label}: its trace is not in this report`;
  link.disabled = !request;
  return link;
}

function heading(text, onClose) {
  const close = button("", onClose, "×");
  close.setAttribute("aria-label", "Close");
  return element("div", "title", element("h2", "", text), close);
}

// A tenant whose requests are to blame together: its victims, and what it sent.
function tenantParts(tenant) {
  const victims = within([...trafficIn(state), ...uncounted], state)
    .filter(({ blame }) => blame && !blame.id && blame.tenant === tenant);
  const byCause = [...groupBy(victims, ({ blame }) => blame.cause)]
    .map(([cause, own]) => [cause, total(own, ({ blame }) => blame.time)]).sort((a, b) => b[1] - a[1]);
  const everyone = trafficIn({ ...state, tenant: "" });
  const sides = [true, false].map((isOwn) => everyone.filter((entry) => (entry.tenant === tenant) === isOwn));
  const medians = (field, format) => sides.map((own) => percentiles(own, field))
    .map((found) => (found ? format(found.p50) : "–"));
  const sent = table([`What it sent${about && ", estimated"}`, "It", "Others"], [
    ["Requests", ...sides.map((own) => number(sizeOf(own)))],
    ["Prompt tokens, p50", ...medians("inputTokens", number)],
    ["Output tokens, p50", ...medians("outputTokens", number)],
    ["Duration, p50", ...medians("length", duration)],
  ]);
  sent.id = "sent";
  const size = sizeOf(victims);
  const cost = size ? ` It cost each ${duration(total(byCause, ([, time]) => time) / size)} on average, `
    + `most of it through ${labelOf(byCause[0][0])}.` : "";
  return [
    heading(`Tenant ${tenant}`, () => change({ blamed: "" })),
    element("p", "sentence", `It is the culprit for ${about}${count(size, "request")} here.${cost}`),
    sent,
    offers("tenant", tenant)
      ? button("link", () => change({ ...NO_FILTERS, tenant, order: "cost" }), "List its own requests →") : null,
    ...(view.matching.length ? victimsPart(view.matching) : []),
  ];
}

function startingPoints() {
  const slowest = [...view.matching].sort((a, b) => b.length - a.length).slice(0, MOST_SLOWEST);
  return [
    element("h3", "", "Slowest of these"),
    ...slowest.map((request) => linkTo(request, request.id, duration(request.length))),
    element("p", "muted", "Click a lane to read what happened to that request, and which vLLM "
      + "setting bears on it. Ctrl + wheel zooms, a drag pans, and a double click zooms to a lane."),
  ];
}

function waterfallRow(label, phases, request, marks = []) {
  const track = element("div", "track");
  for (const phase of [...phases, ...marks]) {
    const bar = swatch(phase.name);
    bar.style.left = `min(${(100 * phase.start) / (request.length || 1)}%, 100% - 1px)`;
    bar.style.width = `${(100 * (phase.end - phase.start)) / (request.length || 1)}%`;
    if (phase.name === "stall") Object.assign(bar.style, { top: "3px", height: "5px" });
    track.append(bar);
  }
  const length = phases.reduce((sum, phase) => sum + phase.end - phase.start, 0);
  return [element("span", "", label), element("span", "number", duration(length)), track];
}

function waterfall(request) {
  const cells = PHASES.flatMap((name) => {
    const phases = phasesOf(request).filter((phase) => phase.name === name);
    const isInside = (stall) => phases.some(({ start, end }) => start <= stall.start && stall.end <= end);
    const marks = stallsOf(request).filter(isInside);
    return phases.length ? waterfallRow(name, phases, request, marks) : [];
  });
  const parts = [element("h3", "", "Phases"), element("div", "fall", ...cells)];
  if (request.parts.length) {
    const cells = request.parts.flatMap(([name, flat]) => waterfallRow(name, unpackPhases(flat), request));
    const some = request.parts.length < request.coreCount ? `${request.parts.length} of ` : "";
    const title = request.coreCount ? some + count(request.coreCount, "engine request") : "Its two halves";
    parts.push(element("h3", "", title), element("div", "fall", ...cells));
  }
  return parts;
}

function culpritPart({ blame, culprit, sentence }) {
  const name = `Culprit: ${culpritName(blame)}`;
  const link = blame.id
    ? linkTo(culprit, name, culprit ? "Go to it →" : "no trace here")
    : button("link", () => openCulprit(blame), wrapped(name), element("span", "muted", "Its victims →"));
  link.id = "to-culprit";
  if (sentence.includes(culpritName(blame))) return [link];
  const tenant = blame.id && blame.tenant ? ` Its tenant is ${blame.tenant}.` : "";
  const share = `Its own share was ${duration(blame.time)}, through ${labelOf(blame.cause)}.`;
  return [link, element("p", "muted share", share + tenant)];
}

function victimsPart(all) {
  const victims = [...all].sort((a, b) => b.blame.time - a.blame.time);
  const some = victims.length > MOST_VICTIMS ? `Worst ${MOST_VICTIMS} of ` : "";
  return [
    element("h3", "", some + count(victims.length, "victim")),
    ...victims.slice(0, MOST_VICTIMS)
      .map((victim) => linkTo(victim, victim.id, `lost ${duration(victim.blame.time)}`)),
  ];
}

function advicePart(request) {
  return pairs(request.advice).map(([setting, effect]) => element("div", "advice",
    words[setting] ? element("code", "", words[setting]) : null, words[effect]));
}

function factsPart({ facts, start, key }) {
  const all = [
    ...pairs(facts).map((fact) => fact.map((word) => words[word])),
    ["arrived", `${day(start)} ${clock(start, 3)} ${zone(start)}`],
    ["trace", key.slice(0, 32)],
    ["span", key.slice(32)],
  ].flatMap(([label, value]) => [element("dt", "", label), element("dd", "", value)]);
  return [element("h3", "", "Facts"), element("dl", "", ...all)];
}

function requestParts(request) {
  const outcome = element("span", isUnsuccessful(request) ? "worse" : "", request.outcome);
  const ledgers = [["ledger", "Where its time went", columns.ledger],
    ["first-token-ledger", "Before its first token", columns.firstTokenLedger]];
  const tables = ledgers.map(([id, title, ledger]) => {
    const totals = timeByCause([{ row: request.row }], ledger);
    return totals.length ? Object.assign(causeTable([title, "", ""], causeRows(totals, 1, Infinity)), { id }) : null;
  });
  const misses = Object.entries(columns.misses).filter(([, column]) => words[column[request.row]])
    .map(([limit, column]) => `${limitName(limit)} (${labelOf(words[column[request.row]])})`);
  return [
    heading(request.id, () => change({ selected: null })),
    element("div", "muted", outcome, ` · ${duration(request.length)}`),
    misses.length ? element("div", "missed worse", `Missed the SLO: ${misses.join(", ")}`) : null,
    element("p", "sentence", request.sentence),
    ...(request.blame ? culpritPart(request) : []),
    ...advicePart(request),
    ...tables,
    ...waterfall(request),
    ...factsPart(request),
    ...(request.victims.length ? victimsPart(request.victims) : []),
  ];
}

function renderPanel() {
  const panel = byId("panel");
  // The button that was pressed is about to go, and the keyboard must not be left nowhere.
  if (panel.contains(document.activeElement)) scroller.focus({ preventScroll: true });
  const parts = state.selected ? requestParts(state.selected)
    : state.blamed ? tenantParts(state.blamed) : startingPoints();
  panel.replaceChildren(...parts.filter(Boolean));
  panel.classList.toggle("open", Boolean(state.selected || state.blamed));
  // On a narrow screen the panel takes its room from the lanes.
  if (canvas.clientHeight !== view.height) measureLanes();
  panel.scrollTop = 0;
}

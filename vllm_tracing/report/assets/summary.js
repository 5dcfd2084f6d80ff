// The summary of the chosen scope: the SLO, latency, time by cause and culprits.

const MOST_CAUSES = 6;
const MEASURES = ["TTFT", "TPOT", "ITL", "Duration"];

function listLink(filters, label) {
  return button("text", () => {
    change({ ...NO_FILTERS, ...filters });
    bringListIntoView();
  }, label);
}

// Only traces can be listed.
const linkIfListed = (filters, label) => (requests.length ? listLink(filters, label) : element("span", "", label));
const limitName = (limit) => overview.slo.labels[limit] ?? limit;

function sloSummary({ slo }) {
  if (!slo) return [];
  const tableRows = Object.entries(slo.misses).flatMap(([limit, byCause]) => {
    const causes = Object.entries(byCause).sort((a, b) => b[1] - a[1]);
    const all = total(causes, ([, misses]) => misses);
    const main = causes.slice(0, 3).filter(([, misses], rank) => !rank || misses >= 0.05 * all)
      .map(([cause, misses]) =>
        element("div", "", `${labelOf(cause)} `, element("span", "muted", percent(misses / all))));
    return all ? [[limitName(limit), number(all), element("div", "", ...main)]] : [];
  });
  const isHalves = hasSplitRequests && state.server;
  return [
    element("h3", "", "SLO"),
    element("p", "met", element("b", "", shareMet(slo.attainment)), " met it",
      element("span", "muted", overview.slo.words)),
    tableRows.length ? table(["Missed", "Requests", "Through"], tableRows) : null,
    element("p", "counts",
      slo.missed ? linkIfListed({ role: "missed" }, `${number(slo.missed)} of ${number(slo.requests)} missed`) : null,
      slo.goodput === null ? null : `Goodput ${slo.goodput.toFixed(slo.goodput >= 10 ? 1 : 2)} a second`),
    isHalves &&
      element("p", "counts muted", "This judges the node's half. Clients wait for both, and miss more."),
  ];
}

// Outside the chosen period. Another incident would make a poor yardstick, so those are left out.
function usualLatency() {
  const badOn = groupBy(overview.periods ?? [], ({ server }) => server);
  const isUsual = (stretch) => !overlaps(stretch, state.period)
    && !badOn.get(stretch.server)?.some(({ start, end }) => stretch.start <= end && stretch.end >= start);
  const always = { ...state, period: null };
  const list = state.period ? trafficIn(always).filter(isUsual) : [];
  return list.length ? { ...latencyOf(list), ITL: tokenGaps(blocksIn(always).filter(isUsual)) } : null;
}

function latencySummary({ latency, requests: size, unsuccessful, preempted }) {
  const usual = usualLatency();
  const tableRows = MEASURES.filter((name) => latency[name]).map((name) => {
    const [own, other] = [latency[name], usual?.[name]?.p99];
    return [name, duration(own.p50), duration(own.p90),
      element("b", own.p99 >= 2 * other ? "worse" : "", duration(own.p99)),
      usual && element("span", "muted", duration(other))];
  });
  const usualHeading = element("span", "", `Usual p99${columns.isThinned ? " ≈" : ""}`);
  usualHeading.title = "Outside this period and every bad one";
  return [table(["Latency", "p50", "p90", "p99", usual && usualHeading], tableRows), element("p", "counts",
    element("b", "", size ? count(size, "request") : `No request matches: ${choicesInWords()}.`),
    unsuccessful ? linkIfListed({ outcome: ANY_UNSUCCESSFUL }, `${number(unsuccessful)} unsuccessful`) : null,
    preempted ? linkIfListed({ role: "preempted" }, `${number(preempted)} preempted`) : null)];
}

// The rows of a ledger, which is one request's or the mean of so many.
function causeRows(totals, size, most, nameOf = labelOf) {
  const whole = total(totals, ([, time]) => time);
  const shown = totals.filter(([, time]) => time >= whole * 0.005).slice(0, most);
  const rest = whole - total(shown, ([, time]) => time);
  const row = (name, time, colour) =>
    [name, shareBar(time / whole, colour), duration(time / size), percent(time / whole)];
  return [
    ...shown.map(([cause, time]) => row(nameOf(cause), time, CAUSES.get(cause).colour)),
    ...(rest > 0 ? [row(element("span", "muted", "the rest"), rest, "idle")] : []),
  ];
}

// The title also has the room above the bars.
function causeTable(headings, tableRows) {
  const node = table(headings, tableRows);
  node.rows[0].cells[0].colSpan = 2;
  return node;
}

function causeSummary(title, totals, size) {
  const listed = new Set(within(requests, state).flatMap(lossesOf));
  const nameOf = (cause) => (listed.has(cause) ? listLink({ cause }, labelOf(cause)) : labelOf(cause));
  return totals.length ? [causeTable([title, "Mean", "Share"], causeRows(totals, size, MOST_CAUSES, nameOf))] : [];
}

// Someone always leads the list. As in `explain`, no one is shown who would only pass for the cause.
function whyNoCulprit({ culprits, lost }) {
  if (!culprits.length) return "None of these requests names a culprit.";
  const isNamed = (overview.periods ?? []).some((bad) =>
    bad.hasCulprit && isOnServer(bad, state) && overlaps(bad, state.period));
  if (state.period && !isNamed && total(culprits, ({ time }) => time) < overview.leastOwed * lost) {
    return "No one: those that are named account for little of the time lost.";
  }
  const isNotable = ({ cause, beyondRoutine }) =>
    !CAUSES.get(cause)?.isRoutine || beyondRoutine >= overview.notableTime;
  return culprits.some(isNotable) ? null : "None caused more than the routine sharing of steps.";
}

// A chosen tenant's victims are other tenants' requests, so they are out of the scope.
function victimsOfTenant() {
  const { tenant } = state;
  const victims = tenant ? sizeOf(trafficIn({ ...state, tenant: "" }),
    ({ blame }) => blame && !blame.id && blame.tenant === tenant) : 0;
  const label = `This tenant is the culprit for ${about}${count(victims, "request")}`;
  return victims ? listLink({ tenant: "", blamed: tenant }, label) : null;
}

function culpritSummary(summary) {
  if (!summary.requests) return [];
  const why = whyNoCulprit(summary);
  const tableRows = (why ? [] : summary.culprits).map((culprit) => {
    const request = requestsBySpan.get(culprit.span);
    const name = wrapped(culpritName(culprit));
    name.title += `, through ${labelOf(culprit.cause)}`;
    if (culprit.id && !request) name.title += ". Its own trace is not in this report.";
    const link = culprit.id && !request ? name : button("text", () => openCulprit(culprit, request), name);
    return [link, number(culprit.victims), duration(culprit.time)];
  });
  const { withCulprit } = summary;
  return [
    why ? element("h3", "", "Culprits") : table(["Culprits", "Victims", "Its share"], tableRows),
    element("p", "counts", why && element("span", "muted", why),
      withCulprit ? linkIfListed({ role: "victim" }, `${count(withCulprit, "request")} with a culprit`) : null,
      victimsOfTenant()),
  ];
}

// A name can be any client's text, and the command may be pasted into a shell.
const quoted = (word) => (/^[\w.,:=/+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function explainCommand() {
  const options = [
    ...(state.period ?? []).map((time, side) => [side ? "--until" : "--since", dateOf(time).toISOString()]),
    ...SCOPES.filter((name) => state[name])
      .map((name) => ["--where", `${name}=${state[name] === NONE ? "" : state[name]}`]),
    overview.slo ? ["--slo", overview.slo.option] : [],
  ];
  const parts = [["vllm-tracing", "explain", "FILE"], ...options].filter((part) => part.length);
  // A line breaks only between options.
  const spans = parts.map((part) => element("span", "", part.map(quoted).join(" ")));
  return element("code", "", ...spans.flatMap((span) => [" ", span]).slice(1));
}

function sourceOf(summaries) {
  const estimate = summaries.some(({ isEstimate }) => isEstimate) ? "Estimated from a part of the requests."
    : summaries[0].isItlEstimate && `ITL is from blocks of ${roundDuration(overview.blockLength)}.`;
  return [
    estimate && Object.assign(element("span", "", estimate), { id: "estimate" }),
    estimate ? "Exact figures: " : "The same in a terminal: ",
    explainCommand(),
  ];
}

function renderSummary() {
  const summary = summaryOf(state);
  // All tenants and servers stay listed while one is chosen, to compare and to choose another.
  const [ofTenants, ofServers] = ["tenant", "server"].map((name) =>
    (state[name] ? summaryOf({ ...state, [name]: "" }) : summary));
  const parts = {
    slo: sloSummary(summary),
    latency: latencySummary(summary),
    causes: causeSummary("Where the time went", summary.causes, summary.requests),
    "first-token": causeSummary("Before the first token", summary.firstTokenCauses, summary.withFirstToken),
    culprits: culpritSummary(summary),
    tenants: byId("tenant").hidden ? [] : tenantSummary(ofTenants),
    servers: hasSeveralServers ? serverSummary(ofServers) : [],
    source: sourceOf([summary, ofTenants, ofServers]),
  };
  for (const [id, children] of Object.entries(parts)) redrawPart(byId(id), children);
}

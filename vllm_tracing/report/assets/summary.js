// The summary of the chosen period and tenant: latency, time by cause, culprits and tenants.

const MOST_ROWS = 5;
const MOST_CAUSES = 6;

// Another incident would make a poor yardstick for the chosen period.
const isUsual = (stretch) => !isInPeriod(stretch) && !(overview.periods ?? []).some((bad) =>
  bad.server === stretch.server && stretch.start <= bad.end && stretch.end >= bad.start);

function latencySummary(list, usual) {
  const seconds = hasTokenGaps() ? secondsInScope() : [];
  const those = (test) => seconds.filter((second) =>
    test({ server: second.server, start: middleOf(second), end: middleOf(second) }));
  const inside = latencyOf(list, those(isInPeriod));
  const outside = usual.length ? latencyOf(usual, those(isUsual)) : null;
  const tableRows = Object.entries(inside).filter(([, own]) => own).map(([name, own]) => {
    const other = outside?.[name]?.p99;
    const cells = [name, duration(own.p50), duration(own.p90),
      element("b", own.p99 >= 2 * other ? "worse" : "", duration(own.p99))];
    return outside ? [...cells, element("span", "muted", duration(other))] : cells;
  });
  const usualHeading = element("span", "", "Usual p99");
  usualHeading.title = "Outside this period and every bad one";
  const headings = ["Latency", "p50", "p90", "p99", ...(outside ? [usualHeading] : [])];
  const unsuccessful = scaled(list.filter(isUnsuccessful).length);
  const preempted = scaled(list.filter((request) => request.preemptions).length);
  return [table(headings, tableRows), element("p", "counts",
    element("b", "", count(scaled(list.length), "request")),
    unsuccessful ? listLink({ outcome: ANY_UNSUCCESSFUL }, `${number(unsuccessful)} unsuccessful`) : null,
    preempted ? listLink({ role: "preempted" }, `${number(preempted)} preempted`) : null)];
}

function listLink(filters, label) {
  return button("text", () => {
    change({ ...NO_FILTERS, ...filters, selected: null });
    bringListIntoView();
  }, label);
}

// The rows of a ledger, which is one request's or the mean of many.
function causeRows(list, most, nameOf = (cause) => cut(labelOf(cause))) {
  const totals = timeByCause(list);
  const whole = total(totals, ([, time]) => time);
  const shown = totals.filter(([, time]) => time >= whole * 0.005).slice(0, most);
  const rest = whole - total(shown, ([, time]) => time);
  const row = (name, time, colour) =>
    [name, shareBar(time / whole, colour), duration(time / list.length), percent(time / whole)];
  return [
    ...shown.map(([cause, time]) => row(nameOf(cause), time, CAUSES.get(cause).colour)),
    ...(rest > 0 ? [row(element("span", "muted", "the rest"), rest, "idle")] : []),
  ];
}

function causeSummary(list) {
  const mainCauses = new Set(list.map((request) => request.cause));
  const nameOf = (cause) =>
    (mainCauses.has(cause) ? listLink({ cause }, cut(labelOf(cause))) : cut(labelOf(cause)));
  const tableRows = causeRows(list, MOST_CAUSES, nameOf);
  return [table(["Where the time went", "", "Mean", "Share"], tableRows)];
}

function culpritSummary(list) {
  const culprits = culpritsOf(list);
  const tableRows = culprits.slice(0, MOST_ROWS).map(({ victims, time }) => {
    const { blame, culprit } = victims[0];
    const name = cut(culpritName(blame));
    name.title += `, through ${labelOf(blame.cause)}`;
    if (!culprit && blame.id) name.title += ". Its own trace is not in this report.";
    let link = culprit ? button("text", () => openRequest(culprit), name) : name;
    if (!blame.id && offers("tenant", blame.tenant)) {
      link = button("text", () => change({ tenant: blame.tenant }), name);
    }
    return [link, number(scaled(victims.length)), duration(scaled(time))];
  });
  const victims = scaled(total(culprits, (culprit) => culprit.victims.length));
  const note = victims
    ? listLink({ role: "victim" }, `${count(victims, "request")} with a culprit`)
    : element("span", "muted", "No request names a culprit.");
  const headings = victims ? ["Culprits", "Victims", "Its share"] : ["Culprits"];
  return [table(headings, tableRows), element("p", "counts", note)];
}

// All tenants stay listed while one is chosen, for comparison and to choose another.
function tenantSummary() {
  const tenants = tenantsOf(traffic.filter((request) =>
    isInPeriod(request) && hasValue(request, "model") && hasValue(request, "server")));
  const shown = tenants.filter(({ name }, rank) => rank < MOST_ROWS || name === state.tenant);
  const tableRows = shown.map(({ name, requests: own, ttft, lost, cost }) => {
    const link = button("text", () => change({ tenant: name === state.tenant ? "" : name }), cut(name));
    link.setAttribute("aria-pressed", name === state.tenant);
    return [link, number(scaled(own)), duration(ttft), duration(scaled(lost)), duration(scaled(cost))];
  });
  const more = tenants.length - shown.length;
  return [table(["Tenants", "Requests", "TTFT p99", "Lost", "Cost others"], tableRows),
    ...(more ? [element("p", "counts muted", `and ${number(more)} more`)] : [])];
}

function renderSummary() {
  const scope = traffic.filter(isInScope);
  const list = scope.filter(isInPeriod);
  byId("latency").replaceChildren(...latencySummary(list, scope.filter(isUsual)));
  byId("causes").replaceChildren(...causeSummary(list));
  byId("culprits").replaceChildren(...culpritSummary(list));
  byId("tenants").hidden = byId("tenant").hidden;
  if (!byId("tenants").hidden) byId("tenants").replaceChildren(...tenantSummary());
}

// The tenants and the servers, side by side.

const MOST_GROUPS = 6;
const SPARK_POINTS = 32;
const opened = new Set(); // The lists that show all of their rows.

function moreButton(list, hidden, render) {
  if (!hidden && !opened.has(list)) return null;
  const toggle = () => {
    if (!opened.delete(list)) opened.add(list);
    render();
  };
  return element("p", "counts", button("text more", toggle, hidden ? `and ${number(hidden)} more` : "Show fewer"));
}

function scopeLink(key, name) {
  const link = button("text", () => change({ [key]: name === state[key] ? "" : name }), wrapped(name));
  link.setAttribute("aria-pressed", name === state[key]);
  return link;
}

const firstOf = (list, groups, mustShow) =>
  groups.filter((group, rank) => opened.has(list) || rank < MOST_GROUPS || mustShow(group));
const metCell = ({ slo }) => overview.slo && (slo ? shareMet(slo.attainment) : "–");

// Those that cost others most come first, then the largest. A culprit is never hidden.
function tenantSummary(summary) {
  const tenants = summary.tenants.map((group) => ({ ...group, name: group.name || NONE }))
    .sort((a, b) => b.cost - a.cost || b.requests - a.requests);
  const blamed = new Set(whyNoCulprit(summary) ? [] : summary.culprits.map(({ tenant }) => tenant));
  const shown = firstOf("tenants", tenants, ({ name }) => name === state.tenant || blamed.has(name));
  const shareOf = (group, field) => (summary[field] ? percent(group[field] / summary[field]) : "–");
  const tableRows = shown.map((group) => [
    scopeLink("tenant", group.name), number(group.requests), metCell(group), duration(group.latency.TTFT?.p99),
    duration(group.lost / group.requests), shareOf(group, "deviceTime"), shareOf(group, "cost"),
  ]);
  const headings = ["Tenants", "Requests", overview.slo && "SLO met", "TTFT p99", "Lost each", "Device", "Cost others"];
  const more = moreButton("tenants", tenants.length - shown.length, renderSummary);
  return tenants.length ? [table(headings, tableRows), more] : [];
}

function sparkline(values, top) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [picture, bars] = [make("svg"), make("path")];
  picture.setAttribute("viewBox", `0 0 ${values.length} 1`);
  picture.setAttribute("preserveAspectRatio", "none");
  const bar = (value, i) => (value ? `M${i} 1v${-Math.max(value / top, 0.04)}h.85V1z` : "");
  bars.setAttribute("d", values.map(bar).join(""));
  picture.append(bars);
  return picture;
}

// What tells a server from the others, where they differ in it.
function aboutServer(name) {
  const { role, model, served: own } = overview.servers.find((server) => server.name === name);
  const models = new Set(overview.servers.map((server) => server.model).filter(Boolean));
  const isPartTime = own.length && own[1] - own[0] < 0.75 * (WHOLE[1] - WHOLE[0]);
  const parts = [role, models.size > 1 && model, isPartTime && `${moment(own[0])} to ${moment(own[1])}`];
  return parts.filter(Boolean).join(", ");
}

// The slow come first, then the busy. Load and step time are known only for all of the report.
function serverSummary(summary) {
  const ranks = new Map(overview.replicas.map((replica, rank) => [replica.name, { ...replica, rank }]));
  const rankOfServer = ({ name }) => (ranks.get(name)?.finding ? ranks.get(name).rank : ranks.size);
  const servers = [...summary.servers]
    .sort((a, b) => rankOfServer(a) - rankOfServer(b) || b.latency.TTFT?.p90 - a.latency.TTFT?.p90);
  const shown = firstOf("servers", servers, ({ name }) => name === state.server);
  const hasFactors = ranks.size > 0 && !state.period && !state.tenant && !state.model;
  const factor = (value, standsOut) =>
    (hasFactors ? element("span", standsOut ? "worse" : "", value ? `×${value.toFixed(2)}` : "–") : null);
  const range = state.period ?? WHOLE;
  const buckets = new Buckets(range, (range[1] - range[0]) / SPARK_POINTS);
  const arrivals = groupBy(within(trafficByNode, { ...state, server: "" }), (entry) => entry.server);
  const p90 = (own) => percentiles(served(own), "ttft")?.p90 ?? null;
  const lines = shown.map(({ name }) => buckets.summarize(arrivals.get(name) ?? [], ({ start }) => start, p90));
  const top = highest(lines.flat());
  const tableRows = shown.map((group, index) => {
    const replica = ranks.get(group.name) ?? {};
    return [
      element("div", "", scopeLink("server", group.name), element("small", "", aboutServer(group.name))),
      number(group.requests), metCell(group),
      factor(replica.load, replica.isBusy), factor(replica.stepTime, replica.isSlow),
      duration(group.latency.TPOT?.p50), duration(group.latency.TTFT?.p90), sparkline(lines[index], top),
    ];
  });
  const headings = ["Servers", "Requests", overview.slo && "SLO met", hasFactors ? "Load" : null,
    hasFactors ? "Step time" : null, "TPOT p50", "TTFT p90", `Over time, up to ${duration(top)}`];
  const more = moreButton("servers", servers.length - shown.length, renderSummary);
  return servers.length ? [table(headings, tableRows), more] : [];
}

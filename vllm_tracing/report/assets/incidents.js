// The list beside the charts: bad periods, freezes, crashes and starts.

const MOST_IDS = 12;
const MOST_INCIDENTS = 20;

const incidents = [
  ...(overview.periods ?? []).map((period, index) =>
    ({ ...period, kind: "bad", flag: `${index + 1}` })),
  ...overview.events.map((event) => ({ ...event, flag: event.title })),
].sort((a, b) => a.start - b.start);

const hasSeveralServers = overview.servers.length > 1;

// To the millisecond, so that the summary counts the requests that the period's sentence does.
function periodOf({ start, end }) {
  const from = Math.floor(start / 1000) * 1000;
  return [from, Math.max(Math.ceil(end / 1000) * 1000, from + SECOND)];
}

function chooseIncident(incident) {
  const server = hasSeveralServers && offers("server", incident.server) ? incident.server : "";
  change({ ...EVERYTHING, period: periodOf(incident), server });
}

function batchLinks({ start, end, ids, joined }) {
  const links = ids.slice(0, MOST_IDS).map((id, index) => {
    // Clients can repeat an id, so it must also have been in flight then.
    const request = findRequests(id).find((r) => r.start <= end && r.end >= start - SECOND);
    return linkTo(request, id, index < joined ? "had just joined" : "");
  });
  const more = ids.length - links.length;
  return more ? [...links, element("p", "muted", `and ${number(more)} more`)] : links;
}

function eventDetails(event) {
  const { ids, details } = event;
  if (!ids.length && !details.length) return null;
  const summary = element("summary", "", ids.length ? "Its requests, and where it stood" : "Details");
  // Only when asked, as each link is a search through all requests.
  summary.addEventListener("click", () => summary.after(...batchLinks(event)), { once: true });
  return element("details", "", summary, details.length ? element("pre", "", details.join("\n")) : null);
}

function incidentItem(incident) {
  const { kind, start, end, server } = incident;
  const when = kind === "bad" ? `${moment(start)} to ${clock(end + SECOND - 1)}${zoneIfUnclear(end)}` : moment(start);
  const flag = element("span", `flag ${kind}`, incident.flag);
  incident.button = button("incident", () => chooseIncident(incident),
    element("span", "heading", flag, kind === "bad" ? element("b", "", incident.title) : null,
      element("span", "muted", when + (hasSeveralServers ? ` on ${server}` : ""))),
    element("span", "what", incident.what),
    incident.why ? element("span", "why", incident.why) : null);
  return element("div", "", incident.button, kind === "bad" ? null : eventDetails(incident));
}

// The replicas that are slower than their peers, or get more load, over all of the report.
function replicaFindings() {
  const named = overview.replicas.filter(({ finding }) => finding);
  if (!named.length) return [];
  return [element("h3", "", "Replicas"), ...named.map(({ name, finding }) =>
    button("incident finding", () => change({ ...EVERYTHING, server: name }), finding))];
}

function withoutBadPeriods() {
  const untold = overview.unjudged.filter((server) => isOnServer({ server }, state));
  if (overview.periods === null || (state.server && untold.length)) return "Too little traffic to tell.";
  const none = "nothing stayed far from its usual level.";
  return untold.length
    ? `Too little traffic to tell on ${untold.slice(0, 4).join(", ")}. On the others, ${none}` : `None: ${none}`;
}

function renderIncidents() {
  const own = incidents.filter((incident) => isOnServer(incident, state));
  const gravityOf = ({ kind, severity }) => severity ?? (kind === "startup" ? 0 : Number.MAX_VALUE);
  const worst = new Set([...own].sort((a, b) => gravityOf(b) - gravityOf(a))
    .slice(0, opened.has("incidents") ? Infinity : MOST_INCIDENTS));
  redrawPart(byId("incident-list"), [
    ...replicaFindings(),
    element("h3", "", "Bad periods"),
    own.some(({ kind }) => kind === "bad") ? null : element("p", "muted", withoutBadPeriods()),
    ...own.filter((incident) => worst.has(incident)).map(incidentItem),
    moreButton("incidents", own.length - worst.size, () => {
      renderIncidents();
      markChosenIncident();
    }),
    ...overview.crashTraits.map((sentence) => element("p", "", sentence)),
    traffic.length ? element("p", "muted", "Drag across the charts to choose any period.") : null,
  ]);
}

function markChosenIncident() {
  for (const incident of incidents) {
    incident.button?.setAttribute("aria-pressed", `${periodOf(incident)}` === `${state.period}`);
  }
}

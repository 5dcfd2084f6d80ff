// The list beside the charts: bad periods, freezes, crashes and starts.

const MOST_IDS = 12;

const incidents = [
  ...(overview.periods ?? []).map((period, index) =>
    ({ ...period, kind: "bad", flag: `${index + 1}` })),
  ...overview.events.map((event) => ({ ...event, flag: event.title })),
].sort((a, b) => a.start - b.start);

const hasSeveralServers =
  new Set([...requests, ...traffic, ...incidents].map(({ server }) => server)).size > 1;

// In whole seconds, as `explain` suggests them for --since and --until.
function periodOf({ start, end }) {
  const from = Math.floor(start / SECOND) * SECOND;
  return [from, Math.max(Math.ceil(end / SECOND) * SECOND, from + SECOND)];
}

function chooseIncident(incident) {
  const canChoose = !byId("server").hidden && offers("server", incident.server);
  const server = canChoose ? incident.server : "";
  change({ period: periodOf(incident), following: true, server, selected: null });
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
  const when = kind === "bad" ? `${moment(start)} to ${clock(periodOf(incident)[1])}` : moment(start);
  const flag = element("span", `flag ${kind}`, incident.flag);
  incident.button = button("incident", () => chooseIncident(incident),
    element("span", "heading", flag, element("b", "cut", kind === "bad" ? incident.title : ""),
      element("span", "muted", when)),
    element("span", "what", (hasSeveralServers ? `${server}: ` : "") + incident.what),
    incident.why ? element("span", "why", incident.why) : null);
  return element("div", "", incident.button, kind === "bad" ? null : eventDetails(incident));
}

function renderIncidents() {
  const listed = incidents.filter(isOnServer);
  const none = overview.periods === null
    ? "Too little traffic to tell: it takes over a minute's worth."
    : "None: nothing stayed far from its usual level.";
  byId("incident-list").replaceChildren(
    element("h3", "", "Bad periods"),
    ...(listed.some(({ kind }) => kind === "bad") ? [] : [element("p", "muted", none)]),
    ...listed.map(incidentItem),
    ...overview.crashTraits.map((sentence) => element("p", "", sentence)),
    ...(traffic.length ? [element("p", "muted", "Drag across the charts to choose any period.")] : []));
}

function markChosenIncident() {
  for (const incident of incidents) {
    incident.button?.setAttribute("aria-pressed", `${periodOf(incident)}` === `${state.period}`);
  }
}

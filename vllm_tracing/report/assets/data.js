// What rows.py and overview.py wrote, as objects. Times are microseconds from `overview.originMs`.
// Client text reaches the page only as text nodes and through fillText, never as HTML.

const byId = (id) => document.getElementById(id);
const { overview, rows, words, scale, traffic: trafficRows } = JSON.parse(byId("data").textContent);
byId("data").remove();

const SECOND = 1e6;
const PHASES = [
  "preprocess", "queue", "prefill", "decode", "preempted", "recompute", "idle", "respond",
  "handover",
];
const WHOLE = [overview.extent[0], Math.max(overview.extent[1], overview.extent[0] + 1e4)];

const CAUSES = new Map(overview.causes.map(([name, label, colour, isLoss]) =>
  [name, { label, colour, isLoss }]));
const labelOf = (cause) => CAUSES.get(cause)?.label ?? cause;

function pairs(flat) {
  return flat.flatMap((item, index) => (index % 2 ? [] : [[item, flat[index + 1]]]));
}

function unpackPhases(flat) {
  const phases = [];
  for (let i = 0; i < flat.length; i += 4) {
    phases.push({
      name: words[flat[i]], start: flat[i + 1], end: flat[i + 2], reason: words[flat[i + 3]],
    });
  }
  return phases;
}

function unpackBlame([index, id, tenant, cause, time, span]) {
  return { index, id: words[id], span, tenant: words[tenant], cause: words[cause], time };
}

function unpackFigures(row) {
  const [start, length, outcome, turnedAway, tenant, model, server, ttft, tpot, deviceTime, cost,
    preemptions, cause, ledger, blame] = row;
  let lost = 0;
  for (let i = 0; i < ledger.length; i += 2) {
    if (CAUSES.get(words[ledger[i]]).isLoss) lost += ledger[i + 1];
  }
  return {
    start, length, turnedAway, ttft, tpot, deviceTime, cost, lost, preemptions, ledger,
    end: start + length, outcome: words[outcome], cause: words[cause],
    tenant: words[tenant], model: words[model], server: words[server],
    blame: blame && unpackBlame(blame), culprit: null,
  };
}

// Those with a trace, in order of arrival. Ledger, phases, advice and facts stay flat until shown.
const requests = rows.map((row, index) => {
  const [figures, id, otherIds, key, flatPhases, cores, coreCount, sentence, advice, facts] = row;
  return Object.assign(unpackFigures(figures), {
    index, id, otherIds, key, flatPhases, cores, coreCount, sentence, advice, facts,
    victims: [], lane: -1, phases: null, stalls: null,
  });
});
rows.length = 0;
for (const request of requests) {
  request.culprit = requests[request.blame?.index] ?? null;
  request.culprit?.victims.push(request);
}

// Figures come from all of the traffic, whatever the sampling. Each entry stands for `scale`.
const traffic = trafficRows?.map((row) => (Array.isArray(row) ? unpackFigures(row) : requests[row]))
  ?? requests;
const scaled = (amount) => amount && Math.round(amount * scale);
if (trafficRows) {
  // An entry with no trace knows its culprit only by the span id.
  const bySpan = new Map(requests.map((request) => [request.key.slice(32), request]));
  const ids = new Map(requests.map(({ blame }) => [blame?.span, blame?.id]));
  for (const entry of traffic.filter(({ key, blame }) => !key && blame?.id)) {
    entry.culprit = bySpan.get(entry.blame.span) ?? null;
    entry.blame.id = entry.culprit?.id ?? ids.get(entry.blame.span) ?? entry.blame.id;
  }
}

const timelines = overview.timelines.map(({ server, seconds }) => ({
  server,
  seconds: seconds.map(([start, running, waiting, kv, slow, gapLengths, gapCounts]) =>
    ({ server, start, running, waiting, kv, slow, gapLengths, gapCounts })),
}));

// An engine's half of a request has no outcome, which is not a failure.
const isUnsuccessful = (request) => request.outcome !== "success" && request.outcome !== "unknown";
const culpritName = (blame) => blame.id || `tenant ${blame.tenant}`;

function phasesOf(request) {
  return (request.phases ??= unpackPhases(request.flatPhases));
}

// Where a victim shared steps with its culprit's prefill, from the victim's own start.
function stallsOf(request) {
  if (request.stalls) return request.stalls;
  request.stalls = [];
  if (!request.culprit || request.blame.cause !== "others_prefill") return request.stalls;
  const shift = request.culprit.start - request.start;
  for (const cause of phasesOf(request.culprit)) {
    if (cause.name !== "prefill" && cause.name !== "recompute") continue;
    for (const own of phasesOf(request)) {
      const start = Math.max(own.start, cause.start + shift);
      const end = Math.min(own.end, cause.end + shift);
      const isInSteps = own.name === "decode" || own.name === "prefill";
      if (isInSteps && end > start) request.stalls.push({ name: "stall", start, end });
    }
  }
  return request.stalls;
}

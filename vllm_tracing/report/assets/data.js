// What page.py wrote, as objects. Times are microseconds from `overview.originMs`.
// Client text reaches the page only as text nodes and through fillText, never as HTML.

const byId = (id) => document.getElementById(id);
const { overview, words, exact, traffic: columns } = reportData;

const SECOND = 1e6;
const PHASES = [
  "preprocess", "queue", "prefill", "decode", "preempted", "recompute", "idle", "respond",
  "handover",
];
const WHOLE = [overview.extent[0], Math.max(overview.extent[1], overview.extent[0] + 1e4)];

const CAUSES = new Map(Object.entries(overview.causes));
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

const culpritIds = new Map(Object.entries(columns.culprits));

function blameIn({ numbers, texts }, row) {
  const [span, tenant] = [words[texts.culprit_span_id[row]], words[texts.culprit_tenant[row]]];
  if (!span && !tenant) return null;
  return {
    id: span && culpritIds.get(span), span, tenant, cause: words[texts.culprit_cause[row]],
    time: numbers.culprit_time[row] ?? 0, beyondRoutine: numbers.beyond_routine[row],
  };
}

const lossColumns = Object.entries(columns.ledger)
  .filter(([cause]) => CAUSES.get(cause).isLoss).map(([, column]) => column);
const missColumns = Object.values(columns.misses);

// An entry stands for `count` rows of the files, and each of those for `weight` requests.
const entries = columns.numbers.start.map((start, row) => {
  const { numbers, texts } = columns;
  return {
    row, start, length: numbers.duration[row], end: start + numbers.duration[row],
    count: numbers.count[row], weight: columns.weights[row],
    ttft: numbers.first_token[row], tpot: numbers.per_token[row],
    inputTokens: numbers.input_tokens[row], outputTokens: numbers.output_tokens[row],
    deviceTime: numbers.device_time[row], cost: numbers.delayed_others[row],
    lost: lossColumns.reduce((sum, column) => sum + column[row], 0),
    preemptions: numbers.preemptions[row], turnedAway: numbers.turned_away[row],
    isJudged: numbers.is_judged[row],
    isMissed: missColumns.some((column) => words[column[row]]),
    outcome: words[texts.outcome[row]], cause: words[texts.cause[row]],
    tenant: words[texts.tenant[row]], model: words[texts.model[row]],
    server: words[texts.server[row]], prefillServer: words[texts.prefill_server[row]],
    blame: blameIn(columns, row),
  };
});

// Figures come from all of the traffic, whatever the sampling. A server's are of its own half of
// a request that was split between two nodes.
const traffic = entries.slice(0, columns.firstByNode).filter((entry) => entry.count);
const about = columns.isThinned ? "about " : ""; // Goes before a count that is an estimate.
const hasSplitRequests = columns.firstByNode < entries.length;
const trafficByNode = hasSplitRequests ? entries.slice(columns.firstByNode) : traffic;
// Traces that are in no figure, since sampling kept them for being bad. They do name culprits.
const uncounted = columns.uncounted.map((row) => ({ ...entries[row], count: 1 }));

// Those with a trace, in order of arrival. Phases, advice and facts stay flat until shown.
const requests = reportData.requests.map((trace, index) =>
  ({ ...entries[trace.row], ...trace, index, victims: [], lane: -1, phases: null, stalls: null, culprit: null }));
reportData.requests = null;
for (const request of requests) {
  request.culprit = (request.blame && requests[request.culpritIndex]) ?? null;
  request.culprit?.victims.push(request);
}
const requestsBySpan = new Map(requests.map((request) => [request.key.slice(32), request]));

// The engines' state in blocks of a second, or of several in a large report.
const blocks = overview.timelines.flatMap(({ server, blocks: own }) =>
  own.map(([start, running, waiting, kv, slow, gapLengths, gapCounts]) => {
    const middle = start + overview.blockLength / 2;
    return { server, start: middle, end: middle, running, waiting, kv, slow, gapLengths, gapCounts };
  }));
const serversWithTimeline = new Set(blocks.map(({ server }) => server));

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

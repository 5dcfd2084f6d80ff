// Figures over a set of requests. They follow analysis/figures.py, so that `explain` agrees.

// A period holds the requests that were in flight at some moment of it.
const isInPeriod = (request) => !state.period
  || (request.start <= state.period[1] && request.end >= state.period[0]);
const hasValue = (request, name) => !state[name] || (request[name] || NONE) === state[name];
const isInScope = (request) => SCOPES.every((name) => hasValue(request, name));
const isOnServer = (part) => !state.server || part.server === state.server;

// The engines' seconds cover all of their traffic, so they say nothing about one tenant or model.
const hasTokenGaps = () => timelines.length > 0 && !state.tenant && !state.model;
const secondsInScope = () => timelines.filter(isOnServer).flatMap(({ seconds }) => seconds);

const rankOf = (samples, percentile) => Math.ceil((samples * percentile) / 100);

// By nearest rank, so that each is a value that some request really had.
function percentiles(values) {
  const sorted = new Float64Array(values.filter((value) => value !== null)).sort();
  if (!sorted.length) return null;
  const [p50, p90, p99] = [50, 90, 99].map((p) => sorted[rankOf(sorted.length, p) - 1]);
  return { p50, p90, p99 };
}

// ITL: every gap between two outputs of every request, from the engines' histograms.
function tokenGaps(seconds) {
  const histogram = new Map();
  let total = 0;
  for (const { gapLengths, gapCounts } of seconds) {
    gapLengths.forEach((length, i) => {
      histogram.set(length, (histogram.get(length) ?? 0) + gapCounts[i]);
      total += gapCounts[i];
    });
  }
  if (!total) return null;
  const lengths = [...histogram.keys()].sort((a, b) => a - b);
  const [p50, p90, p99] = [50, 90, 99].map((percentile) => {
    let left = rankOf(total, percentile);
    return lengths.find((length) => (left -= histogram.get(length)) <= 0);
  });
  return { p50, p90, p99 };
}

// A refusal takes a millisecond, and would flatter the latency.
const served = (list) => list.filter((request) => !request.turnedAway);

function latencyOf(list, seconds) {
  const of = (field) => percentiles(served(list).map((request) => request[field]));
  return { TTFT: of("ttft"), TPOT: of("tpot"), ITL: tokenGaps(seconds), Duration: of("length") };
}

// As [cause, time], the largest first.
function timeByCause(list) {
  const totals = new Map();
  for (const { ledger } of list) {
    for (let i = 0; i < ledger.length; i += 2) {
      totals.set(ledger[i], (totals.get(ledger[i]) ?? 0) + ledger[i + 1]);
    }
  }
  return [...totals].map(([word, time]) => [words[word], time]).sort((a, b) => b[1] - a[1]);
}

function groupBy(list, keyOf) {
  const groups = new Map();
  for (const item of list) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

// Null if none of them has a value.
function total(list, valueOf) {
  let sum = null;
  for (const item of list) if (valueOf(item) !== null) sum += valueOf(item);
  return sum;
}

// By each one's own share of what these requests lost.
function culpritsOf(list) {
  const groups = groupBy(list.filter((request) => request.blame),
    (victim) => victim.culprit ?? culpritName(victim.blame));
  return [...groups.values()]
    .map((victims) => ({ victims, time: total(victims, (victim) => victim.blame.time) }))
    .sort((a, b) => b.time - a.time);
}

// Those that cost others most come first, then the largest.
function tenantsOf(list) {
  return [...groupBy(list, (request) => request.tenant || NONE)]
    .map(([name, own]) => ({
      name,
      requests: own.length,
      ttft: percentiles(served(own).map((request) => request.ttft))?.p99,
      lost: total(own, (request) => request.lost),
      cost: total(own, (request) => request.cost),
    }))
    .sort((a, b) => b.cost - a.cost || b.requests - a.requests);
}

// Calls onLevel(from, to, open) for each stretch of time between two of these starts and ends.
function sweep(starts, ends, onLevel) {
  [starts, ends] = [starts, ends].map((times) => new Float64Array(times).sort());
  for (let started = 0, ended = 0, from = starts[0]; ended < ends.length;) {
    const isStart = started < starts.length && starts[started] < ends[ended];
    const to = isStart ? starts[started] : ends[ended];
    if (to > from) onLevel(from, to, started - ended);
    from = to;
    if (isStart) started++;
    else ended++;
  }
}

function peakInFlight(list, [first, last]) {
  let peak = Math.min(list.length, 1);
  sweep(list.map((r) => r.start), list.map((r) => r.end), (from, to, open) => {
    if (to > first && from < last) peak = Math.max(peak, open);
  });
  return peak;
}

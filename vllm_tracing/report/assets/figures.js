// Figures over a set of requests. They follow analysis/figures.py, so that `explain` agrees.

// A scope is a period, a tenant, a model and a server, as in `state`. Any of them can be absent.
// A period holds the requests that were in flight at some moment of it.
const overlaps = (stretch, period) => !period || (stretch.start <= period[1] && stretch.end >= period[0]);
const isOnServer = (part, { server }) => !server || part.server === server || part.prefillServer === server;
const hasLabels = (entry, scope) => isOnServer(entry, scope)
  && (!scope.tenant || (entry.tenant || NONE) === scope.tenant)
  && (!scope.model || (entry.model || NONE) === scope.model);
const within = (list, scope) => list.filter((entry) => overlaps(entry, scope.period) && hasLabels(entry, scope));
const trafficIn = (scope) => within(scope.server ? trafficByNode : traffic, scope);

const hasTimeline = ({ server }) => (server ? serversWithTimeline.has(server) : blocks.length > 0);
// The engines' blocks cover all of their traffic, so they say nothing about one tenant or model.
const hasTokenGaps = (scope) => hasTimeline(scope) && !scope.tenant && !scope.model;
const blocksIn = ({ period, server }) => within(blocks, { period, server });

const rankOf = (samples, percentile) => Math.ceil((samples * percentile) / 100);
const COUNTS = 2 ** 14; // A value and its count are sorted as one number, which is far quicker.

// By nearest rank, so that each is a value that some request really had.
function percentiles(list, field) {
  const known = list.filter((entry) => entry[field] !== null);
  if (!known.length) return null;
  const sorted = new Float64Array(known.map((entry) => entry[field] * COUNTS + entry.count)).sort();
  const samples = sizeOf(known);
  let [index, seen] = [-1, 0];
  const [p50, p90, p99] = [50, 90, 99].map((percentile) => {
    while (seen < rankOf(samples, percentile)) seen += sorted[++index] - Math.floor(sorted[index] / COUNTS) * COUNTS;
    return Math.floor(sorted[index] / COUNTS);
  });
  return { p50, p90, p99 };
}

// ITL: every gap between two outputs of every request, from the engines' histograms.
function tokenGaps(seconds) {
  const histogram = new Map();
  let samples = 0;
  for (const { gapLengths, gapCounts } of seconds) {
    gapLengths.forEach((length, i) => {
      histogram.set(length, (histogram.get(length) ?? 0) + gapCounts[i]);
      samples += gapCounts[i];
    });
  }
  if (!samples) return null;
  const lengths = [...histogram.keys()].sort((a, b) => a - b);
  const [p50, p90, p99] = [50, 90, 99].map((percentile) => {
    let left = rankOf(samples, percentile);
    return lengths.find((length) => (left -= histogram.get(length)) <= 0);
  });
  return { p50, p90, p99 };
}

// A refusal takes a millisecond, and would flatter the latency.
const served = (list) => list.filter((request) => !request.turnedAway);

function latencyOf(list) {
  const own = served(list);
  return { TTFT: percentiles(own, "ttft"), TPOT: percentiles(own, "tpot"), Duration: percentiles(own, "length") };
}

// As [cause, time], the largest first.
function timeByCause(list, ledger) {
  return Object.entries(ledger).map(([cause, column]) => [cause, total(list, ({ row }) => column[row])])
    .filter(([, time]) => time > 0).sort((a, b) => b[1] - a[1]);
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

// Over the rows that these entries stand for. Null if none of them has a value.
function total(list, valueOf) {
  let sum = null;
  for (const item of list) {
    const value = valueOf(item);
    if (value !== null) sum += value * (item.count ?? 1);
  }
  return sum;
}

const sizeOf = (list, test = () => 1) => total(list, (entry) => +Boolean(test(entry))) ?? 0;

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

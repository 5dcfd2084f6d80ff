// The summary of any scope, as `explain` gives it. exact.py makes the same from `explain`'s own code.

const MOST_CULPRITS = 5;

// As attainment.py: where a file has no log, a sampled trace stands for several requests.
const weightOf = (list) => total(list, (entry) => entry.weight ?? 1) ?? 0;
const attainmentOf = (judged) => weightOf(judged.filter((entry) => !entry.isMissed)) / weightOf(judged);

// The arrivals a second, without the time for which a server's requests are missing.
function arrivalRate(list, [from, to]) {
  let rate = 0;
  for (const [server, own] of groupBy(list, (entry) => entry.server)) {
    const missing = total(overview.holes.filter((hole) => hole.server === server),
      (hole) => Math.max(Math.min(to, hole.end) - Math.max(from, hole.start), 0));
    if (to - from - missing < SECOND || own[0].weight === null) return null;
    rate += (weightOf(own) * SECOND) / (to - from - missing);
  }
  return rate || null;
}

// The rate of those that the SLO judges.
function judgedRate(list, period) {
  const judged = list.filter((entry) => entry.isJudged);
  if (!judged.length) return null;
  if (!period) {
    const rate = arrivalRate(list.slice(1), [list[0].start, list.at(-1).start]);
    return rate && (rate * weightOf(judged)) / weightOf(list);
  }
  const from = Math.max(period[0], judged[0].start);
  return arrivalRate(judged.filter(({ start }) => start >= from), [from, Math.min(period[1], judged.at(-1).start)]);
}

// Python has judged each request. This only counts.
function tallyOf(list, rate = null) {
  const judged = list.filter((entry) => entry.isJudged);
  if (!overview.slo || !judged.length) return null;
  const missed = judged.filter((entry) => entry.isMissed);
  const byCause = (column) => [...groupBy(missed, ({ row }) => words[column[row]])]
    .filter(([cause]) => cause).map(([cause, own]) => [cause, sizeOf(own)]);
  const misses = Object.entries(columns.misses).map(([limit, column]) => [limit, Object.fromEntries(byCause(column))]);
  const attainment = attainmentOf(judged);
  return {
    requests: sizeOf(judged), missed: sizeOf(missed), attainment, goodput: rate && rate * attainment,
    misses: Object.fromEntries(misses),
  };
}

function figuresOf(list, rate) {
  return {
    requests: sizeOf(list),
    latency: latencyOf(list),
    lost: total(list, (entry) => entry.lost) ?? 0,
    cost: total(list, (entry) => entry.cost),
    deviceTime: total(list, (entry) => entry.deviceTime),
    slo: tallyOf(list, rate),
  };
}

function costliestCause(victims) {
  const times = [...groupBy(victims, ({ blame }) => blame.cause)]
    .map(([cause, own]) => [cause, total(own, ({ blame }) => blame.time)]);
  return times.sort((a, b) => b[1] - a[1])[0][0];
}

// By each one's own share of what these requests lost.
function culpritsOf(list) {
  const groups = groupBy(list.filter((entry) => entry.blame), ({ blame }) => blame.span || ` ${blame.tenant}`);
  return [...groups.values()]
    .map((victims) => ({
      ...victims[0].blame,
      cause: costliestCause(victims),
      victims: sizeOf(victims),
      time: total(victims, ({ blame }) => blame.time),
      beyondRoutine: total(victims, ({ blame }) => blame.beyondRoutine),
    }))
    .sort((a, b) => b.time - a.time).slice(0, MOST_CULPRITS);
}

const groupsOf = (list, key) => [...groupBy(list, (entry) => entry[key])]
  .map(([name, own]) => ({ name, ...figuresOf(own) }));

function computeSummary(scope) {
  const list = trafficIn(scope);
  const figures = figuresOf(list, judgedRate(list, scope.period));
  figures.latency.ITL = hasTokenGaps(scope) ? tokenGaps(blocksIn(scope)) : null;
  const early = Object.values(columns.firstTokenLedger);
  return {
    ...figures,
    unsuccessful: sizeOf(list, isUnsuccessful),
    preempted: sizeOf(list, (entry) => entry.preemptions),
    withCulprit: sizeOf(list, (entry) => entry.blame),
    withFirstToken: sizeOf(list, ({ row }) => early.some((column) => column[row])),
    causes: timeByCause(list, columns.ledger),
    firstTokenCauses: timeByCause(list, columns.firstTokenLedger),
    culprits: culpritsOf([...list, ...within(uncounted, scope)]),
    tenants: groupsOf(list, "tenant"),
    servers: groupsOf(within(trafficByNode, scope), "server"),
    isEstimate: columns.isThinned,
    isItlEstimate: overview.blockLength > SECOND && Boolean(scope.period),
  };
}

const keyOfScope = (scope) => JSON.stringify([scope.period ?? null, ...SCOPES.map((name) => scope[name] ?? "")]);
const exactSummaries = new Map(exact.map((summary) => [keyOfScope(summary.scope), summary]));
const summaryOf = (scope) => exactSummaries.get(keyOfScope(scope)) ?? computeSummary(scope);

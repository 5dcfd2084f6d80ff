// What the charts plot: for each measure, a value in each of a row of equal stretches of time.

const REQUESTS_IN_A_POINT = 15; // With fewer, a percentile is mostly noise.
const FEWEST_POINTS = 40;

class Buckets {
  constructor([from, to], least) {
    this.step = roundStep(least);
    this.first = Math.floor(from / this.step) * this.step;
    this.length = Math.max(Math.ceil((to - this.first) / this.step), 1);
    this.times = Array.from({ length: this.length }, (_, i) => this.first + (i + 0.5) * this.step);
  }

  indexOf(time) {
    return Math.floor((time - this.first) / this.step);
  }

  // The summary of the items in each bucket, or null where there is none.
  summarize(items, timeOf, summaryOf) {
    const groups = groupBy(items, (item) => this.indexOf(timeOf(item)));
    return this.times.map((_, i) => (groups.has(i) ? summaryOf(groups.get(i)) : null));
  }
}

function latencyChart(id, title, buckets, points) {
  const line = (label, colour, isFilled) =>
    ({ label, colour, isFilled, values: points.map((point) => point?.[label] ?? null) });
  return { id, title, unit: "time", buckets, lines: [line("p50", "median", true), line("p99", "tail")] };
}

function requestChart(id, title, list, buckets, field, timeOf = (request) => request.start) {
  const points = buckets.summarize(list, timeOf, (own) => percentiles(own, field));
  return latencyChart(id, title, buckets, points);
}

function sloChart(list, buckets) {
  const values = buckets.summarize(list.filter((entry) => entry.isJudged), (entry) => entry.start,
    (own) => 1 - attainmentOf(own));
  const lines = [{ label: "missed", colour: "bad", values, isBars: true }];
  return { id: "slo", title: "SLO", unit: "share", buckets, lines };
}

const middleOf = (block) => block.start;
const highest = (values) => values.reduce((a, b) => (a === null || b > a ? b : a), null);

// Counts are summed over the engines, and a point is its busiest second, so no spike is lost.
function engineCharts(seconds, buckets) {
  const busiest = (field) => buckets.summarize(seconds, middleOf, (own) => highest(
    [...groupBy(own, middleOf).values()]
      .map((together) => total(together, (second) => second[field]))));
  const worst = (valueOf) => buckets.summarize(seconds, middleOf, (own) => highest(own.map(valueOf)));
  const kv = worst((second) => second.kv);
  const slow = worst((second) => Math.min(second.slow / SECOND, 1));
  const note = state.tenant || state.model ? "all traffic" : "";
  return [
    { ...loadChart(buckets, busiest("running"), busiest("waiting")), note },
    {
      id: "kv", title: "KV cache", note, unit: "share", buckets,
      lines: [{ label: "used", colour: "recompute", values: kv, isFilled: true }],
    },
    {
      id: "slow", title: "Slow steps", note, unit: "share", buckets,
      lines: [{ label: "time lost", colour: "preempted", values: slow, isBars: true }],
    },
  ];
}

function loadChart(buckets, running, waiting) {
  const lines = [
    { label: "running", colour: "decode", values: running },
    { label: "waiting", colour: "queue", values: waiting, isFilled: true },
  ];
  return { id: "load", title: "Requests", unit: "count", buckets, lines };
}

// For a trace with no timeline: the most requests that were in these phases at once.
function mostInPhases(list, buckets, names) {
  const [starts, ends] = [[], []];
  for (const { start, flatPhases } of list) {
    for (let i = 0; i < flatPhases.length; i += 4) {
      if (!names.includes(words[flatPhases[i]])) continue;
      starts.push(start + flatPhases[i + 1]);
      ends.push(start + flatPhases[i + 2]);
    }
  }
  const most = buckets.times.map(() => 0);
  sweep(starts, ends, (from, to, open) => {
    const last = Math.min(buckets.indexOf(to - 1), buckets.length - 1);
    for (let i = Math.max(buckets.indexOf(from), 0); i <= last; i++) {
      most[i] = Math.max(most[i], open);
    }
  });
  return most;
}

// The charts of a scope's requests from `range[0]` to `range[1]`, for a plot of that width.
function chartsOf(scope, range, width) {
  const length = range[1] - range[0];
  const every = trafficIn({ ...scope, period: null });
  const list = served(every);
  const arrivals = list.filter(({ start }) => start >= range[0] && start <= range[1]).length;
  const points = Math.min(Math.max(arrivals / REQUESTS_IN_A_POINT, FEWEST_POINTS), width / 4);
  const coarse = new Buckets(range, length / points);
  const fine = new Buckets(range, Math.max((length / width) * 3, hasTimeline(scope) ? overview.blockLength : 0));
  const gaps = new Buckets(range, Math.max(coarse.step, overview.blockLength));
  const seconds = blocksIn({ ...scope, period: [range[0] - gaps.step, range[1] + gaps.step] });
  const middleOfDecode = (request) => (request.start + (request.ttft ?? 0) + request.end) / 2;
  const charts = [
    ...(overview.slo ? [sloChart(every, coarse)] : []),
    requestChart("ttft", "First token (TTFT)", list, coarse, "ttft"),
    hasTokenGaps(scope)
      ? latencyChart("itl", "Token gaps (ITL)", gaps, gaps.summarize(seconds, middleOf, tokenGaps))
      : requestChart("tpot", "Per token (TPOT)", list, coarse, "tpot", middleOfDecode),
    requestChart("duration", "Duration", list, coarse, "length"),
  ];
  if (hasTimeline(scope)) return [...charts, ...engineCharts(seconds, fine)];
  const traced = within(requests, { ...scope, period: null });
  const running = mostInPhases(traced, fine, ["prefill", "decode", "recompute"]);
  const waiting = mostInPhases(traced, fine, ["queue", "preempted"]);
  return [...charts, { ...loadChart(fine, running, waiting), note: "traced only" }];
}

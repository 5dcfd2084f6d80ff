// The side panel: what happened to the selected request, or else the slowest of those listed.

const MOST_VICTIMS = 20;
const MOST_SLOWEST = 8;

function linkTo(request, label, detail) {
  const link = button("link", () => openRequest(request), element("span", "cut", label),
    element("span", "muted", detail));
  link.title = request ? label : `${label}: its trace is not in this report`;
  link.disabled = !request;
  return link;
}

function startingPoints() {
  const slowest = [...view.matching].sort((a, b) => b.length - a.length).slice(0, MOST_SLOWEST);
  return [
    element("h3", "", "Slowest of these"),
    ...slowest.map((request) => linkTo(request, request.id, duration(request.length))),
    element("p", "muted", "Click a lane to read what happened to that request, and which vLLM "
      + "setting bears on it. Ctrl + wheel zooms, a drag pans, and a double click zooms to a lane."),
  ];
}

function waterfallRow(label, phases, request, marks = []) {
  const track = element("div", "track");
  for (const phase of [...phases, ...marks]) {
    const bar = swatch(phase.name);
    bar.style.left = `min(${(100 * phase.start) / (request.length || 1)}%, 100% - 1px)`;
    bar.style.width = `${(100 * (phase.end - phase.start)) / (request.length || 1)}%`;
    if (phase.name === "stall") Object.assign(bar.style, { top: "3px", height: "5px" });
    track.append(bar);
  }
  const length = phases.reduce((sum, phase) => sum + phase.end - phase.start, 0);
  return [element("span", "", label), element("span", "number", duration(length)), track];
}

function waterfall(request) {
  const cells = PHASES.flatMap((name) => {
    const phases = phasesOf(request).filter((phase) => phase.name === name);
    const isInside = (stall) => phases.some(({ start, end }) => start <= stall.start && stall.end <= end);
    const marks = stallsOf(request).filter(isInside);
    return phases.length ? waterfallRow(name, phases, request, marks) : [];
  });
  const parts = [element("h3", "", "Phases"), element("div", "fall", ...cells)];
  if (request.cores.length) {
    const cores = request.cores.flatMap((flat, index) =>
      waterfallRow(`core ${index + 1}`, unpackPhases(flat), request));
    const some = request.cores.length < request.coreCount ? `${request.cores.length} of ` : "";
    parts.push(element("h3", "", some + count(request.coreCount, "engine request")),
      element("div", "fall", ...cores));
  }
  return parts;
}

function culpritPart({ blame, culprit, sentence }) {
  const name = `Culprit: ${culpritName(blame)}`;
  const link = linkTo(culprit, name, culprit ? "Go to it →" : blame.id ? "not in the file" : "");
  link.id = "to-culprit";
  if (sentence.includes(culpritName(blame))) return [link];
  const tenant = blame.id && blame.tenant ? ` Its tenant is ${blame.tenant}.` : "";
  const share = `Its own share was ${duration(blame.time)}, through ${labelOf(blame.cause)}.`;
  return [link, element("p", "muted share", share + tenant)];
}

function victimsPart(request) {
  const victims = [...request.victims].sort((a, b) => b.blame.time - a.blame.time);
  const some = victims.length > MOST_VICTIMS ? `Worst ${MOST_VICTIMS} of ` : "";
  return [
    element("h3", "", some + count(victims.length, "victim")),
    ...victims.slice(0, MOST_VICTIMS)
      .map((victim) => linkTo(victim, victim.id, `lost ${duration(victim.blame.time)}`)),
  ];
}

function advicePart(request) {
  return pairs(request.advice).map(([setting, effect]) => element("div", "advice",
    words[setting] ? element("code", "", words[setting]) : null, words[effect]));
}

function factsPart({ facts, start, key }) {
  const all = [
    ...pairs(facts).map((fact) => fact.map((word) => words[word])),
    ["arrived", `${day(start)} ${clock(start, 3)} ${zone(start)}`],
    ["trace", key.slice(0, 32)],
    ["span", key.slice(32)],
  ].flatMap(([label, value]) => [element("dt", "", label), element("dd", "", value)]);
  return [element("h3", "", "Facts"), element("dl", "", ...all)];
}

function requestParts(request) {
  const close = button("", () => change({ selected: null }), "×");
  close.setAttribute("aria-label", "Close");
  const outcome = element("span", isUnsuccessful(request) ? "worse" : "", request.outcome);
  const ledger = table(["Where its time went", "", "", ""], causeRows([request], Infinity));
  ledger.id = "ledger";
  return [
    element("div", "title", element("h2", "", request.id), close),
    element("div", "muted", outcome, ` · ${duration(request.length)}`),
    element("p", "sentence", request.sentence),
    ...(request.blame ? culpritPart(request) : []),
    ...advicePart(request),
    ...(request.ledger.length ? [ledger] : []),
    ...waterfall(request),
    ...factsPart(request),
    ...(request.victims.length ? victimsPart(request) : []),
  ];
}

function renderPanel() {
  const panel = byId("panel");
  // The button that was pressed is about to go, and the keyboard must not be left nowhere.
  if (panel.contains(document.activeElement)) scroller.focus({ preventScroll: true });
  panel.replaceChildren(...(state.selected ? requestParts(state.selected) : startingPoints()));
  panel.classList.toggle("open", state.selected !== null);
  panel.scrollTop = 0;
}

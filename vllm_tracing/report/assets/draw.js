// Paints the lanes. A frame costs those in view, however many requests there are.

const canvas = byId("lanes");
const BAR = 14;
const INDENT = 12;
const NARROW = 620;
const names = new Map();
let theme = {};
let frameRequested = false;

function redraw() {
  if (frameRequested) return;
  frameRequested = true;
  requestAnimationFrame(() => {
    frameRequested = false;
    drawFrame();
  });
}

function measureLanes() {
  const colours = [...PHASES, "stall", "bad", "card", "line", "grid", "stripe", "text", "muted",
    "accent", "selected", "hover", "sans"];
  theme = Object.fromEntries(colours.map((name) => [name, colourOf(name)]));
  view.width = canvas.clientWidth;
  view.height = canvas.clientHeight;
  view.isNarrow = view.width < NARROW;
  view.lane = view.isNarrow ? 40 : 22;
  view.gutter = view.isNarrow ? INDENT : Math.round(clamp(view.width * 0.36, 250, 380));
  names.clear();
  sizeScroller();
  redraw();
}

function clearedContext() {
  const [across, down] = [view.width, view.height].map((n) => Math.round(n * devicePixelRatio) || 1);
  if (canvas.width !== across || canvas.height !== down) [canvas.width, canvas.height] = [across, down];
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, view.width, view.height);
  context.font = `12px ${theme.sans}`;
  context.textBaseline = "middle";
  return context;
}

function fill(context, colour, x, y, width, height) {
  context.fillStyle = theme[colour];
  context.fillRect(x, y, width, height);
}

function write(context, colour, text, x, y, align = "left") {
  context.fillStyle = theme[colour];
  context.textAlign = align;
  context.fillText(text, x, y);
}

// Cut in the middle: ids tend to differ at their ends.
function nameOf(context, request, room) {
  if (!names.has(request)) {
    const letters = [...request.id];
    let name = request.id;
    let keep = letters.length;
    for (let width; keep > 3 && (width = context.measureText(name).width) > room;) {
      keep = Math.max(Math.min(Math.floor((keep * room) / width), keep - 1), 3);
      const tail = Math.ceil(keep / 3);
      name = `${letters.slice(0, keep - tail).join("")}…${letters.slice(-tail).join("")}`;
    }
    names.set(request, name);
  }
  return names.get(request);
}

// As [time, label].
function laneTicks() {
  const most = plotWidth() / 100;
  if (!isAligned()) return clockTicks(view.from, view.to, most);
  const step = roundStep((view.to - view.from) / most);
  const ticks = [];
  for (let n = Math.ceil(view.from / step); n * step <= view.to; n++) {
    ticks.push([n * step, `+${+((n * step) / SECOND).toFixed(3)} s`]);
  }
  return ticks;
}

// The middle of a lane's bar, from the lane's top.
const barMiddle = () => view.lane - 11 - (view.isNarrow ? 1 : 0);

function drawSegment(context, request, segment, middle) {
  const left = xOf(startOf(request) + segment.start);
  const right = xOf(startOf(request) + segment.end);
  if (right < view.gutter || left > view.width) return;
  const x = Math.max(left, view.gutter);
  const width = Math.max(Math.min(right, view.width) - x, 1);
  // The stall is a stripe, since the request was running all the same.
  const height = segment.name === "stall" ? 6 : BAR;
  fill(context, segment.name, x, middle - height / 2, width, height);
  if (segment.reason && width > 30 && width > context.measureText(segment.reason).width + 12) {
    context.fillStyle = "#241a05";
    context.textAlign = "left";
    context.fillText(segment.reason, x + 6, middle);
  }
}

// Beside the bar, or on its end where the bar leaves no room.
function drawNote(context, request, middle) {
  const notes = [];
  if (request.victims.length) notes.push(`culprit, ${count(request.victims.length, "victim")}`);
  if (isUnsuccessful(request)) notes.push(request.outcome.slice(0, 40));
  const left = xOf(startOf(request));
  const right = xOf(startOf(request) + request.length);
  if (right < view.gutter - 1) write(context, "muted", "‹ earlier", view.gutter + 4, middle);
  else if (left > view.width) write(context, "muted", "later ›", view.width - MARGIN, middle, "right");
  else if (notes.length) {
    const note = notes.join(", ");
    const width = context.measureText(note).width + 12;
    if (right + width < view.width - 12) write(context, "bad", note, right + 7, middle);
    else if (left - width > view.gutter) write(context, "bad", note, left - 7, middle, "right");
    else {
      const x = Math.min(right, view.width - MARGIN) - width;
      fill(context, "bad", x, middle - BAR / 2, width, BAR);
      write(context, "card", note, x + 6, middle);
    }
  }
}

function drawBars(context, request, middle) {
  const phases = phasesOf(request);
  const whole = [{ name: "idle", start: 0, end: request.length }];
  for (const segment of [...(phases.length ? phases : whole), ...stallsOf(request)]) {
    drawSegment(context, request, segment, middle);
  }
  drawNote(context, request, middle);
}

// An arrow from the selected victim's stall to its culprit's prefill.
function drawBlame(context, victim, yOf) {
  const stall = stallsOf(victim)[0];
  if (!stall || isAligned() || victim.culprit.lane < 0) return;
  const x = Math.round(xOf(victim.start + (stall.start + stall.end) / 2));
  const [from, to] = [victim, victim.culprit].map((request) => yOf(request) + barMiddle());
  const way = Math.sign(to - from);
  const tip = to - (way * BAR) / 2;
  context.strokeStyle = context.fillStyle = theme.text;
  context.lineWidth = 1.5;
  context.beginPath();
  context.moveTo(x, clamp(from, -view.lane, view.height + view.lane));
  context.lineTo(x, clamp(tip - way * 4, -view.lane, view.height + view.lane));
  context.stroke();
  context.beginPath();
  context.arc(x, from, 3, 0, 2 * Math.PI);
  context.moveTo(x, tip);
  context.lineTo(x - 4.5, tip - way * 8);
  context.lineTo(x + 4.5, tip - way * 8);
  context.fill();
}

function drawName(context, request, y) {
  const { selected } = state;
  const isRelated = selected && (request === selected.culprit || request.culprit === selected);
  if (request === selected || isRelated) fill(context, isRelated ? "bad" : "accent", 0, y, 3, view.lane);
  const right = view.isNarrow ? view.width - MARGIN : view.gutter - 10;
  const failed = isUnsuccessful(request);
  const left = INDENT + (failed ? 14 : 0);
  if (failed) write(context, "bad", "✕", INDENT, y + 11);
  write(context, failed ? "bad" : "text", nameOf(context, request, right - left - 66), left, y + 11);
  write(context, "muted", duration(request[ORDERS[state.order]?.field ?? "length"]), right, y + 11, "right");
}

function drawAxis(context, ticks) {
  fill(context, "card", 0, 0, view.width, AXIS);
  fill(context, "line", 0, AXIS - 1, view.width, 1);
  context.font = `11px ${theme.sans}`;
  if (!view.isNarrow) {
    write(context, "muted", "Request", INDENT, AXIS / 2);
    const heading = ORDERS[state.order]?.heading ?? "Duration";
    write(context, "muted", heading, view.gutter - 10, AXIS / 2, "right");
  }
  let taken = 0;
  ticks.forEach(([time, text], index) => {
    const x = Math.round(xOf(time));
    if (x < taken) return; // The first label, with its zone, can be longer than a step.
    const label = index || isAligned() ? text : `${text} ${zone(time)}`;
    taken = x + context.measureText(label).width + 8;
    fill(context, "line", x, 6, 1, AXIS - 6);
    if (taken < view.width) write(context, "muted", label, x + 5, AXIS / 2);
  });
}

function drawFrame() {
  const shown = lanesInView();
  [view.from, view.to] = axisFor(shown);
  const context = clearedContext();
  const top = Math.round(scrolled());
  const yOf = (request) => AXIS + request.lane * view.lane - top;
  const ticks = shown.length ? laneTicks() : [];

  for (const request of shown) {
    const back = request === state.selected ? "selected" : request === view.hovered ? "hover" : "stripe";
    if (back !== "stripe" || request.lane % 2) fill(context, back, 0, yOf(request), view.width, view.lane);
  }
  for (const [time] of ticks) fill(context, "grid", Math.round(xOf(time)), AXIS, 1, view.height);
  for (const request of shown) drawName(context, request, yOf(request));
  context.save();
  context.beginPath();
  context.rect(view.gutter, AXIS, view.width, view.height);
  context.clip();
  context.font = `10.5px ${theme.sans}`;
  for (const request of shown) drawBars(context, request, yOf(request) + barMiddle());
  if (state.selected) drawBlame(context, state.selected, yOf);
  context.restore();
  drawAxis(context, ticks);
  byId("follow").setAttribute("aria-pressed", !state.axis);
}

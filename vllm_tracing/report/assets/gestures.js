// The pointer and the keyboard, on the charts and on the lanes.

const WHEEL_JITTER = 4; // A touchpad strays sideways by so many pixels while it scrolls.
const tooltip = byId("tooltip");

// `onMove` gets the first, the previous and the latest event. `onClick` is for a press that stayed.
function onDrag(target, { onMove, onEnd, onCancel, onClick }) {
  let drag = null;
  target.addEventListener("pointerdown", (event) => {
    const onScrollBar = event.offsetX >= target.clientWidth;
    drag = event.button || onScrollBar ? null : { first: event, previous: event, moved: false };
  });
  target.addEventListener("pointermove", (event) => {
    if (!drag || !event.buttons) return;
    const { first, previous } = drag;
    drag.moved ||= Math.hypot(event.clientX - first.clientX, event.clientY - first.clientY) > 4;
    if (!drag.moved) return;
    target.setPointerCapture(event.pointerId);
    onMove(first, previous, event);
    drag.previous = event;
  });
  target.addEventListener("pointerup", (event) => drag?.moved && onEnd?.(drag.first, event));
  target.addEventListener("pointercancel", () => onCancel?.());
  target.addEventListener("click", (event) => {
    if (drag && !drag.moved) onClick(event);
    drag = null;
  });
}

onDrag(bands, {
  onMove: (first, previous, event) => shadeAround(periodBetween(first, event)),
  onEnd(first, last) {
    if (Math.abs(last.clientX - first.clientX) < 3) shadeAround(state.period);
    else change({ period: periodBetween(first, last), selected: null });
  },
  onCancel: () => shadeAround(state.period),
  onClick(event) {
    const time = timeOnCharts(event);
    const holds = ({ start, end }) => start <= time && time <= end;
    const incident = incidents.find((each) => each.kind === "bad" && isOnServer(each, state) && holds(each));
    if (incident) chooseIncident(incident);
    readCharts(time); // A finger cannot hover.
  },
});
bands.addEventListener("pointermove", (event) => readCharts(timeOnCharts(event)));
bands.addEventListener("pointerleave", (event) => event.pointerType === "touch" || readCharts(null));

function targetOf(event) {
  const box = scroller.getBoundingClientRect();
  const x = event.clientX - box.left;
  // Past the client area is the scroll bar.
  const lane = x < scroller.clientWidth ? (event.clientY - box.top + scrolled()) / view.lane : -1;
  const request = view.lanes[Math.floor(lane)] ?? null;
  const time = request && x >= view.gutter ? timeAt(x) - startOf(request) : NaN;
  const holds = (segment) => segment.start <= time && time < segment.end;
  return {
    x,
    request,
    phase: request && phasesOf(request).find(holds),
    stall: request && stallsOf(request).find(holds),
  };
}

function hover(event) {
  const { request, phase, stall } = event ? targetOf(event) : { request: null };
  if (view.hovered !== request) redraw();
  view.hovered = request;
  scroller.style.cursor = request ? "pointer" : "";
  tooltip.hidden = !request || event.pointerType === "touch";
  if (tooltip.hidden) return;
  const lines = [phase
    ? `${phase.name} ${duration(phase.end - phase.start)}${phase.reason ? `: ${phase.reason}` : ""}`
    : `${request.outcome}, ${duration(request.length)}`];
  if (request.tenant) lines.push(`Tenant: ${request.tenant}`);
  if (stall) lines.push(`Stalled by ${culpritName(request.blame)}`);
  else if (request.cause) lines.push(`Main cause: ${labelOf(request.cause)}`);
  if (stall && request === state.selected) lines.push("Click to go to the culprit");
  tooltip.replaceChildren(
    element("b", "", request.id), ...lines.map((line) => element("div", "", line)));
  const [width, height] = [tooltip.offsetWidth, tooltip.offsetHeight];
  const below = event.clientY + height + 24 < innerHeight;
  tooltip.style.left = `${clamp(event.clientX + 12, 0, innerWidth - width - 8)}px`;
  tooltip.style.top = `${event.clientY + (below ? 18 : -height - 10)}px`;
}

onDrag(scroller, {
  onMove(first, previous, event) {
    // A drag that is meant to scroll should not fix the axis.
    if (state.axis || Math.abs(event.clientX - first.clientX) > 12) {
      pan(previous.clientX - event.clientX);
    }
    scroller.scrollTop += previous.clientY - event.clientY;
  },
  onClick(event) {
    const { request, stall } = targetOf(event);
    if (event.detail > 1) {
      if (state.selected) zoomTo(state.selected);
      return;
    }
    change({ selected: stall && request === state.selected ? request.culprit : request });
    hover(event);
  },
});

scroller.addEventListener("pointermove", (event) => hover(event.buttons ? null : event));
scroller.addEventListener("pointerleave", () => hover(null));
scroller.addEventListener("scroll", () => {
  hover(null);
  redraw();
});
scroller.addEventListener("wheel", (event) => {
  const unit = event.deltaMode ? 20 : 1;
  const [across, down] = [event.deltaX, event.deltaY].map((delta) => Math.abs(delta * unit));
  // A pinch on a touchpad arrives as Ctrl + wheel.
  if (event.ctrlKey || event.metaKey) {
    const pivot = timeAt(Math.max(targetOf(event).x, view.gutter));
    zoom(Math.exp(clamp(event.deltaY * unit, -40, 40) / 120), pivot);
  } else if (event.shiftKey || (across > down && (state.axis || across > WHEEL_JITTER))) {
    pan((event.deltaX || event.deltaY) * unit);
  } else return;
  event.preventDefault();
}, { passive: false });

function moveSelection(by) {
  const next = state.selected ? view.lanes[state.selected.lane + by] : lanesInView()[0];
  if (next) change({ selected: next }, { gesture: "selection" });
}

// About the selected request, if it is in view.
function zoomByButton(factor) {
  const middle = state.selected ? startOf(state.selected) + state.selected.length / 2 : NaN;
  zoom(factor, middle > view.from && middle < view.to ? middle : undefined);
}

const KEYS = {
  ArrowDown: () => moveSelection(1),
  ArrowUp: () => moveSelection(-1),
  ArrowLeft: () => pan(-80),
  ArrowRight: () => pan(80),
  "+": () => zoomByButton(0.5),
  "=": () => zoomByButton(0.5),
  "-": () => zoomByButton(2),
  0: () => change({ ...EVERYTHING, axis: null }),
  f: () => change({ axis: state.axis ? null : [view.from, view.to] }),
  c: () => state.selected?.blame && openCulprit(state.selected.blame, state.selected.culprit),
  "/": () => byId("search").focus(),
  Escape: () => change(state.selected ? { selected: null } : { blamed: "" }),
};

addEventListener("keydown", (event) => {
  const action = KEYS[event.key.length === 1 ? event.key.toLowerCase() : event.key];
  const isTyping = event.target.matches("input, select");
  if (!action || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  // Elsewhere, the arrows scroll the page.
  if (event.key.startsWith("Arrow") && !event.target.closest("main") && !state.selected) return;
  event.preventDefault();
  action();
});

for (const [id, key] of [["zoom-in", "+"], ["zoom-out", "-"], ["whole", "0"], ["follow", "f"]]) {
  byId(id).addEventListener("click", KEYS[key]);
}

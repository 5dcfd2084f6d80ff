// The view, which lives in the address, so that Back returns to it and a link shares it.

const SCOPES = ["tenant", "model", "server"]; // These change the charts and the summary too.
// These change only the list. `blamed` is a tenant whose victims are listed.
const FILTERS = ["search", "role", "cause", "outcome", "slower", "blamed"];
const CONTROLS = [...SCOPES, ...FILTERS, "order", "zone"];
const NONE = "(none)"; // Stands for the requests that have no tenant, or no model.
const SHORTEST_PERIOD = 1e4;

const state = {
  ...Object.fromEntries(CONTROLS.map((name) => [name, ""])),
  period: null, // [from, to] in whole milliseconds, or null for all of the traces.
  axis: null, // The lanes' [from, to] after a zoom or a pan. Until then it fits those in view.
  selected: null,
};

const offers = (name, value) => [...byId(name).options].some((option) => option.value === value);

function addressOf({ period, axis, selected, ...values }) {
  const fields = new URLSearchParams();
  if (period) {
    fields.set("from", dateOf(period[0]).toISOString());
    fields.set("to", dateOf(period[1]).toISOString());
  }
  for (const name of CONTROLS) if (values[name]) fields.set(name, values[name]);
  if (axis) fields.set("axis", axis.map(Math.round).join("_"));
  if (selected) fields.set("request", selected.key.slice(32));
  return `#${fields.toString().replaceAll("%3A", ":")}`;
}

function periodIn(fields, problems) {
  if (!fields.has("from") && !fields.has("to")) return null;
  const [from, to] = ["from", "to"].map((name, side) =>
    (fields.has(name) ? (Date.parse(fields.get(name)) - overview.originMs) * 1000 : WHOLE[side]));
  if (from < to && from < WHOLE[1] && to > WHOLE[0]) return [from, to];
  problems.push(Number.isNaN(from + to)
    ? "The address has a time that cannot be read. Write it like 2026-01-31T14:05:00Z."
    : "The period in the address is not in this report.");
  return null;
}

// Returns the view that the address names, and a sentence for each part of it that is not here.
function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const problems = [];
  const [from, to] = (fields.get("axis") ?? "").split("_").map(Number);
  const view = { period: periodIn(fields, problems), axis: from < to && to - from < Infinity ? [from, to] : null };
  for (const name of CONTROLS) {
    view[name] = fields.get(name) ?? "";
    if (byId(name).matches("select") && !offers(name, view[name])) {
      problems.push(`This report has no ${name} “${view[name].slice(0, 80)}”.`);
      view[name] = "";
    }
  }
  if (!(view.slower >= 0)) view.slower = "";
  const wanted = fields.get("request");
  view.selected = (wanted && findRequests(wanted)[0]) || null;
  if (wanted && !view.selected) {
    problems.push(`Request ${wanted.slice(0, 80)} is not in this report. Sampling may have left `
      + "it out, or it may be in another file.");
  }
  return { view, problems };
}

function writeAddress({ replace }) {
  const address = addressOf(state);
  if (address === (location.hash || "#")) return;
  try {
    history[replace ? "replaceState" : "pushState"](null, "", address);
  } catch (error) {
    // A sandboxed frame, such as a preview of an attachment, may not change its address.
    if (error.name !== "SecurityError") throw error;
  }
}

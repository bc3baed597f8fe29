// One request's way through the gateway and its workers: the chosen one, or else the newest.

import { byId, count, duration, element, notify, span, update } from "./dom.js";
import { ask, explain } from "./gateway.js";

const LANES_FOR_A_WORKER = 3; // It has one for each choice and attempt.

let chosen = null;
let newest = null;
let shown = null;

export function choose(id) {
  byId("timeline").scrollIntoView({ block: "nearest" });
  return follow(id);
}

// With null, the timeline follows the newest request.
function follow(id) {
  chosen = id;
  byId("follow").hidden = !id;
  return load();
}

byId("follow").onclick = () => follow(null);

export async function showTimeline(recent) {
  newest = recent[0]?.id;
  await load();
}

async function load() {
  const id = chosen ?? newest;
  if (!id) return update(byId("timeline"), []);
  const isFinal = shown?.id === id && shown.outcome && !shown.unreachable.length;
  if (isFinal && byId("timeline").hasChildNodes()) return;
  let request, error;
  try {
    request = await ask("GET", `requests/${encodeURIComponent(id)}`);
  } catch (caught) {
    error = caught;
  }
  if (id !== (chosen ?? newest)) return;
  if (chosen && error?.status === 404) {
    notify("warn", `The gateway no longer remembers ${id}, so the timeline follows the newest.`);
    return follow(null);
  }
  shown = request;
  const parts = request ? draw(request) : [element("p", { className: "bad" }, explain(error))];
  update(byId("timeline"), parts);
}

// A worker that dies takes its phases along, so its lane is drawn from what the gateway saw.
function workerLanes({ timelines, attempts }) {
  const hasTimeline = (attempt) =>
    timelines.some((one) => one.worker === attempt.worker && one.is_handoff === attempt.is_handoff);
  const seen = attempts
    .filter((attempt) => (attempt.is_lost && !attempt.is_handoff) || !hasTimeline(attempt))
    .map(({ worker, is_lost: isLost, is_handoff, ...extent }) => ({
      worker: isLost ? `${worker} (lost)` : worker,
      is_handoff,
      spans: [{ phase: isLost ? "lost attempt" : "attempt", ...extent }],
    }));
  const lanes = [...seen, ...timelines];
  return lanes.sort(
    (a, b) => a.is_handoff - b.is_handoff || a.spans[0].start_s - b.spans[0].start_s,
  );
}

function draw(request) {
  const { duration_s: wholeS, ttft_s: firstS, usage: tokens } = request;
  const atGateway = [{ phase: "first token", start_s: 0, end_s: firstS ?? wholeS }];
  if (firstS != null) atGateway.push({ phase: "streaming", start_s: firstS, end_s: wholeS });
  const all = workerLanes(request);
  const byWorker = [...Map.groupBy(all, (lane) => lane.worker).values()];
  const kept = byWorker.flatMap((own) => own.slice(0, LANES_FOR_A_WORKER));
  const lanes = [{ worker: "gateway", spans: atGateway }, ...kept];
  const spans = lanes.flatMap((lane) => lane.spans);
  const endS = Math.max(...spans.map((part) => part.end_s));

  const cached = tokens.cached ? ` (${count(tokens.cached)} cached)` : "";
  const notes = [
    `${request.outcome ?? "open"}, ${count(tokens.prompt)} in${cached}, ${count(tokens.output)} out.`,
    request.message,
    request.resumes && `It was resumed ${times(request.resumes)}.`,
    all.length > kept.length && `${all.length - kept.length} more lanes are left out.`,
    request.unreachable.length && `No answer from ${request.unreachable.join(", ")}.`,
  ];
  const phases = new Set(spans.map((part) => part.phase));
  return [
    element("p", {}, element("b", {}, request.id), `: ${notes.filter(Boolean).join(" ")}`),
    request.client_id && element("p", { className: "faint" }, `X-Request-Id: ${request.client_id}`),
    element(
      "div",
      { className: "lanes" },
      ...lanes.flatMap((lane) => [span("", lane.worker), drawLane(lane.spans, endS)]),
      span(""),
      element("div", { className: "ends axis" }, span("", "0"), span("", duration(endS))),
    ),
    element("div", {}, ...[...phases].map((phase) => span(`key ${classOf(phase)}`, phase))),
  ];
}

function drawLane(spans, endS) {
  const bars = spans.map(({ phase, start_s: from, end_s: to }) => {
    const title = `${phase}: ${duration(to - from)}, from ${duration(from)}`;
    const bar = element("span", { className: classOf(phase), title });
    bar.style.left = `${(100 * from) / endS}%`;
    bar.style.width = `${(100 * (to - from)) / endS}%`;
    return bar;
  });
  return element("div", { className: "lane" }, ...bars);
}

const times = (value) => (value === 1 ? "once" : `${value} times`);

const classOf = (phase) => phase.replace(" ", "-");

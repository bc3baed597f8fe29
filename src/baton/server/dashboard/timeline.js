// One request's way through the gateway and its workers: the chosen one, or else the newest.

import { byId, count, duration, element, span, update } from "./dom.js";
import { call } from "./gateway.js";

const LANES_FOR_A_WORKER = 3; // It has one for each choice and attempt.
const TIMEOUT_MS = 5000;

let chosen = null;
let newest = null;
let shown = null;

export function choose(id) {
  chosen = id;
  byId("follow").hidden = !id;
  byId("timeline").scrollIntoView({ block: "nearest" });
  load();
}

byId("follow").onclick = () => choose(null);

export async function showTimeline(recent) {
  newest = recent[0]?.id;
  await load();
}

async function load() {
  const id = chosen ?? newest;
  if (!id || (shown?.id === id && shown.outcome && !shown.unreachable.length)) return;
  let request, problem;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    request = await (await call("GET", `requests/${encodeURIComponent(id)}`, { signal })).json();
  } catch (error) {
    problem = error.message;
  }
  if (id !== (chosen ?? newest)) return;
  shown = request;
  update(byId("timeline"), request ? draw(request) : [element("p", { className: "bad" }, problem)]);
}

function draw(request) {
  const { duration_s: wholeS, ttft_s: firstS, timelines, usage: tokens } = request;
  const atGateway = [{ phase: "first token", start_s: 0, end_s: firstS ?? wholeS }];
  if (firstS != null) atGateway.push({ phase: "streaming", start_s: firstS, end_s: wholeS });
  timelines.sort((a, b) => a.is_handoff - b.is_handoff || a.spans[0].start_s - b.spans[0].start_s);
  const byWorker = [...Map.groupBy(timelines, (timeline) => timeline.worker).values()];
  const kept = byWorker.flatMap((own) => own.slice(0, LANES_FOR_A_WORKER));
  const lanes = [{ worker: "gateway", spans: atGateway }, ...kept];
  const spans = lanes.flatMap((lane) => lane.spans);
  const endS = Math.max(...spans.map((part) => part.end_s));

  const cached = tokens.cached ? ` (${count(tokens.cached)} cached)` : "";
  const notes = [
    `${request.outcome ?? "open"}, ${count(tokens.prompt)} in${cached}, ${count(tokens.output)} out.`,
    request.message,
    timelines.length > kept.length && `${timelines.length - kept.length} more lanes are left out.`,
    request.unreachable.length && `No answer from ${request.unreachable.join(", ")}.`,
  ];
  const phases = new Set(spans.map((part) => part.phase));
  return [
    element("p", {}, element("b", {}, request.id), `: ${notes.filter(Boolean).join(" ")}`),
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

const classOf = (phase) => phase.replace(" ", "-");

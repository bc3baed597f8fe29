// The tables of the oldest open requests, and of those that have just ended.

import { byId, count, duration, element, span, updateRows } from "./dom.js";
import { operate } from "./gateway.js";
import { choose } from "./timeline.js";

const DEADLINES = { queue: "queue", kv: "KV", request: "request", silence: "peer" };

// A request in a handoff has a row for each of its two workers.
export function showOldest({ workers, gateway, num_listed: numListed }) {
  const ids = new Map(workers.map((worker) => [worker.url, worker.id]));
  const parts = [{ ...gateway, id: "gateway", url: "" }, ...workers].flatMap((place) =>
    (place.detail ?? []).map((request) => ({ ...request, place })),
  );
  parts.sort((a, b) => b.age_s - a.age_s);
  const requests = [...Map.groupBy(parts, (part) => part.id).values()];
  const listed = requests.flatMap((own) => own.sort(byPlace)).slice(0, numListed);
  const rows = new Map();
  for (const part of listed) {
    let key = `${part.id} ${part.place.url}`;
    while (rows.has(key)) key += "+"; // Its choices may be in several phases.
    rows.set(key, openCells(part, ids));
  }
  updateRows(byId("oldest"), rows);
}

const byPlace = (a, b) => a.place.id.localeCompare(b.place.id);

function openCells(part, ids) {
  const { tokens, next_deadline: deadline, peer } = part;
  const onclick = () => abort(part);
  return [
    name(part),
    duration(part.age_s),
    part.place.id,
    span(`key ${part.phase}`, part.phase, part.count > 1 ? ` ×${part.count}` : ""),
    tokens ? `${count(tokens.computed)} / ${count(tokens.known)}` : "-",
    holdings(part),
    peer ? part.waits_for.replace(peer, () => ids.get(peer) ?? peer) : part.waits_for,
    `${DEADLINES[deadline.kind]}, in ${duration(deadline.in_s)}`,
    element("button", { title: `Abort ${part.id}`, onclick }, "Abort"),
  ];
}

function holdings({ blocks, holds }) {
  if (!holds?.length) return span("faint", holds ? "nothing" : "-");
  const kinds = Map.groupBy(holds, (hold) => hold.split(" ")[0]);
  const busy = ["step", "copy"].filter((kind) => kinds.has(kind)).join(" and ");
  const text = `a seat, ${count(blocks)} block${blocks === 1 ? "" : "s"}`;
  return element("span", { title: holds.join(", ") }, text, span("faint", busy && `; in a ${busy}`));
}

function abort({ id, client_id: clientId }) {
  if (!confirm(`Abort ${id}${clientId ? ` (${clientId})` : ""}?`)) return;
  const describe = (answer) => `${id} ${answer.aborted ? "is aborted" : "had ended already"}.`;
  operate("POST", "abort_request", { rid: id }, describe);
}

export function showRecent(recent) {
  const cells = (request) => [
    name(request),
    element("span", { className: request.message ? "warn" : "", title: request.message }, request.outcome),
    count(request.usage.prompt),
    count(request.usage.output),
    duration(request.ttft_s),
    duration(request.duration_s),
  ];
  updateRows(byId("recent"), new Map(recent.map((request) => [request.id, cells(request)])));
}

function name({ id, client_id: clientId }) {
  const title = `Show the timeline of ${id}`;
  return element("button", { className: "name", title, onclick: () => choose(id) }, clientId ?? id);
}

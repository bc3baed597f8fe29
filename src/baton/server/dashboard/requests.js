// The tables of the oldest open requests, and of those that have just ended.

import { byId, count, duration, element, several, span, update, updateRows } from "./dom.js";
import { operate } from "./gateway.js";
import { shorten } from "./names.js";
import { choose } from "./timeline.js";

const DEADLINES = { queue: "queue", kv: "KV", request: "request", silence: "peer" };

const more = byId("more");

export const wantsMore = () => more.ariaExpanded === "true";

more.onclick = () => {
  more.ariaExpanded = String(!wantsMore());
  more.textContent = wantsMore() ? "Show fewer" : "Show more";
};

// A request in a handoff has a row for each of its two workers.
export function showOldest({ workers, gateway, num_listed: numListed, num_open: numOpen }) {
  const ids = new Map(workers.map((worker) => [worker.url, worker.id]));
  const parts = [{ ...gateway, id: "gateway", url: "" }, ...workers].flatMap((place) =>
    (place.detail ?? []).map((request) => ({ ...request, place })),
  );
  parts.sort((a, b) => b.age_s - a.age_s);
  const listed = [];
  for (const own of Map.groupBy(parts, (part) => part.id).values()) {
    if (listed.length && listed.length + own.length > numListed) break;
    listed.push(...own.sort(byPlace));
  }
  const rows = listed.map((part) => [
    `${part.id} ${part.place.url}`,
    [name(part, listed, gateway.resumed[part.id]), ...openCells(part, ids)],
  ]);
  updateRows(byId("oldest"), rows);

  // A request that has only just arrived is counted before any worker lists it.
  const numShown = new Set(listed.map((part) => part.id)).size;
  const isCut = numShown < numOpen && parts.length >= numListed;
  const note = `${numShown} of ${count(numOpen)} are shown`;
  update(byId("oldest-note"), isCut ? [note] : []);
  more.hidden = !(isCut || wantsMore());
}

const byPlace = (a, b) => a.place.id.localeCompare(b.place.id);

function openCells(part, ids) {
  const { tokens, next_deadline: deadline, peer } = part;
  const onclick = () => abort(part);
  return [
    span("figure", duration(part.age_s)),
    span("place", part.place.id),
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
  const text = `a seat, ${several(blocks, "block")}`;
  return element(
    "span",
    { title: holds.join(", ") },
    text,
    span("faint", busy && `; in a ${busy}`),
  );
}

function abort({ id, client_id: clientId }) {
  if (!confirm(`Abort ${id}${clientId ? ` (${clientId})` : ""}?`)) return;
  const describe = (answer) => `${id} ${answer.aborted ? "is aborted" : "had ended already"}.`;
  operate("POST", "abort_request", { rid: id }, describe);
}

export function showRecent({ recent, num_recent: numRecent }) {
  const cells = (request) => [
    name(request, recent, request.resumes),
    element(
      "span",
      { className: request.message ? "warn" : "", title: request.message },
      request.outcome,
    ),
    count(request.usage.prompt),
    count(request.usage.output),
    duration(request.ttft_s),
    duration(request.duration_s),
  ];
  const rows = recent.map((request) => [request.id, cells(request)]);
  updateRows(byId("recent"), rows);
  const note = `These are the newest ${recent.length} of the ${count(numRecent)} that the gateway remembers.`;
  update(byId("recent-note"), numRecent > recent.length ? [note] : []);
}

// A response's id is random, so its start is enough, and the style sheet cuts off the rest.
function name({ id, client_id: clientId }, listed, numResumes) {
  const clientIds = listed.map((request) => request.client_id).filter(Boolean);
  const [className, text] = clientId ? ["name", shorten(clientId, clientIds)] : ["name cut", id];
  const title = `Show the timeline of ${clientId ?? id}`;
  const button = element("button", { className, title, onclick: () => choose(id) }, text);
  if (!numResumes) return button;
  return span(
    "",
    button,
    " ",
    span("mark warn", "resumed", numResumes > 1 ? ` ×${numResumes}` : ""),
  );
}

// The table of workers.

import { byId, count, element, notify, several, span, updateRows } from "./dom.js";
import { operate } from "./gateway.js";
import { describeWeights } from "./weights.js";

const COLOURS = { serving: "good", down: "bad", drained: "faint" };

let latest; // A button outlives the figures with which it was made, so it looks them up here.

for (const role of ["prefill", "decode"]) byId(`add-${role}`).onclick = () => add(role);

export function showWorkers(live) {
  latest = live;
  byId("add").hidden = !live.can_start_workers;
  // In the order of their ids, a worker keeps its place when it stops or starts.
  const all = [...live.workers, ...live.stopped];
  all.sort((a, b) => a.id.localeCompare(b.id, "en", { numeric: true }));
  const rows = all.map((one) => (one.url ? [one.url, cells(one)] : [one.id, stoppedCells(one)]));
  updateRows(byId("workers"), rows);
}

const button = (text, id, onclick) => element("button", { title: `${text} ${id}`, onclick }, text);
const remark = (colSpan, text) => element("td", { colSpan, className: "remark" }, text);

function cells(worker) {
  const { id, url, role, status, healthy, restarts } = worker;
  const title = [url, worker.kernels, worker.pid && `pid ${worker.pid}`].filter(Boolean).join(", ");
  const health = span(COLOURS[status] ?? "warn", status);
  return [
    element("b", { title }, id),
    role,
    restarts ? span("", health, ", ", span("faint figure", several(restarts, "restart"))) : health,
    describeWeights(worker, latest.gateway.weights),
    ...(healthy ? figures(worker) : [remark(6, status === "starting" ? "" : worker.problem)]),
    action(worker),
  ];
}

function action({ id, url, status, update }) {
  if (update?.phase === "reloading") return ""; // It drains for a roll, and returns by itself.
  const isLeaving = status === "draining" || status === "drained";
  if (isLeaving) return button("Undo drain", id, () => bringBack(id));
  return button("Drain", id, () => drain(url));
}

function stoppedCells({ id, role }) {
  return [
    element("b", {}, id),
    role,
    span("faint", "stopped"),
    remark(7, "It was drained."),
    button("Start", id, () => start({ id }, id)),
  ];
}

function figures({ requests, seats, blocks, cache, handoffs }) {
  const { held, cached, total } = blocks;
  const title = Object.entries(cache.held)
    .filter(([, value]) => value)
    .map(([kind, value]) => `${count(value)} for ${kind.replace("_", " ")}`)
    .join(", ");
  const ends = ["open", "completed", "failed", "cancelled", "reclaimed"]
    .filter((end) => handoffs[end] || end === "open" || end === "completed")
    .flatMap((end) => [", ", span(`figure ${end}`, `${count(handoffs[end])} ${end}`)]);
  return [
    count(requests.waiting + requests.preparing + requests.following),
    count(requests.receiving + requests.ready + requests.sending),
    count(requests.running),
    span("figure", meter({ held: seats.held }, seats.total), `${seats.held} / ${seats.total}`),
    element(
      "span",
      { className: "figure", title },
      meter({ held, cached }, total),
      `${count(held)} / ${count(total)}`,
    ),
    span("", ...ends.slice(1)),
  ];
}

function meter(parts, total) {
  const bars = Object.entries(parts).map(([name, value]) => {
    const bar = element("span", { className: name, title: `${count(value)} ${name}` });
    bar.style.width = `${(100 * value) / total}%`;
    return bar;
  });
  return span("meter", ...bars);
}

function drain(url) {
  const { workers, shutdown_timeout_s: timeoutS } = latest;
  const worker = workers.find((one) => one.url === url);
  const { id, role, group } = worker;
  const others = workers.filter((one) => group && one.group === group && one !== worker);
  const serves = (one) => one.role === "decode" && ["serving", "paused"].includes(one.status);
  const staying = workers.filter((one) => serves(one) && one !== worker && !others.includes(one));
  const paragraphs = [
    `Drain ${id}? It gets no new work. Its requests have ${timeoutS} s to finish ` +
      "(--shutdown-timeout), and those that are left then move to another worker.",
  ];
  if (others.length) {
    paragraphs.push(`The rest of its group leaves with it: ${others.map((w) => w.id).join(", ")}.`);
  }
  if (role === "decode" && !staying.length) {
    const what = others.length ? "group of decode workers" : "decode worker";
    const fact = serves(worker) ? `It is the only ${what} that is up` : "No decode worker is up";
    paragraphs.push(`${fact}: nothing will be served until you add one or bring one back.`);
  }
  if (confirm(paragraphs.join("\n\n"))) operate("DELETE", "workers", { url }, describe);
}

const bringBack = (id) => operate("POST", "workers", { id }, describe);

function add(role) {
  const question = `Start one more ${role} worker? It needs memory for the weights and for its KV.`;
  if (confirm(question)) start({ role }, `a ${role} worker`);
}

// The gateway answers only when the worker has loaded.
function start(body, what) {
  notify("faint", `Starting ${what}…`);
  operate("POST", "workers", body, describe);
}

const describe = ({ id, status }) => `${id} is ${status}.`;

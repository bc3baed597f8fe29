// The table of workers.

import { byId, count, element, span, updateRows } from "./dom.js";
import { operate } from "./gateway.js";

let workersNow = [];

export function showWorkers(workers) {
  workersNow = workers;
  updateRows(byId("workers"), new Map(workers.map((worker) => [worker.url, cells(worker)])));
}

function cells(worker) {
  const { id, url, role, status, healthy } = worker;
  const title = [url, worker.kernels, worker.pid && `pid ${worker.pid}`].filter(Boolean).join(", ");
  const health = span({ serving: "good", down: "bad" }[status] ?? "warn", status);
  const button = element("button", { title: `Drain ${id}`, onclick: () => drain(url) }, "Drain");
  return [
    element("b", { title }, id),
    role,
    health,
    ...(healthy ? figures(worker) : [element("td", { colSpan: 6 }, worker.problem)]),
    status === "draining" ? "" : button,
  ];
}

function figures({ requests, seats, blocks, cache, handoffs }) {
  const { held, cached, total } = blocks;
  const title = Object.entries(cache.held)
    .filter(([, value]) => value)
    .map(([kind, value]) => `${count(value)} for ${kind.replace("_", " ")}`)
    .join(", ");
  const others = ["failed", "cancelled", "reclaimed"]
    .filter((end) => handoffs[end])
    .map((end) => span(end === "failed" ? "bad" : "faint", `, ${count(handoffs[end])} ${end}`));
  return [
    count(requests.waiting + requests.preparing + requests.following),
    count(requests.receiving + requests.ready + requests.sending),
    count(requests.running),
    span("", meter({ held: seats.held }, seats.total), `${seats.held} / ${seats.total}`),
    element("span", { title }, meter({ held, cached }, total), `${count(held)} / ${count(total)}`),
    span("", `${handoffs.open} open, ${count(handoffs.completed)} completed`, ...others),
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
  const { id, role, group } = workersNow.find((worker) => worker.url === url);
  const others = workersNow.filter((w) => group && w.group === group && w.url !== url);
  const staying = workersNow.filter((w) => w.role === "decode" && w.status !== "draining");
  let warning = "";
  if (others.length) {
    warning += `\n\nThe rest of its group leaves with it: ${others.map((w) => w.id).join(", ")}.`;
  }
  if (role === "decode" && staying.every((w) => w.url === url || others.includes(w))) {
    const what = others.length ? "group of decode workers" : "decode worker";
    warning += `\n\nIt is the only ${what}: nothing will be served until you add another.`;
  }
  if (confirm(`Drain ${id}? It finishes its requests, and then leaves for good.${warning}`)) {
    operate("DELETE", "workers", { url }, (answer) => `${id} is ${answer.status}.`);
  }
}

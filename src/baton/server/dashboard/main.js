// Asks the gateway for its figures once a second, and hands them to the parts of the page.

import { showCharts } from "./charts.js";
import "./chat.js";
import { byId, count, update } from "./dom.js";
import { call, changeKey, Refusal } from "./gateway.js";
import { showOldest, showRecent } from "./requests.js";
import { showTimeline } from "./timeline.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;

let mayAskForKey = true;

async function refresh() {
  let live;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    live = await (await call("GET", "dashboard/live", { signal })).json();
  } catch (error) {
    showHealth("bad", error instanceof Refusal ? error.message : "The gateway does not answer.");
    document.querySelector("main").className = "stale";
    if (error.status === 401 && mayAskForKey) mayAskForKey = await changeKey(error.message);
    return;
  }
  document.querySelector("main").className = "";
  showSummary(live);
  showCharts(live.history);
  showWorkers(live.workers);
  showOldest(live);
  showRecent(live.recent);
  await showTimeline(live.recent);
}

function showSummary({ model, problem, workers, gateway }) {
  const down = workers.filter((worker) => !worker.healthy).length;
  if (problem) showHealth("bad", problem);
  else if (down) showHealth("warn", `Serving, with ${down} of ${workers.length} workers down`);
  else showHealth("good", "Serving");
  update(byId("model"), [model]);
  update(byId("totals"), [`${count(gateway.streams)} open, ${count(gateway.resumes)} resumed`]);
}

function showHealth(kind, text) {
  byId("health").className = `badge ${kind}`;
  update(byId("health"), [text]);
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

byId("change-key").onclick = async () => {
  mayAskForKey = await changeKey("The API key shows and chats; the admin key also aborts and drains.");
};
poll();

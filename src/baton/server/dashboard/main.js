// Asks the gateway for its figures once a second, and hands them to the parts of the page.

import { showCharts } from "./charts.js";
import "./chat.js";
import { byId, count, notify, update } from "./dom.js";
import { showEvents } from "./events.js";
import { ask, askForMissingKey, changeKey, explain, isAskingForKey } from "./gateway.js";
import { showOldest, showRecent, wantsMore } from "./requests.js";
import { showTimeline } from "./timeline.js";
import { showWeights } from "./weights.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;

let mayAskForKey = true; // A user who has closed the dialog is not asked again each second.

async function refresh() {
  let live;
  try {
    live = await ask("GET", wantsMore() ? "dashboard/live?more" : "dashboard/live");
  } catch (error) {
    showHealth("bad", error.needsKey ? "This page needs a key." : explain(error));
    document.querySelector("main").className = "stale";
    if (error.needsKey && mayAskForKey && !isAskingForKey()) {
      mayAskForKey = await askForMissingKey();
    }
    return;
  }
  mayAskForKey = true;
  document.querySelector("main").className = "";
  showSummary(live);
  showWeights(live.gateway.weights, live.workers);
  showCharts(live.history);
  showWorkers(live);
  showEvents(live.events);
  showOldest(live);
  showRecent(live);
  await showTimeline(live.recent);
}

function showSummary({ model, problem, workers, gateway, num_open: numOpen }) {
  const down = workers.filter((worker) => !worker.healthy).length;
  const isMixed = gateway.weights.problem && !gateway.weights.is_rolling;
  if (problem) showHealth("bad", problem);
  else if (isMixed) showHealth("bad", "Serving, with mixed weights");
  else if (gateway.weights.is_rolling) showHealth("warn", "Serving, during a roll of weights");
  else if (down) showHealth("warn", `Serving, with ${down} of ${workers.length} workers down`);
  else showHealth("good", "Serving");
  update(byId("model"), [model]);
  update(byId("totals"), [`${count(numOpen)} open, ${count(gateway.resumes)} resumed`]);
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
  if (await changeKey()) notify("good", "The gateway accepts the key.");
};
poll();

// The version of the weights: which one is served, how far a roll has come, and any mixture.

import { byId, element, span, update } from "./dom.js";

const SHORT = "fp_".length + 8;
const PHASES = { ready: "ready to reload" };

export function showWeights({ version, path, is_rolling: isRolling, problem }, workers) {
  const title = `The cluster's weights, from ${path}`;
  update(byId("version"), version ? [element("code", { title }, version)] : []);
  const banner = byId("weights");
  banner.hidden = !(isRolling || problem);
  banner.className = isRolling ? "banner" : "banner bad";
  if (isRolling) update(banner, describeRoll(version, workers));
  else update(banner, [element("b", {}, "Warning: "), problem]);
}

function describeRoll(version, listed) {
  const workers = listed.filter((worker) => worker.status !== "drained");
  const numDone = workers.filter((worker) => worker.healthy && worker.version === version).length;
  return [
    element("b", {}, `The workers are rolling to ${version}. `),
    element("progress", { max: workers.length, value: numDone }),
    ` ${numDone} of ${workers.length} workers have it.`,
  ];
}

// A worker's cell in the table.
export function describeWeights({ version, update: step }, weights) {
  const isOdd = weights.problem && !weights.is_rolling && version !== weights.version;
  const properties = { className: isOdd ? "bad" : "", title: version ?? "" };
  const parts = [element("code", properties, version?.slice(0, SHORT) ?? "-")];
  if (step) {
    const text = [PHASES[step.phase] ?? step.phase, step.problem].filter(Boolean).join(": ");
    parts.push(" ", span(step.phase === "failed" ? "remark bad" : "warn", text));
  }
  return span("", ...parts);
}

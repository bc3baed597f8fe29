// The list of what has happened to the cluster, the newest first.

import { byId, element, span, updateRows } from "./dom.js";

const COLOURS = { info: "faint", warning: "warn", error: "bad" };

export function showEvents(events) {
  const rows = events.map(({ time, level, text }) => [
    `${time} ${text}`,
    [clock(new Date(1000 * time)), span(COLOURS[level], level), text],
  ]);
  updateRows(byId("events"), rows);
}

// The time is the browser's local one. An event of another day also has its date.
function clock(date) {
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday
    ? ""
    : `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} `;
  const properties = { dateTime: date.toISOString(), title: date.toString() };
  return element("time", properties, day, date.toLocaleTimeString("en-GB"));
}

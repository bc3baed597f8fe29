// Builds the page's elements. Strings only ever become text nodes, so nobody's text is markup.

const NOTICE_MS = 8000;

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child != null));
  return node;
}

export const span = (className, ...children) => element("span", { className }, ...children);

// Leaves alone what has not changed, so that an update takes no click, focus or selection away.
export function update(parent, children) {
  children.forEach((child, index) => {
    const node = child instanceof Node ? child : new Text(child ?? "");
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// Each of `rows` is a key and its cells. A row keeps its element for as long as it keeps its key.
export function updateRows(body, rows) {
  const byKey = new Map();
  for (let [key, cells] of rows) {
    while (byKey.has(key)) key += "+";
    byKey.set(key, cells);
  }
  for (const row of [...body.rows]) if (!byKey.has(row.dataset.key)) row.remove();
  const headings = [...(body.parentNode.tHead?.rows[0].cells ?? [])];
  [...byKey].forEach(([key, cells], index) => {
    const row = [...body.rows].find((old) => old.dataset.key === key) ?? element("tr");
    row.dataset.key = key;
    if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
    const built = cells.map((content, column) => cell(content, headings[column]));
    update(row, built);
  });
}

// A narrow screen shows no headings, so each cell carries its own as a label.
function cell(content, heading) {
  if (content?.tagName === "TD") return content;
  const built = element("td", {}, content);
  built.dataset.label = heading?.firstChild?.textContent.trim() ?? "";
  return built;
}

let noticeTimer;

export function notify(kind, textContent) {
  Object.assign(byId("notice"), { className: `banner ${kind}`, textContent, hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (byId("notice").hidden = true), NOTICE_MS);
}

export const count = (value) => Math.round(value).toLocaleString("en");

export const several = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds == null) return "-";
  if (seconds < 0.01) return `${(1000 * Math.max(0, seconds)).toFixed(1)} ms`;
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return `${Math.round(seconds / 60)} min`;
}

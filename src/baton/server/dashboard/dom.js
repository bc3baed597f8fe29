// Builds the page's elements. Strings only ever become text nodes, so nobody's text is markup.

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

// `rows` maps a key to its cells. A row keeps its element for as long as it keeps its key.
export function updateRows(body, rows) {
  for (const row of [...body.rows]) if (!rows.has(row.dataset.key)) row.remove();
  [...rows].forEach(([key, cells], index) => {
    const row = [...body.rows].find((old) => old.dataset.key === key) ?? element("tr");
    row.dataset.key = key;
    if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
    update(row, cells.map((cell) => (cell?.tagName === "TD" ? cell : element("td", {}, cell))));
  });
}

export const count = (value) => Math.round(value).toLocaleString("en");

export function duration(seconds) {
  if (seconds == null) return "-";
  if (seconds < 0.01) return `${(1000 * Math.max(0, seconds)).toFixed(1)} ms`;
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return `${Math.round(seconds / 60)} min`;
}

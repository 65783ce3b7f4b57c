// `run.table()`, with the search of the graph view and an export to CSV.
import { clamp, download, h, heading, pill, plural, refill } from "./dom.js";
import { virtualList } from "./list.js";
import { find, searchControls } from "./search.js";

const LETTER = 7.3;
const SAMPLE = 2000;

/** A spreadsheet would run a cell that begins as a formula does, unless an apostrophe comes first. */
function csvCell(cell, numeric) {
  const text = !numeric && /^\s*[=+\-@]|^[\t\r]/.test(cell) ? `'${cell}` : cell;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function csv(columns, rows) {
  const lines = rows.map((at) => columns.map(({ cells, numeric }) => csvCell(cells[at], numeric)));
  return `\ufeff${[columns.map(({ name }) => name), ...lines].join("\r\n")}\r\n`; // The mark tells Excel that it is UTF-8.
}

/** A cell without Python's punctuation. The end of a path says more than its beginning. */
function brief(name, text) {
  if (name === "file") return text.replace(/^.+(?=[/\\])/, "…");
  return /^(inputs|reused)$|_(dtypes|shapes)$/.test(name) ? text.replace(/^\(|,?\)$|'/g, "") : text;
}

export function tableView(stage, app) {
  const header = h("div", { class: "row head code", role: "row" });
  const bar = h("div", {});
  const list = virtualList("Ops", draw, (at) => app.select(stage.nodes[at].id), header);
  const save = h("button", { class: "action", title: "Save these rows", onclick: () => download(`${stage.name}.csv`, "text/csv", csv(columns, rows)) }, "CSV");
  let columns = [];
  let rows = [];

  function cell({ name, width }, text, role) {
    return h("span", { role, title: text, style: `width:${width}px` }, brief(name, text));
  }

  function draw(at) {
    const { id, dtype } = stage.nodes[at];
    return h("div", { class: "row code", role: "row", "data-node": id }, h("span", { class: "result" }, pill(stage, dtype)), columns.map((column) => cell(column, column.cells[at], "cell")));
  }

  function narrow() {
    const found = find(stage, { ...app.wishes, everyOp: true });
    rows = stage.nodes.filter((node) => !found || (found.rows.has(node.row) && found.keeps(node))).map((node) => node.index);
    const title = found ? `${rows.length.toLocaleString("en")} of ${plural(stage.nodes.length, "op")}` : plural(rows.length, "op");
    refill(bar, heading(title, `The rows of table("${stage.name}")`));
    list.show(rows, rows.indexOf(app.node?.index));
  }

  async function refresh() {
    columns = await app.load(`table/${stage.name}`);
    for (const column of columns) {
      const longest = Math.max(...column.cells.slice(0, SAMPLE).map((text) => brief(column.name, text).length), brief(column.name, column.cells.at(-1)).length);
      column.width = Math.ceil(clamp(longest, column.name.length, column.name === "inputs" ? 13 : 28) * LETTER) + 14;
    }
    header.replaceChildren(h("span", { class: "result" }), ...columns.map((column) => cell(column, column.name, "columnheader")));
    narrow();
  }

  const tools = h("div", { class: "tools controls" }, searchControls(stage, app, narrow), save);
  return { element: h("div", { class: "view table" }, bar, tools, list.element), refresh, resize: list.paint };
}

// The panel that tells all about the selected node.
import { stageOf } from "./data.js";
import { classes, h, pill, plural } from "./dom.js";

const MOST_LINES = 40;

export function detailsPanel(stage, node, app) {
  const call = node.row?.nodes ?? [node];
  const ownWords = node.error ?? node.why;
  const others = [...new Set(call.map((other) => other.why))].filter((why) => why && why !== node.why).slice(0, 4);
  const where = [node.group, node.module].filter(Boolean).join(", ");
  return [
    h("button", { class: "close", "aria-label": "Close the details", onclick: () => app.select("") }, "×"),
    h("section", {},
      h("h3", {}, node.row?.nodes.length > 1 ? node.row.label : node.call, " ", where && h("span", { class: "muted" }, `in ${where}`)),
      ownWords && h("p", { class: node.error && "alarm" }, ownWords),
      others.map((why) => h("p", {}, why)),
      node.kind === "opaque" && h("p", {}, "The kernel cannot be seen. Dtypes and ranges are measured at its boundary."),
      h("p", { class: "muted" }, `${node.phase} · ${node.autocast ? `${node.autocast} autocast` : "autocast off"}`),
      sourceBox(stage.sites[node.site]),
      node.userSite !== undefined && [h("h4", {}, "Called from"), sourceBox(stage.sites[node.userSite], 0)]),
    h("section", {},
      h("h4", { class: "code" }, node.op, " ", h("span", { class: "muted" }, [node.fx, node.id].filter(Boolean).join(" · "))),
      h("table", { class: "operands" },
        node.ins.slice(0, MOST_LINES).map((value, at) => operandRow(stage, value, node.roles?.[at] ?? value.name ?? "input")),
        node.outs.slice(0, MOST_LINES).map((value) => operandRow(stage, value, node.ins.length ? "result" : value.name ?? "result"))),
      links(stage, node, app),
      call.length > 1 && [h("h4", {}, `${plural(call.length, "op")} in this call`), opList(stage, call, node, app)]),
  ];
}

function sourceBox(site, context = 2) {
  if (!site) return null;
  const lines = site.lines.filter(([number]) => Math.abs(number - site.line) <= context);
  const indent = Math.min(...lines.filter(([, text]) => text).map(([, text]) => text.search(/\S/)));
  return h("div", { class: "source" },
    h("div", { class: "place", title: site.file }, site.place),
    h("div", { class: "lines" }, lines.map(([number, text]) =>
      h("div", { class: number === site.line && "here" }, h("span", { class: "muted" }, String(number)), text.slice(indent)))));
}

function operandRow(stage, value, name) {
  const facts = [value.range, value.nonfinite && `${value.nonfinite.toLocaleString("en")} inf or NaN`].filter(Boolean);
  return h("tr", {},
    h("td", {}, pill(stage, value.dtype)),
    h("td", {}, name, " ", h("span", { class: "muted" }, value.shape), facts.length > 0 && h("div", { class: "muted" }, facts.join(" · "))));
}

function links(stage, node, app) {
  const ids = new Set((node.row?.nodes ?? [node]).map((one) => one.id));
  const backward = stage.nodes.filter((other) => ids.has(other.forward) && other.phase === "backward");
  const derivative = backward.find((other) => other.forward === node.id && other.kind !== "view") ?? backward[0];
  const targets = [
    ["Forward op", node.forward],
    ["Backward op", derivative?.id],
    ["Dynamo node", node.source !== node.eager && node.source],
    ["Eager op", node.eager],
  ];
  return h("div", { class: "links" }, targets.filter(([, id]) => id && app.offers(stageOf(id))).map(([text, id]) =>
    h("button", { onclick: () => app.select(id) }, `${text} →`)));
}

function opList(stage, nodes, chosen, app) {
  const from = Math.max(0, nodes.indexOf(chosen) - MOST_LINES / 2);
  return h("div", { class: "ops" }, nodes.slice(from, from + MOST_LINES).map((node) =>
    h("button", { class: classes(node === chosen && "here"), onclick: () => app.select(node.id) },
      h("span", { class: "name code" }, node.short), h("span", { class: "muted" }, node.reason), pill(stage, node.outs[0]?.dtype))));
}

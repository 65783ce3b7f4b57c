// The panel that tells all about the selected node, and lists the findings.
import { bytes, classes, h, number, percent, pill, plural } from "./dom.js";
import { findingCard } from "./findings.js";
import { counterparts, derivativeOf, dtypeFate, dtypeSource } from "./links.js";

const MOST_LINES = 40;
const MOST_LINKS = 4;
const KEYS = "Keys: ↑ ↓ ← → move, / search, n next finding, 1 to 6 views, Esc clear.";

export function detailsPanel(stage, app) {
  const { node } = app;
  const own = [...(stage.marks.get(node?.row ?? node)?.keys() ?? [])];
  const others = app.head.findings.filter((finding) => !own.includes(finding));
  const cards = (findings) => findings.map((finding) => findingCard(finding, app));
  const close = h("button", { class: "close", "aria-label": "Close the details", onclick: () => app.select("") }, "×");
  const list = others.length > 0 && h("section", { class: "wide" }, h("h5", {}, own.length ? "Other findings" : "Findings"), cards(others));
  if (!node) {
    const hint = "Click a call to see its line, its operands and why it ran in that dtype.";
    const { unchecked } = app.head;
    return [app.wishes.listing && close, list, h("section", { class: "wide muted" },
      unchecked.length > 0 && [h("h5", {}, "Not checked"), unchecked.map((sentence) => h("p", {}, sentence))],
      h("h5", {}, "Finding your way"), h("p", {}, hint), h("p", {}, KEYS))];
  }
  return [close, h("section", {}, story(stage, node, app)), h("section", {}, cards(own), facts(stage, node, app)), list];
}

function story(stage, node, app) {
  const call = node.row?.nodes ?? [node];
  const ownWords = node.error ?? node.why;
  // One sentence for each other reason in the call. The last one stays, so weights come first.
  const reasoned = call.filter((other) => other.why && !(node.why && other.reason === node.reason));
  const others = new Map(reasoned.sort((a, b) => !a.ins[0]?.name - !b.ins[0]?.name).map((other) => [other.reason, other.why]));
  const where = [node.group, node.module].filter(Boolean).join(", ");
  const go = (text, view) => !app.head.alone && app.get("view") !== view && h("button", { class: "link", onclick: () => app.set({ view }) }, `${text} →`);
  const jump = (text, id) => id && app.stageOf(id) && h("button", { class: "link", onclick: () => app.select(id) }, `${text} →`);
  return [
    h("h3", {}, call.length > 1 ? node.row.label : node.call, " ", where && h("span", { class: "muted" }, `in ${where}`)),
    h("p", { class: "muted" }, `${node.phase} · ${node.autocast ? `${node.autocast} autocast` : "autocast off"}`),
    node.dtype && !node.error && ["op", "opaque"].includes(node.kind) && ranIn(stage, node),
    node.rule && !call.some((one) => one.kind !== "view" && one.reason === "autocast") && h("p", {}, node.rule),
    node.computes && h("p", {}, `${node.short} computes the gradient for ${node.computes}, in ${node.outs[0].dtype}.`),
    ownWords && h("p", { class: node.error && "alarm" }, ownWords),
    [...others.values()].map((why) => h("p", {}, why)),
    [...new Set(call.map((one) => one.mathMode))].map((sentence) => sentence && h("p", {}, sentence)),
    node.kind === "opaque" && h("p", {}, "The kernel cannot be seen. Dtypes and ranges are measured at its boundary."),
    node.row?.mayDiffer && h("p", {}, h("b", {}, "≈ May differ on the real device. "), node.row.mayDiffer),
    sourceBox(stage.sites[node.site], 1),
    node.userSite !== undefined && sourceBox(stage.sites[node.userSite], 0, "called from "),
    h("div", { class: "links" },
      jump("Forward op", node.forward), jump("Backward op", derivativeOf(stage, node)?.id),
      node.row && [go("Graph", "graph"), go("Flow", "flow"), go("Decompose", "decomposition")],
      node.site !== undefined && go("Source", "source")),
  ];
}

function ranIn(stage, { short, kind, dtype, outs: [result] }) {
  return h("p", { class: "ran" }, `${short} ${kind === "opaque" ? "takes" : "ran in"} `, pill(stage, dtype),
    result && result.dtype !== dtype && [" and gives ", pill(stage, result.dtype)]);
}

/** A way to the forward op that made an input of a backward graph. */
function saver({ id, call, module }, app) {
  const text = `${call}${module && ` in ${module}`}`;
  return app.stageOf(id) ? h("button", { class: "reference", onclick: () => app.select(id) }, text) : text;
}

function facts(stage, node, app) {
  const call = node.row?.nodes ?? [node];
  const error = call.map((one) => stage.errors.get(one)).find(Boolean);
  const kept = call.reduce((sum, one) => sum + (one.kept ?? 0), 0);
  return [
    h("h4", { class: "code" }, node.op, " ", h("span", { class: "muted" }, [node.fx, node.id].filter(Boolean).join(" · "))),
    h("table", { class: "operands" },
      node.ins.slice(0, MOST_LINES).map((value, at) => operandRow(stage, value, node.roles?.[at] ?? value.name ?? "input", app)),
      node.outs.slice(0, MOST_LINES).map((value) => operandRow(stage, value, node.ins.length ? "result" : value.name ?? "result"))),
    error?.share !== undefined && h("p", {}, `Its call site makes ${percent(error.share)} of the output's error against float32.`),
    kept > 0 && h("p", {}, `This call keeps ${bytes(kept)} for backward.`),
    node.outs.length > 0 && dtypeStory(stage, node, app),
    otherStages(stage, node, app),
    call.length > 1 && [h("h5", {}, `${plural(call.length, "op")} in this call`), opList(stage, call, node, app)],
  ];
}

function sourceBox(site, context, lead = "") {
  if (!site) return null;
  const numbers = Array.from({ length: 2 * context + 1 }, (_, at) => site.line - context + at);
  const lines = numbers.map((line) => [line, site.file.lines[line]]).filter(([, text]) => text);
  const indent = Math.min(...lines.map(([, text]) => text.search(/\S/)));
  return h("div", { class: "source" },
    h("div", { class: "place", title: site.file.path }, lead, site.place),
    lines.map(([line, text]) => h("div", { class: classes("line", line === site.line && "here"), title: text.trim() },
      h("span", { class: "muted" }, String(line)), h("span", {}, text.slice(indent)))));
}

/** With `app`, the operand leads to the node that made it. */
function operandRow(stage, value, name, app) {
  const maker = app && stage.nodes[value.producer];
  const measured = [
    value.low !== undefined && `${number(value.low)} … ${number(value.high)}`,
    value.typical && `median size ${number(value.typical)}`,
    value.saturated && `${value.saturated.toLocaleString("en")} cut off`,
    value.flushed && `${value.flushed.toLocaleString("en")} became 0`,
    value.nonfinite && `${value.nonfinite.toLocaleString("en")} inf or NaN`,
  ].filter(Boolean);
  return h("tr", {},
    h("td", {}, pill(stage, value.dtype)),
    h("td", {},
      maker?.row ? h("button", { class: "reference", title: `Made by ${maker.call}`, onclick: () => app.select(maker.id) }, name) : name,
      " ", h("span", { class: "muted" }, value.shape), app && value.savedBy && h("div", {}, "saved from ", saver(value.savedBy, app)),
      h("div", { class: "muted" }, measured.join(" · "))));
}

function dtypeStory(stage, node, app) {
  const [value] = node.outs;
  const source = dtypeSource(stage, value);
  const fate = dtypeFate(value, node.row?.pass ?? stage.passes[0]);
  fate.calls.delete(node.row);
  const reference = (other) => h("button", { class: "reference", title: other.module, onclick: () => app.select(other.id) }, other.row.label, other.module && ` in ${other.module.split(".").slice(-2).join(".")}`);
  const from = source.node
    ? [source.node.row === node.row ? "this call" : reference(source.node), ` (${source.node.reason ?? (source.node.list ? `autocast's ${source.node.list}` : "made in this dtype")})`]
    : source.value.savedBy ? [saver(source.value.savedBy, app), ", whose result forward saved"] : `${source.value.name ?? "a tensor made outside"}, which has it already`;
  const ends = [...new Map(fate.ends.map((end) => [end.row, end])).values()];
  const carried = fate.calls.size > 0 && ` It passes on through ${plural(fate.calls.size, "more call")}.`;
  return h("div", { class: "lineage" },
    h("h5", {}, "The result's dtype"),
    h("p", {}, pill(stage, value.dtype), " comes from ", from, ".", carried, ends.length > 0 && " It changes at:"),
    ends.slice(0, MOST_LINKS).map((end) => h("p", {}, "→ ", pill(stage, end.outs[0]?.dtype), " ", reference(end), ` (${end.reason})`)),
    ends.length > MOST_LINKS && h("p", { class: "muted" }, `and ${(ends.length - MOST_LINKS).toLocaleString("en")} more`));
}

/** The other stages are unpacked only after the picture is up. Those not yet captured wait for a click. */
function otherStages(stage, node, app) {
  const lines = app.head.stages.filter(({ name }) => name !== stage.name).map(({ name, title, captured }) => {
    const cell = h("td", {}, h("button", { class: "reference", onclick: () => app.set({ stage: name }) }, captured ? "…" : "capture and show"));
    const fill = (other) => {
      const found = counterparts(node, other);
      const worth = found.filter((twin, at) => at === 0 || twin.kind !== "view");
      const links = worth.slice(0, MOST_LINKS).map((twin) =>
        h("button", { class: "twin", "data-twin": twin.id, onclick: () => app.select(twin.id) }, h("span", { class: "reference code" }, twin.short), pill(other, twin.dtype)));
      cell.replaceChildren(...links, h("span", { class: "muted" }, !found.length && "no counterpart", worth.length > MOST_LINKS && `+${worth.length - MOST_LINKS}`));
    };
    if (captured) setTimeout(() => cell.isConnected && app.load(`stage/${name}`).then(fill, () => {}), 30);
    return h("tr", { "data-twins": name }, h("td", { class: "muted" }, title), cell);
  });
  return lines.length > 0 && [h("h5", {}, "In other stages"), h("table", { class: "twins" }, lines)];
}

function opList(stage, nodes, chosen, app) {
  const from = Math.max(0, nodes.indexOf(chosen) - MOST_LINES / 2);
  return h("div", { class: "ops" }, nodes.slice(from, from + MOST_LINES).map((node) =>
    h("button", { class: classes(node === chosen && "here"), onclick: () => app.select(node.id) },
      h("span", { class: "name code" }, node.short), h("span", { class: "muted" }, node.reason), pill(stage, node.dtype))));
}

// Narrows a stage to the calls that match the search box and the filter.
import { lineage, widestFirst } from "./data.js";
import { h, menu } from "./dom.js";

const MOST_OPENED = 24; // With more matches than this, repeated blocks stay folded.
const NONFINITE = /^(nans?|[+-]?inf(s|inity|inite)?|non-?finite)$/;

/**
 * Null if nothing is asked for. Otherwise the matching `calls` in execution order, and `rows`:
 * those calls and the groups around them, each with an open state of its own. `keeps` says which of their ops match.
 */
export function find(stage, { query, filter, everyOp }) {
  const typed = query.toLowerCase().replace("inf or nan", "nan").replace(/\s*(→|->)\s*/g, "→").split(/\s+/).filter(Boolean);
  if (!typed.length && !filter) return null;
  const dtypeNamed = (word) => Object.keys(stage.dtypes).find((name) => [name, stage.dtypes[name].short].includes(word));
  const dtypes = [filter, ...typed].map(dtypeNamed).filter(Boolean);
  const words = typed.filter((word) => !dtypeNamed(word));
  const passes = {
    casts: (node) => node.kind === "cast" && node.reason,
    changes: (node) => (everyOp ? node.reason : node.row.change),
    findings: (node) => stage.marks.has(node) || node.error,
  }[filter] ?? (() => true);
  const ranIn = (node, dtype) => (everyOp ? node.dtype === dtype : node.row.dtype === dtype || node.row.also?.includes(dtype));
  const keeps = (node) => passes(node) && dtypes.every((dtype) => ranIn(node, dtype));
  const kept = stage.calls.filter((call) => (words.length || everyOp || !call.quiet || stage.marks.has(call)) && call.nodes.some(keeps));
  const terms = words.map(termFor);
  const having = (textOf) => kept.filter((call) => terms.every((term) => textOf(call).includes(term) || (call.nonfinite && NONFINITE.test(term))));
  let calls = having((call) => names(stage, call));
  if (!calls.length) calls = having((call) => `${names(stage, call)} ${stage.sites[call.main.site]?.code?.toLowerCase() ?? ""}`);
  const rows = new Map();
  for (const call of calls) {
    for (const row of lineage(call)) if (!rows.has(row)) rows.set(row, { open: row.kind !== "repeat" || calls.length <= MOST_OPENED });
  }
  return { calls, rows, keeps };
}

/** A number is a line, and ":15" must not find line 150. Nor must "2×16" find 32×16. */
function termFor(word) {
  if (/^\d+$/.test(word)) return `:${word} `;
  if (/^\d+([×x]\d+)+$/.test(word)) return `×${word.replaceAll("x", "×")}×`;
  return /:\d+$/.test(word) ? `${word} ` : word;
}

/** What a row says of its dtypes: its change of precision, its side operands, and its result. */
function captions(stage, { change, sides = [], dtype, result }) {
  const arrow = (before, after) => (before && after && before !== after ? `${stage.dtypes[before].short}→${stage.dtypes[after].short}` : "");
  return [
    change?.reason, change?.text, arrow(change?.before, change?.after), arrow(dtype, result),
    ...sides.map(([name, before, after]) => `${name} ${arrow(before, after)}`),
  ];
}

function names(stage, call) {
  const { module, layer, group, site, userSite } = call.main;
  call.names ??= [
    call.quiet ? [] : [layer, ...lineage(call).filter((row) => row.kind !== "repeat").flatMap((row) => [row.label, row.detail])],
    call.label, module, group, stage.sites[site]?.place, stage.sites[userSite]?.place, captions(stage, call),
    call.nodes.map((node) => [node.op, node.fx, node.id, [...node.ins, ...node.outs].map((value) => `${value.name ?? ""} ×${value.shape}×`)]), "",
  ].flat(3).join(" ").toLowerCase();
  return call.names;
}

/** The search box and the filter. Enter goes to the next match, and Shift+Enter to the one before. */
export function searchControls(stage, app, onchange) {
  const { wishes } = app;
  if (!["", "casts", "changes", "findings", ...Object.keys(stage.dtypes)].includes(wishes.filter)) wishes.filter = "";
  const step = (event) => {
    const calls = event.key === "Enter" && find(stage, wishes)?.calls;
    if (!calls?.length) return;
    const at = calls.indexOf(app.node?.row);
    app.select(calls.at(event.shiftKey ? Math.max(at, 0) - 1 : (at + 1) % calls.length).main.id);
  };
  const change = (name, value) => {
    wishes[name] = value;
    onchange();
  };
  const dtypes = widestFirst(stage, Object.keys(stage.dtypes)).map((dtype) => [dtype, `Only ${stage.dtypes[dtype].short}`]);
  return [
    h("input", {
      type: "search", value: wishes.query, placeholder: "Find op, module, dtype, NaN", "aria-label": "Search",
      oninput: (event) => change("query", event.target.value), onkeydown: step,
    }),
    menu("Filter", wishes.filter, [["", "All calls"], ["changes", "Only changes"], ["casts", "Only casts"], ["findings", "Only findings"], ...dtypes], (value) => change("filter", value)),
  ];
}

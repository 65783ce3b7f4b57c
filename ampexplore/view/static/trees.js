// The decomposition view: the selected call, above the few that were looked at before it.
import { drawDecomposition } from "./decomposition.js";
import { h, menu, refill } from "./dom.js";

const MOST_PINNED = 4;

export function treesView(stage, app) {
  const holder = h("div", { class: "scroller trees", tabindex: 0 });
  const tools = h("div", { class: "tools controls" });
  const kindOf = (call) => `${call.label} in ${stage.dtypes[call.dtype]?.short ?? "no tensor"}`;
  const kinds = new Map();
  for (const call of stage.calls) if (!call.quiet && !kinds.has(kindOf(call))) kinds.set(kindOf(call), call);
  const samples = [...kinds.values()].sort((a, b) => Boolean(b.change) - Boolean(a.change)).filter((call) => call.pass === stage.passes[0]);
  let pinned = app.node?.row ? [app.node.row, ...(stage.pinned ?? []).filter((call) => call !== app.node.row)] : stage.pinned ?? samples;

  async function entry(call) {
    const { id } = call.main;
    const { trees, treeOf, trouble } = await app.load(app.kernel ? `trees/${id}` : "trees").catch((error) => ({ trouble: error.message }));
    if (trouble) return { trouble: `${call.label} was not decomposed. ${trouble}` };
    // A tree begins with the forward call, and a custom backward has other lines.
    const written = call.main.phase === "backward" ? stage.byId.get(call.main.forward) : call.main;
    const code = stage.sites[written?.site]?.code;
    return { tree: trees[treeOf[id]], module: call.module, code, selected: call === app.node?.row, onselect: () => app.select(id) };
  }

  async function refresh() {
    const { node } = app;
    if (node?.row && !pinned.includes(node.row)) {
      pinned.unshift(node.row);
      holder.scrollTop = 0;
    }
    stage.pinned = pinned = pinned.slice(0, MOST_PINNED);
    const options = [["", "Add a call…"], ...[...kinds].slice(0, 500).map(([kind, call]) => [call.main.id, kind])];
    refill(tools, menu("Add a call", "", options, (id) => app.select(id)), h("span", { class: "muted" }, "or select one in any view"));
    const entries = await Promise.all(pinned.map(entry));
    if (node !== app.node) return;
    const known = entries.filter(({ tree }) => tree);
    const drawing = h("div", {});
    if (known.length) drawDecomposition(drawing, known);
    const troubles = entries.map(({ trouble }) => trouble && h("p", { class: "nothing alarm" }, trouble)).filter(Boolean);
    const lacks = !(known.length || troubles.length) || entries.some(({ tree, selected }) => selected && !tree);
    refill(holder, troubles, lacks && h("p", { class: "nothing" }, `No decomposition could be made of ${node?.row?.label ?? "these calls"}.`), drawing);
  }

  return { element: h("div", { class: "view" }, holder, tools), refresh };
}

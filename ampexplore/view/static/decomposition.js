// The decomposition view: one row per call, from autocast's casts down to prims. view/decomposition.py makes its data.
import { breakable, classes, h, plural } from "./dom.js";

const DC_LEVELS = ["Core ATen", "Inductor", "Prims"];
const DC_MOST_CHIPS = 14;
const DC_MOST_OPS = 12;

/** Draws `calls`, each `{tree, module, code, selected, onselect}`, into `el`. */
export function drawDecomposition(el, calls) {
  const state = { views: false, chosen: Math.max(0, calls.findIndex((call) => call.selected)) };
  const draw = () => {
    const { tree } = calls[state.chosen];
    const choose = (index) => {
      if (index === state.chosen) return;
      state.chosen = index;
      draw();
      calls[index].onselect?.();
    };
    const toggle = () => {
      state.views = !state.views;
      draw();
    };
    el.replaceChildren(h("div", { class: "dc-view" },
      h("div", { class: "dc-top" },
        h("div", {}, h("h2", {}, tree.headline), h("p", { class: "dc-muted" }, tree.summary)),
        h("label", { class: "dc-muted" }, h("input", { type: "checkbox", checked: state.views && "", onchange: toggle }), " Show views")),
      tree.notes.map((note) => h("p", { class: "dc-note" }, note)),
      h("div", { class: "dc-scroll" }, h("table", { class: "dc-grid" },
        dcHeader(),
        calls.map((call, index) => h("tbody", { class: classes(calls.length > 1 && index === state.chosen && "dc-chosen"), onclick: () => choose(index) },
          dcRows(call, state.views))))),
      dcReasons(tree, state.views),
      dcRoutes(tree),
      dcRegistrations(tree)));
  };
  if (calls.length) draw();
  else el.replaceChildren();
}

/** Shows a notebook output on its own. The shadow root hides the text that stands in for it. */
export function dcMount(host, { calls, settings, notes, style }) {
  if (host.shadowRoot) return;
  const body = h("div", {});
  const frame = h("div", { style: "display:block;height:auto" }, body,
    h("div", { class: "dc-foot dc-muted" }, [...notes, settings].map((note) => h("p", {}, note))));
  const theme = () => {
    const lab = document.body.dataset.jpThemeLight;
    frame.className = classes("app", (lab ? lab === "false" : matchMedia("(prefers-color-scheme: dark)").matches) && "dark");
  };
  new MutationObserver(theme).observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  theme();
  drawDecomposition(body, calls);
  host.attachShadow({ mode: "open" }).append(h("style", {}, style), frame);
}

function dcHeader() {
  return h("thead", {},
    h("tr", { class: "dc-bands" },
      h("td", { colspan: 3 }, "Recorded: what ran"),
      h("td", { colspan: 3, class: "dc-reference" }, "Reference decomposition: real kernels may differ")),
    h("tr", {}, ["Your call", "Autocast", "ATen op", ...DC_LEVELS].map((title) => h("th", { scope: "col" }, title))));
}

function dcShown(steps, views) {
  const working = steps.filter((step) => step.kind !== "view");
  return views || !working.length ? steps : working;
}

function dcRows({ tree, module, code }, views) {
  const name = [h("b", {}, dcBreakable(tree.call)), " ", module && h("span", { class: "dc-muted" }, module), code && h("div", { class: "dc-code dc-line", title: code }, code)];
  const set = tree.forward.filter((step) => step.mark === "autocast");
  const casts = [...tree.casts.map((cast) => dcChange(tree, cast, cast.operand || cast.mark)), ...set.map((step) => dcChange(tree, step, `in ${step.name}`))];
  const rows = dcPass(tree, tree.forward, views, name, casts.length ? casts : dcMuted("no cast"));
  if (!tree.backward.length) return rows;
  const backward = dcPass(tree, tree.backward, views, dcMuted("backward"), null);
  backward[0].classList.add("dc-backward");
  return [...rows, ...backward];
}

function dcPass(tree, all, views, name, casts) {
  const branches = dcShown(all, views);
  const row = (branch, lead) => h("tr", {}, lead ? [h("td", { class: "dc-call" }, name), h("td", { class: casts && "dc-next" }, casts)] : [h("td", {}), h("td", {})],
    branch ? dcCells(tree, branch, views) : h("td", { colspan: 4 }, dcMuted("no op")));
  if (!branches.length) return [row(null, true)];
  const rows = branches.slice(0, DC_MOST_OPS).map((branch, index) => row(branch, index === 0));
  const [first] = rows;
  const rest = branches.slice(DC_MOST_OPS);
  if (rest.length) {
    const more = h("tr", {}, h("td", {}), h("td", {}), h("td", { colspan: 4 },
      dcMore(plural(rest.length, "more op"), () => more.replaceWith(...rest.map((branch) => row(branch, false))))));
    return [...rows, more];
  }
  // The call and its casts stand beside all of its ops.
  for (const other of rows.slice(1)) for (const cell of [...other.children].slice(0, 2)) cell.remove();
  for (const cell of [...first.children].slice(0, 2)) cell.rowSpan = rows.length;
  return rows;
}

function dcCells(tree, branch, views) {
  const isCast = branch.kind === "cast" && branch.from !== branch.dtype;
  if (isCast) return h("td", { colspan: 4, class: "dc-next" }, dcChange(tree, branch, branch.mark || "cast", branch.mark === "hidden upcast"));
  const namespace = branch.op.startsWith("aten.") ? "aten." : "";
  const op = h("td", { class: "dc-next" },
    branch.via.length > 0 && branch.via.join() !== branch.name && h("div", { class: "dc-muted dc-via" }, `${branch.via.join(" › ")} ›`),
    h("div", { class: classes("dc-op", dcTone(tree, branch.dtype), branch.kind === "opaque" && "dc-opaque"), title: dcTitle(tree, branch) },
      h("span", {}, dcMuted(namespace), h("b", {}, dcBreakable(branch.name))), dcPill(tree, branch.dtype)),
    branch.mark && branch.mark !== "autocast" && dcChange(tree, branch, branch.mark));
  if (!branch.levels.length) return [op, h("td", { colspan: 3 }, dcMuted("no table applies"))];
  const outlines = branch.levels.map((level) => dcShown(level.steps, views).map((step) => `${step.name} ${step.dtype} ${step.mark}`).join());
  return [op, ...branch.levels.map((level, index) => h("td", { class: "dc-next", title: dcCited(tree, level.why) },
    outlines[index] && outlines[index] === outlines[index - 1] ? dcMuted(`as ${DC_LEVELS[index - 1]}`) : dcLevel(tree, level, views)))];
}

function dcLevel(tree, level, views) {
  const plain = { whole: "unchanged", matrix: "matrix kernel: accumulation is up to the backend", unknown: "not known: see why below" };
  if (level.outcome !== "split") return dcMuted(plain[level.outcome]);
  const steps = dcShown(level.steps, views);
  const wide = steps.find((step) => step.mark && step.mark !== "rounded");
  return steps.length ? h("div", { class: classes(wide && "dc-wide", wide && dcTone(tree, wide.dtype)) }, dcChain(tree, steps)) : dcMuted("no op");
}

/** Chips for ops, and a line for each change of precision. Repeats are counted. */
function dcChain(tree, steps) {
  const runs = [];
  for (const step of steps) {
    const last = runs.at(-1);
    if (last && ["op", "dtype", "from", "mark"].every((field) => last.step[field] === step[field])) last.times += 1;
    else runs.push({ step, times: 1 });
  }
  const roundings = runs.filter(({ step }) => step.mark === "rounded");
  const draw = ({ step, times }) => {
    const repeats = times > 1 ? ` ×${times}` : "";
    const word = step.mark === "rounded" && roundings.length === 1 && times === 1 ? "rounded once" : step.mark;
    const change = step.kind === "cast" && step.mark && dcChange(tree, step, word + repeats, step.mark !== "rounded");
    if (change) return change;
    const cast = step.kind === "cast" && step.from !== step.dtype;
    const text = cast ? `${tree.dtypes[step.from][0]} → ${tree.dtypes[step.dtype][0]}` : step.name;
    return h("span", { class: classes("dc-chip", dcTone(tree, step.dtype)), title: dcTitle(tree, step) },
      dcBreakable(text + repeats), step.mark && h("b", {}, ` ${step.mark}`));
  };
  const chain = h("div", { class: "dc-chain" });
  if (runs.length <= DC_MOST_CHIPS + 2) chain.append(...runs.map(draw));
  else {
    const [head, middle, tail] = [runs.slice(0, DC_MOST_CHIPS - 4), runs.slice(DC_MOST_CHIPS - 4, -3), runs.slice(-3)];
    const more = dcMore(`${middle.length} more`, () => more.replaceWith(...middle.map(draw)));
    chain.append(...head.map(draw), more, ...tail.map(draw));
  }
  return chain;
}

function dcReasons(tree, views) {
  const line = (label, why) => h("tr", {}, h("th", { scope: "row" }, label), h("td", {}, dcWhy(tree, why)));
  const distinct = (branches) => [...new Map(dcShown(branches, views).filter((b) => b.kind !== "cast" || branches.length === 1).map((b) => [b.op, b])).values()];
  const lines = (branches) => distinct(branches).flatMap((branch) => [
    branch.why !== tree.why && line("ATen op", branch.why),
    ...branch.levels.map((level, index) => line(DC_LEVELS[index], level.why)),
  ]);
  const forward = distinct(tree.forward).length > 3
    ? h("details", {}, h("summary", {}, "Each op"), h("table", { class: "dc-facts" }, lines(tree.forward)))
    : null;
  return h("section", {}, h("h3", {}, `Why ${tree.call} splits or stays whole`),
    h("table", { class: "dc-facts" }, line("Your call", tree.why), !forward && lines(tree.forward)),
    forward,
    tree.backward.length > 0 && h("details", {}, h("summary", {}, "Backward"), h("table", { class: "dc-facts" }, lines(tree.backward))));
}

function dcRoutes(tree) {
  if (!tree.routes.length) return null;
  return h("section", {}, h("h3", {}, "What a backend gets ", dcMuted("forward, traced on fake tensors, with no table")),
    h("table", { class: "dc-facts" }, tree.routes.map((route) => h("tr", {},
      h("th", { scope: "row" }, route.label),
      h("td", {}, route.error ? dcMuted(`not traced: ${route.error}`) : route.steps.length ? dcChain(tree, route.steps) : dcMuted("no op"))))),
    tree.differences.map((why) => h("p", {}, dcWhy(tree, why))));
}

function dcRegistrations(tree) {
  const ops = Object.entries(tree.registrations);
  if (!ops.length) return null;
  return h("section", {}, h("h3", {}, "Dispatcher registrations"), ops.map(([op, kernels]) => h("details", {},
    h("summary", {}, h("span", { class: "dc-code" }, op), " ", dcMuted([...new Set(kernels.map(([key]) => key))].join(", "))),
    h("table", { class: "dc-facts" }, kernels.map(([key, source, tracing]) => h("tr", {},
      h("th", { scope: "row" }, key), h("td", {}, h("span", { class: "dc-code" }, source), tracing && dcMuted(" only while tracing"))))))));
}

function dcChange(tree, step, text, strong = false) {
  return h("div", { class: "dc-change", title: dcTitle(tree, step) },
    dcPill(tree, step.from), dcMuted("→"), dcPill(tree, step.dtype), h(strong ? "b" : "span", {}, text));
}

function dcWhy(tree, index) {
  const [text, source] = tree.whys[index];
  return [text, " ", source && h("span", { class: "dc-code dc-muted" }, source)];
}

function dcCited(tree, index) {
  return tree.whys[index].filter(Boolean).join("\n");
}

function dcTitle(tree, step) {
  return [`${step.op} → ${step.dtype ?? "nothing"}`, dcCited(tree, step.why)].join("\n").trim();
}

function dcTone(tree, dtype) {
  return dtype ? `t-${tree.dtypes[dtype][1]}` : "t-none";
}

function dcPill(tree, dtype) {
  return dtype && h("span", { class: `pill ${dcTone(tree, dtype)}`, title: dtype }, tree.dtypes[dtype][0]);
}

/** Long names break after an underscore or a dot. */
function dcBreakable(name) {
  return breakable(name, /(?<=[^_][_.])/);
}

function dcMuted(text) {
  return h("span", { class: "dc-muted" }, text);
}

function dcMore(text, onclick) {
  return h("button", { class: "dc-more", onclick }, `… ${text}`);
}

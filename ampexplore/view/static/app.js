// The explorer. `model` is a widget's model, or the report's stand-in for one. STYLE comes from assets.py.
import { stageOf, unpack } from "./data.js";
import { detailsPanel } from "./details.js";
import { classes, h } from "./dom.js";
import { flowView } from "./flow.js";
import { graphView } from "./graph.js";
import { failureBanner, remarks } from "./remarks.js";

const VIEWS = { graph: ["Graph", graphView], flow: ["Dtype flow", flowView] };
const SIDE_PANEL_FROM = 1120; // In a narrower window the details are a drawer below the picture.

export function render({ model, el }) {
  const head = model.get("_head");
  const host = h("div", { class: "ampexplore", style: `height:${head.fill ? "100%" : "720px"}`, "data-lm-suppress-shortcuts": "true" });
  const top = h("header", {});
  const main = h("main", {});
  const panel = h("aside", { "aria-label": "Details" });
  const frame = h("div", {}, top, h("div", { class: "below" }, main, panel));
  host.attachShadow({ mode: "open" }).append(h("style", {}, STYLE), frame);
  el.append(host);

  const unpacked = new Map();
  let stage = null;
  let view = null;
  let showing = null;

  const set = (changes) => {
    for (const [name, value] of Object.entries(changes)) model.set(name, value);
    model.save_changes();
  };
  const app = {
    everyOp: false,
    offers: (name) => head.stages.some((one) => one.name === name),
    selectedNode: () => stage?.byId.get(model.get("selected")),
    select: (id) => {
      if (id === model.get("selected")) view?.refresh();
      set({ selected: id, stage: id ? stageOf(id) : model.get("stage") });
    },
  };

  function drawTop() {
    const tab = (trait, name, title) => h("button", {
      role: "tab", "aria-selected": String(model.get(trait) === name), [`data-${trait}`]: name, onclick: () => set({ [trait]: name }),
    }, title);
    top.replaceChildren(
      h("div", { class: "line" },
        h("b", { class: "brand" }, "ampexplore"),
        !head.alone && h("nav", { class: "tabs", role: "tablist", "aria-label": "View" }, Object.entries(VIEWS).map(([name, [title]]) => tab("view", name, title))),
        h("span", { class: "about muted", title: `torch ${head.torch}` }, `${head.title} · ${head.settings}`)),
      h("nav", { class: "segments", role: "tablist", "aria-label": "Stage" }, head.stages.map(({ name, title }) => tab("stage", name, title))));
  }

  function drawDetails() {
    const node = app.selectedNode();
    panel.className = node ? "" : "unused";
    panel.replaceChildren(...(node ? detailsPanel(stage, node, app) : [h("p", { class: "muted" }, "Click a call to see its line, its operands and why it ran in that dtype.")]));
    view?.refresh();
  }

  async function draw() {
    const name = model.get("stage");
    const packed = model.get("_packs")[name];
    const wanted = `${name} ${model.get("view")}`;
    if (packed && showing === wanted) return;
    showing = packed ? wanted : null;
    host.removeAttribute("data-ready");
    drawTop();
    if (!packed) {
      stage = view = null;
      const trouble = model.get("_trouble");
      const text = trouble || `Capturing this stage: ${model.get("_progress") || "asking the kernel"}…`;
      main.replaceChildren(h("p", { class: classes("nothing", trouble ? "alarm" : "waiting"), role: "status" }, text));
      return drawDetails();
    }
    if (!unpacked.has(name)) unpacked.set(name, unpack(packed));
    const loaded = await unpacked.get(name);
    if (showing !== wanted) return;
    stage = loaded;
    view = stage.passes.length ? VIEWS[model.get("view")][1](stage, app) : null;
    main.replaceChildren(...[stage.failure && failureBanner(stage, app), remarks(stage, head, app), view?.element].filter(Boolean));
    drawDetails();
    if (stage.failure?.node && !app.selectedNode() && !stage.greeted) app.select(stage.failure.node);
    stage.greeted = true;
    host.setAttribute("data-ready", name);
  }

  function fit() {
    const lab = document.body.dataset.jpThemeLight;
    const dark = lab ? lab === "false" : matchMedia("(prefers-color-scheme: dark)").matches;
    frame.className = classes("app", dark && "dark", host.clientWidth < SIDE_PANEL_FROM && "narrow", head.fill && "fill");
    view?.resize();
  }

  const listeners = Object.entries({ stage: draw, view: draw, _packs: draw, _progress: draw, _trouble: draw, selected: drawDetails });
  for (const [trait, listener] of listeners) model.on(`change:${trait}`, listener);
  const resizing = new ResizeObserver(() => requestAnimationFrame(fit));
  const theming = new MutationObserver(fit);
  resizing.observe(host);
  theming.observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  fit();
  draw();
  return () => {
    for (const [trait, listener] of listeners) model.off(`change:${trait}`, listener);
    resizing.disconnect();
    theming.disconnect();
  };
}

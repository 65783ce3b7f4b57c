// The explorer. `model` is a widget's model, or the report's stand-in for one. STYLE comes from assets.py.
import { costView } from "./cost.js";
import { annotate, library } from "./data.js";
import { detailsPanel } from "./details.js";
import { amend, classes, h, keepFocus, refill } from "./dom.js";
import { verdict } from "./findings.js";
import { flowView } from "./flow.js";
import { graphView } from "./graph.js";
import { headerOf, statusOf } from "./header.js";
import { kernelOf } from "./kernel.js";
import { counterparts } from "./links.js";
import { remarks } from "./remarks.js";
import { resultOf, resultView } from "./result.js";
import { sourceView } from "./source.js";
import { tableView } from "./table.js";
import { treesView } from "./trees.js";

// A view gives its `element`, `refresh()` for a new selection, and perhaps `resize()`. Both may be async.
const VIEWS = { graph: graphView, flow: flowView, decomposition: treesView, source: sourceView, table: tableView, cost: costView, result: resultView };
const SIDE_PANEL_FROM = 1120; // In a narrower window the details are a drawer below the picture.
const TRAITS = ["stage", "view", "selected", "_result"];

/** What outlives a reload of the page. A sandboxed frame has none. */
function store() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

export function render({ model, el }) {
  const kernel = model.send && kernelOf(model, drawControls);
  const parts = library(model, kernel);
  const top = h("header", {});
  const status = h("div", { class: "status", role: "status" });
  const main = h("main", {});
  const panel = h("aside", { "aria-label": "Details" });
  const frame = h("div", { tabindex: -1, onkeydown: shortcut }, top, status, h("div", { class: "below" }, main, panel));
  const { fill, name: ownName } = model.get("_head");
  const size = fill ? "height:100%" : "height:780px;min-height:360px;resize:vertical;overflow:hidden";
  const host = h("div", { class: "ampexplore", style: `width:100%;${size}`, "data-lm-suppress-shortcuts": "true" });
  host.attachShadow({ mode: "open" }).append(h("style", {}, STYLE), frame);
  el.append(host, kernel ? h("style", {}, `.${ownName} { display: none; }`) : "");
  Object.assign(el.style, { flex: "1 1 auto", minWidth: "0" }); // To share the width of an HBox.

  let view = null;
  let shown = [];
  let turn = 0;
  let { greeted, pass, wishes, traits } = JSON.parse(store()?.getItem(ownName) ?? "{}");
  if (!kernel) for (const [name, value] of Object.entries(traits ?? {})) model.set(name, value); // A kernel keeps them itself.

  const app = {
    head: model.get("_head"),
    node: undefined, // The selected node, or its counterpart in the stage on show.
    wishes: { query: "", filter: "", paint: "dtype", everyOp: false, plane: false, listing: false, dark: undefined, ...wishes },
    get: (name) => model.get(name),
    load: parts.load,
    kernel,
    stageOf: (id) => app.head.stages.find(({ prefix }) => prefix === id[0])?.name,
    set(changes) {
      app.wishes.leftBehind = null; // The graph goes to the selection again.
      for (const [name, value] of Object.entries(changes)) model.set(name, value);
      if (kernel && !kernel.isGone) model.save_changes();
      update();
    },
    select(id) {
      app.wishes.listing = false;
      app.set({ selected: id, stage: app.stageOf(id) ?? model.get("stage") });
    },
    listFindings() {
      app.select("");
      app.wish({ listing: true });
    },
    wish(wishes) {
      Object.assign(app.wishes, wishes);
      fit();
      update();
    },
  };

  function shortcut(event) {
    if (event.target.matches("input[type=search], select") || event.ctrlKey || event.metaKey || event.altKey) return;
    const causes = app.head.findings.flatMap((finding) => finding.nodes.slice(0, 1));
    const action = {
      "/": () => main.querySelector("input[type=search]")?.focus(),
      Escape: () => app.select(""),
      n: () => causes.length && app.select(causes[(causes.lastIndexOf(model.get("selected")) + 1) % causes.length]),
    }[event.key] ?? (/^[1-9]$/.test(event.key) && (() => top.querySelectorAll("[data-view]")[event.key - 1]?.click()));
    if (!action) return;
    event.preventDefault();
    action();
  }

  /** Several traits change at once, so drawing waits for the last of them, and gives way to a newer turn. */
  async function update() {
    const mine = ++turn;
    host.removeAttribute("data-ready");
    await null;
    const isCurrent = () => mine === turn;
    try {
      if (isCurrent()) await draw(isCurrent);
    } catch (error) {
      if (isCurrent()) say(error.message, "alarm");
      if (error.constructor !== Error) throw error; // A fault of the viewer's own belongs in the console too.
    }
  }

  async function draw(isCurrent) {
    if (model.get("_head").edition !== app.head.edition) parts.forget();
    app.head = model.get("_head");
    const name = model.get("stage");
    drawControls();
    if (shown[0]?.name !== name) say("Loading this stage…", "waiting");
    const stage = await parts.load(`stage/${name}`);
    if (!isCurrent() || greet(stage)) return;
    const node = await selectedIn(stage);
    if (!isCurrent()) return;
    app.node = node;
    annotate(stage, app.head);
    if (pass) [stage.pass, pass] = [stage.passes.find((one) => one.name === pass), null];
    refill(panel, detailsPanel(stage, app));
    panel.className = node || app.wishes.listing ? "" : "unused";
    if (panel.dataset.about !== String(node?.id)) panel.scrollTop = 0;
    panel.dataset.about = node?.id;
    const wanted = [stage, model.get("view"), app.head, model.get("_result")];
    if (wanted.some((item, at) => item !== shown[at])) {
      const hadFocus = main.matches(":focus-within") || frame.matches(":focus");
      shown = wanted;
      const isOfCapture = model.get("view") === "cost" || (model.get("view") === "result" && resultOf(app) !== "Accuracy"); // It needs no stage.
      view = stage.passes.length || isOfCapture ? VIEWS[model.get("view")](stage, app) : null;
      main.replaceChildren(...[verdict(stage, app), !isOfCapture && remarks(stage, app), view?.element].filter(Boolean));
      if (hadFocus) main.querySelector(".scroller")?.focus({ preventScroll: true });
    }
    await view?.refresh();
    if (isCurrent()) host.setAttribute("data-ready", name);
  }

  function say(text, kind) {
    [view, shown, app.node] = [null, [], undefined];
    refill(main, h("p", { class: `nothing ${kind}` }, text));
    refill(panel);
    panel.className = "unused";
  }

  /** A capture opens at what is wrong with it. */
  function greet(stage) {
    if (greeted === app.head.edition) return false;
    greeted = app.head.edition;
    const cause = stage.failure?.node ?? app.head.findings.find((finding) => finding.severity !== "note")?.nodes[0];
    if (model.get("selected") || !stage.byId.has(cause)) return false;
    app.select(cause);
    return true;
  }

  async function selectedIn(stage) {
    const id = model.get("selected");
    if (!id || stage.byId.has(id)) return stage.byId.get(id);
    const home = app.stageOf(id);
    const node = home ? (await parts.load(`stage/${home}`)).byId.get(id) : { id };
    return node && counterparts(node, stage)[0];
  }

  const darkSystem = matchMedia("(prefers-color-scheme: dark)");
  function fit() {
    const { jpThemeLight: lab, vscodeThemeKind: code } = document.body.dataset;
    app.dark = app.wishes.dark ?? (lab ? lab === "false" : code ? !code.includes("light") : darkSystem.matches);
    frame.className = classes("app", app.dark && "dark", host.clientWidth < SIDE_PANEL_FROM && "narrow", fill && "fill");
  }

  function drawControls() {
    amend(top, headerOf(app));
    amend(status, statusOf(app));
  }

  function remember() {
    const all = Object.fromEntries(TRAITS.map((name) => [name, model.get(name)]));
    store()?.setItem(ownName, JSON.stringify({ greeted, pass: shown[0]?.pass?.name, wishes: app.wishes, traits: all }));
  }

  const changes = [...TRAITS, "_head"].map((trait) => `change:${trait}`);
  for (const event of changes) model.on(event, update);
  addEventListener("pagehide", remember);
  keepFocus(frame);
  if (fill && window.parent === window) frame.focus(); // A report that is a page of its own begins with the keyboard.
  const resizing = new ResizeObserver(() => requestAnimationFrame(() => {
    fit();
    view?.resize?.();
  }));
  const theming = new MutationObserver(fit);
  resizing.observe(main);
  theming.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"] });
  darkSystem.addEventListener("change", fit);
  fit();
  drawControls();
  update();
  return () => {
    for (const event of changes) model.off(event, update);
    removeEventListener("pagehide", remember);
    kernel?.leave();
    resizing.disconnect();
    theming.disconnect();
    darkSystem.removeEventListener("change", fit);
  };
}

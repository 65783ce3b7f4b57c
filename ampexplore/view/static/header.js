// The tabs of views and stages and, where there is a kernel, the controls that run the code again.
import { h, menu, titled } from "./dom.js";
import { GONE } from "./kernel.js";
import { resultOf } from "./result.js";

const VIEW_TITLES = { graph: "Graph", flow: "Dtype flow", decomposition: "Decomposition", source: "Source", table: "Table", cost: "Cost" };
const WORKS = {
  diagnose: "Run the checks that need the code to run again",
  accuracy: "Measure each call's share of the error against float32",
  repair: "Find the fewest calls to keep in float32",
  compare: "Compare with the capture before the last change of a setting",
};

/** The second click of a double click does nothing. */
const once = (action) => (event) => event.detail < 2 && action();

export function headerOf(app) {
  const { head, kernel } = app;
  const tab = (trait, name, title) => h("button", {
    role: "tab", "aria-selected": String(app.get(trait) === name), [`data-${trait}`]: name, onclick: () => app.set({ [trait]: name }),
  }, title);
  const resultTab = (name) => h("button", {
    role: "tab", "aria-selected": String(app.get("view") === "result" && resultOf(app) === name), "data-view": "result",
    onclick: () => app.set({ view: "result", _result: name }),
  }, name);
  const views = [Object.entries(VIEW_TITLES).map(([name, title]) => tab("view", name, title)), Object.keys(head.results).map(resultTab)];
  // Choosing disables the controls, and so redraws the menu with the setting of the results on show.
  const choice = ([name, value, options]) => menu(titled(name), value, options, (picked) => kernel.work("change", { [name]: picked }));
  const start = (work) => {
    if (work === "diagnose") app.listFindings();
    kernel.work(work);
  };
  const button = (work) => h("button", { class: "action", title: WORKS[work], onclick: once(() => start(work)) }, titled(work));
  const controls = (items, draw) => items?.length > 0 && h("fieldset", { class: "controls", disabled: (kernel.isGone || kernel.isBusy()) && "" }, items.map(draw));
  const hasStages = head.stages.some(({ name }) => name !== "eager");
  return [
    h("div", { class: "line" },
      h("b", { class: "brand" }, "ampexplore"),
      !head.alone && h("nav", { class: "tabs", role: "tablist", "aria-label": "View" }, views),
      h("span", { class: "about muted", title: `${head.title} · ${head.settings} · torch ${head.torch}` },
        h("span", { class: "name" }, head.title), !head.choices?.length && ` · ${head.settings}`),
      controls(head.choices, choice),
      head.fill && h("button", { title: "Light or dark", "aria-label": "Light or dark", onclick: () => app.wish({ dark: !app.dark }) }, "◐")),
    (hasStages || head.works?.length > 0) && h("div", { class: "line" },
      hasStages && h("nav", { class: "segments", role: "tablist", "aria-label": "Stage" }, head.stages.map(({ name, title }) => tab("stage", name, title))),
      controls(head.works, button)),
  ];
}

export function statusOf({ kernel, get }) {
  if (!kernel) return null;
  if (kernel.isGone) return h("span", {}, GONE);
  const { notice } = kernel;
  const progress = get("_progress");
  const button = (text, action) => h("button", { class: "action", onclick: once(action) }, text);
  if (!progress && !kernel.isAwaited()) return notice && [h("span", { class: notice.isAlarm && "alarm" }, notice.text), button("Dismiss", kernel.dismiss)];
  return [
    h("span", { class: "waiting" }, `${progress || "Waiting for the kernel to be free"}…`),
    progress && !kernel.canInterrupt ? h("span", { class: "muted" }, "Interrupt the kernel to stop") : button("Stop", kernel.stop),
  ];
}

// The tabs of views and stages and, where there is a kernel, the controls that run the code again.
import { h, menu, titled } from "./dom.js";

const VIEW_TITLES = { graph: "Graph", flow: "Dtype flow", decomposition: "Decomposition", source: "Source", table: "Table" };
const WORKS = {
  diagnose: "Run the checks that need the code to run again",
  accuracy: "Measure each call's share of the error against float32",
  repair: "Find the fewest calls to keep in float32",
  compare: "Compare with the capture before the last change of a setting",
};

export function headerOf(app) {
  const { head } = app;
  const tab = (trait, name, title) => h("button", {
    role: "tab", "aria-selected": String(app.get(trait) === name), [`data-${trait}`]: name, onclick: () => app.set({ [trait]: name }),
  }, title);
  const views = Object.entries({ ...VIEW_TITLES, result: app.get("_result")?.title }).filter(([, title]) => title);
  const choice = ([name, value, options]) => menu(titled(name), value, options, (picked) => app.send({ work: "change", settings: { [name]: picked } }));
  const start = (work) => {
    if (work === "diagnose") app.listFindings();
    app.send({ work });
  };
  const button = (work) => h("button", { class: "action", title: WORKS[work], onclick: () => start(work) }, titled(work));
  const controls = (items, draw) => items?.length > 0 && h("fieldset", { class: "controls", disabled: Boolean(app.get("_progress")) && "" }, items.map(draw));
  return [
    h("div", { class: "line" },
      h("b", { class: "brand" }, "ampexplore"),
      !head.alone && h("nav", { class: "tabs", role: "tablist", "aria-label": "View" }, views.map(([name, title]) => tab("view", name, title))),
      h("span", { class: "about muted", title: `${head.title} · ${head.settings} · torch ${head.torch}` },
        h("span", { class: "name" }, head.title), !head.choices?.length && ` · ${head.settings}`),
      controls(head.choices, choice),
      head.fill && h("button", { title: "Light or dark", "aria-label": "Light or dark", onclick: () => app.wish({ dark: !app.dark }) }, "◐")),
    head.stages.some(({ name }) => name !== "eager") && h("div", { class: "line" },
      h("nav", { class: "segments", role: "tablist", "aria-label": "Stage" }, head.stages.map(({ name, title }) => tab("stage", name, title))),
      controls(head.works, button)),
  ];
}

/** A working kernel reads no message, so it is interrupted. Work that still waits behind a cell is called off. */
export function statusOf(app) {
  const [progress, trouble] = [app.get("_progress"), app.get("_trouble")];
  const button = (text, onclick) => h("button", { class: "action", onclick }, text);
  if (!progress) return trouble && [h("span", { class: "alarm" }, trouble), button("Dismiss", () => app.set({ _trouble: "" }))];
  const stop = progress === app.head.waiting ? () => app.send({ stop: true }) : app.kernel() && (() => app.kernel().interrupt());
  return [h("span", { class: "waiting" }, `${progress}…`), stop ? button("Stop", stop) : h("span", { class: "muted" }, "Interrupt the kernel to stop")];
}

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
  return [
    h("div", { class: "line" },
      h("b", { class: "brand" }, "ampexplore"),
      !head.alone && h("nav", { class: "tabs", role: "tablist", "aria-label": "View" }, views.map(([name, title]) => tab("view", name, title))),
      h("span", { class: "about muted", title: `${head.title} · torch ${head.torch}` }, h("span", { class: "name" }, head.title), ` · ${head.settings}`),
      head.fill && h("button", { title: "Light or dark", "aria-label": "Light or dark", onclick: () => app.wish({ dark: !app.dark }) }, "◐")),
    (app.send || head.stages.length > 1 || head.stages[0].name !== "eager") && h("div", { class: "line" },
      h("nav", { class: "segments", role: "tablist", "aria-label": "Stage" }, head.stages.map(({ name, title }) => tab("stage", name, title))),
      app.send && controls(app)),
  ];
}

function controls(app) {
  const choice = ([name, value, options]) => menu(titled(name), value,
    options.map((option) => [option, name === "rules" ? `${option.toUpperCase()} rules` : option]),
    (picked) => app.send({ work: "change", settings: { [name]: picked } }));
  const button = (work) => h("button", { class: "action", title: WORKS[work], onclick: () => app.send({ work }) }, titled(work));
  return h("fieldset", { class: "controls", disabled: Boolean(app.get("_progress")) && "" }, app.head.choices.map(choice), app.head.works.map(button));
}

export function statusOf(app) {
  const [progress, trouble] = [app.get("_progress"), app.get("_trouble")];
  if (!progress) return trouble && [h("span", { class: "alarm" }, trouble), h("button", { class: "action", onclick: () => app.set({ _trouble: "" }) }, "Dismiss")];
  const stop = (event) => {
    event.target.textContent = "Stopping…";
    app.send({ stop: true });
  };
  return [h("span", { class: "waiting" }, `${progress}…`), h("button", { class: "action", onclick: stop }, "Stop")];
}

// What Accuracy, Repair and Compare gave: the call sites by their share of the error, or Python's own HTML.
import { classes, codeBlock, h, heading, number, percent, pill, plural } from "./dom.js";
import { virtualList } from "./list.js";
import { hasShares } from "./paints.js";
import { toleranceSlider } from "./slider.js";

/** The name of the result that the view shows. */
export function resultOf(app) {
  const names = Object.keys(app.head.results);
  return names.find((name) => name === app.get("_result")) ?? names.at(-1);
}

export function resultView(stage, app) {
  const { html, warning } = app.head.results[resultOf(app)] ?? {};
  if (resultOf(app) === "Accuracy") return accuracyView(stage, app);
  const element = h("div", { class: "scroller result", tabindex: 0 }, "Accuracy, Repair and Compare show their results here.");
  // The one place that takes markup. It is ampexplore's own, with users' text escaped.
  if (html) element.innerHTML = html.replaceAll("\r", "&#13;"); // A patch keeps its file's line ends.
  const slider = resultOf(app) === "Plan" && app.head.tolerance && toleranceSlider(app);
  if (slider) element.prepend(slider.element);
  if (warning) element.prepend(h("p", { class: "alarm" }, h("b", {}, warning)));
  for (const code of element.querySelectorAll("pre")) code.replaceWith(codeBlock(code.textContent));
  let isNew = true;
  const refresh = () => {
    if (slider && isNew) slider.refocus();
    isNew = false;
  };
  return { element, refresh };
}

function accuracyView(stage, app) {
  const firstNodes = new Map([...stage.errors].reverse().filter(([node]) => node.row).map(([node, site]) => [site, node.row.main]));
  const size = (site) => Math.abs(site.share ?? 0);
  // An overflow hides its own share, so it comes first. What ran after it only inherits the harm.
  const rank = (site) => (site.spoils ? 0 : site.exceeds ? 1 : 2);
  const bySize = (a, b) => (rank(a) < 2 ? 0 : size(b) - size(a) || (b.local ?? 0) - (a.local ?? 0));
  const sites = [...firstNodes.keys()].sort((a, b) => rank(a) - rank(b) || bySize(a, b) || firstNodes.get(a).index - firstNodes.get(b).index);
  const draw = (site) => {
    const node = firstNodes.get(site);
    return h("div", { class: "row" },
      h("span", { class: "share", style: `--heat:${Math.min(size(site), 1)}` }, site.share === undefined ? "unknown" : percent(site.share)),
      h("span", { class: "size" }, site.spoils ? h("b", { class: "alarm" }, "inf or NaN") : site.local === undefined ? "unknown" : number(site.local)),
      pill(stage, node.row.dtype),
      h("span", { class: "name" }, h("b", {}, node.row.label), " ", node.module, " ", h("span", { class: "muted" }, stage.sites[node.site]?.place)),
      site.exceeds && h("span", { class: classes("tag", site.spoils && "alarm") }, "too large for its dtype"));
  };
  const header = h("div", { class: "row head" }, h("span", { class: "share" }, "Share"), h("span", { class: "size" }, "Own error"), "Call site");
  const list = virtualList("Call sites", draw, (site) => app.select(firstNodes.get(site).id), header);
  const notes = app.head.errorNotes.map((note) => h("p", { class: "tools" }, note));
  const order = hasShares(stage) ? "The graph can now be coloured by share of error" : "There are no shares, so the sites are ordered by their own error";
  const bar = heading(`The error against float32, over ${plural(sites.length, "call site")}`, order);
  const refresh = () => list.show(sites, sites.indexOf(stage.errors.get(app.node)));
  return { element: h("div", { class: "view" }, bar, notes, list.element), refresh, resize: list.paint };
}

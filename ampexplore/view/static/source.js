// The user's code, with the dtypes in which each line ran.
import { widestFirst } from "./data.js";
import { classes, h, heading, menu, pill, plural } from "./dom.js";
import { badge } from "./findings.js";
import { virtualList } from "./list.js";

/** For each file, its name and then its recorded lines, with the `calls` made on each and `through` it. */
function listing(stage) {
  const made = new Map(stage.sites.map((site) => [site, { calls: [], through: [] }]));
  for (const call of stage.calls) {
    made.get(stage.sites[call.main.site])?.calls.push(call);
    made.get(stage.sites[call.main.userSite])?.through.push(call);
  }
  const byPlace = new Map([...made].map(([site, some]) => [`${site.file.path}:${site.line}`, some]));
  return [...stage.files].sort((a, b) => a.installed - b.installed).flatMap((file) => {
    const numbers = Object.keys(file.lines).map(Number);
    return [{ file }, ...numbers.map((line, at) =>
      ({ file, line, isAfterGap: at > 0 && numbers[at - 1] !== line - 1, calls: [], through: [], ...byPlace.get(`${file.path}:${line}`) }))];
  });
}

export function sourceView(stage, app) {
  const items = listing(stage);
  const isForward = (call) => call.pass.name !== "backward";
  const loud = (calls) => (calls.some((call) => !call.quiet) ? calls.filter((call) => !call.quiet) : calls);

  function draw({ file, line, calls, through, isAfterGap }) {
    if (!line) return h("div", { class: "row file", title: file.path }, h("b", {}, file.label), h("span", { class: "muted name" }, file.path));
    const dtypes = (some) => widestFirst(stage, some.flatMap((call) => [call.dtype, ...call.also ?? []])).map((dtype) => pill(stage, dtype));
    // A line that only calls into a library made what the library's last call returned.
    const forward = calls.length ? loud(calls.filter(isForward)) : through.filter(isForward).slice(-1);
    const reasons = [...new Set(calls.map((call) => (call.failed ? "raised" : isForward(call) && call.change?.reason)))].filter(Boolean);
    const findings = app.head.findings.filter((finding) => finding.sites.some(([path, at]) => path === file.path && at === line));
    return h("div", { class: classes("row", isAfterGap && "gap", !calls.length && !through.length && "idle"), "data-line": line },
      h("span", { class: "number muted code" }, String(line)),
      h("span", { class: "text code", title: file.lines[line].trim() }, file.lines[line]),
      h("span", { class: "made" }, findings.map((finding) => badge(app.head, finding)), dtypes(forward),
        calls.some((call) => call.mayDiffer) && h("span", { title: "May differ on the real device" }, "≈"), h("span", { class: "name" }, reasons.join(", "))),
      h("span", { class: "gradients" }, dtypes(loud(calls.filter((call) => !isForward(call))))));
  }

  /** Each click on a line goes to its next call. */
  function pick({ calls = [], through = [] }) {
    const some = loud(calls.length ? calls : through);
    return some.length > 0 && app.select(some[(some.indexOf(app.node?.row) + 1) % some.length].main.id);
  }

  const header = h("div", { class: "row head" }, h("span", { class: "number" }), h("span", { class: "text" }), h("span", { class: "made" }, "Ran in, and why"), h("span", { class: "gradients" }, "Backward"));
  const list = virtualList("Source lines", draw, pick, header);
  const lines = items.filter((item) => item.calls?.length);
  if (!lines.length) {
    return { element: h("p", { class: "nothing" }, "There is no source to show: it was left out, or the calls came from torch alone or from code that has no file."), refresh() {} };
  }
  const changing = lines.filter((item) => item.calls.some((call) => call.change?.before)).length;
  const files = items.flatMap((item, at) => (item.line ? [] : [[String(at), item.file.label]]));
  const bar = heading(`Precision changes on ${changing.toLocaleString("en")} of ${plural(lines.length, "line")}`, "The dtypes in which each line ran · click a line again for its next call",
    files.length > 1 && menu("File", "", [["", "Go to file…"], ...files], (at) => at && list.scrollTo(Number(at))));
  const refresh = () => {
    const site = stage.sites[app.node?.site];
    list.show(items, site ? items.findIndex((item) => item.file === site.file && item.line === site.line) : -1);
  };
  return { element: h("div", { class: "view listing" }, bar, list.element), refresh, resize: list.paint };
}

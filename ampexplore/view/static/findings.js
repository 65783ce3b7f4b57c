// What is wrong: the verdict above every view, a card for each finding, and the badges that refer to them.
import { classes, codeBlock, h, plural } from "./dom.js";

export function badge(head, finding, isCause = true) {
  const title = `${finding.severity}${isCause ? "" : " that involves this"}: ${finding.title}`;
  return h("span", { class: classes("badge", finding.severity, !isCause && "hollow"), title }, String(head.findings.indexOf(finding) + 1));
}

export function badges(stage, thing) {
  const marks = [...(stage.marks.get(thing) ?? [])].filter(([finding, isCause]) => isCause || finding.severity !== "note");
  return marks.slice(0, 3).map(([finding, isCause]) => badge(stage.head, finding, isCause));
}

/** Text with its `code` set apart. */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((piece, at) => (at % 2 ? h("code", {}, piece) : piece));
}

export function findingCard(finding, app) {
  const [cause] = finding.nodes;
  const where = [finding.severity, finding.check, finding.place, finding.module].filter(Boolean).join(" · ");
  return h("div", { class: "card", "data-check": finding.check },
    badge(app.head, finding),
    h("div", {},
      cause ? h("button", { class: "link", onclick: () => app.select(cause) }, prose(finding.title)) : h("b", {}, prose(finding.title)),
      h("p", { class: "muted" }, where),
      finding.rest && h("p", {}, prose(finding.rest)),
      finding.fix && h("p", {}, h("b", {}, `${finding.heading} `), prose(finding.fix)),
      finding.code && codeBlock(finding.code),
      finding.confirmed && h("p", {}, h("b", {}, "Confirmed: "), finding.confirmed)));
}

export function verdict(stage, app) {
  const { findings, unchecked } = app.head;
  const [first] = findings;
  const all = first && h("button", { class: "link", onclick: app.listFindings }, `${plural(findings.length, "finding")} →`);
  const show = (id) => id && h("button", { class: "link", onclick: () => app.select(id) }, "Show the op →");
  const step = app.head.step !== null && h("b", { class: "step" }, `Step ${app.head.step.toLocaleString("en")}: `);
  if (stage.failure) {
    const { headline, message, operands, node } = stage.failure;
    return h("div", { class: "verdict failure error", role: "alert" },
      h("div", { class: "says" }, step, h("b", { class: "alarm" }, headline), h("div", { class: "message" }, message), operands && h("div", {}, operands)),
      h("div", { class: "ways" }, show(node), all));
  }
  if (first && first.severity !== "note") {
    return h("div", { class: `verdict ${first.severity}`, role: "alert" },
      badge(app.head, first),
      h("div", { class: "says" }, step, h("b", {}, prose(first.title)), " ", h("span", { class: "muted" }, first.place)),
      h("div", { class: "ways" }, show(first.nodes[0]), all));
  }
  if (app.head.incomplete.length) {
    return h("div", { class: "verdict incomplete", role: "alert" },
      h("div", { class: "says" }, step, h("b", {}, "Incomplete."), " Not checked: ", prose(app.head.incomplete.join(" "))),
      h("div", { class: "ways" }, all));
  }
  if (stage.name === "eager" && !stage.passes.length) return h("div", { class: "verdict" }, h("b", {}, "No op ran, so nothing was checked"), all);
  const limits = unchecked.length > 0 && h("button", { class: "reference muted", onclick: app.listFindings }, "What was not checked");
  return h("div", { class: "verdict clean" },
    h("div", { class: "says" }, step, h("b", {}, "✓ No errors or warnings", app.head.isDiagnosed && ", after a diagnosis"), limits && " · ", limits), h("div", { class: "ways" }, all));
}

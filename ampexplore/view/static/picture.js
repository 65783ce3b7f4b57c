// Boxes as SVG, and saving an SVG so that it looks the same in any program.
import { isHarmed } from "./data.js";
import { classes, clipped, download, plural, s, tone } from "./dom.js";

const LETTER = 7.2;
const NOT_XML = /[\0-\x08\v\f\x0e-\x1f\ud800-\udfff\ufffe\uffff]/gu;
const LOOKS = ["fill", "fill-opacity", "stroke", "stroke-width", "stroke-dasharray", "opacity", "font-size", "font-weight"];

export function edgeClasses(stage, dtype) {
  const { bits, family } = stage.dtypes[dtype];
  return classes("edge", tone(stage, dtype), bits >= 32 && family !== "int" && "thick");
}

export function detailOf(row) {
  return [row.detail, row.children && plural(row.calls ?? 0, "call")].filter(Boolean).join(" · ");
}

/** The dtypes in which a row ran, and that of its result if it is another. */
function dtypeText(stage, { dtype, also = [], result }) {
  const ran = [dtype, ...also].filter(Boolean).map((name) => stage.dtypes[name].short).join("+");
  return result ? `${ran}→${stage.dtypes[result].short}` : ran;
}

export function changeText(stage, change) {
  if (!change) return "";
  const { before, after, reason, text } = change;
  return before ? `${stage.dtypes[before].short} → ${stage.dtypes[after].short} ${reason}` : `${reason}: ${text ?? ""}`;
}

/** The number of a finding in a circle. */
export function svgFlag(stage, finding, x, y, isCause = true) {
  return s("g", { class: classes("flag", finding.severity, !isCause && "faded"), transform: `translate(${x} ${y})` },
    s("title", {}, finding.title), s("circle", { r: 9 }), s("text", { y: 4, "text-anchor": "middle" }, String(stage.head.findings.indexOf(finding) + 1)));
}

/** What the top edge of a box says of a row or node: the findings about it, and that it holds inf or NaN. */
export function svgMarks(stage, thing, right, y) {
  const marks = [...(stage.marks.get(thing) ?? [])].filter(([finding, isCause]) => isCause || finding.severity !== "note").slice(0, 3);
  const end = right - 20 * marks.length + (marks.length ? 6 : 0);
  return [
    (thing.nonfinite ?? thing.outs?.some((value) => value.nonfinite)) && s("g", { class: classes("flag", isHarmed(stage, thing.row ?? thing) ? "error" : "note") },
      s("rect", { x: end - 70, y: y - 9, width: 70, height: 14, rx: 7 }), s("text", { x: end - 35, y: y + 2, "text-anchor": "middle" }, "inf or NaN")),
    marks.map(([finding, isCause], at) => svgFlag(stage, finding, right - 20 * at, y, isCause)),
  ];
}

/** `thing` is a row, or an input with a `name`. A tall box has a second line for its change of precision. */
export function svgBox(stage, thing, paint, [x, y, width, height], attributes = {}) {
  const isInput = thing.label === undefined;
  const painting = thing.pass && paint.of?.(stage, thing);
  const dtype = thing.failed && !thing.children ? "raised" : dtypeText(stage, thing);
  const room = Math.floor((width - 26) / LETTER);
  const label = clipped(`${thing.children ? "▸ " : ""}${thing.mayDiffer ? "≈ " : ""}${thing.label ?? thing.name ?? "input"}`, room - dtype.length - 2);
  const second = height > 36 ? painting?.text || changeText(stage, thing.change) : "";
  const baseline = y + (second ? 19 : height / 2 + 4);
  const kinds = [thing.failed && "failed", isInput && "input", thing.opaque && "opaque", paint.of && "heat"];
  return s("g", { ...attributes, class: classes("node", tone(stage, thing.dtype), ...kinds, attributes.class), style: `--heat:${painting?.heat ?? 0}` },
    s("title", {}, [thing.label ?? thing.name, thing.module, thing.change?.text, thing.mayDiffer].filter(Boolean).join(" · ")),
    s("rect", { x, y, width, height, rx: isInput ? height / 2 : 6 }),
    s("text", { x: x + 13, y: baseline }, s("tspan", { class: "strong" }, label), " ", clipped(detailOf(thing), room - dtype.length - label.length - 3).replace(/^…$/, "")),
    s("text", { class: "dtype", x: x + width - 12, y: baseline, "text-anchor": "end" }, dtype),
    second && s("text", { x: x + 13, y: y + 36 }, clipped(second, room + 3)));
}

/** The style sheet's variables mean nothing to a drawing program, so each element gets its computed look. */
export function saveSvg(parent, svg, name, head) {
  if (!svg) return;
  const caption = `${head.title} · ${name} · ${head.settings}`;
  const width = Math.max(svg.getAttribute("width"), caption.length * LETTER + 16, head.findings.length && 720);
  const findings = head.findings.flatMap(({ severity, title, place }, at) =>
    linesOf(`${at + 1}. ${severity}: ${title} ${place}`, Math.floor((width - 16) / LETTER)).map((line) => [line, severity !== "note" && "strong"]));
  const top = Number(svg.getAttribute("height")) + 16;
  const height = top + 18 * findings.length + 8;
  svg.append(...[...findings, [caption]].map(([line, kind], at) => s("text", { class: kind, x: 8, y: top + 18 * at }, line)));
  svg.prepend(s("rect", { class: "paper", width, height }));
  svg.style.display = "none";
  parent.append(svg);
  const looks = [...svg.querySelectorAll("rect, path, circle, polyline, text, tspan")].map((element) => {
    const style = getComputedStyle(element);
    return [element, LOOKS.map((look) => style.getPropertyValue(look))];
  });
  svg.remove();
  for (const [element, values] of looks) LOOKS.forEach((look, at) => element.setAttribute(look, values[at]));
  // Not every program can paint a halo behind its letters.
  for (const text of svg.querySelectorAll("text")) text.setAttribute("stroke", "none");
  const frame = { width, height, viewBox: `0 0 ${width} ${height}`, style: "font-family:system-ui,sans-serif" };
  for (const [attribute, value] of Object.entries(frame)) svg.setAttribute(attribute, value);
  download(`${name}.svg`, "image/svg+xml", new XMLSerializer().serializeToString(svg).replace(NOT_XML, " "));
}

function linesOf(text, length) {
  return text.match(new RegExp(`\\S.{0,${length - 1}}(?=\\s|$)|\\S{1,${length}}`, "gu"));
}

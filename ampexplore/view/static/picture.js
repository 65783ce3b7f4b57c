// Boxes as SVG, and saving an SVG so that it looks the same in any program.
import { classes, clipped, download, plural, s, tone } from "./dom.js";

const LETTER = 7.2;
const LOOKS = ["fill", "fill-opacity", "stroke", "stroke-width", "stroke-dasharray", "opacity", "font-size", "font-weight"];

export function edgeClasses(stage, dtype) {
  const { bits, family } = stage.dtypes[dtype];
  return classes("edge", tone(stage, dtype), bits >= 32 && family !== "int" && "thick");
}

export function detailOf(row) {
  return [row.detail, row.children && plural(row.calls ?? 0, "call")].filter(Boolean).join(" · ");
}

export function changeText(stage, change) {
  if (!change) return "";
  const { before, after, reason, text } = change;
  return before ? `${stage.dtypes[before].short} → ${stage.dtypes[after].short} ${reason}` : `${reason}: ${text ?? ""}`;
}

/** `thing` is a row, or an input with a `name`. A tall box has a second line for its change of precision. */
export function svgBox(stage, thing, paint, [x, y, width, height], attributes = {}) {
  const isInput = thing.label === undefined;
  const painting = thing.pass && paint.of?.(stage, thing);
  const dtype = thing.failed && !thing.children ? "raised" : stage.dtypes[thing.dtype]?.short ?? "";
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
  const width = Math.max(svg.getAttribute("width"), caption.length * LETTER + 16);
  const height = Number(svg.getAttribute("height")) + 24;
  svg.append(s("text", { x: 8, y: height - 8 }, caption));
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
  // XML has no way to write control characters.
  download(`${name}.svg`, "image/svg+xml", new XMLSerializer().serializeToString(svg).replace(/[\0-\x08\v\f\x0e-\x1f]/g, " "));
}

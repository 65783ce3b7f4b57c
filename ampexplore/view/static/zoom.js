// A few calls of the flow, each in the lane of the dtype that it ran in, with the reason of each change.
import { isBlamed, lineage, widestFirst } from "./data.js";
import { clamp, classes, clipped, s, tone } from "./dom.js";
import { dtypeFate, dtypeSource } from "./links.js";
import { callout } from "./ranges.js";
import { moduleStrip } from "./strip.js";

export const ZOOM_PITCH = 38;
const LANE = 54;
const TOP = 26;
const NAMES = 92;

export function laneOf(call) {
  return call.dtype ?? call.main.ins[0]?.dtype;
}

export function zoomHeight(lanes) {
  return TOP + lanes * LANE + NAMES;
}

/** The calls that the selected result has its dtype from, and those that it gives it to. */
function carriers(stage, node) {
  const value = node?.row && node.outs[0];
  return new Set(value ? [...dtypeSource(stage, value).calls, ...dtypeFate(value, node.row.pass).calls] : []);
}

function reasonOf(call) {
  if (call.failed) return "raised";
  return call.change?.reason === "explicit" ? clipped(call.change.text, 11) : call.change?.reason;
}

export function zoomPicture(stage, app, calls, { left, right, width }) {
  const x = (at) => left + (at * (right - left)) / calls.length;
  const lanes = widestFirst(stage, calls.map(laneOf));
  const laneY = (dtype) => TOP + Math.max(lanes.indexOf(dtype), 0) * LANE;
  const bottom = TOP + Math.max(lanes.length, 1) * LANE;
  const points = calls.map((call, at) => [x(at + 0.5), laneY(laneOf(call)) + 25]);
  const bands = lanes.map((dtype) => s("g", { class: tone(stage, dtype) },
    s("rect", { class: "band", x: left, y: laneY(dtype), width: right - left, height: LANE - 4, rx: 6 }),
    s("text", { class: "strong", x: left - 8, y: laneY(dtype) + 29, "text-anchor": "end" }, stage.dtypes[dtype].short)));
  const carrying = carriers(stage, app.node);
  const isRoomy = x(1) - x(0) > 110;
  const castMark = (dtype, at, side) => {
    const [cx, cy] = points[at];
    const [toX, toY] = points[at + side] ?? [x(at + 0.5 + side), cy];
    return dtype && s("path", { class: `cast ${tone(stage, dtype)}`, d: `M${cx + (toX - cx) * 0.36} ${cy + (toY - cy) * 0.36 - 5}l5 5l-5 5l-5 -5z` });
  };
  let isAbove = false;
  const dots = calls.map((call, at) => {
    const [cx, cy] = points[at];
    const reason = reasonOf(call);
    // A reason stands away from the line, but neighbours in one lane take turns, so they do not overlap.
    const isCrowded = at > 0 && reasonOf(calls[at - 1]) && points[at - 1][1] === cy;
    isAbove = isCrowded ? !isAbove : (points[at - 1] ?? points[1] ?? points[0])[1] >= cy;
    const name = `${call.mayDiffer ? "≈ " : ""}${clipped(call.label.replace(/ backward$/, isRoomy ? "$&" : " bwd"), isRoomy ? 18 : call.mayDiffer ? 14 : 16)}`;
    return s("g", {
      class: classes("dot", tone(stage, laneOf(call)), lineage(app.node?.row).includes(call) && "selected", (call.failed || isBlamed(stage, call)) && "failed"),
      "data-node": call.main.id,
      onclick: () => app.select(call.main.id),
    },
    s("title", {}, [callout(stage, call), call.main.why, call.mayDiffer].filter(Boolean).join("\n")),
    s("rect", { class: "target", x: x(at), y: TOP, width: x(1) - x(0), height: bottom - TOP }),
    carrying.has(call) && s("circle", { class: "carrier", cx, cy, r: 12 }),
    s("circle", { class: "mark", cx, cy, r: 6 }), castMark(call.castBefore, at, -1), castMark(call.castAfter, at, 1),
    reason && s("text", { class: "reason", x: clamp(cx, left + 32, right - 32), y: cy + (isAbove ? -13 : 22), "text-anchor": "middle" }, reason),
    s("text", isRoomy ? { x: cx, y: bottom + 12, "text-anchor": "middle" } : { "text-anchor": "end", transform: `translate(${cx + 4} ${bottom + 6}) rotate(-45)` }, name));
  });
  const legend = ["● call", "◇ cast", carrying.size > 1 && "◎ shares the", carrying.size > 1 && "selected dtype", calls.some((call) => call.mayDiffer) && "≈ may differ"];
  return s("svg", { class: "zoom", width, height: zoomHeight(Math.max(lanes.length, 1)) },
    moduleStrip(calls, Math.max(calls.length * 0.55, 10), x, 2, false).shapes, bands,
    s("polyline", { class: "path", points: points.join(" ") }), dots,
    width > right && legend.filter(Boolean).map((text, at) => s("text", { x: right + 8, y: TOP + 14 + at * 16 }, text)));
}

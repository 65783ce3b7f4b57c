// The sizes of values over the whole step, on a logarithmic axis, against the limits of the narrow format.
import { isBlamed, widestFirst } from "./data.js";
import { clamp, classes, number, s, tone } from "./dom.js";
import { svgFlag } from "./picture.js";

const BIN = 3; // Pixels. The calls within one share a bar.
const SPOILED_ROW = 16;
const FARTHEST = 12; // Decades from 1. A mask of 1e38 must not flatten all else.

/** How high a call stands in the chart. */
export function peakOf(stage, call) {
  return call.spoils ? Infinity : call.spans?.[stage.format]?.[1] ?? 0;
}

export function callout(stage, call) {
  const dtype = call.spans?.[call.dtype] ? call.dtype : Object.keys(call.spans ?? {})[0];
  const size = dtype && `${stage.dtypes[dtype].short} up to ${number(call.spans[dtype][1])}`;
  const facts = [size, call.nonfinite && "inf or NaN"].filter(Boolean).join(", and ");
  return `${call.label}${call.module ? ` in ${call.module}` : ""}${facts && `: ${facts}`}`;
}

/** Whole decades that hold the values, and the format's limits where those are within reach. */
function domain(calls, limits) {
  let [low, high] = [-2, 1];
  for (const call of calls) {
    for (const span of Object.values(call.spans ?? {})) {
      if (span[0] > 10 ** -FARTHEST) low = Math.min(low, Math.log10(span[0]));
      if (span[1] < 10 ** FARTHEST) high = Math.max(high, Math.log10(span[1]));
    }
  }
  if (limits.largest < 10 ** FARTHEST) {
    const [zero, over] = [limits.vanishing, limits.largest].map(Math.log10);
    [low, high] = [clamp(low, zero - 2, zero - 1), clamp(high, over + 1, over + 3)];
  }
  return [Math.floor(low), Math.ceil(high)];
}

export function rangeChart(stage, calls, x, top, height) {
  const limits = stage.dtypes[stage.format];
  const [low, high] = domain(calls, limits);
  const [left, right, bottom] = [x(0), x(calls.length), top + height];
  const ceiling = top + (calls.some((call) => call.nonfinite) ? SPOILED_ROW : 0);
  const y = (size) => bottom - clamp((Math.log10(size) - low) / (high - low), 0, 1) * (bottom - ceiling);
  const bins = Math.min(calls.length, Math.floor((right - left) / BIN));
  const pitch = (right - left) / bins;
  const thickness = pitch > 6 ? Math.min(pitch - 2, 22) : pitch;
  const binOf = (at) => Math.floor((at * bins) / calls.length);
  const rectangle = (bin, from, to, wide = thickness) => `M${left + (bin + 0.5) * pitch - wide / 2} ${from}h${wide}V${Math.max(to, from + 2)}h-${wide}z`;

  function bars(spanOf) {
    const merged = new Map();
    calls.forEach((call, at) => {
      const span = spanOf(call);
      const [least, most] = merged.get(binOf(at)) ?? [Infinity, 0];
      if (span) merged.set(binOf(at), [Math.min(least, span[0]), Math.max(most, span[1])]);
    });
    return [...merged].map(([bin, [least, most]]) => rectangle(bin, y(most), y(least))).join("");
  }

  const spoiled = new Set(calls.flatMap((call, at) => (call.nonfinite ? [rectangle(binOf(at), top + 2, ceiling - 4)] : [])));
  const spikes = calls.flatMap((call, at) => {
    if (!call.spoils || !isBlamed(stage, call)) return [];
    const [, peak] = call.spans?.[call.dtype] ?? [1, 1];
    return [rectangle(binOf(at), top + 2, y(peak), 3), rectangle(binOf(at), top + 2, ceiling - 4)];
  });

  const step = Math.ceil(((high - low) * 30) / (bottom - ceiling));
  const decades = Array.from({ length: high - low - 1 }, (_, at) => low + 1 + at).filter((power) => power % step === 0);
  const axis = decades.map((power) => [
    s("path", { class: "grid", d: `M${left} ${y(10 ** power)}H${right}` }),
    s("text", { x: left - 8, y: y(10 ** power) + 4, "text-anchor": "end" }, power ? `1e${power}` : "1"),
  ]);
  const side = (at, title, text) => [s("text", { class: "strong", x: right + 8, y: at }, title), s("text", { x: right + 8, y: at + 14 }, text)];
  const zone = (from, to, kind) => s("rect", { class: `zone ${kind}`, x: left, y: from, width: right - left, height: to - from });
  const [over, normal, zero] = [limits.largest, limits.normal, limits.vanishing].map(y);
  const zones = limits.largest < 10 ** FARTHEST
    ? [
      zone(ceiling, over, "lost"), zone(normal, zero, "coarse"), zone(zero, bottom, "lost"),
      s("path", { class: "divider", d: [over, normal, zero].map((level) => `M${left} ${level}H${right}`).join("") }),
      side(over - 3, `${limits.short} overflows`, `above ${number(limits.largest)}`),
      side(Math.min(normal + 6, zero - 24), "loses digits", `below ${number(Number(limits.normal.toPrecision(2)))}`),
      side(zero + 8, "becomes 0", `below ${number(Number(limits.vanishing.toPrecision(1)))}`),
    ]
    : [side(ceiling + 10, `↑ ${limits.short} limit`, `is ${number(Number(limits.largest.toPrecision(2)))}`), side(bottom - 18, "↓ loses digits", `below ${number(Number(limits.normal.toPrecision(2)))}`)];
  const others = widestFirst(stage, calls.flatMap((call) => Object.keys(call.spans ?? {}))).filter((dtype) => dtype !== stage.format);
  const series = [...others, stage.format].map((dtype) =>
    s("path", { class: classes("tip", tone(stage, dtype), dtype !== stage.format && "faded"), "data-ranges": dtype, d: bars((call) => call.spans?.[dtype]) }));
  const flags = new Map();
  calls.forEach((call, at) => {
    for (const [finding, isCause] of stage.marks.get(call) ?? []) if (isCause && !flags.has(finding)) flags.set(finding, at);
  });
  let free = 0;
  const flagged = [...flags].filter(([finding]) => finding.severity !== "note").sort((a, b) => a[1] - b[1]).map(([finding, at]) => {
    const place = Math.max(x(at + 0.5) + 13, free);
    free = place + 20;
    return svgFlag(stage, finding, Math.min(place, right - 9), ceiling + 11);
  });
  const shapes = s("g", { class: "ranges" }, axis, zones, series,
    ceiling > top && s("text", { x: left - 8, y: top + 11, "text-anchor": "end" }, "inf, NaN"),
    s("path", { class: "spoiled", d: [...spoiled].join("") }),
    s("path", { class: "harmed", d: bars((call) => isBlamed(stage, call) && call.spans?.[stage.format]) }),
    s("path", { class: "harmed spike", d: spikes.join("") }), flagged);
  return { shapes, bottom };
}

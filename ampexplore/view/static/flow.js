// The flow view: the whole step under a strip of modules, its ranges, a lane per dtype, and a zoom.
import { lineage, widestFirst } from "./data.js";
import { clamp, h, heading, plural, refill, s, titled, tone } from "./dom.js";
import { saveSvg } from "./picture.js";
import { callout, peakOf, rangeChart } from "./ranges.js";
import { moduleStrip, runs } from "./strip.js";
import { laneOf, ZOOM_PITCH, zoomHeight, zoomPicture } from "./zoom.js";

const LEFT = 62;
const LIMIT_LABELS = 104;
const LANE = 17;
const FUNNEL = 20;
const CALLOUT = 22;

/** A routine of the optimizer takes the room of one call, however many parameters it loops over. */
function columnOf(call) {
  return lineage(call).find((row) => row.kind === "routine") ?? call;
}

export function flowView(stage, app) {
  const calls = [...new Set(stage.calls.filter((call) => !call.quiet).map(columnOf))];
  const placeOf = new Map(calls.map((call, at) => [call, at]));
  const lanes = widestFirst(stage, calls.map(laneOf));
  const holder = h("div", { class: "scroller", tabindex: 0, "aria-label": "Calls", onkeydown: move });
  let start = Math.max(0, calls.findIndex((call) => call.change?.before) - 3);
  let frame = null; // The overview, which is drawn again only when its room changes.

  /** A folded view stands at the next call. */
  function selectedAt() {
    const { node } = app;
    return node?.row ? placeOf.get(columnOf(node.row)) ?? calls.findIndex((call) => call.main.index > node.index) : -1;
  }

  function move(event) {
    const step = { ArrowRight: 1, ArrowLeft: -1, PageDown: frame?.size, PageUp: -frame?.size }[event.key];
    if (!step) return;
    event.preventDefault();
    app.select(calls[selectedAt() < 0 ? start : clamp(selectedAt() + step, 0, calls.length - 1)].main.id);
  }

  function laneMarks(x, top) {
    const thickness = Math.max(1, x(1) - x(0) - (x(1) - x(0) > 4));
    return lanes.map((dtype, lane) => {
      const y = top + lane * LANE;
      // Many calls share a pixel, so each pixel is marked once, the paler the fewer of them are in this lane.
      const columns = new Map();
      calls.forEach((call, at) => laneOf(call) === dtype && columns.set(Math.floor(x(at)), (columns.get(Math.floor(x(at))) ?? 0) + 1));
      const isMost = (count) => count * (x(1) - x(0)) >= 0.5;
      const path = (most) => [...columns].filter(([, count]) => isMost(count) === most).map(([left]) => `M${left} ${y}h${thickness}v13h-${thickness}z`).join("");
      return s("g", { class: tone(stage, dtype), "data-lane": dtype },
        s("text", { x: LEFT - 8, y: y + 11, "text-anchor": "end" }, stage.dtypes[dtype].short),
        s("path", { class: "tip", d: path(true) }), s("path", { class: "tip faded", d: path(false) }));
    });
  }

  function overview(width, height) {
    const right = width - (stage.format ? LIMIT_LABELS : 0);
    const x = (at) => LEFT + (at * (right - LEFT)) / calls.length;
    const size = Math.min(calls.length, Math.floor((right - LEFT) / ZOOM_PITCH));
    const strip = moduleStrip(calls, Math.max(calls.length / 6, 12), x, 20, true);
    const room = height - strip.bottom - lanes.length * LANE - FUNNEL - zoomHeight(Math.min(lanes.length, 2)) - CALLOUT - 8;
    const chart = stage.format && rangeChart(stage, calls, x, strip.bottom + 4, clamp(room, 130, 340));
    const lanesTop = (chart?.bottom ?? strip.bottom) + CALLOUT;
    const bottom = lanesTop + lanes.length * LANE;
    const phases = runs(calls, (call) => call.pass).slice(0, 200).map(({ key, from, to }) => [
      from > 0 && s("path", { class: "divider", d: `M${x(from)} 0V${bottom}` }),
      x(to) - x(from) > 72 && s("text", { class: "strong", x: x(from) + (from ? 5 : 0), y: 13 }, titled(key.name)),
    ]);
    // Of the calls under the pointer, the highest is the one that can be seen.
    const callAt = (event) => {
      const offset = event.clientX - event.currentTarget.getBoundingClientRect().left;
      const [from, to] = [-2, 2].map((reach) => clamp(Math.floor(((offset + reach - LEFT) / (right - LEFT)) * calls.length), 0, calls.length - 1));
      return calls.slice(from, to + 1).reduce((best, call) => (peakOf(stage, call) > peakOf(stage, best) ? call : best));
    };
    const [under, over, hint] = [s("g", {}), s("g", { class: "overlay" }), s("title", {})];
    const element = s("svg", {
      class: "overview", width, height: bottom + (size < calls.length ? FUNNEL : 0),
      onclick: (event) => app.select(callAt(event).main.id),
      onpointermove: (event) => { hint.textContent = callout(stage, callAt(event)); },
    }, hint, under, strip.shapes, chart?.shapes, phases, laneMarks(x, lanesTop), over);
    return { width, height, right, x, size, lanesTop, bottom, under, over, element, top: strip.bottom + 4 };
  }

  function marker(at) {
    const { x, top, bottom, lanesTop, right } = frame;
    const middle = x(at + 0.5);
    const text = callout(stage, calls[at]);
    const half = Math.min(text.length * 3.5, (right - LEFT) / 2);
    return [
      s("path", { class: "marker", d: `M${middle} ${top}V${lanesTop - CALLOUT + 3}M${middle} ${lanesTop - 3}V${bottom}` }),
      s("text", { class: "callout", x: clamp(middle, LEFT + half, right - half), y: lanesTop - 7, "text-anchor": "middle" }, text),
    ];
  }

  function draw(follow) {
    if (!calls.length) return holder.replaceChildren(h("p", { class: "nothing" }, "Only views ran, which compute nothing."));
    const [width, height] = [Math.max(holder.offsetWidth - 44, 360), holder.offsetHeight];
    if (frame?.width !== width || frame.height !== height) frame = overview(width, height);
    const { x, size, right, lanesTop, bottom } = frame;
    const at = selectedAt();
    if (follow && at >= 0 && (at < start || at >= start + size)) start = at - Math.floor(size / 2);
    start = clamp(start, 0, calls.length - size);
    const [from, to] = [x(start), Math.max(x(start + size), x(start) + 2)];
    const funnel = s("path", { class: "funnel", d: `M${from} ${lanesTop - 3}H${to}V${bottom}L${right} ${bottom + FUNNEL}H${LEFT}L${from} ${bottom}z` });
    const [line, words] = at >= 0 ? marker(at) : [];
    refill(frame.under, size < calls.length && funnel, line);
    refill(frame.over, words);
    holder.replaceChildren(frame.element, zoomPicture(stage, app, calls.slice(start, start + size), { left: LEFT, right, width }));
  }

  function whole() {
    const [upper, lower] = [...holder.children].map((svg) => svg.cloneNode(true));
    const heightOf = (svg) => Number(svg.getAttribute("height"));
    return frame && s("svg", { width: frame.width + 20, height: heightOf(upper) + heightOf(lower) },
      s("g", {}, [...upper.children]), s("g", { transform: `translate(0 ${heightOf(upper)})` }, [...lower.children]));
  }

  const counted = `${plural(calls.reduce((sum, call) => sum + (call.calls ?? 1), 0), "call")} in execution order`;
  const legend = stage.format ? [counted, `bars: median to largest |value|, pale if not ${stage.dtypes[stage.format].short}`] : ["No values here, so no ranges", "● call", "◇ cast", "◎ shares the selected dtype"];
  const isMadeUp = stage.format && app.head.madeUpLoss && stage.passes.some((pass) => pass.name === "backward");
  const bar = heading(stage.rangeLine || counted, [...legend, isMadeUp && "made-up loss"].filter(Boolean).join(" · "),
    h("button", { class: "action", title: "Save this picture", onclick: () => frame && saveSvg(holder, whole(), `${stage.name}-flow`, app.head) }, "SVG"));
  return { element: h("div", { class: "view flow" }, bar, holder), refresh: () => draw(true), resize: () => draw(true) };
}

// The flow view: the whole step on one lane per dtype, and a zoom that names the reason of each change.
import { classes, h, plural, s, titled, tone } from "./dom.js";

const GUTTER = 64;
const ZOOM_PITCH = 38;
const ZOOM_LANE = 58;
const FAMILIES = ["float64", "float32", "bfloat16", "float16", "float8", "int", "bool"];

export function flowView(stage, app) {
  const calls = stage.passes.flatMap((pass) => pass.calls.filter((call) => !call.quiet));
  calls.sort((a, b) => a.nodes[0].index - b.nodes[0].index);
  const dtypeOf = (call) => call.dtype ?? call.main.ins[0]?.dtype;
  const order = (dtype) => FAMILIES.indexOf(stage.dtypes[dtype].family);
  const lanesOf = (some) => [...new Set(some.map(dtypeOf).filter(Boolean))].sort((a, b) => order(a) - order(b));
  const firstChange = calls.findIndex((call) => call.change?.before);
  const holder = h("div", { class: "scroller", tabindex: 0, onkeydown: move });
  let start = Math.max(0, firstChange - 3);
  let size = 0;

  function move(event) {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const at = calls.indexOf(app.selectedNode()?.row);
    const next = calls[at < 0 ? start : at + step];
    if (next) app.select(next.main.id);
  }

  /** Runs of consecutive calls that share a key. */
  function runs(some, keyOf) {
    const found = [];
    some.forEach((call, at) => {
      const key = keyOf(call);
      if (!found.length || found.at(-1).key !== key) found.push({ key, from: at });
      found.at(-1).to = at + 1;
    });
    return found;
  }

  /** The outermost module around a call that takes at most this many calls. */
  function blockOf(call, most) {
    let block = null;
    for (let row = call.parent; row; row = row.parent) if (row.kind !== "repeat" && row.calls <= most) block = row;
    return block;
  }

  function strip(some, most, x, y) {
    return runs(some, (call) => blockOf(call, most)).filter((run) => run.key).map(({ key, from, to }) => {
      const width = x(to) - x(from) - 1;
      const label = [key.label, key.label.split(".").at(-1)].find((text) => text.length * 6.6 + 4 < width);
      return s("g", { class: "block" },
        s("title", {}, key.module || key.label),
        s("rect", { x: x(from), y, width: Math.max(width, 0.5), height: 22, rx: Math.min(4, width / 4) }),
        label && s("text", { x: x(from) + width / 2, y: y + 15, "text-anchor": "middle" }, label));
    });
  }

  function overview(width) {
    const x = (at) => GUTTER + (at * (width - GUTTER)) / calls.length;
    const lanes = lanesOf(calls);
    const bottom = 52 + lanes.length * 20;
    const phases = runs(calls, (call) => call.pass).map(({ key, from, to }) => [
      from > 0 && s("path", { class: "divider", d: `M${x(from)} 0V${bottom}` }),
      x(to) - x(from) > 72 && s("text", { class: "strong", x: x(from) + (from ? 5 : 0), y: 13 }, titled(key.name)),
    ]);
    const marks = lanes.map((dtype, lane) => {
      const y = 52 + lane * 20;
      // Many calls share a pixel, so each is marked once.
      const columns = new Set(calls.flatMap((call, at) => (dtypeOf(call) === dtype ? [Math.floor(x(at))] : [])));
      const thickness = Math.max(1, Math.floor(x(1) - x(0)) - (x(1) - x(0) > 4));
      return s("g", { class: tone(stage, dtype), "data-lane": dtype },
        s("text", { x: GUTTER - 8, y: y + 12, "text-anchor": "end" }, stage.dtypes[dtype].short),
        s("path", { class: "tip", d: [...columns].map((left) => `M${left} ${y}h${thickness}v15h-${thickness}z`).join("") }));
    });
    const [left, right] = [x(start), x(start + size)];
    const pick = (event) => {
      const offset = event.clientX - event.currentTarget.getBoundingClientRect().left;
      start = Math.round(((offset - GUTTER) / (width - GUTTER)) * calls.length - size / 2);
      draw();
    };
    return s("svg", { class: "overview", width, height: bottom + 34, onclick: pick },
      s("path", { class: "funnel", d: `M${left} 48H${right}V${bottom}L${width} ${bottom + 32}H${GUTTER}L${left} ${bottom}z` }),
      phases, strip(calls, Math.max(calls.length / 6, 12), x, 22), marks);
  }

  function zoom(width) {
    const some = calls.slice(start, start + size);
    const x = (at) => GUTTER + (at * (width - GUTTER)) / size;
    const lanes = lanesOf(some);
    const laneY = (dtype) => 32 + Math.max(lanes.indexOf(dtype), 0) * ZOOM_LANE;
    const bottom = 32 + lanes.length * ZOOM_LANE;
    const points = some.map((call, at) => [x(at + 0.5), laneY(dtypeOf(call)) + 27]);
    const bands = lanes.map((dtype) => s("g", { class: tone(stage, dtype) },
      s("rect", { class: "band", x: GUTTER, y: laneY(dtype), width: width - GUTTER, height: ZOOM_LANE - 4, rx: 6 }),
      s("text", { class: "strong", x: GUTTER - 8, y: laneY(dtype) + 31, "text-anchor": "end" }, stage.dtypes[dtype].short)));
    let isAbove = false;
    const dots = some.map((call, at) => {
      const [cx, cy] = points[at];
      const reason = call.failed ? "raised" : call.change?.reason;
      // Neighbours' reasons take turns above and below, so they do not overlap.
      isAbove = reason && some[at - 1]?.change ? !isAbove : true;
      const selected = app.selectedNode()?.row === call;
      const name = call.label.length > 20 ? `${call.label.slice(0, 19)}…` : call.label;
      return s("g", {
        class: classes("dot", tone(stage, dtypeOf(call)), selected && "selected", call.failed && "failed"),
        "data-node": call.main.id,
        onclick: () => app.select(call.main.id),
      },
      s("title", {}, [call.label, call.module].filter(Boolean).join(" in ")),
      s("rect", { class: "target", x: x(at), y: 32, width: x(1) - x(0), height: bottom - 36 }),
      call.casts ? s("path", { class: "mark cast", d: `M${cx} ${cy - 8}l8 8l-8 8l-8 -8z` }) : s("circle", { class: "mark", cx, cy, r: 6 }),
      reason && s("text", { class: "reason", x: Math.min(cx, width - 32), y: cy + (isAbove ? -13 : 21), "text-anchor": "middle" }, reason),
      s("text", { "text-anchor": "end", transform: `translate(${cx + 4} ${bottom + 8}) rotate(-45)` }, name));
    });
    return s("svg", { class: "zoom", width, height: bottom + 110 },
      strip(some, Math.max(size * 0.55, 10), x, 2), bands, s("polyline", { class: "path", points: points.join(" ") }), dots);
  }

  function draw() {
    const width = Math.max(holder.clientWidth - 36, 320);
    size = Math.min(calls.length, Math.floor((width - GUTTER) / ZOOM_PITCH));
    start = Math.max(0, Math.min(start, calls.length - size));
    holder.replaceChildren(...(size < calls.length ? [overview(width)] : []), calls.length ? zoom(width) : "");
  }

  function refresh() {
    const at = calls.indexOf(app.selectedNode()?.row);
    if (at >= 0 && (at < start || at >= start + size)) start = at - Math.floor((size || 16) / 2);
    draw();
  }

  const bar = h("div", { class: "bar" }, h("div", {},
    h("h2", {}, `${plural(calls.length, "call")} in execution order`),
    h("p", { class: "muted" }, "● call, in the lane of its result · ◇ with a cast · click the lanes to move the zoom")));
  return { element: h("div", { class: "flow" }, bar, holder), refresh, resize: draw };
}

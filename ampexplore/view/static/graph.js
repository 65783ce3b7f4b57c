// The graph view: one row per call, with the reason beside each change of precision.
import { classes, h, pill, plural, s, titled, tone } from "./dom.js";
import { BOX_HEIGHT, layOut } from "./layout.js";

const RAIL_PITCH = 11;
const FRAME_PITCH = 6;
const MARGIN = 600; // Only what lies this near the window is drawn.

export function graphView(stage, app) {
  const canvas = h("div", { class: "canvas" });
  const scroller = h("div", { class: "scroller", tabindex: 0, onscroll: paint, onkeydown: move }, canvas);
  const bar = h("div", { class: "bar" });
  let layout;
  let painted = null;
  stage.pass ??= stage.byId.get(stage.failure?.node)?.row.pass ?? stage.passes[0];

  function arrange() {
    layout = layOut(stage, stage.pass, app.everyOp);
    canvas.style.height = `${layout.height}px`;
    const passButtons = stage.passes.map((pass) =>
      h("button", { "aria-pressed": String(pass === stage.pass), onclick: () => showPass(pass) }, titled(pass.name)));
    const toggle = h("input", { type: "checkbox", onchange: () => { app.everyOp = !app.everyOp; arrange(); reveal(); } });
    toggle.checked = app.everyOp;
    bar.replaceChildren(
      h("div", {},
        h("h2", {}, stage.pass.headline),
        h("p", { class: "muted" }, `◇ cast · thick line 32 bits, thin line 16${app.everyOp ? "" : " · views folded"}`)),
      h("div", { class: "controls" },
        h("div", { class: "segments", role: "group", "aria-label": "Pass" }, passButtons),
        h("label", {}, toggle, "Every op")));
    repaint();
  }

  function showPass(pass) {
    stage.pass = pass;
    scroller.scrollTop = 0;
    arrange();
  }

  function toggle(row) {
    row.open = !row.open;
    arrange();
    scroller.focus({ preventScroll: true });
  }

  /** Open the way to the selected node, and bring it into the window. */
  function reveal() {
    const node = app.selectedNode();
    if (!node?.row) return repaint();
    if (layout.boxOf.get(node)?.row !== node.row) {
      stage.pass = node.row.pass;
      for (let row = node.row; row; row = row.parent) Object.assign(row, { open: true, revealed: true });
      arrange();
    }
    const { y } = layout.boxOf.get(node);
    if (y < scroller.scrollTop || y + BOX_HEIGHT > scroller.scrollTop + scroller.clientHeight) {
      scroller.scrollTop = y - scroller.clientHeight / 2;
    }
    repaint();
  }

  function move(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const at = layout.boxOf.get(app.selectedNode())?.at ?? -step;
    const ahead = step > 0 ? layout.boxes.slice(at + 1) : layout.boxes.slice(0, at).reverse();
    const next = ahead.find((box) => box.row?.nodes);
    if (next) app.select((next.node ?? next.row.main).id);
  }

  function repaint() {
    painted = null;
    paint();
  }

  function paint() {
    const { scrollTop, clientHeight, clientWidth } = scroller;
    if (painted !== null && Math.abs(painted - scrollTop) < MARGIN / 2) return;
    painted = scrollTop;
    const near = (top, bottom) => bottom > scrollTop - MARGIN && top < scrollTop + clientHeight + MARGIN;
    const inset = Math.min(layout.depth, 6) * FRAME_PITCH;
    const left = 16 + inset + Math.max(layout.lanes, 1) * RAIL_PITCH + 6;
    const width = Math.max(250, Math.min(400, (clientWidth - left - inset) * 0.48));
    const geometry = { left, width, inset };
    canvas.replaceChildren(
      ...layout.frames.filter((f) => near(f.top, f.bottom)).map((frame) => drawFrame(frame, geometry)),
      drawEdges(geometry, near),
      ...layout.boxes.filter((b) => near(b.y, b.y)).flatMap((box) => drawBox(box, geometry)));
  }

  function drawFrame({ row, depth, top, bottom }, { left, width, inset }) {
    const out = Math.max(inset - depth * FRAME_PITCH, 3);
    const style = `top:${top}px;height:${bottom - top}px;left:${left - out}px;width:${width + 2 * out}px`;
    const text = [h("b", {}, row.label), " ", h("span", { class: "muted" }, row.detail)];
    const title = [row.module, row.detail].filter(Boolean).join(" · ");
    const header = row.children
      ? h("button", { class: "header", "aria-expanded": "true", title, onclick: () => toggle(row) }, "▾ ", text)
      : h("div", { class: "header", title }, text);
    return h("div", { class: classes("frame", row.kind), style }, header);
  }

  function drawEdges({ left, width, inset }, near) {
    const line = (dtype, d) => {
      const { bits, family } = stage.dtypes[dtype];
      const thick = bits >= 32 && family !== "int";
      return s("path", { class: classes("edge", tone(stage, dtype), thick && "thick"), d });
    };
    const tip = (dtype, d) => s("path", { class: `tip ${tone(stage, dtype)}`, d });
    const x = left + width / 2;
    const shapes = layout.spine.filter(({ from, to }) => near(from.y, to.y)).flatMap(({ from, to, dtype }) => [
      line(dtype, `M${x} ${from.y + BOX_HEIGHT}V${to.y - 6}`),
      tip(dtype, `M${x} ${to.y}l-5 -8h10z`),
    ]);
    for (const { from, targets, dtype, lane } of layout.rails) {
      if (!near(from.y, targets.at(-1).y)) continue;
      const rail = left - inset - 12 - lane * RAIL_PITCH;
      const [start, end] = [from.y + BOX_HEIGHT - 8, targets.at(-1).y + 10];
      shapes.push(line(dtype, `M${left} ${start}H${rail + 7}q-7 0 -7 7V${end - 7}`));
      for (const { y } of targets.filter((target) => near(target.y, target.y))) {
        shapes.push(line(dtype, `M${rail} ${y + 3}q0 7 7 7H${left - 6}`), tip(dtype, `M${left} ${y + 10}l-8 -5v10z`));
      }
    }
    return s("svg", { class: "edges", width: left + width, height: layout.height, "aria-hidden": "true" }, shapes);
  }

  function drawBox(box, { left, width, inset }) {
    const { row, node, value } = box;
    const style = `top:${box.y}px;left:${left}px;width:${width}px`;
    if (value) {
      return [h("div", { class: `box input ${tone(stage, value.dtype)}`, style },
        h("span", { class: "name" }, h("b", {}, value.name ?? "input"), " ", h("span", { class: "muted" }, value.shape)),
        pill(stage, value.dtype))];
    }
    const isGroup = Boolean(row.children);
    const main = node ?? row.main;
    const dtype = node ? node.outs[0]?.dtype : row.dtype;
    const failed = node ? node.error : row.failed;
    const selected = box.nodes.includes(app.selectedNode());
    const label = node ? node.short : row.label;
    const detail = node ? node.outs[0]?.shape : [row.detail, isGroup && plural(row.calls, "call")].filter(Boolean).join(" · ");
    const element = h("button", {
      class: classes("box", tone(stage, dtype), isGroup && "closed", row.opaque && "opaque", failed && "failed", selected && "selected"),
      style,
      title: [label, detail].filter(Boolean).join(" · "),
      "data-node": main?.id,
      "aria-expanded": isGroup && "false",
      onclick: () => {
        scroller.focus({ preventScroll: true });
        if (isGroup) toggle(row);
        else app.select(main.id);
      },
    },
    h("span", { class: "name" }, h("b", {}, isGroup && "▸ ", label), " ", h("span", { class: "muted" }, detail)),
    !node && (row.sides ?? []).slice(0, 2).map(drawSide),
    failed && !isGroup ? h("span", { class: "pill error" }, "raised") : pill(stage, dtype));
    const casts = node ? node.kind === "cast" && node.reason : row.casts;
    const after = node ? dtype : row.change?.after;
    const note = drawNote(box);
    return [
      element,
      casts && h("i", { class: `diamond ${tone(stage, after)}`, style: `top:${box.y - 13}px;left:${left + width / 2 - 5}px` }),
      note.length && h("div", { class: "note", style: `top:${box.y}px;left:${left + width}px;--lead:${inset + 14}px` }, h("span", {}, note)),
    ].filter(Boolean);
  }

  function drawSide([name, before, after]) {
    const swatch = (dtype) => h("span", { class: `side-dtype ${tone(stage, dtype)}` }, stage.dtypes[dtype].short);
    return h("span", { class: "side" }, name, " ", swatch(before), before !== after && ["→", swatch(after)]);
  }

  function drawNote({ row, node, stubs }) {
    const main = node ?? row.main;
    const parts = [];
    if (main?.error) {
      const operands = main.ins.slice(0, 4).map((value, at) => [at > 0 && (at === 1 ? " meets " : ", "), pill(stage, value.dtype), " ", main.roles[at]]);
      parts.push(h("b", { class: "alarm" }, "✕ "), operands);
    } else if (node ? node.reason : row.change) {
      const change = node ? changeAt(node) : row.change;
      if (change.before) parts.push(pill(stage, change.before), " → ", pill(stage, change.after), " ");
      parts.push(h("b", { class: change.reason === "inside" && "muted" }, change.reason), change.text && `${change.reason === "autocast" ? "" : ":"} ${change.text}`);
    } else if (node?.reused) {
      parts.push(h("b", {}, "autocast"), " reuses a cached cast");
    }
    const nonfinite = node ? node.outs.some((value) => value.nonfinite) : row.nonfinite;
    if (nonfinite) parts.push(" ", h("span", { class: "tag" }, "inf or NaN"));
    if (stubs.length) {
      const names = stubs.slice(0, 3).map((box) => box.value?.name ?? box.node?.short ?? box.row.label);
      parts.push(" ", h("span", { class: "tag" }, `↑ also reads ${names.join(", ")}${stubs.length > 3 ? " …" : ""}`));
    }
    return parts;
  }

  function changeAt(node) {
    const after = node.outs[0].dtype;
    const source = node.ins.find((value) => value.dtype !== after);
    return { before: source?.dtype, after, reason: node.reason, text: source?.name && `· ${source.name}` };
  }

  arrange();
  return { element: h("div", { class: "graph" }, bar, scroller), refresh: reveal, resize: repaint };
}

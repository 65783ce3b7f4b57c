// The graph as one row per call, with the reason beside each change of precision.
import { isHarmed, lineage } from "./data.js";
import { clamp, classes, h, pill, s, tone } from "./dom.js";
import { badges } from "./findings.js";
import { BOX_HEIGHT, layOut } from "./layout.js";
import { changeText, detailOf, edgeClasses, svgBox, svgMarks } from "./picture.js";

const RAIL_PITCH = 11;
const FRAME_PITCH = 6;
const MARGIN = 400; // Only what lies this near the window is drawn.

function dtypesOf({ dtype, outs: [value] }) {
  return { dtype, result: value?.dtype !== dtype && value?.dtype };
}

/** The target of each cast that is drawn on a box's edges, and how far below the top of the box it stands. */
function castsOf(row, node) {
  const before = node ? node.kind === "cast" && node.reason && node.dtype : row.castBefore;
  return [[before, -8], [!node && row.castAfter, BOX_HEIGHT + 2]].filter(([dtype]) => dtype);
}

/** That a derivative's saved tensors have its own dtype goes without saying. */
function sidesOf({ sides = [], dtype }) {
  return sides.filter(([name, before]) => name !== "saved" || before !== dtype);
}

export function rowsPicture(stage, app, scene) {
  const canvas = h("div", { class: "canvas" });
  const scroller = h("div", { class: "scroller", tabindex: 0, "aria-label": "Calls", onscroll: paint, onkeydown: move }, canvas);
  // The last layout of all rows is kept, since a long pass takes a while.
  let layout = !scene.found && stage.arranged?.pass === stage.pass && stage.arranged.everyOp === app.wishes.everyOp ? stage.arranged.layout : null;
  let painted = null;
  let cursor = null; // A closed group that the arrow keys have come to.

  function arrange() {
    layout = layOut(stage, stage.pass, app.wishes.everyOp, scene.found);
    stage.arranged = scene.found ? null : { layout, pass: stage.pass, everyOp: app.wishes.everyOp };
    repaint();
  }

  function stateOf(row) {
    return scene.found?.rows.get(row) ?? row;
  }

  function toggle(row) {
    stateOf(row).open = !stateOf(row).open;
    cursor = stateOf(row).open ? null : row;
    scroller.focus({ preventScroll: true });
    arrange();
  }

  /** Open the way to the selected node, and bring it into the window. */
  function refresh() {
    const node = scene.followed();
    cursor = null;
    if (node?.row && layout?.boxOf.get(node)?.row !== node.row) {
      stage.pass = node.row.pass;
      for (const row of lineage(node.row)) {
        Object.assign(row, { open: true, revealed: true });
        scene.found?.rows.set(row, { open: true });
      }
      scene.drawBar();
      layout = null;
    }
    if (!layout) arrange();
    scrollTo(layout.boxOf.get(node));
  }

  function scrollTo(box) {
    canvas.style.height = `${layout.height}px`;
    const { scrollTop, clientHeight } = scroller;
    if (box && (box.y < scrollTop || box.y + BOX_HEIGHT > scrollTop + clientHeight)) scroller.scrollTop = box.y - clientHeight / 2;
    repaint();
  }

  function move(event) {
    if (!event.key.startsWith("Arrow")) return;
    event.preventDefault();
    scroller.focus({ preventScroll: true });
    const here = cursor ? layout.boxes.find((box) => box.row === cursor) : layout.boxOf.get(app.node);
    const from = (at) => layout.boxes.slice(at).find((box) => box.row);
    if (event.key === "ArrowDown") goTo(from(here ? here.at + 1 : 0));
    else if (event.key === "ArrowUp") goTo(layout.boxes.slice(0, here?.at).findLast((box) => box.row));
    else if (event.key === "ArrowLeft" && here?.row.parent) {
      toggle(here.row.parent);
      goTo(layout.boxes.find((box) => box.row === cursor));
    } else if (event.key === "ArrowRight" && here?.row.children) {
      toggle(here.row);
      goTo(from(here.at));
    }
  }

  function goTo(box) {
    if (box?.row.nodes) return app.select((box.node ?? box.row.main).id);
    cursor = box?.row ?? cursor;
    scrollTo(box);
  }

  function repaint() {
    painted = null;
    paint();
  }

  function measure(room) {
    const inset = Math.min(layout.depth, 6) * FRAME_PITCH;
    const left = 16 + inset + Math.max(layout.lanes, 1) * RAIL_PITCH + 6;
    return { left, inset, width: clamp((room - left - inset) * 0.48, 250, 460) };
  }

  function paint() {
    if (!layout) return;
    canvas.style.height = `${layout.height}px`;
    const { scrollTop, clientHeight, clientWidth } = scroller;
    if (painted !== null && Math.abs(painted - scrollTop) < MARGIN / 2) return;
    painted = scrollTop;
    const near = (top, bottom) => bottom > scrollTop - MARGIN && top < scrollTop + clientHeight + MARGIN;
    const geometry = measure(clientWidth);
    if (canvas.matches(":focus-within")) scroller.focus({ preventScroll: true });
    canvas.replaceChildren(
      ...layout.frames.filter((f) => near(f.top, f.bottom)).map((frame) => drawFrame(frame, geometry)),
      s("svg", { class: "edges", width: geometry.left + geometry.width, height: layout.height, "aria-hidden": "true" }, drawEdges(geometry, near)),
      ...layout.boxes.filter((b) => near(b.y, b.y)).flatMap((box) => drawBox(box, geometry)));
  }

  /** All that is open, for a file. */
  function whole() {
    const geometry = measure(1000);
    const { left, width, inset } = geometry;
    const frames = layout.frames.map(({ row, depth, top, bottom }) => {
      const out = outset(depth, inset);
      return s("g", { class: "block" },
        s("rect", { x: left - out, y: top, width: width + 2 * out, height: bottom - top, rx: 8 }),
        s("text", { class: "strong", x: left - out + 8, y: top + 17 }, row.label));
    });
    const boxes = layout.boxes.map(({ row, node, value, y }) => [
      svgBox(stage, node ? { label: node.short, ...dtypesOf(node), failed: node.error } : row ?? value, scene.paint, [left, y, width, BOX_HEIGHT]),
      row && s("g", {}, svgMarks(stage, node ?? row, left + width, y - 2), castsOf(row, node).map(([dtype, offset]) =>
        s("path", { class: `cast ${tone(stage, dtype)}`, d: `M${left + width / 2} ${y + offset - 6}l6 6l-6 6l-6 -6z` }))),
      row && s("text", { x: left + width + inset + 14, y: y + 19 }, changeText(stage, node ? node.reason && changeAt(node) : row.change)),
    ]);
    return s("svg", { width: 1000, height: layout.height }, s("g", {}, frames), s("g", {}, drawEdges(geometry, () => true)), s("g", {}, boxes));
  }

  function outset(depth, inset) {
    return Math.max(inset - depth * FRAME_PITCH, 3);
  }

  function drawFrame({ row, depth, top, bottom }, { left, width, inset }) {
    const out = outset(depth, inset);
    const style = `top:${top}px;height:${bottom - top}px;left:${left - out}px;width:${width + 2 * out}px`;
    const text = [h("b", {}, row.label), " ", h("span", { class: "muted" }, row.detail)];
    const title = [row.module, row.detail].filter(Boolean).join(" · ");
    const header = row.children
      ? h("button", { class: "header", "aria-expanded": "true", title, onclick: () => toggle(row) }, "▾ ", text)
      : h("div", { class: "header", title }, text);
    return h("div", { class: classes("frame", row.kind), style }, header);
  }

  function drawEdges({ left, width, inset }, near) {
    const line = (dtype, d) => s("path", { class: edgeClasses(stage, dtype), d });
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
    return shapes;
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
    const { dtype, also = [], result } = node ? dtypesOf(node) : row;
    const failed = node ? node.error : row.failed;
    const selected = cursor ? row === cursor : box === layout.boxOf.get(app.node);
    const painting = scene.paint.of?.(stage, row);
    const label = node ? node.short : row.label;
    const detail = node ? node.outs[0]?.shape : detailOf(row);
    const element = h("button", {
      class: classes("box", tone(stage, dtype), isGroup && "closed", row.opaque && "opaque", failed && "failed", selected && "selected", scene.paint.of && "heat"),
      style: `${style};--heat:${painting?.heat ?? 0}`,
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
    scene.paint.of ? h("span", { class: "measure" }, painting?.text) : !node && sidesOf(row).slice(0, width < 340 || also.length || result ? 1 : 2).map(drawSide),
    failed && !isGroup ? h("span", { class: "pill error" }, "raised") : pill(stage, dtype),
    also.length > 0 && h("span", { class: "also", title: "Some of its work ran in these" }, also.map((other) => pill(stage, other))),
    result && h("span", { class: `gives side-dtype ${tone(stage, result)}`, title: `Its result is ${result}` }, `→${stage.dtypes[result].short}`));
    const note = drawNote(box);
    return [
      element,
      ...castsOf(row, node).map(([target, offset]) =>
        h("i", { class: `diamond ${tone(stage, target)}`, style: `top:${box.y + offset - 5}px;left:${left + width / 2 - 5}px` })),
      note.length && h("div", { class: "note", style: `top:${box.y}px;left:${left + width}px;--lead:${inset + 14}px` }, h("span", { class: "says" }, note)),
    ].filter(Boolean);
  }

  function drawSide([name, before, after]) {
    const swatch = (dtype) => h("span", { class: `side-dtype ${tone(stage, dtype)}` }, stage.dtypes[dtype].short);
    return h("span", { class: "side" }, name, " ", swatch(before), before !== after && ["→", swatch(after)]);
  }

  function drawNote({ row, node, stubs }) {
    const main = node ?? row.main;
    const parts = badges(stage, node ?? row).flatMap((badge) => [badge, " "]);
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
    if (nonfinite) parts.push(" ", h("span", { class: classes("tag", isHarmed(stage, row) && "alarm") }, "inf or NaN"));
    const { tf32 } = node ?? row.main ?? {};
    if (tf32) parts.push(" ", h("span", { class: "tag", title: (node ?? row.main).mathMode }, "TF32"));
    const { mayDiffer } = node ?? row;
    if (mayDiffer) parts.push(" ", h("span", { class: "tag", title: mayDiffer }, "≈ may differ"));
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

  function restart() {
    scroller.scrollTop = 0;
    arrange();
  }

  return { element: scroller, refresh, restart, whole, resize: repaint };
}

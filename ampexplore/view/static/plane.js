// One level of the graph in Graphviz's two-dimensional layout (see levels.py), with pan and zoom.
import { lineage } from "./data.js";
import { clamp, classes, h, refill, s, titled, tone } from "./dom.js";
import { edgeClasses, svgBox, svgMarks } from "./picture.js";

const [WIDTH, HEIGHT] = [232, 46];
const PAD = 16;

export function planePicture(stage, app, scene) {
  const trail = h("div", { class: "trail" });
  const world = s("g", {});
  const surface = s("svg", { class: "surface", onwheel: wheel, onpointerdown: drag }, world);
  const holder = h("div", { class: "scroller plane", tabindex: 0, "aria-label": "Calls", onkeydown: move });
  let level = null; // The group whose rows are shown; null for the whole pass.
  let shown = null;
  let camera;
  let isDragged = false;

  /** `target` is a row to look at, which may lie on a later page of a long level. */
  async function show(group, pageAt = 0, target) {
    level = group;
    const pass = stage.pass;
    try {
      const { missing, pages: all, layouts } = await app.load(`levels/${stage.name}`);
      if (missing) throw new Error(missing);
      const pages = all[group?.number ?? pass.name];
      if (target) pageAt = Math.max(pages.findIndex((page) => page.boxes.includes(target.number)), 0);
      const page = pages[pageAt];
      drawTrail(pageAt, pages.length);
      const layout = layouts[page.layout] ?? await app.load(`layout/${stage.name}/${page.layout}`);
      if (level !== group || pass !== stage.pass) return;
      const isNew = shown?.page !== page;
      shown = { page, layout };
      if (!surface.isConnected) holder.replaceChildren(surface);
      world.replaceChildren(drawing());
      if (isNew) fit(0.7);
      bringIn(layout.boxes[page.boxes.indexOf(target?.number)]);
    } catch (error) {
      if (error.constructor !== Error) throw error;
      shown = null;
      holder.replaceChildren(h("p", { class: "nothing" }, error.message));
    }
  }

  function drawTrail(pageAt, pages) {
    const button = (text, label, onclick, disabled) => h("button", { class: "action", "aria-label": label, title: label, onclick, disabled: disabled && "" }, text);
    const centre = () => [holder.clientWidth / 2, holder.clientHeight / 2];
    refill(trail,
      h("nav", { "aria-label": "Level" }, [null, ...lineage(level).reverse()].map((row) =>
        [row && " › ", h("button", { class: row === level ? "link" : "reference", onclick: () => show(row) }, row?.label ?? titled(stage.pass.name))])),
      pages > 1 && [
        button("‹", "Earlier calls", () => show(level, pageAt - 1), pageAt === 0),
        `part ${pageAt + 1} of ${pages}`,
        button("›", "Later calls", () => show(level, pageAt + 1), pageAt === pages - 1),
      ],
      button("−", "Zoom out", () => zoom(0.8, centre())), button("+", "Zoom in", () => zoom(1.25, centre())), button("Fit", "Fit", () => fit(0)));
  }

  function drawing() {
    const { page, layout } = shown;
    const edges = page.edges.map(([from, to, dtype]) => {
      const points = layout.edges[`${from} ${to}`];
      const [fromX, fromY, x, y] = [...points.slice(-6, -4), ...points.slice(-2)];
      const angle = (Math.atan2(y - fromY, x - fromX) * 180) / Math.PI;
      return [
        s("path", { class: edgeClasses(stage, dtype), d: `M${points.slice(0, 2)}C${points.slice(2)}` }),
        s("path", { class: `tip ${tone(stage, dtype)}`, d: "M1 0l-9 -5v10z", transform: `translate(${x} ${y}) rotate(${angle})` }),
      ];
    });
    const selected = lineage(app.node?.row);
    const boxes = page.boxes.map((box, at) => {
      const [x, y] = layout.boxes[at];
      const row = stage.rows[box];
      const attributes = row && {
        class: classes(selected.includes(row) && "selected", scene.found && !scene.found.rows.has(row) && "faded"),
        "data-node": row.main?.id, role: "button", tabindex: 0,
        onclick: () => isDragged || pick(row), onkeydown: (event) => event.key === "Enter" && pick(row),
      };
      return [
        svgBox(stage, row ?? box, scene.paint, [x - WIDTH / 2, y - HEIGHT / 2, WIDTH, HEIGHT], attributes),
        row && s("g", {}, svgMarks(stage, row, x + WIDTH / 2, y - HEIGHT / 2)),
      ];
    });
    return s("g", { transform: `translate(${PAD} ${PAD})` }, edges, boxes);
  }

  function pick(row) {
    holder.focus({ preventScroll: true });
    if (row.children) show(row);
    else app.select(row.main.id);
  }

  function look(changes) {
    camera = { ...camera, ...changes };
    world.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
  }

  function fit(leastScale) {
    if (!shown) return;
    const [width, height] = shown.layout.size.map((side) => side + 2 * PAD);
    const scale = clamp(Math.min(holder.clientWidth / width, holder.clientHeight / height), leastScale || 0.02, 1);
    const x = (holder.clientWidth - width * scale) / 2;
    look({ scale, x: x < 0 ? clamp(holder.clientWidth / 2 - shown.layout.boxes[0][0] * scale, 2 * x, 0) : x, y: 0 });
  }

  function bringIn(centre) {
    if (!centre) return;
    const [x, y] = centre.map((side) => (side + PAD) * camera.scale);
    const isInside = (at, half, room) => at > half * camera.scale && at < room - half * camera.scale;
    if (!isInside(x + camera.x, WIDTH / 2, holder.clientWidth)) look({ x: holder.clientWidth / 2 - x });
    if (!isInside(y + camera.y, HEIGHT / 2, holder.clientHeight)) look({ y: holder.clientHeight / 2 - y });
  }

  function zoom(factor, [x, y]) {
    if (!shown) return;
    const scale = clamp(camera.scale * factor, 0.02, 4);
    const grown = scale / camera.scale;
    look({ scale, x: x - (x - camera.x) * grown, y: y - (y - camera.y) * grown });
  }

  function wheel(event) {
    event.preventDefault();
    const { left, top } = surface.getBoundingClientRect();
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(-clamp(event.deltaY, -40, 40) / 200), [event.clientX - left, event.clientY - top]);
    else look({ x: camera.x - event.deltaX, y: camera.y - event.deltaY });
  }

  function drag(start) {
    const { x, y } = camera;
    isDragged = false;
    surface.onpointermove = (event) => {
      const [dx, dy] = [event.clientX - start.clientX, event.clientY - start.clientY];
      if (!event.buttons) surface.onpointermove = null;
      else if (isDragged || Math.hypot(dx, dy) > 4) {
        isDragged = true;
        look({ x: x + dx, y: y + dy });
      }
    };
  }

  function move(event) {
    const step = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] }[event.key];
    if (!step || !shown) return;
    event.preventDefault();
    look({ x: camera.x + step[0], y: camera.y + step[1] });
  }

  function refresh() {
    const row = scene.followed()?.row;
    if (!row) return show(level);
    stage.pass = row.pass;
    scene.drawBar();
    return show(row.parent, 0, row);
  }

  return {
    element: h("div", { class: "view" }, trail, holder),
    refresh,
    restart: () => show(level?.pass === stage.pass ? level : null),
    whole: () => shown && s("svg", { width: shown.layout.size[0] + 2 * PAD, height: shown.layout.size[1] + 2 * PAD }, drawing()),
  };
}

// The graph view: its headline and tools, above either the rows or Graphviz's plane.
import { h, heading, menu, plural, refill, segments, titled } from "./dom.js";
import { paintOf, paintOptions } from "./paints.js";
import { saveSvg } from "./picture.js";
import { planePicture } from "./plane.js";
import { rowsPicture } from "./rows.js";
import { find, searchControls } from "./search.js";

export function graphView(stage, app) {
  const { wishes } = app;
  const bar = h("div", {});
  const tools = h("div", { class: "controls" });
  const holder = h("div", { class: "view" });
  const search = searchControls(stage, app, narrow);
  // What a picture shows. It may turn to another pass, to reveal the selection.
  const scene = { found: find(stage, wishes), paint: paintOf(stage, wishes.paint), drawBar, followed };
  let picture;
  stage.pass ??= stage.passes[0];

  function narrow() {
    scene.found = find(stage, wishes);
    const calls = scene.found?.calls ?? [];
    showPass(calls.length && !calls.some((call) => call.pass === stage.pass) ? calls[0].pass : stage.pass);
    if (!scene.found) picture.refresh();
  }

  /** The selected node, unless the user has since turned to another pass. */
  function followed() {
    if (wishes.leftBehind !== `${stage.name}/${app.get("selected")}`) wishes.leftBehind = null;
    return wishes.leftBehind && app.node?.row?.pass !== stage.pass ? undefined : app.node;
  }

  function pickPass(pass) {
    wishes.leftBehind = `${stage.name}/${app.get("selected")}`;
    showPass(pass);
  }

  function showPass(pass) {
    stage.pass = pass;
    drawBar();
    picture.restart();
  }

  function choose(changes) {
    Object.assign(wishes, changes);
    Object.assign(scene, { found: find(stage, wishes), paint: paintOf(stage, wishes.paint) });
    picture = (wishes.plane ? planePicture : rowsPicture)(stage, app, scene);
    holder.replaceChildren(picture.element);
    drawBar();
  }

  function drawBar() {
    const { found, paint } = scene;
    const passTitle = (pass) => titled(pass.name) + (found ? ` (${found.calls.filter((call) => call.pass === pass).length.toLocaleString("en")})` : "");
    const rechoose = (changes) => {
      choose(changes);
      app.wish({});
    };
    refill(bar, heading(
      found ? `${plural(found.calls.length, "call")} found` : stage.pass.headline,
      found?.calls.length ? "Enter in the search box goes to the next" : `${paint.legend}${wishes.everyOp && !wishes.plane ? "" : " · views folded"}`,
      stage.passes.length > 1 && segments("Pass", stage.pass, stage.passes.map((pass) => [pass, passTitle(pass)]), pickPass)));
    refill(tools,
      menu("Colour", paint.name, paintOptions(stage), (name) => rechoose({ paint: name })),
      segments("Layout", wishes.plane, [[false, "Rows"], [true, "Graphviz"]], (plane) => rechoose({ plane })),
      !wishes.plane && h("label", {}, h("input", { type: "checkbox", checked: wishes.everyOp && "", onchange: () => rechoose({ everyOp: !wishes.everyOp }) }), "Every op"),
      h("button", { class: "action", title: "Save this picture", onclick: () => saveSvg(holder, picture.whole(), `${stage.name}-${stage.pass.name}`, app.head) }, "SVG"));
  }

  choose({});
  return {
    element: h("div", { class: "view" }, bar, h("div", { class: "tools controls" }, search, tools), holder),
    refresh: () => picture.refresh(),
    resize: () => picture.resize?.(),
  };
}

// What must be said about a stage: its notes, graph breaks and saved tensors.
import { h, pill, plural } from "./dom.js";

export function remarks(stage, app) {
  const notes = [...stage.notes, ...app.head.notes];
  const isEmpty = stage.passes.length === 0;
  const fold = (summary, open, body) => h("details", { open: open && "" }, h("summary", {}, summary), h("div", { class: "body" }, body));
  return h("div", { class: "remarks" },
    isEmpty && stage.notes.map((note) => h("p", { class: "nothing" }, note)),
    !isEmpty && notes.length > 0 && fold([h("b", {}, "About this capture"), " ", h("span", { class: "muted" }, notes[0])], false, notes.map((note) => h("p", {}, note))),
    stage.breaks.length > 0 && fold([h("b", {}, plural(stage.breaks.length, "graph break")), " ", h("span", { class: "muted" }, stage.breaks[0].reason)], isEmpty, stage.breaks.map((item) => breakLine(stage, item))),
    stage.saved.length > 0 && fold(h("b", {}, stage.savedLine), false, h("div", { class: "ops" }, stage.saved.map((item) => savedLine(stage, item, app)))));
}

function breakLine(stage, { reason, site }) {
  const place = stage.sites[site];
  return h("p", {}, place && [h("b", {}, place.place), " ", h("span", { class: "code" }, place.code), h("br")], reason);
}

function savedLine(stage, { node: at, name, size }, app) {
  const node = stage.nodes[at];
  return h("button", { onclick: () => app.select(node.id) },
    h("span", { class: "name" }, name, " ", h("span", { class: "muted" }, node.module)),
    h("span", { class: "muted" }, node.outs[0].shape), h("span", { class: "size" }, size), pill(stage, node.outs[0].dtype));
}

// Places the open rows of a pass from top to bottom, and their edges on rails, as `git log --graph` does.
import { nodesOf } from "./data.js";

export const BOX_HEIGHT = 30;
const MOST_RAILS = 8;
const MOST_INPUTS = 4;
const GAP = 20;
const HEADER = 26;

/** A box is an input, a closed group, a call, or one op. A frame is an open group. `found` narrows the rows. */
export function layOut(stage, pass, everyOp, found) {
  const boxes = [];
  const frames = [];
  let y = 12;
  let inputsPlaced = 0;
  const place = (box) => {
    boxes.push(Object.assign(box, { y, at: boxes.length, stubs: [] }));
    y += BOX_HEIGHT + GAP;
  };
  // An input stands just above the first box that reads it.
  const addBox = (box) => {
    if (found) return place(box);
    const from = inputsPlaced;
    while (pass.inputs[inputsPlaced]?.reader <= box.nodes.at(-1).index) inputsPlaced++;
    const inputs = pass.inputs.slice(from, inputsPlaced);
    if (inputs.length <= MOST_INPUTS) for (const { value } of inputs) place({ value, nodes: [] });
    place(box);
    if (inputs.length > MOST_INPUTS) boxes.at(-1).stubs.push(...inputs);
  };
  const visit = (row, depth) => {
    if (found ? !found.rows.has(row) : row.quiet && !everyOp && !row.revealed) return;
    const ops = everyOp && row.nodes?.filter((node) => !found || found.keeps(node));
    const opens = row.children ? (found?.rows.get(row) ?? row).open : everyOp && row.nodes.length > 1;
    if (!opens) {
      const node = everyOp && row.nodes ? row.nodes[0] : undefined;
      return addBox({ row, node, nodes: nodesOf(row) });
    }
    const frame = { row, depth, top: y - 6 };
    frames.push(frame);
    y += HEADER;
    if (row.children) row.children.forEach((child) => visit(child, depth + 1));
    else ops.forEach((node) => addBox({ row, node, nodes: [node] }));
    frame.bottom = y - GAP + 7;
    y += 7;
  };
  for (const row of pass.rows) visit(row, 0);
  const boxOf = new Map();
  for (const box of boxes) for (const thing of box.value ? [box.value] : box.nodes) boxOf.set(thing, box);
  const depth = frames.reduce((most, frame) => Math.max(most, frame.depth + 1), 0);
  return { boxes, frames, boxOf, depth, height: y, ...route(edgesBetween(stage, pass, boxes, boxOf)) };
}

function edgesBetween(stage, pass, boxes, boxOf) {
  const sourceOf = (value) => {
    let maker = stage.nodes[value.producer];
    while (!boxOf.has(value) && maker?.kind === "view" && !boxOf.has(maker) && maker.row?.pass === pass) {
      if (!maker.ins.length) return undefined;
      value = maker.ins[0];
      maker = stage.nodes[value.producer];
    }
    return boxOf.get(value) ?? boxOf.get(maker);
  };
  const edges = [];
  for (const to of boxes) {
    const sources = new Map();
    for (const node of to.nodes) {
      for (const value of node.ins) {
        const maker = stage.nodes[value.producer];
        const isCachedWeight = maker?.reason === "autocast" && maker.kind === "cast" && node.reused;
        if (!isCachedWeight || maker.row === node.row) sources.set(sourceOf(value), value.dtype);
      }
      for (const at of node.after ?? []) {
        const result = stage.nodes[at].outs[0];
        if (result) sources.set(sourceOf(result), result.dtype);
      }
    }
    for (const [from, dtype] of sources) if (from && from.at < to.at) edges.push({ from, to, dtype });
  }
  return edges;
}

/** Neighbours join on the spine. All other edges of one box share a rail; short rails lie innermost. */
function route(edges) {
  const spine = edges.filter((edge) => edge.to.at === edge.from.at + 1);
  const bySource = new Map();
  for (const { from, to, dtype } of edges) {
    if (to.at === from.at + 1) continue;
    if (!bySource.has(from)) bySource.set(from, { from, dtype, targets: [] });
    bySource.get(from).targets.push(to);
  }
  const span = (rail) => rail.targets.at(-1).at - rail.from.at;
  const taken = Array.from({ length: MOST_RAILS }, () => new Set());
  const rails = [];
  for (const rail of [...bySource.values()].sort((a, b) => span(a) - span(b))) {
    const [start, end] = [rail.from.at, rail.targets.at(-1).at];
    rail.lane = taken.findIndex((lane) => {
      for (let at = start; at < end; at++) if (lane.has(at)) return false;
      return true;
    });
    if (rail.lane < 0) {
      for (const target of rail.targets) target.stubs.push(rail.from);
      continue;
    }
    for (let at = start; at < end; at++) taken[rail.lane].add(at);
    rails.push(rail);
  }
  return { spine, rails, lanes: taken.filter((lane) => lane.size).length };
}

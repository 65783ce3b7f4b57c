// Unpacks a stage (see payload.py) and indexes it.

export async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const unzipped = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const stage = await new Response(unzipped).json();
  stage.byId = new Map();
  stage.nodes.forEach((node, index) => {
    node.index = index;
    node.ins = (node.ins ?? []).map((at) => stage.values[at]);
    node.outs = (node.outs ?? []).map((at) => stage.values[at]);
    stage.byId.set(node.id, node);
  });
  for (const pass of stage.passes) {
    pass.inputs = pass.inputs.map(([at, reader]) => ({ value: stage.values[at], reader }));
    pass.calls = [];
    for (const row of pass.rows) adopt(stage, pass, row, null);
  }
  return stage;
}

function adopt(stage, pass, row, parent) {
  Object.assign(row, { parent, pass, first: pass.calls.length });
  if (row.nodes) {
    row.nodes = row.nodes.map((at) => stage.nodes[at]);
    row.main = stage.nodes[row.main];
    for (const node of row.nodes) node.row = row;
    pass.calls.push(row);
  } else {
    for (const child of row.children) adopt(stage, pass, child, row);
    row.nonfinite = row.children.some((child) => child.nonfinite);
  }
  row.end = pass.calls.length;
}

export function nodesOf(row) {
  return row.pass.calls.slice(row.first, row.end).flatMap((call) => call.nodes);
}

const STAGE_OF_PREFIX = { e: "eager", d: "dynamo", f: "aot_forward", b: "aot_backward", i: "aot_inference" };

export function stageOf(id) {
  return STAGE_OF_PREFIX[id[0]];
}

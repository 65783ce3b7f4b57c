// Fetches the parts of a capture (see payload.py), and indexes a stage.

/** A part comes from the page if it is there, and else from the kernel. */
export function library(model, kernel) {
  const parts = new Map();
  const ask = (key) => kernel?.ask(key) ?? Promise.reject(new Error("This was left out of the report. The explorer in a notebook can show it."));
  return {
    load(key) {
      if (!parts.has(key)) {
        const part = Promise.resolve(model.get("_packs")[key] ?? ask(key)).then(unpack);
        parts.set(key, key.startsWith("stage/") ? part.then(indexed) : part);
        part.catch(() => parts.delete(key));
      }
      return parts.get(key);
    },
    forget: () => parts.clear(),
  };
}

function unpack(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function indexed(stage) {
  stage.sites = stage.sites.map(([at, line]) => {
    const file = stage.files[at];
    return { file, line, place: `${file.label}:${line}`, code: file.lines[line]?.trim() };
  });
  stage.byId = new Map();
  stage.nodes.forEach((node, index) => {
    node.index = index;
    node.ins = (node.ins ?? []).map((at) => stage.values[at]);
    node.outs = (node.outs ?? []).map((at) => stage.values[at]);
    for (const value of node.ins) (value.readers ??= []).push(node);
    stage.byId.set(node.id, node);
  });
  for (const { id, forward, phase } of stage.nodes) {
    const origin = phase === "backward" && stage.byId.get(forward);
    if (origin) (origin.backward ??= []).push(id);
  }
  stage.rows = [];
  for (const pass of stage.passes) {
    pass.inputs = pass.inputs.map(([at, reader]) => ({ value: stage.values[at], reader }));
    pass.calls = [];
    for (const row of pass.rows) adopt(stage, pass, row, null);
  }
  stage.calls = stage.passes.flatMap((pass) => pass.calls).sort((a, b) => a.nodes[0].index - b.nodes[0].index);
  return stage;
}

function adopt(stage, pass, row, parent) {
  Object.assign(row, { parent, pass, first: pass.calls.length, number: stage.rows.push(row) - 1 });
  row.main = stage.nodes[row.main];
  if (row.nodes) {
    row.nodes = row.nodes.map((at) => stage.nodes[at]);
    row.mayDiffer = row.nodes.find((node) => node.mayDiffer)?.mayDiffer;
    for (const node of row.nodes) node.row = row;
    pass.calls.push(row);
  } else {
    for (const child of row.children) adopt(stage, pass, child, row);
    row.nonfinite = row.children.some((child) => child.nonfinite);
    row.mayDiffer = row.children.find((child) => child.mayDiffer)?.mayDiffer;
  }
  row.end = pass.calls.length;
}

export function callsOf(row) {
  return row.pass.calls.slice(row.first, row.end);
}

export function nodesOf(row) {
  return row.nodes ?? callsOf(row).flatMap((call) => call.nodes);
}

/** A row and the groups around it, innermost first. */
export function lineage(row) {
  return row ? [row, ...lineage(row.parent)] : [];
}

const FAMILIES = ["float64", "float32", "bfloat16", "float16", "float8", "int", "bool"];

export function widestFirst(stage, dtypes) {
  const order = (dtype) => FAMILIES.indexOf(stage.dtypes[dtype].family);
  return [...new Set(dtypes)].filter(Boolean).sort((a, b) => order(a) - order(b));
}

/**
 * Notes what the head says of each node and row, which changes as the kernel learns more.
 * `stage.marks` leads to its findings, and whether it is their cause; `stage.errors` to its call site's errors.
 */
export function annotate(stage, head) {
  if (stage.head === head) return;
  Object.assign(stage, { head, marks: new Map(), errors: new Map() });
  const twins = new Map();
  for (const node of stage.nodes) if (node.eager) twins.set(node.eager, [...(twins.get(node.eager) ?? []), node]);
  const here = (id) => (stage.byId.has(id) ? [stage.byId.get(id)] : twins.get(id) ?? []);
  for (const finding of head.findings) {
    finding.nodes.forEach((id, at) => {
      for (const thing of here(id).flatMap((node) => [node, ...lineage(node.row)])) {
        if (!stage.marks.has(thing)) stage.marks.set(thing, new Map());
        if (!stage.marks.get(thing).has(finding)) stage.marks.get(thing).set(finding, at === 0);
      }
    });
  }
  for (const site of head.errors) for (const node of (site.nodes ?? []).flatMap(here)) stage.errors.set(node, site);
}

/** The errors and warnings that are about a node or row, each with whether it is their cause. */
function alarms(stage, thing) {
  return [...(stage.marks.get(thing) ?? [])].filter(([finding]) => finding.severity !== "note");
}

export function isHarmed(stage, thing) {
  return alarms(stage, thing).length > 0;
}

export function isBlamed(stage, thing) {
  return alarms(stage, thing).some(([, isCause]) => isCause);
}

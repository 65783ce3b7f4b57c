// Follows a node into other stages, and a tensor's dtype back and forth through its own.

/** The nodes of `stage` that stand for the same call as a node of another stage, the closest first. */
export function counterparts(node, stage) {
  const call = node.row?.nodes ?? [node];
  const gather = (...fields) => new Set(call.flatMap((one) => fields.flatMap((field) => one[field])).filter(Boolean));
  const among = (ids) => stage.nodes.filter((other) => ids.has(other.id) || ids.has(other.eager) || ids.has(other.source));
  const related = among(gather("id", "eager", "source"));
  const alike = related.filter((other) => other.phase === node.phase);
  const found = [alike, related].find((some) => some.length) ?? among(gather("forward", "backward"));
  const closeness = (other) =>
    4 * [other.id, other.eager].includes(node.eager ?? node.id) + 2 * (other.op === node.op) + (other === other.row?.main);
  return found.filter((other) => other.row).sort((a, b) => closeness(b) - closeness(a));
}

export function derivativeOf(stage, node) {
  const backward = [node, ...(node.row?.nodes ?? [])].flatMap((one) => one.backward ?? []).map((id) => stage.byId.get(id));
  return backward[0]?.row?.main;
}

/** Whether the node gave its result a dtype that not all of its operands had. */
function decides(node, dtype) {
  return (node.list && node.dtype === dtype) || node.reason && (node.reason === "promotion" || !node.ins.some((value) => value.dtype === dtype));
}

/** Back to the node that chose a value's dtype, or to the outside tensor that had it. `calls` are those on the way. */
export function dtypeSource(stage, value) {
  const calls = new Set();
  for (;;) {
    const node = stage.nodes[value.producer];
    if (!node?.row) return { value, calls };
    calls.add(node.row);
    const results = (node.after ?? []).flatMap((at) => stage.nodes[at].outs);
    const earlier = [...results, ...node.ins].filter((other) => other.dtype === value.dtype);
    if (decides(node, value.dtype) || !earlier.length) return { node, value, calls };
    value = earlier.find((other) => !other.name && stage.nodes[other.producer]?.phase === node.phase) ?? earlier[0];
  }
}

/** The calls of the same pass that carry a value's dtype on, and the nodes that `end` it by changing it. */
export function dtypeFate(start, pass) {
  const reached = new Set([start]);
  const calls = new Set();
  const ends = new Set();
  for (const value of reached) {
    for (const node of value.readers ?? []) {
      if (node.row?.pass !== pass) continue;
      const kept = node.outs.filter((result) => result.dtype === start.dtype);
      if (!kept.length && node.reason) ends.add(node);
      if (kept.length && !node.row.quiet) calls.add(node.row);
      for (const result of kept) reached.add(result);
    }
  }
  return { calls, ends: [...ends].sort((a, b) => a.index - b.index) };
}

// Colours other than the dtype's. Each gives a row a `heat` from 0 to 1, and the `text` that goes beside it.
import { callsOf, nodesOf } from "./data.js";
import { bytes, clamp, number, percent } from "./dom.js";

const ROOMY_BITS = 12; // A value this many doublings below its limit is left uncoloured.

export function hasShares(stage) {
  return [...stage.errors.values()].some((site) => site.share !== undefined);
}

function share(stage, row) {
  const sites = new Set(nodesOf(row).map((node) => stage.errors.get(node)).filter((site) => site?.share !== undefined));
  const total = [...sites].reduce((sum, site) => sum + site.share, 0);
  return sites.size > 0 && { heat: Math.sqrt(clamp(Math.abs(total), 0, 1)), text: `${percent(total)} of error` };
}

function headroom(stage, row) {
  if (row.nonfinite) return { heat: 1, text: "inf or NaN" };
  let least = Infinity;
  for (const call of callsOf(row)) {
    for (const [dtype, [, peak]] of Object.entries(call.spans ?? {})) least = Math.min(least, stage.dtypes[dtype].largest / peak);
  }
  return least < Infinity && { heat: clamp(1 - Math.log2(least) / ROOMY_BITS, 0, 1), text: `${number(least)}× to limit` };
}

function keptBy(nodes) {
  return nodes.reduce((sum, node) => sum + (node.kept ?? 0), 0);
}

function saved(stage, row) {
  const kept = keptBy(nodesOf(row));
  stage.mostKept ??= stage.calls.reduce((most, call) => Math.max(most, keptBy(call.nodes)), 1);
  return kept > 0 && { heat: Math.sqrt(Math.min(kept / stage.mostKept, 1)), text: `${bytes(kept)} saved` };
}

const PAINTS = {
  dtype: { title: "dtype", has: () => true, legend: "◇ cast · thick line 32 bits, thin line 16" },
  share: { title: "share of error", of: share, has: hasShares, lacks: (stage) => (stage.errors.size ? "none measured" : "run accuracy first"), legend: "More colour: more of the output's error against float32" },
  headroom: { title: "headroom", of: headroom, has: (stage) => Boolean(stage.format), lacks: () => "no values here", legend: "More colour: closer to the largest value of its format" },
  saved: { title: "saved bytes", of: saved, has: (stage) => stage.nodes.some((node) => node.kept), lacks: () => "none here", legend: "More colour: more memory kept for backward" },
};

export function paintOf(stage, name) {
  return PAINTS[name].has(stage) ? { name, ...PAINTS[name] } : paintOf(stage, "dtype");
}

export function paintOptions(stage) {
  return Object.entries(PAINTS).map(([name, { title, has, lacks }]) =>
    (has(stage) ? [name, `Colour: ${title}`] : [name, `Colour: ${title} (${lacks(stage)})`, true]));
}

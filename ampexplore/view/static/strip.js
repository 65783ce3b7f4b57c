// The strip of modules above a run of calls.
import { clipped, s } from "./dom.js";

const HEIGHT = 20;
const LETTER = 6.4;

/** Runs of consecutive calls that share a key. */
export function runs(calls, keyOf) {
  const found = [];
  calls.forEach((call, at) => {
    const key = keyOf(call);
    if (!found.length || found.at(-1).key !== key) found.push({ key, from: at });
    found.at(-1).to = at + 1;
  });
  return found;
}

/** The outermost group around a call that holds at most this many calls. A layer of one call is its own. */
function blockOf(call, most) {
  let block = call.detail && call.detail !== "recomputed" ? call : null;
  for (let row = call.parent; row; row = row.parent) if (row.kind !== "repeat" && row.calls <= most) block = row;
  return block;
}

/** With `hasOuterTier`, the large parts of a pass, such as an encoder, are named above the blocks. */
export function moduleStrip(calls, most, x, top, hasOuterTier) {
  const blocks = (limitOf) => runs(calls, (call) => blockOf(call, limitOf(call))).filter(({ key, from, to }) => key && x(to) - x(from) >= 1.5);
  const sizes = new Map();
  for (const { pass } of calls) sizes.set(pass, (sizes.get(pass) ?? 0) + 1);
  const outer = hasOuterTier ? blocks((call) => sizes.get(call.pass) * 0.8).filter(({ key }) => key.calls > most) : [];
  const tiers = [outer, blocks(() => most)].filter((tier) => tier.length);
  return { shapes: tiers.map((tier, at) => drawTier(tier, x, top + at * (HEIGHT + 2))), bottom: top + tiers.length * (HEIGHT + 2) };
}

function drawTier(tier, x, y) {
  let free = 0;
  const boxes = tier.map(({ key, from, to }) => s("g", { class: "block" },
    s("title", {}, key.module || key.label),
    s("rect", { x: x(from), y, width: x(to) - x(from) - 1, height: HEIGHT, rx: Math.min(4, (x(to) - x(from)) / 4) })));
  const labels = tier.map(({ key, from, to }) => {
    const [width, middle] = [x(to) - x(from), (x(from) + x(to)) / 2];
    const name = key.nodes ? key.detail.split(" · ")[0] : key.label;
    const last = name.split(".").at(-1).replace(/^\[(\d+)\]$/, "$1");
    const isNumber = /^\d+$/.test(last);
    let label = (isNumber && tier.length > 6 ? [last] : [name, last]).find((text) => text.length * LETTER + 2 < width);
    // Blocks too narrow for their numbers are labelled as an axis is, every so often.
    if (!label && isNumber && middle > free && (width > 7 || last % 10 === 0)) label = last;
    if (!label && width > 5 * LETTER) label = clipped(last, Math.floor(width / LETTER));
    if (label) free = middle + label.length * LETTER + 6;
    return label && s("text", { class: "halo", x: middle, y: y + 14, "text-anchor": "middle" }, label);
  });
  return [boxes, labels];
}

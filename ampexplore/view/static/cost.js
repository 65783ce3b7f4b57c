// @ts-check
// The cost view: what keeps mixed precision from saving more, above the FLOPs and bytes of each module and line.
import { bytes, classes, h, heading, number, percent, pill, refill, segments, tone } from "./dom.js";
import { prose } from "./findings.js";

/** @typedef {"flops" | "written" | "casts" | "saved"} Measure */
/** @typedef {Record<Measure, Record<string, number>>} Amounts Each is by dtype. */
/** @typedef {{topic: string, claim: string, detail: string, node: string | null}} Reason */

/**
 * A module with its `parts`, or a line of code with the `node` that stands for it.
 * @typedef {object} Item
 * @property {string} label
 * @property {string | null} node
 * @property {string} place
 * @property {string} code
 * @property {string[]} modules
 * @property {Amounts} amounts
 * @property {Item[]} parts
 * @property {boolean} [isOpen]
 */

/**
 * What `view/cost.py` sends.
 * @typedef {object} StepCost
 * @property {string} headline
 * @property {Reason[]} reasons
 * @property {string[]} limits
 * @property {Amounts} total
 * @property {Item[]} lines
 * @property {Item[]} modules
 * @property {Record<string, {short: string, family: string}>} dtypes The widest come first.
 */

/**
 * The part of the explorer that this view uses.
 * @typedef {object} App
 * @property {(key: string) => Promise<StepCost>} load
 * @property {(id: string) => void} select
 * @property {(id: string) => string | undefined} stageOf
 * @property {(trait: string) => string} get
 * @property {{costBy?: "lines" | "modules", costOrder?: Measure}} wishes
 */

/** @type {[Measure, string, string][]} */
const COLUMNS = [
  ["flops", "FLOPs", "Of matrix products, convolutions and attention, by the dtype that they ran in"],
  ["written", "Bytes written", "The results of all ops, by their dtype"],
  ["casts", "Of these, casts", "The results of casts, by their target dtype"],
  ["saved", "Saved bytes", "What autograd keeps for backward, beyond the weights themselves"],
];
const MOST_ROWS = 300;
const OPEN_FROM = 0.25; // A module with this share of the sorted column starts open.

/** @param {Record<string, number>} byDtype */
function sum(byDtype) {
  return Object.values(byDtype).reduce((total, amount) => total + amount, 0);
}

/**
 * @param {Measure} measure
 * @param {number} amount
 */
function figure(measure, amount) {
  if (measure !== "flops") return bytes(amount);
  const power = Math.min(Math.floor(Math.log10(amount) / 3), 5);
  return `${number(amount / 1000 ** power)} ${["", "k", "M", "G", "T", "P"][power]}`;
}

/**
 * An amount as a figure, and as a bar of its dtypes whose full length is the step's total.
 * @param {StepCost} step
 * @param {Amounts} amounts
 * @param {Measure} measure
 */
function cell(step, amounts, measure) {
  const byDtype = amounts[measure];
  const whole = sum(step.total[measure]);
  const dtypes = Object.keys(step.dtypes).filter((dtype) => byDtype[dtype]);
  const title = dtypes.map((dtype) => `${dtype}: ${figure(measure, byDtype[dtype])}, ${percent(byDtype[dtype] / whole)} of the step's`).join("\n");
  const parts = dtypes.map((dtype) => h("i", { class: tone(step, dtype), "data-dtype": dtype, style: `width:${(100 * byDtype[dtype]) / whole}%` }));
  return h("td", { "data-measure": measure, title },
    dtypes.length > 0 && h("div", { class: "amount" }, h("span", {}, figure(measure, sum(byDtype))), h("span", { class: "meter" }, parts)));
}

/**
 * @param {unknown} _stage The costs are those of the eager stage, whichever is on show.
 * @param {App} app
 */
export function costView(_stage, app) {
  const { wishes } = app;
  const bar = h("div", {});
  const holder = h("div", { class: "scroller cost", tabindex: 0, "aria-label": "Costs" });

  /** @param {Reason} reason */
  function drawReason({ topic, claim, detail, node }) {
    const show = node && app.stageOf(node) && h("button", { class: "reference", onclick: () => app.select(node) }, "Show the op");
    return [h("dt", { class: "muted" }, topic), h("dd", {}, h("b", {}, claim), " ", prose(detail), " ", show)];
  }

  /**
   * @param {StepCost} step
   * @param {Item} item
   * @param {number} depth
   */
  function drawItem(step, item, depth) {
    const { label, node, place, code, modules } = item;
    const onclick = () => {
      if (!node) {
        item.isOpen = !item.isOpen;
        draw(step);
      } else if (app.stageOf(node)) app.select(node);
    };
    const within = wishes.costBy !== "modules" && modules.length > 0 && `${modules[0].split(".").slice(-2).join(".")}${modules.length > 1 ? ` +${modules.length - 1}` : ""}`;
    const name = h("button", { class: "item", "aria-expanded": !node && String(item.isOpen), title: [place, code, ...modules].join("\n"), style: `padding-left:${depth * 14}px` },
      h("b", {}, !node && (item.isOpen ? "▾ " : "▸ "), label), " ", h("span", { class: "name" }, within), " ", h("span", { class: "muted" }, place.split("/").at(-1)));
    return h("tr", { class: classes(node === app.get("selected") && "here"), onclick },
      h("td", {}, name), COLUMNS.map(([measure]) => cell(step, item.amounts, measure)));
  }

  /**
   * The rows of these items and of all that is open within them, the largest first.
   * @param {StepCost} step
   * @param {Item[]} items
   * @param {Measure} order
   * @param {number} depth
   * @returns {HTMLElement[]}
   */
  function drawItems(step, items, order, depth) {
    /** @param {Item} item */
    const size = (item) => sum(item.amounts[order]);
    const sorted = [...items].sort((a, b) => size(b) - size(a) || sum(b.amounts.written) - sum(a.amounts.written));
    const rows = sorted.slice(0, MOST_ROWS).flatMap((item) => {
      item.isOpen ??= size(item) >= OPEN_FROM * sum(step.total[order]);
      return [drawItem(step, item, depth), ...(item.isOpen ? drawItems(step, item.parts, order, depth + 1) : [])];
    });
    const left = sorted.length - MOST_ROWS;
    return left > 0 ? [...rows, h("tr", {}, h("td", { class: "muted" }, `and ${left} smaller ones`))] : rows;
  }

  /** @param {StepCost} step */
  function draw(step) {
    const by = wishes.costBy ?? "lines";
    const order = wishes.costOrder ?? (sum(step.total.flops) ? "flops" : "written");
    /** @param {App["wishes"]} changes */
    const choose = (changes) => {
      Object.assign(wishes, changes);
      draw(step);
    };
    const titles = COLUMNS.map(([measure, text, title]) => h("th", { "aria-sort": measure === order && "descending" },
      h("button", { title, onclick: () => choose({ costOrder: measure }) }, text, measure === order && " ↓")));
    const grouping = segments("Grouping", by, [["lines", "By line"], ["modules", "By module"]], (/** @type {typeof by} */ costBy) => choose({ costBy }));
    const legend = Object.keys(step.dtypes).map((dtype) => pill(step, dtype));
    refill(bar, heading(step.headline, "Counted from the shapes in the eager stage, forward and backward together · no time was measured"));
    refill(holder,
      h("dl", {}, step.reasons.map(drawReason)),
      h("table", {},
        h("thead", {}, h("tr", {}, h("th", {}, grouping), titles)),
        h("tbody", {},
          h("tr", { class: "whole" }, h("td", {}, h("div", { class: "controls" }, h("b", {}, "The whole step"), legend)), COLUMNS.map(([measure]) => cell(step, step.total, measure))),
          drawItems(step, step[by], order, 0))),
      step.limits.map((sentence) => h("p", { class: "muted" }, sentence)));
  }

  return { element: h("div", { class: "view" }, bar, holder), refresh: async () => draw(await app.load("cost/eager")) };
}

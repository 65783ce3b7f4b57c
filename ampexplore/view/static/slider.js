// @ts-check
// The slider of a plan's tolerance. Its figure is always that of the plan on show.
import { h } from "./dom.js";

const PAUSE = 400; // Milliseconds. Each press of an arrow key is a move of its own, and only the last one counts.

/**
 * What outlasts one slider, since each new plan is drawn with a new one.
 * @typedef {object} Planning
 * @property {number | null} asked The latest tolerance that was chosen and is not yet in force.
 * @property {boolean} isRunning
 * @property {ReturnType<typeof setTimeout>} [timer]
 * @property {HTMLInputElement} [slider]
 * @property {() => void} [show]
 */

/**
 * The part of the explorer that the slider uses. The kernel has a `notice` if its work was stopped or has failed.
 * @typedef {object} App
 * @property {{tolerance: number}} head
 * @property {{work: (name: string, settings: object) => Promise<void>, notice: object | null}} kernel
 * @property {Planning} [planning]
 */

/**
 * Plans for the tolerance that was asked for, and then for any that was chosen meanwhile.
 * @param {App} app
 * @param {Planning} planning
 */
async function plan({ kernel }, planning) {
  if (planning.isRunning) return;
  planning.isRunning = true;
  while (planning.asked !== null) {
    const tolerance = planning.asked;
    await kernel.work("plan", { tolerance });
    if (planning.asked === tolerance || kernel.notice) planning.asked = null;
  }
  planning.isRunning = false;
  planning.show?.();
}

/**
 * It spans a factor of ten to each side. `refocus` gives it the keyboard, if the slider before it had that.
 * @param {App} app
 */
export function toleranceSlider(app) {
  const planning = (app.planning ??= { asked: null, isRunning: false });
  const inForce = app.head.tolerance;
  const hadFocus = planning.slider?.matches(":focus");
  const chosen = () => Number((inForce * 10 ** slider.valueAsNumber).toPrecision(2));
  const next = h("span", { class: "muted" });

  function show() {
    slider.valueAsNumber = Math.log10((planning.asked ?? inForce) / inForce);
    next.textContent = planning.asked === null ? "" : `planning for ${planning.asked}…`;
  }

  function oninput() {
    next.textContent = `let go to plan for ${chosen()}`;
  }

  function onchange() {
    planning.asked = chosen();
    show();
    clearTimeout(planning.timer);
    planning.timer = setTimeout(() => plan(app, planning), PAUSE);
  }

  /** @type {HTMLInputElement} */
  const slider = h("input", { type: "range", min: -1, max: 1, step: 0.05, "aria-label": "Tolerance", oninput, onchange });
  Object.assign(planning, { slider, show });
  show();
  return {
    element: h("p", { class: "controls" }, "Tolerance", h("output", {}, h("b", {}, String(inForce))), slider, next),
    refocus: () => hadFocus && slider.focus({ preventScroll: true }),
  };
}

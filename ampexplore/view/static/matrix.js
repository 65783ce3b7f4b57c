// The matrix of an op's check, which Python has drawn. A click on a cell picks its condition.

/**
 * Calls `pick` with the condition of each cell that is clicked, and marks that cell.
 * @param {HTMLElement} element
 * @param {(condition: string) => void} pick
 */
function listen(element, pick) {
  const buttons = [...element.querySelectorAll("button")];
  for (const button of buttons) {
    button.addEventListener("click", () => {
      for (const other of buttons) other.setAttribute("aria-pressed", String(other === button));
      pick(button.dataset.condition ?? "");
    });
  }
}

/**
 * In a notebook, the kernel answers a click by showing the explorer below. The page follows it until the user takes over.
 * @param {{model: {get: (name: string) => string, send: (message: object) => void}, el: HTMLElement}} widget
 */
export function renderWidget({ model, el }) {
  el.innerHTML = model.get("_markup");
  // The explorer is the last part of the box, and comes once the kernel has captured its run.
  const growth = new ResizeObserver(() => el.parentElement?.lastElementChild?.scrollIntoView({ block: "nearest" }));
  listen(el, (condition) => {
    model.send({ condition });
    if (el.parentElement) growth.observe(el.parentElement);
  });
  for (const event of ["wheel", "pointerdown", "keydown"]) addEventListener(event, stopFollowing);

  function stopFollowing() {
    growth.disconnect();
  }

  return () => {
    stopFollowing();
    for (const event of ["wheel", "pointerdown", "keydown"]) removeEventListener(event, stopFollowing);
  };
}

/**
 * In a report, the page holds what the explorer shows for each condition.
 * @param {(widget: {model: object, el: HTMLElement}) => () => void} renderExplorer
 */
export function startReport(renderExplorer) {
  const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
  const states = JSON.parse(byId("state").textContent ?? "{}");
  const el = byId("explorer");
  let close = () => {};
  listen(byId("check"), (condition) => {
    close();
    close = () => {};
    const state = states[condition];
    el.replaceChildren(typeof state === "string" ? state : "");
    if (typeof state !== "string") {
      const model = { get: (name) => state[name], set: (name, value) => { state[name] = value; }, on() {}, off() {} };
      close = renderExplorer({ model, el });
    }
    el.scrollIntoView();
  });
}

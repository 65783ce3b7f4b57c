// A scrolling list of rows of one height, of which only those in the window exist.
import { h } from "./dom.js";

const ROW = 22;
const SPARE = 12;

/** `draw(item)` gives a row's element. `pick(item)` selects it, and is false where it cannot be. */
export function virtualList(label, draw, pick, header) {
  const slice = h("div", { class: "slice" });
  const canvas = h("div", { class: "rows" }, slice);
  const element = h("div", { class: "scroller list", tabindex: 0, "aria-label": label, onscroll: paint, onkeydown: move }, header, canvas);
  let items = [];
  let chosen = -1;

  function paint() {
    const from = Math.max(0, Math.floor(element.scrollTop / ROW) - SPARE);
    const rows = items.slice(from, from + Math.ceil(element.clientHeight / ROW) + 2 * SPARE).map((item, at) => {
      const row = draw(item);
      row.classList.toggle("here", from + at === chosen);
      row.onclick = () => pick(item);
      return row;
    });
    slice.style.paddingTop = `${from * ROW}px`;
    slice.replaceChildren(...rows);
  }

  function move(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    for (let at = chosen + step; items[at] !== undefined && pick(items[at]) === false;) at += step;
  }

  function scrollTo(at) {
    const { scrollTop, clientHeight } = element;
    if (at >= 0 && (at * ROW < scrollTop || (at + 2) * ROW > scrollTop + clientHeight)) element.scrollTop = at * ROW - clientHeight / 3;
    paint();
  }

  function show(all, chosenAt) {
    [items, chosen] = [all, chosenAt];
    canvas.style.height = `${items.length * ROW}px`;
    scrollTo(chosen);
  }

  return { element, show, scrollTo, paint };
}

// Builds elements. Text only ever goes in as text nodes, so users' names and messages stay text.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value === undefined || value === null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(4)) if (child || child === 0) element.append(child);
  return element;
}

export function h(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function s(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function classes(...names) {
  return names.filter(Boolean).join(" ");
}

/** The class that sets `--c` to a dtype's colour. */
export function tone(stage, dtype) {
  return dtype ? `t-${stage.dtypes[dtype].family}` : "t-none";
}

export function pill(stage, dtype) {
  return dtype && h("span", { class: `pill ${tone(stage, dtype)}`, title: dtype }, stage.dtypes[dtype].short);
}

export function plural(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function titled(word) {
  return word[0].toUpperCase() + word.slice(1);
}

export function number(value) {
  const size = Math.abs(value);
  if (size >= 1e6 || (size && size < 1e-3)) return value.toExponential(2).replace(/\.?0*e\+?/, "e");
  return value.toLocaleString("en", size >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
}

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${number(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function percent(share) {
  return Math.abs(share) < 0.001 ? "<0.1%" : `${number(Math.round(share * 1000) / 10)}%`;
}

export function clipped(text, length) {
  const letters = [...text];
  return letters.length > length ? `${letters.slice(0, Math.max(length - 1, 0)).join("")}…` : text;
}

export function clamp(value, least, most) {
  return Math.max(least, Math.min(value, most));
}

const FOCUSABLE = "button, select, input, summary, [tabindex]";

/** Replaces the children. Whoever is using the keyboard stays at the same place among them. */
export function refill(parent, ...children) {
  const at = [...parent.querySelectorAll(FOCUSABLE)].indexOf(parent.getRootNode().activeElement);
  parent.replaceChildren(...children.flat(3).filter(Boolean));
  parent.querySelectorAll(FOCUSABLE)[at]?.focus({ preventScroll: true });
}

/**
 * Like `refill`, but what looks the same stays, since a click is lost if its button goes between press and release.
 * So the listeners of an element may depend only on its text and attributes.
 */
export function amend(parent, ...children) {
  const [old, fresh] = [[...parent.childNodes], children.flat(3).filter(Boolean)];
  old.slice(fresh.length).forEach((node) => node.remove());
  fresh.forEach((node, at) => {
    if (!old[at]) parent.append(node);
    else if (old[at].nodeName !== node.nodeName || node.nodeType === Node.TEXT_NODE) old[at].replaceWith(node);
    else if (old[at].isEqualNode(node)) return;
    else if (!node.matches("button, select") && old[at].cloneNode().isEqualNode(node.cloneNode())) amend(old[at], ...node.childNodes);
    else {
      const hadFocus = old[at].matches(":focus");
      old[at].replaceWith(node);
      if (hadFocus) node.focus({ preventScroll: true });
    }
  });
}

/** When the focused element is removed or disabled, the keyboard stays in `frame`: in JupyterLab, "d d" deletes a cell. */
export function keepFocus(frame) {
  let focused = null;
  const isLost = (element) => !element.isConnected || element.matches(":disabled");
  frame.addEventListener("focusin", (event) => { focused = event.target; });
  frame.addEventListener("focusout", ({ target }) => setTimeout(() => {
    if (focused === target && frame.getRootNode().activeElement !== target) focused = null;
  }));
  new MutationObserver(() => {
    if (focused && isLost(focused)) frame.focus({ preventScroll: true });
  }).observe(frame, { childList: true, subtree: true });
}

/** `options` are [value, text, disabled]. */
export function menu(label, value, options, onchange) {
  return h("select", { "aria-label": label, title: label, onchange: (event) => onchange(event.target.value) },
    options.map(([name, text, disabled]) => h("option", { value: name, selected: name === value && "", disabled: disabled && "" }, text)));
}

/** `options` are [value, text]. */
export function segments(label, value, options, onpick) {
  return h("div", { class: "segments", role: "group", "aria-label": label }, options.map(([name, text]) =>
    h("button", { "aria-pressed": String(name === value), onclick: () => onpick(name) }, text)));
}

export function heading(title, subtitle, ...controls) {
  return h("div", { class: "bar" },
    h("div", { class: "titles" }, h("h2", {}, title), h("p", { class: "muted" }, subtitle)),
    h("div", { class: "controls" }, controls));
}

export function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function copyButton(text) {
  async function onclick({ currentTarget: button }) {
    const put = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
      event.stopPropagation();
    };
    // `navigator.clipboard` is missing on a plain HTTP server, and refuses within a frame.
    addEventListener("copy", put, true);
    const isDone = document.execCommand("copy") || await navigator.clipboard?.writeText(text).then(() => true, () => false);
    removeEventListener("copy", put, true);
    button.textContent = isDone ? "Copied" : "Not copied";
    setTimeout(() => { button.textContent = "Copy"; }, 2000);
  }
  return h("button", { class: "action copy", onclick }, "Copy");
}

/** Code or a diff, with a button that copies it exactly. */
export function codeBlock(text) {
  const isDiff = /^--- .*\n\+\+\+ /m.test(text);
  const kind = (line) => isDiff && (/^(--- |\+\+\+ |@@ )/.test(line) ? "muted" : { "+": "added", "-": "removed" }[line[0]]);
  const lines = text.split(/(?<=\n)/).map((line) => h("span", { class: kind(line) }, breakable(line, /(?<=\()/)));
  return h("div", { class: "snippet" }, copyButton(text), h("pre", { class: "code" }, lines));
}

/** Text that may wrap wherever `places` matches, so that it need not break within a word. */
export function breakable(text, places) {
  return text.split(places).flatMap((piece) => [h("wbr", {}), piece]).slice(1);
}

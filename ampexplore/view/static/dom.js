// Builds elements. Text only ever goes in as text nodes, so users' names and messages stay text.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value === undefined || value === null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(3).filter((child) => child || child === 0));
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

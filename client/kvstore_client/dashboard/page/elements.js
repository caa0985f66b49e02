// The one way in which this page makes elements, and the small ones that several parts use.

import { count, visible } from "./format.js";

// `selector` is a tag and its classes, such as "p.note". Strings become text nodes, so nothing is ever markup.
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.classList.add(...classes);
  made.append(...children.flat(Infinity).filter(Boolean));
  return made;
}

export function withAttributes(made, attributes) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// An update keeps the element that has this key, wherever it moves in its list.
export const keyed = (key, made) => withAttributes(made, { "data-key": key });

export const note = (...text) => element("p.note", text);

export const command = (text) => element("code.command", text);

// Text that came from a user. Right-to-left words in it cannot move what stands beside them.
export const words = (text) => element("bdi", visible(text));

// A line of short facts, which wraps between them and never inside one.
export const facts = (...each) => element("p.facts", each.filter(Boolean).map((fact) => element("span", fact)));

export const gauge = (label, value, max) => withAttributes(element("progress"), { max: max || 1, value, "aria-label": label });

// A click calls the action of that name with `value`. One that is off keeps its place and can hold the focus.
export function button(label, action, value, { isOff = false, about = "" } = {}) {
  const attributes = { "data-action": action, "data-value": JSON.stringify(value), "aria-disabled": isOff };
  return withAttributes(element("button", label), about ? { ...attributes, "aria-label": `${label} ${about}` } : attributes);
}

// Pin and Unpin are two buttons, so that pressing one twice never undoes it.
export function storeButtons(target, about, { canUnpin = true } = {}) {
  return element(
    "p.buttons",
    button("Pin", "pin", target, { about }),
    button("Unpin", "unpin", target, { about, isOff: !canUnpin }),
    button("Evict", "evict", target, { about }),
  );
}

export function pager(action, { offset, limit, matching }) {
  if (!matching) return [];
  const last = Math.floor((matching - 1) / limit) * limit;
  const [previous, next] = [Math.max(offset - limit, 0), Math.min(offset + limit, last)];
  const to = (label, start) => button(label, action, start, { isOff: start === offset });
  return [
    element("p.note", `${count(offset + 1)}–${count(Math.min(offset + limit, matching))} of ${count(matching)}`),
    last && element("p.buttons", to("First", 0), to("Previous", previous), to("Next", next), to("Last", last)),
  ];
}

"use strict";
// Makes and updates elements. Whatever comes from the daemon enters the page as text, never as markup.

const byId = (id) => document.getElementById(id);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

function filled(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) if (value) made.setAttribute(name, value);
  made.append(...children.filter((child) => child !== ""));
  return made;
}

// A string in place of the attributes is the class.
const element = (tag, attributes, ...children) =>
  filled(document.createElement(tag), typeof attributes === "string" ? { class: attributes } : attributes, children);
const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const named = (text) => element("bdi", "", text);
const badges = (words) => element("span", "badges", ...words.map((word) => element("span", "badge bad", word.replace("_", " "))));

// A button names its action, since `update` keeps old elements and would lose a listener on a new one.
const actions = {};
const button = (label, action, argument = "", className = "") =>
  element("button", { type: "button", class: className, "data-action": action, "data-argument": argument }, label);
addEventListener("click", ({ target }) => {
  const pressed = target.closest("[data-action]");
  if (pressed) actions[pressed.dataset.action](pressed.dataset.argument ?? "");
});

// Reading the selection makes the browser lay out the page, so an update reads it once and not for each changed cell.
function selectedRange() {
  const selection = getSelection();
  return selection.isCollapsed ? null : selection.getRangeAt(0);
}

// This gives the parent these children. It keeps the nodes that are there, and with them the selection and the focus.
function update(parent, children, range = selectedRange()) {
  const isInUse = (node) => range?.intersectsNode(node) || node.contains(document.activeElement);
  const keyOf = (node, index) => `${node.nodeName} ${node.dataset?.key ?? index}`;
  const old = new Map([...parent.childNodes].map((node, index) => [keyOf(node, index), node]));
  const wanted = children.filter((child) => child !== "").map((child, index) => {
    const made = typeof child === "string" ? new Text(child) : child, kept = old.get(keyOf(made, index));
    if (!kept) return made;
    old.delete(keyOf(made, index));
    if (kept instanceof Text) {
      if (kept.data !== made.data && !range?.intersectsNode(kept)) kept.data = made.data;
    } else if (!kept.isEqualNode(made)) {
      for (const name of kept.getAttributeNames()) if (!made.hasAttribute(name)) kept.removeAttribute(name);
      for (const { name, value } of made.attributes) if (kept.getAttribute(name) !== value) kept.setAttribute(name, value);
      update(kept, [...made.childNodes], range);
    }
    return kept;
  });
  for (const node of old.values()) node.remove();
  let next = null;
  for (const node of wanted.reverse()) {
    if (node.parentNode !== parent || (node.nextSibling !== next && !isInUse(node))) parent.insertBefore(node, next);
    next = node;
  }
}

function tile(label, value, note = "", { share = null, bad = false } = {}) {
  const gauge = share === null ? "" : element("progress", { value: String(share), "aria-label": `${label} in use` });
  return element("div", bad ? "tile bad" : "tile", element("small", "", label), element("b", "", value), element("small", "", note), gauge);
}

const perSecond = (rate) => (rate === null ? "–" : rate > 0 && rate < 10 ? rate.toFixed(1) : whole.format(rate));
const counted = (count, noun) => `${whole.format(count)} ${noun}${count === 1 ? "" : "s"}`;

function size(bytes) {
  const step = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** step).toFixed(step ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][step]}`;
}

function span(seconds) {
  const s = Math.round(seconds), m = Math.floor(s / 60), h = Math.floor(m / 60);
  if (h >= 24) return `${Math.floor(h / 24)}d ${h % 24}h`;
  return h ? `${h}h ${m % 60}m` : m ? `${m}m ${s % 60}s` : `${s}s`;
}

const ago = (time) => (time ? `${span(Math.max(0, Date.now() - Date.parse(time)) / 1000)} ago` : "–");

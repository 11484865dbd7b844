// Nothing is ever parsed as markup, which is how users' text stays text.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const dataOf = (holder) => JSON.parse(holder.querySelector("script").textContent);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const element = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

function button(text, onClick) {
  const node = element("button", { type: "button" }, text);
  node.addEventListener("click", onClick);
  return node;
}

function chooser(label, names, onChange) {
  const node = element("select", { "aria-label": label }, ...names.map((name) => new Option(name, name)));
  node.addEventListener("change", onChange);
  return node;
}

const commandBox = (text) =>
  element("div", { class: "command" }, element("code", {}, text), element("button", { class: "copy" }, "Copy"));

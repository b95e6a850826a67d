// What every view shares. It is put in front of each view's own script.

/** An HTML or SVG element. Children that are strings become text nodes, so they are never markup. */
function element(tag, attributes = {}, ...children) {
  const node = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  setAttributes(node, attributes);
  node.append(...children);
  return node;
}

function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/** Send `values` to the kernel as the model's traits. */
function commit(model, values) {
  for (const [name, value] of Object.entries(values)) model.set(name, value);
  model.save_changes();
}

/** Let `node` take the focus and handle the keys in `actions`, which Lab would use to move between cells. */
function onKeys(node, actions) {
  setAttributes(node, { tabindex: 0, "data-lm-suppress-shortcuts": true });
  node.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.target.matches("input, select, textarea")) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key](event);
  });
}

/** A tip that follows the pointer, and keeps inside `host`, which must be positioned. */
function makeTooltip(host) {
  const tip = element("div", { class: "nbkit-tip", hidden: "" });
  host.append(tip);
  return {
    show(event, title, text) {
      tip.replaceChildren(element("b", {}, title), element("div", {}, text));
      tip.hidden = false;
      const box = host.getBoundingClientRect();
      const [x, y] = [event.clientX - box.left, event.clientY - box.top];
      const left = x + 14 + tip.offsetWidth < box.width ? x + 14 : x - 14 - tip.offsetWidth;
      const top = y + 14 + tip.offsetHeight < box.height ? y + 14 : y - 14 - tip.offsetHeight;
      tip.style.transform = `translate(${Math.max(left, 0)}px, ${Math.max(top, 0)}px)`;
    },
    hide() {
      tip.hidden = true;
    },
  };
}

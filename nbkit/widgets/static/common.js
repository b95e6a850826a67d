// What every view shares.

/** An HTML or SVG element. Children that are strings become text nodes, so they are never markup. */
export function element(tag, attributes = {}, ...children) {
  const node = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  setAttributes(node, attributes);
  node.append(...children);
  return node;
}

export function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
}

/** Touches the page only if the text is new. */
export function setText(node, text) {
  if (!node.firstChild) node.append(text);
  else if (node.firstChild.data !== text) node.firstChild.data = text;
}

export function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/** Send `values` to the kernel as the model's traits. */
export function commit(model, values) {
  for (const [name, value] of Object.entries(values)) model.set(name, value);
  model.save_changes();
}

/** Let `node` take the focus and handle the keys in `actions`, which Lab would use to move between cells. */
export function onKeys(node, actions) {
  node.tabIndex = 0;
  node.addEventListener("keydown", (event) => {
    // A stray letter must not cut or convert the cell, but Ctrl+S should still save the notebook.
    node.toggleAttribute("data-lm-suppress-shortcuts", !event.ctrlKey && !event.metaKey);
    if (!Object.hasOwn(actions, event.key) || event.target.matches("input, select, textarea")) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key](event);
  });
}

/** A tip that follows the pointer, and keeps inside `host`, which must be positioned. */
export function makeTooltip(host) {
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

/** `view`, drawn only once its model has the kernel's state. */
export function caughtUp(view) {
  return {
    async render(context) {
      const { model } = context;
      const real = await model.widget_manager?.get_model(model.get("_id"));
      if (real?.comm_live) await real._handle_comm_msg({ content: { data: {} } }).catch(() => listenAgain(real));
      await real?.state_change;
      return view.render(context);
    },
  };
}

/**
 * If a module takes over 2 s to load, as on a busy machine, anywidget refuses all of the kernel's messages
 * from then on. Such a model is given ipywidgets' own handler, and asks for what it has missed.
 */
function listenAgain(model) {
  const { _handle_comm_msg } = Object.getPrototypeOf(model.constructor).prototype;
  model.comm.on_msg(_handle_comm_msg.bind(model));
  return new Promise((done) => {
    const status = ({ content }) => content.execution_state === "idle" && done();
    model.comm.send({ method: "request_state" }, { iopub: { status } });
  });
}

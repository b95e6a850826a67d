// Text, with a button that copies it.

import { element } from "./common.js";

function render({ model, el }) {
  const text = element("div", { class: "nbkit-text" });
  const button = element("button", { class: "jupyter-button" });
  el.append(element("div", { class: "nbkit-copy-box" }, text, button));

  function show() {
    text.textContent = model.get("text");
    button.textContent = "Copy";
    button.disabled = !model.get("text");
  }

  button.addEventListener("click", () => {
    // navigator.clipboard is absent where Lab is served over plain HTTP, as on many clusters.
    getSelection().selectAllChildren(text);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  });
  model.on("change:text", show);
  show();
}

export default { render };

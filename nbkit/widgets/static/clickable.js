// HTML that the kernel has escaped. A click or Enter on anything with `data-choice` tells the kernel which.

import { commit, onKeys } from "./common.js";

function render({ model, el }) {
  const show = () => (el.innerHTML = model.get("value"));
  const choose = (event) => {
    const chosen = event.target.closest("[data-choice]");
    const isSelectingText = event.type === "click" && !document.getSelection().isCollapsed;
    // The time makes a second click on the same thing a change too.
    if (chosen && !isSelectingText) commit(model, { clicked: { choice: chosen.dataset.choice, at: Date.now() } });
  };
  // The last two keep Lab from typesetting what lies between dollar signs.
  el.classList.add("nbkit-clickable", "tex2jax_ignore", "mathjax_ignore");
  el.addEventListener("click", choose);
  onKeys(el, { Enter: choose });
  el.tabIndex = -1;
  model.on("change:value", show);
  show();
}

export default { render };

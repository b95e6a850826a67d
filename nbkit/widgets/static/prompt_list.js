// One page of a long list of prompts. Moving past either end of it asks the kernel for the next.

import { clamp, commit, element, onKeys } from "./common.js";

function drawRow({ place, tokens, isOver, isKept, problem, text }) {
  return element(
    "div",
    { class: isKept ? "nbkit-prompt-row" : "nbkit-prompt-row nbkit-left-out", role: "option" },
    element(
      "div",
      { class: "nbkit-prompt-facts" },
      element("b", { title: place }, place),
      element("span", { class: "nbkit-prompt-problem" }, problem),
      element("span", { class: isOver ? "nbkit-over" : "nbkit-muted" }, tokens),
    ),
    element("div", { class: "nbkit-muted" }, text),
  );
}

function render({ model, el }) {
  const list = element("div", { class: "nbkit-prompt-rows", role: "listbox" });
  el.classList.add("nbkit-prompt-list");
  el.append(list);

  const page = () => model.get("_page");
  const open = (position) => commit(model, { position: clamp(position, 1, Math.max(page().total, 1)) });
  const step = (by) => open(model.get("position") + by);

  function showPage() {
    const { rows, first } = page();
    list.replaceChildren(...rows.map(drawRow));
    [...list.children].forEach((row, i) => row.addEventListener("click", () => open(first + i)));
    showPosition();
  }

  function showPosition() {
    const at = model.get("position") - page().first;
    [...list.children].forEach((row, i) => row.setAttribute("aria-selected", i === at));
    const row = list.children[at];
    if (!row) return;
    // Not scrollIntoView, which would move the notebook too.
    list.scrollTop = clamp(list.scrollTop, row.offsetTop + row.offsetHeight - list.clientHeight, row.offsetTop);
  }

  onKeys(list, {
    ArrowUp: () => step(-1),
    ArrowDown: () => step(1),
    PageUp: () => step(-page().size),
    PageDown: () => step(page().size),
    Home: () => open(1),
    End: () => open(page().total),
  });
  model.on("change:_page", showPage);
  model.on("change:position", showPosition);
  showPage();
}

export default { render };

// One page of a long list of prompts. Moving past either end of it asks the kernel for the next.

function drawRow({ place, tokens, isOver, problem, text }) {
  return element(
    "div",
    { class: "nbkit-prompt-row", role: "option" },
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
  const count = element("span", { class: "nbkit-muted" });
  const earlier = element("button", { title: "Earlier rows" }, "‹");
  const later = element("button", { title: "Later rows" }, "›");
  el.classList.add("nbkit-prompt-list");
  el.append(list, element("div", { class: "nbkit-prompt-pages" }, earlier, count, later));

  const page = () => model.get("_page");
  const open = (position) => commit(model, { position: clamp(position, 1, Math.max(page().total, 1)) });
  const step = (by) => open(model.get("position") + by);

  function showPage() {
    const { rows, first, total } = page();
    const last = first + rows.length - 1;
    list.replaceChildren(...rows.map(drawRow));
    [...list.children].forEach((row, i) => row.addEventListener("click", () => open(first + i)));
    const [from, to, all] = [first, last, total].map((number) => number.toLocaleString("en"));
    count.textContent = total ? `${from} to ${to} of ${all}` : "No rows";
    earlier.disabled = first === 1;
    later.disabled = last >= total;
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

  earlier.addEventListener("click", () => open(page().first - page().size));
  later.addEventListener("click", () => open(page().first + page().size));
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

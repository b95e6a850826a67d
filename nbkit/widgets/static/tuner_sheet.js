// A scrolling table of names and numbers, sorted by a click on a heading.

import { element, setText } from "./common.js";

const LONG_NAME = 20;
const WIDEST_NAME = 32;

/** What long names all begin and end with, in whole words, as "train_the_pile_". It is said only once. */
function sharedEnds(names) {
  if (names.length < 2 || names.every((name) => name.length <= LONG_NAME)) return ["", ""];
  const words = names[0].split(/([_/. -])/);
  const isShared = (start, end) => names.every(
    (name) => name.startsWith(start) && name.endsWith(end) && name.length > start.length + end.length,
  );
  const starts = words.map((_, at) => words.slice(0, at).join("")).filter((_, at) => at % 2 === 0);
  const ends = words.map((_, at) => words.slice(at).join("")).filter((_, at) => at % 2 === 1);
  const start = starts.findLast((each) => isShared(each, "")) ?? "";
  return [start, ends.find((each) => isShared(start, each)) ?? ""];
}

/** An interval, whose ends are from -1 to 1, drawn before the cell's text. */
function showSpan(cell, ends) {
  const span = cell.children[0] ?? cell.appendChild(element("i", { class: "nbkit-span" }));
  span.toggleAttribute("hidden", !ends);
  if (ends) span.style.cssText = `--low: ${ends[0]}; --high: ${ends[1]}`;
}

/**
 * `rows` are where a caller may put controls, after the name. Numbers follow them.
 * The rows keep their places until `arrange`, so that none moves from under the hand.
 */
export function makeSheet(noun, names, footing, isWanted = () => true, onSight = () => {}) {
  const [start, end] = sharedEnds(names);
  const labels = names.map((name) => name.slice(start.length, name.length - end.length));
  const line = (...cells) => element("div", { class: "nbkit-line", role: "row" }, ...cells);
  const nameCell = (text, title = "") => element("div", { class: "nbkit-label", role: "cell", title }, text);
  const rows = names.map((name, at) => line(nameCell(labels[at], name)));
  const [head, foot] = [line(), line(nameCell(footing))];
  const body = element("div", { role: "rowgroup" }, ...rows);
  const nothing = element("div", { class: "nbkit-nothing nbkit-muted", hidden: "" }, `No ${noun} matches.`);
  const node = element("div", { class: "nbkit-sheet", role: "table" }, head, body, nothing, foot);
  const widest = Math.max(footing.length, ...labels.map((label) => label.length));
  node.style.setProperty("--name-length", Math.min(widest, WIDEST_NAME));
  let columns = [];
  let cells = []; // by column: the heading, a cell a row, and the total
  let sorting = null;

  // Laying out a hundred rows takes longer than a frame, so a drag updates only those in sight.
  const watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting, boundingClientRect } of entries) {
      target.classList.toggle("nbkit-unseen", !isIntersecting);
      // Its height during a drag, when its contents no longer decide that.
      if (isIntersecting) target.style.containIntrinsicHeight = `auto ${boundingClientRect.height}px`;
    }
    onSight();
  });
  for (const row of rows) watcher.observe(row);
  const isInSight = (at) => !rows[at]?.classList.contains("nbkit-unseen");

  /** A click sorts by `values()`, a second the other way, and a third restores the order. */
  function heading(title, hint, className, values, first = "descending") {
    const attributes = { class: className, role: "columnheader", title: hint };
    const button = element("button", attributes, title);
    button.addEventListener("click", () => {
      const previous = button.getAttribute("aria-sort");
      const second = first === "descending" ? "ascending" : "descending";
      const order = previous === null ? first : previous === first && second;
      sorting?.button.removeAttribute("aria-sort");
      sorting = order ? { button, values, sign: order === "ascending" ? 1 : -1 } : null;
      if (order) button.setAttribute("aria-sort", order);
      arrange();
      node.scrollTop = 0;
    });
    head.append(button);
    return button;
  }

  function arrange() {
    const order = [...names.keys()].filter(isWanted);
    if (sorting?.button.isConnected) {
      const values = sorting.values();
      const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
      order.sort((a, b) => sorting.sign * compare(values[a], values[b]));
    }
    const isInPlace = order.length === body.children.length && order.every((at, place) => body.children[place] === rows[at]);
    if (!isInPlace) {
      const focused = body.contains(document.activeElement) ? document.activeElement : null;
      body.replaceChildren(...order.map((at) => rows[at]));
      // Moving a row drops the focus, and the keys would then go to the notebook.
      if (focused) (focused.isConnected ? focused : node.closest("[tabindex]")).focus({ preventScroll: true });
    }
    nothing.hidden = order.length > 0;
  }

  function addColumn({ title, hint }, index) {
    const numbers = [...rows, foot].map((row) => row.appendChild(element("div", { class: "nbkit-number", role: "cell" })));
    const top = heading(title, hint, "nbkit-number", () => columns[index].values);
    for (const cell of [top, ...numbers]) cell.dataset.column = title;
    return { top, numbers };
  }

  function show(newColumns, onlyInSight = false) {
    const titles = (each) => each.map(({ title }) => title).join();
    if (titles(newColumns) !== titles(columns)) {
      for (const { top, numbers } of cells) for (const cell of [top, ...numbers]) cell.remove();
      cells = newColumns.map(addColumn);
    }
    columns = newColumns;
    columns.forEach(({ texts, tones, spans }, index) => {
      cells[index].numbers.forEach((cell, at) => {
        if (onlyInSight && !isInSight(at)) return;
        const tone = tones[at] ?? "";
        setText(cell, texts[at]);
        if (cell.dataset.tone !== tone) cell.dataset.tone = tone;
        if (spans) showSpan(cell, spans[at]);
      });
    });
  }

  heading(noun, "Sort by name", "nbkit-label", () => names, "ascending");
  const caption = start || end ? `In full: ${start}…${end}` : "";
  return { node, rows, foot, caption, heading, arrange, show, isInSight };
}

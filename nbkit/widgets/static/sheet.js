// A sheet of grids. plots/grids.py says what a block and a tile are; here they are fitted and pointed at.

import { clamp, commit, element, makeTooltip, onKeys } from "./common.js";

const ENLARGED = { width: 0.92, height: 0.78, cell: 96 }; // shares of the window, and the largest cell

/** A tile with cells of `cell` pixels, in a slot at least `slot` wide. */
function drawTile(tile, scene, slot, cell) {
  const grid = element("div", { class: "nbkit-grid" });
  grid.innerHTML = tile.svg; // nbkit's own markup, with none of the user's text
  grid.classList.toggle("nbkit-unruled", cell < scene.ruled);
  Object.assign(grid.style, { width: `${tile.width * cell}px`, height: `${tile.height * cell}px` });
  const mark = element("div", { class: "nbkit-cell-mark", hidden: "" });
  Object.assign(mark.style, { width: `${cell}px`, height: `${cell}px` });
  grid.append(mark);
  const caption = element("div", { class: `nbkit-caption nbkit-is-${tile.tone}`, title: tile.caption }, tile.caption);
  const node = element("div", { class: "nbkit-tile" }, caption, grid);
  node.style.width = `${Math.max(slot, tile.width * cell + scene.gap)}px`;
  return { ...tile, node, grid, mark, cell };
}

/** Each tile gets its share of `room`, and the largest whole cell that fits in that. */
function drawBlock(block, scene, room) {
  const inner = Math.floor(block.share * room) - 2 * scene.margin;
  const title = element("div", { class: "nbkit-block-title", title: block.title }, block.title);
  const node = element("div", { class: `nbkit-block nbkit-is-${block.tone}` }, title);
  if (block.snug) node.style.minWidth = `${inner + 2 * scene.margin}px`; // what is spare goes between blocks
  const rows = block.rows.map((row) => {
    const tiles = row.tiles.map((tile) => {
      const slot = Math.floor((inner * tile.share) / block.share);
      const fits = Math.floor((slot - scene.gap) / Math.max(tile.height, tile.width, 1));
      const cell = clamp(fits, scene.least, scene.largest);
      const needed = Math.max(tile.width * cell, tile.caption.length * scene.letter) + 2 * scene.gap;
      return drawTile(tile, scene, block.snug ? Math.min(slot, needed) : slot, cell);
    });
    const line = element("div", { class: "nbkit-tiles" }, ...tiles.map((tile) => tile.node));
    node.append(element("div", { class: "nbkit-row-label" }, row.label), line);
    return { line, tiles };
  });
  return { ...block, node, rows, tiles: rows.flatMap((row) => row.tiles) };
}

/** Start each row at one height in all the blocks of a line. */
function lineUp(blocks) {
  for (const line of Map.groupBy(blocks, (block) => block.node.offsetTop).values()) {
    const heights = line.map((block) => block.rows.map((row) => row.line.offsetHeight));
    for (const block of line) {
      block.rows.slice(0, -1).forEach((row, at) => {
        row.line.style.minHeight = `${Math.max(...heights.map((each) => each[at] ?? 0))}px`;
      });
    }
  }
}

/** Where in `other` the cell at `row` and `column` of `tile` is, counted along its rows, or -1. */
function counterpart(tile, row, column, other) {
  if (tile.places || other.places) return other.places?.indexOf(tile.places?.[row * tile.width + column]) ?? -1;
  return row < other.height && column < other.width ? row * other.width + column : -1;
}

/** Name the cell under the pointer, and mark it in all of `tiles`. */
function followPointer(tiles, tooltip) {
  for (const tile of tiles) {
    tile.grid.addEventListener("pointermove", (event) => {
      const box = tile.grid.getBoundingClientRect();
      const row = clamp(Math.floor((event.clientY - box.top) / tile.cell), 0, tile.height - 1);
      const column = clamp(Math.floor((event.clientX - box.left) / tile.cell), 0, tile.width - 1);
      for (const other of tiles) {
        const at = counterpart(tile, row, column, other);
        other.mark.hidden = at < 0;
        const [x, y] = [at % other.width, Math.floor(at / other.width)];
        other.mark.style.transform = `translate(${x * other.cell}px, ${y * other.cell}px)`;
      }
      tooltip.show(event, `row ${row}, column ${column}`, tile.names[tile.tokens[row * tile.width + column]]);
    });
    tile.grid.addEventListener("pointerleave", () => {
      for (const other of tiles) other.mark.hidden = true;
      tooltip.hide();
    });
  }
}

/** A dialog that fills the window with one tile and its partner. It follows the sheet from task to task. */
function makeEnlarger(host) {
  const title = element("b");
  const line = element("div", { class: "nbkit-tiles" });
  const hint = element("span", { class: "nbkit-muted" }, "← → step · Esc or a click closes");
  const body = element("div", { class: "nbkit-enlarged" }, element("header", {}, title, hint), line);
  const dialog = element("dialog", {}, body);
  const tooltip = makeTooltip(body);
  dialog.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => host.focus({ preventScroll: true }));
  host.append(dialog);
  let picked = null;

  function draw(scene) {
    const block = scene.blocks[Math.min(picked.block, scene.blocks.length - 1)];
    if (!block) return dialog.close();
    const all = block.rows.flatMap((row) => row.tiles);
    const at = Math.min(picked.tile, all.length - 1);
    const partner = block.anchor === null ? at ^ 1 : at === block.anchor ? 0 : block.anchor;
    const pair = all.filter((tile, index) => (index === at || index === partner) && tile.width);
    const slot = (innerWidth * ENLARGED.width) / pair.length - 4 * scene.gap;
    const tiles = pair.map((tile) => {
      const cell = Math.floor(Math.min(slot / tile.width, (innerHeight * ENLARGED.height) / tile.height));
      return drawTile(tile, scene, 0, clamp(cell, 1, ENLARGED.cell));
    });
    const { label } = block.rows.find((row) => row.tiles.includes(all[at]));
    title.textContent = [scene.title, label || block.title].filter(Boolean).join(" · ");
    line.replaceChildren(...tiles.map((tile) => tile.node));
    tooltip.hide();
    followPointer(tiles, tooltip);
  }

  return {
    open(scene, block, tile) {
      picked = { block, tile };
      draw(scene);
      dialog.showModal();
    },
    follow: (scene) => dialog.open && draw(scene),
    close: () => dialog.close(),
  };
}

function drawKey(scene) {
  const entries = scene.key.map(([symbol, colour, text]) => {
    const swatch = element("i", { class: "nbkit-grid-swatch", "data-symbol": symbol });
    swatch.style.color = colour;
    return element("span", {}, swatch, text);
  });
  const hint = element("span", { class: "nbkit-grid-hint" }, "A click enlarges a grid. Click here or on a card, and ← → step.");
  return scene.blocks.length ? [...entries, hint] : [];
}

function render({ model, el }) {
  const cards = model.get("cards");
  const body = element("div", { class: "nbkit-blocks" });
  const key = element("div", { class: "nbkit-grid-key" });
  const root = element("div", { class: cards ? "nbkit-grids nbkit-cards" : "nbkit-grids" }, body, key);
  el.append(root);
  const tooltip = makeTooltip(root);
  const enlarger = makeEnlarger(root);
  let blocks = [];
  let room = 0;

  function draw() {
    const scene = model.get("_scene");
    blocks = room ? scene.blocks.map((block) => drawBlock(block, scene, room)) : [];
    body.replaceChildren(...blocks.map((block) => block.node));
    tooltip.hide();
    if (cards) {
      blocks.forEach((block, at) => (block.node.onclick = () => commit(model, { chosen: scene.first + at })));
      // Square slots, so that the controls below stay under the mouse from page to page.
      for (const tile of blocks.flatMap((block) => block.tiles)) tile.node.style.height = tile.node.style.width;
      return markChosen();
    }
    key.replaceChildren(...drawKey(scene));
    lineUp(blocks.filter((block) => !block.snug));
    blocks.forEach((block, number) => {
      followPointer(block.tiles, tooltip);
      block.tiles.forEach((tile, at) => (tile.grid.onclick = () => enlarger.open(scene, number, at)));
    });
    enlarger.follow(scene);
  }

  function markChosen() {
    const chosen = model.get("chosen") - model.get("_scene").first;
    blocks.forEach((block, at) => block.node.classList.toggle("nbkit-chosen", at === chosen));
  }

  const step = (by) => () => commit(model, { steps: model.get("steps") + by });
  onKeys(root, { ArrowLeft: step(-1), ArrowRight: step(1), Escape: enlarger.close });
  root.addEventListener("click", () => root.focus({ preventScroll: true }));
  model.on("change:_scene", draw);
  model.on("change:chosen", markChosen);
  // Drawing changes the height, which an observer may not do to its own element within the frame.
  const resizes = new ResizeObserver(([{ contentRect }]) => {
    if (Math.floor(contentRect.width) === room) return;
    room = Math.floor(contentRect.width);
    requestAnimationFrame(draw);
  });
  resizes.observe(root);
  return () => resizes.disconnect();
}

export default { render };

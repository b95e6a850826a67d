// A matplotlib figure as SVG, under a layer of our own for hover, selection and the rule.
// Positions are in the figure's points. Nothing here waits for the kernel.

import { clamp, commit, element, makeTooltip, onKeys } from "./common.js";

const REACH = 18; // how near a dot or a line the pointer must be
const GRIP = 6; // and how near the rule, to take hold of it

function inside(box, x, y) {
  return x >= box.left && x <= box.right && y >= box.top && y <= box.bottom;
}

function toSegment(x, y, x0, y0, x1, y1) {
  const [dx, dy] = [x1 - x0, y1 - y0];
  const along = clamp(((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1), 0, 1);
  return [Math.hypot(x0 + along * dx - x, y0 + along * dy - y), along];
}

/** How far point `i` of `marks` is from the pointer, and which point to speak of. */
function distance(marks, i, x, y) {
  const [dx, dy] = [Math.abs(marks.x[i] - x), Math.abs(marks.y[i] - y)];
  if (marks.shape === "column") return [dx, i];
  if (marks.shape === "bar") return [dy, i];
  if (marks.shape === "cell") return [dx <= marks.unit[0] / 2 && dy <= marks.unit[1] / 2 ? 0 : Infinity, i];
  if (marks.shape === "dot" || i === 0) return [Math.hypot(dx, dy), i];
  const [gap, along] = toSegment(x, y, marks.x[i - 1], marks.y[i - 1], marks.x[i], marks.y[i]);
  return [gap, along < 0.5 ? i - 1 : i];
}

function nearest(axes, x, y) {
  let found = null;
  for (const marks of axes.marks) {
    const reach = marks.shape === "dot" || marks.shape === "line" ? REACH : Infinity;
    for (let i = 0; i < marks.x.length; i++) {
      const [gap, at] = distance(marks, i, x, y);
      if (gap < (found?.gap ?? reach)) found = { marks, at, gap };
    }
  }
  return found;
}

function keyOf(marks, at) {
  return Array.isArray(marks.key) ? marks.key[at] : marks.key;
}

function outlineOfLine(marks) {
  const points = marks.x.map((x, i) => `${x},${marks.y[i]}`).join(" ");
  return element("svg:polyline", { points, style: `stroke:${marks.colour ?? "var(--nbkit-ink)"}` });
}

function outlineOfPoint(marks, at) {
  const [x, y] = [marks.x[at], marks.y[at]];
  if (marks.shape !== "cell") return element("svg:circle", { cx: x, cy: y, r: 3.2 });
  const [width, height] = marks.unit;
  return element("svg:rect", { x: x - width / 2, y: y - height / 2, width, height });
}

/** A layer that shows nothing outside one axes' box. */
function clipped({ left, top, right, bottom }, children) {
  const [width, height] = [right - left, bottom - top];
  const viewBox = `${left} ${top} ${width} ${height}`;
  return element("svg:svg", { x: left, y: top, width, height, viewBox }, ...children);
}

// A rule's `scale` has the values at even steps across its axes, so any kind of axis works alike.

function valueAt({ box, rule: { scale } }, x) {
  const step = clamp((x - box.left) / (box.right - box.left), 0, 1) * (scale.length - 1);
  const i = Math.min(Math.floor(step), scale.length - 2);
  return scale[i] + (step - i) * (scale[i + 1] - scale[i]);
}

function placeOf({ box, rule: { scale } }, value) {
  const i = clamp(scale.findLastIndex((each) => each <= value), 0, scale.length - 2);
  const step = i + clamp((value - scale[i]) / (scale[i + 1] - scale[i]), 0, 1);
  return box.left + (step / (scale.length - 1)) * (box.right - box.left);
}

/** A round number near `x`: a power of two if one lies under the pointer, as limits so often are. */
function roundValueAt(axes, x) {
  const value = Math.max(valueAt(axes, x), 1);
  const power = 2 ** Math.round(Math.log2(value));
  const isOnAxes = power >= axes.rule.scale[0] && power <= axes.rule.scale.at(-1);
  return isOnAxes && Math.abs(placeOf(axes, power) - x) < 1.5 ? power : Math.round(value.toPrecision(3));
}

function drawRule(axes, value) {
  const { box, rule } = axes;
  const x = placeOf(axes, value);
  const reading = rule.readings.findLast(([from]) => from <= value)?.[1];
  const onLeft = x > (box.left + box.right) / 2;
  const beside = { x: x + (onLeft ? -7 : 7), "text-anchor": onLeft ? "end" : "start" };
  const lines = [`${rule.name} = ${value.toLocaleString("en")}`, ...(reading?.split("\n") ?? [])];
  const height = box.bottom - box.top;
  return element(
    "svg:g",
    {},
    element("svg:rect", { class: "nbkit-shade", x, y: box.top, width: rule.shaded ? box.right - x : 0, height }),
    element("svg:line", { x1: x, x2: x, y1: box.top, y2: box.bottom }),
    element("svg:rect", { class: "nbkit-grip", x: x - 3, y: box.top + height / 2 - 10, width: 6, height: 20, rx: 3 }),
    ...lines.map((line, i) => element("svg:text", { ...beside, y: box.top + 10 + 10 * i }, line)),
  );
}

function render({ model, el }) {
  const picture = element("div");
  const chosen = element("svg:g", { class: "nbkit-chosen-marks" });
  const hovered = element("svg:g", { class: "nbkit-hovered-marks" });
  const rules = element("svg:g", { class: "nbkit-rule" });
  const layer = element("svg:svg", { class: "nbkit-layer" }, chosen, hovered, rules);
  const host = element("div", { class: "nbkit-chart" }, picture, layer);
  const tooltip = makeTooltip(host);
  el.append(host);

  let allAxes = [];
  let dragged = null; // the axes whose rule the pointer holds, and the value that it has reached
  const ruled = () => allAxes.filter((axes) => axes.rule);

  function showFigure() {
    const { svg, width, height, axes } = model.get("_scene");
    allAxes = axes;
    picture.innerHTML = svg; // matplotlib has escaped its text
    host.style.maxWidth = `${(width * 100) / 72}px`;
    layer.setAttribute("viewBox", `0 0 ${width} ${height}`);
    clearHover();
    showSelected();
    showRule();
  }

  function showSelected() {
    const key = model.get("selected");
    const outlines = (marks) => {
      if (key === null) return [];
      if (Array.isArray(marks.key)) return marks.key.includes(key) ? [outlineOfPoint(marks, marks.key.indexOf(key))] : [];
      return marks.key === key && marks.shape === "line" ? [outlineOfLine(marks)] : [];
    };
    chosen.replaceChildren(...allAxes.map((axes) => clipped(axes.box, axes.marks.flatMap(outlines))));
  }

  function showRule() {
    rules.replaceChildren(...ruled().map((axes) => drawRule(axes, dragged?.value ?? model.get("value"))));
  }

  function clearHover() {
    hovered.replaceChildren();
    tooltip.hide();
  }

  /** What lies under the pointer: its place, its axes, and the rule or the nearest mark. */
  function under(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(layer.getScreenCTM().inverse());
    const held = ruled().find(
      (axes) => y >= axes.box.top && y <= axes.box.bottom && Math.abs(placeOf(axes, model.get("value")) - x) < GRIP,
    );
    const axes = allAxes.find(({ box }) => inside(box, x, y));
    return { x, axes, held, found: axes && !held ? nearest(axes, x, y) : null };
  }

  host.addEventListener("pointermove", (event) => {
    const { x, axes, held, found } = under(event);
    if (dragged) {
      dragged.value = roundValueAt(dragged.axes, x);
      return showRule();
    }
    const isClickable = found && keyOf(found.marks, found.at) !== null;
    host.style.cursor = held ? "ew-resize" : isClickable ? "pointer" : "";
    if (!found) return clearHover();
    const { marks, at } = found;
    const line = marks.shape === "line" ? [clipped(axes.box, [outlineOfLine(marks)])] : [];
    hovered.replaceChildren(...line, outlineOfPoint(marks, at));
    tooltip.show(event, marks.title, marks.tips[at]);
  });
  host.addEventListener("pointerleave", clearHover);

  host.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    const { x, axes, held, found } = under(event);
    const key = found && keyOf(found.marks, found.at);
    if (key !== null) return commit(model, { selected: key });
    if (!held && !axes?.rule) return;
    // A press on the rule takes hold of it, and one on empty ground brings it there.
    dragged = { axes: held ?? axes, value: held ? model.get("value") : roundValueAt(axes, x) };
    host.setPointerCapture(event.pointerId);
    clearHover();
    showRule();
  });
  host.addEventListener("lostpointercapture", () => {
    const value = dragged?.value;
    dragged = null;
    if (value) commit(model, { value });
  });

  function nudge(direction) {
    const [axes] = ruled();
    if (!axes) return;
    const now = model.get("value");
    const next = roundValueAt(axes, placeOf(axes, now) + 4 * direction);
    commit(model, { value: Math.max(1, direction > 0 ? Math.max(next, now + 1) : Math.min(next, now - 1)) });
  }
  onKeys(host, { ArrowLeft: () => nudge(-1), ArrowRight: () => nudge(1) });

  model.on("change:_scene", showFigure);
  model.on("change:selected", showSelected);
  model.on("change:value", showRule);
  showFigure();
}

export default { render };

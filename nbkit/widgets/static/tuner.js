// The tuner's table, under its timeline. The weights follow the hand here, and the numbers come from the kernel.

import { element, makeTooltip, onKeys, setText } from "./common.js";
import { makeCurve, makeCurveFeed, readingOf, sendQuickly } from "./tuner_curves.js";
import { makeSheet } from "./tuner_sheet.js";
import { makeSlider, perCent, rebalanced, sum } from "./tuner_slider.js";
import { makeTimeline } from "./tuner_timeline.js";

const FEW_SOURCES = 8; // whose rows can be taller, for their curves
const ROW_ACTIONS = ["move", "release", "type", "lock"]; // after which rows keep their places, under the hand

/** Requests to the kernel. One move is in flight at a time, and of those that wait only the last is sent. */
function makeChannel(model) {
  const awaited = new Map(); // each request's action, by its id
  let waitingMove = null;

  function send(action, ...values) {
    if (action === "move" && awaited.size) {
      waitingMove = values;
      return;
    }
    const id = String(Math.random()); // another view of this model must not take the answer for its own
    awaited.set(id, action);
    waitingMove = null;
    if (action === "move") sendQuickly(model, { id, action, values });
    else model.send({ id, action, values });
  }

  /** The action of request `id`, if it was ours. The kernel answers in order, so those before it are over too. */
  function receive(id) {
    const action = awaited.get(id);
    if (!action) return null;
    for (const each of awaited.keys()) {
      awaited.delete(each);
      if (each === id) break;
    }
    if (waitingMove) send("move", ...waitingMove);
    return action;
  }

  return { send, receive, isIdle: () => awaited.size === 0 };
}

/** A source's slider, its number box and its lock. */
function makeControls(name, { move, release, point, type, lock }) {
  const slider = makeSlider(name, makeCurve(), move, release, point);
  const box = element("input", { type: "text", inputmode: "decimal", "aria-label": `${name} in per cent` });
  const padlock = element("button", { class: "nbkit-lock", title: "Lock this weight", "aria-label": `Lock ${name}` });
  let isTyping = false;

  function submit() {
    if (isTyping) type(box.value);
    isTyping = false;
  }

  box.addEventListener("focus", () => box.select());
  box.addEventListener("input", () => (isTyping = true));
  box.addEventListener("blur", submit);
  box.addEventListener("keydown", (event) => event.key === "Enter" && submit()); // in Lab it fires no "change"
  padlock.addEventListener("click", lock);
  return {
    node: element("div", { class: "nbkit-weight", role: "cell" }, slider.node, box, "%", padlock),
    slider,
    show(weight, locked) {
      slider.show(weight, locked);
      if (!isTyping && box.value !== perCent(weight)) box.value = perCent(weight);
      if (padlock.ariaPressed !== String(locked)) padlock.ariaPressed = locked;
    },
  };
}

/** Ctrl+Z anywhere in the panel, but for a box with text not yet entered. Returns what stops listening. */
function onUndoKeys(el, send) {
  const listening = new AbortController();
  const on = (type, action) => addEventListener(type, action, { capture: true, signal: listening.signal });
  let typingIn = null;
  on("input", ({ target }) => (typingIn = target.type === "checkbox" || target.matches("select") ? null : target));
  on("focusout", () => (typingIn = null));
  on("keydown", (event) => {
    const key = event.key?.toLowerCase();
    if (key === "enter") typingIn = null;
    if (!(event.ctrlKey || event.metaKey) || !["z", "y"].includes(key)) return;
    if (!el.closest(".nbkit")?.contains(event.target) || event.target === typingIn) return;
    event.preventDefault();
    event.stopPropagation();
    send(key === "y" || event.shiftKey ? "redo" : "undo");
  });
  return () => listening.abort();
}

function render({ model, el }) {
  const sources = model.get("_sources");
  const { names, colours, natural } = sources;
  const channel = makeChannel(model);
  let shown = model.get("_shown");
  let weights, locked; // the kernel's, except while the hand is ahead of it
  let drag = null; // the source in hand, the weight asked for it, and all the weights at the start

  const search = element("input", { type: "search", placeholder: "Find a source" });
  const onlyOver = element("input", { type: "checkbox" });
  const overCount = element("span");
  const overFilter = element("label", {}, onlyOver, overCount);
  const isWanted = (source) =>
    names[source].toLowerCase().includes(search.value.trim().toLowerCase()) &&
    (!onlyOver.checked || !shown.over || shown.over[source]);
  const sheet = makeSheet("source", names, `all ${names.length}`, isWanted, () => feed.fetch());
  const targets = makeSheet("target", shown.targets.names, "mean of 99");
  const timeline = makeTimeline(sources, (index) => channel.send("phase", index));

  function move(source, wanted) {
    if (drag?.source !== source) release();
    if (!drag) feed.outdate(source);
    drag ??= { source, start: weights };
    if (wanted === drag.wanted) return;
    drag.wanted = wanted;
    root.classList.add("nbkit-dragging");
    channel.send("move", source, wanted);
    weights = rebalanced(drag.start, locked, [drag.start, shown.fallback, natural], source, wanted);
    showWeights();
  }

  function release() {
    if (drag) channel.send("release", drag.source, drag.wanted);
    drag = null;
    root.classList.remove("nbkit-dragging");
  }

  function lock(source) {
    locked = locked.with(source, !locked[source]);
    channel.send("lock", source, locked[source]);
    showWeights();
  }

  function explain(source, event, position) {
    const point = event && controls[source].slider.curve.pointAt(position);
    const cap = shown.caps[source];
    const lines = [];
    if (point) lines.push(`${shown.mean.title}: ${readingOf(point)}`);
    if (event && cap < 1) lines.push(`The epoch cap is at ${perCent(cap)}%`);
    if (!lines.length) return tooltip.hide();
    tooltip.show(event, point ? `${names[source]} at ${perCent(point.weight)}%` : names[source], lines.join("\n"));
  }

  const controls = names.map((name, source) => {
    const control = makeControls(name, {
      move: (wanted) => move(source, wanted),
      release: () => drag?.source === source && release(),
      point: (event, position) => explain(source, event, position),
      type: (text) => channel.send("type", source, text),
      lock: () => lock(source),
    });
    sheet.rows[source].append(control.node);
    sheet.rows[source].style.setProperty("--colour", colours[source]);
    return control;
  });
  const isAtRest = () => !drag && channel.isIdle();
  const feed = makeCurveFeed(model, controls.map(({ slider }) => slider.curve), sheet.isInSight, isAtRest);
  sheet.heading("weight", "In the phase on show. The scale is stretched for small weights", "nbkit-weight", () => weights);
  const curveKey = element("span", { class: "nbkit-clip" });
  const capKey = element("span", { class: "nbkit-cap-key" }, "epoch cap");
  sheet.foot.append(element("div", { class: "nbkit-weight nbkit-key nbkit-muted" }, capKey, curveKey));

  function showWeights() {
    controls.forEach((control, source) => {
      if (!drag || sheet.isInSight(source)) control.show(weights[source], locked[source]);
    });
    const { phases, current } = shown;
    timeline.show(phases.with(current, { ...phases[current], weights }), current);
  }

  function follow() {
    shown = model.get("_shown");
    const isByHand = ROW_ACTIONS.includes(channel.receive(shown.answers));
    sheet.show(shown.columns, drag !== null);
    targets.show(shown.targets.columns);
    overFilter.hidden = !shown.over;
    if (shown.over) setText(overCount, `Over the cap (${sum(shown.over)})`);
    if (!isAtRest()) return;
    controls.forEach(({ slider }, source) => slider.showCap(shown.caps[source]));
    capKey.hidden = shown.caps.every((cap) => cap >= 1);
    if (shown.mean) {
      setText(targets.foot.firstChild, shown.mean.footing);
      setText(curveKey, `curves: ${shown.mean.title}`);
    }
    feed.outdate();
    feed.fetch();
    [weights, locked] = [shown.phases[shown.current].weights, shown.locked];
    showWeights();
    if (!isByHand) for (const each of [sheet, targets]) each.arrange();
  }

  const hasTargets = shown.targets.names.length > 0;
  const caption = (text) => element("span", { class: "nbkit-muted nbkit-clip", title: text }, text);
  const pane = (kind, table, ...tools) =>
    element("div", { class: kind }, element("div", { class: "nbkit-tools" }, ...tools, caption(table.caption)), table.node);
  const panes = [pane("nbkit-sources", sheet, search, overFilter)];
  if (hasTargets) panes.push(pane("nbkit-targets", targets));
  const root = element("div", { class: "nbkit-tuner" }, timeline.node, element("div", { class: "nbkit-panes" }, ...panes));
  root.classList.toggle("nbkit-with-curves", shown.mean !== null);
  root.classList.toggle("nbkit-roomy", shown.mean !== null && names.length <= FEW_SOURCES);
  const tooltip = makeTooltip(root);
  el.append(root);

  const focusSlider = (row) => row?.querySelector("[role=slider]")?.focus();
  const rowOf = (event) => event.target.closest(".nbkit-line");
  onKeys(root, {
    ArrowUp: (event) => focusSlider(rowOf(event)?.previousElementSibling),
    ArrowDown: (event) => focusSlider(rowOf(event)?.nextElementSibling),
  });
  for (const filter of [search, onlyOver]) filter.addEventListener("input", sheet.arrange);
  model.on("change:_shown", follow);
  follow();
  return onUndoKeys(el, channel.send);
}

export default { render };

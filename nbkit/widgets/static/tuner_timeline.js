// The tuner's timeline: the phases from left to right, each split among its sources.

import { element, makeTooltip, setText } from "./common.js";
import { perCent } from "./tuner_slider.js";

/** Where each source ends, from 0 to 1. */
function edges(weights) {
  let total = 0;
  return weights.map((weight) => (total += weight));
}

/**
 * A phase's strip is its weights. A wedge over it shows its ramp: the part of the height that is still the
 * phase before's falls from all to nothing over the ramp's length.
 */
export function makeTimeline({ names, colours }, choose) {
  const blocks = element("div", { class: "nbkit-phases" });
  const node = element("div", { class: "nbkit-timeline" }, blocks);
  const tooltip = makeTooltip(node);
  let phases = [];

  function paint(strip, weights) {
    const stops = edges(weights).map((edge, source) => `${colours[source]} 0 ${100 * edge}%`);
    strip.style.background = `linear-gradient(to right, ${stops})`;
  }

  function explain(event, index) {
    const { title, weights, ramp } = phases[index];
    const isOnRamp = event.target.matches(".nbkit-ramp");
    const before = phases[index - 1]?.weights;
    const along = event.offsetX / event.target.offsetWidth;
    const source = edges(isOnRamp ? before : weights).findIndex((edge) => edge > along);
    if (source < 0) return;
    const start = ramp ? `from ${perCent(before[source])}% to ` : "";
    tooltip.show(event, names[source], `${start}${perCent(weights[source])}% of ${title}`);
  }

  function makeBlock(_, index) {
    const strip = element("div", { class: "nbkit-strip" }, element("div", { class: "nbkit-ramp" }));
    const block = element("button", {}, element("div", { class: "nbkit-clip" }), strip);
    block.addEventListener("click", () => choose(index));
    strip.addEventListener("pointerleave", tooltip.hide);
    strip.addEventListener("pointermove", (event) => explain(event, index));
    return block;
  }

  function show(newPhases, current) {
    if (newPhases.length !== phases.length) blocks.replaceChildren(...newPhases.map(makeBlock));
    phases = newPhases;
    phases.forEach(({ title, share, weights, ramp }, index) => {
      const block = blocks.children[index];
      const wedge = block.lastChild.firstChild;
      setText(block.firstChild, title);
      paint(block.lastChild, weights);
      if (ramp) paint(wedge, phases[index - 1].weights);
      wedge.style.width = `${100 * ramp}%`;
      block.style.flexGrow = 1000 * share;
      block.setAttribute("aria-current", phases.length > 1 && index === current);
    });
  }

  return { node, show };
}

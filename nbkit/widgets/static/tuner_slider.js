// A weight's slider, and what moving one does to the other weights.

import { clamp, element, onKeys } from "./common.js";

// The handle stands at the cube root of the weight, so 0.04% has room to be dragged as well as 40%.
export const toPosition = Math.cbrt;
const FIRST_STEP = 1e-4;
const FINE_PIXELS = 30; // over which a drag's fine steps give way to following the pointer
const TRACK_STEPS = 400;

export function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

export function perCent(weight) {
  return String(Number((weight * 100).toPrecision(3)));
}

/** In steps of about a pixel, so that a change too small to see paints nothing. */
function alongTrack(weight) {
  return `${(100 * Math.round(TRACK_STEPS * toPosition(weight))) / TRACK_STEPS}%`;
}

function twoDigits(weight) {
  return clamp(Number(weight.toPrecision(2)), 0, 1);
}

/** The weight `steps` further on in its second digit: 0.041% after 0.04%, and 26% after 25%. */
function stepped(weight, steps) {
  if (weight === 0) return steps > 0 ? FIRST_STEP : 0;
  const nudged = weight * (1 + 1e-9 * Math.sign(steps)); // 9.9% comes before 10%, and 11% after it
  return twoDigits(weight + steps * 10 ** (Math.floor(Math.log10(nudged)) - 1));
}

/** The weight after a drag of `pixels` on a track of `width`. A tiny one starts in its second digit too. */
function dragged(weight, pixels, width) {
  if (Math.abs(pixels) < 1) return weight; // exactly, however many digits it has
  const pointer = toPosition(weight) + pixels / width;
  const fine = toPosition(stepped(weight, Math.round(pixels)));
  const isFiner = weight > 0 && Math.abs(fine - toPosition(weight)) < Math.abs(pixels / width);
  const along = isFiner ? Math.min(Math.abs(pixels) / FINE_PIXELS, 1) ** 3 : 1;
  return twoDigits(clamp(fine + along * (pointer - fine), 0, 1) ** 3);
}

/** As Draft.set_weight. `proportions` are tried in turn, until one gives the free sources anything. */
export function rebalanced(weights, locked, proportions, source, wanted) {
  const isFree = (_, at) => at !== source && !locked[at];
  const shares = proportions.find((each) => sum(each.filter(isFree)) > 0);
  if (!shares) return weights;
  const room = weights[source] + sum(weights.filter(isFree));
  const taken = Math.min(wanted, room);
  const scale = (room - taken) / sum(shares.filter(isFree));
  return weights.map((weight, at) => (isFree(weight, at) ? shares[at] * scale : weight)).with(source, taken);
}

/**
 * Calls `move(weight)` as the pointer or a key moves it, and `release()` when that is let go.
 * `point(event, position)` tells of a pointer that only hovers, and has no arguments when that ends.
 */
export function makeSlider(name, curve, move, release, point) {
  const handle = element("i", { class: "nbkit-handle" });
  const fill = element("i", { class: "nbkit-fill" });
  const capMark = element("i", { class: "nbkit-cap", hidden: "" });
  const track = element("div", { class: "nbkit-track" }, curve.node, fill, capMark, handle);
  const node = element("div", { class: "nbkit-slider", role: "slider", "aria-label": name }, track);
  let weight = null;
  let isLocked = null;
  let cap = 1;
  let weightAt = null; // from the pointer's x, during a drag

  node.addEventListener("pointerdown", (event) => {
    if (isLocked || event.button !== 0) return;
    const { left, width } = track.getBoundingClientRect();
    const start = weight;
    const handleX = left + width * toPosition(start);
    const grip = event.target === handle ? event.clientX : handleX;
    weightAt = (x) => dragged(start, x - grip, width);
    point();
    node.setPointerCapture(event.pointerId);
    move(weightAt(event.clientX));
  });
  node.addEventListener("pointermove", (event) => {
    if (weightAt) return move(weightAt(event.clientX));
    const { left, width } = track.getBoundingClientRect();
    point(event, (event.clientX - left) / width);
  });
  node.addEventListener("pointerleave", () => point());
  node.addEventListener("lostpointercapture", () => {
    weightAt = null;
    release();
  });

  const press = (wanted) => isLocked || move(wanted);
  onKeys(node, {
    ArrowRight: (event) => press(stepped(weight, event.shiftKey ? 10 : 1)),
    ArrowLeft: (event) => press(stepped(weight, event.shiftKey ? -10 : -1)),
    Home: () => press(0),
    End: () => press(1),
  });
  for (const type of ["keyup", "blur"]) node.addEventListener(type, () => weightAt || release());

  return {
    node,
    curve,
    showCap(newCap) {
      if (newCap === cap) return;
      cap = newCap;
      capMark.hidden = cap >= 1;
      capMark.style.marginLeft = `calc(${alongTrack(cap)} - 1px)`;
    },
    show(newWeight, locked) {
      if (newWeight === weight && locked === isLocked) return;
      if (locked !== isLocked) node.ariaDisabled = locked;
      [weight, isLocked] = [newWeight, locked];
      fill.style.width = alongTrack(weight);
      handle.style.marginLeft = `calc(${alongTrack(weight)} - 6px)`;
      node.ariaValueNow = perCent(weight);
    },
  };
}

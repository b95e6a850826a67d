// The curve along a slider: what the targets' mean would do if the handle were there. The track is no change.

import { element } from "./common.js";
import { toPosition } from "./tuner_slider.js";

const CURVES_AT_ONCE = 2; // a new drag has to wait for them

/**
 * Jupyter's socket holds an answer until its "busy" notice is acknowledged, which TCP puts off for 40 ms unless
 * the browser has something to send, so an empty message follows. Lab redraws its kernel indicators at each
 * notice, which costs more than all the rest. It reads them after we do, and is told that the kernel stayed idle.
 */
export function sendQuickly(model, content, isFirst = true) {
  function status({ content: notice }) {
    if (notice.execution_state !== "busy") return;
    notice.execution_state = "idle";
    if (isFirst) sendQuickly(model, {}, false);
  }
  model.send(content, { iopub: { status } });
}

/** The curves of the rows in sight, fetched a few at a time, and only while `isIdle()`. */
export function makeCurveFeed(model, curves, isInSight, isIdle) {
  let asked = null; // the version of the numbers for which an answer is awaited
  const held = curves.map(() => null); // each curve's version

  function fetch() {
    const { version, mean } = model.get("_shown");
    if (!mean || !isIdle() || asked === version) return;
    const wanted = [...curves.keys()].filter((source) => held[source] !== version && isInSight(source));
    if (!wanted.length) return;
    asked = version;
    sendQuickly(model, { action: "curves", values: wanted.slice(0, CURVES_AT_ONCE) });
  }

  model.on("msg:custom", (answer) => {
    asked = null;
    for (const [source, curve] of answer.curves) {
      held[source] = answer.version;
      curves[source].show(curve, model.get("_shown").mean);
    }
    fetch();
  });

  return {
    fetch,
    /** A slider's own curve holds for as long as only that slider moves. */
    outdate: (moved) => curves.forEach((curve, source) => source === moved || curve.fade()),
  };
}

export function makeCurve() {
  const [doubt, better, worse, line, guess] = ["doubt", "better", "worse", "trace", "guess"].map((kind) =>
    element("svg:path", { class: `nbkit-${kind}` }),
  );
  const view = { class: "nbkit-curve", viewBox: "0 -1 1 2", preserveAspectRatio: "none" };
  const node = element("svg:svg", view, doubt, better, worse, line, guess);
  let points = [];
  let isFaded = false;

  function show(curve, { sign, scale }) {
    // All curves share one scale, squeezed so that a cliff at one end leaves room to see a small gain.
    const placeOf = (weight, change) =>
      [toPosition(weight), -change / (Math.abs(change) + scale)].map((each) => each.toFixed(3));
    points = (curve?.weights ?? []).map((weight, at) => {
      const [change, margin] = [curve.change[at], curve.margin[at]];
      const verdict = Math.abs(change) <= margin ? "" : change * sign < 0 ? "better" : "worse";
      return { weight, change, margin, verdict, place: placeOf(weight, change), outside: curve.outside[at] };
    });
    const steps = points.slice(1).map((point, at) => [points[at], point]);
    const isGuess = ([a, b]) => a.outside || b.outside;
    const trace = (some) => some.map(([a, b], at) => `${some[at - 1]?.[1] === a ? "" : `M${a.place}`}L${b.place}`).join("");
    const shade = (verdict) =>
      steps
        .filter((step) => !isGuess(step) && step.every((point) => point.verdict === verdict || !point.change))
        .map(([a, b]) => `M${a.place}L${b.place}V0H${a.place[0]}Z`)
        .join("");
    const edge = ({ weight, change, margin }, side) => placeOf(weight, change + side * margin);
    const band = ([a, b]) => `M${edge(a, 1)}L${edge(b, 1)}L${edge(b, -1)}L${edge(a, -1)}Z`;
    doubt.setAttribute("d", steps.filter(isGuess).map(band).join(""));
    better.setAttribute("d", shade("better"));
    worse.setAttribute("d", shade("worse"));
    line.setAttribute("d", trace(steps.filter((step) => !isGuess(step))));
    guess.setAttribute("d", trace(steps.filter(isGuess)));
    node.classList.toggle("nbkit-faded", (isFaded = false));
  }

  /** The point nearest to a `position` along the slider, from 0 to 1. */
  function pointAt(position) {
    const gap = (point) => Math.abs(point.place[0] - position);
    return isFaded ? undefined : points.toSorted((a, b) => gap(a) - gap(b))[0];
  }

  return { node, show, pointAt, fade: () => isFaded || node.classList.toggle("nbkit-faded", (isFaded = true)) };
}

export function readingOf({ change, margin, verdict, outside }) {
  const signed = `${change < 0 ? "" : "+"}${change.toFixed(3)}`;
  if (!change) return "as it is";
  const reading = margin ? `${signed} ± ${margin.toFixed(3)}` : signed;
  return `${reading}, ${outside ? "outside the runs" : verdict || "within the noise"}`;
}

// The model's samples along the run, each beside the text that truly follows its prompt, or the base's answer.

import { byId, fill, make, passage } from "./dom.js";
import { grouped } from "./format.js";

/** @type {Sample[]} */
let samples = [];
/** @type {Sample | null} The one that the user has slid back to. Without one, the newest is shown. */
let held = null;
let isTuning = false;

const slider = byId("sample-slider");
slider.oninput = () => {
  held = slider.valueAsNumber < samples.length - 1 ? samples[slider.valueAsNumber] : null;
  draw();
};

/**
 * @param {Timeline} timeline
 * @param {boolean} anotherRun
 * @param {boolean} tuning
 */
export function showSamples(timeline, anotherRun, tuning) {
  isTuning = tuning;
  samples = timeline.samples;
  if (anotherRun) held = null;
  draw();
}

function draw() {
  const sample = held ?? samples.at(-1) ?? null;
  slider.hidden = samples.length < 2;
  slider.max = Math.max(0, samples.length - 1);
  slider.value = samples.findLastIndex((each) => each.step <= (sample?.step ?? 0));
  byId("sample-step").textContent = sample ? `at step ${grouped(sample.step)}${held ? "" : ", the newest"}` : "";
  const [own, other] = isTuning ? ["Tuned", "Base"] : ["Model", "Held-out text"];
  // An answer is no continuation of its question, so it starts a line.
  const given = (sample?.prompt ?? "") + (isTuning ? "\n" : "");
  fill(byId("sample"), sample, () =>
    sample
      ? [passage(own, given, sample.text, true), passage(other, given, sample.truth, false)]
      : [make("p.empty", "None so far. ", make("code", "--sample-every"), " sets how often one is taken.")],
  );
}

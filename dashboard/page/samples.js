// The model's samples along the run, each beside the text that truly follows its prompt.

import { byId, fill, make, passage } from "./dom.js";
import { grouped } from "./format.js";

/** @type {Sample[]} */
let samples = [];
/** @type {Sample | null} The one that the user has slid back to. Without one, the newest is shown. */
let held = null;

const slider = byId("sample-slider");
slider.oninput = () => {
  held = slider.valueAsNumber < samples.length - 1 ? samples[slider.valueAsNumber] : null;
  draw();
};

/**
 * @param {Timeline} timeline
 * @param {boolean} anotherRun
 */
export function showSamples(timeline, anotherRun) {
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
  fill(byId("sample"), sample, () =>
    sample
      ? [
          passage("Model", sample.prompt, sample.text, true),
          passage("Held-out text", sample.prompt, sample.truth, false),
        ]
      : [make("p.empty", "None so far. ", make("code", "--sample-every"), " sets how often one is taken.")],
  );
}

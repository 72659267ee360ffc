// The charts that only a tuning run has: each reward, the pairs that differ, the answers' length and the divergence.

import { Chart } from "./chart.js";
import { rangeOf } from "./curves.js";
import { byId, fill, make } from "./dom.js";
import { MISSING, score, tick } from "./format.js";
import { get } from "./server.js";
import { seriesColour, swatch } from "./theme.js";

const EACH_REWARD = "rewards/";

/** @param {number} share */
const percent = (share) => `${Math.round(100 * share)}%`;

/**
 * @typedef {object} Panel
 * @property {string} title
 * @property {(key: string) => boolean} shows Which keys of `metrics.jsonl` are its lines.
 * @property {import("./chart.js").Units} units
 * @property {(tuning: Tuning) => string} hint
 * @property {boolean} startsAtZero
 */

/** @type {Panel[]} */
const PANELS = [
  {
    title: "Each reward",
    shows: (key) => key.startsWith(EACH_REWARD),
    units: { tick, value: score },
    hint: () => "the members' mean, without its weight",
    startsAtZero: false,
  },
  {
    title: "Pairs that differ",
    shows: (key) => key === "non_zero_fitness",
    units: { tick: percent, value: percent },
    hint: () => "only these teach anything",
    startsAtZero: true,
  },
  {
    title: "Length of answers",
    shows: (key) => key === "completion_tokens",
    units: { tick, value: (tokens) => tokens.toFixed(1) },
    hint: ({ truncated }) => (truncated === null ? "tokens" : `tokens; ${percent(truncated)} are cut off`),
    startsAtZero: true,
  },
  {
    title: "KL from the base",
    shows: (key) => key === "kl_from_base",
    units: { tick, value: score },
    hint: () => "nats a token, on unrelated text",
    startsAtZero: true,
  },
];

const cards = PANELS.map((panel) => {
  const [hint, latest, box] = [make("span.hint"), make("div.latest"), make("div.chart")];
  Object.assign(box, { role: "img", ariaLabel: panel.title });
  byId("tuning").append(make("section.card", make("div.head", make("h2", panel.title), hint), latest, box));
  return { ...panel, hintBox: hint, latestBox: latest, chart: new Chart(box, panel.units, () => {}) };
});

/** The series that are shown, and what they were fetched for. */
let fetched = { run: "", revision: "", series: /** @type {Record<string, Series>} */ ({}) };

/**
 * @param {Run | undefined} run The one whose details are shown.
 */
export async function showTuning(run) {
  const tuning = run?.tuning;
  byId("tuning").hidden = !tuning;
  if (!run || !tuning) return;
  if (fetched.run !== run.id || fetched.revision !== run.curves_revision) {
    fetched = { run: run.id, revision: run.curves_revision, series: await get(`dashboard/runs/${run.number}/tuning`) };
  }
  for (const card of cards) {
    const keys = Object.keys(fetched.series).filter(card.shows);
    /** @type {import("./chart.js").Line[]} */
    const lines = keys.map((key, at) => ({
      label: key.startsWith(EACH_REWARD) ? key.slice(EACH_REWARD.length) : card.title,
      colour: seriesColour(at),
      x: fetched.series[key].step,
      y: fetched.series[key].mean,
      look: key === "kl_from_base" ? "dots" : "plain",
    }));
    // At step 0 the model is the base.
    if (keys[0] === "kl_from_base") Object.assign(lines[0], { x: [0, ...lines[0].x], y: [0, ...lines[0].y] });
    const [low, high] = rangeOf(lines, 0);
    card.chart.draw({
      lines,
      axis: "steps",
      logarithmic: false,
      xRange: [0, Math.max(1, run.step) * 1.01],
      yRange: [card.startsAtZero ? 0 : low, high],
      marks: [],
    });
    card.hintBox.textContent = card.hint(tuning);
    const values = keys.map((key) => (key in tuning.latest ? card.units.value(tuning.latest[key]) : MISSING));
    const figure = (/** @type {string} */ value, /** @type {number} */ at) => {
      const { label, colour } = lines[at];
      return label === card.title ? make("b", value) : make("span", swatch(colour), label, make("b", value));
    };
    fill(card.latestBox, [keys, values], () => (keys.length > 0 ? values.map(figure) : [make("b", MISSING)]));
  }
}

// Several runs side by side: their results, and the settings that they differ in.

import { byId, fill, make, table } from "./dom.js";
import { MISSING, comparable, grouped, score, short, time } from "./format.js";
import { phaseClass } from "./overview.js";
import { seriesColour } from "./theme.js";

/**
 * @typedef {object} Choice
 * @property {number} detailed The run whose workers, events and samples are shown.
 * @property {Set<number>} hidden The runs that the charts leave out.
 */

/**
 * @param {Run[]} runs
 * @param {Choice} choice
 * @param {() => void} onChange
 */
export function showRuns(runs, choice, onChange) {
  byId("runs").hidden = runs.length < 2;
  if (runs.length < 2) return;
  const settings = runs.map((run) => new Map(run.settings));
  const names = new Set(settings.flatMap((each) => [...each.keys()]));
  const differing = [...names].filter(
    (name) => name !== "steps" && new Set(settings.map((each) => each.get(name))).size > 1,
  );
  const headings = ["Run", "State", ">Held-out", ">Training", ">Steps", ">Tokens", ">Time", ">Tokens/s"];
  const row = (/** @type {Run} */ run, /** @type {number} */ index) => [
    make("td", nameOf(run, index, choice, onChange)),
    make("td", Object.assign(make("span", run.phase), { className: phaseClass(run.phase) })),
    make(isBest(run, runs) ? "td.number.best" : "td.number", score(run.valid)),
    ...[
      score(run.train),
      grouped(run.step),
      short(run.tokens),
      time(run.seconds),
      short(run.tokens_per_second),
    ].map((text) => make("td.number", text)),
    ...differing.map((name) => make("td.number.faint", settings[index].get(name) ?? MISSING)),
  ];
  fill(byId("runs-table"), [runs, choice.detailed], () => [
    table([...headings, ...differing.map((name) => `>${name}`)], runs.map(row)),
  ]);
}

/**
 * Whether no run with the same objective has a better held-out score.
 * @param {Run} run
 * @param {Run[]} runs
 */
function isBest(run, runs) {
  const scores = runs.filter((other) => comparable(run, other)).flatMap((other) => other.valid ?? []);
  return run.valid === (run.objective?.direction === "maximize" ? Math.max(...scores) : Math.min(...scores));
}

/**
 * @param {Run} run
 * @param {number} index
 * @param {Choice} choice
 * @param {() => void} onChange
 */
function nameOf(run, index, choice, onChange) {
  const box = Object.assign(make("input"), { type: "checkbox", checked: !choice.hidden.has(index) });
  box.ariaLabel = `Chart ${run.name}`;
  box.style.accentColor = `var(${seriesColour(index)})`;
  box.onchange = () => {
    if (!choice.hidden.delete(index)) choice.hidden.add(index);
    onChange();
  };
  const name = Object.assign(make("button.quiet", run.name), { ariaPressed: String(index === choice.detailed) });
  name.onclick = () => {
    choice.detailed = index;
    onChange();
  };
  return make("span.beside", box, name);
}

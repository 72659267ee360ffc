// Where the run stands: the header, the row of figures and the settings.

import { byId, fill, make } from "./dom.js";
import { MISSING, clock, counted, grouped, objectiveName, score, short, time } from "./format.js";

/** @type {Record<string, string>} */
const TONES = {
  training: "good",
  serving: "good",
  finished: "good",
  waiting: "warning",
  measuring: "warning",
  offline: "bad",
  unreadable: "bad",
};

/** @param {string} phase */
export const phaseClass = (phase) => `pill ${TONES[phase] ?? ""}`;

/**
 * @param {Fleet | null} fleet
 * @param {Run[]} runs
 * @param {Run | undefined} run The one whose details are shown.
 * @param {boolean} isOffline
 */
export function showOverview(fleet, runs, run, isOffline) {
  const alone = runs.length === 1 ? run : undefined;
  const phase = isOffline ? "offline" : (fleet?.phase ?? alone?.phase ?? "");
  const title = runs.length > 1 ? counted(runs.length, "run") : (alone?.name ?? "");
  const done = alone?.steps ? alone.step / alone.steps : 0;
  byId("title").textContent = title;
  const news = phase === "training" ? `${Math.floor(100 * done)}%` : phase !== "serving" && phase;
  document.title = [news, title, "brood"].filter(Boolean).join(" · ");
  Object.assign(byId("phase"), { textContent: phase, className: phaseClass(phase), hidden: !phase });

  byId("overview").hidden = !alone || alone.phase === "unreadable";
  byId("progress").value = done;
  const figures = alone ? figuresOf(alone, phase, done, fleet?.round ?? null) : [];
  fill(byId("figures"), figures, () =>
    figures.map(([name, value, hint]) =>
      make("div", make("dt", name), make("dd.figure", value), make("dd.hint", hint)),
    ),
  );

  const settings = [...(run?.settings ?? []), ...(run?.weights_hash ? [["weights", run.weights_hash]] : [])];
  fill(byId("settings"), settings, () =>
    settings.map(([name, value]) => make("div", make("dt", name), make("dd", value))),
  );
}

/**
 * @param {Run} run
 * @param {string} phase
 * @param {number} done
 * @param {Round | null} round
 * @returns {string[][]} The name, value and hint of each.
 */
function figuresOf(run, phase, done, round) {
  const moving = phase === "training" && run.read === 1;
  const left = moving ? run.seconds_left : null;
  const ends = left === null ? "" : `ends at ${clock(new Date(Date.now() + 1000 * left))}`;
  const hasSpeed = moving || phase === "finished";
  const speed = hasSpeed ? short(run.tokens_per_second) : MISSING;
  const rollouts = (hasSpeed && run.tuning?.rollouts_per_second) || 0;
  const speedHint = rollouts ? `tokens/s; ${rollouts < 10 ? rollouts.toFixed(2) : short(rollouts)} rollouts/s` : "tokens a second";
  const planned = run.steps ? `of ${grouped(run.steps)}, ${Math.floor(100 * done)}% done` : "not started";
  const validHint = run.tuning ? `the base has ${score(run.tuning.base_valid)}` : (run.objective?.unit ?? "");
  return [
    ["Step", grouped(run.step), round ? `of ${grouped(run.steps)}; ${describeRound(round)}` : planned],
    [`Held-out ${objectiveName(run)}`, score(run.valid), validHint],
    [`Training ${objectiveName(run)}`, score(run.train), run.objective?.unit ?? ""],
    ["Speed", speed, speedHint],
    ["Tokens", short(run.tokens), `in ${time(run.seconds)}`],
    ["Time left", phase === "finished" ? "Done" : time(left), ends],
  ];
}

/** @param {Round} round */
function describeRound({ scoring, finished, rollouts, tokens }) {
  return `${scoring ? "scoring" : "next"}: ${short(finished)} of ${short(rollouts)} answers, ${short(tokens)} tokens`;
}

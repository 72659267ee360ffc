// Several runs side by side: their results, and the settings that they differ in.

import { byId, fill, make, table } from "./dom.js";
import { MISSING, grouped, score, short, time } from "./format.js";
import { phaseClass } from "./overview.js";
import { seriesColour } from "./theme.js";

/**
 * Both hold ids of runs.
 * @typedef {object} Choice
 * @property {string} detailed The run whose workers, events and samples are shown. If it is gone, the first is.
 * @property {Set<string>} hidden The runs that the charts leave out.
 */

const HEADINGS = ["Run", "State", ">Held-out", ">Training", ">Steps", ">Tokens", ">Time", ">Tokens/s"];

/**
 * The cell with each run's checkbox and name, by its number. These are never replaced: a click is lost if its element
 * goes between the press and the release, and so is the focus.
 * @type {Map<number, {cell: HTMLElement, box: HTMLInputElement, name: HTMLButtonElement}>}
 */
const controls = new Map();

/**
 * @param {Run[]} runs
 * @param {Run | undefined} detailed
 * @param {Choice} choice
 * @param {() => void} onChange
 */
export function showRuns(runs, detailed, choice, onChange) {
  byId("runs").hidden = runs.length < 2;
  if (runs.length < 2) {
    // A run that is left alone has no checkbox by which to show it again.
    choice.hidden.clear();
    return;
  }
  const settings = runs.map((run) => new Map(run.settings));
  const known = settings.filter((each) => each.size > 0);
  const names = new Set(known.flatMap((each) => [...each.keys()]));
  const differing = [...names].filter(
    (name) => name !== "steps" && new Set(known.map((each) => each.get(name))).size > 1,
  );
  const scored = runs.filter((run) => run.valid !== null);
  byId("unranked").hidden = scored.every((run) => run === scored[0] || isScoredAlike(run, scored[0]));

  const nameCells = runs.map((run) => nameCell(run, run === detailed, choice, onChange));
  const focused = /** @type {HTMLElement | null} */ (document.activeElement);
  const headings = [...HEADINGS, ...differing];
  fill(byId("runs-table"), [headings, runs.map((run) => run.number)], () => [
    table(
      headings,
      nameCells.map((cell) => [cell, ...headings.slice(1).map(() => make("td"))]),
    ),
  ]);
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });

  for (const [index, run] of runs.entries()) {
    const [, phase, ...cells] = byId("runs-table").querySelector("tbody").rows[index].cells;
    fill(phase, run.phase, () => [Object.assign(make("span", run.phase), { className: phaseClass(run.phase) })]);
    const figures = [score(run.valid), score(run.train), grouped(run.step), short(run.tokens), time(run.seconds)];
    const texts = [...figures, short(run.tokens_per_second), ...differing.map((name) => settings[index].get(name))];
    for (const [column, cell] of cells.entries()) {
      const text = run.phase === "unreadable" ? MISSING : (texts[column] ?? MISSING);
      fill(cell, text, () => [text]);
      cell.className = column > figures.length ? "faint setting" : "number";
    }
    cells[0].classList.toggle("best", isBest(run, scored));
  }
}

/**
 * @param {Run} one
 * @param {Run} other
 */
const isScoredAlike = (one, other) => one.scored_on !== null && one.scored_on === other.scored_on;

/**
 * Whether other runs were scored on the same data in the same way, and none of them did better.
 * @param {Run} run
 * @param {Run[]} scored
 */
function isBest(run, scored) {
  const scores = scored.filter((other) => isScoredAlike(run, other)).flatMap((other) => other.valid ?? []);
  const best = run.objective?.direction === "maximize" ? Math.max(...scores) : Math.min(...scores);
  return scores.length > 1 && run.valid === best;
}

/**
 * @param {Run} run
 * @param {boolean} isDetailed
 * @param {Choice} choice
 * @param {() => void} onChange
 * @returns {HTMLElement}
 */
function nameCell(run, isDetailed, choice, onChange) {
  let own = controls.get(run.number);
  if (!own) {
    const box = Object.assign(make("input"), { type: "checkbox" });
    box.style.accentColor = `var(${seriesColour(run.number)})`;
    const name = make("button.quiet");
    own = { cell: make("td.name", make("span.beside", box, name)), box, name };
    controls.set(run.number, own);
  }
  const { cell, box, name } = own;
  Object.assign(box, { checked: !choice.hidden.has(run.id), ariaLabel: `Chart ${run.name}` });
  box.onchange = () => {
    if (box.checked) choice.hidden.delete(run.id);
    else choice.hidden.add(run.id);
    onChange();
  };
  fill(name, run.name, () => [run.name]);
  name.ariaPressed = String(isDetailed);
  name.onclick = () => {
    choice.detailed = run.id;
    onChange();
  };
  return cell;
}

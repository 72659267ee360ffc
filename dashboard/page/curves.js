// The charts of the objective and of speed. The server sends about as many points as there is room for, however long
// the run.

import { Chart, nearest } from "./chart.js";
import { byId, onPress, press } from "./dom.js";
import { comparable, grouped, objectiveName, score, short, tick } from "./format.js";
import { get } from "./server.js";
import { paint, seriesColour } from "./theme.js";

/**
 * @typedef {import("./chart.js").Line} Line
 * @typedef {{index: number, name: string, points: Points, base: number | null}} Curve
 */

const PIXELS_PER_POINT = 2;
/** Speed is noisier than the objective and its chart smaller, so its points are merged further. */
const PIXELS_PER_SPEED = 3;

/** The first steps would flatten all the rest, so they may run off the chart for this share of its width. */
const STEEP_START = 0.03;

/** @type {[number, number]} The range of a chart with nothing in it. */
const EMPTY = [0, 1];

const view = {
  axis: /** @type {Axis} */ ("steps"),
  logarithmic: false,
  zoom: /** @type {[number, number] | null} */ (null),
};

/** @type {Map<string, {query: string, revision: string, points: Points}>} By the id of the run. */
const fetched = new Map();
/** @type {{objective: Chart, speed: Chart}} */
let charts;

/** @param {() => void} onChange Called when the user wants to see something else. */
export function startCurves(onChange) {
  const change = (/** @type {Partial<typeof view>} */ changes) => {
    Object.assign(view, changes);
    onChange();
  };
  onPress(byId("axis"), (axis) => change({ axis, zoom: null }));
  byId("logarithmic").onclick = () => change({ logarithmic: !view.logarithmic, zoom: null });
  byId("unzoom").onclick = () => change({ zoom: null });
  byId("show-train").onchange = byId("show-valid").onchange = onChange;
  const onZoom = (/** @type {[number, number] | null} */ zoom) => {
    // Closer than this, an axis has no ticks left to tell its ends apart.
    if (!zoom || zoom[1] - zoom[0] >= Math.max(view.axis === "seconds" ? 0.01 : 2, zoom[1] * 1e-9)) change({ zoom });
  };
  charts = {
    objective: new Chart(byId("objective-chart"), { tick, value: score }, onZoom),
    speed: new Chart(byId("speed-chart"), { tick, value: (speed) => `${short(speed)}/s` }, onZoom),
  };
}

/**
 * @param {Run[]} runs
 * @param {Run} detailed
 * @param {Set<string>} hidden The ids of the runs to leave out.
 * @param {LoggedEvent[]} events Those to mark on the chart of speed.
 */
export async function showCurves(runs, detailed, hidden, events) {
  const gone = [...fetched.keys()].filter((id) => !runs.some((run) => run.id === id));
  // A stretch of the runs that were here says nothing of those that have taken their place.
  if (gone.length > 0 && gone.length === fetched.size) view.zoom = null;
  for (const id of gone) fetched.delete(id);
  // One chart has one objective. A run that has not started has none yet, so it gives way to one that has.
  const leading = [detailed, ...runs].find((run) => run.objective) ?? detailed;
  const { axis, logarithmic, zoom } = view;
  const points = Math.ceil(byId("objective-chart").clientWidth / PIXELS_PER_POINT) * (logarithmic ? 4 : 1);
  const query = `axis=${axis}&points=${points}${zoom ? `&from=${zoom[0].toFixed(4)}&to=${zoom[1].toFixed(4)}` : ""}`;
  const wanted = runs.filter((run) => run.objective && !hidden.has(run.id) && comparable(run, leading));
  const curves = await Promise.all(wanted.map((run) => fetchCurve(run, query)));
  const overlaid = runs.length > 1;

  press(byId("axis"), axis);
  byId("logarithmic").ariaPressed = String(logarithmic);
  byId("unzoom").hidden = !zoom;
  byId("objective").classList.toggle("overlaid", overlaid);
  const merged = overlaid ? 1 : (curves[0]?.points.steps_per_point ?? 1);
  const name = objectiveName(leading);
  const hints = [leading.objective?.unit, merged > 1 && `mean and range of every ${grouped(merged)} steps`];
  byId("objective-name").textContent = name[0].toUpperCase() + name.slice(1);
  byId("objective-hint").textContent = hints.filter(Boolean).join("; ");

  const xs = curves.flatMap(({ points }) => [points.x[0], points.x[points.x.length - 1]]).filter((x) => x > 0);
  /** @type {[number, number]} */
  const xRange = zoom ?? (logarithmic ? [Math.min(...xs), Math.max(...xs) * 1.01] : [0, Math.max(...xs) * 1.005]);
  const frame = { axis, logarithmic: logarithmic && xs.length > 0, xRange: xs.length > 0 ? xRange : EMPTY };
  const results = curves.flatMap((curve) => objectiveLines(curve, overlaid));
  const showsStart = zoom || logarithmic || leading.tuning;
  const skipped = showsStart ? 0 : STEEP_START * Math.min(...curves.map(({ points }) => points.x.at(-1) ?? Infinity));
  charts.objective.draw({ ...frame, lines: results, yRange: rangeOf(results, skipped), marks: [] });
  const speeds = curves.map((curve) => speedLine(curve, overlaid));
  const marks = overlaid || curves.length === 0 ? [] : marksOf(events, curves[0].points);
  charts.speed.draw({ ...frame, lines: speeds, yRange: [0, rangeOf(speeds, 0)[1]], marks });
}

/**
 * @param {Run} run
 * @param {string} query
 * @returns {Promise<Curve>}
 */
async function fetchCurve(run, query) {
  const index = run.number;
  let known = fetched.get(run.id);
  // New steps change nothing in a stretch that ends before them.
  const settled = view.zoom !== null && view.zoom[1] < (known?.points.x.at(-1) ?? -Infinity);
  if (known?.query !== query || (known.revision !== run.curves_revision && !settled)) {
    known = { query, revision: run.curves_revision, points: await get(`dashboard/runs/${index}/curves?${query}`) };
    fetched.set(run.id, known);
  }
  return { index, name: run.name, points: known.points, base: run.tuning?.base_valid ?? null };
}

/**
 * @param {Curve} curve
 * @param {boolean} overlaid
 * @returns {Line[]}
 */
function objectiveLines({ index, name, points, base }, overlaid) {
  const [showsTrain, showsValid] = [byId("show-train").checked, byId("show-valid").checked];
  /** @type {Line} */
  const train = { label: "Training", colour: seriesColour(0), x: points.x, y: points.train, look: "plain" };
  /** @type {Line} */
  const valid = { label: "Held-out", colour: seriesColour(1), x: points.valid_x, y: points.valid, look: "dots" };
  if (base !== null && !view.logarithmic && !view.zoom) Object.assign(valid, { x: [0, ...valid.x], y: [base, ...valid.y] });
  if (overlaid) {
    Object.assign(train, {
      label: `${name}, training`,
      colour: seriesColour(index),
      look: showsValid ? "faint" : "plain",
    });
    Object.assign(valid, { label: `${name}, held-out`, colour: seriesColour(index) });
  } else {
    train.band = [points.lowest, points.highest];
  }
  return [...(showsTrain ? [train] : []), ...(showsValid ? [valid] : [])];
}

/**
 * @param {Curve} curve
 * @param {boolean} overlaid
 * @returns {Line}
 */
function speedLine({ index, name, points }, overlaid) {
  const room = byId("speed-chart").clientWidth / PIXELS_PER_SPEED;
  const group = 2 ** Math.max(0, Math.ceil(Math.log2(points.x.length / room)));
  /** @type {{colour: string, x: number[], y: number[]}} */
  const line = { colour: seriesColour(index), x: [], y: [] };
  for (let first = 0; first < points.x.length; first += group) {
    const speeds = points.tokens_per_second.slice(first, first + group);
    line.x.push(points.x[first + speeds.length - 1]);
    line.y.push(speeds.length / speeds.reduce((seconds, speed) => seconds + 1 / speed, 0));
  }
  return overlaid ? { ...line, label: name, look: "plain" } : { ...line, label: "Tokens", look: "area" };
}

/**
 * @param {Line[]} lines
 * @param {number} from Values to the left of this are left out.
 * @returns {[number, number]}
 */
export function rangeOf(lines, from) {
  let [low, high] = [Infinity, -Infinity];
  for (const { x, y } of lines) {
    for (const value of y.filter((_, at) => x[at] >= from)) {
      [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  const margin = (high - low) * 0.08 || Math.abs(high) * 0.05 || 1;
  return low <= high ? [low - margin, high + margin] : EMPTY;
}

/**
 * @param {LoggedEvent[]} events
 * @param {Points} points
 */
function marksOf(events, { x, step }) {
  const colours = new Map([
    ["joined", paint("--good", 0.6)],
    ["left", paint("--bad", 0.7)],
  ]);
  return events.flatMap(({ event, role, step: at = 0 }) => {
    const [colour, within] = [colours.get(event), step[0] <= at && at <= step[step.length - 1]];
    return colour && within && role === "train" ? [{ x: x[nearest(step, at)], colour }] : [];
  });
}

// Asks the server for its state every second, and whenever the user wants to see something else.

import { showCurves, startCurves } from "./curves.js";
import { byId } from "./dom.js";
import { showEvents } from "./events.js";
import { counted, sentence } from "./format.js";
import { showModels } from "./models.js";
import { showOverview } from "./overview.js";
import { showPrompt } from "./prompt.js";
import { showRuns } from "./runs.js";
import { showSamples } from "./samples.js";
import { get } from "./server.js";
import { startTheme } from "./theme.js";
import { showTuning } from "./tuning.js";
import { showWorkers } from "./workers.js";

const REFRESH_MS = 1000;
/** A tab that nobody sees only keeps its title current. */
const HIDDEN_REFRESH_MS = 5000;

/** Tells this page from others at the server. */
const PAGE = Math.floor(Math.random() * 2 ** 52);

/** @type {import("./runs.js").Choice} */
const choice = { detailed: "", hidden: new Set() };

/** @type {State} The latest that the server has given. */
let state = { fleet: null, runs: [], runs_left_out: 0, tells_of_end: false, has_ended: false };

/** The timeline that is shown, and what it was fetched for. */
let shown = { run: "", revision: "", events: /** @type {LoggedEvent[]} */ ([]) };

/** Aborted to end the present pause. During a refresh, that makes the next one follow at once. */
let pausing = new AbortController();
const onChange = () => pausing.abort();

const detailedRun = () => state.runs.find((run) => run.id === choice.detailed) ?? state.runs.at(0);

/** @param {string[]} lines */
function showNotice(lines) {
  const text = lines.join(" ");
  if (byId("notice").textContent !== text) Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

/** @param {Run} run */
async function showTimeline(run) {
  if (shown.run === run.id && shown.revision === run.timeline_revision) return;
  /** @type {Timeline} */
  const timeline =
    run.phase === "unreadable" ? { events: [], samples: [] } : await get(`dashboard/runs/${run.number}/story`);
  showSamples(timeline, shown.run !== run.id, run.tuning !== null);
  shown = { run: run.id, revision: run.timeline_revision, events: timeline.events };
}

/**
 * Shows all that needs no further request. Without a connection, nothing that was live is known any more.
 * @param {boolean} isOffline
 */
function showState(isOffline) {
  const fleet = isOffline ? null : state.fleet;
  const mayBeLive = (/** @type {Run} */ run) => ["training", "waiting"].includes(run.phase);
  const runs = state.runs.map((run) =>
    isOffline && mayBeLive(run) ? { ...run, phase: "offline", tokens_per_second: null } : run,
  );
  const run = runs.find((each) => each.id === detailedRun()?.id);
  showOverview(fleet, runs, run, isOffline);
  showRuns(runs, run, choice, onChange);
  showWorkers(fleet, run);
  showModels(fleet);
}

/** @returns {string[]} */
function notices() {
  const { runs, runs_left_out, has_ended } = state;
  const ending = runs[0]?.phase === "finished" ? "has finished" : "was stopped, and the same command resumes it";
  return [
    ...(has_ended ? [`The run ${ending}. Its server has ended; “brood dashboard DIR” shows the run again.`] : []),
    ...runs.filter((run) => run.read < 1).map((run) => `Reading ${run.name}: ${Math.floor(100 * run.read)}%.`),
    ...runs.filter((run) => run.problem).map((run) => `${run.name}: ${run.problem}.`),
    ...(runs_left_out > 0 ? [`There is no room for ${counted(runs_left_out, "newer run")}.`] : []),
  ];
}

async function refresh() {
  state = await get("dashboard/state");
  const { fleet, runs } = state;
  const run = detailedRun();
  for (const id of ["objective", "speed", "samples"]) byId(id).hidden = !run;
  byId("side").hidden = false;
  document.body.classList.toggle("runless", !run);
  showState(false);
  showNotice(notices());
  if (run) {
    await showTimeline(run);
    await showCurves(runs, run, choice.hidden, shown.events);
  }
  await showTuning(run);
  showEvents([...(run ? shown.events : []), ...(fleet?.events ?? [])]);
  await showPrompt(fleet);
}

/** @param {Error} error Why a refresh has failed. */
function showOffline(error) {
  void showPrompt(null);
  // A server that has told of its run's end is not missed.
  if (state.has_ended) return;
  showState(true);
  const advice = state.tells_of_end ? ["If the run has ended, “brood dashboard DIR” shows all of it."] : [];
  showNotice([sentence(error.message), "This is the last that is known, and the page keeps trying.", ...advice]);
}

/**
 * A run's own server does the waiting, so that it can cut it short when the run ends, and then wait for this page.
 * @param {boolean} isOffline
 */
async function pause(isOffline) {
  const { signal } = pausing;
  const milliseconds = document.hidden ? HIDDEN_REFRESH_MS : REFRESH_MS;
  if (state.tells_of_end && !isOffline) {
    const query = `page=${PAGE}&milliseconds=${milliseconds}&has_seen_end=${state.has_ended}`;
    const hasWaited = await get(`dashboard/pause?${query}`, signal).then(
      () => !state.has_ended,
      () => false,
    );
    if (hasWaited) return;
  }
  if (signal.aborted) return;
  await new Promise((resolve) => {
    signal.onabort = resolve;
    setTimeout(resolve, milliseconds);
  });
}

startTheme(onChange);
startCurves(onChange);
document.onvisibilitychange = onChange;

for (;;) {
  pausing = new AbortController();
  let isOffline = false;
  try {
    await refresh();
  } catch (error) {
    isOffline = true;
    showOffline(/** @type {Error} */ (error));
  }
  if (isOffline || state.runs.every((run) => run.read === 1)) await pause(isOffline);
}

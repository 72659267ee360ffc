// Asks the server for its state every second, and whenever the user wants to see something else.

import { showCurves, startCurves } from "./curves.js";
import { byId } from "./dom.js";
import { showEvents } from "./events.js";
import { showModels } from "./models.js";
import { showOverview, showPhase } from "./overview.js";
import { showPrompt } from "./prompt.js";
import { showRuns } from "./runs.js";
import { showSamples } from "./samples.js";
import { get } from "./server.js";
import { startTheme } from "./theme.js";
import { showTuning } from "./tuning.js";
import { showWorkers } from "./workers.js";

const REFRESH_MS = 1000;

/** @type {import("./runs.js").Choice} */
const choice = { detailed: 0, hidden: new Set() };

/** The timeline that is shown, and what it was fetched for. */
let shown = { run: -1, revision: "", events: /** @type {LoggedEvent[]} */ ([]) };

/** Ends the present pause. Called during a refresh, it makes the next one follow at once. */
let wake = () => {};
const onChange = () => wake();

/** @param {string[]} lines */
function showNotice(lines) {
  Object.assign(byId("notice"), { textContent: lines.join(" "), hidden: lines.length === 0 });
}

/** @param {Run} run */
async function showTimeline(run) {
  const index = choice.detailed;
  if (shown.run === index && shown.revision === run.timeline_revision) return;
  /** @type {Timeline} */
  const timeline = await get(`dashboard/runs/${index}/story`);
  showSamples(timeline, shown.run !== index, run.tuning !== null);
  shown = { run: index, revision: run.timeline_revision, events: timeline.events };
}

/** @returns {Promise<boolean>} Whether the server has more to read. */
async function refresh() {
  /** @type {State} */
  const state = await get("dashboard/state");
  const { fleet, runs } = state;
  if (choice.detailed >= runs.length) choice.detailed = 0;
  const run = runs.at(choice.detailed);
  for (const id of ["objective", "speed", "samples"]) byId(id).hidden = !run;
  byId("side").hidden = false;
  document.body.classList.toggle("runless", !run);
  showOverview(state, run);
  showRuns(runs, choice, onChange);
  showWorkers(fleet, run);
  showModels(fleet);

  const unread = runs.filter((each) => each.read < 1);
  showNotice([
    ...unread.map((each) => `Reading ${each.name}: ${Math.floor(100 * each.read)}%.`),
    ...runs.filter((each) => each.problem).map((each) => `${each.name}: ${each.problem}.`),
  ]);
  if (run) {
    await showTimeline(run);
    await showCurves(runs, choice, shown.events);
  }
  await showTuning(run, choice.detailed);
  showEvents([...(run ? shown.events : []), ...(fleet?.events ?? [])]);
  await showPrompt(fleet);
  return unread.length > 0;
}

startTheme(onChange);
startCurves(onChange);
document.onvisibilitychange = onChange;

for (;;) {
  const woken = new Promise((resolve) => (wake = () => resolve(null)));
  const more = await refresh().catch((error) => {
    showPhase("offline");
    const advice = shown.run < 0 ? [] : ["If the run has ended, “brood dashboard DIR” shows all of it."];
    showNotice([`No news from the server (${error.message}); trying again.`, ...advice]);
  });
  // A tab that nobody sees only keeps its title current.
  const pause = more ? 0 : REFRESH_MS * (document.hidden ? 30 : 1);
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pause))]);
}

// The list of joins, losses and whatever else happened, newest first.

import { byId, fill, make } from "./dom.js";
import { clock, counted, grouped } from "./format.js";

/**
 * @param {Logged} logged
 * @returns {[string, string]} Its tone and its words.
 */
function tell(logged) {
  switch (logged.event) {
    case "started":
      return ["", `${logged.step ? "Resumed" : "Started"} with ${counted(logged.workers, "worker")}`];
    case "joined":
      return ["good", `${logged.worker} joined`];
    case "left":
      return ["bad", `${logged.worker} left: ${logged.reason}`];
    case "notice":
      return ["", logged.message];
    case "warning":
      return ["wary", logged.message];
    case "stopped":
      return ["wary", "Stopped and saved"];
    case "finished":
      return ["good", "Finished"];
  }
}

/** @param {Logged} logged */
function item(logged) {
  const [[tone, words], date] = [tell(logged), new Date(1000 * logged.time)];
  const step = logged.step === undefined ? "" : `step ${grouped(logged.step)} · `;
  const when = Object.assign(make("time", step + clock(date)), { title: date.toLocaleString() });
  return make(`li.${tone}`, make("i.swatch"), make("span", words), when);
}

/** @param {Logged[]} unordered */
export function showEvents(unordered) {
  const events = unordered.toSorted((one, other) => one.time - other.time);
  fill(byId("events-list"), events, () =>
    events.length > 0 ? events.map(item).reverse() : [make("li.empty", "Nothing yet")],
  );
}

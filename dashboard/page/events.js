// The list of joins, losses and whatever else happened, newest first.

import { byId, fill, make } from "./dom.js";
import { clock, counted, grouped } from "./format.js";

/**
 * @param {LoggedEvent} logged
 * @returns {[string, string]} Its tone and its words.
 */
function describe(logged) {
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
      return ["warning", logged.message];
    case "stopped":
      return ["warning", "Stopped and saved"];
    case "finished":
      return ["good", "Finished"];
  }
}

/** @param {LoggedEvent} logged */
function item(logged) {
  const [[tone, words], date] = [describe(logged), new Date(1000 * logged.time)];
  const step = logged.step === undefined ? "" : `step ${grouped(logged.step)} · `;
  const when = Object.assign(make("time", step + clock(date)), { title: date.toLocaleString() });
  return make(`li.${tone}`, make("i.swatch"), make("span", words), when);
}

/** @param {LoggedEvent[]} unordered */
export function showEvents(unordered) {
  const events = unordered.toSorted((one, other) => one.time - other.time);
  fill(byId("events-list"), events, () =>
    events.length > 0 ? events.map(item).reverse() : [make("li.empty", "Nothing yet")],
  );
}

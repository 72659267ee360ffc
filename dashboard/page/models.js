// The table of served models, and how busy each is.

import { byId, fill, make, table } from "./dom.js";
import { grouped } from "./format.js";

/** @type {[string, keyof Usage][]} */
const COLUMNS = [
  ["Workers", "workers"],
  ["Running", "running"],
  ["Waiting", "waiting"],
  ["Completed", "completed"],
  ["Refused", "refused"],
  ["Failed", "failed"],
  ["Tokens", "tokens"],
];

/** @param {Fleet | null} fleet */
export function showModels(fleet) {
  const models = fleet?.usage ?? [];
  byId("models").hidden = models.length === 0;
  fill(byId("models-table"), models, () => {
    const rows = models.map(([name, usage]) => [
      make("td.name", name),
      ...COLUMNS.map(([, key]) => make(usage[key] ? "td.number" : "td.number.faint", grouped(usage[key]))),
    ]);
    return [table(["Name", ...COLUMNS.map(([heading]) => `>${heading}`)], rows)];
  });
}

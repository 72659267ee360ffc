// The table of workers.

import { byId, fill, make, table } from "./dom.js";
import { MISSING, counted, grouped, short } from "./format.js";

/** @type {Record<string, string>} Any other health gets a warning. */
const TONES = { healthy: "good", silent: "bad", "too slow": "bad" };

/**
 * @param {Fleet | null} fleet
 * @param {Run | undefined} run Without a fleet, the workers that it finished with are shown.
 */
export function showWorkers(fleet, run) {
  const workers = fleet?.workers ?? run?.workers ?? [];
  byId("workers").hidden = !fleet && workers.length === 0;
  byId("workers-hint").textContent = fleet ? describe(fleet) : `at the end of ${run?.name}`;
  const largest = Math.max(...workers.map((worker) => worker.share));
  fill(byId("workers-table"), workers, () => [
    workers.length === 0
      ? make("p.empty", "None is connected. ", make("code", "brood worker --coordinator HOST:PORT"), " adds one.")
      : table(
          ["Name", "Health", "Share", ">Tokens/s", "Device", "Serves"],
          workers.map((worker) => row(worker, largest)),
        ),
  ]);
}

/** @param {Fleet} fleet */
function describe({ workers, worker_count, phase, update }) {
  const cut = worker_count > workers.length ? `; the ${workers.length} least healthy are listed` : "";
  return `${grouped(worker_count)} connected${phase === "training" ? `, updating by ${update}` : ""}${cut}`;
}

/**
 * @param {FleetWorker} worker
 * @param {number} largest The share that fills a bar.
 */
function row({ name, device, health, share, tokens_per_second, models = [], sequences = 0 }, largest) {
  const bar = Object.assign(make("progress"), { value: share / largest || 0, ariaHidden: "true" });
  const trains = tokens_per_second > 0;
  const busy = sequences > 0 ? `, ${counted(sequences, "sequence")}` : "";
  return [
    make("td.name", name),
    make("td", make(`span.pill.${TONES[health] ?? "warning"}`, health)),
    trains ? make("td", make("span.beside", bar, `${(100 * share).toFixed(1)}%`)) : make("td.faint", MISSING),
    trains ? make("td.number", short(tokens_per_second)) : make("td.number.faint", MISSING),
    make("td.faint", device),
    make("td.faint", models.length > 0 ? models.join(", ") + busy : MISSING),
  ];
}

// Numbers for people to read, written as the terminal writes them.

export const MISSING = "–";

/** @param {number} number */
export const grouped = (number) => Math.round(number).toLocaleString("en-US");

/**
 * @param {number} number
 * @param {string} thing
 */
export const counted = (number, thing) => `${grouped(number)} ${thing}${number === 1 ? "" : "s"}`;

/** @param {string} words As an error has them: without a capital or a full stop. */
export const sentence = (words) => words.charAt(0).toUpperCase() + words.slice(1) + (/[.!?]$/.test(words) ? "" : ".");

/** @param {number | null} value Of an objective. */
export const score = (value) => (value === null ? MISSING : value.toFixed(4));

/** @param {Run} run */
export const objectiveName = (run) => run.objective?.name ?? "result";

/**
 * Whether two runs are judged by the same number, and so can share a chart.
 * @param {Run} one
 * @param {Run} other
 */
export const comparable = (one, other) =>
  one.objective?.name === other.objective?.name && one.objective?.unit === other.objective?.unit;

/**
 * @param {number} fewest
 * @param {number} most
 * @returns {(number: number) => string} With so many digits and a prefix, as `1.05M`.
 */
function compact(fewest, most) {
  const digits = { minimumSignificantDigits: fewest, maximumSignificantDigits: most };
  const format = new Intl.NumberFormat("en-US", { notation: "compact", ...digits });
  return (number) => format.format(number).replace("K", "k").replace("B", "G");
}

const threeDigits = compact(3, 3);

/** @param {number | null} number */
export const short = (number) => (number === null ? MISSING : number < 1000 ? grouped(number) : threeDigits(number));

/** For an axis, whose ticks may lie close together far from 0. */
export const tick = compact(1, 8);

/** @type {[string, number][]} */
const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

/**
 * As `2 h 5 min`.
 * @param {number | null} seconds
 * @param {number} units How many are shown, from the largest.
 * @param {number} decimals Of a second.
 */
export function time(seconds, units = 2, decimals = 0) {
  if (seconds === null) return MISSING;
  let rest = Number(seconds.toFixed(decimals));
  const parts = UNITS.map(([name, size]) => {
    const count = size === 1 ? Number(rest.toFixed(decimals)) : Math.floor(rest / size);
    rest -= count * size;
    return count > 0 ? `${count} ${name}` : "";
  });
  const first = parts.findIndex(Boolean);
  return first < 0
    ? "0 s"
    : parts
        .slice(first, first + units)
        .filter(Boolean)
        .join(" ");
}

/**
 * A time of day where the browser is, with its date unless that is today's.
 * @param {Date} date
 */
export function clock(date) {
  const today = date.toDateString() === new Date().toDateString();
  const day = today ? "" : `${date.toLocaleDateString(undefined, { month: "short", day: "numeric" })}, `;
  return day + date.toLocaleTimeString(undefined, { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
}

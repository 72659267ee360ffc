// A line chart on uPlot that fills its element, reads out the values under the pointer, and reports a dragged stretch.

import { make } from "./dom.js";
import { grouped, short, tick, time } from "./format.js";
import { paint, swatch } from "./theme.js";

/**
 * @typedef {object} Line
 * @property {string} label
 * @property {string} colour A variable of the style sheet.
 * @property {number[]} x
 * @property {number[]} y
 * @property {"plain" | "faint" | "area" | "dots"} look
 * @property {[number[], number[]]} [band] The lowest and the highest values behind each point.
 *
 * @typedef {object} Picture
 * @property {Line[]} lines
 * @property {Axis} axis
 * @property {boolean} logarithmic
 * @property {[number, number]} xRange
 * @property {[number, number]} yRange
 * @property {{x: number, colour: string}[]} marks
 *
 * @typedef {{tick: (value: number, gap: number) => string, value: (value: number) => string}} Units
 */

const FONT = "11px Inter, system-ui, sans-serif";
const MAX_DOTS = 100;
const MAX_READOUT_ROWS = 12;
const DAY = 86400;
const TIME_TICKS = [0.001, 0.01, 0.1, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200];
const WHOLE_TICKS = Array.from({ length: 20 }, (_, power) => [1, 2, 5].map((lead) => lead * 10 ** power)).flat();

/** @type {Record<Axis, Units & {ticks: number[]}>} */
const AXES = {
  steps: {
    ticks: WHOLE_TICKS,
    tick: (x, gap) => (gap < 1000 ? grouped(x) : tick(x)),
    value: (x) => `step ${grouped(x)}`,
  },
  tokens: { ticks: WHOLE_TICKS, tick, value: (x) => `${short(x)} tokens` },
  seconds: {
    ticks: [...TIME_TICKS, ...WHOLE_TICKS.map((days) => days * DAY)],
    tick: (x) => time(x, 4, 3),
    value: (x) => time(x, 3, 1),
  },
};

/**
 * @param {number[]} sorted
 * @param {number} value
 * @returns {number} The index of the element that is nearest to `value`, or -1 if there is none.
 */
export function nearest(sorted, value) {
  const after = sorted.findIndex((element) => element >= value);
  if (after <= 0) return after < 0 ? sorted.length - 1 : 0;
  return value - sorted[after - 1] < sorted[after] - value ? after - 1 : after;
}

/**
 * uPlot's own never end if the axis starts just under a power of ten, such as at 0.097.
 * @param {number} from
 * @param {number} to
 * @returns {number[]} Every number of one digit between them.
 */
function logarithmicTicks(from, to) {
  const [least, most] = [from, to].map((end) => Math.floor(Math.log10(end)));
  const powers = Array.from({ length: most - least + 1 }, (_, index) => least + index);
  const ticks = powers.flatMap((power) => [1, 2, 3, 4, 5, 6, 7, 8, 9].map((digit) => Number(`${digit}e${power}`)));
  return ticks.filter((value) => from <= value && value <= to);
}

/**
 * A line's series for uPlot: itself, and the edges of its band.
 * @param {Line} line
 * @returns {uPlot.Series[]}
 */
function seriesOf({ colour, look, band, x }) {
  const [solid, dotted] = [paint(colour), look === "dots" && x.length <= MAX_DOTS];
  const edge = { stroke: "transparent", spanGaps: true, points: { show: false } };
  const own = {
    stroke: look === "faint" ? paint(colour, 0.4) : solid,
    fill: look === "area" ? paint(colour, 0.1) : undefined,
    width: look === "dots" ? 1.75 : 1.5,
    spanGaps: true,
    points: { show: dotted || x.length === 1, size: 6, fill: solid, stroke: paint("--card"), width: 1 },
  };
  return band ? [edge, edge, own] : [own];
}

export class Chart {
  /** @type {uPlot | null} */
  #plot = null;
  /** All that the plot was built for. While it stays the same, only the data is replaced. */
  #design = "";
  /** @type {Picture} */
  #picture = { lines: [], axis: "steps", logarithmic: false, xRange: [0, 1], yRange: [0, 1], marks: [] };
  #readout = make("div.readout");
  /** @type {HTMLElement} */
  #element;
  /** @type {Units} */
  #units;
  /** @type {(stretch: [number, number] | null) => void} */
  #onZoom;

  /**
   * @param {HTMLElement} element
   * @param {Units} units Of the vertical axis.
   * @param {(stretch: [number, number] | null) => void} onZoom
   */
  constructor(element, units, onZoom) {
    [this.#element, this.#units, this.#onZoom] = [element, units, onZoom];
    element.ondblclick = () => onZoom(null);
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(element);
  }

  /** @param {Picture} picture */
  draw(picture) {
    const lines = picture.lines.filter((line) => line.x.length > 0);
    const series = lines.map(seriesOf);
    const design = JSON.stringify([series, picture.axis, picture.logarithmic]);
    this.#picture = { ...picture, lines };
    if (design !== this.#design) {
      this.#plot?.destroy();
      [this.#plot, this.#design] = [null, design];
    }
    if (lines.length === 0) return;
    const data = uPlot.join(lines.map((line) => [line.x, ...(line.band ?? []), line.y]));
    if (this.#plot) return this.#plot.setData(data);
    this.#plot = new uPlot(this.#options(series), data, this.#element);
    this.#readout.hidden = true;
    this.#plot.over.append(this.#readout);
  }

  #size() {
    return { width: this.#element.clientWidth, height: this.#element.clientHeight };
  }

  /**
   * @param {uPlot.Series[][]} series Of each line.
   * @returns {uPlot.Options}
   */
  #options(series) {
    const { lines, logarithmic } = this.#picture;
    /** @type {uPlot.Band[]} */
    const bands = lines.flatMap(({ band, colour }, index) => {
      const lowest = 1 + series.slice(0, index).flat().length;
      return band ? [{ series: [lowest + 1, lowest], fill: paint(colour, 0.16) }] : [];
    });
    return {
      ...this.#size(),
      series: [{}, ...series.flat()],
      bands,
      axes: this.#axes(),
      scales: {
        x: { time: false, distr: logarithmic ? 3 : 1, range: () => this.#picture.xRange },
        y: { range: () => this.#picture.yRange },
      },
      padding: [6, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 6 } },
      hooks: {
        draw: [(plot) => this.#mark(plot)],
        setCursor: [(plot) => this.#readOut(plot)],
        setSelect: [(plot) => this.#zoom(plot)],
      },
    };
  }

  /** @returns {uPlot.Axis[]} */
  #axes() {
    const { axis, logarithmic } = this.#picture;
    const look = {
      stroke: paint("--faint"),
      font: FONT,
      ticks: { show: false },
      grid: { stroke: paint("--grid"), width: 1 },
    };
    /** @type {(units: Units) => uPlot.Axis.DynamicValues} */
    const labels = (units) => (_plot, ticks, _axis, _space, gap) =>
      ticks.map((value) => (value === null ? "" : units.tick(value, logarithmic ? Infinity : gap)));
    const space = () => (axis === "seconds" || this.#picture.xRange[0] > 1e5 ? 100 : 64);
    const splits = () => logarithmicTicks(...this.#picture.xRange);
    const across = logarithmic ? { splits } : { incrs: AXES[axis].ticks, space };
    return [
      { ...look, ...across, size: 24, values: labels(AXES[axis]) },
      { ...look, size: 44, space: 36, values: labels(this.#units) },
    ];
  }

  /** @param {uPlot} plot */
  #mark(plot) {
    const { ctx, bbox } = plot;
    const [from, to] = this.#picture.xRange;
    for (const { x, colour } of this.#picture.marks.filter(({ x }) => from <= x && x <= to)) {
      ctx.fillStyle = colour;
      ctx.fillRect(Math.round(plot.valToPos(x, "x", true)), bbox.top, Math.round(devicePixelRatio), bbox.height);
    }
  }

  /** @param {uPlot} plot */
  #readOut(plot) {
    const { lines, axis } = this.#picture;
    const [left, index] = [plot.cursor.left ?? -1, plot.cursor.idx ?? -1];
    this.#readout.hidden = left < 0 || index < 0;
    if (this.#readout.hidden) return;
    const x = plot.data[0][index];
    const row = (/** @type {Line} */ line) => {
      const at = nearest(line.x, x);
      const elsewhere =
        line.look === "dots" && line.x[at] !== x && make("span.hint", `at ${AXES[axis].value(line.x[at])}`);
      return make("div", swatch(line.colour), line.label, elsewhere, make("b", this.#units.value(line.y[at])));
    };
    const reaching = lines.filter((line) => line.look === "dots" || x <= line.x[line.x.length - 1]);
    const y = plot.posToVal(plot.cursor.top ?? 0, "y");
    const distance = (/** @type {Line} */ line) => Math.abs(line.y[nearest(line.x, x)] - y);
    const closest = reaching.toSorted((one, other) => distance(one) - distance(other)).slice(0, MAX_READOUT_ROWS);
    const rows = reaching.filter((line) => closest.includes(line)).map(row);
    this.#readout.replaceChildren(make("div.hint", AXES[axis].value(x)), ...rows);
    const [width, room] = [this.#readout.offsetWidth, plot.over.clientWidth];
    this.#readout.style.left = `${Math.max(0, left + width + 12 > room ? left - width - 12 : left + 12)}px`;
  }

  /** @param {uPlot} plot */
  #zoom(plot) {
    const { left, width } = plot.select;
    if (width <= 0) return;
    this.#onZoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
  }
}

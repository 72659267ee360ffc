// Light, dark, or as the system is; and the style sheet's colours, for the canvas that charts are drawn on.

import { byId, make } from "./dom.js";
import { recall, remember } from "./remembered.js";

const THEMES = ["", "light", "dark"];
const SERIES_COLOURS = 8;

/** @param {() => void} onChange */
export function startTheme(onChange) {
  const show = () => {
    document.documentElement.dataset.theme = recall("theme");
    byId("theme").textContent = `Theme: ${recall("theme") || "auto"}`;
  };
  byId("theme").onclick = () => {
    remember("theme", THEMES[(THEMES.indexOf(recall("theme")) + 1) % THEMES.length]);
    show();
    onChange();
  };
  matchMedia("(prefers-color-scheme: dark)").onchange = onChange;
  show();
}

/** @param {number} index */
export const seriesColour = (index) => `--series-${index % SERIES_COLOURS}`;

/**
 * @param {string} variable
 * @param {number} opacity
 * @returns {string} What a colour of the style sheet is under the present theme.
 */
export function paint(variable, opacity = 1) {
  const probe = document.body.appendChild(make("i"));
  probe.style.color = `var(${variable})`;
  const rgb = getComputedStyle(probe).color;
  probe.remove();
  return rgb.replace("rgb(", "rgba(").replace(")", `, ${opacity})`);
}

/**
 * @param {string} variable
 * @returns {HTMLElement}
 */
export function swatch(variable) {
  const dot = make("i.swatch");
  dot.style.background = `var(${variable})`;
  return dot;
}

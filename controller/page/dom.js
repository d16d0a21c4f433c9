// Elements and numbers. Names come from jobs, so they only ever become text nodes.

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * @param {string[]} heading
 * @param {HTMLElement[]} rows
 */
function table(heading, rows) {
  const cells = heading.map((text) => make("th", "", text));
  return make("table", "", make("thead", "", make("tr", "", ...cells)), make("tbody", "", ...rows));
}

/**
 * @param {HTMLElement} element
 * @param {number} share
 */
function shaded(element, share) {
  element.style.setProperty("--strength", `${100 * Math.min(1, share || 0)}%`);
  return element;
}

/**
 * Three significant digits, in the largest unit that leaves some before the point.
 * @param {number} value
 * @param {number} step
 * @param {string[]} units
 */
function scaled(value, step, units) {
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(Math.abs(value)) / Math.log(step))));
  return `${Number((value / step ** power).toPrecision(3))}${units[power]}`;
}

/**
 * @param {number | null | undefined} value
 * @param {string} [unit]
 */
function amount(value, unit) {
  if (value === null || value === undefined) return "not measured";
  if (unit === "ns") return value < 6e11 ? scaled(value, 1000, [" ns", " µs", " ms", " s"]) : scaled(value / 6e10, 60, [" min", " h"]);
  if (unit === "bytes") return scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
  return Number.isInteger(value) && value < 1e6 ? value.toLocaleString("en") : scaled(value, 1000, ["", "k", "M", "G", "T"]);
}

/** @param {number} share */
function percent(share) {
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

/** @param {number} change */
function points(change) {
  return `${change < 0 ? "−" : "+"}${Math.abs(100 * change).toFixed(1)}`;
}

const data = /** @type {Data} */ (JSON.parse(byId("data").textContent ?? ""));

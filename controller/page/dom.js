// Helpers that make elements and format numbers, and the page's data.
//
// Names come from jobs and may hold markup, so they only ever become text nodes.

const withSeparators = new Intl.NumberFormat("en");

/** With this many samples or fewer, whole percentages are enough to tell any two counts apart. */
const FEW_SAMPLES = 100;

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * Escapes the characters that would be invisible, break the line, or reverse its direction.
 * @param {string} text
 */
function printable(text) {
  return text.replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, (character) =>
    character === "\n" ? "\\n" : `\\u{${character.charCodeAt(0).toString(16)}}`,
  );
}

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
function makeElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.map((child) => (typeof child === "string" ? printable(child) : child)));
  return element;
}

/**
 * Makes a cell for a name. The name is also its tooltip, since it may not fit.
 * @param {...(Node | string)} children
 */
function makeNameCell(...children) {
  const cell = makeElement("td", "text", ...children);
  cell.title = cell.lastChild?.textContent ?? "";
  return cell;
}

/**
 * @param {string} className
 * @param {(HTMLElement | string)[]} cells
 */
function makeRow(className, cells) {
  return makeElement(
    "tr",
    className,
    ...cells.map((cell) => (typeof cell === "string" ? makeElement("td", "", cell) : cell)),
  );
}

/**
 * @param {string[]} names The headings of the columns of names, which come first.
 * @param {string[]} numbers The headings of the columns of numbers.
 * @param {HTMLElement[]} rows
 */
function makeTable(names, numbers, rows) {
  const cells = [
    ...names.map((text) => makeElement("th", "text", text)),
    ...numbers.map((text) => makeElement("th", "", text)),
  ];
  return makeElement(
    "table",
    "",
    makeElement("thead", "", makeRow("", cells)),
    makeElement("tbody", "", ...rows),
  );
}

/**
 * Returns the largest value, or 0. `Math.max(...values)` would fail for a very long array.
 * @param {(number | null)[]} values
 */
function maxOf(values) {
  let maximum = 0;
  for (const value of values) maximum = Math.max(maximum, value ?? 0);
  return maximum;
}

/**
 * Sets the length of the element's bar, or the strength of its colour, to a share from 0 to 1.
 * @param {HTMLElement} element
 * @param {number} share
 */
function shade(element, share) {
  element.style.setProperty("--strength", `${100 * Math.min(1, share || 0)}%`);
  return element;
}

/**
 * Formats three significant digits, in the largest unit that leaves a digit before the point.
 * @param {number} value
 * @param {number} step
 * @param {string[]} units
 */
function formatScaled(value, step, units) {
  let power = 0;
  while (power < units.length - 1 && Math.abs(value) / step ** power >= 999.5) power++;
  const number = value / step ** power;
  return `${power > 0 ? number.toPrecision(3) : Number(number.toPrecision(3))}${units[power]}`;
}

/**
 * @param {number | null | undefined} value
 * @param {string} [unit]
 */
function formatAmount(value, unit) {
  if (value === null || value === undefined) return "not measured";
  if (unit === "ns") return formatDuration(value);
  if (unit === "bytes") return formatScaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
  return Number.isInteger(value) && value < 1e6
    ? withSeparators.format(value)
    : formatScaled(value, 1000, ["", "k", "M", "G", "T"]);
}

/** @param {number} ns */
function formatDuration(ns) {
  if (ns < 6e11) return formatScaled(ns, 1000, [" ns", " µs", " ms", " s"]);
  return ns < 72e11 ? formatScaled(ns / 6e10, 1, [" min"]) : formatScaled(ns / 36e11, 1, [" h"]);
}

/**
 * Formats a time that is counted in clock ticks of `step` nanoseconds, with no digit finer than a tick.
 * @param {number} ns
 * @param {number} step
 */
function formatTicks(ns, step) {
  if (ns === 0) return `<${step / 1e6} ms`;
  return ns < 1e9 ? `${Math.round(ns / 1e6)} ms` : formatDuration(ns);
}

/**
 * Formats a value down to the first digit of its margin of error.
 * @param {number} value
 * @param {number} margin
 */
function formatEstimate(value, margin) {
  const place = Math.floor(Math.log10(margin) + 1e-9);
  const digits = (/** @type {number} */ steps) =>
    (steps * 10 ** place).toFixed(Math.min(20, Math.max(0, -place)));
  const steps = Math.round(value / 10 ** place);
  return steps === 0 ? `<${digits(Math.ceil(margin / 10 ** place - 1e-6))}` : `~${digits(steps)}`;
}

/**
 * @param {number} share
 * @param {number} [samples] The number of samples that the share is based on.
 */
function formatPercent(share, samples = Infinity) {
  if (samples <= FEW_SAMPLES) return share > 0 && share < 0.005 ? "<1%" : `${(100 * share).toFixed(0)}%`;
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

/**
 * Formats a change of a share in percentage points.
 * @param {number} change
 */
function formatPoints(change) {
  return `${change < 0 ? "−" : "+"}${Math.abs(100 * change).toFixed(1)}`;
}

/**
 * Returns the name to show for a function. Python's `py::heavy:/src/work.py` becomes `heavy (work.py)`.
 * @param {string} symbol
 */
function shownName(symbol) {
  return symbol.replace(/^py::([^:]*):(?:.*\/)?([^/]*)$/, "$1 ($2)");
}

const data = /** @type {PageData} */ (JSON.parse(byId("data").textContent ?? ""));

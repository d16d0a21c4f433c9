// Elements and numbers. Names come from jobs, so they only ever become text nodes.

const grouped = new Intl.NumberFormat("en");

/** With this many samples or fewer, whole percents tell each count from the next. */
const FEW_SAMPLES = 100;

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * Spells out the characters that would be invisible, break the line or turn it round.
 * @param {string} text
 */
function visible(text) {
  return text.replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, (character) =>
    character === "\n" ? "\\n" : `\\u{${character.charCodeAt(0).toString(16)}}`,
  );
}

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.map((child) => (typeof child === "string" ? visible(child) : child)));
  return element;
}

/**
 * A cell for a name, which may not fit in it.
 * @param {...(Node | string)} children
 */
function nameCell(...children) {
  const cell = make("td", "text", ...children);
  cell.title = cell.lastChild?.textContent ?? "";
  return cell;
}

/**
 * @param {string} className
 * @param {(HTMLElement | string)[]} cells
 */
function row(className, cells) {
  return make(
    "tr",
    className,
    ...cells.map((cell) => (typeof cell === "string" ? make("td", "", cell) : cell)),
  );
}

/**
 * @param {string[]} names The headings of the columns of names, which come first.
 * @param {string[]} numbers
 * @param {HTMLElement[]} rows
 */
function table(names, numbers, rows) {
  const cells = [
    ...names.map((text) => make("th", "text", text)),
    ...numbers.map((text) => make("th", "", text)),
  ];
  return make("table", "", make("thead", "", row("", cells)), make("tbody", "", ...rows));
}

/**
 * Without spreading them into arguments, of which there can only be so many.
 * @param {(number | null)[]} values
 */
function highest(values) {
  let most = 0;
  for (const value of values) most = Math.max(most, value ?? 0);
  return most;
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
  let power = 0;
  while (power < units.length - 1 && Math.abs(value) / step ** power >= 999.5) power++;
  const number = value / step ** power;
  return `${power > 0 ? number.toPrecision(3) : Number(number.toPrecision(3))}${units[power]}`;
}

/**
 * @param {number | null | undefined} value
 * @param {string} [unit]
 */
function amount(value, unit) {
  if (value === null || value === undefined) return "not measured";
  if (unit === "ns") return duration(value);
  if (unit === "bytes") return scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
  return Number.isInteger(value) && value < 1e6
    ? grouped.format(value)
    : scaled(value, 1000, ["", "k", "M", "G", "T"]);
}

/** @param {number} ns */
function duration(ns) {
  if (ns < 6e11) return scaled(ns, 1000, [" ns", " µs", " ms", " s"]);
  return ns < 72e11 ? scaled(ns / 6e10, 1, [" min"]) : scaled(ns / 36e11, 1, [" h"]);
}

/**
 * A time that moves in steps, with no digit below one.
 * @param {number} ns
 * @param {number} step
 */
function stepped(ns, step) {
  if (ns === 0) return `<${step / 1e6} ms`;
  return ns < 1e9 ? `${Math.round(ns / 1e6)} ms` : duration(ns);
}

/**
 * Down to the first digit of its margin.
 * @param {number} value
 * @param {number} margin
 */
function roughly(value, margin) {
  const place = Math.floor(Math.log10(margin) + 1e-9);
  const digits = (/** @type {number} */ steps) =>
    (steps * 10 ** place).toFixed(Math.min(20, Math.max(0, -place)));
  const steps = Math.round(value / 10 ** place);
  return steps === 0 ? `<${digits(Math.ceil(margin / 10 ** place - 1e-6))}` : `~${digits(steps)}`;
}

/**
 * @param {number} share
 * @param {number} [samples] How many it rests on.
 */
function percent(share, samples = Infinity) {
  if (samples <= FEW_SAMPLES) return share > 0 && share < 0.005 ? "<1%" : `${(100 * share).toFixed(0)}%`;
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

/** @param {number} change */
function points(change) {
  return `${change < 0 ? "−" : "+"}${Math.abs(100 * change).toFixed(1)}`;
}

const data = /** @type {Data} */ (JSON.parse(byId("data").textContent ?? ""));

// Formats numbers and names. A figure that the text report also has gets the same digits here.

const withSeparators = new Intl.NumberFormat("en");

/** With this many samples or fewer, whole percentages are enough to tell any two counts apart. */
const FEW_SAMPLES = 100;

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
  if (ns < step / 2) return `<${step / 1e6} ms`;
  return ns < 1e9 ? `${(Math.round(ns / step) * step) / 1e6} ms` : formatDuration(ns);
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
 * Rounds an exact half to the even digit, as the text report does, whereas `toFixed` rounds it up.
 * @param {number} value
 * @param {0 | 1} decimals
 */
function formatFixed(value, decimals) {
  const isHalf = value % (decimals ? 1 : 2) === (decimals ? 0.25 : 0.5);
  return (isHalf ? value - 0.01 : value).toFixed(decimals);
}

/**
 * Formats a share. It is 0% only for nothing, and 100% only for the whole.
 * @param {number} part
 * @param {number} whole
 * @param {number} [samples] The number of samples that the share is based on.
 */
function formatShare(part, whole, samples = Infinity) {
  const percent = (100 * part) / (whole || 1);
  const isRough = samples <= FEW_SAMPLES;
  if (part > 0 && (isRough ? percent <= 0.5 : percent < 0.05)) return isRough ? "<1%" : "<0.1%";
  const most = isRough ? 99 : 99.9;
  return `${formatFixed(part < whole ? Math.min(most, percent) : percent, isRough ? 0 : 1)}%`;
}

/**
 * Formats a change of a share in percentage points.
 * @param {number} change
 * @param {0 | 1} [decimals]
 */
function formatPoints(change, decimals = 1) {
  return `${change < 0 ? "−" : "+"}${formatFixed(Math.abs(100 * change), decimals)}`;
}

/** @param {Counter | undefined} counter */
function formatCounter(counter) {
  const { value, resolution, status, unit } = counter ?? { value: null };
  const text = resolution && value !== null ? formatTicks(value, resolution) : formatAmount(value, unit);
  return status === "scaled" && !text.startsWith("<") ? `~${text}` : text;
}

/** @param {Figure} figure */
function formatFigure({ value, margin, unit, is_rate }) {
  const suffix = is_rate ? "/s" : "";
  if (!margin) return formatAmount(value, unit) + suffix;
  if (unit === "ns") return `${formatEstimate(value / 1e6, margin / 1e6)} ms${suffix}`;
  return unit || value >= 1e4
    ? `~${formatAmount(value, unit)}${suffix}`
    : formatEstimate(value, margin) + suffix;
}

/**
 * Formats a time in a window in seconds, with the digits that tell it from one that is `stepNs` later.
 * @param {number} ns
 * @param {number} stepNs
 */
function formatSeconds(ns, stepNs) {
  return `${(ns / 1e9).toFixed(Math.max(0, 9 - Math.floor(Math.log10(stepNs) + 1e-9)))} s`;
}

/** @param {number | null} unixNs */
function formatClock(unixNs) {
  if (unixNs === null) return "";
  return new Date(unixNs / 1e6).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
}

/**
 * Returns a function's full name. A placeholder such as `[unknown]` also has its module, which makes it unique.
 * @param {number} index
 */
function nameOf(index) {
  const { name, module } = data.functions[index];
  return /^\[[^\]]*\]$/.test(name) && module && module !== name ? `${name} in ${module}` : name;
}

/** @param {number} index */
function labelOf(index) {
  return data.functions[index].label ?? data.functions[index].name;
}

const labelsByName = new Map(data.functions.flatMap(({ name, label }) => (label ? [[name, label]] : [])));

/**
 * Returns the label of the function with that name, or else the name.
 * @param {string} name
 */
function shorten(name) {
  return labelsByName.get(name) ?? name;
}

/** @param {PageWindow} pageWindow */
function titleOf(pageWindow) {
  const { index, label, session, merged, stretch } = pageWindow;
  // A diff calls its windows A and B, since two recordings may have the same session, numbers and labels.
  const noun = data.diff ? `${idOf(pageWindow)}: window` : "Window";
  const numbers = merged ? `s ${merged[0]} to ${merged.at(-1)} (${merged.length} merged)` : ` ${index}`;
  const isOneSession = data.windows[0].session === data.windows.at(-1)?.session;
  const times = stretch
    ? `, from ${stretch.from_ns ? formatDuration(stretch.from_ns) : "0 s"} to ${formatDuration(stretch.to_ns)}`
    : "";
  return `${noun}${numbers}${label === null ? "" : ` “${label}”`}${isOneSession ? "" : ` of ${session}`}${times}`;
}

/**
 * Returns what the address calls a window.
 * @param {PageWindow} pageWindow
 */
function idOf(pageWindow) {
  return data.diff ? "AB"[data.windows.indexOf(pageWindow)] : String(pageWindow.index);
}

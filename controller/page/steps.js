// Reads amounts that are given for each step of a window's time, as `output/html/steps.rs` writes them.

/**
 * Calls `action` with each step that has an amount.
 * @param {ByStep} text
 * @param {(step: number, amount: number) => void} action
 */
function forEachStep(text, action) {
  let [step, number, isAmount] = [0, 0, false];
  for (let position = 0; position < text.length; position++) {
    const code = text.charCodeAt(position);
    // The digits are the letters, and a capital ends a number.
    number = 26 * number + (code & 31) - 1;
    if (code & 32) continue;
    if (isAmount) action(step++, number);
    else step += number;
    number = 0;
    isAmount = !isAmount;
  }
}

/**
 * Returns the sum over a stretch, or over the whole window.
 * @param {ByStep} text
 * @param {Stretch | null} stretch
 */
function sumSteps(text, stretch) {
  let sum = 0;
  forEachStep(text, (step, amount) => {
    if (!stretch || (step >= stretch.first && step < stretch.end)) sum += amount;
  });
  return sum;
}

/**
 * @param {ByStep} text
 * @param {number} count
 */
function stepsAsArray(text, count) {
  /** @type {number[]} */
  const amounts = new Array(count).fill(0);
  forEachStep(text, (step, amount) => {
    amounts[step] = amount;
  });
  return amounts;
}

/**
 * Returns the time at which a step begins, as `--from` counts it. The step after the last is the window's end.
 * @param {PageWindow} pageWindow
 * @param {number} step
 */
function timeOfStep({ steps, stretch, duration_ns }, step) {
  return (stretch?.from_ns ?? 0) + Math.min(step * steps.length_ns, duration_ns ?? 0);
}

/**
 * Returns the steps that are nearest to two times, or null if that is no step or the whole window.
 * @param {PageWindow} pageWindow
 * @param {number} fromNs
 * @param {number} toNs
 * @returns {Stretch | null}
 */
function stretchBetween(pageWindow, fromNs, toNs) {
  const { count, length_ns } = pageWindow.steps;
  const [startNs, endNs] = [timeOfStep(pageWindow, 0), timeOfStep(pageWindow, count)];
  const first = Math.max(0, Math.round((fromNs - startNs) / length_ns));
  const end = toNs >= endNs ? count : Math.max(first + 1, Math.round((toNs - startNs) / length_ns));
  return fromNs < toNs && fromNs < endNs && first < count && end - first < count ? { first, end } : null;
}

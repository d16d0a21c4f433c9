// Compares any two windows of a report, A and B, with the answer of `perftap diff`.
// It follows `analysis/diff`, which explains the statistics. A test holds both to the same numbers.

const TIME_SLICES = 32;

/** There is a warning if the windows' shares of samples without their Python frames differ by more than this. */
const MAX_UNREAD_DIFFERENCE = 0.05;

/**
 * Returns the number of standard deviations beyond which both tails of a normal distribution together have that
 * probability, which must be under 4%. A tail is the density over Laplace's continued fraction.
 * @param {number} probability
 */
function normalQuantile(probability) {
  let [low, high] = [2, 40];
  for (let round = 0; round < 50; round++) {
    const z = (low + high) / 2;
    let fraction = z;
    for (let term = 200; term > 0; term--) fraction = z + term / fraction;
    if ((2 * Math.exp((-z * z) / 2)) / Math.sqrt(2 * Math.PI) / fraction > probability) low = z;
    else high = z;
  }
  return high;
}

/**
 * Returns the share that `weights` have of `totals`, and its margin of `z` standard deviations.
 * @param {number[]} weights
 * @param {number[]} totals
 * @param {number} samples
 * @param {number} z
 */
function estimateShare(weights, totals, samples, z) {
  const total = sumOf(totals);
  const share = sumOf(weights) / total;
  const adjusted = (share * samples + (z * z) / 2) / (samples + z * z);
  const binomialMargin = z * Math.sqrt((adjusted * (1 - adjusted)) / (samples + z * z));
  const freedom = Math.max(2, totals.filter(Boolean).length) - 1;
  const residuals = sumOf(weights.map((weight, slice) => (weight - share * totals[slice]) ** 2));
  const t = z * (1 + (z * z + 1) / (8 * freedom));
  const phaseMargin = (t * Math.sqrt((residuals * (freedom + 1)) / freedom)) / total;
  return { share, margin: Math.max(binomialMargin, phaseMargin) };
}

/**
 * @param {DiffInputs[]} sides
 * @param {Map<number, number>} moved
 * @returns {FunctionChange[]}
 */
function compareShares(sides, moved) {
  /** @type {Map<string, {function: number, is_script: boolean, weights: number[][]}>} */
  const matched = new Map();
  for (const [side, inputs] of sides.entries()) {
    for (const [shown, script, slices] of inputs.weights) {
      const key = script === null ? `native ${shown}` : `script ${moved.get(script) ?? script}`;
      const weights = matched.get(key)?.weights ?? sides.map(() => new Array(TIME_SLICES).fill(0));
      matched.set(key, { function: shown, is_script: script !== null, weights });
      forEachStep(slices, (slice, weight) => {
        weights[side][slice] += weight;
      });
    }
  }
  const z = normalQuantile(data.false_alarm_rate / matched.size);
  const totals = sides.map((inputs) => stepsAsArray(inputs.totals, TIME_SLICES));
  return [...matched.values()].map(({ weights, ...rest }) => {
    const [a, b] = sides.map((inputs, side) =>
      estimateShare(weights[side], totals[side], inputs.effective_samples, z),
    );
    return { ...rest, shares: [a.share, b.share], margin: Math.hypot(a.margin, b.margin) };
  });
}

/** @param {FunctionChange} change */
function changeOf({ shares: [a, b] }) {
  return b - a;
}

/** @param {FunctionChange} change */
function isSignificant(change) {
  return Math.abs(changeOf(change)) > change.margin;
}

/**
 * Widens the margins of Python's functions by the change that comes from samples whose frames were not read.
 * @param {FunctionChange[]} changes
 */
function allowForUnreadPython(changes) {
  const unread = changes.find((change) => data.functions[change.function].python === "unread");
  if (!unread) return;
  const read = changes.filter((change) => data.functions[change.function].python === "read");
  const readShares = [0, 1].map((side) => sumOf(read.map(({ shares }) => shares[side])));
  unread.margin += Math.abs(changeOf(unread));
  for (const change of read) {
    const partOfRead = maxOf(change.shares.map((share, side) => share / readShares[side] || 0));
    change.margin += partOfRead * Math.abs(changeOf(unread));
  }
}

/**
 * @param {PageWindow} a
 * @param {PageWindow} b
 * @returns {Diff}
 */
function compareWindows(a, b) {
  const sides = [a, b].map(({ diff_inputs }) => /** @type {DiffInputs} */ (diff_inputs));
  const moves = findMoves(sides.map(({ python_scripts }) => python_scripts));
  const hasPythonInOne =
    sides[0].tells_of_python !== sides[1].tells_of_python && sides.every(({ runs_cpython }) => runs_cpython);
  const changes = sides.every(({ totals }) => totals) ? compareShares(sides, moves.functions) : [];
  const functions = changes.filter((change) => !(hasPythonInOne && data.functions[change.function].python));
  allowForUnreadPython(functions);
  functions.sort(
    (one, other) =>
      Math.abs(changeOf(other)) - Math.abs(changeOf(one)) ||
      Number(one.is_script) - Number(other.is_script) ||
      compareTexts(labelOf(one.function), labelOf(other.function)),
  );

  const warnings = sides.flatMap((inputs, side) => inputs.warnings.map((warning) => "AB"[side] + warning));
  const unread = sides.map(({ unread_python_share }) => unread_python_share ?? Number.NaN);
  if (Math.abs(unread[0] - unread[1]) > MAX_UNREAD_DIFFERENCE) {
    const [inA, inB] = unread.map((share) => formatFixed(100 * share, 0));
    warnings.push(
      `Python frames were not read in ${inA}% of A's samples and in ${inB}% of B's, which widens the margins`,
    );
  }
  if (!a.gpu !== !b.gpu) warnings.push("only one has traced the GPU, so its work is not compared");
  if (hasPythonInOne) warnings.push("only one has Python's frames, so Python's functions are not compared");
  if (a.samples.event && b.samples.event) {
    if (a.samples.event !== b.samples.event)
      warnings.push(`A sampled ${a.samples.event} and B sampled ${b.samples.event}`);
    if (a.samples.user_only !== b.samples.user_only || a.samples.why !== b.samples.why) {
      warnings.push("only one has sampled the kernel, which shifts every share");
    }
  }
  return { functions, warnings: [...warnings, ...moves.warnings] };
}

/**
 * Describes the change between two figures, no more precisely than their margins allow.
 * @param {Figure | undefined} a
 * @param {Figure | undefined} b
 */
function describeChange(a, b) {
  if (!a || !b) return "not compared";
  const ratio = b.value / a.value;
  if (!a.margin && !b.margin) {
    if (a.value === b.value) return "same";
    if (a.value === 0) return "from 0";
    return ratio >= 2
      ? `${formatAmount(ratio)}×`
      : `${formatPoints((b.value - a.value) / Math.abs(a.value))}%`;
  }
  if (Math.abs(b.value - a.value) <= a.margin + b.margin) return "unclear";
  const margin =
    a.value > a.margin ? (b.margin + Math.abs(ratio) * a.margin) / (a.value - a.margin) : Infinity;
  if (ratio >= 2 && margin < ratio / 2) return `${formatEstimate(ratio, margin)}×`;
  if (margin >= Math.abs(ratio - 1)) return b.value > a.value ? "more" : "less";
  return `${formatEstimate(100 * Math.abs(ratio - 1), 100 * margin).replace("~", ratio > 1 ? "~+" : "~−")}%`;
}

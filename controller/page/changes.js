// The panel of a comparison, which has what `perftap diff` prints.

/** The number of functions that are shown although their change could be chance. */
const MAX_INSIGNIFICANT = 3;

/**
 * Makes the table of the significant changes, followed by the largest that could be chance.
 * @param {PageWindow[]} sides
 * @param {FunctionChange[]} functions
 */
function makeFunctionChanges(sides, functions) {
  if (!functions.length) return [];
  const significant = functions.filter(isSignificant);
  if (sides.some(({ python }) => python))
    significant.sort((a, b) => Number(b.is_script) - Number(a.is_script));
  const listed = [
    ...significant,
    ...functions.filter((change) => !isSignificant(change)).slice(0, MAX_INSIGNIFICANT),
  ];
  const samples = sides.map((pageWindow) => samplesOf({ pageWindow, stretch: null }));
  const decimals = Math.min(...samples) > FEW_SAMPLES ? 1 : 0;
  const rows = listed.map((change) => {
    const points = makeElement("td", "", formatPoints(changeOf(change), decimals));
    if (isSignificant(change)) {
      shade(points, Math.abs(changeOf(change) / changeOf(functions[0])));
      points.classList.add("share", changeOf(change) > 0 ? "gain" : "loss");
    }
    return makeRow(isSignificant(change) ? "" : "noise", [
      makeFunctionCell(
        change.function,
        labelOf(change.function),
        isSignificant(change) ? "" : "could be chance",
      ),
      ...change.shares.map((share, side) => formatShare(share, 1, samples[side])),
      points,
      `±${formatFixed(100 * change.margin, decimals)}`,
    ]);
  });
  const count = significant.length;
  const summary = count
    ? `${count} ${count === 1 ? "function's share has" : "functions' shares have"} changed`
    : "No function's share has changed by more than chance";
  const confidence = `${100 * (1 - data.false_alarm_rate)}% confidence`;
  return [
    makeElement("h3", "", summary),
    makeTable(["function"], ["A", "B", "points", "margin"], rows),
    makeShowMore(rows.slice(data.top, count), "functions"),
    makeElement(
      "p",
      "note",
      listed.some(({ is_script }) => is_script)
        ? "A script function's share includes the native code that it calls. "
        : "",
      `The margins hold with ${confidence} for all ${withSeparators.format(functions.length)} functions at once.`,
    ),
  ];
}

/**
 * Makes the table of the metrics, and of the counters as rates.
 * @param {PageWindow[]} sides
 */
function makeFigureChanges(sides) {
  const hasChances = Object.values(sides[1].figures ?? {}).some(({ chance }) => chance);
  const rows = [];
  for (const name of new Set(sides.flatMap(({ figures }) => Object.keys(figures ?? {})))) {
    const [a, b] = sides.map(({ figures }) => figures?.[name]);
    const values = [a, b].map((figure) => (figure ? formatFigure(figure) : "–"));
    if (!a?.value && !b?.value) continue;
    const [margin, isBeyondChance] = b?.chance ?? [];
    const chance = b && margin !== undefined ? `±${formatFigure({ ...b, value: margin, margin: 0 })}` : "";
    const cells = [makeNameCell(name), ...values, describeChange(a, b), ...(hasChances ? [chance] : [])];
    rows.push(makeRow(isBeyondChance === false ? "noise" : "", cells));
  }
  if (!rows.length) return [];
  const table = makeTable(["counter"], ["A", "B", "change", ...(hasChances ? ["chance"] : [])], rows);
  const note = "A faint change could be chance, by the scatter between windows.";
  return hasChances ? [table, makeElement("p", "note", note)] : [table];
}

/**
 * Makes the tables about GPUs. Their times are exact, so they have no margins.
 * @param {PageWindow[]} sides
 */
function makeGpuChanges(sides) {
  const tables = sides.map(({ gpu_shares }) => gpu_shares ?? {});
  if (!tables.every((ofSide) => Object.keys(ofSide).length)) return [];
  return [...new Set(tables.flatMap(Object.keys))].map((heading, index) => {
    const shares = tables.map((ofSide) => new Map(Object.entries(ofSide[heading] ?? {})));
    const changes = [...new Set(shares.flatMap((ofSide) => [...ofSide.keys()]))].map((name) => {
      const [a, b] = shares.map((ofSide) => ofSide.get(name) ?? 0);
      return { name, a, b };
    });
    // The first table has the parts of the devices' time, which keep their order.
    if (index > 0) changes.sort((one, other) => Math.abs(other.b - other.a) - Math.abs(one.b - one.a));
    const rows = changes.map(({ name, a, b }) =>
      makeRow("", [makeShortNameCell(name), formatShare(a, 1), formatShare(b, 1), formatPoints(b - a)]),
    );
    const table = makeTable([heading], ["A", "B", "points"], rows);
    return makeElement("div", "", table, makeShowMore(index > 0 ? rows.slice(data.top) : [], "rows"));
  });
}

/** @param {Shown} shown */
function showChanges({ pageWindow, other, diff }) {
  byId("changes-section").hidden = !diff;
  if (!diff || !other) return;
  const sides = data.diff ? data.windows : [other, pageWindow];
  const titles = sides.map((side, index) => (data.diff ? titleOf(side) : `${"AB"[index]}: ${titleOf(side)}`));
  fill(byId("changes-sides"), titles.join(" · "));
  fill(
    byId("changes-warnings"),
    ...diff.warnings.map((warning) => makeElement("li", "", ...withCode(warning))),
  );
  fill(byId("changes"), ...makeFunctionChanges(sides, diff.functions));
  fill(byId("figure-changes"), ...makeFigureChanges(sides));
  fill(byId("gpu-changes"), ...makeGpuChanges(sides));
}

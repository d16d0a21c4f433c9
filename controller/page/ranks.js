// The heat map of the ranks. It always fits the screen, so that no slow rank is out of view.

/** A column is at least this wide. With more ranks than that allows, it stands for several. */
const MIN_COLUMN_PIXELS = 5;

/** A cell has its number only if it has this much room for each character, and for one more. */
const CHARACTER_PIXELS = 8;

/**
 * Makes one row of the map.
 * @param {HeatMap} heat
 * @param {HeatMap["rows"][number]} row
 * @param {number[]} starts The index of the first rank of each column.
 * @param {number} columnPixels
 */
function makeHeatRow(heat, row, starts, columnPixels) {
  const { unit, resolution, values } = row;
  const format = (/** @type {number} */ value) =>
    resolution ? formatTicks(value, resolution) : formatAmount(value, unit);
  // Rows with the same unit share a colour scale, and negligible rows are left out.
  const scale = maxOf(heat.rows.filter((other) => other.unit === unit).map((other) => maxOf(other.values)));
  const known = values.filter((value) => value !== null);
  const [top, median] = [maxOf(known), known.toSorted((a, b) => a - b)[(known.length - 1) >> 1]];
  if (!known.length || top < scale / 100) return [];
  const hasRoom = known.every((value) => (format(value).length + 1) * CHARACTER_PIXELS <= columnPixels);
  const cells = starts.map((start, column) => {
    const ofColumn = values.slice(start, starts[column + 1]);
    // A column shows the highest value of its ranks, so that no slow rank is hidden.
    const value = maxOf(ofColumn);
    const isKnown = ofColumn.includes(value);
    const index = isKnown ? values.indexOf(value, start) : start;
    const cell = makeElement("td", isKnown ? "heat" : "", hasRoom ? (isKnown ? format(value) : "–") : "");
    shade(cell, value / scale).classList.toggle(
      "outlier",
      value > 1.25 * median && value - median > scale / 5,
    );
    const lines = [
      makeElement("b", "", `rank ${heat.ranks[index]} on ${heat.hosts[index]}`),
      isKnown ? format(value) : "not sampled, or left out by the filter",
    ];
    cell.addEventListener("mousemove", (event) => showTip(event, lines));
    cell.addEventListener("mouseleave", hideTip);
    return cell;
  });
  const name = row.function === undefined ? makeNameCell(row.name) : makeFunctionCell(row.function);
  return [makeRow("", [name, ...cells, `${format(top)}, rank ${heat.ranks[values.indexOf(top)]}`])];
}

/** @param {Shown} shown */
function showRanks({ pageWindow: { heat } }) {
  byId("ranks-section").hidden = !heat?.rows.length;
  if (!heat) return;
  // On a narrow screen, the style puts the name and the highest value on a line of their own.
  const pixels = byId("ranks").clientWidth - (matchMedia("(max-width: 700px)").matches ? 0 : 390);
  const ranksPerColumn = Math.ceil(heat.ranks.length / Math.max(1, Math.floor(pixels / MIN_COLUMN_PIXELS)));
  const starts = [...heat.ranks.keys()].filter((index) => index % ranksPerColumn === 0);
  const columnPixels = pixels / starts.length;
  const columnsPerNumber = Math.ceil(
    ((String(heat.ranks.at(-1)).length + 1) * CHARACTER_PIXELS) / columnPixels,
  );
  const numbers = starts.map((start, column) =>
    column % columnsPerNumber || column + columnsPerNumber > starts.length ? "" : String(heat.ranks[start]),
  );
  const rows = heat.rows.flatMap((row) => makeHeatRow(heat, row, starts, columnPixels));
  fill(byId("ranks"), makeTable(["rank"], [...numbers, "highest"], rows));
  byId("ranks").style.setProperty("--columns", String(starts.length));
  byId("ranks").classList.toggle("dense", columnPixels < 12);
}

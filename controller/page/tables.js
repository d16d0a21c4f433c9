// The tables of functions, lines, threads and waits. Their rows are ranked anew for each stretch.

/**
 * Returns the column that the user has sorted a table by, or -1.
 * @param {Table} table
 */
function sortedColumn({ id, columns }) {
  return columns.findIndex((_, column) => view.sort.split(" ").includes(`${id}.${column}`));
}

/**
 * @param {Table} table
 * @param {number} column
 */
function sortTable(table, column) {
  const others = view.sort.split(" ").filter((entry) => entry && !entry.startsWith(`${table.id}.`));
  const isUndone = sortedColumn(table) === column;
  changeView({ sort: [...others, ...(isUndone ? [] : [`${table.id}.${column}`])].join(" ") });
  byId(table.id)
    .querySelectorAll("th")
    .item(table.headings.length + column)
    ?.querySelector("button")
    ?.focus();
}

/**
 * Returns the rows to show with their amounts. The whole window keeps the order of the text report.
 * @param {Table} table
 * @param {Stretch | null} stretch
 */
function rankRows(table, stretch) {
  const chosen = sortedColumn(table);
  const column = chosen >= 0 && (!stretch || table.columns[chosen].is_timed) ? chosen : 0;
  const summed = table.rows.map((row) => ({
    row,
    amounts: row.amounts.map((steps) => (steps === null ? null : sumSteps(steps, stretch))),
  }));
  // A function's lines are listed even if they only call others, and so is a thread that has no samples.
  const rows = summed.filter(({ row, amounts }) =>
    table.id === "own-lines"
      ? amounts.some(Boolean)
      : amounts[column] || (row.function === undefined && !stretch),
  );
  if (stretch || chosen >= 0) rows.sort((a, b) => (b.amounts[column] ?? -1) - (a.amounts[column] ?? -1));
  return { rows, column };
}

/**
 * Returns what to call each row's function. Those whose short names would read alike get their full names.
 * @param {TableRow[]} rows
 */
function distinctLabels(rows) {
  const labels = rows.map((row) => (row.function === undefined ? "" : (row.label ?? labelOf(row.function))));
  const texts = rows.map((row, index) => JSON.stringify([labels[index], row.texts]));
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const text of texts) addTo(counts, text, 1);
  return rows.map((row, index) =>
    row.function === undefined || counts.get(texts[index]) === 1 ? labels[index] : nameOf(row.function),
  );
}

/**
 * @param {Table} table
 * @param {Shown} shown
 */
function makeTablePanel(table, shown) {
  const { stretch } = shown;
  const { rows, column: ranked } = rankRows(table, stretch);
  const columns = [...table.columns.entries()].filter(([, { is_timed }]) => is_timed || !stretch);
  const [whole, samples] = [sumSteps(table.whole, stretch), samplesOf(shown)];
  const largest = maxOf(rows.map(({ amounts }) => amounts[ranked]));
  const labels = distinctLabels(rows.map(({ row }) => row));
  /** @type {Record<Column["format"], (amount: number) => string>} */
  const formats = {
    share: (amount) => formatShare(amount, whole, samples),
    count: (amount) => withSeparators.format(amount),
    // A wait is known only to lie between two checkpoints.
    time: (amount) => `${stretch ? "~" : ""}${formatDuration(amount)}`,
    ticks: (amount) => formatTicks(amount, 1e7),
  };
  const elements = rows.map(({ row, amounts }, index) => {
    const remark = stretch && row.remark !== "inlined" ? "" : row.remark;
    const names = row.function === undefined ? [] : [makeFunctionCell(row.function, labels[index], remark)];
    const numbers = columns.map(([column, { format }]) => {
      const amount = amounts[column];
      const cell = makeElement("td", "", amount === null ? "–" : formats[format](amount));
      if (column === ranked) shade(cell, (amount ?? 0) / largest).classList.add("share");
      return cell;
    });
    return makeRow("", [...names, ...row.texts.map((text) => makeNameCell(text)), ...numbers]);
  });
  const headings = columns.map(([column, { heading }]) => {
    const button = makeButton("", () => sortTable(table, column), heading);
    button.ariaPressed = String(sortedColumn(table) === column);
    button.title = "Sort by this column";
    return button;
  });
  const leftOut = stretch && table.left_out ? " Rows that stand out nowhere in the window are left out." : "";
  const whyEmpty = table.rows.length ? "Nothing was seen here." : WHY_NO_ROWS.get(table.id);
  const panel = makeElement(
    "section",
    "panel",
    makeElement(
      "div",
      "bar",
      makeElement("h2", "", table.title),
      makeElement("p", "note", table.note + leftOut),
    ),
    rows.length
      ? makeTable(table.headings, headings, elements)
      : makeElement("p", "", ...withCode(whyEmpty ?? NO_SAMPLES)),
    makeShowMore(elements.slice(data.top), "rows"),
  );
  panel.id = table.id;
  return panel;
}

/** A table is empty only if an option has asked for it. */
const NO_SAMPLES = "This window has no samples for it.";
const NO_LINES = "No sample is in code that has debug information; build with `-g`.";
const WHY_NO_ROWS = new Map([
  ["by-rank", "No process is a rank."],
  ["by-process", "No process was seen."],
  ["by-thread", "No thread was seen."],
  ["lines", NO_LINES],
  ["own-lines", "No sample is on a line of it. Native code has lines only if it is built with `-g`."],
  ["script-lines", "No sample has a line of Python."],
]);

/** @param {Shown} shown */
function showTables(shown) {
  const tables = shown.pageWindow.tables.filter(({ id, columns }) =>
    shown.stretch ? columns.some(({ is_timed }) => is_timed) : id !== "gpu-work",
  );
  fill(byId("tables"), ...tables.map((table) => makeTablePanel(table, shown)));
}

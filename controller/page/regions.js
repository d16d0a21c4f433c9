// The tree of regions.

/** @param {Shown} shown */
function showRegions({ pageWindow: { regions, regions_left_out } }) {
  byId("regions-section").hidden = regions.length === 0 && !data.wants_regions;
  const measuredIn = (/** @type {Region} */ { counters }) =>
    Object.keys(counters).filter((name) => counters[name].value !== null);
  const columns = [...new Set(regions.flatMap(measuredIn))];
  const longest = maxOf(regions.map(({ wall_ns }) => wall_ns));
  /** @type {Set<number>} */
  const closed = new Set();
  const hideClosed = () => {
    let closedDepth = Infinity;
    for (const [index, { depth }] of regions.entries()) {
      rows[index].hidden = depth > closedDepth;
      if (depth <= closedDepth) closedDepth = closed.has(index) ? depth : Infinity;
    }
  };
  /** @param {number} index */
  const makeToggle = (index) => {
    const button = makeElement("button", "opener", "▾");
    button.ariaLabel = `Children of ${printable(regions[index].name)}`;
    button.ariaExpanded = "true";
    button.style.visibility = regions[index + 1]?.depth > regions[index].depth ? "" : "hidden";
    button.addEventListener("click", () => {
      if (!closed.delete(index)) closed.add(index);
      button.ariaExpanded = String(!closed.has(index));
      button.textContent = closed.has(index) ? "▸" : "▾";
      hideClosed();
    });
    return button;
  };
  const hasIpc = regions.some(({ ipc }) => ipc !== null);
  const rows = regions.map((region, index) => {
    const { name, depth, calls, wall_ns, self_wall_ns, counters } = region;
    const title = makeNameCell(makeToggle(index), name);
    title.style.paddingLeft = `${14 * Math.min(depth, 12)}px`;
    title.style.minWidth = `${130 + 14 * Math.min(depth, 12)}px`;
    const wall = shade(makeElement("td", "share", formatDuration(wall_ns)), wall_ns / longest);
    return makeRow("", [
      title,
      wall,
      formatDuration(self_wall_ns),
      formatAmount(calls),
      ...(hasIpc ? [formatIpc(region)] : []),
      ...columns.map((column) => formatCounter(counters[column])),
    ]);
  });
  const leftOut = regions_left_out ? ` The ${formatAmount(regions_left_out)} shortest are not shown.` : "";
  const counts = regions.flatMap(({ counters }) => Object.values(counters));
  const estimates = counts.some(({ status }) => status === "scaled")
    ? " A ~ marks an estimate: the event was on the PMU for only part of the time."
    : "";
  byId("regions-note").textContent = regions.length
    ? `Summed over threads, with their children.${leftOut}${estimates}`
    : "This window has no regions.";
  const headings = ["wall", "self", "calls", ...(hasIpc ? ["IPC"] : []), ...columns];
  const beyondTop = rows.filter((_, index) => !regions[index].is_top);
  fill(
    byId("regions"),
    rows.length ? makeTable(["region"], headings, rows) : "",
    makeShowMore(beyondTop, "regions"),
  );
}

/** @param {Region} region */
function formatIpc({ ipc, ipc_status }) {
  return ipc === null ? formatAmount(null) : `${ipc_status === "scaled" ? "~" : ""}${ipc.toFixed(2)}`;
}

// The panel about GPUs.

/**
 * Makes a cell for a name that may be very long, as a kernel's is. The pointer shows all of it.
 * @param {string} name
 */
function makeShortNameCell(name) {
  const cell = makeNameCell(shorten(name));
  cell.title = printable(name);
  return cell;
}

/** @param {GpuPlace} place */
function formatPlace({ function: name, file, line }) {
  return file === null || line === null
    ? shorten(name)
    : `${shorten(name)} (${file.split("/").at(-1)}:${line})`;
}

/**
 * @param {number} bytes
 * @param {number} ns
 */
function formatTransferRate(bytes, ns) {
  return bytes && ns ? `${formatAmount((1e9 * bytes) / ns, "bytes")}/s` : "";
}

/**
 * Makes a table whose last column is a time with a bar. It is left out if it has no rows.
 * @param {string} title
 * @param {string[]} names The headings of the columns of names.
 * @param {string[]} numbers The headings of the columns of numbers before the time.
 * @param {{ cells: string[], ns: number }[]} rows
 */
function makeTimeTable(title, names, numbers, rows) {
  const longest = maxOf(rows.map(({ ns }) => ns));
  const elements = rows.map(({ cells, ns }) =>
    makeRow("", [
      ...cells.map((cell, column) => (column < names.length ? makeShortNameCell(cell) : cell)),
      shade(makeElement("td", "share", formatDuration(ns)), ns / (longest || 1)),
    ]),
  );
  const table = makeTable(names, [...numbers, "time"], elements);
  return rows.length ? [makeElement("h3", "", title), table] : [];
}

/** @param {GpuDevice[]} devices */
function makeDevicesTable(devices) {
  const rows = devices.map((device) => {
    const parts = [
      device.compute_ns,
      device.communication_ns,
      device.copy_ns,
      device.idle_ns,
      device.unseen_ns,
    ];
    const total = sumOf(parts) || 1;
    return makeRow("", [
      makeNameCell(`GPU ${device.index} of ${device.host}`),
      makeNameCell(device.name),
      device.ranks.join(", "),
      ...parts.map((ns) => shade(makeElement("td", "heat", formatShare(ns, total)), ns / total)),
    ]);
  });
  const headings = ["ranks", "compute", "communication", "copies", "idle", "not seen"];
  return makeTable(["GPU", "device"], headings, rows);
}

/**
 * Returns the longest causes of idle time on any device.
 * @param {GpuDevice[]} devices
 */
function idleRows(devices) {
  const rows = devices.flatMap(({ index, queued_ns, idle_in }) => [
    { cells: [`GPU ${index}`, "work that was launched, but had not begun", "", ""], ns: queued_ns },
    ...idle_in.map((idle) => ({
      cells: [
        `GPU ${index}`,
        formatPlace(idle),
        idle.blocked ? `blocked${idle.call ? ` in ${idle.call}` : ""}` : "",
        idle.region ?? "",
      ],
      ns: idle.time_ns,
    })),
  ]);
  return rows
    .filter(({ ns }) => ns > 0)
    .toSorted((a, b) => b.ns - a.ns)
    .slice(0, data.top);
}

/** @param {Shown} shown */
function showGpu({ pageWindow: { gpu } }) {
  byId("gpu-section").hidden = !gpu?.devices.length;
  if (!gpu) return;
  const kernels = gpu.kernels.map(({ name, calls, time_ns, regions, launched_from }) => ({
    cells: [
      name,
      launched_from.length ? formatPlace(launched_from[0]) : "",
      regions[0]?.path ?? "",
      withSeparators.format(calls),
    ],
    ns: time_ns,
  }));
  const copies = gpu.copies.map(({ kind, calls, bytes, time_ns }) => ({
    cells: [
      kind,
      withSeparators.format(calls),
      formatAmount(bytes, "bytes"),
      formatTransferRate(bytes, time_ns),
    ],
    ns: time_ns,
  }));
  const calls = gpu.calls.map(({ name, calls, time_ns }) => ({
    cells: [name, withSeparators.format(calls)],
    ns: time_ns,
  }));
  const waits = gpu.waits.map((wait) => ({
    cells: [
      formatPlace(wait),
      wait.call ?? "",
      wait.region ?? "",
      withSeparators.format(wait.calls),
      wait.bytes ? formatAmount(wait.bytes, "bytes") : "",
      formatTransferRate(wait.bytes, wait.time_ns),
    ],
    ns: wait.time_ns,
  }));
  byId("gpu").replaceChildren(
    makeDevicesTable(gpu.devices),
    ...makeTimeTable(
      "Why it was idle",
      ["GPU", "the launching thread was in", "state", "region"],
      [],
      idleRows(gpu.devices),
    ),
    ...makeTimeTable("Top kernels", ["kernel", "mostly launched from", "region"], ["calls"], kernels),
    ...makeTimeTable("Copies", ["kind"], ["calls", "bytes", "rate"], copies),
    ...makeTimeTable("Runtime calls", ["function"], ["calls"], calls),
    ...makeTimeTable("Where the CPU waited", ["in", "for", "region"], ["calls", "bytes", "rate"], waits),
  );
}

// The panels of the page other than the flame graph. Each `show…` function fills one of them.

const MAX_HOTTEST_FUNCTIONS = 10;
const MAX_CARDS_PER_ROW = 6;

/** With more ranks than this, a column of the heat map stands for several ranks. */
const MAX_HEAT_COLUMNS = 128;

/** With more columns than this, the cells of the heat map have no room for numbers. */
const MAX_NUMBERED_COLUMNS = 12;

/** @param {PageWindow} pageWindow */
function titleOf(pageWindow) {
  const { index, label, session } = pageWindow;
  // A diff calls its windows A and B, since two recordings may have the same session, numbers and labels.
  const side = data.diff ? `${"AB"[data.windows.indexOf(pageWindow)]}: window` : "Window";
  const isOneSession = data.windows[0].session === data.windows.at(-1)?.session;
  return printable(
    `${side} ${index}${label === null ? "" : ` “${label}”`}${isOneSession ? "" : ` of ${session}`}`,
  );
}

/**
 * Shows the window's title, its main figures and its warnings.
 * @param {PageWindow} pageWindow
 */
function showFacts(pageWindow) {
  const { start_unix_ns, duration_ns, metrics, samples, trigger, filter, warnings } = pageWindow;
  byId("title").replaceChildren(
    titleOf(pageWindow),
    pageWindow.complete ? "" : makeElement("span", "warn", " (incomplete)"),
  );
  const derived = Object.entries(metrics).filter(
    ([name, value]) => value !== null && !name.endsWith("-per-second"),
  );
  const facts = [
    start_unix_ns === null
      ? ""
      : new Date(start_unix_ns / 1e6).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }),
    duration_ns === null ? "" : formatDuration(duration_ns),
    ...derived.map(([name, value]) => {
      const margin = pageWindow.metric_margins[name];
      const rough = typeof margin === "number" ? formatEstimate(value ?? 0, margin) : null;
      const mark = pageWindow.scaled_metrics?.includes(name) ? "~" : "";
      return name === "cpus"
        ? `${rough ?? value?.toFixed(2)} CPUs busy`
        : `${name} ${mark}${rough ?? formatAmount(value)}`;
    }),
    samples.status === "ok" || samples.count
      ? `${withSeparators.format(samples.count)} samples${filter ? ` in ${filter}` : ""}`
      : "not sampled",
  ];
  const lost = samples.lost ? ` · ${formatAmount(samples.lost)} lost` : "";
  byId("facts").replaceChildren(
    printable(facts.filter(Boolean).join(" · ")),
    makeElement("span", "warn", lost),
  );
  const lines = [...(trigger ? [`fired by ${trigger}`] : []), ...pageWindow.headline];
  byId("headline").replaceChildren(...lines.map((line) => makeElement("p", "", line)));
  const caveats = warnings.length ? warnings : ["Nothing that perftap knows of."];
  byId("caveats").replaceChildren(...caveats.map((caveat) => makeElement("li", "", caveat)));
}

/**
 * Makes a step chart, which has gaps where a value is null.
 * @param {(number | null)[]} values
 * @param {number} top The value at the top of the chart.
 * @param {string} description
 */
function makeChart(values, top, description) {
  /** @type {(tag: string, attributes: Record<string, string>) => SVGElement} */
  const makeShape = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  let [area, edge] = ["M0 100", ""];
  for (const [step, value] of values.entries()) {
    const y = (100 - (94 * (value ?? 0)) / (top || 1)).toFixed(1);
    area += `V${y}H${step + 1}`;
    if (value !== null)
      edge += `${step > 0 && values[step - 1] !== null ? "L" : "M"}${step} ${y}H${step + 1}`;
  }
  const svg = makeShape("svg", {
    viewBox: `0 0 ${values.length} 100`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": description,
  });
  svg.append(
    makeShape("path", { class: "area", d: `${area}V100` }),
    makeShape("path", { class: "edge", d: edge }),
  );
  return svg;
}

/** @param {Counter | undefined} counter */
function formatCounter(counter) {
  if (counter?.resolution && counter.value !== null) return formatTicks(counter.value, counter.resolution);
  return `${counter?.status === "scaled" ? "~" : ""}${formatAmount(counter?.value, counter?.unit)}`;
}

/**
 * Returns a counter's rate per second, since windows differ in length. A level is returned as it is.
 * @param {PageWindow} pageWindow
 * @param {string} name
 */
function rateOf({ counters, curves, duration_ns }, name) {
  const value = counters[name]?.value ?? null;
  // Only the counter's curve says whether its value is a level or a sum.
  if (value === null || !curves[name]) return null;
  if (curves[name].held) return value;
  return duration_ns ? (1e9 * value) / duration_ns : null;
}

/**
 * Returns the approximate error of a counter's rate.
 * @param {PageWindow} pageWindow
 * @param {string} name
 */
function rateMarginOf({ curves, duration_ns }, name) {
  return duration_ns ? (1e9 * (curves[name]?.margin ?? 0)) / duration_ns : 0;
}

/**
 * Describes how a counter's rate differs from that in `other`, no more precisely than the margins allow.
 * @param {PageWindow} pageWindow
 * @param {PageWindow} other
 * @param {string} name
 */
function formatRateChange(pageWindow, other, name) {
  const [now, before] = [rateOf(pageWindow, name), rateOf(other, name)];
  if (now === null || before === null) return "not compared";
  const [nowMargin, beforeMargin] = [rateMarginOf(pageWindow, name), rateMarginOf(other, name)];
  if (nowMargin + beforeMargin > 0) {
    if (Math.abs(now - before) <= nowMargin + beforeMargin) return "unclear";
    const change = Math.abs(now / before - 1);
    const margin = (nowMargin + (now / before) * beforeMargin) / (before - beforeMargin);
    const arrow = now > before ? "▲" : "▼";
    return before > beforeMargin && margin < change
      ? `${arrow} ${formatEstimate(100 * change, 100 * margin)}%`
      : arrow;
  }
  if (now === before) return "same";
  if (before === 0) return "▲ from 0";
  if (now >= 2 * before) return `▲ ${formatAmount(now / before)}×`;
  return `${now > before ? "▲" : "▼"} ${formatPercent(Math.abs(now / before - 1))}`;
}

/**
 * Makes the card of one counter: its total, its rate or its change against `other`, and its curve.
 * @param {PageWindow} pageWindow
 * @param {string} name
 * @param {PageWindow | undefined} other
 */
function makeCard(pageWindow, name, other) {
  const [counter, curve, rate] = [
    pageWindow.counters[name],
    pageWindow.curves[name],
    rateOf(pageWindow, name),
  ];
  const total = makeElement("data", "", formatCounter(counter));
  total.setAttribute("value", String(counter.value));
  const margin = rateMarginOf(pageWindow, name);
  const perSecond = margin
    ? `${formatEstimate((rate ?? 0) / 1e6, margin / 1e6)} ms`
    : formatAmount(rate, counter.unit);
  const rateNote = curve?.held ? "at its peak" : rate === null ? "" : `${perSecond}/s`;
  const element = makeElement(
    "div",
    "card",
    makeElement("p", "note", `${name}${counter.user_only ? " (user only)" : ""}`),
    makeElement(
      "p",
      "",
      total,
      makeElement("span", "note", other ? formatRateChange(pageWindow, other, name) : rateNote),
    ),
  );
  if (curve?.values) {
    const top = maxOf(curve.values);
    // No peak is given for a time that is counted in clock ticks, since it would be mostly rounding error.
    const peak = margin ? "" : `, up to ${formatAmount(top, counter.unit)}${curve.held ? "" : "/s"}`;
    element.title = printable(`${name} over the window${peak}`);
    element.append(makeChart(curve.values, top, element.title));
  }
  return element;
}

/**
 * Shows a card for each counter that is not zero, and lists the other counters in a note.
 * @param {PageWindow} pageWindow
 * @param {PageWindow | undefined} other
 */
function showCounters(pageWindow, other) {
  const { counters } = pageWindow;
  const names = Object.keys(counters);
  const shown = names.filter(
    (name) => counters[name].value || (counters[name].value === 0 && other?.counters[name]?.value),
  );
  // The cards are spread over rows of about equal length.
  const cardsPerRow = Math.max(4, Math.ceil(shown.length / Math.ceil(shown.length / MAX_CARDS_PER_ROW)) || 0);
  byId("counters").style.setProperty("--card-width", `max(160px, ${100 / cardsPerRow}% - 8px)`);
  byId("counters").replaceChildren(...shown.map((name) => makeCard(pageWindow, name, other)));
  const rest = names.filter((name) => !shown.includes(name));
  /** @type {(heading: string, predicate: (counter: Counter) => boolean) => string} */
  const listWhere = (heading, predicate) => {
    const found = rest.filter((name) => predicate(counters[name]));
    return found.length ? `${heading}: ${found.join(", ")}. ` : "";
  };
  byId("uncounted").textContent = printable(
    (other ? `Changes are of rates, against ${titleOf(other)}. ` : "") +
      listWhere("Too short to register", ({ value, unit }) => value === 0 && unit === "ns") +
      listWhere("Zero", ({ value, unit }) => value === 0 && unit !== "ns") +
      listWhere("Not measured", ({ value }) => value === null),
  );
}

/**
 * Makes a cell with a function's name. A click on it searches the flame graph for the function.
 * @param {string} name
 * @param {string} [symbol] The name that the function has in the graph.
 */
function makeFunctionCell(name, symbol = name) {
  const button = makeElement("button", "", shownName(name));
  button.addEventListener("click", () => searchFor(symbol));
  return makeNameCell(button);
}

/**
 * @param {Map<number, number>} weights
 * @param {number} whole The weight of all stacks.
 * @param {number} samples
 */
function showHottest(weights, whole, samples) {
  const hottest = [...weights].sort((a, b) => b[1] - a[1]).slice(0, MAX_HOTTEST_FUNCTIONS);
  const rows = hottest.map(([index, weight]) => {
    const [name, module] = data.functions[index];
    return makeRow("", [
      makeFunctionCell(name),
      makeNameCell(module),
      shade(makeElement("td", "share", formatPercent(weight / whole, samples)), weight / hottest[0][1]),
    ]);
  });
  byId("hottest-section").hidden = rows.length === 0;
  byId("hottest").replaceChildren(makeTable(["function", "module"], ["self"], rows));
}

/**
 * @param {HTMLElement[]} nameCells
 * @param {{ self_share: number, total_share: number }} shares
 * @param {number} largestShare
 * @param {number} samples
 */
function makeScriptRow(nameCells, { self_share, total_share }, largestShare, samples) {
  const selfCell = shade(
    makeElement("td", "share", formatPercent(self_share, samples)),
    self_share / largestShare,
  );
  return makeRow("", [...nameCells, formatPercent(total_share, samples), selfCell]);
}

/** @param {PageWindow} pageWindow */
function showScripts({ script_functions, samples }) {
  const hottest = script_functions.filter(({ self_share }) => self_share > 0);
  const rows = hottest.map((script) => {
    const nameCells = [makeFunctionCell(script.name, script.symbol), makeNameCell(script.file ?? "")];
    return makeScriptRow(nameCells, script, hottest[0].self_share, samples.count);
  });
  byId("scripts-section").hidden = rows.length === 0;
  byId("scripts").replaceChildren(makeTable(["function", "file"], ["total", "self"], rows));
}

/** @param {PageWindow} pageWindow */
function showScriptLines({ script_lines, samples }) {
  const rows = script_lines.map((scriptLine) => {
    const { file, line, function: name } = scriptLine;
    const nameCells = [makeFunctionCell(name, `py::${name}:${file}`), makeNameCell(`${file}:${line}`)];
    return makeScriptRow(nameCells, scriptLine, script_lines[0].self_share, samples.count);
  });
  byId("lines-section").hidden = rows.length === 0;
  byId("lines").replaceChildren(makeTable(["function", "line"], ["total", "self"], rows));
}

/** @param {PageWindow} pageWindow */
function showThreads({ threads, samples: all }) {
  const rows = threads.map(({ name, process, tid, samples, share }) =>
    makeRow("", [
      makeNameCell(name),
      makeNameCell(process),
      String(tid),
      formatAmount(samples),
      shade(makeElement("td", "share", formatPercent(share, all.count)), share / threads[0].share),
    ]),
  );
  byId("threads-section").hidden = rows.length === 0;
  byId("threads").replaceChildren(makeTable(["thread", "process"], ["tid", "samples", "share"], rows));
}

/** @param {PageWindow} pageWindow */
function showRegions({ regions, regions_left_out }) {
  byId("regions-section").hidden = regions.length === 0;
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
  byId("regions-note").textContent = `Summed over threads, with their children.${leftOut}${estimates}`;
  const headings = ["wall", "self", "calls", ...(hasIpc ? ["IPC"] : []), ...columns];
  byId("regions").replaceChildren(makeTable(["region"], headings, rows));
}

/** @param {Region} region */
function formatIpc({ ipc, ipc_status }) {
  return ipc === null ? formatAmount(null) : `${ipc_status === "scaled" ? "~" : ""}${ipc.toFixed(2)}`;
}

/**
 * Shows the heat map. Rows with the same unit share a colour scale, and negligible rows are left out.
 * @param {PageWindow} pageWindow
 */
function showRanks({ heat }) {
  byId("ranks-section").hidden = !heat?.rows.length;
  if (!heat) return;
  const ranksPerColumn = Math.ceil(heat.ranks.length / MAX_HEAT_COLUMNS);
  const starts = [...heat.ranks.keys()].filter((index) => index % ranksPerColumn === 0);
  const isDense = starts.length > MAX_NUMBERED_COLUMNS;
  const rows = heat.rows.flatMap(({ name, unit, resolution, values }) => {
    const format = (/** @type {number} */ value) =>
      resolution ? formatTicks(value, resolution) : formatAmount(value, unit);
    const scale = maxOf(heat.rows.filter((other) => other.unit === unit).map((other) => maxOf(other.values)));
    const known = values.filter((value) => value !== null);
    const [top, median] = [maxOf(known), known.toSorted((a, b) => a - b)[(known.length - 1) >> 1]];
    if (top < scale / 100) return [];
    const cells = starts.map((start) => {
      if (values.slice(start, start + ranksPerColumn).every((value) => value === null)) {
        const cell = makeElement("td", "rank", isDense ? "" : "–");
        cell.title = `rank ${heat.ranks[start]}: not sampled, or left out by the filter`;
        return cell;
      }
      // A column shows the highest value of its ranks, so that no slow rank is hidden.
      const value = maxOf(values.slice(start, start + ranksPerColumn));
      const index = values.indexOf(value, start);
      const cell = shade(makeElement("td", "heat", isDense ? "" : format(value)), value / scale);
      cell.classList.toggle("outlier", value > 1.25 * median && value - median > scale / 5);
      cell.title = printable(`rank ${heat.ranks[index]} on ${heat.hosts[index]}: ${format(value)}`);
      return cell;
    });
    return [
      makeRow("", [
        makeNameCell(shownName(name)),
        ...cells,
        `${format(top)}, rank ${heat.ranks[values.indexOf(top)]}`,
      ]),
    ];
  });
  const numbers = starts.map((start, column) => (isDense && column % 8 ? "" : String(heat.ranks[start])));
  const map = makeTable(["rank"], [...numbers, "highest"], rows);
  for (const cell of map.querySelectorAll("th:not(.text, :last-child)")) cell.className = "rank";
  map.classList.toggle("dense", isDense);
  map.style.setProperty("--columns", String(starts.length));
  byId("ranks").replaceChildren(map);
}

/** Shows the functions whose shares differ, on the page of a diff. */
function showChanges() {
  byId("changes-section").hidden = !data.diff;
  if (!data.diff) return;
  const { functions, warnings } = data.diff;
  const largest = maxOf(functions.map(({ change }) => Math.abs(change)));
  const shifts = functions.toSorted((a, b) => Number(b.significant) - Number(a.significant));
  const rows = shifts.map(({ name, share_a, share_b, change, interval, significant }) => {
    const bar = shade(makeElement("td", "share", ""), significant ? Math.abs(change) / largest : 0);
    bar.classList.add(change > 0 ? "gain" : "loss");
    bar.textContent = significant ? "" : "could be chance";
    const margin = `± ${(100 * (interval[1] - change)).toFixed(1)}`;
    return makeRow(significant ? "" : "noise", [
      makeFunctionCell(name),
      formatPercent(share_a, data.windows[0].samples.count),
      formatPercent(share_b, data.windows[1].samples.count),
      formatPoints(change),
      margin,
      bar,
    ]);
  });
  const isSame = rows.length > 0 && !shifts[0].significant;
  byId("changes").replaceChildren(
    ...warnings.map((warning) => makeElement("p", "warn", warning)),
    isSame ? makeElement("p", "", "No function's share has changed by more than chance.") : "",
    rows.length ? makeTable(["function"], [...data.windows.map(titleOf), "points", "margin", ""], rows) : "",
    functions.some(({ script }) => script)
      ? makeElement("p", "note", "A script function's share includes the native code that it calls.")
      : "",
  );
}

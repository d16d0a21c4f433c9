// All that is on the page besides the flame graph.

const HOTTEST = 10;
const MOST_CARDS_ACROSS = 6;

/** Past this many, a column of the heat map stands for several ranks. */
const HEAT_COLUMNS = 128;

/** Past this many, its cells have no room for numbers. */
const NUMBERED_COLUMNS = 12;

/** @param {Measured} measured */
function titleOf(measured) {
  const { index, label, session } = measured;
  // Two recordings may have the same session, numbers and labels.
  const side = data.diff ? `${"AB"[data.windows.indexOf(measured)]}: window` : "Window";
  const isAlone = data.windows[0].session === data.windows.at(-1)?.session;
  return visible(`${side} ${index}${label === null ? "" : ` “${label}”`}${isAlone ? "" : ` of ${session}`}`);
}

/** @param {Measured} measured */
function showFacts(measured) {
  const { start_unix_ns, duration_ns, metrics, samples, trigger, filter, warnings } = measured;
  byId("title").replaceChildren(
    titleOf(measured),
    measured.complete ? "" : make("span", "warn", " (incomplete)"),
  );
  const derived = Object.entries(metrics).filter(
    ([name, value]) => value !== null && !name.endsWith("-per-second"),
  );
  const facts = [
    start_unix_ns === null
      ? ""
      : new Date(start_unix_ns / 1e6).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }),
    duration_ns === null ? "" : duration(duration_ns),
    ...derived.map(([name, value]) => {
      const margin = measured.metric_margins[name];
      const rough = typeof margin === "number" ? roughly(value ?? 0, margin) : null;
      return name === "cpus"
        ? `${rough ?? value?.toFixed(2)} CPUs busy`
        : `${name} ${rough ?? amount(value)}`;
    }),
    samples.status === "ok" || samples.count
      ? `${grouped.format(samples.count)} samples${filter ? ` in ${filter}` : ""}`
      : "not sampled",
  ];
  const lost = samples.lost ? ` · ${amount(samples.lost)} lost` : "";
  byId("facts").replaceChildren(visible(facts.filter(Boolean).join(" · ")), make("span", "warn", lost));
  const lines = [...(trigger ? [`fired by ${trigger}`] : []), ...measured.headline];
  byId("headline").replaceChildren(...lines.map((line) => make("p", "", line)));
  const caveats = warnings.length ? warnings : ["Nothing that perftap knows of."];
  byId("caveats").replaceChildren(...caveats.map((caveat) => make("li", "", caveat)));
}

/**
 * Steps, with gaps where nothing was read.
 * @param {(number | null)[]} values
 * @param {number} top
 * @param {string} description
 */
function chart(values, top, description) {
  /** @type {(tag: string, attributes: Record<string, string>) => SVGElement} */
  const shape = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  let [area, edge] = ["M0 100", ""];
  values.forEach((value, step) => {
    const y = (100 - (94 * (value ?? 0)) / (top || 1)).toFixed(1);
    area += `V${y}H${step + 1}`;
    if (value !== null)
      edge += `${step > 0 && values[step - 1] !== null ? "L" : "M"}${step} ${y}H${step + 1}`;
  });
  const svg = shape("svg", {
    viewBox: `0 0 ${values.length} 100`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": description,
  });
  svg.append(shape("path", { class: "area", d: `${area}V100` }), shape("path", { class: "edge", d: edge }));
  return svg;
}

/** @param {Counter | undefined} counter */
function reading(counter) {
  if (counter?.resolution && counter.value !== null) return stepped(counter.value, counter.resolution);
  return `${counter?.status === "scaled" ? "~" : ""}${amount(counter?.value, counter?.unit)}`;
}

/**
 * For each second, since windows differ in length; what is held is as it is.
 * @param {Measured} measured
 * @param {string} name
 */
function rateOf({ counters, curves, duration_ns }, name) {
  const value = counters[name]?.value ?? null;
  // Only its curve tells a level from a sum.
  if (value === null || !curves[name]) return null;
  if (curves[name].held) return value;
  return duration_ns ? (1e9 * value) / duration_ns : null;
}

/**
 * About how far off a counter's rate can be.
 * @param {Measured} measured
 * @param {string} name
 */
function rateMarginOf({ curves, duration_ns }, name) {
  return duration_ns ? (1e9 * (curves[name]?.margin ?? 0)) / duration_ns : 0;
}

/**
 * @param {Measured} measured
 * @param {Measured} other
 * @param {string} name
 */
function relative(measured, other, name) {
  const [now, before] = [rateOf(measured, name), rateOf(other, name)];
  if (now === null || before === null) return "not compared";
  const [nowMargin, beforeMargin] = [rateMarginOf(measured, name), rateMarginOf(other, name)];
  if (nowMargin + beforeMargin > 0) {
    if (Math.abs(now - before) <= nowMargin + beforeMargin) return "unclear";
    const change = Math.abs(now / before - 1);
    const margin = (nowMargin + (now / before) * beforeMargin) / (before - beforeMargin);
    const arrow = now > before ? "▲" : "▼";
    return before > beforeMargin && margin < change
      ? `${arrow} ${roughly(100 * change, 100 * margin)}%`
      : arrow;
  }
  if (now === before) return "same";
  if (before === 0) return "▲ from 0";
  if (now >= 2 * before) return `▲ ${amount(now / before)}×`;
  return `${now > before ? "▲" : "▼"} ${percent(Math.abs(now / before - 1))}`;
}

/**
 * @param {Measured} measured
 * @param {string} name
 * @param {Measured | undefined} other
 */
function card(measured, name, other) {
  const [counter, curve, rate] = [measured.counters[name], measured.curves[name], rateOf(measured, name)];
  const total = make("data", "", reading(counter));
  total.setAttribute("value", String(counter.value));
  const margin = rateMarginOf(measured, name);
  const perSecond = margin ? `${roughly((rate ?? 0) / 1e6, margin / 1e6)} ms` : amount(rate, counter.unit);
  const own = curve?.held ? "at its peak" : rate === null ? "" : `${perSecond}/s`;
  const element = make(
    "div",
    "card",
    make("p", "note", `${name}${counter.user_only ? " (user only)" : ""}`),
    make("p", "", total, make("span", "note", other ? relative(measured, other, name) : own)),
  );
  if (curve?.values) {
    const top = highest(curve.values);
    // The highest step of a time that moves in ticks is mostly rounding.
    const peak = margin ? "" : `, up to ${amount(top, counter.unit)}${curve.held ? "" : "/s"}`;
    element.title = visible(`${name} over the window${peak}`);
    element.append(chart(curve.values, top, element.title));
  }
  return element;
}

/**
 * @param {Measured} measured
 * @param {Measured | undefined} other
 */
function showCounters(measured, other) {
  const { counters } = measured;
  const names = Object.keys(counters);
  const shown = names.filter(
    (name) => counters[name].value || (counters[name].value === 0 && other?.counters[name]?.value),
  );
  // Rows of equal length.
  const across = Math.max(4, Math.ceil(shown.length / Math.ceil(shown.length / MOST_CARDS_ACROSS)) || 0);
  byId("counters").style.setProperty("--card-width", `max(160px, ${100 / across}% - 8px)`);
  byId("counters").replaceChildren(...shown.map((name) => card(measured, name, other)));
  const rest = names.filter((name) => !shown.includes(name));
  /** @type {(heading: string, holds: (counter: Counter) => boolean) => string} */
  const those = (heading, holds) => {
    const found = rest.filter((name) => holds(counters[name]));
    return found.length ? `${heading}: ${found.join(", ")}. ` : "";
  };
  byId("uncounted").textContent = visible(
    (other ? `Changes are of rates, against ${titleOf(other)}. ` : "") +
      those("Too short to register", ({ value, unit }) => value === 0 && unit === "ns") +
      those("Zero", ({ value, unit }) => value === 0 && unit !== "ns") +
      those("Not measured", ({ value }) => value === null),
  );
}

/**
 * A function's name, which finds it in the flame graph.
 * @param {string} name
 * @param {string} [symbol] What the graph calls it.
 */
function functionCell(name, symbol = name) {
  const button = make("button", "", name);
  button.addEventListener("click", () => searchFor(symbol));
  return nameCell(button);
}

/**
 * @param {Map<number, number>} weights
 * @param {number} whole
 * @param {number} samples
 */
function showHottest(weights, whole, samples) {
  const hottest = [...weights].sort((a, b) => b[1] - a[1]).slice(0, HOTTEST);
  const rows = hottest.map(([index, weight]) => {
    const [name, module] = data.functions[index];
    return row("", [
      functionCell(name),
      nameCell(module),
      shaded(make("td", "share", percent(weight / whole, samples)), weight / hottest[0][1]),
    ]);
  });
  byId("hottest-section").hidden = rows.length === 0;
  byId("hottest").replaceChildren(table(["function", "module"], ["self"], rows));
}

/** @param {Measured} measured */
function showScripts({ script_functions, samples }) {
  const hottest = script_functions.filter(({ self_share }) => self_share > 0);
  const rows = hottest.map(({ name, file, symbol, self_share, total_share }) =>
    row("", [
      functionCell(name, symbol),
      nameCell(file ?? ""),
      percent(total_share, samples.count),
      shaded(make("td", "share", percent(self_share, samples.count)), self_share / hottest[0].self_share),
    ]),
  );
  byId("scripts-section").hidden = rows.length === 0;
  byId("scripts").replaceChildren(table(["function", "file"], ["total", "self"], rows));
}

/** @param {Measured} measured */
function showThreads({ threads }) {
  const rows = threads.map(({ name, process, tid, samples }) =>
    row("", [
      nameCell(name),
      nameCell(process),
      String(tid),
      shaded(make("td", "share", amount(samples)), samples / threads[0].samples),
    ]),
  );
  byId("threads-section").hidden = rows.length === 0;
  byId("threads").replaceChildren(table(["thread", "process"], ["tid", "samples"], rows));
}

/** @param {Measured} measured */
function showRegions({ regions, regions_left_out }) {
  byId("regions-section").hidden = regions.length === 0;
  const measuredIn = (/** @type {Region} */ { counters }) =>
    Object.keys(counters).filter((name) => counters[name].value !== null);
  const columns = [...new Set(regions.flatMap(measuredIn))];
  const longest = highest(regions.map(({ wall_ns }) => wall_ns));
  /** @type {Set<number>} */
  const closed = new Set();
  const hideClosed = () => {
    let closedAt = Infinity;
    regions.forEach(({ depth }, index) => {
      rows[index].hidden = depth > closedAt;
      if (depth <= closedAt) closedAt = closed.has(index) ? depth : Infinity;
    });
  };
  /** @param {number} index */
  const opener = (index) => {
    const button = make("button", "opener", "▾");
    button.ariaLabel = `Children of ${visible(regions[index].name)}`;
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
  const rows = regions.map(({ name, depth, calls, wall_ns, self_wall_ns, counters }, index) => {
    const title = nameCell(opener(index), name);
    title.style.paddingLeft = `${14 * Math.min(depth, 12)}px`;
    title.style.minWidth = `${130 + 14 * Math.min(depth, 12)}px`;
    const wall = shaded(make("td", "share", duration(wall_ns)), wall_ns / longest);
    return row("", [
      title,
      wall,
      duration(self_wall_ns),
      amount(calls),
      ...columns.map((column) => reading(counters[column])),
    ]);
  });
  const leftOut = regions_left_out ? ` The ${amount(regions_left_out)} shortest are not shown.` : "";
  byId("regions-note").textContent = `Summed over threads, with their children.${leftOut}`;
  byId("regions").replaceChildren(table(["region"], ["wall", "self", "calls", ...columns], rows));
}

/** @param {Measured} measured */
function showRanks({ heat }) {
  byId("ranks-section").hidden = !heat?.rows.length;
  if (!heat) return;
  const size = Math.ceil(heat.ranks.length / HEAT_COLUMNS);
  const starts = [...heat.ranks.keys()].filter((index) => index % size === 0);
  const isDense = starts.length > NUMBERED_COLUMNS;
  const rows = heat.rows.flatMap(({ name, unit, resolution, values }) => {
    const text = (/** @type {number} */ value) =>
      resolution ? stepped(value, resolution) : amount(value, unit);
    const scale = highest(
      heat.rows.filter((other) => other.unit === unit).map((other) => highest(other.values)),
    );
    const known = values.filter((value) => value !== null);
    const [top, median] = [highest(known), known.toSorted((a, b) => a - b)[(known.length - 1) >> 1]];
    if (top < scale / 100) return [];
    const cells = starts.map((start) => {
      if (values.slice(start, start + size).every((value) => value === null)) {
        const cell = make("td", "rank", isDense ? "" : "–");
        cell.title = `rank ${heat.ranks[start]}: not sampled, or left out by the filter`;
        return cell;
      }
      // The highest of its ranks, so that no slow one is hidden.
      const value = highest(values.slice(start, start + size));
      const index = values.indexOf(value, start);
      const cell = shaded(make("td", "heat", isDense ? "" : text(value)), value / scale);
      cell.classList.toggle("outlier", value > 1.25 * median && value - median > scale / 5);
      cell.title = visible(`rank ${heat.ranks[index]} on ${heat.hosts[index]}: ${text(value)}`);
      return cell;
    });
    return [row("", [nameCell(name), ...cells, `${text(top)}, rank ${heat.ranks[values.indexOf(top)]}`])];
  });
  const numbers = starts.map((start, column) => (isDense && column % 8 ? "" : String(heat.ranks[start])));
  const map = table(["rank"], [...numbers, "highest"], rows);
  for (const cell of map.querySelectorAll("th:not(.text, :last-child)")) cell.className = "rank";
  map.classList.toggle("dense", isDense);
  map.style.setProperty("--columns", String(starts.length));
  byId("ranks").replaceChildren(map);
}

function showChanges() {
  byId("changes-section").hidden = !data.diff;
  if (!data.diff) return;
  const { functions, warnings } = data.diff;
  const largest = highest(functions.map(({ change }) => Math.abs(change)));
  const shifts = functions.toSorted((a, b) => Number(b.significant) - Number(a.significant));
  const rows = shifts.map(({ name, share_a, share_b, change, interval, significant }) => {
    const bar = shaded(make("td", "share", ""), significant ? Math.abs(change) / largest : 0);
    bar.classList.add(change > 0 ? "gain" : "loss");
    bar.textContent = significant ? "" : "could be chance";
    const margin = `± ${(100 * (interval[1] - change)).toFixed(1)}`;
    return row(significant ? "" : "noise", [
      functionCell(name),
      percent(share_a, data.windows[0].samples.count),
      percent(share_b, data.windows[1].samples.count),
      points(change),
      margin,
      bar,
    ]);
  });
  const isSame = rows.length > 0 && !shifts[0].significant;
  byId("changes").replaceChildren(
    ...warnings.map((warning) => make("p", "warn", warning)),
    isSame ? make("p", "", "No function's share has changed by more than chance.") : "",
    rows.length ? table(["function"], [...data.windows.map(titleOf), "points", "margin", ""], rows) : "",
    functions.some(({ script }) => script)
      ? make("p", "note", "A script function's share includes the native code that it calls.")
      : "",
  );
}

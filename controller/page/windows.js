// The choice of a window: a strip and buttons for a few, trends for many, and a field for its number.

/** With more windows than this, the trends take the place of the strip and the buttons. */
const MAX_LISTED_WINDOWS = 12;

/** This many trends are shown at first. Those that have changed come first. */
const FIRST_TRENDS = 6;

/** With more windows than this, a column of a trend shows the highest of several. */
const MAX_TREND_COLUMNS = 400;

/** @type {WindowBrief[]} */
const allWindows = data.overview?.windows ?? data.windows.map((each) => ({ ...each, window: each.index }));

/**
 * Lets the pointer choose a window on an element. Every point of it belongs to some window.
 * @param {HTMLElement} element
 * @param {(position: number) => {number: number, lines: Content[]}} windowAt
 */
function chooseByPointer(element, windowAt) {
  element.addEventListener("mousemove", (event) =>
    showTip(event, windowAt(positionOf(event, element)).lines),
  );
  element.addEventListener("mouseleave", hideTip);
  element.addEventListener("click", (event) =>
    chooseWindow(String(windowAt(positionOf(event, element)).number)),
  );
}

/** Makes the strip, in which each window has its place in time and the chart of its CPU time. */
function makeStrip() {
  const timed = data.windows.filter(({ start_unix_ns }) => start_unix_ns !== null);
  const first = Math.min(...timed.map(({ start_unix_ns }) => start_unix_ns ?? 0));
  const places = timed.map(({ start_unix_ns, duration_ns }) => [
    (start_unix_ns ?? 0) - first,
    duration_ns ?? 0,
  ]);
  const spanNs = maxOf(places.map(sumOf)) || 1;
  const busy = timed.map(({ curves }) => curves["task-clock"]?.values ?? []);
  const top = maxOf(busy.map(maxOf));
  const marks = timed.map((pageWindow, index) => {
    const chart = busy[index].length
      ? makeChart(busy[index], "CPUs busy", { width: widthInSteps(pageWindow), top })
      : "";
    const mark = makeElement("div", "", makeElement("span", "", pageWindow.label ?? idOf(pageWindow)), chart);
    const [left, width] = places[index].map((ns) => (100 * ns) / spanNs);
    mark.style.cssText = `left: min(${left}%, 100% - 3px); width: ${width}%`;
    mark.dataset.window = idOf(pageWindow);
    return mark;
  });
  byId("strip").hidden = !marks.length;
  chooseByPointer(fill(byId("strip"), ...marks), (position) => {
    const timeNs = position * spanNs;
    const distances = places.map(([startNs, lengthNs]) =>
      Math.max(startNs - timeNs, timeNs - startNs - lengthNs),
    );
    const nearest = timed[distances.indexOf(Math.min(...distances))];
    return {
      number: nearest.index,
      lines: [makeElement("b", "", titleOf(nearest)), formatClock(nearest.start_unix_ns)],
    };
  });
}

/**
 * @param {Trend} trend
 * @param {number | null} value
 */
function formatTrend({ kind, unit, is_rate }, value) {
  if (value === null) return "not measured";
  return kind === "function" ? formatShare(value, 1) : formatFigure({ value, margin: 0, unit, is_rate });
}

/**
 * Returns where a window is on a trend's chart.
 * @param {number} number
 */
function trendPosition(number) {
  return `${(100 * (allWindows.findIndex((brief) => brief.window === number) + 0.5)) / allWindows.length}%`;
}

/** @param {Trend} trend */
function makeTrendCard(trend) {
  const { values, change } = trend;
  const name = shorten(trend.name);
  const columnCount = Math.min(values.length, MAX_TREND_COLUMNS);
  /** @type {number[]} The index of each column's highest window, so that a spike can be seen and clicked. */
  const peaks = [];
  for (const [index, value] of values.entries()) {
    const column = Math.floor((index * columnCount) / values.length);
    if (!(column in peaks) || (value ?? -Infinity) > (values[peaks[column]] ?? -Infinity))
      peaks[column] = index;
  }
  const plot = makeElement(
    "div",
    "trend",
    makeChart(
      peaks.map((index) => values[index]),
      `${name} by window`,
    ),
  );
  chooseByPointer(plot, (position) => {
    const index = peaks[Math.min(columnCount - 1, Math.floor(position * columnCount))];
    const { window: number, label, start_unix_ns, complete } = allWindows[index];
    const title = `Window ${number}${label === null ? "" : ` “${label}”`}${complete ? "" : " (incomplete)"}`;
    const value = `${name}: ${formatTrend(trend, values[index])}`;
    return { number, lines: [makeElement("b", "", title), value, formatClock(start_unix_ns)] };
  });
  /** @type {Content} */
  let note = `up to ${formatTrend(trend, maxOf(values))}`;
  if (change) {
    const levels = [change.before, change.after].map((value) => formatTrend(trend, value)).join(" → ");
    const text = `${levels} at ${change.window}${change.back_at === null ? "" : `, back at ${change.back_at}`}`;
    note = makeButton("link warn", () => chooseWindow(String(change.window)), text);
    for (const number of [change.window, change.back_at]) {
      if (number !== null) plot.appendChild(makeElement("i", "change")).style.left = trendPosition(number);
    }
  }
  const ends = [allWindows[0], allWindows.at(-1)].map((brief) =>
    makeElement("span", "", String(brief?.window)),
  );
  const title = makeElement("p", trend.kind === "function" ? "name code" : "name", name);
  title.title = printable(trend.name);
  return makeElement(
    "div",
    "card",
    title,
    makeElement("p", "note", note),
    plot,
    makeElement("p", "note ends", ...ends),
  );
}

/** Makes the controls that choose among the windows. */
function setUpWindows() {
  const isFew = allWindows.length <= MAX_LISTED_WINDOWS;
  byId("window-choice").hidden = byId("compare-choice").hidden = data.windows.length < 2;
  byId("stepper").hidden = Boolean(data.diff);
  fill(byId("window-range"), `of ${allWindows[0].window} to ${allWindows.at(-1)?.window}`);
  if (isFew && !data.diff) makeStrip();
  byId("compare").append(new Option("nothing", ""));
  for (const pageWindow of data.windows) {
    const [id, title] = [idOf(pageWindow), titleOf(pageWindow)];
    // An option begins with its number, so that typing that chooses it.
    byId("compare").append(new Option(printable(title.replace(/^Window /, "")), id));
    if (isFew)
      byId("windows").appendChild(makeButton("window", () => chooseWindow(id), title)).dataset.window = id;
  }
  const trends = data.overview?.trends.filter(({ values }) => values.some(Boolean)) ?? [];
  trends.sort((a, b) => Number(!a.change) - Number(!b.change));
  // Half of the first cards go to functions, which the counters would otherwise crowd out.
  const functions = trends.filter(({ kind }) => kind === "function").slice(0, FIRST_TRENDS / 2);
  const figures = trends.filter(({ kind }) => kind !== "function").slice(0, FIRST_TRENDS - functions.length);
  const cards = [...new Set([...figures, ...functions, ...trends])].map(makeTrendCard);
  fill(byId("trends-title"), `Trends over ${withSeparators.format(allWindows.length)} windows`).hidden =
    isFew;
  fill(byId("trends"), ...cards);
  const more = makeShowMore(cards.slice(isFew ? 0 : FIRST_TRENDS), "trends");
  if (more && isFew) fill(more, "Show trends");
  fill(byId("more-trends"), more);
}

/** @param {number} offset */
function stepWindow(offset) {
  const next = data.windows[data.windows.indexOf(nearestWindow(view.window)) + offset];
  if (next) chooseWindow(idOf(next));
}

/** @param {Shown} shown */
function showWindowChoice({ pageWindow, other }) {
  const id = idOf(pageWindow);
  const hadFocus = byId("windows").contains(document.activeElement);
  for (const element of byId("window-choice").querySelectorAll("[data-window]")) {
    if (!(element instanceof HTMLElement)) continue;
    const isChosen = element.dataset.window === id;
    element.classList.toggle("chosen", isChosen);
    if (element.tagName !== "BUTTON") continue;
    element.ariaPressed = String(isChosen);
    // The Tab key stops at only one button, however many windows there are.
    element.tabIndex = isChosen ? 0 : -1;
    if (isChosen) byId("windows").scrollLeft = element.offsetLeft - innerWidth / 2;
    if (isChosen && hadFocus) element.focus();
  }
  const compare = /** @type {HTMLSelectElement} */ (byId("compare"));
  for (const option of compare.options) option.disabled = option.value === id;
  compare.value = other ? idOf(other) : "";
  if (!data.diff) inputById("number").value = id;
  byId("trends").style.setProperty("--chosen", trendPosition(pageWindow.index));
  let notice = "";
  if (view.window !== id) {
    notice = allWindows.some((brief) => String(brief.window) === view.window)
      ? `This page has only the trends of window ${view.window}, so it shows the nearest that it has in full. ` +
        `\`perftap report ${data.recording ?? "DIR"} -w ${view.window} --html FILE\` writes that window's page.`
      : `This page has no window ${view.window}.`;
  }
  fill(byId("notice"), ...withCode(notice)).hidden = !notice;
}

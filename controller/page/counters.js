// A card for each counter, with its total and its chart.

const MAX_CARDS_PER_ROW = 6;

/** The resident memory at each reading, and its peak so far. An older recording has only the second. */
const [MEMORY_HELD, MEMORY_PEAK] = ["rss", "resident-bytes"];

/**
 * Returns a counter's total and its rate per second, or its highest level. Counters are read only at checkpoints,
 * so those of a stretch are estimates.
 * @param {Shown} shown
 * @param {string} name
 */
function readCounter({ pageWindow, stretch }, name) {
  const { counters, curves, duration_ns } = pageWindow;
  const { held, margin, values } = curves[name];
  if (!stretch) {
    // The window's own figure for the memory that is held is only its last reading.
    const value = (name === MEMORY_HELD ? counters[MEMORY_PEAK]?.value : null) ?? counters[name].value ?? 0;
    const seconds = (duration_ns ?? 0) / 1e9;
    return { value, rate: held || !seconds ? null : value / seconds, margin: margin / seconds };
  }
  if (held) return { value: maxOf(values.slice(stretch.first, stretch.end)), rate: null, margin: 0 };
  let [value, seconds] = [0, 0];
  for (let step = stretch.first; step < stretch.end; step++) {
    const stepSeconds = (timeOfStep(pageWindow, step + 1) - timeOfStep(pageWindow, step)) / 1e9;
    value += (values[step] ?? 0) * stepSeconds;
    seconds += stepSeconds;
  }
  return { value: Math.round(value), rate: value / seconds, margin: margin / seconds };
}

/**
 * @param {Shown} shown
 * @param {string} name
 */
function makeCard(shown, name) {
  const { pageWindow, other, stretch } = shown;
  const [counter, curve] = [pageWindow.counters[name], pageWindow.curves[name]];
  const { value, rate, margin } = readCounter(shown, name);
  const unit = counter.unit ?? "";
  const total = makeElement(
    "data",
    "",
    formatCounter({ ...counter, value, ...(stretch && { status: "scaled" }) }),
  );
  total.setAttribute("value", String(value));
  let note = rate === null ? "" : formatFigure({ value: rate, margin, unit, is_rate: true });
  if (stretch && rate !== null && !margin) note = `~${note}`;
  if (curve.held) note = "at its peak";
  const compared = name === MEMORY_HELD && pageWindow.figures?.[MEMORY_PEAK] ? MEMORY_PEAK : name;
  if (other) note = describeChange(other.figures?.[compared], pageWindow.figures?.[compared]);
  if (other && pageWindow.figures?.[compared]?.chance?.[1] === false) note = "could be chance";
  const kind = name === MEMORY_HELD ? " (memory held)" : curve.held ? " (peak so far)" : "";
  const title = `${name}${kind}${counter.user_only ? " (user only)" : ""}`;
  const card = makeElement(
    "div",
    "card",
    makeElement("p", "note", title),
    makeElement("p", "", total, makeElement("span", "note", note)),
  );
  if (!curve.values.length) return card;
  const describe = (/** @type {number} */ step) => {
    const amount = curve.values[step];
    if (amount === null) return [`${title}: not read`];
    // A time that is counted in clock ticks is mostly rounding error in one step.
    return [`${title}: ${margin ? "~" : ""}${formatAmount(amount, unit)}${curve.held ? "" : "/s"}`];
  };
  const chart = makeChart(curve.values, `${title} over the window`, { width: widthInSteps(pageWindow) });
  card.append(makeTimePlot(pageWindow, [chart], describe), makeAxis(pageWindow, 4));
  return card;
}

/**
 * Spreads the cards in a container over rows of about equal length.
 * @param {HTMLElement} container
 * @param {number} count
 */
function sizeCards(container, count) {
  const cardsPerRow = Math.max(4, Math.ceil(count / Math.ceil(count / MAX_CARDS_PER_ROW)) || 0);
  container.style.setProperty("--card-width", `max(160px, ${100 / cardsPerRow}% - 8px)`);
}

/**
 * Shows a card for each counter that is not zero, and lists the other counters in a note.
 * @param {Shown} shown
 */
function showCounters(shown) {
  const [{ counters }, other] = [shown.pageWindow, shown.other];
  // One card has both the memory that is held and its peak.
  const hasHeld = typeof counters[MEMORY_HELD]?.value === "number";
  const names = Object.keys(counters).filter((name) => name !== MEMORY_PEAK || !hasHeld);
  const withCards = names.filter(
    (name) =>
      counters[name].value ||
      (counters[name].value === 0 && (name === MEMORY_HELD || other?.counters[name]?.value)),
  );
  sizeCards(byId("counters"), withCards.length);
  fill(byId("counters"), ...withCards.map((name) => makeCard(shown, name)));
  const rest = names.filter((name) => !withCards.includes(name));
  /** @type {(heading: string, predicate: (counter: Counter) => boolean) => string} */
  const listWhere = (heading, predicate) => {
    const found = rest.filter((name) => predicate(counters[name]));
    return found.length ? `${heading}: ${found.join(", ")}. ` : "";
  };
  fill(
    byId("uncounted"),
    other ? `Changes are of rates, against ${titleOf(other)}. ` : "",
    listWhere("Too short to register", ({ value, unit }) => value === 0 && unit === "ns"),
    listWhere("Zero", ({ value, unit }) => value === 0 && unit !== "ns"),
    listWhere("Not measured", ({ value }) => value === null),
  );
}

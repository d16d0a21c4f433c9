// The time line: a lane for each thread, for each depth of its regions, and for each queue of a GPU.

/** This many lanes are shown at first, so that the flame graph stays in sight. */
const FIRST_LANES = 6;

/** A region or a kernel is named in its lane where it fills this part of the width. */
const MIN_LABELLED_WIDTH = 0.04;

const STATE_COLOURS = new Map([
  ["running", "var(--running)"],
  ["waiting for a CPU", "var(--ready)"],
  ["blocked", "var(--blocked)"],
]);

/** @type {Map<string, number>} The order in which the names of regions and kernels were first seen. */
const partNumbers = new Map();

/**
 * @param {Lane} lane
 * @param {string} name
 */
function colourOfPart({ kind }, name) {
  if (kind === "thread") return STATE_COLOURS.get(name) ?? "";
  const number = partNumbers.get(name) ?? partNumbers.size;
  partNumbers.set(name, number);
  // The golden angle keeps any few hues far apart.
  const hue = (265 + 137.5 * number) % 360;
  return `light-dark(hsl(${hue} 70% 80%), hsl(${hue} 42% 36%))`;
}

/** @param {string} colour */
function makeSwatch(colour) {
  const swatch = makeElement("i", "swatch");
  swatch.style.background = colour;
  return swatch;
}

/**
 * Makes a label for each long run of steps that one part fills for the most part.
 * @param {string} name
 * @param {number[]} percents
 * @param {number} width
 */
function makeRunLabels(name, percents, width) {
  const labels = [];
  let start = 0;
  for (let step = 0; step <= percents.length; step++) {
    if (percents[step] > 50) continue;
    if ((step - start) / width >= MIN_LABELLED_WIDTH) {
      const label = makeElement("span", "run", name);
      label.style.cssText = `left: ${(100 * start) / width}%; width: ${(100 * (step - start)) / width}%`;
      labels.push(label);
    }
    start = step + 1;
  }
  return labels;
}

/**
 * Makes a lane, in which the parts of each step are stacked.
 * @param {PageWindow} pageWindow
 * @param {Lane} lane
 */
function makeLane(pageWindow, lane) {
  const [count, width] = [pageWindow.steps.count, widthInSteps(pageWindow)];
  const parts = lane.parts.map(([name, steps]) => ({
    name,
    colour: colourOfPart(lane, name),
    percents: stepsAsArray(steps, count),
  }));
  const filled = new Array(count).fill(0);
  const paths = parts.map(({ colour, percents }) => {
    let d = "";
    for (const [step, percent] of percents.entries()) {
      if (percent) d += `M${step} ${100 - filled[step]}h1v${-percent}h-1z`;
      filled[step] += percent;
    }
    return { d, style: `fill: ${colour}` };
  });
  const labels =
    lane.kind === "thread" ? [] : parts.flatMap(({ name, percents }) => makeRunLabels(name, percents, width));
  const describe = (/** @type {number} */ step) => {
    const present = parts
      .filter(({ percents }) => percents[step])
      .sort((a, b) => b.percents[step] - a.percents[step]);
    const mark = lane.kind === "thread" ? "~" : "";
    const lines = present.map(({ name, colour, percents }) =>
      makeElement("span", "", makeSwatch(colour), `${name} ${mark}${percents[step]}%`),
    );
    return [...(lines.length ? lines : ["nothing was seen"]), makeElement("span", "note", lane.detail)];
  };
  const title = makeElement("p", "", lane.title);
  title.title = printable(lane.detail);
  const plot = makeTimePlot(pageWindow, [makeDrawing(width, lane.detail, paths), ...labels], describe);
  return makeElement("div", `lane ${lane.kind}`, title, plot);
}

/** @param {Shown} shown */
function showTimeLine({ pageWindow }) {
  const { lanes, left_out, calls_left_out } = pageWindow.time_line;
  byId("time-line").hidden = lanes.length === 0;
  const elements = lanes.map((lane) => makeLane(pageWindow, lane));
  const states = new Set(
    lanes.flatMap(({ kind, parts }) => (kind === "thread" ? parts.map(([name]) => name) : [])),
  );
  const isWaitMeasured = typeof pageWindow.counters["blocked-time"]?.value === "number";
  const notes = [
    ...[...STATE_COLOURS].flatMap(([name, colour]) => (states.has(name) ? [[makeSwatch(colour), name]] : [])),
    isWaitMeasured ? [] : withCode("Blocked time needs `--off-cpu`."),
    !isWaitMeasured || states.has("running") ? [] : ["Running time needs samples of a clock."],
    left_out ? [`Left out as the quietest: ${formatAmount(left_out)}.`] : [],
    calls_left_out ? [`Calls of regions too short to be drawn: ${formatAmount(calls_left_out)}.`] : [],
  ];
  fill(
    byId("lane-legend"),
    ...notes.filter((note) => note.length).map((note) => makeElement("span", "", ...note)),
    makeShowMore(elements.slice(FIRST_LANES), "lanes"),
  );
  fill(byId("lanes"), ...elements);
  fill(byId("lane-axis"), makeElement("p", ""), makeAxis(pageWindow, innerWidth < 700 ? 4 : 10));
}

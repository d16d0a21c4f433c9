// What the page says of the shown window in words: its title, its main figures, its stretch and its warnings.

/** @param {Shown} shown */
function showHeading({ pageWindow }) {
  const { start_unix_ns, duration_ns, metrics, samples, trigger, filter, warnings } = pageWindow;
  fill(byId("session"), pageWindow.session);
  document.title = printable(`perftap: ${pageWindow.session}, ${titleOf(pageWindow)}`);
  fill(
    byId("title"),
    titleOf(pageWindow),
    pageWindow.complete ? "" : makeElement("span", "warn", " (incomplete)"),
  );
  const derived = Object.entries(metrics).filter(
    ([name, value]) => value !== null && !name.endsWith("-per-second"),
  );
  const facts = [
    formatClock(start_unix_ns),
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
  fill(byId("facts"), facts.filter(Boolean).join(" · "), makeElement("span", "warn", lost));
  const lines = [...(trigger ? [`fired by ${trigger}`] : []), ...pageWindow.headline];
  fill(byId("headline"), ...lines.map((line) => makeElement("p", "", ...withCode(line))));
  const caveats = warnings.length ? warnings : ["Nothing that perftap knows of."];
  fill(byId("caveats"), ...caveats.map((caveat) => makeElement("li", "", ...withCode(caveat))));
}

/**
 * Formats a time as `--from` takes it.
 * @param {number} ns
 */
function formatOption(ns) {
  if (ns % 1e9 === 0) return `${ns / 1e9}s`;
  return ns % 1e6 === 0 ? `${ns / 1e6}ms` : `${ns}ns`;
}

/** @param {Shown} shown */
function showStretch({ pageWindow, stretch }) {
  const { steps, samples, samples_by_step, index } = pageWindow;
  const [fromNs, toNs] = [stretch?.first ?? 0, stretch?.end ?? steps.count].map((step) =>
    timeOfStep(pageWindow, step),
  );
  markStretch(pageWindow, stretch);
  byId("stretch").hidden = steps.count < 2;
  document.body.classList.toggle("in-stretch", stretch !== null);
  for (const [id, timeNs] of Object.entries({ from: fromNs, to: toNs })) {
    inputById(id).value = String(Number((timeNs / 1e9).toFixed(3)));
  }
  if (!stretch) {
    fill(byId("stretch-facts"), "Drag across a chart to see one stretch.");
    return;
  }
  // A stretch that runs to the window's end needs no `--to`.
  const isToEnd = stretch.end === steps.count && !pageWindow.stretch;
  const options = `-w ${index} --from ${formatOption(fromNs)}${isToEnd ? "" : ` --to ${formatOption(toNs)}`}`;
  const count = samples.count ? `${withSeparators.format(sumSteps(samples_by_step, stretch))} samples. ` : "";
  fill(byId("stretch-facts"), `${count}In a terminal: `, makeElement("code", "", options));
}

function readStretchFields() {
  const { pageWindow } = resolveView();
  const [fromNs, toNs] = [inputById("from").value || 0, inputById("to").value || Infinity].map(
    (time) => 1e9 * Number(time),
  );
  const stretch = stretchBetween(pageWindow, fromNs, toNs);
  chooseStretch(pageWindow, stretch);
  // The fields show the nearest steps, even if those are the ones that were chosen already.
  showStretch(resolveView());
}

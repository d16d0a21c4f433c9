// All that is on the page besides the flame graph.

/** Past this many, a column of the heat map stands for several ranks. */
const HEAT_COLUMNS = 128;

/** @param {Measured} measured */
function titleOf({ index, label, session }) {
  const isAlone = data.windows.every((other) => other.session === session);
  return `Window ${index}${label === null ? "" : ` “${label}”`}${isAlone ? "" : ` of ${session}`}`;
}

/** @param {Measured} measured */
function showFacts(measured) {
  const { start_unix_ns, duration_ns, metrics, samples, trigger, filter } = measured;
  byId("title").replaceChildren(titleOf(measured), measured.complete ? "" : make("span", "warn", " (incomplete)"));
  const derived = Object.entries(metrics).filter(([name, value]) => value !== null && !name.endsWith("-per-second"));
  const facts = [
    start_unix_ns === null ? "" : new Date(start_unix_ns / 1e6).toLocaleString(),
    duration_ns === null ? "" : amount(duration_ns, "ns"),
    ...derived.map(([name, value]) => (name === "cpus" ? `${amount(value)} CPUs busy` : `${name} ${amount(value)}`)),
    `${amount(samples.count)} samples${filter ? ` in ${filter}` : ""}`,
  ];
  const lines = [facts.filter(Boolean).join(" · "), ...(trigger ? [`fired by ${trigger}`] : []), ...measured.headline];
  byId("facts").replaceChildren(...lines.map((line) => make("p", "", line)));
  const caveats = measured.warnings.length ? measured.warnings : ["Nothing that perftap knows of."];
  byId("caveats").replaceChildren(...caveats.map((caveat) => make("li", "", caveat)));
}

/**
 * @param {number[]} values
 * @param {string} description
 */
function chart(values, description) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const highest = Math.max(...values) || 1;
  const steps = values.map((value, step) => `V${100 - (96 * value) / highest}H${step + 1}`);
  path.setAttribute("d", `M0 100${steps.join("")}V100`);
  svg.setAttribute("viewBox", `0 0 ${values.length} 100`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("role", "img");
  svg.setAttribute("aria-label", description);
  svg.append(path);
  return svg;
}

/** @param {Measured} measured */
function showCounters({ counters, curves }) {
  const entries = Object.entries(counters);
  const cards = entries.filter(([, { value }]) => value).map(([name, { value, unit, status }]) => {
    const card = make("div", "card", make("p", "note", name), make("b", "", `${status === "scaled" ? "~" : ""}${amount(value, unit)}`));
    if (!Object.hasOwn(curves, name)) return card;
    const { held, values } = curves[name];
    const peak = held ? "at its peak" : `up to ${amount(Math.max(...values), unit)}/s`;
    card.append(" ", make("span", "note", peak), chart(values, `${name} over the window, ${peak}`));
    return card;
  });
  /** @param {number | null} value */
  const those = (value) => entries.filter(([, counter]) => counter.value === value).map(([name]) => name).join(", ");
  const rest = [those(0) && `None: ${those(0)}.`, those(null) && `Not measured: ${those(null)}.`].join(" ");
  const note = make("p", "note", rest);
  note.style.gridColumn = "1 / -1";
  byId("counters").replaceChildren(...cards, note);
}

/** @param {Measured} measured */
function showRegions({ regions, regions_left_out }) {
  byId("regions-section").hidden = regions.length === 0;
  const columns = Object.entries(regions[0]?.counters ?? {}).filter(([, { value }]) => value !== null).map(([name]) => name);
  const longest = Math.max(...regions.map(({ wall_ns }) => wall_ns));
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
    const button = make("button", "", "▾");
    button.ariaLabel = `Children of ${regions[index].name}`;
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
    const title = make("td", "", opener(index), name);
    title.style.paddingLeft = `${16 * Math.min(depth, 16)}px`;
    const wall = shaded(make("td", "share", amount(wall_ns, "ns")), wall_ns / longest);
    const values = [amount(self_wall_ns, "ns"), ...columns.map((column) => amount(counters[column].value, counters[column].unit))];
    return make("tr", "", title, make("td", "", amount(calls)), wall, ...values.map((value) => make("td", "", value)));
  });
  const note = `Summed over threads, with their children.${regions_left_out ? ` The ${regions_left_out} shortest are not shown.` : ""}`;
  byId("regions").replaceChildren(make("p", "note", note), table(["region", "calls", "wall", "self", ...columns], rows));
}

/** @param {Measured} measured */
function showRanks({ heat }) {
  byId("ranks-section").hidden = !heat?.rows.length;
  if (!heat) return;
  const size = Math.ceil(heat.ranks.length / HEAT_COLUMNS);
  const starts = heat.ranks.map((_, index) => index).filter((index) => index % size === 0);
  const isDense = starts.length > 16;
  /** @param {string} unit */
  const highestOf = (unit) => Math.max(...heat.rows.filter((row) => row.unit === unit).map(({ values }) => Math.max(...values)));
  const rows = heat.rows.map(({ name, unit, values }) => {
    const highest = highestOf(unit);
    const cells = starts.map((start) => {
      // The highest of its ranks, so that no slow one is hidden.
      const value = Math.max(...values.slice(start, start + size));
      const index = values.indexOf(value, start);
      const cell = shaded(make("td", "heat", isDense ? "" : amount(value, unit)), value / highest);
      cell.title = `rank ${heat.ranks[index]} on ${heat.hosts[index]}: ${amount(value, unit)}`;
      return cell;
    });
    return make("tr", "", make("td", "", name), ...cells);
  });
  const map = table(["rank", ...starts.map((start, column) => (isDense && column % 8 ? "" : String(heat.ranks[start])))], rows);
  map.classList.toggle("dense", isDense);
  byId("ranks").replaceChildren(map);
}

function showChanges() {
  byId("changes-section").hidden = !data.diff;
  if (!data.diff) return;
  const real = data.diff.functions.filter(({ significant }) => significant);
  const noise = data.diff.functions.filter(({ significant }) => !significant).slice(0, 3);
  const rows = [...real, ...noise].map(({ name, share_a, share_b, change, interval, significant }) => {
    const margin = `${points(change)} ± ${(100 * (interval[1] - change)).toFixed(1)}`;
    const cells = [name, percent(share_a), percent(share_b), margin, significant ? "changed" : "could be chance"];
    return make("tr", significant ? "" : "noise", ...cells.map((cell) => make("td", "", cell)));
  });
  const rates = Object.entries(data.diff.counters).flatMap(([name, { ratio }]) => (ratio === null ? [] : [`${name} ${ratio.toFixed(2)}×`]));
  byId("changes").replaceChildren(
    table(["function", ...data.windows.map(titleOf), "points", ""], rows),
    make("p", "note", `Rates, the second against the first: ${rates.join(", ")}.`),
    ...data.diff.warnings.map((warning) => make("p", "warn", warning)),
  );
}

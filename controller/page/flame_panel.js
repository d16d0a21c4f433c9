// The panel of the flame graph: which tree it shows, its legend, and how a function is found in it.

const MAX_LEGEND_MODULES = 6;

/** A function that is chosen is zoomed in on until its box has this part of the graph's width. */
const MIN_CHOSEN_WIDTH = 0.05;

/** @type {FlameGraph | null} This is null until some window has had stacks. */
let flame = null;

/**
 * Returns the window's tree of blocked time, of script frames or of all frames.
 * @param {PageWindow} pageWindow
 * @param {PageWindow | undefined} other
 * @param {View} choice
 */
function flatTreeOf(pageWindow, other, choice = view) {
  const { tree, script_tree, blocked } = pageWindow;
  if (blocked.name.length && (choice.blocked || !tree.name.length)) return blocked;
  // Two windows are compared by their script frames only if both have them.
  return (!choice.native && (other ?? pageWindow).script_tree && script_tree) || tree;
}

/**
 * Returns the tree to draw. What is zoomed in on in one direction selects the stacks of the other, so Invert
 * keeps the zoom.
 * @param {FlatTree} flat
 * @param {Stretch | null} stretch
 */
function buildTree(flat, stretch) {
  const [isInverted, path] = view.invert ? [true, view.zoom] : [false, view.leaf];
  const opposite = new Tree(flat, weighTree(flat, stretch), !isInverted);
  const selected = path ? callsTo(opposite.follow(path)).slice(1) : [];
  const name = selected.length ? labelOf(selected[isInverted ? selected.length - 1 : 0].name) : "";
  return {
    tree: new Tree(flat, weightsUnder(opposite, path), isInverted),
    whole: opposite.root.total,
    rootName: name ? `all ${isInverted ? "under" : "that end in"} ${name}` : "all",
  };
}

/**
 * Returns whether each function is the one of that name, or another version of the same script function.
 * @param {string} name
 */
function matchExactly(name) {
  const isNamed = data.functions.map((_, index) => nameOf(index) === name);
  const script = data.functions[isNamed.indexOf(true)]?.script;
  return data.functions.map(
    (each, index) => isNamed[index] || (script !== undefined && each.script === script),
  );
}

/** Returns whether each function is the chosen one, or has the text that is searched for. */
function findMatches() {
  const wanted = view.search.trim().toLowerCase();
  if (!wanted) return view.function ? matchExactly(view.function) : [];
  return data.functions.map(({ name, label }) =>
    printable(`${name} ${label ?? ""}`)
      .toLowerCase()
      .includes(wanted),
  );
}

/** @param {Shown} shown */
function whyNoStacks({ pageWindow: { samples }, stretch }) {
  if (stretch && (samples.count || view.blocked)) return "Nothing was seen in this stretch.";
  if (samples.filtered) return "The filter leaves out all of this window's samples.";
  if (samples.status === "off") return "Not measured: this window was not sampled.";
  return samples.why ? `Not measured: ${samples.why}` : "No sample fell in this window.";
}

/**
 * Returns the number of samples that the shares rest on, which limits their digits.
 * @param {Shown} shown
 */
function samplesOf({ pageWindow, stretch }) {
  return pageWindow.weighted_by ? Infinity : sumSteps(pageWindow.samples_by_step, stretch);
}

/**
 * Returns the function of the shown tree that each of the other tree's has become, where a Python function has only
 * moved to another directory or line.
 * @param {FlatTree} shownFlat
 * @param {FlatTree} otherFlat
 */
function findNamesakes(shownFlat, otherFlat) {
  const [inShown, inOther] = [shownFlat, otherFlat].map(({ name }) => new Set(name));
  /** @type {(own: Set<number>, others: Set<number>) => number[]} */
  const onlyIn = (own, others) =>
    [...own].filter((index) => data.functions[index].python && !others.has(index));
  const [added, removed] = [onlyIn(inShown, inOther), onlyIn(inOther, inShown)];
  /** @type {Map<number, number>} */
  const namesakes = new Map();
  for (const index of removed) {
    const [found, alike] = [added, removed].map((list) =>
      list.filter((each) => labelOf(each) === labelOf(index)),
    );
    if (found.length === 1 && alike.length === 1) namesakes.set(index, found[0]);
  }
  return namesakes;
}

/**
 * Returns the diff's change of each function, as the shown window sees it.
 * @param {Shown} shown
 * @param {Diff} diff
 * @param {Map<number, number>} namesakes
 */
function changesByFunction({ pageWindow }, diff, namesakes) {
  /** @param {number} index */
  const matchKey = (index) => {
    const { script } = data.functions[index];
    return script === undefined ? `native ${index}` : `script ${script}`;
  };
  const changes = new Map(diff.functions.map((change) => [matchKey(change.function), change]));
  for (const [inOther, inShown] of namesakes) {
    const change = changes.get(matchKey(inOther));
    if (change && !changes.has(matchKey(inShown))) changes.set(matchKey(inShown), change);
  }
  return {
    sign: data.diff && pageWindow === data.windows[0] ? -1 : 1,
    of: (/** @type {number} */ index) => changes.get(matchKey(index)),
  };
}

/**
 * Builds the tree of the window that is compared with, or returns null if that has no such stacks.
 * @param {Shown} shown
 * @param {FlatTree} shownFlat
 */
function buildBaseTree({ pageWindow, other }, shownFlat) {
  if (!other) return null;
  let flat = shownFlat === pageWindow.blocked ? other.blocked : other.tree;
  if (shownFlat === pageWindow.script_tree) flat = other.script_tree ?? flat;
  if (!flat.name.length) return null;
  const namesakes = findNamesakes(shownFlat, flat);
  const name = flat.name.map((index) => namesakes.get(index) ?? index);
  return { ...buildTree({ ...flat, name }, null), namesakes };
}

/**
 * Builds the trees of the shown windows, or returns null if there is nothing to draw.
 * @param {Shown} shown
 * @returns {Omit<FlameView, "zoomed" | "matches"> | null}
 */
function prepareFlame(shown) {
  const { pageWindow, other, stretch, diff } = shown;
  const flat = flatTreeOf(pageWindow, other);
  const [built, isBlocked] = [buildTree(flat, stretch), flat === pageWindow.blocked];
  const event = isBlocked
    ? "blocked time"
    : (pageWindow.weighted_by ?? pageWindow.samples.event ?? "samples");
  const isEstimate = stretch && (isBlocked || pageWindow.weighted_by);
  fill(
    byId("flame-title"),
    built.whole ? `${event}${isEstimate ? ", estimated for the stretch" : ""}` : whyNoStacks(shown),
  );
  byId("flame-body").hidden = built.whole === 0;
  byId("flame-controls").hidden = !pageWindow.tree.name.length && !pageWindow.blocked.name.length;
  byId("native-choice").hidden = !pageWindow.script_tree || isBlocked;
  byId("blocked-choice").hidden = !pageWindow.blocked.name.length;
  inputById("blocked").checked = isBlocked;
  if (built.whole === 0) return null;

  const base = buildBaseTree(shown, flat);
  const samples = isBlocked ? Infinity : samplesOf(shown);
  const isTime = samples === Infinity || (pageWindow.samples.frequencies && event.includes("-clock"));
  const unit = built.whole === samples ? "samples" : "events";
  return {
    ...built,
    base: base?.tree ?? null,
    baseWhole: base?.whole ?? 1,
    // A diff does not test blocked time, so nothing could tell its changes from chance.
    changes: diff && base && !isBlocked ? changesByFunction(shown, diff, base.namesakes) : null,
    samples,
    formatWeight: (weight) => (isTime ? formatDuration(weight) : `${withSeparators.format(weight)} ${unit}`),
  };
}

/**
 * @param {Shown} shown
 * @param {ReturnType<typeof prepareFlame>} prepared
 */
function showFlame(shown, prepared) {
  byId("callers").hidden = true;
  if (!prepared) return;
  const zoomed = prepared.tree.follow(view.invert ? view.leaf : view.zoom);
  const flameView = { ...prepared, zoomed, matches: findMatches() };
  showLegend(shown, flameView);
  flame ??= new FlameGraph(byId("flame"), flameView, (call) => {
    changeView(call.parent ? { [view.invert ? "leaf" : "zoom"]: pathTo(call) } : { zoom: "", leaf: "" });
    flame?.moveTo(flame.current);
  });
  flame.show(flameView);
  showCallers(flameView);
}

/**
 * @param {Shown} shown
 * @param {FlameView} flameView
 */
function showLegend({ other }, { tree, base, whole, samples, matches, changes }) {
  const { flat, weights } = tree;
  const folded = sumOf(weights.folded);
  const legend = fill(byId("legend"));
  /** @type {(className: string, ...parts: Content[]) => void} */
  const add = (className, ...parts) => legend.append(makeElement("span", className, ...parts));
  if (matches.length) {
    const share = `${folded ? "at least " : ""}${formatShare(tree.weightOf(matches), whole, samples)}`;
    const index = data.functions.findIndex((_, each) => nameOf(each) === view.function);
    const clear = makeButton("link", () => changeView({ function: "", search: "" }), "Clear");
    const text = view.search.trim() || index < 0 ? `${share} matches ` : `${share} in ${labelOf(index)} `;
    add("", makeElement("i", "swatch found"), text, clear);
  }
  if (changes && other) {
    add("", makeElement("i", "swatch more"), `more self than in ${titleOf(other)}`);
    add("", makeElement("i", "swatch less"), "less");
    add("", makeElement("i", "swatch plain"), "no change beyond chance");
  } else {
    /** @type {Map<string, number>} */
    const modules = new Map();
    for (const [frame, weight] of weights.own.entries())
      addTo(modules, data.functions[flat.name[frame]].module, weight);
    for (const [name, weight] of weights.strays) addTo(modules, data.functions[name].module, weight);
    modules.delete("");
    // The legend is made before the graph, so the busiest modules get the first hues.
    for (const [module, weight] of [...modules].sort((a, b) => b[1] - a[1]).slice(0, MAX_LEGEND_MODULES)) {
      add(
        "",
        paintByModule(makeElement("i", "swatch"), module, 0),
        `${module} ${formatShare(weight, whole, samples)}`,
      );
    }
    if (other)
      add("warn", base ? "A diff does not test blocked time." : `${titleOf(other)} has no such stacks.`);
  }
  if (flat.inlined.includes(1)) add("", makeElement("i", "swatch plain inlined"), "inlined");
  if (folded) {
    const lacking = tree.isInverted ? "callers" : "innermost frames";
    add(
      "warn",
      `${formatShare(folded, whole)} is in stacks too rare to keep, whose ${lacking} are not drawn.`,
    );
  }
}

/**
 * Marks exactly one function in the graph, and goes to its widest box.
 * @param {string} name
 * @param {boolean} [isMinor]
 */
function chooseFunction(name, isMinor = false) {
  const [{ pageWindow, other }, matches] = [resolveView(), matchExactly(name)];
  const trees = [{}, { blocked: "" }, { blocked: "", native: "1" }, { blocked: "", native: "" }];
  const withFunction = trees.find((choice) =>
    flatTreeOf(pageWindow, other, { ...view, ...choice }).name.some((index) => matches[index]),
  );
  changeView({ ...withFunction, function: name, search: "", zoom: "", leaf: "" }, isMinor);
  // The first row of an inverted graph has only the functions with samples of their own.
  if (view.invert && !flame?.view.tree.findWidest(matches)) changeView({ invert: "" }, true);
  byId("flame-section").scrollIntoView({ block: "nearest" });
  const widest = flame?.view.tree.findWidest(matches);
  if (!flame || !widest) return;
  const zoomed = callsTo(widest).find(({ total }) => widest.total >= MIN_CHOSEN_WIDTH * total) ?? widest;
  changeView({ [view.invert ? "leaf" : "zoom"]: pathTo(zoomed) }, true);
  flame.element.focus({ preventScroll: true });
  flame.moveTo(flame.boxes.findIndex(({ call }) => call === widest));
}

/**
 * Makes a cell with a function's name. A click on it chooses the function.
 * @param {number} index
 * @param {string} label
 * @param {string} [remark]
 */
function makeFunctionCell(index, label = labelOf(index), remark = "") {
  const button = makeButton("", () => chooseFunction(nameOf(index)), label);
  button.title = printable(nameOf(index));
  return makeNameCell(button, remark && makeElement("span", "remark", remark));
}

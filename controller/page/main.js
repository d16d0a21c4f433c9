// The page's state, its controls and keyboard shortcuts, and the first drawing.

const MAX_LEGEND_MODULES = 6;

const [search, invert, native, blocked] = ["search", "invert", "native", "blocked"].map(
  (id) => /** @type {HTMLInputElement} */ (byId(id)),
);
const compare = /** @type {HTMLSelectElement} */ (byId("compare"));
const emptyTree = { parent: [], name: [], own: [], folded: [], strays: [] };
const flame = new FlameGraph(byId("flame"), {
  tree: new Tree(emptyTree, false),
  base: null,
  formatWeight: formatAmount,
  samples: 0,
});

/** These are indexes into `data.windows`. The second is -1 while nothing is compared. */
let [chosenIndex, comparedIndex] = [0, -1];

/** @type {Map<number, number>} Each function's own weight in the graph. */
let weights = new Map();

/**
 * Returns the window's tree of blocked time, of script frames or of all frames, whichever the user has chosen.
 * @param {PageWindow} pageWindow
 */
function flatTreeOf(pageWindow) {
  if (blocked.checked) return pageWindow.blocked;
  // Two windows are compared by their script frames only if both have them.
  const shown = [data.windows[chosenIndex], data.windows[comparedIndex] ?? pageWindow];
  const showsScripts = !native.checked && shown.every(({ script_tree }) => script_tree);
  return (showsScripts && pageWindow.script_tree) || pageWindow.tree;
}

/** @param {PageWindow} pageWindow */
function whyNoStacks({ samples }) {
  if (samples.filtered) return "The filter leaves out all of this window's samples.";
  if (samples.status === "off") return "Not measured: this window was not sampled.";
  return samples.why ? `Not measured: ${samples.why}` : "No sample fell in this window.";
}

function showFlame() {
  const [pageWindow, other] = [data.windows[chosenIndex], data.windows[comparedIndex]];
  const tree = new Tree(flatTreeOf(pageWindow), invert.checked);
  const isEmpty = tree.root.total === 0;
  byId("flame-body").hidden = byId("flame-controls").hidden = isEmpty;
  const event = pageWindow.weighted_by ?? pageWindow.samples.event ?? "samples";
  byId("flame-title").textContent = printable(
    isEmpty ? whyNoStacks(pageWindow) : blocked.checked ? "blocked time" : event,
  );
  weights = ownWeights(tree.flat);
  const samples = blocked.checked || pageWindow.weighted_by ? Infinity : pageWindow.samples.count;
  showHottest(weights, tree.root.total, samples);
  if (isEmpty) return;
  const unit = tree.root.total === pageWindow.samples.count ? "samples" : "events";
  const isTime =
    blocked.checked || pageWindow.weighted_by || (pageWindow.samples.frequencies && event.includes("-clock"));
  // This gives the first hues to the busiest modules.
  for (const [module] of busiestModules()) hueOf(module);
  flame.show({
    tree,
    samples,
    base: other && flatTreeOf(other).name.length ? new Tree(flatTreeOf(other), invert.checked) : null,
    formatWeight: (weight) => (isTime ? formatDuration(weight) : `${withSeparators.format(weight)} ${unit}`),
  });
  showLegend();
}

function busiestModules() {
  /** @type {Map<string, number>} */
  const modules = new Map();
  for (const [index, weight] of weights) {
    const [, module] = data.functions[index];
    if (module) modules.set(module, (modules.get(module) ?? 0) + weight);
  }
  return [...modules].sort((a, b) => b[1] - a[1]).slice(0, MAX_LEGEND_MODULES);
}

function showLegend() {
  const { tree, base, samples } = flame.view;
  const [whole, other] = [tree.root.total, data.windows[comparedIndex]];
  const folded = tree.flat.strays.reduce((sum, [, weight]) => sum + weight, 0);
  const legend = byId("legend");
  /** @type {(...parts: (Node | string)[]) => void} */
  const add = (...parts) => legend.append(makeElement("span", "", ...parts));
  legend.replaceChildren();
  if (search.value) {
    const share = formatPercent(matchedWeight(tree.flat, flame.matches) / whole, samples);
    add(makeElement("i", "swatch found"), `${folded ? "at least " : ""}${share} matches`);
  }
  if (base) {
    add(makeElement("i", "swatch more"), `larger share than in ${titleOf(other)}`);
    add(makeElement("i", "swatch less"), "smaller share");
    add("Swap the two to see what has vanished.");
  } else {
    for (const [module, weight] of busiestModules()) {
      add(
        paintByModule(makeElement("i", "swatch"), module, 0),
        `${module} ${formatPercent(weight / whole, samples)}`,
      );
    }
    if (other) add(makeElement("span", "warn", `${titleOf(other)} has no such stacks to compare with.`));
  }
  if (folded) {
    const lacking = tree.isInverted ? "callers" : "innermost frames";
    add(
      makeElement(
        "span",
        "warn",
        `${formatPercent(folded / whole)} is in stacks too rare to keep, whose ${lacking} are not drawn.`,
      ),
    );
  }
}

function showSearch() {
  const wanted = search.value.toLowerCase();
  const namesOf = (/** @type {string} */ symbol) => printable(`${symbol} ${shownName(symbol)}`).toLowerCase();
  flame.matches = wanted ? data.functions.map(([symbol]) => namesOf(symbol).includes(wanted)) : [];
  flame.draw();
  showLegend();
}

/** @param {string} name */
function searchFor(name) {
  search.value = printable(name);
  flame.zoomOut();
  showSearch();
  flame.nextMatch();
}

/**
 * Shows the window at `index`, and compares it with the one at `other` unless that is -1.
 * @param {number} index
 * @param {number} other
 */
function chooseWindow(index, other = comparedIndex) {
  const pageWindow = data.windows[index];
  if (!pageWindow) return;
  // Choosing the window that is compared with swaps the two.
  [chosenIndex, comparedIndex] = [index, other === index ? chosenIndex : other];
  if (comparedIndex === chosenIndex) comparedIndex = -1;
  const hadFocus = byId("windows").contains(document.activeElement);
  for (const [position, button] of byId("windows").querySelectorAll("button").entries()) {
    const isChosen = position === chosenIndex;
    button.ariaPressed = String(isChosen);
    // The Tab key stops at only one button, however many windows there are.
    button.tabIndex = isChosen ? 0 : -1;
    byId("timeline").children[position].classList.toggle("chosen", isChosen);
    compare.options[position + 1].disabled = isChosen;
  }
  const button = /** @type {HTMLElement} */ (byId("windows").children[chosenIndex]);
  byId("windows").scrollLeft = button.offsetLeft - innerWidth / 2;
  if (hadFocus) button.focus();
  compare.value = String(comparedIndex);
  byId("session").textContent = printable(pageWindow.session);
  document.title = printable(`perftap: ${pageWindow.session}`);
  byId("blocked-choice").hidden = !pageWindow.blocked.name.length;
  blocked.checked = pageWindow.blocked.name.length > 0 && (blocked.checked || !pageWindow.tree.name.length);
  byId("native-choice").hidden = !pageWindow.script_tree;
  for (const show of [
    showFacts,
    showGpu,
    showScripts,
    showScriptLines,
    showThreads,
    showRegions,
    showRanks,
  ]) {
    show(pageWindow);
  }
  showCounters(pageWindow, data.windows[comparedIndex]);
  showFlame();
}

/** Makes the timeline of all windows, and the controls that choose among them. */
function showWindows() {
  const first = data.windows.reduce(
    (least, { start_unix_ns }) => Math.min(least, start_unix_ns ?? least),
    Infinity,
  );
  const offsetOf = (/** @type {PageWindow} */ { start_unix_ns }) =>
    start_unix_ns === null ? 0 : start_unix_ns - first;
  const span = maxOf(data.windows.map((pageWindow) => offsetOf(pageWindow) + (pageWindow.duration_ns ?? 0)));
  const busy = data.windows.map(({ curves }) => curves["task-clock"]?.values ?? []);
  const top = maxOf(busy.map(maxOf));
  compare.append(new Option("nothing", "-1"));
  for (const [index, pageWindow] of data.windows.entries()) {
    const title = titleOf(pageWindow);
    const [mark, button] = [
      makeElement("div", "", makeElement("span", "", pageWindow.label ?? String(pageWindow.index))),
      makeElement("button", "window", title),
    ];
    if (busy[index].length)
      mark.appendChild(makeChart(busy[index], top, "CPUs busy")).classList.add("activity");
    mark.style.cssText = `left: ${(100 * offsetOf(pageWindow)) / span}%; width: ${(100 * (pageWindow.duration_ns ?? 0)) / span}%`;
    mark.title = `${title}, at ${formatDuration(offsetOf(pageWindow))}`;
    mark.hidden = pageWindow.start_unix_ns === null;
    for (const element of [mark, button]) element.addEventListener("click", () => chooseWindow(index));
    byId("timeline").append(mark);
    byId("windows").append(button);
    compare.append(new Option(title, String(index)));
  }
  const axis = ["0", top ? `CPUs busy, up to ${(top / 1e9).toFixed(2)}` : "", formatDuration(span)];
  byId("axis").replaceChildren(...axis.map((text) => makeElement("span", "", text)));
  byId("window-choice").hidden = byId("compare-choice").hidden = data.windows.length < 2;
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme
    ? dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

/**
 * Runs an action for each of these keys, unless the key is typed text or one of the browser's shortcuts.
 * @param {EventTarget} target
 * @param {Record<string, () => void>} actions
 */
function bindKeys(target, actions) {
  target.addEventListener("keydown", (anyEvent) => {
    const event = /** @type {KeyboardEvent} */ (anyEvent);
    const isTyping = event.target === search && target !== search;
    // Many keyboards type brackets with AltGr, which reads as Ctrl and Alt together.
    const isBrowserShortcut =
      event.metaKey ||
      (event.ctrlKey && !event.altKey) ||
      (event.altKey && /^(Arrow|[a-z]$)/.test(event.key));
    if (isTyping || isBrowserShortcut || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}

const [chooseEarlier, chooseLater] = [
  () => chooseWindow(chosenIndex - 1),
  () => chooseWindow(chosenIndex + 1),
];
bindKeys(document, {
  "/": () => {
    search.focus();
    search.select();
  },
  f: () => flame.element.focus(),
  n: () => flame.nextMatch(),
  i: () => invert.click(),
  "[": chooseEarlier,
  "]": chooseLater,
  d: () =>
    chooseWindow(chosenIndex, comparedIndex >= 0 || data.windows.length < 2 ? -1 : Math.abs(chosenIndex - 1)),
  x: () => chooseWindow(comparedIndex),
  t: switchTheme,
});
bindKeys(byId("windows"), { ArrowLeft: chooseEarlier, ArrowRight: chooseLater });
bindKeys(search, { Enter: () => flame.nextMatch(), Escape: () => searchFor("") });
search.addEventListener("input", showSearch);
for (const control of [invert, native, blocked]) control.addEventListener("change", showFlame);
compare.addEventListener("change", () => chooseWindow(chosenIndex, Number(compare.value)));
byId("reset").addEventListener("click", () => flame.zoomOut());
byId("theme").addEventListener("click", switchTheme);

native.checked = !data.windows.some(({ python }) => python);
showWindows();
showChanges();
showGpuChanges();
if (data.diff) {
  chooseWindow(1, 0);
} else if (data.windows.length) {
  const lastSampled = data.windows.findLastIndex(({ samples }) => samples.count > 0);
  chooseWindow(Math.max(0, lastSampled));
} else {
  document.querySelector("main")?.replaceChildren("This recording has no window.");
}

// This marks the first moment after the page has been painted, so that its loading can be timed.
requestAnimationFrame(() => setTimeout(() => performance.mark("drawn")));

// The page's controls, and what they show.

const LEGEND_MODULES = 6;

const [search, invert, blocked] = ["search", "invert", "blocked"].map(
  (id) => /** @type {HTMLInputElement} */ (byId(id)),
);
const compare = /** @type {HTMLSelectElement} */ (byId("compare"));
const nothing = { parent: [], name: [], own: [], folded: [], strays: [] };
const flame = new Flame(byId("flame"), { tree: new Tree(nothing, false), base: null, amount, samples: 0 });

/** Places in `data.windows`. The second is -1 when nothing is compared. */
let [chosen, against] = [0, -1];

/** @type {Map<number, number>} Each function's own weight in the graph. */
let weights = new Map();

/** @param {Measured} measured */
function flatOf(measured) {
  return blocked.checked ? measured.blocked : measured.tree;
}

/** @param {Measured} measured */
function whyNoStacks({ samples }) {
  if (samples.filtered) return "The filter leaves out all of this window's samples.";
  if (samples.status === "off") return "Not measured: this window was not sampled.";
  return samples.why ? `Not measured: ${samples.why}` : "No sample fell in this window.";
}

function showFlame() {
  const [measured, other] = [data.windows[chosen], data.windows[against]];
  const tree = new Tree(flatOf(measured), invert.checked);
  const isEmpty = tree.root.total === 0;
  byId("flame-body").hidden = byId("flame-controls").hidden = isEmpty;
  const event = measured.samples.event ?? "samples";
  byId("flame-title").textContent = visible(
    isEmpty ? whyNoStacks(measured) : blocked.checked ? "blocked time" : event,
  );
  weights = ownWeights(tree.flat);
  const samples = blocked.checked ? Infinity : measured.samples.count;
  showHottest(weights, tree.root.total, samples);
  if (isEmpty) return;
  const unit = tree.root.total === measured.samples.count ? "samples" : "events";
  // The busiest get the first hues.
  for (const [module] of busiestModules()) hueOf(module);
  flame.show({
    tree,
    samples,
    base: other && flatOf(other).name.length ? new Tree(flatOf(other), invert.checked) : null,
    amount: (weight) => (blocked.checked ? duration(weight) : `${grouped.format(weight)} ${unit}`),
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
  return [...modules].sort((a, b) => b[1] - a[1]).slice(0, LEGEND_MODULES);
}

function showLegend() {
  const { tree, base, samples } = flame.picture;
  const [whole, other] = [tree.root.total, data.windows[against]];
  const folded = tree.flat.strays.reduce((sum, [, weight]) => sum + weight, 0);
  const legend = byId("legend");
  /** @type {(...parts: (Node | string)[]) => void} */
  const add = (...parts) => legend.append(make("span", "", ...parts));
  legend.replaceChildren();
  if (search.value) {
    const share = percent(matchedWeight(tree.flat, flame.matches) / whole, samples);
    add(make("i", "swatch found"), `${folded ? "at least " : ""}${share} matches`);
  }
  if (base) {
    add(make("i", "swatch more"), `larger share than in ${titleOf(other)}`);
    add(make("i", "swatch less"), "smaller share");
    add("Swap the two to see what has vanished.");
  } else {
    for (const [module, weight] of busiestModules()) {
      add(painted(make("i", "swatch"), module, 0), `${module} ${percent(weight / whole, samples)}`);
    }
    if (other) add(make("span", "warn", `${titleOf(other)} has no such stacks to compare with.`));
  }
  if (folded) {
    const lacking = tree.isInverted ? "callers" : "innermost frames";
    add(
      make(
        "span",
        "warn",
        `${percent(folded / whole)} is in stacks too rare to keep, whose ${lacking} are not drawn.`,
      ),
    );
  }
}

function showSearch() {
  const wanted = search.value.toLowerCase();
  flame.matches = wanted ? data.functions.map(([name]) => visible(name).toLowerCase().includes(wanted)) : [];
  flame.draw();
  showLegend();
}

/** @param {string} name */
function searchFor(name) {
  search.value = visible(name);
  flame.zoomOut();
  showSearch();
  flame.nextMatch();
}

/**
 * @param {number} index
 * @param {number} other
 */
function choose(index, other = against) {
  const measured = data.windows[index];
  if (!measured) return;
  // Choosing the window that is compared with swaps the two.
  [chosen, against] = [index, other === index ? chosen : other];
  if (against === chosen) against = -1;
  const hadFocus = byId("windows").contains(document.activeElement);
  byId("windows")
    .querySelectorAll("button")
    .forEach((button, place) => {
      button.ariaPressed = String(place === chosen);
      // One stop for the Tab key, however many windows there are.
      button.tabIndex = place === chosen ? 0 : -1;
      byId("timeline").children[place].classList.toggle("chosen", place === chosen);
      compare.options[place + 1].disabled = place === chosen;
    });
  const button = /** @type {HTMLElement} */ (byId("windows").children[chosen]);
  byId("windows").scrollLeft = button.offsetLeft - innerWidth / 2;
  if (hadFocus) button.focus();
  compare.value = String(against);
  byId("session").textContent = visible(measured.session);
  document.title = visible(`perftap: ${measured.session}`);
  byId("blocked-choice").hidden = !measured.blocked.name.length;
  blocked.checked = measured.blocked.name.length > 0 && (blocked.checked || !measured.tree.name.length);
  for (const show of [showFacts, showScripts, showThreads, showRegions, showRanks]) show(measured);
  showCounters(measured, data.windows[against]);
  showFlame();
}

function showWindows() {
  const first = data.windows.reduce(
    (least, { start_unix_ns }) => Math.min(least, start_unix_ns ?? least),
    Infinity,
  );
  const after = (/** @type {Measured} */ { start_unix_ns }) =>
    start_unix_ns === null ? 0 : start_unix_ns - first;
  const span = highest(data.windows.map((measured) => after(measured) + (measured.duration_ns ?? 0)));
  const busy = data.windows.map(({ curves }) => curves["task-clock"]?.values ?? []);
  const top = highest(busy.map(highest));
  compare.append(new Option("nothing", "-1"));
  data.windows.forEach((measured, index) => {
    const title = titleOf(measured);
    const [mark, button] = [
      make("div", "", make("span", "", measured.label ?? String(measured.index))),
      make("button", "window", title),
    ];
    if (busy[index].length) mark.appendChild(chart(busy[index], top, "CPUs busy")).classList.add("activity");
    mark.style.cssText = `left: ${(100 * after(measured)) / span}%; width: ${(100 * (measured.duration_ns ?? 0)) / span}%`;
    mark.title = `${title}, at ${duration(after(measured))}`;
    mark.hidden = measured.start_unix_ns === null;
    for (const element of [mark, button]) element.addEventListener("click", () => choose(index));
    byId("timeline").append(mark);
    byId("windows").append(button);
    compare.append(new Option(title, String(index)));
  });
  const axis = ["0", top ? `CPUs busy, up to ${(top / 1e9).toFixed(2)}` : "", duration(span)];
  byId("axis").replaceChildren(...axis.map((text) => make("span", "", text)));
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
 * @param {EventTarget} target
 * @param {Record<string, () => void>} acts
 */
function onKeys(target, acts) {
  target.addEventListener("keydown", (any) => {
    const event = /** @type {KeyboardEvent} */ (any);
    const isTyping = event.target === search && target !== search;
    // Many keyboards type brackets with AltGr, which reads as Ctrl and Alt together.
    const isBrowsers =
      event.metaKey ||
      (event.ctrlKey && !event.altKey) ||
      (event.altKey && /^(Arrow|[a-z]$)/.test(event.key));
    if (isTyping || isBrowsers || !Object.hasOwn(acts, event.key)) return;
    event.preventDefault();
    acts[event.key]();
  });
}

const [earlier, later] = [() => choose(chosen - 1), () => choose(chosen + 1)];
onKeys(document, {
  "/": () => {
    search.focus();
    search.select();
  },
  f: () => flame.element.focus(),
  n: () => flame.nextMatch(),
  i: () => invert.click(),
  "[": earlier,
  "]": later,
  d: () => choose(chosen, against >= 0 || data.windows.length < 2 ? -1 : Math.abs(chosen - 1)),
  x: () => choose(against),
  t: switchTheme,
});
onKeys(byId("windows"), { ArrowLeft: earlier, ArrowRight: later });
onKeys(search, { Enter: () => flame.nextMatch(), Escape: () => searchFor("") });
search.addEventListener("input", showSearch);
for (const control of [invert, blocked]) control.addEventListener("change", showFlame);
compare.addEventListener("change", () => choose(chosen, Number(compare.value)));
byId("reset").addEventListener("click", () => flame.zoomOut());
byId("theme").addEventListener("click", switchTheme);

showWindows();
showChanges();
if (data.diff) choose(1, 0);
else if (!data.windows.length)
  document.querySelector("main")?.replaceChildren("This recording has no window.");
else
  choose(
    Math.max(
      0,
      data.windows.findLastIndex(({ samples }) => samples.count > 0),
    ),
  );

// The first moment after the page has been painted.
requestAnimationFrame(() => setTimeout(() => performance.mark("drawn")));

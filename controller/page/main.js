// Draws the page from its view, and connects the controls and the keys to that view.

/** @type {Map<string, {key: string, value: unknown}>} */
const latestResults = new Map();

/**
 * Returns what `compute` returned the last time, unless one of the inputs has changed since. Typing a search
 * then does not build the tree again, and a zoom does not draw the charts again.
 * @template Value
 * @param {string} name
 * @param {unknown[]} inputs
 * @param {() => Value} compute
 */
function whenChanged(name, inputs, compute) {
  const key = JSON.stringify(inputs);
  if (latestResults.get(name)?.key !== key) latestResults.set(name, { key, value: compute() });
  return /** @type {Value} */ (latestResults.get(name)?.value);
}

function drawPage() {
  const { pageWindow, other, stretch } = resolveView();
  const pair = [idOf(pageWindow), other && idOf(other)];
  const diff = whenChanged("diff", pair, () => other && (data.diff ?? compareWindows(other, pageWindow)));
  const shown = { pageWindow, other, stretch, diff };
  hideTip();
  document.documentElement.dataset.theme = view.theme;
  if (inputById("search").value !== view.search) inputById("search").value = view.search;
  inputById("invert").checked = Boolean(view.invert);
  inputById("native").checked = Boolean(view.native);
  showWindowChoice(shown);
  showStretch(shown);
  /** @type {[(shown: Shown) => void, unknown[]][]} Each panel, with what it depends on besides the window. */
  const panels = [
    [showHeading, []],
    [showCounters, [pair, stretch]],
    [showTimeLine, [innerWidth]],
    [showChanges, [pair]],
    [showGpu, []],
    [showTables, [stretch, view.sort]],
    [showRegions, []],
    [showRanks, [innerWidth]],
  ];
  for (const [show, inputs] of panels) whenChanged(show.name, [pair[0], inputs], () => show(shown));
  const treeInputs = [
    pair,
    stretch,
    view.blocked,
    view.native,
    view.invert,
    view.invert ? view.zoom : view.leaf,
  ];
  showFlame(
    shown,
    whenChanged("trees", treeInputs, () => prepareFlame(shown)),
  );
}

function switchTheme() {
  const isDark = view.theme ? view.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  changeView({ theme: isDark ? "light" : "dark" });
}

/** Zooms out, or else gives up the marked functions, or else the stretch. */
function stepBack() {
  if (view.zoom || view.leaf) changeView({ zoom: "", leaf: "" });
  else if (view.function || view.search) changeView({ function: "", search: "" });
  else changeView({ from: "", to: "" });
}

function leaveSearch() {
  changeView({ search: "" });
  byId("flame").focus({ preventScroll: true });
}

/** Compares the window with the one before it, or ends the comparison. */
function switchComparison() {
  const { pageWindow, other } = resolveView();
  const neighbour = data.windows[Math.abs(data.windows.indexOf(pageWindow) - 1)];
  chooseAgainst(other || !neighbour ? "" : idOf(neighbour));
}

/**
 * Runs an action for each of these keys, unless the key is typed text or one of the browser's shortcuts.
 * @param {EventTarget} target
 * @param {Record<string, () => void>} actions
 */
function bindKeys(target, actions) {
  target.addEventListener("keydown", (anyEvent) => {
    const event = /** @type {KeyboardEvent} */ (anyEvent);
    const isTyping =
      event.target !== target && event.target instanceof HTMLInputElement && event.target.type !== "checkbox";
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

function connectControls() {
  const [earlier, later] = [() => stepWindow(-1), () => stepWindow(1)];
  const selectField = (/** @type {string} */ id) => () => {
    inputById(id).focus();
    inputById(id).select();
  };
  bindKeys(document, {
    "/": selectField("search"),
    w: selectField("number"),
    f: () => byId("flame").focus(),
    n: () => flame?.nextMatch(),
    i: () => byId("invert").click(),
    "[": earlier,
    "]": later,
    d: switchComparison,
    x: () => view.against && chooseWindow(view.against),
    t: switchTheme,
    Escape: stepBack,
  });
  bindKeys(byId("windows"), { ArrowLeft: earlier, ArrowRight: later });
  bindKeys(byId("search"), { Enter: () => flame?.nextMatch(), Escape: leaveSearch });
  /** @type {[string, string, () => void][]} */
  const handlers = [
    // One step of Back undoes a whole search.
    [
      "search",
      "input",
      () => changeView({ search: inputById("search").value, function: "" }, view.search !== ""),
    ],
    ["number", "change", () => chooseWindow(inputById("number").value.trim() || view.window)],
    ["compare", "change", () => chooseAgainst(inputById("compare").value)],
    ["from", "change", readStretchFields],
    ["to", "change", readStretchFields],
    ["whole", "click", () => changeView({ from: "", to: "" })],
    ["earlier", "click", earlier],
    ["later", "click", later],
    ["reset", "click", () => changeView({ zoom: "", leaf: "" })],
    ["theme", "click", switchTheme],
  ];
  for (const [id, event, handler] of handlers) byId(id).addEventListener(event, handler);
  for (const id of ["invert", "native", "blocked"]) {
    byId(id).addEventListener("change", () => changeView({ [id]: inputById(id).checked ? "1" : "" }));
  }
  for (const event of ["viewchange", "resize"]) addEventListener(event, drawPage);
  addEventListener("scroll", hideTipIfScrolled);
}

if (data.windows.length) {
  if (data.wants_regions) byId("tables").before(byId("regions-section"));
  setUpWindows();
  connectControls();
  drawPage();
  if (view.function && !location.hash) chooseFunction(view.function, true);
} else {
  document.querySelector("main")?.replaceChildren("This recording has no window.");
}

// This marks the first moment after the page has been painted, so that its loading can be timed.
requestAnimationFrame(() => setTimeout(() => performance.mark("drawn")));

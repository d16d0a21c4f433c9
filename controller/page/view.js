// The view: all that the user has chosen. It lives in the page's address, so that a reload, Back and a link
// that is sent all show the same. Controls only call `changeView`, and the page is then drawn from the address.

/** With `-f`, the page begins with the last window that has the function. */
const firstWindow =
  (data.diff && data.windows[1]) ||
  data.windows.findLast((pageWindow) => pageWindow.function !== undefined) ||
  data.windows.findLast(({ samples }) => samples.count > 0) ||
  data.windows[0];

/** @type {View} */
const DEFAULT_VIEW = {
  window: firstWindow ? idOf(firstWindow) : "",
  against: data.diff ? "A" : "",
  from: "",
  to: "",
  function: firstWindow?.function === undefined ? "" : nameOf(firstWindow.function),
  search: "",
  zoom: "",
  leaf: "",
  invert: "",
  native: data.windows.some(({ python }) => python) ? "" : "1",
  blocked: "",
  sort: "",
  theme: "",
};

let view = readAddress();

/** @returns {View} */
function readAddress() {
  return { ...DEFAULT_VIEW, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

/**
 * @param {Partial<View>} changes
 * @param {boolean} [isMinor] Whether the change, such as a typed letter, is not worth a step of Back.
 */
function changeView(changes, isMinor = false) {
  const next = { ...view, ...changes };
  if (JSON.stringify(next) === JSON.stringify(view)) return;
  view = next;
  const chosen = Object.entries(view).filter(
    ([name, value]) => name === "window" || value !== DEFAULT_VIEW[/** @type {keyof View} */ (name)],
  );
  try {
    history[isMinor ? "replaceState" : "pushState"](null, "", `#${new URLSearchParams(chosen)}`);
  } catch {
    // A page in a notebook's frame has no address of its own, and still works.
  }
  dispatchEvent(new Event("viewchange"));
}

addEventListener("popstate", () => {
  view = readAddress();
  dispatchEvent(new Event("viewchange"));
});

/**
 * Returns the window that the address calls `id`, or else the nearest one that the page has.
 * @param {string} id
 */
function nearestWindow(id) {
  const exact = data.windows.find((pageWindow) => idOf(pageWindow) === id);
  if (exact || data.diff || !/^\d+$/.test(id)) return exact ?? firstWindow;
  const distanceOf = (/** @type {PageWindow} */ { index }) => Math.abs(index - Number(id));
  return data.windows.toSorted((a, b) => distanceOf(a) - distanceOf(b))[0];
}

/**
 * Shows another window. Choosing the one that is compared with swaps the two.
 * @param {string} id
 */
function chooseWindow(id) {
  if (id === view.window) return;
  const isSwap = idOf(nearestWindow(id)) === view.against;
  changeView({
    window: id,
    against: isSwap ? idOf(nearestWindow(view.window)) : view.against,
    from: "",
    to: "",
  });
}

/**
 * A diff is of whole windows, so a comparison and a stretch each end the other.
 * @param {string} id
 */
function chooseAgainst(id) {
  changeView(id ? { against: id, from: "", to: "" } : { against: "" });
}

/**
 * @param {PageWindow} pageWindow
 * @param {Stretch | null} stretch
 */
function chooseStretch(pageWindow, stretch) {
  const secondsAt = (/** @type {number} */ step) => String(timeOfStep(pageWindow, step) / 1e9);
  changeView(
    stretch
      ? { from: secondsAt(stretch.first), to: secondsAt(stretch.end), against: "" }
      : { from: "", to: "" },
  );
}

/** Returns the windows and the stretch that the view stands for. */
function resolveView() {
  const pageWindow = nearestWindow(view.window);
  const other = data.windows.find((each) => each !== pageWindow && idOf(each) === view.against);
  const [fromNs, toNs] = [view.from || 0, view.to || Infinity].map((time) => Math.round(1e9 * Number(time)));
  return { pageWindow, other, stretch: other ? null : stretchBetween(pageWindow, fromNs, toNs) };
}

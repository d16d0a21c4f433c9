// The page's controls, and what they show.

const flame = new Flame(byId("flame"));
const [search, invert, blocked] = ["search", "invert", "blocked"].map((id) => /** @type {HTMLInputElement} */ (byId(id)));
const compare = /** @type {HTMLSelectElement} */ (byId("compare"));
let chosen = data.windows.length - 1;

/** @param {Measured} measured */
function flatOf(measured) {
  return blocked.checked ? measured.blocked : measured.tree;
}

/** @returns {Measured | undefined} */
function compared() {
  const other = compare.value === "" ? undefined : data.windows[Number(compare.value)];
  return other !== data.windows[chosen] && other && flatOf(other).name.length ? other : undefined;
}

function showFlame() {
  const [flat, other] = [flatOf(data.windows[chosen]), compared()];
  byId("flame-section").hidden = !flat.name.length;
  if (!flat.name.length) return;
  const root = treeOf(flat, invert.checked);
  const unit = root.total === data.windows[chosen].samples.count ? "samples" : "events";
  flame.show({
    root,
    base: other ? treeOf(flatOf(other), invert.checked) : null,
    amount: (weight) => (blocked.checked ? amount(weight, "ns") : `${amount(weight)} ${unit}`),
  });
  showSearch();
}

function showSearch() {
  const [flat, other, wanted] = [flatOf(data.windows[chosen]), compared(), search.value.toLowerCase()];
  flame.matches = wanted ? data.functions.map(([name]) => name.toLowerCase().includes(wanted)) : [];
  flame.draw();
  const whole = flame.picture.root.total;
  byId("legend").textContent = [
    wanted && `${percent(matchedWeight(flat, flame.matches) / whole)} matches.`,
    other && `Red has a larger share than in ${titleOf(other)}, and blue a smaller; what has vanished shows the other way round.`,
    flat.folded > 0 && `${percent(flat.folded / whole)} is in frames too small to keep, and counts as their callers' own.`,
  ].filter(Boolean).join(" ");
}

/** @param {number} index */
function choose(index) {
  chosen = Math.max(0, Math.min(data.windows.length - 1, index));
  const measured = data.windows[chosen];
  data.windows.forEach((_, other) => {
    byId("windows").children[other].ariaPressed = String(other === chosen);
    byId("timeline").children[other].classList.toggle("chosen", other === chosen);
  });
  if (data.diff) compare.value = String(1 - chosen);
  byId("blocked-choice").hidden = !measured.blocked.name.length;
  blocked.checked = measured.blocked.name.length > 0 && (blocked.checked || !measured.tree.name.length);
  for (const show of [showFacts, showCounters, showRegions, showRanks]) show(measured);
  showFlame();
}

function showWindows() {
  const starts = data.windows.flatMap(({ start_unix_ns }) => start_unix_ns ?? []);
  const first = Math.min(...starts);
  const span = Math.max(...data.windows.map(({ start_unix_ns, duration_ns }) => (start_unix_ns ?? 0) + (duration_ns ?? 0))) - first;
  compare.append(new Option("nothing", ""));
  data.windows.forEach((measured, index) => {
    const [mark, button] = [make("div", ""), make("button", "", titleOf(measured))];
    const after = (measured.start_unix_ns ?? first) - first;
    mark.style.cssText = `left: ${(100 * after) / span}%; width: ${(100 * (measured.duration_ns ?? 0)) / span}%`;
    mark.title = `${titleOf(measured)}, at ${amount(after, "ns")}`;
    for (const element of [mark, button]) element.addEventListener("click", () => choose(index));
    byId("timeline").append(mark);
    byId("windows").append(button);
    compare.append(new Option(titleOf(measured), String(index)));
  });
  byId("compare-choice").hidden = data.windows.length < 2;
}

/** @type {Record<string, () => void>} */
const shortcuts = {
  "/": () => search.focus(),
  i: () => invert.click(),
  "[": () => choose(chosen - 1),
  "]": () => choose(chosen + 1),
};

addEventListener("keydown", (event) => {
  if (event.target === search || event.ctrlKey || event.metaKey || !Object.hasOwn(shortcuts, event.key)) return;
  event.preventDefault();
  shortcuts[event.key]();
});
search.addEventListener("input", showSearch);
for (const control of [invert, blocked, compare]) control.addEventListener("change", showFlame);
byId("reset").addEventListener("click", () => flame.zoom(flame.picture.root));
byId("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
});

byId("session").textContent = data.windows[chosen].session;
document.title = `perftap: ${data.windows[chosen].session}`;
showWindows();
showChanges();
choose(chosen);

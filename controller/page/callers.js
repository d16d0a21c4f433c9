// The callers and the callees of the chosen function, as `report -f` lists them.

/** These stand in for the key of a caller or a callee. */
const [NO_CALLER, OWN_CODE, TOO_RARE, OUTSIDE] = [-1, -2, -3, -4];
const NEIGHBOUR_PLACEHOLDERS = new Map([
  [NO_CALLER, "(no caller was found)"],
  [OWN_CODE, "(its own code)"],
  [TOO_RARE, "(too rare to keep)"],
]);

/**
 * Returns the weights of the callers of a function's outermost call, and of the callees of its innermost.
 * @param {Tree} tree
 * @param {boolean[]} matches
 */
function findNeighbours({ flat, weights, totals }, matches) {
  /** @type {Map<number, number>[]} */
  const [callers, callees] = [new Map(), new Map()];
  const isMark = (/** @type {number} */ frame) =>
    ["[guessed]", "[truncated]"].includes(data.functions[flat.name[frame]].name);
  const keyAt = (/** @type {number} */ frame) =>
    keyOf({ name: flat.name[frame], isInlined: flat.inlined[frame] > 0 });
  const calleeOf = new Int32Array(flat.name.length);
  for (const [frame, parent] of flat.parent.entries()) {
    calleeOf[frame] = parent < 0 ? OUTSIDE : calleeOf[parent];
    if (matches[flat.name[frame]]) {
      let caller = parent;
      while (caller >= 0 && isMark(caller)) caller = flat.parent[caller];
      if (calleeOf[frame] === OUTSIDE)
        addTo(callers, caller < 0 ? NO_CALLER : keyAt(caller), totals[frame + 1]);
      calleeOf[frame] = OWN_CODE;
    } else if (calleeOf[frame] === OWN_CODE && !isMark(frame)) {
      calleeOf[frame] = keyAt(frame);
    }
    if (calleeOf[frame] === OUTSIDE) continue;
    addTo(callees, calleeOf[frame], weights.own[frame]);
    addTo(callees, calleeOf[frame] === OWN_CODE ? TOO_RARE : calleeOf[frame], weights.folded[frame]);
  }
  return [callers, callees];
}

/** @param {FlameView} flameView */
function showCallers({ tree, whole, samples }) {
  const index = view.function ? data.functions.findIndex((_, each) => nameOf(each) === view.function) : -1;
  if (index < 0) return;
  const neighbours = findNeighbours(tree, matchExactly(view.function));
  const total = sumOf(neighbours[0].values());
  const tables = neighbours.map((weights, side) => {
    const rows = [...weights]
      .sort((a, b) => b[1] - a[1])
      .map(([key, weight]) => {
        const [placeholder, name] = [NEIGHBOUR_PLACEHOLDERS.get(key), key >> 1];
        return makeRow("", [
          placeholder
            ? makeNameCell(placeholder)
            : makeFunctionCell(name, labelOf(name), key & 1 ? "inlined" : ""),
          shade(makeElement("td", "share", formatShare(weight, whole, samples)), weight / total),
        ]);
      });
    const table = makeTable([side ? "calls" : "is called from"], ["share"], rows);
    return makeElement("div", "", table, makeShowMore(rows.slice(data.top), "rows"));
  });
  byId("callers").hidden = total === 0;
  const title = makeElement("h2", "", "Callers and callees of ", makeElement("code", "", labelOf(index)));
  fill(byId("callers"), title, makeElement("div", "columns", ...tables));
}

// Call trees, from the root down or from the innermost functions up.

/**
 * @param {number} name
 * @param {Call | null} parent
 * @returns {Call}
 */
function newCall(name, parent) {
  const call = { name, parent, total: 0, own: 0, pending: [], children: new Map() };
  parent?.children.set(name, call);
  return call;
}

/**
 * The root, and then every call after its parent.
 * @param {Flat} flat
 */
function callsOf(flat) {
  const calls = [newCall(-1, null)];
  flat.name.forEach((name, index) => {
    const call = newCall(name, calls[flat.parent[index] + 1]);
    call.own = flat.own[index];
    calls.push(call);
  });
  for (const call of calls.toReversed()) {
    call.total += call.own;
    if (call.parent) call.parent.total += call.total;
  }
  return calls;
}

/**
 * @param {Flat} flat
 * @param {boolean} isInverted
 */
function treeOf(flat, isInverted) {
  const calls = callsOf(flat);
  if (!isInverted) return calls[0];
  const root = newCall(-1, null);
  root.total = calls[0].total;
  root.pending = calls.filter((call) => call.own > 0).map((call) => [call, call.own]);
  return root;
}

/**
 * An inverted tree can be vastly larger than its source, so each level is made when it is first needed.
 * @param {Call} call
 */
function childrenOf(call) {
  for (const [source, weight] of call.pending.splice(0)) {
    if (!source.parent) continue;
    const child = call.children.get(source.name) ?? newCall(source.name, call);
    child.total += weight;
    child.pending.push([source.parent, weight]);
  }
  return call.children;
}

/**
 * The weight of the stacks that have a matching function, each counted once.
 * @param {Flat} flat
 * @param {boolean[]} matches
 */
function matchedWeight(flat, matches) {
  /** @type {boolean[]} */
  const isWithin = [];
  return flat.name.reduce((sum, name, index) => {
    isWithin.push(matches[name] || isWithin[flat.parent[index]] === true);
    return sum + (isWithin[index] ? flat.own[index] : 0);
  }, 0);
}

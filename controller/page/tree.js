// Call trees, either from the outermost functions down, or inverted, from the innermost functions up.
//
// A frame is an index into the arrays of a `FlatTree`. A `Call` is a node of the tree that is drawn. A path is
// the chain of calls from the root, as the address has it.

/** @type {string[]} A short hash of each function's name, once it has been needed. */
const nameHashes = [];

/**
 * Returns one step of a path. It depends only on the name, so an address outlives a new version of the page.
 * @param {number} name
 * @param {boolean | number} isInlined
 */
function pathStep(name, isInlined) {
  if (!nameHashes[name]) {
    let hash = 0;
    for (const character of nameOf(name)) hash = (Math.imul(hash, 16777619) ^ character.charCodeAt(0)) >>> 0;
    nameHashes[name] = hash.toString(36);
  }
  return `${nameHashes[name]}${isInlined ? "_" : ""}`;
}

/**
 * Returns a tree's weights in a stretch, or in the whole window.
 * @param {FlatTree} flat
 * @param {Stretch | null} stretch
 * @returns {Weights}
 */
function weighTree(flat, stretch) {
  const own = Float64Array.from(flat.own, (steps) => sumSteps(steps, stretch));
  const folded = new Float64Array(own.length);
  for (const [frame, steps] of flat.folded) folded[frame] = sumSteps(steps, stretch);
  /** @type {Map<number, number>} */
  const strays = new Map();
  for (const [name, steps] of flat.strays) addTo(strays, name, sumSteps(steps, stretch));
  return { own, folded, strays };
}

/**
 * Keeps the weights of only the stacks that begin with a path, as far as the tree has that path.
 * @param {Tree} tree
 * @param {string} path
 * @returns {Weights}
 */
function weightsUnder(tree, path) {
  const { parent, inlined } = tree.flat;
  const { own, folded } = tree.weights;
  const call = tree.follow(path);
  if (!call.parent) return tree.weights;
  const isKept = new Uint8Array(own.length);
  // An inverted call's frames come in pairs, of which the first has the machine code.
  for (let index = 0; index < call.frames.length; index += 2) isKept[call.frames[index]] = 1;
  for (let frame = 0; frame < own.length; frame++) {
    if (isKept[parent[frame]] && (inlined[frame] || !tree.isInverted)) isKept[frame] = 1;
  }
  return {
    own: own.map((weight, frame) => weight * isKept[frame]),
    folded: folded.map((weight, frame) => (tree.isInverted ? 0 : weight * isKept[frame])),
    strays: new Map(),
  };
}

/** A call tree. Most of a large tree is never wide enough to draw, so children are made on demand. */
class Tree {
  /**
   * @param {FlatTree} flat
   * @param {Weights} weights
   * @param {boolean} isInverted
   */
  constructor(flat, weights, isInverted) {
    this.flat = flat;
    this.weights = weights;
    this.isInverted = isInverted;
    const count = flat.name.length;
    /** The weight of each frame's own code, with all that is inlined into it. A report calls this "self". */
    this.selves = weights.own.slice();
    // These three arrays are indexed by the frame plus one, so that the root, which is frame -1, has an entry.
    this.totals = new Float64Array(count + 1);
    this.firstCallee = new Int32Array(count + 1).fill(-1);
    this.nextCallee = new Int32Array(count + 1).fill(-1);
    for (let frame = count - 1; frame >= 0; frame--) {
      const caller = flat.parent[frame] + 1;
      if (flat.inlined[frame]) this.selves[caller - 1] += this.selves[frame];
      this.totals[frame + 1] += weights.own[frame] + weights.folded[frame];
      this.totals[caller] += this.totals[frame + 1];
      this.nextCallee[frame + 1] = this.firstCallee[caller];
      this.firstCallee[caller] = frame;
    }
    /** @type {Call} */
    this.root = { name: -1, isInlined: false, parent: null, total: this.totals[0], self: 0, frames: [-1] };
  }

  /**
   * Returns a call's children by `keyOf`.
   * @param {Call} call
   */
  childrenOf(call) {
    if (call.children) return call.children;
    /** @type {Map<number, Call>} */
    const children = new Map();
    /** @type {(name: number, isInlined: boolean) => Call} */
    const childNamed = (name, isInlined) => {
      const key = keyOf({ name, isInlined });
      const child = children.get(key) ?? { name, isInlined, parent: call, total: 0, self: 0, frames: [] };
      children.set(key, child);
      return child;
    };
    if (this.isInverted) this.findCallers(call, childNamed);
    else this.findCallees(call, childNamed);
    call.children = children;
    return children;
  }

  /**
   * Makes the children in a tree that is not inverted, where each call has exactly one frame.
   * @param {Call} call
   * @param {(name: number, isInlined: boolean) => Call} childNamed
   */
  findCallees(call, childNamed) {
    for (let frame = this.firstCallee[call.frames[0] + 1]; frame >= 0; frame = this.nextCallee[frame + 1]) {
      if (this.totals[frame + 1] === 0) continue;
      const child = childNamed(this.flat.name[frame], this.flat.inlined[frame] > 0);
      child.total = this.totals[frame + 1];
      child.self = this.selves[frame];
      child.frames.push(frame);
    }
  }

  /**
   * Makes the children in an inverted tree. A stack begins with the function that has its machine code, so the
   * first row is the table's "self". A call's frames come in pairs: that function's frame, and the frame up to
   * which its stack has been followed.
   * @param {Call} call
   * @param {(name: number, isInlined: boolean) => Call} childNamed
   */
  findCallers(call, childNamed) {
    const { name, inlined, parent } = this.flat;
    /** @type {(start: number, frame: number) => void} */
    const follow = (start, frame) => {
      if (frame < 0 || inlined[start] || this.selves[start] === 0) return;
      const child = childNamed(name[frame], inlined[frame] > 0);
      child.total += this.selves[start];
      child.frames.push(start, frame);
    };
    if (call.parent) {
      for (let pair = 0; pair < call.frames.length; pair += 2) {
        follow(call.frames[pair], parent[call.frames[pair + 1]]);
      }
    } else {
      for (let frame = 0; frame < name.length; frame++) follow(frame, frame);
      for (const [stray, weight] of this.weights.strays) childNamed(stray, false).total += weight;
    }
  }

  /**
   * Returns the last call on a path that this tree has.
   * @param {string} path
   */
  follow(path) {
    let call = this.root;
    for (const step of path.split(".").filter(Boolean)) {
      const children = [...this.childrenOf(call).values()];
      const next = children.find(({ name, isInlined }) => pathStep(name, isInlined) === step);
      if (!next) break;
      call = next;
    }
    return call;
  }

  /**
   * Returns the widest call of a matching function, however narrow or deep it is.
   * @param {boolean[]} matches
   */
  findWidest(matches) {
    if (this.isInverted) {
      const found = [...this.childrenOf(this.root).values()].filter(({ name }) => matches[name]);
      return found.sort((a, b) => b.total - a.total).at(0);
    }
    const { name, inlined, parent } = this.flat;
    let [widest, weight] = [-1, 0];
    for (let frame = 0; frame < name.length; frame++) {
      if (matches[name[frame]] && this.totals[frame + 1] > weight)
        [widest, weight] = [frame, this.totals[frame + 1]];
    }
    const steps = [];
    for (let frame = widest; frame >= 0; frame = parent[frame])
      steps.push(pathStep(name[frame], inlined[frame]));
    return widest < 0 ? undefined : this.follow(steps.reverse().join("."));
  }

  /**
   * Returns the weight of the stacks that have a matching function, each counted once. Only the innermost
   * function of a pruned stack is known, so the result is a lower bound if any were pruned.
   * @param {boolean[]} matches
   */
  weightOf(matches) {
    const { name, parent } = this.flat;
    const { own, folded, strays } = this.weights;
    const isWithin = new Uint8Array(name.length);
    let [kept, below, innermost] = [0, 0, 0];
    for (let frame = 0; frame < name.length; frame++) {
      if (!matches[name[frame]] && !(parent[frame] >= 0 && isWithin[parent[frame]])) continue;
      isWithin[frame] = 1;
      kept += own[frame];
      below += folded[frame];
    }
    for (const [stray, weight] of strays) innermost += matches[stray] ? weight : 0;
    return kept + Math.max(below, innermost);
  }
}

/**
 * Returns what tells a call from its siblings, and finds it in another tree.
 * @param {{name: number, isInlined: boolean}} call
 */
function keyOf({ name, isInlined }) {
  return 2 * name + Number(isInlined);
}

/**
 * Returns the calls from the root down to this one.
 * @param {Call} call
 */
function callsTo(call) {
  const calls = [call];
  for (let above = call.parent; above; above = above.parent) calls.push(above);
  return calls.reverse();
}

/** @param {Call} call */
function pathTo(call) {
  const steps = callsTo(call).slice(1);
  return steps.map(({ name, isInlined }) => pathStep(name, isInlined)).join(".");
}

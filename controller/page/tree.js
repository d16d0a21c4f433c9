// Call trees, either from the outermost functions down, or inverted, from the innermost functions up.
//
// A frame is an index into the arrays of a `FlatTree`. A `Call` is a node of the tree that is drawn.

/** A call tree. Most of a large tree is never wide enough to draw, so children are made on demand. */
class Tree {
  /**
   * @param {FlatTree} flat
   * @param {boolean} isInverted
   */
  constructor(flat, isInverted) {
    this.flat = flat;
    this.isInverted = isInverted;
    const count = flat.name.length;
    // These three arrays are indexed by the frame plus one, so that the root, which is frame -1, has an entry.
    this.totals = new Float64Array(count + 1);
    this.firstCallee = new Int32Array(count + 1).fill(-1);
    this.nextCallee = new Int32Array(count + 1).fill(-1);
    for (let frame = count - 1; frame >= 0; frame--) {
      const caller = flat.parent[frame] + 1;
      this.totals[frame + 1] += flat.own[frame] + flat.folded[frame];
      this.totals[caller] += this.totals[frame + 1];
      this.nextCallee[frame + 1] = this.firstCallee[caller];
      this.firstCallee[caller] = frame;
    }
    /** @type {Call} */
    this.root = { name: -1, parent: null, total: this.totals[0], own: 0, frames: [-1], children: null };
  }

  /**
   * Returns a call's children by their functions.
   * @param {Call} call
   */
  childrenOf(call) {
    if (call.children) return call.children;
    /** @type {Map<number, Call>} */
    const children = new Map();
    /** @param {number} name */
    const childNamed = (name) => {
      let child = children.get(name);
      if (!child) {
        child = { name, parent: call, total: 0, own: 0, frames: [], children: null };
        children.set(name, child);
      }
      return child;
    };
    if (this.isInverted) this.findCallers(call, childNamed);
    else this.findCallees(call, childNamed);
    call.children = children;
    call.frames = [];
    return children;
  }

  /**
   * Makes the children in a tree that is not inverted, where each call has exactly one frame.
   * @param {Call} call
   * @param {(name: number) => Call} childNamed
   */
  findCallees(call, childNamed) {
    for (let frame = this.firstCallee[call.frames[0] + 1]; frame >= 0; frame = this.nextCallee[frame + 1]) {
      const child = childNamed(this.flat.name[frame]);
      child.total = this.totals[frame + 1];
      child.own = this.flat.own[frame];
      child.frames.push(frame);
    }
  }

  /**
   * Makes the children in an inverted tree. A call's frames then come in pairs: the frame in which a stack
   * ends, and the frame up to which that stack has been followed.
   * @param {Call} call
   * @param {(name: number) => Call} childNamed
   */
  findCallers(call, childNamed) {
    const { name, own, parent, strays } = this.flat;
    /** @type {(end: number, frame: number) => void} */
    const follow = (end, frame) => {
      if (frame < 0 || own[end] === 0) return;
      const child = childNamed(name[frame]);
      child.total += own[end];
      child.frames.push(end, frame);
    };
    if (call.parent) {
      for (let pair = 0; pair < call.frames.length; pair += 2) {
        follow(call.frames[pair], parent[call.frames[pair + 1]]);
      }
    } else {
      for (let frame = 0; frame < name.length; frame++) follow(frame, frame);
      for (const [stray, weight] of strays) childNamed(stray).total += weight;
    }
  }
}

/**
 * Returns the calls from the root down to this one.
 * @param {Call} call
 */
function pathTo(call) {
  const path = [call];
  for (let above = call.parent; above; above = above.parent) path.push(above);
  return path.reverse();
}

/**
 * Returns each function's own weight, wherever it was called from.
 * @param {FlatTree} flat
 */
function ownWeights({ name, own, strays }) {
  const weights = new Map(strays);
  for (let frame = 0; frame < name.length; frame++) {
    if (own[frame] > 0) weights.set(name[frame], (weights.get(name[frame]) ?? 0) + own[frame]);
  }
  return weights;
}

/**
 * Returns the weight of the stacks that have a matching function, each counted once. Only the innermost
 * function of a pruned stack is known, so the result is a lower bound if any were pruned.
 * @param {FlatTree} flat
 * @param {boolean[]} matches
 */
function matchedWeight({ name, parent, own, folded, strays }, matches) {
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

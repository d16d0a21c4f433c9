// Call trees, from the root down or from the innermost functions up.

/** Most of a large tree is never wide enough to draw, so each level is made when it is first needed. */
class Tree {
  /**
   * @param {Flat} flat
   * @param {boolean} isInverted
   */
  constructor(flat, isInverted) {
    this.flat = flat;
    this.isInverted = isInverted;
    const count = flat.name.length;
    // These three are by frame plus one, which gives the root a place.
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

  /** @param {Call} call */
  childrenOf(call) {
    if (call.children) return call.children;
    /** @type {Map<number, Call>} */
    const children = new Map();
    /** @param {number} name */
    const child = (name) => {
      let found = children.get(name);
      if (!found) {
        found = { name, parent: call, total: 0, own: 0, frames: [], children: null };
        children.set(name, found);
      }
      return found;
    };
    if (this.isInverted) this.findCallers(call, child);
    else this.findCallees(call, child);
    call.children = children;
    call.frames = [];
    return children;
  }

  /**
   * @param {Call} call
   * @param {(name: number) => Call} child
   */
  findCallees(call, child) {
    for (let frame = this.firstCallee[call.frames[0] + 1]; frame >= 0; frame = this.nextCallee[frame + 1]) {
      const found = child(this.flat.name[frame]);
      found.total = this.totals[frame + 1];
      found.own = this.flat.own[frame];
      found.frames.push(frame);
    }
  }

  /**
   * Here a call's frames come in pairs: where a stack ends, and how far up it has been followed.
   * @param {Call} call
   * @param {(name: number) => Call} child
   */
  findCallers(call, child) {
    const { name, own, parent, strays } = this.flat;
    /** @type {(end: number, frame: number) => void} */
    const follow = (end, frame) => {
      if (frame < 0 || own[end] === 0) return;
      const found = child(name[frame]);
      found.total += own[end];
      found.frames.push(end, frame);
    };
    if (call.parent) {
      for (let at = 0; at < call.frames.length; at += 2) follow(call.frames[at], parent[call.frames[at + 1]]);
    } else {
      for (let frame = 0; frame < name.length; frame++) follow(frame, frame);
      for (const [stray, weight] of strays) child(stray).total += weight;
    }
  }
}

/**
 * The root, and each call from there down to this one.
 * @param {Call} call
 */
function pathTo(call) {
  const path = [call];
  for (let above = call.parent; above; above = above.parent) path.push(above);
  return path.reverse();
}

/**
 * Each function's own weight, wherever it was called from.
 * @param {Flat} flat
 */
function ownWeights({ name, own, strays }) {
  const weights = new Map(strays);
  for (let frame = 0; frame < name.length; frame++) {
    if (own[frame] > 0) weights.set(name[frame], (weights.get(name[frame]) ?? 0) + own[frame]);
  }
  return weights;
}

/**
 * The weight of the stacks that have a matching function, each counted once. Of those that were too
 * small to keep, only the innermost function is known, so with them it is a lower bound.
 * @param {Flat} flat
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

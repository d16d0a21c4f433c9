// The flame graph: its layout, its colours, and what the pointer and the keys do in it.

const ROW_PIXELS = 19;
const MIN_BOX_PIXELS = 2;
const MIN_NAMED_BOX_PIXELS = 28;

/** More boxes than this would take the browser too long to lay out. */
const MAX_BOXES = 4000;

/** This many callers stay above the box that is zoomed in on. The others share one row. */
const SHOWN_CALLERS = 2;

/** In a comparison, a function whose share has changed by this much has the full colour. */
const FULL_COLOUR_CHANGE = 0.15;

/** The hues of modules, in the order in which they are first seen. Blue and green are reserved. */
const HUES = [28, 46, 8, 340, 165, 78];

class FlameGraph {
  /** @type {Box[]} The boxes, outermost first and from left to right, as are the element's children. */
  boxes = [];
  /** The index of the box that the arrow keys move from. */
  current = 0;

  /**
   * @param {HTMLElement} element
   * @param {FlameView} flameView
   * @param {(call: Call) => void} onZoom
   */
  constructor(element, flameView, onZoom) {
    this.element = element;
    this.view = flameView;
    this.onZoom = onZoom;
    element.addEventListener("click", (event) => {
      const box = this.boxAt(event);
      if (box) onZoom(box.call);
    });
    element.addEventListener("mousemove", (event) => {
      const box = this.boxAt(event);
      if (!box) return hideTip();
      const name = box.call.parent && !box.hidden ? nameOf(box.call.name) : "";
      const fullName = name && data.functions[box.call.name].label ? makeElement("span", "note", name) : "";
      showTip(event, [makeElement("b", "", this.nameOf(box)), ...this.describe(box), fullName]);
    });
    element.addEventListener("mouseleave", hideTip);
    element.addEventListener("keydown", (event) => this.handleKey(event));
  }

  /** @param {FlameView} flameView */
  show(flameView) {
    const isSameZoom = flameView.zoomed === this.view.zoomed;
    this.view = flameView;
    this.draw(isSameZoom ? this.boxes[this.current]?.call : flameView.zoomed);
    if (!isSameZoom) this.element.scrollTop = 0;
  }

  /** @param {Event} event */
  boxAt(event) {
    return this.boxes[[...this.element.children].indexOf(/** @type {Element} */ (event.target))];
  }

  /** Returns the boxes from the root down to the one that is zoomed in on. */
  layOutCallers() {
    const { base, zoomed } = this.view;
    const calls = callsTo(zoomed);
    const hidden = calls.length - SHOWN_CALLERS - 2;
    /** @type {Box[]} */
    const boxes = [];
    let baseCall = base?.root;
    for (const [index, call] of calls.entries()) {
      if (index > 0) baseCall = baseCall && base?.childrenOf(baseCall).get(keyOf(call));
      if (index > 0 && index < hidden) continue;
      const box = { call, baseCall, depth: boxes.length, left: 0 };
      boxes.push(hidden > 1 && index === hidden ? { ...box, hidden } : box);
    }
    return boxes;
  }

  /**
   * Returns the boxes to draw, or null if there would be too many.
   * @param {number} minWeight The least weight that gets a box.
   */
  layOut(minWeight) {
    const { tree, base, zoomed } = this.view;
    const boxes = this.layOutCallers();
    // This loop also visits what it appends, which makes it a breadth-first search.
    for (let index = boxes.length - 1; index < boxes.length; index++) {
      const { call, baseCall, depth, left } = boxes[index];
      const wideChildren = [...tree.childrenOf(call).values()].filter(({ total }) => total >= minWeight);
      let nextLeft = left;
      for (const child of wideChildren.sort((a, b) => b.total - a.total)) {
        const baseChild = baseCall && base?.childrenOf(baseCall).get(keyOf(child));
        boxes.push({ call: child, baseCall: baseChild, depth: depth + 1, left: nextLeft });
        nextLeft += child.total / zoomed.total;
      }
      // A single stack is drawn however deep it is.
      if (boxes.length > MAX_BOXES && 2 * minWeight <= zoomed.total) return null;
    }
    return boxes;
  }

  /**
   * Draws the graph, and selects the box of `current`. It leaves out ever wider boxes until few enough remain.
   * @param {Call | undefined} current
   */
  draw(current) {
    const [{ zoomed }, graphPixels] = [this.view, Math.max(this.element.clientWidth, 100)];
    let boxes = null;
    for (let minPixels = MIN_BOX_PIXELS; !boxes; minPixels *= 2) {
      boxes = this.layOut((zoomed.total * minPixels) / graphPixels);
    }
    this.boxes = boxes;
    const zoomedIndex = boxes.findIndex(({ call }) => call === zoomed);
    const fragment = document.createDocumentFragment();
    for (const [index, box] of boxes.entries())
      fragment.append(this.makeBox(box, graphPixels, index < zoomedIndex));
    this.element.replaceChildren(fragment);
    this.element.style.height = `${(boxes[boxes.length - 1].depth + 1) * ROW_PIXELS}px`;
    const index = boxes.findIndex(({ call }) => call === current);
    this.select(index < 0 ? zoomedIndex : index);
  }

  /**
   * @param {Box} box
   * @param {number} graphPixels The width of the graph.
   * @param {boolean} isAbove Whether the box is above the one that is zoomed in on.
   */
  makeBox(box, graphPixels, isAbove) {
    const { call, depth, left } = box;
    const width = Math.min(1, call.total / this.view.zoomed.total);
    const element = makeElement(
      "div",
      "frame",
      width * graphPixels > MIN_NAMED_BOX_PIXELS ? this.nameOf(box) : "",
    );
    element.style.cssText = `top: ${depth * ROW_PIXELS}px; left: ${100 * left}%; width: calc(${100 * width}% - 1px)`;
    if (isAbove) element.classList.add("above");
    if (call.isInlined && !box.hidden) element.classList.add("inlined");
    if (!call.parent || box.hidden) {
      element.classList.add("plain");
    } else if (this.view.matches[call.name]) {
      element.classList.add("found");
    } else if (this.view.changes) {
      const change = this.significantChange(box);
      element.classList.add(change > 0 ? "more" : change < 0 ? "less" : "plain");
      if (change) shade(element, 0.3 + 0.7 * Math.sqrt(Math.abs(change) / FULL_COLOUR_CHANGE));
    } else {
      // The hue varies a little with the name, so that neighbouring boxes can be told apart.
      const { name, module } = data.functions[call.name];
      paintByModule(element, module, ((name.length * 5) % 9) - 4);
    }
    return element;
  }

  /** @param {Box} box */
  nameOf({ call, hidden }) {
    if (hidden) return `… ${hidden} more frames`;
    return call.parent ? labelOf(call.name) : this.view.rootName;
  }

  /**
   * Returns the change that the diff has found in the box's function, if that is more than chance and the box has
   * a part in it. An inlined function is not in a diff, since its code counts for the function that holds it.
   * @param {Box} box
   */
  significantChange({ call, baseCall }) {
    const { changes, tree, whole, baseWhole } = this.view;
    const found = changes?.of(call.name);
    if (!found || call.isInlined || !isSignificant(found)) return 0;
    if (tree.isInverted && call.parent !== tree.root && !found.is_script) return 0;
    const field = found.is_script || tree.isInverted ? "total" : "self";
    const ofBox = call[field] / whole - (baseCall?.[field] ?? 0) / baseWhole;
    const change = (changes?.sign ?? 1) * changeOf(found);
    return ofBox * change > 0 ? change : 0;
  }

  /**
   * Returns what there is to say of a box, after its name.
   * @param {Box} box
   */
  describe({ call, baseCall, hidden }) {
    const { base, changes, whole, baseWhole, samples, formatWeight } = this.view;
    if (hidden) return ["a click zooms out to the last of them"];
    const facts = [`${formatShare(call.total, whole, samples)} (${formatWeight(call.total)})`];
    if (!call.parent) return facts;
    // The tables count the native code below a Python function as its self, which no single box has.
    const hasSelf = call.self > 0 && !call.isInlined && !data.functions[call.name].python;
    if (hasSelf) facts.push(`self ${formatShare(call.self, whole, samples)}`);
    if (base) facts.push(`${formatShare(baseCall?.total ?? 0, baseWhole, samples)} in the other window`);
    const found = call.isInlined ? undefined : changes?.of(call.name);
    if (changes && found) {
      const points = `${formatPoints(changes.sign * changeOf(found))} ± ${(100 * found.margin).toFixed(1)} points`;
      facts.push(`the function's self: ${points}${isSignificant(found) ? "" : ", which could be chance"}`);
    }
    const { module } = data.functions[call.name];
    let host = call;
    while (host.isInlined && host.parent && !this.view.tree.isInverted) host = host.parent;
    if (call.isInlined) facts.push(host === call ? "inlined" : `inlined into ${labelOf(host.name)}`);
    return module ? [...facts, `in ${module}`] : facts;
  }

  /** @param {number} index */
  select(index) {
    this.element.children[this.current]?.classList.remove("current");
    this.element.children[index].classList.add("current");
    this.current = index;
    const box = this.boxes[index];
    fill(byId("detail"), makeElement("b", "", this.nameOf(box)), `: ${this.describe(box).join(", ")}`);
  }

  /**
   * Selects a box and scrolls to it. An index of -1 changes nothing.
   * @param {number} index
   */
  moveTo(index) {
    if (index < 0) return;
    this.select(index);
    this.element.children[index].scrollIntoView({ block: "nearest" });
  }

  /** Moves to the widest match, and from there to ever narrower ones. */
  nextMatch() {
    const found = [...this.boxes.keys()].filter((index) => this.view.matches[this.boxes[index].call.name]);
    found.sort((a, b) => this.boxes[b].call.total - this.boxes[a].call.total);
    this.element.focus({ preventScroll: true });
    this.moveTo(found[(found.indexOf(this.current) + 1) % found.length] ?? -1);
  }

  /** @param {KeyboardEvent} event */
  handleKey(event) {
    const { call, depth } = this.boxes[this.current];
    /** @type {(index: number, wantedDepth: number) => void} */
    const moveIfAt = (index, wantedDepth) =>
      this.moveTo(this.boxes[index]?.depth === wantedDepth ? index : -1);
    // The rows above the zoomed box have one box each, whose index is its depth.
    const [above, below] = [
      this.boxes.findIndex((box) => box.call === call.parent),
      this.boxes.findIndex((box) => box.call.parent === call),
    ];
    const action = new Map([
      ["ArrowUp", () => moveIfAt(above < 0 ? depth - 1 : above, depth - 1)],
      ["ArrowDown", () => moveIfAt(depth === 0 ? 1 : below, depth + 1)],
      ["ArrowLeft", () => moveIfAt(this.current - 1, depth)],
      ["ArrowRight", () => moveIfAt(this.current + 1, depth)],
      ["Enter", () => this.onZoom(call)],
    ]).get(event.key);
    if (!action || event.altKey || event.metaKey) return;
    event.preventDefault();
    action();
  }
}

/** The hue of each module that has been seen. The kernel is blue, and scripts are green. */
const moduleHues = new Map([
  ["[kernel]", 200],
  ["[jit]", 125],
  ["[python]", 125],
]);

/** @param {string} module */
function hueOf(module) {
  const hue = moduleHues.get(module) ?? HUES[(moduleHues.size - 3) % HUES.length];
  moduleHues.set(module, hue);
  return hue;
}

/**
 * Gives an element the colour of a module.
 * @param {HTMLElement} element
 * @param {string} module
 * @param {number} hueShift
 */
function paintByModule(element, module, hueShift) {
  if (module) {
    element.style.setProperty("--hue", String(hueOf(module) + hueShift));
  } else {
    element.classList.add("plain");
  }
  return element;
}

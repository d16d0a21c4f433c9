// The flame graph: its layout, its colours, zooming, and navigation by keyboard.

const ROW_PIXELS = 19;
const MIN_BOX_PIXELS = 2;
const MIN_NAMED_BOX_PIXELS = 28;

/** More boxes than this would take the browser too long to lay out. */
const MAX_BOXES = 4000;

/** In a comparison, a box whose share has changed by this much has the full colour. */
const FULL_COLOUR_CHANGE = 0.15;

/** The hues of modules, in the order in which they are first seen. Blue and green are reserved. */
const HUES = [28, 46, 8, 340, 165, 78];

/**
 * A box of the graph. `left` is a share of the graph's width, and `baseCall` is the same call in the tree
 * that the graph is compared with.
 * @typedef {{call: Call, baseCall: Call | undefined, depth: number, left: number}} Box
 */

class FlameGraph {
  /** @type {boolean[]} Whether each function matches the search. */
  matches = [];
  /** @type {Box[]} The boxes, outermost first and from left to right, as are the element's children. */
  boxes = [];
  /** The index of the box that the arrow keys move from. */
  current = 0;

  /**
   * @param {HTMLElement} element
   * @param {FlameView} view
   */
  constructor(element, view) {
    this.element = element;
    this.view = view;
    this.zoomed = view.tree.root;
    element.addEventListener("click", (event) => this.withBoxAt(event, (box) => this.zoom(box.call)));
    element.addEventListener("mouseover", (event) => this.withBoxAt(event, (box) => this.showDetail(box)));
    element.addEventListener("mouseleave", () => this.showDetail(this.boxes[this.current]));
    element.addEventListener("keydown", (event) => this.handleKey(event));
    addEventListener("resize", () => this.draw());
  }

  /**
   * Shows another view. The graph stays zoomed in on the same path, as far as the new tree has it.
   * @param {FlameView} view
   */
  show(view) {
    const { tree } = view;
    const isSameDirection = tree.isInverted === this.view.tree.isInverted;
    const zoomedPath = isSameDirection ? pathTo(this.zoomed).slice(1) : [];
    let call = tree.root;
    for (const { name } of zoomedPath) {
      const next = tree.childrenOf(call).get(name);
      if (!next) break;
      call = next;
    }
    this.view = view;
    this.zoom(call);
  }

  /** @param {Call} call */
  zoom(call) {
    this.zoomed = call;
    this.draw(call);
    const top = this.boxes[this.current].depth * ROW_PIXELS;
    if (top < this.element.scrollTop) this.element.scrollTop = top;
  }

  zoomOut() {
    this.zoom(this.view.tree.root);
  }

  /**
   * Calls `action` with the box on which a mouse event happened, if there is one.
   * @param {Event} event
   * @param {(box: Box) => void} action
   */
  withBoxAt(event, action) {
    const box = this.boxes[[...this.element.children].indexOf(/** @type {Element} */ (event.target))];
    if (box) action(box);
  }

  /**
   * Returns the boxes to draw, or null if there would be too many.
   * @param {Call[]} path The calls from the root to the one that is zoomed in on.
   * @param {number} minWeight The least weight that gets a box.
   */
  layOut(path, minWeight) {
    const { tree, base } = this.view;
    /** @type {Box[]} */
    const boxes = [{ call: tree.root, baseCall: base?.root, depth: 0, left: 0 }];
    // This loop also visits what it appends, which makes it a breadth-first search.
    for (const { call, baseCall, depth, left } of boxes) {
      const children = depth + 1 < path.length ? [path[depth + 1]] : [...tree.childrenOf(call).values()];
      const wideChildren = children.filter(({ total }) => total >= minWeight);
      let nextLeft = left;
      for (const child of wideChildren.sort((a, b) => b.total - a.total)) {
        boxes.push({
          call: child,
          baseCall: baseCall && base?.childrenOf(baseCall).get(child.name),
          depth: depth + 1,
          left: nextLeft,
        });
        nextLeft += child.total / this.zoomed.total;
      }
      // A single stack is drawn however deep it is.
      if (boxes.length > MAX_BOXES && 2 * minWeight <= this.zoomed.total) return null;
    }
    return boxes;
  }

  /**
   * Draws the graph, and selects the box of `current`. It leaves out ever wider boxes until few enough
   * remain.
   * @param {Call} [current]
   */
  draw(current = this.boxes[this.current]?.call) {
    const [path, graphPixels] = [pathTo(this.zoomed), Math.max(this.element.clientWidth, 100)];
    let boxes = null;
    for (let minPixels = MIN_BOX_PIXELS; !boxes; minPixels *= 2) {
      boxes = this.layOut(path, (this.zoomed.total * minPixels) / graphPixels);
    }
    this.boxes = boxes;
    const fragment = document.createDocumentFragment();
    for (const box of boxes) fragment.append(this.makeBox(box, graphPixels, box.depth + 1 < path.length));
    this.element.replaceChildren(fragment);
    this.element.style.height = `${(boxes[boxes.length - 1].depth + 1) * ROW_PIXELS}px`;
    const index = boxes.findIndex(({ call }) => call === current);
    this.select(index < 0 ? path.length - 1 : index);
  }

  /**
   * @param {Box} box
   * @param {number} graphPixels The width of the graph.
   * @param {boolean} isAncestor Whether the call is an ancestor of the one that is zoomed in on.
   */
  makeBox(box, graphPixels, isAncestor) {
    const { call, depth, left } = box;
    const [name, module] = functionOf(call);
    const width = call.total < this.zoomed.total ? call.total / this.zoomed.total : 1;
    const element = makeElement(
      "div",
      isAncestor ? "frame above" : "frame",
      width * graphPixels > MIN_NAMED_BOX_PIXELS ? shownName(name) : "",
    );
    element.style.cssText = `top: ${depth * ROW_PIXELS}px; left: ${100 * left}%; width: calc(${100 * width}% - 1px)`;
    if (this.matches[call.name]) {
      element.classList.add("found");
    } else if (this.view.base) {
      const change = this.shareChange(box);
      shade(element, Math.sqrt(Math.abs(change) / FULL_COLOUR_CHANGE)).classList.add(
        change > 0 ? "more" : change < 0 ? "less" : "plain",
      );
    } else {
      // The hue varies a little with the name, so that neighbouring boxes can be told apart.
      paintByModule(element, module, ((name.length * 5) % 9) - 4);
    }
    return element;
  }

  /**
   * Returns how much larger the call's share is than in the tree that it is compared with.
   * @param {Box} box
   */
  shareChange({ call, baseCall }) {
    return (
      call.total / this.view.tree.root.total - (baseCall?.total ?? 0) / (this.view.base?.root.total || 1)
    );
  }

  /** @param {Box} box */
  showDetail(box) {
    const { call } = box;
    const { tree, base } = this.view;
    const [name, module] = functionOf(call);
    const { samples } = this.view;
    const facts = [
      `${formatPercent(call.total / tree.root.total, samples)} (${this.view.formatWeight(call.total)})`,
    ];
    if (call.own > 0) facts.push(`${formatPercent(call.own / tree.root.total, samples)} its own`);
    if (base && call.parent) facts.push(`${formatPoints(this.shareChange(box))} points`);
    byId("detail").replaceChildren(
      makeElement("b", "", shownName(name)),
      printable(`${module && ` in ${module}`}: ${facts.join(", ")}`),
    );
  }

  /** @param {number} index */
  select(index) {
    this.element.children[this.current]?.classList.remove("current");
    this.element.children[index].classList.add("current");
    this.current = index;
    this.showDetail(this.boxes[index]);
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

  nextMatch() {
    const found = this.boxes.flatMap(({ call }, index) => (this.matches[call.name] ? [index] : []));
    this.element.focus();
    this.moveTo(found.find((index) => index > this.current) ?? found[0] ?? -1);
  }

  /** @param {KeyboardEvent} event */
  handleKey(event) {
    const { call, depth } = this.boxes[this.current];
    /** @param {number} index */
    const moveSideways = (index) => this.moveTo(this.boxes[index]?.depth === depth ? index : -1);
    const action = new Map([
      ["ArrowUp", () => this.moveTo(this.boxes.findIndex((box) => box.call === call.parent))],
      ["ArrowDown", () => this.moveTo(this.boxes.findIndex((box) => box.call.parent === call))],
      ["ArrowLeft", () => moveSideways(this.current - 1)],
      ["ArrowRight", () => moveSideways(this.current + 1)],
      ["Enter", () => this.zoom(call)],
      ["Escape", () => this.zoomOut()],
    ]).get(event.key);
    if (!action || event.altKey || event.metaKey) return;
    event.preventDefault();
    action();
  }
}

/**
 * Returns the name and the module of a call's function.
 * @param {Call} call
 */
function functionOf(call) {
  return call.parent ? data.functions[call.name] : ["all", ""];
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

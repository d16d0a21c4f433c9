// The flame graph: drawing, zooming, and moving about by key.

const ROW_PIXELS = 19;
const NARROWEST_PIXELS = 2;
const NARROWEST_NAMED_PIXELS = 28;

/** More would take the browser too long to lay out. */
const MOST_BOXES = 4000;

/** A change of this share has the full colour. */
const FULL_CHANGE = 0.15;

/** For modules, in the order that they are first seen. Blue is the kernel's and green is scripts'. */
const HUES = [28, 46, 8, 340, 165, 78];

/** @typedef {{call: Call, other: Call | undefined, depth: number, left: number}} Place */

class Flame {
  /** @type {boolean[]} By function. */
  matches = [];
  /** @type {Place[]} Outermost first, and from left to right. The element's children are in the same order. */
  places = [];
  /** The place that the keys move from. */
  current = 0;

  /**
   * @param {HTMLElement} element
   * @param {Picture} picture
   */
  constructor(element, picture) {
    this.element = element;
    this.picture = picture;
    this.zoomed = picture.tree.root;
    element.addEventListener("click", (event) => this.at(event, (place) => this.zoom(place.call)));
    element.addEventListener("mouseover", (event) => this.at(event, (place) => this.describe(place)));
    element.addEventListener("mouseleave", () => this.describe(this.places[this.current]));
    element.addEventListener("keydown", (event) => this.press(event));
    addEventListener("resize", () => this.draw());
  }

  /**
   * Stays zoomed in on the same path, as far as the new picture has it.
   * @param {Picture} picture
   */
  show(picture) {
    const { tree } = picture;
    let call = tree.root;
    for (const { name } of tree.isInverted === this.picture.tree.isInverted
      ? pathTo(this.zoomed).slice(1)
      : []) {
      const next = tree.childrenOf(call).get(name);
      if (!next) break;
      call = next;
    }
    this.picture = picture;
    this.zoom(call);
  }

  /** @param {Call} call */
  zoom(call) {
    this.zoomed = call;
    this.draw(call);
    const top = this.places[this.current].depth * ROW_PIXELS;
    if (top < this.element.scrollTop) this.element.scrollTop = top;
  }

  zoomOut() {
    this.zoom(this.picture.tree.root);
  }

  /**
   * @param {Event} event
   * @param {(place: Place) => void} act
   */
  at(event, act) {
    const place = this.places[[...this.element.children].indexOf(/** @type {Element} */ (event.target))];
    if (place) act(place);
  }

  /**
   * Gives up, with null, if there would be too many.
   * @param {Call[]} path To the call that is zoomed in on.
   * @param {number} narrowest
   */
  arrange(path, narrowest) {
    const { tree, base } = this.picture;
    /** @type {Place[]} */
    const places = [{ call: tree.root, other: base?.root, depth: 0, left: 0 }];
    for (const { call, other, depth, left } of places) {
      const children = depth + 1 < path.length ? [path[depth + 1]] : [...tree.childrenOf(call).values()];
      let next = left;
      for (const child of children
        .filter(({ total }) => total >= narrowest)
        .sort((a, b) => b.total - a.total)) {
        places.push({
          call: child,
          other: other && base?.childrenOf(other).get(child.name),
          depth: depth + 1,
          left: next,
        });
        next += child.total / this.zoomed.total;
      }
      // A single stack is drawn however deep it is.
      if (places.length > MOST_BOXES && 2 * narrowest <= this.zoomed.total) return null;
    }
    return places;
  }

  /** @param {Call} [current] */
  draw(current = this.places[this.current]?.call) {
    const [path, pixels] = [pathTo(this.zoomed), Math.max(this.element.clientWidth, 100)];
    let places = null;
    for (let least = NARROWEST_PIXELS; !places; least *= 2) {
      places = this.arrange(path, (this.zoomed.total * least) / pixels);
    }
    this.places = places;
    const boxes = document.createDocumentFragment();
    for (const place of places) boxes.append(this.box(place, pixels, place.depth + 1 < path.length));
    this.element.replaceChildren(boxes);
    this.element.style.height = `${(places[places.length - 1].depth + 1) * ROW_PIXELS}px`;
    const index = places.findIndex(({ call }) => call === current);
    this.select(index < 0 ? path.length - 1 : index);
  }

  /**
   * @param {Place} place
   * @param {number} pixels
   * @param {boolean} isAbove
   */
  box(place, pixels, isAbove) {
    const { call, depth, left } = place;
    const [name, module] = functionOf(call);
    const width = call.total < this.zoomed.total ? call.total / this.zoomed.total : 1;
    const box = make(
      "div",
      isAbove ? "frame above" : "frame",
      width * pixels > NARROWEST_NAMED_PIXELS ? name : "",
    );
    box.style.cssText = `top: ${depth * ROW_PIXELS}px; left: ${100 * left}%; width: calc(${100 * width}% - 1px)`;
    if (this.matches[call.name]) {
      box.classList.add("found");
    } else if (this.picture.base) {
      const change = this.change(place);
      shaded(box, Math.sqrt(Math.abs(change) / FULL_CHANGE)).classList.add(
        change > 0 ? "more" : change < 0 ? "less" : "plain",
      );
    } else {
      // A little of the name's own, to tell neighbours apart.
      painted(box, module, ((name.length * 5) % 9) - 4);
    }
    return box;
  }

  /** @param {Place} place */
  change({ call, other }) {
    return (
      call.total / this.picture.tree.root.total - (other?.total ?? 0) / (this.picture.base?.root.total || 1)
    );
  }

  /** @param {Place} place */
  describe(place) {
    const { call } = place;
    const { tree, base } = this.picture;
    const [name, module] = functionOf(call);
    const { samples } = this.picture;
    const facts = [`${percent(call.total / tree.root.total, samples)} (${this.picture.amount(call.total)})`];
    if (call.own > 0) facts.push(`${percent(call.own / tree.root.total, samples)} its own`);
    if (base && call.parent) facts.push(`${points(this.change(place))} points`);
    byId("detail").replaceChildren(
      make("b", "", name),
      visible(`${module && ` in ${module}`}: ${facts.join(", ")}`),
    );
  }

  /** @param {number} index */
  select(index) {
    this.element.children[this.current]?.classList.remove("current");
    this.element.children[index].classList.add("current");
    this.current = index;
    this.describe(this.places[index]);
  }

  /** @param {number} index Or -1, to stay. */
  moveTo(index) {
    if (index < 0) return;
    this.select(index);
    this.element.children[index].scrollIntoView({ block: "nearest" });
  }

  nextMatch() {
    const found = this.places.flatMap(({ call }, index) => (this.matches[call.name] ? [index] : []));
    this.element.focus();
    this.moveTo(found.find((index) => index > this.current) ?? found[0] ?? -1);
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const { call, depth } = this.places[this.current];
    /** @param {number} index */
    const beside = (index) => this.moveTo(this.places[index]?.depth === depth ? index : -1);
    const act = new Map([
      ["ArrowUp", () => this.moveTo(this.places.findIndex((place) => place.call === call.parent))],
      ["ArrowDown", () => this.moveTo(this.places.findIndex((place) => place.call.parent === call))],
      ["ArrowLeft", () => beside(this.current - 1)],
      ["ArrowRight", () => beside(this.current + 1)],
      ["Enter", () => this.zoom(call)],
      ["Escape", () => this.zoomOut()],
    ]).get(event.key);
    if (!act || event.altKey || event.metaKey) return;
    event.preventDefault();
    act();
  }
}

/** @param {Call} call */
function functionOf(call) {
  return call.parent ? data.functions[call.name] : ["all", ""];
}

const hues = new Map([
  ["[kernel]", 200],
  ["[jit]", 125],
]);

/** @param {string} module */
function hueOf(module) {
  const hue = hues.get(module) ?? HUES[(hues.size - 2) % HUES.length];
  hues.set(module, hue);
  return hue;
}

/**
 * @param {HTMLElement} element
 * @param {string} module
 * @param {number} shift Of the hue.
 */
function painted(element, module, shift) {
  if (module) {
    element.style.setProperty("--hue", String(hueOf(module) + shift));
  } else {
    element.classList.add("plain");
  }
  return element;
}

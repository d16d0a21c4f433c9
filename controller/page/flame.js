// The flame graph: drawing, zooming, and moving about by key.

const ROW_PIXELS = 19;
const NARROWEST_PIXELS = 2;

/** A change of this share has the full colour. */
const FULL_CHANGE = 0.15;

/** @typedef {{call: Call, other: Call | undefined, element: HTMLElement, depth: number}} Drawn */

class Flame {
  /** @param {HTMLElement} element */
  constructor(element) {
    this.element = element;
    /** @type {Picture} */
    this.picture = { root: newCall(-1, null), base: null, amount };
    this.zoomed = this.picture.root;
    this.current = this.picture.root;
    /** @type {boolean[]} */
    this.matches = [];
    /** @type {Drawn[]} Outermost first, and from left to right. */
    this.drawn = [];
    element.addEventListener("click", (event) => this.at(event, (drawn) => this.zoom(drawn.call)));
    element.addEventListener("mouseover", (event) => this.at(event, (drawn) => this.describe(drawn)));
    element.addEventListener("keydown", (event) => this.press(event));
    addEventListener("resize", () => this.draw());
  }

  /** @param {Picture} picture */
  show(picture) {
    this.picture = picture;
    this.zoom(picture.root);
  }

  /** @param {Call} call */
  zoom(call) {
    this.zoomed = call;
    this.current = call;
    this.draw();
  }

  /**
   * @param {Event} event
   * @param {(drawn: Drawn) => void} act
   */
  at(event, act) {
    const drawn = this.drawn.find(({ element }) => element === event.target);
    if (drawn) act(drawn);
  }

  draw() {
    const line = [this.zoomed];
    while (line[0].parent) line.unshift(line[0].parent);
    const narrowest = (this.zoomed.total * NARROWEST_PIXELS) / this.element.clientWidth;
    /** @type {[Call, Call | undefined, number, number][]} */
    const waiting = [[this.picture.root, this.picture.base ?? undefined, 0, 0]];
    this.drawn = [];
    for (const [call, other, depth, left] of waiting) {
      this.drawn.push({ call, other, depth, element: this.box(call, other, depth, left, depth < line.length - 1) });
      const children = depth < line.length - 1 ? [line[depth + 1]] : [...childrenOf(call).values()];
      let next = left;
      for (const child of children.filter(({ total }) => total >= narrowest).sort((a, b) => b.total - a.total)) {
        waiting.push([child, other && childrenOf(other).get(child.name), depth + 1, next]);
        next += child.total / this.zoomed.total;
      }
    }
    const boxes = document.createDocumentFragment();
    for (const { element } of this.drawn) boxes.append(element);
    this.element.replaceChildren(boxes);
    this.element.style.height = `${(this.drawn[this.drawn.length - 1].depth + 1) * ROW_PIXELS + 2}px`;
    this.select(this.drawn.find(({ call }) => call === this.current) ?? this.drawn[0]);
  }

  /**
   * @param {Call} call
   * @param {Call | undefined} other
   * @param {number} depth
   * @param {number} left
   * @param {boolean} isAbove
   */
  box(call, other, depth, left, isAbove) {
    const [name, module] = data.functions[call.name] ?? ["all", ""];
    const width = Math.min(1, call.total / this.zoomed.total);
    const box = make("div", "frame", width * innerWidth > 24 ? name : "");
    box.style.cssText = `top: ${depth * ROW_PIXELS}px; left: ${100 * left}%; width: ${100 * width}%`;
    box.classList.toggle("above", isAbove);
    box.classList.toggle("found", this.matches[call.name] === true);
    if (this.picture.base) {
      const change = this.change(call, other);
      shaded(box, Math.sqrt(Math.abs(change) / FULL_CHANGE)).classList.add(change > 0 ? "more" : "less");
    } else if (module) {
      box.style.setProperty("--hue", String(hue(name, module)));
    } else {
      box.classList.add("plain");
    }
    return box;
  }

  /**
   * @param {Call} call
   * @param {Call | undefined} other
   */
  change(call, other) {
    return call.total / this.picture.root.total - (other?.total ?? 0) / (this.picture.base?.total || 1);
  }

  /** @param {Drawn} drawn */
  describe({ call, other }) {
    const [name, module] = data.functions[call.name] ?? ["all", ""];
    const facts = [`${percent(call.total / this.picture.root.total)} (${this.picture.amount(call.total)})`];
    if (call.own > 0) facts.push(`${percent(call.own / this.picture.root.total)} its own`);
    if (this.picture.base) facts.push(`${points(this.change(call, other))} points`);
    byId("detail").textContent = `${name}${module ? ` in ${module}` : ""}: ${facts.join(", ")}`;
  }

  /** @param {Drawn} drawn */
  select(drawn) {
    this.element.querySelector(".current")?.classList.remove("current");
    drawn.element.classList.add("current");
    this.current = drawn.call;
    this.describe(drawn);
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const index = this.drawn.findIndex(({ call }) => call === this.current);
    /** @param {number} step */
    const beside = (step) => (this.drawn[index + step]?.depth === this.drawn[index].depth ? this.drawn[index + step] : undefined);
    /** @type {Record<string, () => Drawn | undefined>} */
    const moves = {
      ArrowUp: () => this.drawn.find(({ call }) => call === this.current.parent),
      ArrowDown: () => this.drawn.find(({ call }) => call.parent === this.current),
      ArrowLeft: () => beside(-1),
      ArrowRight: () => beside(1),
    };
    if (event.key === "Enter") this.zoom(this.current);
    else if (event.key === "Escape") this.zoom(this.picture.root);
    else if (Object.hasOwn(moves, event.key)) {
      const next = moves[event.key]() ?? this.drawn[index];
      this.select(next);
      next.element.scrollIntoView({ block: "nearest" });
    } else return;
    event.preventDefault();
  }
}

/**
 * The kernel is blue, scripts are green, and each other module has a warm hue of its own.
 * @param {string} name
 * @param {string} module
 */
function hue(name, module) {
  /** @param {string} text */
  const hash = (text) => [...text].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 9973, 7);
  const base = module === "[kernel]" ? 200 : module === "[jit]" ? 125 : 8 + 12 * (hash(module) % 4);
  return base + (hash(name) % 10);
}

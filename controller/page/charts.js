// Charts over time: their shapes, their axis, and what the pointer does on them.

/** The pointer must move this far for a click to become a drag. */
const MIN_DRAG_PIXELS = 4;

/**
 * Makes a drawing that is stretched to its box. It is `width` steps wide and 100 high.
 * @param {number} width
 * @param {string} description
 * @param {Record<string, string>[]} paths The attributes of each path.
 */
function makeDrawing(width, description, paths) {
  /** @type {(tag: string, attributes: Record<string, string>) => SVGElement} */
  const makeShape = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const svg = makeShape("svg", {
    viewBox: `0 0 ${width} 100`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": printable(description),
  });
  svg.append(...paths.map((path) => makeShape("path", path)));
  return svg;
}

/**
 * Makes a step chart from 0 up, which has gaps where a value is null.
 * @param {(number | null)[]} values
 * @param {string} description
 * @param {{width?: number, top?: number}} scale The width in steps, and the value at the top.
 */
function makeChart(values, description, { width = values.length, top = maxOf(values) } = {}) {
  let [area, edge] = ["M0 100", ""];
  for (const [step, value] of values.entries()) {
    const y = (99 - (93 * (value ?? 0)) / (top || 1)).toFixed(1);
    area += `V${value === null ? 100 : y}H${step + 1}`;
    if (value === null) continue;
    edge += `${step > 0 && values[step - 1] !== null ? "L" : "M"}${step} ${y}H${step + 1}`;
  }
  return makeDrawing(width, description, [
    { class: "area", d: `${area}V100` },
    { class: "edge", d: edge },
  ]);
}

/**
 * Returns how many steps wide a window is. Its last step can be a part of one.
 * @param {PageWindow} pageWindow
 */
function widthInSteps({ duration_ns, steps }) {
  return (duration_ns || 1) / steps.length_ns;
}

/**
 * Makes a time axis with round times.
 * @param {PageWindow} pageWindow
 * @param {number} maxTicks
 */
function makeAxis(pageWindow, maxTicks) {
  const [startNs, lengthNs] = [timeOfStep(pageWindow, 0), pageWindow.duration_ns || 1];
  const power = 10 ** Math.floor(Math.log10(lengthNs / maxTicks));
  const tickNs = power * ([1, 2, 5].find((factor) => factor * power >= lengthNs / maxTicks) ?? 10);
  const axis = makeElement("div", "axis");
  for (let tick = 0; tick <= maxTicks; tick++) {
    const timeNs = (Math.ceil(startNs / tickNs) + tick) * tickNs;
    const position = (timeNs - startNs) / lengthNs;
    // A label stands to the right of its tick, so one at the very end would not fit.
    if (position > 1 - 0.7 / maxTicks) break;
    const label = makeElement("span", "", timeNs ? formatSeconds(timeNs, tickNs) : "0");
    axis.appendChild(label).style.left = `${100 * position}%`;
  }
  return axis;
}

/**
 * Returns where the pointer is on an element, from 0 at its left edge to 1 at its right.
 * @param {MouseEvent} event
 * @param {HTMLElement} element
 */
function positionOf({ clientX }, element) {
  const { left, width } = element.getBoundingClientRect();
  return Math.min(1, Math.max(0, (clientX - left) / width));
}

/**
 * Shades all charts outside a stretch.
 * @param {PageWindow} pageWindow
 * @param {Stretch | null} stretch
 */
function markStretch(pageWindow, stretch) {
  const [{ style }, width] = [byId("over-time"), widthInSteps(pageWindow)];
  style.setProperty("--from", `${(100 * (stretch?.first ?? 0)) / width}%`);
  style.setProperty("--to", `${100 * Math.min(1, (stretch?.end ?? width) / width)}%`);
  byId("over-time").classList.toggle("has-stretch", stretch !== null);
}

/**
 * Wraps a drawing of a window's steps. Hovering describes a step, and dragging chooses a stretch.
 * @param {PageWindow} pageWindow
 * @param {Content[]} drawing
 * @param {(step: number) => Content[]} describe
 */
function makeTimePlot(pageWindow, drawing, describe) {
  const plot = makeElement("div", "plot", ...drawing);
  for (const { at_ns } of pageWindow.changes) {
    const position = (at_ns - timeOfStep(pageWindow, 0)) / (pageWindow.duration_ns || 1);
    plot.appendChild(makeElement("i", "change")).style.left = `${100 * position}%`;
  }
  const { count, length_ns } = pageWindow.steps;
  const stepAt = (/** @type {MouseEvent} */ event) =>
    Math.min(count - 1, Math.floor(positionOf(event, plot) * widthInSteps(pageWindow)));
  /** @type {PointerEvent | null} */
  let pressed = null;
  const draggedTo = (/** @type {MouseEvent} */ event) => {
    if (!pressed || Math.abs(event.clientX - pressed.clientX) < MIN_DRAG_PIXELS) return null;
    const steps = [stepAt(pressed), stepAt(event)];
    return { first: Math.min(...steps), end: Math.max(...steps) + 1 };
  };
  const hover = (/** @type {PointerEvent} */ event) => {
    const [dragged, step] = [draggedTo(event), stepAt(event)];
    const edges = dragged ? [dragged.first, dragged.end] : [step, step + 1];
    const times = edges.map((edge) => formatSeconds(timeOfStep(pageWindow, edge), length_ns)).join(" to ");
    if (dragged) markStretch(pageWindow, dragged);
    byId("over-time").style.setProperty("--cursor", `${100 * positionOf(event, plot)}%`);
    showTip(event, [makeElement("b", "", times), ...(dragged ? [] : describe(step))]);
  };
  plot.addEventListener("pointermove", hover);
  plot.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    pressed = event;
    plot.setPointerCapture(event.pointerId);
    hover(event);
  });
  plot.addEventListener("pointerup", (event) => {
    const dragged = draggedTo(event);
    // A tap is how a finger hovers, so only a mouse's click gives up the stretch.
    if (dragged || (pressed && event.pointerType === "mouse")) chooseStretch(pageWindow, dragged);
  });
  plot.addEventListener("lostpointercapture", () => {
    pressed = null;
    markStretch(pageWindow, resolveView().stretch);
  });
  plot.addEventListener("pointerleave", (event) => {
    byId("over-time").style.removeProperty("--cursor");
    if (event.pointerType === "mouse") hideTip();
  });
  return plot;
}

// The page's data, and helpers that make elements.
//
// Names come from jobs and may hold markup, so they only ever become text nodes.

const data = /** @type {PageData} */ (JSON.parse(byId("data").textContent ?? ""));

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
function inputById(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/**
 * Escapes the characters that would be invisible, break the line, or reverse its direction.
 * @param {string} text
 */
function printable(text) {
  return text.replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, (character) =>
    character === "\n" ? "\\n" : `\\u{${character.charCodeAt(0).toString(16)}}`,
  );
}

/**
 * Replaces what an element holds.
 * @param {HTMLElement} element
 * @param {...Content} children
 */
function fill(element, ...children) {
  element.replaceChildren(...children.map((child) => (typeof child === "string" ? printable(child) : child)));
  return element;
}

/**
 * @param {string} tag
 * @param {string} className
 * @param {...Content} children
 */
function makeElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  return fill(element, ...children);
}

/**
 * @param {string} className
 * @param {() => void} action
 * @param {...Content} children
 */
function makeButton(className, action, ...children) {
  const button = makeElement("button", className, ...children);
  button.addEventListener("click", action);
  return button;
}

/**
 * Splits one of the terminal's sentences, so that what it has in backticks is set as code.
 * @param {string} sentence
 */
function withCode(sentence) {
  return sentence.split(/`([^`]+)`/).map((part, index) => (index % 2 ? makeElement("code", "", part) : part));
}

/** @param {...Content} children */
function makeNameCell(...children) {
  return makeElement("td", "text", ...children);
}

/**
 * @param {string} className
 * @param {(HTMLElement | string)[]} cells
 */
function makeRow(className, cells) {
  const elements = cells.map((cell) => (typeof cell === "string" ? makeElement("td", "", cell) : cell));
  return makeElement("tr", className, ...elements);
}

/**
 * @param {string[]} names The headings of the columns of names, which come first.
 * @param {Content[]} numbers The headings of the columns of numbers.
 * @param {HTMLElement[]} rows
 */
function makeTable(names, numbers, rows) {
  const cells = [
    ...names.map((text) => makeElement("th", "text", text)),
    ...numbers.map((text) => makeElement("th", "", text)),
  ];
  const heading = makeElement("thead", "", makeRow("", cells));
  return makeElement("div", "scroll", makeElement("table", "", heading, makeElement("tbody", "", ...rows)));
}

/**
 * Makes a button that shows these elements, which are hidden until then.
 * @param {HTMLElement[]} elements
 * @param {string} noun
 */
function makeShowMore(elements, noun) {
  for (const element of elements) element.classList.add("beyond");
  const show = () => {
    for (const element of elements) element.classList.remove("beyond");
    button.remove();
  };
  const button = makeButton("link show-more", show, `Show ${elements.length} more ${noun}`);
  return elements.length ? button : "";
}

/**
 * Returns the largest value, or 0. `Math.max(...values)` would fail for a very long array.
 * @param {(number | null)[]} values
 */
function maxOf(values) {
  let maximum = 0;
  for (const value of values) maximum = Math.max(maximum, value ?? 0);
  return maximum;
}

/** @param {Iterable<number>} values */
function sumOf(values) {
  let sum = 0;
  for (const value of values) sum += value;
  return sum;
}

/**
 * @template Key
 * @param {Map<Key, number>} sums
 * @param {Key} key
 * @param {number} amount
 */
function addTo(sums, key, amount) {
  if (amount) sums.set(key, (sums.get(key) ?? 0) + amount);
}

/**
 * Sets the length of the element's bar, or the strength of its colour, to a share from 0 to 1.
 * @param {HTMLElement} element
 * @param {number} share
 */
function shade(element, share) {
  element.style.setProperty("--strength", `${100 * Math.min(1, share || 0)}%`);
  return element;
}

/** Where the page was scrolled to when the tip was shown. */
let scrollAtTip = [0, 0];

/**
 * Shows some lines beside the pointer, on the side that has room for them.
 * @param {MouseEvent} event
 * @param {Content[]} lines
 */
function showTip({ clientX, clientY }, lines) {
  const tip = fill(byId("tip"), ...lines.filter(Boolean).map((line) => makeElement("p", "", line)));
  tip.hidden = false;
  scrollAtTip = [scrollX, scrollY];
  const left = Math.min(clientX + 12, document.documentElement.clientWidth - tip.offsetWidth - 6);
  const fitsBelow = clientY + tip.offsetHeight + 24 < innerHeight;
  const top = fitsBelow ? clientY + 18 : clientY - tip.offsetHeight - 10;
  tip.style.translate = `${Math.round(Math.max(6, left))}px ${Math.round(Math.max(0, top))}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}

/** A browser tells of a scroll only at its next frame, so the tip may be newer than the scroll. */
function hideTipIfScrolled() {
  if (scrollX !== scrollAtTip[0] || scrollY !== scrollAtTip[1]) hideTip();
}

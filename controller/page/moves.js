// Matches the Python functions of two windows whose source was edited, or was checked out elsewhere, in between.
// It follows `analysis/diff/moved_functions.rs`, which explains the rules.

/**
 * Orders texts by their characters, as Rust does, and not by a language's rules.
 * @param {string} a
 * @param {string} b
 */
function compareTexts(a, b) {
  return Number(a > b) - Number(a < b);
}

/**
 * Returns what is left of two paths without the components at their ends that they have in common.
 * @param {string} one
 * @param {string} other
 */
function differingDirectories(one, other) {
  const [a, b] = [one, other].map((path) => path.split(/(?<=\/)/));
  while (a.length && a.at(-1) === b.at(-1)) {
    a.pop();
    b.pop();
  }
  return [a.join(""), b.join("")];
}

/**
 * Returns the file of B that each file of A has become in another checkout.
 * @param {string[][]} files The sorted files of A and of B.
 */
function findMovedFiles([inA, inB]) {
  const common = inA.filter((file) => inB.includes(file));
  const hasCommonFile = (/** @type {string} */ directory) =>
    directory !== "" && common.some((file) => file.startsWith(directory));
  const added = inB.filter((file) => !common.includes(file));
  /** @type {Map<string, string>} */
  const moved = new Map();
  for (const old of inA.filter((file) => !common.includes(file))) {
    const namesakes = added.filter((file) => file.split("/").at(-1) === old.split("/").at(-1));
    const distanceOf = (/** @type {string} */ file) => differingDirectories(old, file)[0].length;
    const [nearest] = namesakes.sort((a, b) => distanceOf(a) - distanceOf(b));
    if (nearest && !differingDirectories(old, nearest).some(hasCommonFile)) moved.set(old, nearest);
  }
  return moved;
}

/**
 * Returns the script function of B that each moved one stands for, and a warning for each moved directory.
 * @param {number[][]} scripts The Python functions of A and of B.
 */
function findMoves(scripts) {
  const fileOf = (/** @type {number} */ script) => data.scripts[script].file ?? "";
  const lineOf = (/** @type {number} */ script) => data.scripts[script].line ?? -1;
  const movedFiles = findMovedFiles(scripts.map((side) => [...new Set(side.map(fileOf))].sort()));
  const inB = new Set(scripts[1]);
  const unmoved = new Set(scripts[0].filter((script) => inB.has(script)));
  /** @type {Map<string, number>} */
  const lastUnmovedLines = new Map();
  for (const script of unmoved) {
    lastUnmovedLines.set(
      fileOf(script),
      Math.max(lineOf(script), lastUnmovedLines.get(fileOf(script)) ?? -1),
    );
  }
  /** @type {Map<string, number[][]>} */
  const groups = new Map();
  for (const [side, all] of scripts.entries()) {
    for (const script of all.toSorted(
      (a, b) => compareTexts(fileOf(a), fileOf(b)) || lineOf(a) - lineOf(b),
    )) {
      const [file, line] = [fileOf(script), lineOf(script)];
      if (unmoved.has(script) || (line >= 0 && line <= (lastUnmovedLines.get(file) ?? -1))) continue;
      const key = JSON.stringify([data.scripts[script].name, movedFiles.get(file) ?? file]);
      const group = groups.get(key) ?? [[], []];
      groups.set(key, group);
      group[side].push(script);
    }
  }
  /** @type {Map<number, number>} */
  const functions = new Map();
  const warnings = new Set();
  for (const [a, b] of groups.values()) {
    if (!a.length || !b.length) continue;
    if (fileOf(a[0]) !== fileOf(b[0])) {
      const [from, to] = differingDirectories(fileOf(a[0]), fileOf(b[0])).map(
        (directory) => directory || "./",
      );
      warnings.add(`Python's files in ${from} of A are compared with their namesakes in ${to} of B`);
    }
    if (a.length === b.length) for (const [index, script] of a.entries()) functions.set(script, b[index]);
    else for (const script of [...a, ...b]) functions.set(script, b[0]);
  }
  return { functions, warnings: [...warnings].sort().slice(0, 5) };
}

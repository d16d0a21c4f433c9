/** What `controller/src/output/html` puts into the page. */
interface Data {
  windows: Measured[];
  /** Each one's name and module. */
  functions: [string, string][];
  diff: { functions: Shift[]; warnings: string[] } | null;
}

interface Measured {
  index: number;
  session: string;
  label: string | null;
  start_unix_ns: number | null;
  duration_ns: number | null;
  complete: boolean;
  trigger: string | null;
  filter: string | null;
  headline: string[];
  counters: Record<string, Counter>;
  metrics: Record<string, number | null>;
  metric_margins: Record<string, number>;
  script_functions: ScriptFunction[];
  samples: { count: number; filtered: number; lost: number; status: string; event?: string; why?: string };
  warnings: string[];
  tree: Flat;
  blocked: Flat;
  curves: Record<string, Curve>;
  threads: { name: string; tid: number; process: string; samples: number }[];
  regions: Region[];
  regions_left_out: number;
  heat: Heat | null;
}

interface Counter {
  status: string;
  value: number | null;
  unit?: string;
  user_only?: boolean;
  /** The step that the value moves in. */
  resolution?: number;
}

interface ScriptFunction {
  name: string;
  file: string | null;
  symbol: string;
  self_share: number;
  total_share: number;
}

interface Curve {
  /** Whether the values are levels, such as of memory, and not rates. */
  held: boolean;
  /** About how far off the counter's total can be. */
  margin: number;
  /** For equal steps of the window; null where nothing was read. */
  values: (number | null)[];
}

/** A call tree, with an element in each array for each frame. */
interface Flat {
  /** An earlier frame, or -1. */
  parent: number[];
  name: number[];
  own: number[];
  /** The weight of callees that were too small to keep. */
  folded: number[];
  /** Functions, and their own weight in the frames that were too small to keep. */
  strays: [number, number][];
}

interface Region {
  name: string;
  depth: number;
  calls: number;
  wall_ns: number;
  self_wall_ns: number;
  counters: Record<string, Counter>;
}

interface Heat {
  ranks: number[];
  hosts: string[];
  /** A value is null for a rank that was not sampled, or that the filter left out. */
  rows: { name: string; unit: string; resolution?: number | null; values: (number | null)[] }[];
}

interface Shift {
  name: string;
  script: boolean;
  share_a: number;
  share_b: number;
  change: number;
  interval: [number, number];
  significant: boolean;
}

/** A function at one place in a call tree. */
interface Call {
  /** Its place in `Data.functions`, or -1 for the root. */
  name: number;
  parent: Call | null;
  total: number;
  own: number;
  /** The frames that its children are made from. */
  frames: number[];
  children: Map<number, Call> | null;
}

interface Picture {
  tree: Tree;
  /** The tree to compare with. */
  base: Tree | null;
  amount(weight: number): string;
  /** How many samples its shares rest on. */
  samples: number;
}

/** What `controller/src/page` puts into the page. */
interface Data {
  windows: Measured[];
  /** Each one's name and module. */
  functions: [string, string][];
  diff: { functions: Shift[]; counters: Record<string, Change>; warnings: string[] } | null;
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
  samples: { count: number };
  warnings: string[];
  tree: Flat;
  blocked: Flat;
  curves: Record<string, { held: boolean; values: number[] }>;
  regions: Region[];
  regions_left_out: number;
  heat: Heat | null;
}

interface Counter {
  status: string;
  value: number | null;
  unit?: string;
}

interface Flat {
  parent: number[];
  name: number[];
  own: number[];
  /** The weight of frames that were too small to keep, and are in their callers' own. */
  folded: number;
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
  rows: { name: string; unit: string; values: number[] }[];
}

interface Shift {
  name: string;
  share_a: number;
  share_b: number;
  change: number;
  interval: [number, number];
  significant: boolean;
}

interface Change {
  rate_a: number | null;
  rate_b: number | null;
  ratio: number | null;
}

/** A function at one place in a call tree. */
interface Call {
  /** Its place in `Data.functions`, or -1 for the root. */
  name: number;
  parent: Call | null;
  total: number;
  own: number;
  /** In an inverted tree, the calls that have yet to be followed to their callers. */
  pending: [Call, number][];
  children: Map<number, Call>;
}

interface Picture {
  root: Call;
  /** The tree to compare with. */
  base: Call | null;
  amount(weight: number): string;
}

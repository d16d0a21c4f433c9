/** The data that `controller/src/output/html/data.rs` embeds in the page, as far as the scripts use it. */
interface PageData {
  windows: PageWindow[];
  /** The name and the module of each function that the trees refer to. */
  functions: [string, string][];
  diff: { functions: FunctionChange[]; gpu?: GpuChanges; warnings: string[] } | null;
}

interface PageWindow {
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
  scaled_metrics?: string[];
  script_functions: ScriptFunction[];
  script_lines: ScriptLine[];
  samples: Samples;
  warnings: string[];
  tree: FlatTree;
  /** The same samples with only their script frames. */
  script_tree?: FlatTree;
  /** Whether the job is mostly Python. */
  python: boolean;
  blocked: FlatTree;
  /** What the trees are weighted by, unless that is samples. */
  weighted_by?: string;
  gpu?: Gpu;
  curves: Record<string, Curve>;
  threads: { name: string; tid: number; process: string; samples: number; share: number }[];
  regions: Region[];
  regions_left_out: number;
  heat: HeatMap | null;
}

interface Gpu {
  devices: GpuDevice[];
  kernels: {
    name: string;
    calls: number;
    time_ns: number;
    regions: { path: string }[];
    launched_from: GpuPlace[];
  }[];
  copies: { kind: string; calls: number; bytes: number; time_ns: number }[];
  calls: { name: string; calls: number; time_ns: number }[];
  waits: (GpuPlace & { call: string | null; region: string | null; calls: number; bytes: number })[];
}

interface GpuDevice {
  name: string;
  index: number;
  host: string;
  ranks: number[];
  compute_ns: number;
  communication_ns: number;
  copy_ns: number;
  idle_ns: number;
  unseen_ns: number;
  queued_ns: number;
  idle_in: (GpuPlace & { blocked: boolean; call: string | null; region: string | null })[];
}

/** The job's own code that some time belongs to. */
interface GpuPlace {
  function: string;
  file: string | null;
  line: number | null;
  time_ns: number;
}

interface GpuChanges {
  shares: Record<string, { a: number; b: number }>;
  kernels: { name: string; share_a: number; share_b: number }[];
}

interface Samples {
  count: number;
  filtered: number;
  lost: number;
  status: string;
  event?: string;
  why?: string;
  /** The sampling rates, if they differ. A clock's weights are then nanoseconds. */
  frequencies?: number[];
}

interface Counter {
  status: string;
  value: number | null;
  unit?: string;
  user_only?: boolean;
  /** The step in which the value moves. */
  resolution?: number;
}

interface ScriptFunction {
  name: string;
  file: string | null;
  symbol: string;
  self_share: number;
  total_share: number;
}

interface ScriptLine {
  file: string;
  line: number;
  function: string;
  self_share: number;
  total_share: number;
}

interface Curve {
  /** Whether the values are levels, such as of memory, and not rates. */
  held: boolean;
  /** The approximate error of the counter's total. */
  margin: number;
  /** A value for each equal step of the window. It is null where nothing was read. */
  values: (number | null)[];
}

/** A call tree as parallel arrays. All arrays but `strays` have an element for each frame. */
interface FlatTree {
  /** The index of the calling frame, which comes earlier, or -1. */
  parent: number[];
  /** The function's index in `PageData.functions`. */
  name: number[];
  /** The weight of the stacks that end in the frame. */
  own: number[];
  /** The weight of the frame's callees that were pruned for being too small. */
  folded: number[];
  /** Pairs of a function and its own weight in all the frames that were pruned. */
  strays: [number, number][];
}

interface Region {
  name: string;
  depth: number;
  calls: number;
  wall_ns: number;
  self_wall_ns: number;
  ipc: number | null;
  ipc_status: string;
  counters: Record<string, Counter>;
}

interface HeatMap {
  ranks: number[];
  hosts: string[];
  /** A value is null for a rank that was not sampled, or that the filter left out. */
  rows: { name: string; unit: string; resolution?: number | null; values: (number | null)[] }[];
}

interface FunctionChange {
  name: string;
  script: boolean;
  share_a: number;
  share_b: number;
  change: number;
  interval: [number, number];
  significant: boolean;
}

/** A node of a drawn tree: one function under one chain of callers, or of callees if it is inverted. */
interface Call {
  /** The function's index in `PageData.functions`, or -1 for the root. */
  name: number;
  parent: Call | null;
  total: number;
  own: number;
  /** The frames that its children are made from. */
  frames: number[];
  children: Map<number, Call> | null;
}

/** What the flame graph shows. */
interface FlameView {
  tree: Tree;
  /** The tree to compare with. */
  base: Tree | null;
  formatWeight(weight: number): string;
  /** The number of samples that the shares are based on. */
  samples: number;
}

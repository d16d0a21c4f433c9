/** The data that `controller/src/output/html/data.rs` embeds in the page, as far as the scripts use it. */
interface PageData {
  /** The windows that the page has in full. A long recording has more, which only `overview` tells of. */
  windows: PageWindow[];
  overview?: Overview | null;
  /** The recording's path as a word of a shell, if `overview` has more windows than the page. */
  recording?: string;
  functions: PageFunction[];
  scripts: { name: string; file: string | null; line: number | null }[];
  diff: Diff | null;
  false_alarm_rate: number;
  top: number;
  wants_regions: boolean;
}

/** An amount for each step of a window's time, which `steps.js` reads. */
type ByStep = string;

interface PageFunction {
  name: string;
  module: string;
  /** A shorter name. */
  label?: string;
  /** The index in `PageData.scripts` of the script function that it is a version of. */
  script?: number;
  python?: "read" | "unread";
}

interface PageWindow {
  index: number;
  session: string;
  label: string | null;
  /** The numbers of the windows that `--merge` has read as this one. */
  merged?: number[] | null;
  /** The part of the recorded window that `--from` and `--to` have chosen. */
  stretch?: { from_ns: number; to_ns: number } | null;
  start_unix_ns: number | null;
  duration_ns: number | null;
  complete: boolean;
  trigger: string | null;
  filter: string | null;
  headline: string[];
  /** The moments at which the job began to do something else. */
  changes: { at_ns: number }[];
  counters: Record<string, Counter>;
  metrics: Record<string, number | null>;
  metric_margins: Record<string, number>;
  scaled_metrics?: string[];
  samples: Samples;
  warnings: string[];
  steps: { count: number; length_ns: number };
  samples_by_step: ByStep;
  tree: FlatTree;
  /** The same samples with only their script frames. */
  script_tree?: FlatTree;
  /** Whether the job is mostly Python. */
  python: boolean;
  blocked: FlatTree;
  /** What the trees are weighted by, unless that is samples. */
  weighted_by?: string;
  /** The function that `-f` names. */
  function?: number;
  gpu?: Gpu;
  curves: Record<string, Curve>;
  time_line: { lanes: Lane[]; left_out: number; calls_left_out: number };
  tables: Table[];
  regions: Region[];
  regions_left_out: number;
  heat: HeatMap | null;
  /** These are there if the page has several windows. */
  figures?: Record<string, Figure>;
  gpu_shares?: Record<string, Record<string, number>>;
  diff_inputs?: DiffInputs;
}

interface Overview {
  windows: WindowBrief[];
  trends: Trend[];
}

interface WindowBrief {
  window: number;
  label: string | null;
  start_unix_ns: number | null;
  complete: boolean;
}

interface Trend {
  name: string;
  kind: "counter" | "metric" | "function";
  unit: string;
  is_rate: boolean;
  /** There is one for each of `Overview.windows`. */
  values: (number | null)[];
  change: { window: number; back_at: number | null; before: number; after: number } | null;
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

interface Samples {
  count: number;
  filtered: number;
  lost: number;
  status: string;
  event?: string;
  user_only?: boolean;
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

interface Curve {
  /** Whether the values are levels, such as of memory, and not rates. */
  held: boolean;
  /** The approximate error of the counter's total. */
  margin: number;
  /** A value for each equal step of the window. It is null where nothing was read. */
  values: (number | null)[];
}

interface Lane {
  kind: "thread" | "region" | "gpu";
  title: string;
  detail: string;
  /** Each state, region or kernel, with the percentage of each step that it has taken. */
  parts: [string, ByStep][];
}

interface Table {
  id: string;
  title: string;
  note: string;
  headings: string[];
  columns: Column[];
  rows: TableRow[];
  /** What the shares are of. */
  whole: ByStep;
  left_out: number;
}

interface Column {
  heading: string;
  format: "share" | "count" | "time" | "ticks";
  /** Whether it can be shown for a stretch. */
  is_timed: boolean;
}

interface TableRow {
  function?: number;
  label?: string;
  remark?: string;
  texts: string[];
  amounts: (ByStep | null)[];
}

/** A call tree as parallel arrays. All arrays but the last two have an element for each frame. */
interface FlatTree {
  /** The index of the calling frame, which comes earlier, or -1. */
  parent: number[];
  /** The function's index in `PageData.functions`. */
  name: number[];
  /** This is 1 if the function is inlined into its parent. */
  inlined: number[];
  /** The weight of the stacks that end in the frame. */
  own: ByStep[];
  /** Pairs of a frame and the weight of its callees that were pruned for being too small. */
  folded: [number, ByStep][];
  /** Pairs of a function and the weight of its machine code in all the frames that were pruned. */
  strays: [number, ByStep][];
}

interface Region {
  name: string;
  depth: number;
  is_top: boolean;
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
  rows: {
    name: string;
    function?: number;
    unit: string;
    resolution?: number | null;
    values: (number | null)[];
  }[];
}

/** A metric, a counter's rate, or a level, as a diff compares it. */
interface Figure {
  value: number;
  margin: number;
  unit: string;
  is_rate: boolean;
  /** The margin of chance by the scatter between merged windows, and whether the change exceeds it. */
  chance?: [number, boolean];
}

interface DiffInputs {
  /** A function, its script function, and its weight in each time slice. */
  weights: [number, number | null, ByStep][];
  totals: ByStep;
  effective_samples: number;
  /** These lack the letter that they begin with. */
  warnings: string[];
  python_scripts: number[];
  tells_of_python: boolean;
  runs_cpython: boolean;
  unread_python_share: number | null;
}

interface Diff {
  /** The largest change comes first. */
  functions: FunctionChange[];
  warnings: string[];
}

interface FunctionChange {
  function: number;
  is_script: boolean;
  /** The shares in A and in B. */
  shares: number[];
  margin: number;
}

// The rest are the scripts' own types.

type Content = Node | string;

/** All that the user has chosen, as the address has it. An empty text means no, or none. */
interface View {
  window: string;
  against: string;
  /** The stretch, in seconds. */
  from: string;
  to: string;
  /** The full name of the function that is marked. */
  function: string;
  search: string;
  /** The paths that are zoomed in on, from the outermost function and from the innermost. */
  zoom: string;
  leaf: string;
  invert: string;
  native: string;
  blocked: string;
  /** A word such as `hottest.1` for each table that is sorted by a column. */
  sort: string;
  theme: string;
}

/** The steps from `first` up to but not including `end`. */
interface Stretch {
  first: number;
  end: number;
}

/** What the view stands for, which each panel is drawn from. */
interface Shown {
  pageWindow: PageWindow;
  /** The window that it is compared with. */
  other?: PageWindow;
  diff?: Diff;
  stretch: Stretch | null;
}

/** The weights of a `FlatTree` in some stretch. */
interface Weights {
  own: Float64Array;
  folded: Float64Array;
  strays: Map<number, number>;
}

/** A node of a drawn tree: one function under one chain of callers, or of callees if it is inverted. */
interface Call {
  /** The function's index in `PageData.functions`, or -1 for the root. */
  name: number;
  isInlined: boolean;
  parent: Call | null;
  total: number;
  /** The weight of its own code, with what is inlined into it. It is 0 in an inverted tree. */
  self: number;
  /** The frames that its children are made from. */
  frames: number[];
  children?: Map<number, Call>;
}

/** A box of the flame graph. */
interface Box {
  call: Call;
  /** The same call in the tree that the graph is compared with. */
  baseCall: Call | undefined;
  depth: number;
  /** A share of the graph's width. */
  left: number;
  /** The number of frames that the box stands for, if they are folded away above a zoomed box. */
  hidden?: number;
}

/** What the flame graph shows. */
interface FlameView {
  tree: Tree;
  rootName: string;
  zoomed: Call;
  /** The weight that shares are of. */
  whole: number;
  /** The tree to compare with, and its weight. */
  base: Tree | null;
  baseWhole: number;
  /** The diff's change of each function. The sign is -1 if the shown window is A. */
  changes: { sign: number; of(index: number): FunctionChange | undefined } | null;
  /** Whether each function is marked. */
  matches: boolean[];
  formatWeight(weight: number): string;
  /** The number of samples that the shares are based on. */
  samples: number;
}

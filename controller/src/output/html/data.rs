//! The JSON that is embedded in the page. Its lists are limited, so that a large job makes a usable page.

use std::cmp::Reverse;

use perftap_common::process::Tid;
use serde::Serialize;

use super::curves::Curve;
use super::flame_tree::{FlatTree, FunctionTable};
use super::heat_map::HeatMap;
use crate::analysis::diff::Diff;
use crate::analysis::{RegionSummary, TimeKind, Window};
use crate::output::json::{
    ByName, CounterJson, CountersJson, DiffJson, GpuJson, IpcJson, ScriptFunctionJson, ScriptLineJson,
    WindowSummaryJson,
};
use crate::output::text::{gpu, ranks, regions};

/// The number of frames that the flame graphs of all windows share. Past it, the smallest frames are
/// counted in their callers.
const MAX_FRAMES: usize = 120_000;

/// A flame graph may have this many frames, however many windows there are.
const MIN_FRAMES_PER_WINDOW: usize = 300;

const MAX_REGIONS: usize = 500;
const MAX_THREADS: usize = 10;
const MAX_SCRIPT_FUNCTIONS: usize = 10;
const MAX_SCRIPT_LINES: usize = 10;
const MAX_GPU_ROWS: usize = 10;

/// The number of functions that a diff shows although their change could be chance.
const MAX_INSIGNIFICANT: usize = 3;

#[derive(Serialize)]
pub struct PageData<'a> {
    windows: Vec<PageWindow<'a>>,
    /// The name and the module of each function that the trees refer to.
    functions: Vec<[&'a str; 2]>,
    diff: Option<DiffJson<'a>>,
}

impl<'a> PageData<'a> {
    pub fn new(windows: &'a [Window], diff: Option<&'a Diff<'_>>) -> Self {
        let mut functions = FunctionTable::default();
        let max_frames = (MAX_FRAMES / windows.len().max(1)).max(MIN_FRAMES_PER_WINDOW);
        let windows =
            windows.iter().map(|window| PageWindow::new(window, &mut functions, max_frames)).collect();
        Self { windows, functions: functions.names_and_modules(), diff: diff.map(shortened_diff) }
    }
}

/// Returns the diff with all significant changes, but only the largest of the others.
fn shortened_diff<'a>(diff: &'a Diff<'_>) -> DiffJson<'a> {
    let mut json = DiffJson::of(diff);
    let mut insignificant_seen = 0;
    json.functions.retain(|change| {
        insignificant_seen += usize::from(!change.significant);
        change.significant || insignificant_seen <= MAX_INSIGNIFICANT
    });
    if let Some(gpu) = &mut json.gpu {
        gpu.kernels.truncate(MAX_GPU_ROWS);
    }
    json
}

#[derive(Serialize)]
struct PageWindow<'a> {
    #[serde(flatten)]
    summary: WindowSummaryJson<'a>,
    session: &'a str,
    /// The sentences about the window's ranks.
    headline: Vec<String>,
    /// The call tree of the samples.
    tree: FlatTree,
    /// The same with only the script frames, if the window has Python's and the user has not chosen frames.
    #[serde(skip_serializing_if = "Option::is_none")]
    script_tree: Option<FlatTree>,
    /// Whether the page begins with `script_tree`.
    python: bool,
    /// The call tree of the time in which threads were blocked.
    blocked: FlatTree,
    /// What the trees are weighted by, unless that is samples.
    #[serde(skip_serializing_if = "Option::is_none")]
    weighted_by: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu: Option<GpuJson<'a>>,
    curves: ByName<Curve>,
    script_functions: Vec<ScriptFunctionJson<'a>>,
    script_lines: Vec<ScriptLineJson<'a>>,
    threads: Vec<PageThread<'a>>,
    regions: Vec<PageRegion<'a>>,
    regions_left_out: usize,
    heat: Option<HeatMap<'a>>,
}

impl<'a> PageWindow<'a> {
    fn new(window: &'a Window, functions: &mut FunctionTable<'a>, max_frames: usize) -> Self {
        let mut script_functions = ScriptFunctionJson::all(&window.profile);
        script_functions.truncate(MAX_SCRIPT_FUNCTIONS);
        let mut script_lines = ScriptLineJson::all(&window.profile);
        script_lines.truncate(MAX_SCRIPT_LINES);
        Self {
            summary: WindowSummaryJson::of(window),
            session: &window.session,
            headline: [gpu::headlines(window), ranks::headlines(window)].concat(),
            tree: FlatTree::new(&window.profile, functions, max_frames),
            script_tree: window
                .script_profile
                .as_ref()
                .map(|profile| FlatTree::new(profile, functions, max_frames / 2)),
            python: window.is_python_job,
            blocked: FlatTree::new(&window.blocked, functions, max_frames / 4),
            weighted_by: window.time_kind().map(TimeKind::describe),
            gpu: GpuJson::of(window, Some(MAX_GPU_ROWS)),
            curves: Curve::all(window),
            script_functions,
            script_lines,
            threads: PageThread::busiest(window),
            regions: regions::longest(window, MAX_REGIONS).map(PageRegion::of).collect(),
            regions_left_out: window.regions.len().saturating_sub(MAX_REGIONS),
            heat: HeatMap::of(window),
        }
    }
}

#[derive(Serialize)]
struct PageThread<'a> {
    name: &'a str,
    tid: Tid,
    process: String,
    samples: u64,
    /// The share of the window's weight, which does not follow from the samples if the rates differ.
    share: f64,
}

impl<'a> PageThread<'a> {
    /// Returns the threads with the most samples. A renamed thread is listed once for each of its names.
    fn busiest(window: &'a Window) -> Vec<Self> {
        let mut sampled = Vec::new();
        for process in &window.processes {
            for thread in &process.threads {
                let names = thread.names.iter().filter(|name| name.samples > 0);
                sampled.extend(names.map(|name| (process, thread.tid, name)));
            }
        }
        sampled.sort_by_key(|(_, _, name)| Reverse(name.weight));
        let total_weight = window.cpu_profile().weight().max(1) as f64;
        let busiest = sampled.into_iter().take(MAX_THREADS).map(|(process, tid, name)| Self {
            name: &name.name,
            tid,
            process: process.title(),
            samples: name.samples,
            share: name.weight as f64 / total_weight,
        });
        busiest.collect()
    }
}

#[derive(Serialize)]
struct PageRegion<'a> {
    name: &'a str,
    depth: usize,
    calls: u64,
    wall_ns: u64,
    self_wall_ns: u64,
    counters: CountersJson<'a>,
    #[serde(flatten)]
    ipc: IpcJson,
}

impl<'a> PageRegion<'a> {
    fn of(region: &'a RegionSummary) -> Self {
        Self {
            name: &region.name,
            depth: region.depth,
            calls: region.calls,
            wall_ns: region.wall_ns,
            self_wall_ns: region.self_wall_ns,
            counters: CounterJson::by_name(&region.counters),
            ipc: IpcJson::of(region),
        }
    }
}

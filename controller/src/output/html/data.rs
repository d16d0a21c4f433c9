//! The JSON that is embedded in the page. Its lists are limited, so that a large job makes a usable page.

use std::ptr;

use serde::Serialize;

use super::comparison::{DiffInputs, Figures, PageDiff};
use super::curves::Curve;
use super::flame_tree::FlatTree;
use super::function_table::{FunctionTable, PageFunction, PageScript};
use super::heat_map::HeatMap;
use super::lanes::Lanes;
use super::options::Page;
use super::steps::{ByStep, Steps};
use super::table::Table;
use super::tables::{self, TableSources};
use super::task_tables::TaskTables;
use super::timed_profile::TimedProfiles;
use crate::analysis::{RegionSummary, TimeKind, Window, calls, diff};
use crate::output::json::{
    ByName, CounterJson, CountersJson, GpuJson, IpcJson, OverviewJson, WindowSummaryJson,
};
use crate::output::text::breakdown::Breakdown;
use crate::output::text::{gpu, moments, ranks, regions};

/// How much of each thing one window may have. The more windows share a page, the less each gets.
struct Limits {
    /// Past this many frames of a flame graph, the smallest are counted in their callers.
    frames: usize,
    steps: u64,
    /// The rows of a table, of which `--top` are shown at first.
    rows: usize,
    regions: usize,
    lanes: usize,
}

impl Limits {
    fn of(page: &Page<'_>) -> Self {
        let share = |of_page: usize, least, most| (of_page / page.windows.len().max(1)).clamp(least, most);
        Self {
            frames: share(120_000, 300, 120_000),
            steps: share(4000, 20, 400) as u64,
            rows: share(1000, 10, 100).max(page.top),
            regions: share(10_000, 50, 500).max(page.top),
            lanes: share(600, 4, 64),
        }
    }
}

#[derive(Serialize)]
pub struct PageData<'a> {
    windows: Vec<PageWindow<'a>>,
    overview: Option<&'a OverviewJson>,
    /// The recording's path as a word of a shell, if the overview has windows that the page lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    recording: Option<String>,
    functions: Vec<PageFunction<'a>>,
    scripts: Vec<PageScript<'a>>,
    diff: Option<PageDiff<'a>>,
    false_alarm_rate: f64,
    top: usize,
    /// Whether `--by region` has asked for the regions.
    wants_regions: bool,
}

impl<'a> PageData<'a> {
    pub fn new(page: &Page<'a>) -> Self {
        let mut table = FunctionTable::default();
        let windows = (0..page.windows.len()).map(|index| PageWindow::new(page, index, &mut table)).collect();
        let diff = page.diff.map(|diff| PageDiff::of(diff, &mut table));
        let (functions, scripts) = table.finish();
        let wants_regions = page.breakdowns.contains(&Breakdown::Region);
        Self {
            windows,
            overview: page.overview,
            recording: quote_recording(page),
            functions,
            scripts,
            diff,
            false_alarm_rate: diff::FALSE_ALARM_RATE,
            top: page.top,
            wants_regions,
        }
    }
}

fn quote_recording(page: &Page<'_>) -> Option<String> {
    if page.overview?.window_count() <= page.windows.len() {
        return None;
    }
    let path = page.windows.first()?.recording.as_ref()?.to_str()?;
    Some(shlex::try_quote(path).ok()?.into())
}

#[derive(Serialize)]
struct PageWindow<'a> {
    #[serde(flatten)]
    summary: WindowSummaryJson<'a>,
    session: &'a str,
    /// The sentences about the window's GPUs, its ranks and its changes.
    headline: Vec<String>,
    steps: Steps,
    samples_by_step: ByStep,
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
    /// The number of the function that `-f` names, if the window has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    function: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu: Option<GpuJson<'a>>,
    curves: ByName<Curve>,
    time_line: Lanes,
    tables: Vec<Table>,
    regions: Vec<PageRegion<'a>>,
    regions_left_out: usize,
    heat: Option<HeatMap<'a>>,
    #[serde(flatten)]
    figures: Option<Figures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    diff_inputs: Option<DiffInputs>,
}

impl<'a> PageWindow<'a> {
    fn new(page: &Page<'a>, index: usize, functions: &mut FunctionTable<'a>) -> Self {
        let (window, limits) = (&page.windows[index], Limits::of(page));
        let steps = Steps::of(window, limits.steps);
        let (profiles, tasks) = (TimedProfiles::of(window, steps), TaskTables::new(window, steps));
        let found = page.function.and_then(|name| calls::find(window, name));
        let sources = TableSources {
            window,
            steps,
            profiles: &profiles,
            tasks: &tasks,
            function: found.as_ref().map(|found| found.function),
            breakdowns: page.breakdowns,
        };
        let mut tables = tables::all(&sources, functions);
        for table in &mut tables {
            table.shorten(limits.rows);
        }
        let (figures, diff_inputs) = match page.diff {
            Some(diff) => (Some(Figures::of(diff, index)), None),
            None if page.windows.len() > 1 => {
                let with_itself = diff::compare_windows([window, window]);
                (Some(Figures::of(&with_itself, 0)), Some(DiffInputs::of(window, &with_itself, functions)))
            }
            None => (None, None),
        };
        Self {
            summary: WindowSummaryJson::of(window),
            session: &window.session,
            headline: [gpu::headlines(window), ranks::headlines(window), moments::headlines(window)].concat(),
            steps,
            samples_by_step: tasks.all.samples.clone(),
            tree: FlatTree::new(&profiles.all, functions, limits.frames),
            script_tree: profiles.script.map(|script| FlatTree::new(&script, functions, limits.frames / 2)),
            python: window.is_python_job,
            blocked: FlatTree::new(&profiles.blocked, functions, limits.frames / 4),
            weighted_by: window.time_kind().map(TimeKind::describe),
            function: found.map(|found| functions.intern(&found.profile.tables.functions[found.function])),
            gpu: GpuJson::of(window, Some(page.top)),
            curves: Curve::all(window, steps),
            time_line: Lanes::of(window, steps, limits.lanes),
            tables,
            regions: PageRegion::longest(window, limits.regions, page.top),
            regions_left_out: window.regions.len().saturating_sub(limits.regions),
            heat: HeatMap::of(window, functions, page.top),
            figures,
            diff_inputs,
        }
    }
}

#[derive(Serialize)]
struct PageRegion<'a> {
    name: &'a str,
    depth: usize,
    /// Whether it is among the `--top` longest, which are shown at first.
    is_top: bool,
    calls: u64,
    wall_ns: u64,
    self_wall_ns: u64,
    counters: CountersJson<'a>,
    #[serde(flatten)]
    ipc: IpcJson,
}

impl<'a> PageRegion<'a> {
    fn longest(window: &'a Window, max_count: usize, top: usize) -> Vec<Self> {
        // Both lists are in the window's order, and one is a part of the other.
        let mut top_regions = regions::longest(window, top).peekable();
        let of_region = |region: &'a RegionSummary| Self {
            name: &region.name,
            depth: region.depth,
            is_top: top_regions.next_if(|top_region| ptr::eq(*top_region, region)).is_some(),
            calls: region.calls,
            wall_ns: region.wall_ns,
            self_wall_ns: region.self_wall_ns,
            counters: CounterJson::by_name(&region.counters),
            ipc: IpcJson::of(region),
        };
        regions::longest(window, max_count).map(of_region).collect()
    }
}

//! The tables of `report --by`, which divide a window's samples and counters in one way or another.

use super::calls::{render_lines, render_script_lines};
use super::layout::{self, fit, or_dash};
use super::moments::name_windows;
use super::names::fit_name_and_file;
use super::regions;
use super::tables::TableOptions;
use super::tasks::TaskTable;
use crate::analysis::lines::{self, SortOrder};
use crate::analysis::stack_sums::SelfAndTotal;
use crate::analysis::{Amount, FunctionWeight, RankSummary, Window, calls};
use crate::support::terminal::Style;
use crate::support::units::{count, share, ticks, time};

/// What a window can be broken down by.
// Only `ALL` constructs these, so a variant that is missing there is dead code and does not compile.
#[deny(dead_code)]
#[derive(Clone, Copy, PartialEq)]
pub enum Breakdown {
    Rank,
    Process,
    Thread,
    Cpu,
    Region,
    Module,
    Line,
}

impl Breakdown {
    /// Every breakdown, in the order in which `--help` lists them.
    pub const ALL: &[Self] =
        &[Self::Rank, Self::Process, Self::Thread, Self::Cpu, Self::Region, Self::Module, Self::Line];

    /// Returns the value of `--by` that chooses this breakdown.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rank => "rank",
            Self::Process => "process",
            Self::Thread => "thread",
            Self::Cpu => "cpu",
            Self::Region => "region",
            Self::Module => "module",
            Self::Line => "line",
        }
    }
}

/// Renders the table, or a sentence that says why the window has nothing to put in it.
pub fn render(window: &Window, breakdown: Breakdown, tables: &TableOptions, style: Style) -> Vec<String> {
    let (max_rows, order) = (tables.max_rows(), tables.order());
    let lines = match breakdown {
        Breakdown::Rank => render_ranks(window, max_rows, style),
        Breakdown::Process => render_tasks("By process", &TaskTable::of_processes(window), max_rows, style),
        Breakdown::Thread => render_tasks("By thread", &TaskTable::of_threads(window), max_rows, style),
        Breakdown::Cpu => render_cpus(window, max_rows, style),
        Breakdown::Region => regions::render_with_all_counters(window, max_rows, &tables.filter, style),
        Breakdown::Module if order == SortOrder::Total => render_module_totals(window, max_rows, style),
        Breakdown::Module => render_modules(window, max_rows, style),
        Breakdown::Line => render_all_lines(window, max_rows, order, style),
    };
    if !lines.is_empty() {
        return lines;
    }
    let reason = match breakdown {
        Breakdown::Rank => "no process is a rank",
        Breakdown::Process => "no process was seen",
        Breakdown::Thread => "no thread was seen",
        Breakdown::Cpu | Breakdown::Module if window.all_samples() > 0 => "the filter leaves it no samples",
        Breakdown::Cpu | Breakdown::Module => "it has no samples",
        Breakdown::Region => "it has no regions",
        Breakdown::Line if window.is_python_job => "no sample has a line of Python",
        Breakdown::Line => "no sample is in code that has debug information; build with -g",
    };
    layout::wrap("", &format!("There is no such breakdown of {}: {reason}.", name_windows(window)))
}

/// Renders the lines of Python and those of native code, beginning with the kind that the job is written in.
fn render_all_lines(window: &Window, max_rows: usize, order: SortOrder, style: Style) -> Vec<String> {
    let profile = &window.profile;
    let mut tables = render_lines(profile, max_rows, order, style);
    let position = if window.is_python_job { 0 } else { tables.len() };
    tables.insert(position, render_script_lines(profile, max_rows, order, style));
    tables.retain(|table| !table.is_empty());
    tables.join(&String::new())
}

fn render_tasks(title: &str, tasks: &TaskTable<'_>, max_rows: usize, style: Style) -> Vec<String> {
    match tasks.task_count() {
        0 => Vec::new(),
        total => tasks.render(layout::top_title(title, max_rows, total, style), max_rows, style),
    }
}

fn render_ranks(window: &Window, max_rows: usize, style: Style) -> Vec<String> {
    let format_share = window.task_share_formatter();
    let ranks = window.ranks.as_ref().map_or(&[][..], |ranks| &ranks.each);
    let rows = ranks.iter().map(|rank| {
        vec![
            rank.number.to_string(),
            fit(&rank.host, 12),
            or_dash(
                rank.sample_count()
                    .ok()
                    .and_then(|samples| format_share(Amount { samples, weight: rank.selected.weight })),
            ),
            or_dash(rank.cpu_ns.map(if rank.is_in_ticks { ticks } else { time })),
            or_dash(describe_hottest_outside_mpi(window, rank)),
        ]
    });
    let heading = ["rank", "host", "samples", "CPU time", "hottest outside MPI"];
    render_top("By rank", "><>><", &heading, rows, max_rows, style)
}

/// Returns the name of a rank's hottest function outside MPI, after its share of the rank's samples.
fn describe_hottest_outside_mpi(window: &Window, rank: &RankSummary) -> Option<String> {
    let FunctionWeight { function, weight } = rank.selected.work.iter().max_by_key(|entry| entry.weight)?;
    let share = share(*weight, rank.selected.weight, rank.selected.samples);
    Some(format!("{share:>6} {}", fit_name_and_file(&window.profile.tables.functions[*function], 28)))
}

fn render_cpus(window: &Window, max_rows: usize, style: Style) -> Vec<String> {
    let format_share = window.task_share_formatter();
    let rows = window
        .samples_by_cpu
        .iter()
        .map(|(cpu, amount)| vec![cpu.to_string(), count(amount.samples), or_dash(format_share(*amount))]);
    render_top("By CPU", ">>>", &["CPU", "samples", "share"], rows, max_rows, style)
}

fn render_modules(window: &Window, max_rows: usize, style: Style) -> Vec<String> {
    let format_share = window.profile.share_formatter();
    let rows = calls::by_module(&window.profile)
        .into_iter()
        .map(|(module, amount)| vec![format_share(amount.weight), fit(module, 68)]);
    render_top("By module", "><", &["self", "module"], rows, max_rows, style)
}

fn render_module_totals(window: &Window, max_rows: usize, style: Style) -> Vec<String> {
    let format_share = window.profile.share_formatter();
    let mut modules = Vec::from_iter(lines::by_module(&window.profile));
    modules.sort_by_key(|(_, amounts)| SortOrder::Total.key(amounts));
    let rows = modules.into_iter().map(|(module, SelfAndTotal { own, total })| {
        vec![format_share(own.weight), format_share(total.weight), fit(module, 60)]
    });
    render_top("By module", ">><", &["self", "total", "module"], rows, max_rows, style)
}

/// Renders a title, a heading and the first `max_rows` rows, or nothing if there are no rows.
fn render_top(
    title: &str,
    alignment: &str,
    heading: &[&str],
    rows: impl ExactSizeIterator<Item = Vec<String>>,
    max_rows: usize,
    style: Style,
) -> Vec<String> {
    let total = rows.len();
    if total == 0 {
        return Vec::new();
    }
    let mut shown = vec![layout::row(heading)];
    shown.extend(rows.take(max_rows));
    layout::titled_table(layout::top_title(title, max_rows, total, style), alignment, shown, style)
}

//! Chooses the tables of one window, and their order.

use std::cmp::Reverse;

use super::code_tables::CodeTables;
use super::function_table::FunctionTable;
use super::steps::Steps;
use super::table::{Column, Format, Row, Table};
use super::task_tables::TaskTables;
use super::timed_profile::{self, TimedProfiles};
use super::wait_tables;
use crate::analysis::{FrameChoice, Function, FunctionKind, TimeKind, Window};
use crate::output::text::breakdown::Breakdown;
use crate::output::text::names::fit_kernel;

const KERNEL_WIDTH: usize = 80;

/// What the tables of one window are made from.
pub struct TableSources<'a, 's> {
    pub window: &'a Window,
    pub steps: Steps,
    pub profiles: &'s TimedProfiles<'a>,
    pub tasks: &'s TaskTables<'a>,
    /// The index of the function that `-f` names, if the window has it.
    pub function: Option<usize>,
    pub breakdowns: &'s [Breakdown],
}

/// Returns the tables that options ask for, even if they are empty, and then the others that have rows.
pub fn all<'a>(sources: &TableSources<'a, '_>, functions: &mut FunctionTable<'a>) -> Vec<Table> {
    let TableSources { window, steps, profiles, tasks, function, breakdowns } = *sources;
    let code = CodeTables::new(&profiles.all, functions);
    let mut requested = Vec::new();
    // The functions that only the script profile has, such as operators, have no lines.
    if let Some(function) = function.filter(|index| *index < window.profile.tables.functions.len()) {
        requested.push(code.lines_of(function));
    }
    for breakdown in breakdowns {
        requested.extend(match breakdown {
            Breakdown::Rank => vec![tasks.by_rank()],
            Breakdown::Process => vec![tasks.by_process()],
            Breakdown::Thread => vec![tasks.by_thread()],
            Breakdown::Cpu => vec![tasks.by_cpu()],
            Breakdown::Module => vec![code.modules()],
            Breakdown::Line if window.is_python_job => vec![code.script_lines()],
            Breakdown::Line => vec![code.lines()],
            // The regions have a panel of their own.
            Breakdown::Region => Vec::new(),
        });
    }

    let mut others = vec![gpu_work(window, steps)];
    if matches!(window.time_kind(), Some(TimeKind::Wall { .. })) {
        others.push(wait_tables::wall_time(window, &profiles.all));
    }
    let with_operators = profiles.script.as_ref().unwrap_or(&profiles.all);
    let is_operator = |function: &Function| function.kind == FunctionKind::Operator;
    let operators = if with_operators.profile.tables.functions.iter().any(is_operator) {
        CodeTables::new(with_operators, functions).operators()
    } else {
        Table::default()
    };
    let mut native = vec![code.functions(), code.lines(), code.inlined_lines()];
    let mut script = vec![code.scripts(), code.script_lines(), operators];
    if window.is_python_job || window.frame_choice == Some(FrameChoice::Script) {
        (native, script) = (script, native);
    }
    others.extend(native.into_iter().chain(script));
    if !breakdowns.contains(&Breakdown::Thread) {
        others.push(tasks.busiest_threads());
    }
    others.push(wait_tables::off_cpu_threads(window, steps));
    others.push(wait_tables::longest_blocked(window, &profiles.blocked));
    others.retain(|table| !table.rows.is_empty());

    let mut tables: Vec<Table> = Vec::new();
    for table in requested.into_iter().chain(others) {
        if tables.iter().all(|earlier| earlier.id != table.id) {
            tables.push(table);
        }
    }
    tables
}

/// Ranks the kernels and the copies. The page shows this only for a stretch, since the GPU's panel has the totals.
fn gpu_work(window: &Window, steps: Steps) -> Table {
    let mut times = Vec::from_iter(timed_profile::time_gpu_work(window, steps));
    times.sort_by_cached_key(|(name, time)| (Reverse(time.total()), *name));
    let rows = times.into_iter().map(|(name, time)| Row {
        texts: vec![fit_kernel(name, KERNEL_WIDTH)],
        amounts: vec![Some(time)],
        ..Row::default()
    });
    Table {
        id: "gpu-work",
        title: "GPU work".into(),
        headings: &["kernel or copy"],
        columns: vec![Column::timed("time", Format::Time)],
        rows: rows.collect(),
        ..Table::default()
    }
}

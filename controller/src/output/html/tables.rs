//! Chooses the tables of one window, and their order.

use super::code_tables::CodeTables;
use super::function_table::FunctionTable;
use super::steps::Steps;
use super::table::Table;
use super::task_tables::TaskTables;
use super::timed_profile::TimedProfiles;
use super::wait_tables;
use crate::analysis::{FrameChoice, TimeKind, Window};
use crate::output::text::breakdown::Breakdown;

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
    let code = CodeTables::new(&profiles.all, steps, functions);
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
            Breakdown::Line => vec![code.lines(None)],
            // The regions have a panel of their own.
            Breakdown::Region => Vec::new(),
        });
    }

    let mut others = Vec::new();
    if matches!(window.time_kind(), Some(TimeKind::Wall { .. })) {
        others.push(wait_tables::wall_time(window, &profiles.all));
    }
    let operators = match &profiles.script {
        Some(script) => CodeTables::new(script, steps, functions).operators(),
        None => code.operators(),
    };
    let mut native = vec![code.functions(), code.lines(None)];
    let mut script = vec![code.scripts(functions), code.script_lines(), operators];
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

//! The report of one window: its heading, the order of its sections, and its warnings.

use super::functions::FunctionTables;
use super::layout::{self, fit};
use super::tables::TableOptions;
use super::tasks::TaskTable;
use super::{calls, counters, dump, gpu, moments, off_cpu, ranks, regions};
use crate::analysis::{self, DerivedMetric, FrameChoice, Profile, Window};
use crate::support::terminal::Style;
use crate::support::units::{count, plural, time};

// These limits keep a summary to about one screen.
const MAX_FUNCTIONS: usize = 10;
const MAX_REGIONS: usize = 12;
const MAX_TASKS: usize = 4;
const MAX_CALLERS_OR_CALLEES: usize = 4;
const MAX_OFF_CPU_THREADS: usize = 8;

/// Renders the summary that is printed when a window closes.
pub fn render(window: &Window, style: Style) -> String {
    render_summary(window, &TableOptions::default(), false, style)
}

/// Renders the summary with longer tables, the callers and callees of the hottest function, and the hottest
/// source lines.
pub fn render_in_depth(window: &Window, tables: &TableOptions, style: Style) -> String {
    render_summary(window, tables, true, style)
}

/// The lengths of a summary's tables, which are all that of `--top` if it is given.
#[derive(Clone, Copy)]
struct Lengths {
    main: usize,
    minor: usize,
}

impl Lengths {
    fn of(tables: &TableOptions, is_in_depth: bool) -> Self {
        let main = if is_in_depth { TableOptions::DEFAULT_ROWS } else { MAX_FUNCTIONS };
        Self { main: tables.rows_or(main), minor: tables.rows_or(main / 2) }
    }
}

/// Renders only the given sections, between the window's heading and its warnings.
pub fn render_sections(window: &Window, sections: Vec<Vec<String>>, style: Style) -> String {
    let mut heading = render_heading(window, &window.metrics(), style);
    if let Some(filter) = &window.filter {
        heading.extend(layout::wrap("  ", &format!("samples in {filter}")));
    }
    layout::join_sections([vec![heading], sections, vec![render_warnings(window, style)]].concat())
}

fn render_summary(window: &Window, tables: &TableOptions, is_in_depth: bool, style: Style) -> String {
    let Lengths { main, minor } = Lengths::of(tables, is_in_depth);
    let metrics = window.metrics();
    let mut sections = vec![render_heading(window, &metrics, style), render_dump(window, style)];
    sections.extend(gpu::render(window, main, minor, style));
    sections.extend([
        off_cpu::render_wall_time(window, minor, style),
        counters::render_totals(window),
        counters::render_metrics(&metrics),
        counters::render_cpus(window, style),
        ranks::render_spread(window, style),
        ranks::render_waits(window, minor, style),
    ]);
    let wants_scripts = window.is_python_job || window.frame_choice == Some(FrameChoice::Script);
    let functions = FunctionTables::new(window, tables.order(), style);
    if wants_scripts && functions.has_scripts() {
        sections.extend(render_scripts_first(window, &functions, tables, is_in_depth, style));
    } else {
        sections.extend(render_native_first(window, &functions, tables, is_in_depth, style));
    }
    sections.extend([
        regions::render(window, tables.rows_or(MAX_REGIONS.max(main)), &tables.filter, style),
        render_busiest_tasks(window, tables.rows_or(MAX_TASKS), style),
        off_cpu::render_threads(window, tables.rows_or(MAX_OFF_CPU_THREADS), &tables.filter, style),
        off_cpu::render_stacks(window, minor, style),
        render_warnings(window, style),
    ]);
    layout::join_sections(sections)
}

/// Renders the sections about the samples of a Python job.
fn render_scripts_first(
    window: &Window,
    functions: &FunctionTables<'_>,
    tables: &TableOptions,
    is_in_depth: bool,
    style: Style,
) -> Vec<Vec<String>> {
    let Lengths { main, minor } = Lengths::of(tables, is_in_depth);
    // There are more tables than for a native job, so each is shorter.
    let mut sections = vec![
        functions.render_leading_scripts(if is_in_depth { main } else { minor + 2 }),
        calls::render_script_lines(&window.profile, minor, tables.order(), style),
        functions.render_operators(minor),
    ];
    if let Some(hottest) = functions.hottest_script().filter(|_| is_in_depth) {
        sections.push(render_neighbours(window.script_profile_or_all(), hottest, tables, style));
    }
    if window.frame_choice != Some(FrameChoice::Script) {
        sections.push(functions.render_native_below_scripts(minor));
    }
    sections
}

/// Renders the sections about the samples of any other job.
fn render_native_first(
    window: &Window,
    functions: &FunctionTables<'_>,
    tables: &TableOptions,
    is_in_depth: bool,
    style: Style,
) -> Vec<Vec<String>> {
    let Lengths { main, minor } = Lengths::of(tables, is_in_depth);
    let mut sections =
        vec![functions.render_leading_native(main), functions.render_scripts_below_native(minor)];
    if is_in_depth {
        sections.extend(
            functions.hottest().map(|hottest| render_neighbours(&window.profile, hottest, tables, style)),
        );
        sections.extend(calls::render_lines(&window.profile, minor, tables.order(), style));
        sections.push(calls::render_script_lines(&window.profile, minor, tables.order(), style));
    }
    sections
}

/// Renders the callers and the callees of the function with that index.
fn render_neighbours(profile: &Profile, function: usize, tables: &TableOptions, style: Style) -> Vec<String> {
    let function_calls = analysis::calls::callers_and_callees(profile, function);
    calls::render_callers_and_callees(&function_calls, tables.rows_or(MAX_CALLERS_OR_CALLEES), style)
}

fn render_heading(window: &Window, metrics: &[DerivedMetric], style: Style) -> Vec<String> {
    let mut title = moments::name_windows(window).replacen('w', "W", 1);
    if let Some(label) = &window.label {
        title += &format!(" \"{}\"", fit(label, 32));
    }
    if !window.session.is_empty() {
        title += &format!(" of {}", fit(&window.session, 20));
    }
    title = style.bold(&title);
    if !window.is_complete {
        title += &format!(" {}", style.warning("(incomplete)"));
    }
    let mut lines = vec![title];
    if let Some(when) = moments::describe_when(window) {
        if textwrap::core::display_width(&format!("{}, {when}", lines[0])) <= layout::SCREEN_WIDTH {
            lines[0] += &format!(", {when}");
        } else {
            lines.push(format!("  {when}"));
        }
    }
    if let Some(duration_ns) = window.duration_ns {
        let activity = describe_activity(window, duration_ns, metrics);
        lines.push(format!("  {activity}; perftap used {}", time(window.agent_cpu_ns)));
    }
    if let Some(trigger) = &window.cause {
        lines.extend(layout::wrap("  ", &format!("fired by {trigger}")));
    }
    for headline in gpu::headlines(window).into_iter().chain(ranks::headlines(window)) {
        lines.extend(layout::wrap("  ", &headline));
    }
    for sentence in moments::headlines(window).into_iter().chain(moments::suggest_diff(window)) {
        lines.extend(layout::wrap("  ", &sentence));
    }
    if let Some(hint) = off_cpu::describe_mostly_blocked(window) {
        lines.extend(layout::wrap("  ", hint));
    }
    lines
}

fn render_dump(window: &Window, style: Style) -> Vec<String> {
    let Some(dump) = &window.dump else { return Vec::new() };
    let mut lines =
        vec![format!("{} (`perftap report --dump` has their stacks)", style.bold("Where the threads were"))];
    for headline in dump::headlines(dump) {
        let indent = if headline.starts_with(' ') { "    " } else { "  " };
        lines.extend(layout::wrap(indent, headline.trim_start()));
    }
    lines
}

/// Returns a text such as `5.00 s, 1.98 CPUs busy, 1 process, 2 threads`.
fn describe_activity(window: &Window, duration_ns: u64, metrics: &[DerivedMetric]) -> String {
    let mut facts = vec![time(duration_ns)];
    if let Some(cpus) = metrics.iter().find(|metric| metric.name == "cpus").and_then(|metric| metric.value) {
        let busy = if cpus.margin < 0.01 { format!("{:.2}", cpus.value) } else { cpus.brief() };
        facts.push(if window.is_per_cpu {
            format!("{busy} of {} CPUs busy", window.counters_by_cpu.len())
        } else {
            format!("{busy} CPUs busy")
        });
    }
    if !window.is_per_cpu {
        facts.push(plural(window.process_count as usize, "process", "processes"));
        facts.push(plural(window.thread_count as usize, "thread", "threads"));
    }
    facts.join(", ")
}

/// Renders the busiest processes, or the busiest threads if there is only one process.
fn render_busiest_tasks(window: &Window, max_tasks: usize, style: Style) -> Vec<String> {
    let (title, tasks) = match window.processes.len() {
        1 => ("Busiest threads", TaskTable::of_threads(window)),
        _ => ("Busiest processes", TaskTable::of_processes(window)),
    };
    let total = tasks.task_count();
    if total < 2 {
        return Vec::new();
    }
    let shown =
        if total > max_tasks { format!("{max_tasks} of {}; ", count(total as u64)) } else { String::new() };
    tasks.render(format!("{} ({shown}counts include what each spawned)", style.bold(title)), max_tasks, style)
}

fn render_warnings(window: &Window, style: Style) -> Vec<String> {
    if window.warnings.is_empty() {
        return vec![format!("{}: nothing that perftap knows of", style.bold("Not seen"))];
    }
    let mut lines = vec![style.warning("Not seen")];
    for warning in &window.warnings {
        lines.extend(layout::wrap("  - ", warning));
    }
    lines
}

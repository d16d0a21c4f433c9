//! The sections of a summary that rank the hottest native functions, script functions and operators.

use std::cmp::Reverse;

use unicode_width::UnicodeWidthStr;

use super::layout::{self, SCREEN_WIDTH, fit};
use super::names::{fit_name, fit_place};
use crate::analysis::hotness::{self, Hotness};
use crate::analysis::lines::{SelfAndTotal, SortOrder};
use crate::analysis::scripts::{self, ScriptIndex};
use crate::analysis::{Function, FunctionKind, Profile, Rate, TimeKind, Window};
use crate::support::terminal::Style;
use crate::support::units::{count, plural, time};

const INLINED_MARK: &str = " (inlined)";

const MAX_MODULE_WIDTH: usize = 20;
const MAX_FILE_WIDTH: usize = 30;

/// With fewer samples than this, chance alone can move a share by more than 5 percentage points.
const ENOUGH_SAMPLES: u64 = 384;

/// A row of a table of functions.
struct FunctionRow<'a> {
    function: &'a Function,
    /// The inlined function that has most of its own samples, if one does.
    mostly_in: Option<&'a Function>,
    /// Whether it has no machine code of its own, so that its samples are the self of the functions that hold it.
    is_only_inlined: bool,
    amounts: SelfAndTotal,
}

/// Ranks functions by the samples in their own machine code, as `perf report` does.
pub fn render_hottest(
    window: &Window,
    hotness: &[Hotness<'_>],
    max_rows: usize,
    order: SortOrder,
    style: Style,
) -> Vec<String> {
    let Some(sampling) = &window.sampling else { return Vec::new() };
    if hotness.is_empty() {
        let title = format!("{} {}", style.bold("No samples"), describe_origin(window));
        return if sampling.source.is_err() { Vec::new() } else { vec![title] };
    }
    let title = format!("{} ({})", style.bold("Hottest functions"), describe_samples(window));
    let mut lines =
        render_table(window, title, native_rows(&window.profile, hotness.iter(), max_rows, order), style);
    lines.extend(describe_imprecision(window, style));
    lines
}

/// Ranks the native functions of a job whose script functions have come first.
pub fn render_native_below_scripts(
    window: &Window,
    hotness: &[Hotness<'_>],
    max_rows: usize,
    order: SortOrder,
    style: Style,
) -> Vec<String> {
    let title = format!("{} (the same samples, by their native code)", style.bold("Hottest functions"));
    render_table(window, title, native_rows(&window.profile, hotness.iter(), max_rows, order), style)
}

/// Ranks PyTorch's operators. An operator's own samples leave out the operators that it calls.
pub fn render_operators(window: &Window, max_rows: usize, order: SortOrder, style: Style) -> Vec<String> {
    let profile = window.script_profile_or_all();
    let hotness = hotness::by_function(profile);
    let operators = hotness.iter().filter(|hotness| hotness.function.kind == FunctionKind::Operator);
    let format_share = window.profile.share_formatter();
    let mut rows = vec![layout::row(&["self", "total", "operator"])];
    for FunctionRow { function, amounts: SelfAndTotal { own, total }, .. } in
        native_rows(profile, operators, max_rows, order)
    {
        rows.push(vec![format_share(own.weight), format_share(total.weight), fit(&function.name, 62)]);
    }
    if rows.len() == 1 {
        Vec::new()
    } else {
        layout::titled_table(style.bold("Hottest operators"), ">><", rows, style)
    }
}

/// Ranks script functions as the first table of a summary, each with the native code that it calls.
pub fn render_leading_scripts(
    window: &Window,
    max_rows: usize,
    order: SortOrder,
    style: Style,
) -> Vec<String> {
    let scripts = scripts::functions(&window.profile);
    let title = format!("{} ({})", style.bold("Hottest script functions"), describe_samples(window));
    let mut lines = render_table(window, title, script_rows(&scripts, max_rows, order), style);
    lines.push(style.dim("  A function's self includes the native code that it calls."));
    let total_weight = window.profile.weight();
    let without_scripts =
        scripts.iter().fold(total_weight, |rest, script| rest.saturating_sub(script.own.weight));
    if without_scripts > total_weight / 50 {
        let share = window.profile.share_formatter()(without_scripts);
        lines.push(style.dim(&format!(
            "  {share} of the samples have no script frames, as in native threads or at exit."
        )));
    }
    lines.extend(describe_imprecision(window, style));
    lines
}

/// Ranks script functions below the native ones, each with the native code that it calls.
///
/// The time of an interpreted function is spent in its interpreter's code, so [`render_hottest`] hides it.
/// This section appears only if more than a tenth of the samples are hidden in that way.
pub fn render_hottest_scripts(
    window: &Window,
    hotness: &[Hotness<'_>],
    max_rows: usize,
    order: SortOrder,
    style: Style,
) -> Vec<String> {
    let scripts = scripts::functions(&window.profile);
    let under_scripts = scripts.iter().map(|script| script.own.weight).fold(0, u64::saturating_add);
    let script_indexes = ScriptIndex::new(&window.profile.tables).by_function;
    let compiled_scripts = hotness.iter().filter(|hotness| script_indexes[hotness.index].is_some());
    let in_compiled_scripts =
        compiled_scripts.map(|hotness| hotness.own_code.weight).fold(0, u64::saturating_add);
    if under_scripts.saturating_sub(in_compiled_scripts) <= window.profile.weight() / 10 {
        return Vec::new();
    }
    let title = format!("{} (with the native code that each calls)", style.bold("Hottest script functions"));
    render_table(window, title, script_rows(&scripts, max_rows, order), style)
}

fn native_rows<'a: 'b, 'b>(
    profile: &Profile,
    functions: impl Iterator<Item = &'b Hotness<'a>>,
    max_rows: usize,
    order: SortOrder,
) -> Vec<FunctionRow<'a>> {
    let tables = &profile.tables;
    let mut has_code = vec![false; tables.functions.len()];
    for location in 0..tables.locations.len() as u32 {
        has_code[tables.own_function(location)] = true;
    }
    let rows = functions.map(|hotness| FunctionRow {
        function: hotness.function,
        mostly_in: hotness.mostly_in,
        is_only_inlined: !has_code[hotness.index],
        amounts: SelfAndTotal { own: hotness.own_code, total: hotness.total },
    });
    first_rows(rows.collect(), max_rows, order)
}

fn script_rows<'a>(
    scripts: &[scripts::ScriptFunction<'a>],
    max_rows: usize,
    order: SortOrder,
) -> Vec<FunctionRow<'a>> {
    let rows = scripts.iter().map(|script| FunctionRow {
        function: script.symbol,
        mostly_in: None,
        is_only_inlined: false,
        amounts: SelfAndTotal { own: script.own, total: script.total },
    });
    first_rows(rows.collect(), max_rows, order)
}

fn first_rows(mut rows: Vec<FunctionRow<'_>>, max_rows: usize, order: SortOrder) -> Vec<FunctionRow<'_>> {
    rows.retain(|row| order.lists(row.amounts));
    match order {
        SortOrder::Own => rows.sort_by_key(|row| Reverse(row.amounts.own.weight)),
        SortOrder::Total => rows.sort_by_key(|row| order.key(row.amounts)),
    }
    rows.truncate(max_rows);
    rows
}

/// Returns a text such as `1,514 samples of cpu-clock at 999 Hz`.
fn describe_samples(window: &Window) -> String {
    match window.time_kind() {
        Some(TimeKind::Gpu) => return format!("{} of GPU time", time(window.profile.weight())),
        Some(kind) => return format!("{} of {}", time(window.profile.weight()), kind.describe()),
        None => {}
    }
    format!("{} {}", plural(window.profile.samples() as usize, "sample", "samples"), describe_origin(window))
}

fn describe_origin(window: &Window) -> String {
    let Some(sampling) = &window.sampling else { return String::new() };
    match (&window.filter, sampling.describe_mixed_rates(), sampling.rate) {
        (Some(filter), ..) => format!("in {}", fit(filter, 40)),
        (None, Some(rates), _) => format!("of {} at {rates}", fit(&sampling.event, 14)),
        (None, None, Rate::Hertz(hertz)) => format!("of {} at {hertz} Hz", fit(&sampling.event, 26)),
        (None, None, Rate::Period(period)) => {
            format!("of {}, one in {}", fit(&sampling.event, 26), count(period))
        }
    }
}

fn describe_imprecision(window: &Window, style: Style) -> Option<String> {
    let samples = window.effective_samples();
    // This is the 95% confidence interval of a share of one half, which is the least certain share.
    let points = 98.0 / (samples as f64).sqrt();
    (samples < ENOUGH_SAMPLES)
        .then(|| style.dim(&format!("  With so few samples, a share can be off by {points:.0} points.")))
}

fn render_table(
    window: &Window,
    title: String,
    functions: Vec<FunctionRow<'_>>,
    style: Style,
) -> Vec<String> {
    let is_python = |row: &FunctionRow<'_>| {
        row.function.python().is_some() || row.function.kind == FunctionKind::UnreadPython
    };
    let (place_heading, max_place_width) = if !functions.is_empty() && functions.iter().all(is_python) {
        ("file", MAX_FILE_WIDTH)
    } else {
        ("module", MAX_MODULE_WIDTH)
    };
    let places: Vec<String> = functions.iter().map(|row| fit_place(row.function, max_place_width)).collect();
    let place_width = places.iter().map(|place| place.width()).fold(place_heading.len(), usize::max);
    let name_width = SCREEN_WIDTH - place_width - "  100.0%  100.0%    ".len();
    let format_share = window.profile.share_formatter();
    let mut rows = vec![layout::row(&["self", "total", "function", place_heading])];
    for (FunctionRow { function, mostly_in, is_only_inlined, amounts }, place) in
        functions.into_iter().zip(places)
    {
        let SelfAndTotal { own, total } = amounts;
        if is_only_inlined {
            let name = fit_name(function, name_width - INLINED_MARK.len()) + INLINED_MARK;
            rows.push(vec!["-".into(), format_share(total.weight), name, place]);
            continue;
        }
        let with_inlined = mostly_in
            .map(|inlined| format!("{} > {}", function.name, inlined.name))
            .filter(|both_names| both_names.len() <= name_width);
        let name =
            with_inlined.map_or_else(|| fit_name(function, name_width), |names| fit(&names, name_width));
        rows.push(vec![format_share(own.weight), format_share(total.weight), name, place]);
    }
    layout::titled_table(title, ">><<", rows, style)
}

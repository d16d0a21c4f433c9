//! The sections of a summary that rank the hottest native functions and script functions.

use std::cmp::Reverse;

use super::layout::{self, SCREEN_WIDTH, fit};
use crate::analysis::hotness::Hotness;
use crate::analysis::scripts::{self, ScriptIndex};
use crate::analysis::{Amount, Function, Rate, Window};
use crate::support::terminal::Style;
use crate::support::units::{count, plural};

const MAX_MODULE_WIDTH: usize = 20;

/// With fewer samples than this, chance alone can move a share by more than 5 percentage points.
const ENOUGH_SAMPLES: u64 = 384;

/// A row of a table of functions.
struct FunctionRow<'a> {
    function: &'a Function,
    /// The inlined function that has most of `own`, if one does.
    mostly_in: Option<&'a Function>,
    own: Amount,
    total: Amount,
}

/// Ranks functions by the samples in their own machine code, as `perf report` does.
pub fn render_hottest(
    window: &Window,
    hotness: &[Hotness<'_>],
    max_rows: usize,
    style: Style,
) -> Vec<String> {
    let Some(sampling) = &window.sampling else { return Vec::new() };
    if sampling.source.is_err() && hotness.is_empty() {
        return Vec::new();
    }
    let origin = match (&window.filter, sampling.rate) {
        (Some(filter), _) => format!("in {}", fit(filter, 40)),
        (None, Rate::Hertz(hertz)) => format!("of {} at {hertz} Hz", fit(&sampling.event, 26)),
        (None, Rate::Period(period)) => format!("of {}, one in {}", fit(&sampling.event, 26), count(period)),
    };
    if hotness.is_empty() {
        return vec![format!("{} {origin}", style.bold("No samples"))];
    }
    let mut hottest: Vec<&Hotness<'_>> =
        hotness.iter().filter(|hotness| hotness.own_code.samples > 0).collect();
    hottest.sort_by_key(|hotness| Reverse(hotness.own_code.weight));
    let rows = hottest.into_iter().take(max_rows).map(|hotness| FunctionRow {
        function: hotness.function,
        mostly_in: hotness.mostly_in,
        own: hotness.own_code,
        total: hotness.total,
    });
    let samples = window.profile.samples();
    let title = format!(
        "{} ({} {origin})",
        style.bold("Hottest functions"),
        plural(samples as usize, "sample", "samples")
    );
    let mut lines = render_table(window, title, rows.collect(), style);
    if samples < ENOUGH_SAMPLES {
        // This is the 95% confidence interval of a share of one half, which is the least certain share.
        let points = 98.0 / (samples as f64).sqrt();
        lines.push(style.dim(&format!("  With so few samples, a share can be off by {points:.0} points.")));
    }
    lines
}

/// Ranks script functions, each with the native code that it calls.
///
/// The time of an interpreted function is spent in its interpreter's code, so [`render_hottest`] hides it.
/// This section appears only if more than a tenth of the samples are hidden in that way.
pub fn render_hottest_scripts(
    window: &Window,
    hotness: &[Hotness<'_>],
    max_rows: usize,
    style: Style,
) -> Vec<String> {
    let scripts = scripts::functions(&window.profile);
    let under_scripts: u64 = scripts.iter().map(|script| script.own.samples).sum();
    let script_indexes = ScriptIndex::new(&window.profile.tables).by_function;
    let compiled_scripts = hotness.iter().filter(|hotness| script_indexes[hotness.index].is_some());
    let in_compiled_scripts: u64 = compiled_scripts.map(|hotness| hotness.own_code.samples).sum();
    if under_scripts.saturating_sub(in_compiled_scripts) <= window.profile.samples() / 10 {
        return Vec::new();
    }
    let rows = scripts.iter().filter(|script| script.own.samples > 0).take(max_rows).map(|script| {
        FunctionRow { function: script.symbol, mostly_in: None, own: script.own, total: script.total }
    });
    let title = format!("{} (with the native code that each calls)", style.bold("Hottest script functions"));
    render_table(window, title, rows.collect(), style)
}

fn render_table(
    window: &Window,
    title: String,
    functions: Vec<FunctionRow<'_>>,
    style: Style,
) -> Vec<String> {
    let longest_module = functions.iter().map(|row| row.function.module.len()).max().unwrap_or(0);
    let module_width = longest_module.clamp("module".len(), MAX_MODULE_WIDTH);
    let name_width = SCREEN_WIDTH - module_width - "  100.0%  100.0%    ".len();
    let format_share = window.profile.share_formatter();
    let mut rows = vec![layout::row(&["self", "total", "function", "module"])];
    for FunctionRow { function, mostly_in, own, total } in functions {
        let with_inlined = mostly_in
            .map(|inlined| format!("{} > {}", function.name, inlined.name))
            .filter(|both_names| both_names.len() <= name_width);
        rows.push(vec![
            format_share(own.weight),
            format_share(total.weight),
            fit(with_inlined.as_ref().unwrap_or(&function.name), name_width),
            fit(&function.module, module_width),
        ]);
    }
    layout::titled_table(title, ">><<", rows, style)
}

//! The sections of a summary that rank the hottest native functions, script functions and operators.

use std::cmp::Reverse;

use unicode_width::UnicodeWidthStr;

use super::layout::{self, SCREEN_WIDTH, fit};
use super::names::{fit_name, fit_place};
use crate::analysis::hotness::{self, Hotness};
use crate::analysis::lines::SortOrder;
use crate::analysis::scripts::{self, ScriptFunction, ScriptIndex};
use crate::analysis::stack_sums::SelfAndTotal;
use crate::analysis::{Function, FunctionKind, Profile, Rate, TimeKind, Window};
use crate::support::sum::saturating_sum;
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

/// Renders the tables of one window's functions.
pub struct FunctionTables<'a> {
    window: &'a Window,
    hotness: Vec<Hotness<'a>>,
    scripts: Vec<ScriptFunction<'a>>,
    order: SortOrder,
    style: Style,
}

impl<'a> FunctionTables<'a> {
    pub fn new(window: &'a Window, order: SortOrder, style: Style) -> Self {
        let (hotness, scripts) = (hotness::by_function(&window.profile), scripts::functions(&window.profile));
        Self { window, hotness, scripts, order, style }
    }

    pub fn has_scripts(&self) -> bool {
        !self.scripts.is_empty()
    }

    /// Returns the index of the function that has the most samples in its own machine code.
    pub fn hottest(&self) -> Option<usize> {
        let hottest =
            self.hotness.iter().max_by_key(|hotness| (hotness.own_code.weight, Reverse(hotness.index)));
        hottest.map(|hotness| hotness.index)
    }

    /// Returns the index of the hottest script function that has a source file.
    pub fn hottest_script(&self) -> Option<usize> {
        self.scripts.iter().find(|script| script.name.file.is_some()).map(|script| script.index)
    }

    /// Ranks functions by the samples in their own machine code, as `perf report` does.
    pub fn render_leading_native(&self, max_rows: usize) -> Vec<String> {
        let Self { window, style, .. } = *self;
        let Some(sampling) = &window.sampling else { return Vec::new() };
        if self.hotness.is_empty() {
            let title = format!("{} {}", style.bold("No samples"), describe_origin(window));
            return if sampling.source.is_err() { Vec::new() } else { vec![title] };
        }
        let mut lines = self.render_native(&describe_samples(window), max_rows);
        lines.extend(describe_imprecision(window, style));
        lines
    }

    /// Ranks the native functions of a job whose script functions have come first.
    pub fn render_native_below_scripts(&self, max_rows: usize) -> Vec<String> {
        self.render_native("the same samples, by their native code", max_rows)
    }

    /// Ranks script functions as the first table of a summary, each with the native code that it calls.
    pub fn render_leading_scripts(&self, max_rows: usize) -> Vec<String> {
        let Self { window, style, .. } = *self;
        let mut lines = self.render_scripts(&describe_samples(window), max_rows);
        lines.push(style.dim("  A function's self includes the native code that it calls."));
        let total_weight = window.profile.weight();
        let without_scripts = total_weight.saturating_sub(self.weight_under_scripts());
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
    /// The time of an interpreted function is spent in its interpreter's code, so the table of native functions hides
    /// it. This section appears only if more than a tenth of the samples are hidden in that way.
    pub fn render_scripts_below_native(&self, max_rows: usize) -> Vec<String> {
        let profile = &self.window.profile;
        let script_indexes = ScriptIndex::new(&profile.tables).by_function;
        let compiled_scripts = self.hotness.iter().filter(|hotness| script_indexes[hotness.index].is_some());
        let in_compiled_scripts = saturating_sum(compiled_scripts.map(|hotness| hotness.own_code.weight));
        if self.weight_under_scripts().saturating_sub(in_compiled_scripts) <= profile.weight() / 10 {
            return Vec::new();
        }
        self.render_scripts("with the native code that each calls", max_rows)
    }

    /// Ranks PyTorch's operators. An operator's own samples leave out the operators that it calls.
    pub fn render_operators(&self, max_rows: usize) -> Vec<String> {
        let profile = self.window.script_profile_or_all();
        let mut operators = hotness::by_function(profile);
        operators.retain(|hotness| hotness.function.kind == FunctionKind::Operator);
        let shown = first_rows(native_rows(profile, &operators), max_rows, self.order);
        if shown.is_empty() {
            return Vec::new();
        }
        let format_share = self.window.profile.share_formatter();
        let mut rows = vec![layout::row(&["self", "total", "operator"])];
        for FunctionRow { function, amounts: SelfAndTotal { own, total }, .. } in shown {
            rows.push(vec![format_share(own.weight), format_share(total.weight), fit(&function.name, 62)]);
        }
        layout::titled_table(self.style.bold("Hottest operators"), ">><", rows, self.style)
    }

    fn weight_under_scripts(&self) -> u64 {
        saturating_sum(self.scripts.iter().map(|script| script.own.weight))
    }

    fn render_native(&self, remark: &str, max_rows: usize) -> Vec<String> {
        let title = format!("{} ({remark})", self.style.bold("Hottest functions"));
        let rows = native_rows(&self.window.profile, &self.hotness);
        render_table(self.window, title, first_rows(rows, max_rows, self.order), self.style)
    }

    fn render_scripts(&self, remark: &str, max_rows: usize) -> Vec<String> {
        let title = format!("{} ({remark})", self.style.bold("Hottest script functions"));
        let rows = self.scripts.iter().map(|script| FunctionRow {
            function: script.symbol,
            mostly_in: None,
            is_only_inlined: false,
            amounts: SelfAndTotal { own: script.own, total: script.total },
        });
        render_table(self.window, title, first_rows(rows.collect(), max_rows, self.order), self.style)
    }
}

fn native_rows<'a>(profile: &Profile, functions: &[Hotness<'a>]) -> Vec<FunctionRow<'a>> {
    let has_own_code = profile.tables.has_own_code();
    let rows = functions.iter().map(|hotness| FunctionRow {
        function: hotness.function,
        mostly_in: hotness.mostly_in,
        is_only_inlined: !has_own_code[hotness.index],
        amounts: SelfAndTotal { own: hotness.own_code, total: hotness.total },
    });
    rows.collect()
}

fn first_rows(mut rows: Vec<FunctionRow<'_>>, max_rows: usize, order: SortOrder) -> Vec<FunctionRow<'_>> {
    rows.retain(|row| order.lists(row.amounts));
    match order {
        SortOrder::Own => rows.sort_by_key(|row| Reverse(row.amounts.own.weight)),
        SortOrder::Total => rows.sort_by_key(|row| order.key(&row.amounts)),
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
    let is_python = |row: &FunctionRow<'_>| row.function.is_of_python();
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

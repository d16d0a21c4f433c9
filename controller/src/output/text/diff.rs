//! `diff`.

use serde_json::{Map, Value, json};
use unicode_width::UnicodeWidthStr;

use super::terminal::{self, Style, fit};
use crate::analysis::diff::{Change, Diff, FALSE_ALARMS, Shift};
use crate::analysis::{NoSamples, Window};
use crate::output::json::{SCHEMA, samples_status};
use crate::support::units::{
    Estimate, FEW_SAMPLES, count, estimated_per_second, number, plural, share, time,
};

const INSIGNIFICANT: usize = 3;

fn value_of(figure: Option<Estimate>) -> Option<f64> {
    figure.map(|figure| figure.rounded().value)
}

fn side(name: &str, window: &Window, style: Style) -> String {
    let label = window.label.as_ref().map(|label| format!(" \"{}\"", fit(label, 18))).unwrap_or_default();
    let length = window.duration_ns.map(|ns| format!(", {}", time(ns))).unwrap_or_default();
    let samples = match window.sample_count() {
        Ok(samples) => plural(samples as usize, "sample", "samples"),
        Err(NoSamples::Filtered) => "none chosen".into(),
        Err(_) => "not sampled".into(),
    };
    format!(
        "{} window {}{label} of {}{length}, {samples}",
        style.bold(name),
        window.number,
        fit(&window.session, 14)
    )
}

/// The change between two figures of which one at least has a margin.
fn roughly_relative(a: Estimate, b: Estimate) -> String {
    if (b.value - a.value).abs() <= a.margin + b.margin {
        return "unclear".into();
    }
    match b.over(a) {
        Some(ratio) if ratio.value >= 2.0 && ratio.margin < ratio.value / 2.0 => {
            format!("{}x", ratio.brief())
        }
        Some(ratio) if ratio.margin < (ratio.value - 1.0).abs() && a.value > 0.0 => {
            let change = Estimate { value: ratio.value - 1.0, ..ratio }.times(100.0);
            let decimals = usize::from(change.margin < 1.0);
            format!("~{:+.decimals$}%", change.rounded().value)
        }
        _ if b.value > a.value => "more".into(),
        _ => "less".into(),
    }
}

fn relative(values: [Option<Estimate>; 2]) -> String {
    if let [Some(a), Some(b)] = values
        && !(a.is_exact() && b.is_exact())
    {
        return roughly_relative(a, b);
    }
    match values.map(value_of) {
        [Some(a), Some(b)] if a == b => "same".into(),
        [Some(0.0), Some(_)] => "from 0".into(),
        [Some(a), Some(b)] if b / a >= 2.0 => format!("{}x", number(b / a)),
        [Some(a), Some(b)] => format!("{:+.1}%", 100.0 * (b - a) / a.abs()),
        _ => "-".into(),
    }
}

fn counters(diff: &Diff<'_>, style: Style) -> Vec<String> {
    let row = |name: &str, values: [Option<Estimate>; 2], show: &dyn Fn(Estimate) -> String| {
        let [a, b] = values.map(|value| value.map_or("-".into(), show));
        values
            .iter()
            .flatten()
            .any(|value| value.value != 0.0)
            .then(|| vec![fit(name, 30), a, b, relative(values)])
    };
    let of_counter =
        |change: &Change| row(&change.name, change.rates, &|rate| estimated_per_second(rate, change.unit));
    let metrics = diff.metrics.iter().filter_map(|(name, values)| row(name, *values, &Estimate::brief));
    let rows = [["", "A", "B", "change"].map(String::from).into()]
        .into_iter()
        .chain(metrics)
        .chain(diff.counters.iter().filter_map(of_counter));
    terminal::table("<>>>", rows.collect(), style)
}

fn functions(diff: &Diff<'_>, most: usize, style: Style) -> Vec<String> {
    if diff.functions.is_empty() {
        return Vec::new();
    }
    let (real, noise): (Vec<&Shift<'_>>, Vec<_>) =
        diff.functions.iter().partition(|shift| shift.is_significant());
    let title = match real.len() {
        0 => style.bold("No function's share has changed by more than chance"),
        changed => style
            .bold(&format!("{} changed", plural(changed, "function's share has", "functions' shares have"))),
    };
    let (shown, small) = (&real[..real.len().min(most)], &noise[..noise.len().min(INSIGNIFICANT)]);
    let name = |shift: &&Shift<'_>| fit(&shift.function.name, 30);
    let module_width = 43 - shown.iter().chain(small).map(|shift| name(shift).width()).fold(8, usize::max);
    let samples = diff.windows.map(|window| window.profile.samples());
    let row = |shift: &&Shift<'_>| {
        let [a, b] =
            [0, 1].map(|side| share((shift.shares[side] * 1e12) as u64, 1_000_000_000_000, samples[side]));
        let decimals = usize::from(samples.iter().all(|samples| *samples > FEW_SAMPLES));
        let change = format!("{:+.decimals$}", 100.0 * shift.change());
        let margin = format!("±{:.decimals$}", 100.0 * shift.margin);
        vec![change, margin, a, b, name(shift), fit(&shift.function.module, module_width)]
    };
    let heading = ["points", "", "A", "B", "function", "module"].map(String::from).into();
    let mut lines = terminal::table(
        ">>>><<",
        [heading].into_iter().chain(shown.iter().chain(small).map(row)).collect(),
        style,
    );
    let mut rest = lines.split_off(1 + shown.len());
    rest.iter_mut().for_each(|line| *line = style.dim(line));
    lines.extend((real.len() > most).then(|| format!("  and {} more; --top shows them", real.len() - most)));
    lines.extend(
        (!shown.is_empty() && !rest.is_empty()).then(|| "  The largest that could be chance:".into()),
    );
    let note = format!(
        "  The margins hold with {:.0}% confidence for all {} functions at once.",
        100.0 * (1.0 - FALSE_ALARMS),
        count(diff.functions.len() as u64)
    );
    let has_scripts = shown.iter().chain(small).any(|shift| shift.is_script);
    let overlap =
        has_scripts.then(|| style.dim("  A script function's share includes the native code that it calls."));
    [title].into_iter().chain(lines).chain(rest).chain(overlap).chain([style.dim(&note)]).collect()
}

pub fn render(diff: &Diff<'_>, most: usize, style: Style) -> String {
    let mut heading = vec![side("A", diff.windows[0], style), side("B", diff.windows[1], style)];
    heading.extend(
        diff.windows[0]
            .filter
            .iter()
            .flat_map(|filter| terminal::wrapped("  ", &format!("samples in {filter}"))),
    );
    let warnings = diff.warnings.iter().flat_map(|warning| terminal::wrapped("  ! ", warning)).collect();
    terminal::sections([heading, functions(diff, most, style), counters(diff, style), warnings])
}

/// A figure that is not exact gets a second field, for its margin.
fn set_figure(fields: &mut Value, name: &str, figure: Option<Estimate>) {
    fields[name] = value_of(figure).into();
    if let Some(figure) = figure.filter(|figure| !figure.is_exact()) {
        fields[format!("{name}_margin")] = figure.rounded().margin.into();
    }
}

pub fn json(diff: &Diff<'_>) -> Value {
    let window = |window: &Window| json!({"session": window.session, "index": window.number, "label": window.label, "duration_ns": window.duration_ns, "samples": window.profile.samples(), "samples_status": samples_status(&window.sample_count())});
    let counter = |change: &Change| {
        let ([a, b], [rate_a, rate_b]) = (change.values, change.rates);
        let mut fields = json!({"a": a, "b": b});
        for (name, figure) in [("rate_a", rate_a), ("rate_b", rate_b), ("ratio", change.ratio())] {
            set_figure(&mut fields, name, figure);
        }
        (change.name.clone(), fields)
    };
    let metric = |(name, [a, b]): &(String, [Option<Estimate>; 2])| {
        let mut fields = json!({});
        set_figure(&mut fields, "a", *a);
        set_figure(&mut fields, "b", *b);
        (name.clone(), fields)
    };
    let function = |shift: &Shift<'_>| {
        json!({
            "name": shift.function.name,
            "module": shift.function.module,
            "script": shift.is_script,
            "share_a": shift.shares[0],
            "share_b": shift.shares[1],
            "significant": shift.is_significant(),
            "change": shift.change(),
            "interval": [shift.change() - shift.margin, shift.change() + shift.margin],
        })
    };
    json!({
        "schema": SCHEMA,
        "a": window(diff.windows[0]),
        "b": window(diff.windows[1]),
        "filter": diff.windows[0].filter,
        "counters": diff.counters.iter().map(counter).collect::<Map<_, _>>(),
        "metrics": diff.metrics.iter().map(metric).collect::<Map<_, _>>(),
        "functions": diff.functions.iter().map(function).collect::<Vec<_>>(),
        "warnings": diff.warnings,
    })
}

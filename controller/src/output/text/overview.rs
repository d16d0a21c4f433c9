//! Several windows side by side.

use std::collections::HashMap;

use super::terminal::{self, Style, fit};
use crate::analysis::{self, MetricKind, Window, hotness, scripts};
use crate::support::units::{Estimate, brief, count, is_in_ticks, ticks, time};

const COLUMNS: usize = 5;
const FUNCTIONS: usize = 8;

/// Past this many, each window gets a row in place of a column.
const MOST_SIDE_BY_SIDE: usize = 3 * COLUMNS;

const ABSENT: &str = "-";

pub fn render(windows: &[Window], style: Style) -> String {
    let session = windows.last().map(|window| fit(&window.session, 40)).unwrap_or_default();
    let chosen = windows
        .iter()
        .find_map(|window| window.filter.as_ref())
        .map(|filter| format!(", samples in {}", fit(filter, 24)));
    let mut sections = vec![vec![
        style.bold(&format!("{} windows of {session}", count(windows.len() as u64)))
            + &chosen.unwrap_or_default(),
    ]];
    if windows.len() > MOST_SIDE_BY_SIDE {
        sections.push(list(windows, style));
    } else {
        sections.extend(windows.chunks(COLUMNS).map(|windows| side_by_side(windows, style)));
    }
    let incomplete: Vec<String> =
        windows.iter().filter(|window| !window.is_complete).map(|window| window.number.to_string()).collect();
    let mut notes = Vec::from_iter((!incomplete.is_empty()).then(|| style.warning("Incomplete")));
    notes
        .extend(incomplete.first().into_iter().flat_map(|_| terminal::wrapped("  ", &incomplete.join(", "))));
    notes.extend(terminal::wrapped("", "A dash is for what was not measured, or was left out by a filter. -w WINDOW shows one in depth, with all that it could not see; `perftap diff` compares two."));
    sections.push(notes);
    terminal::sections(sections)
}

fn cpus(window: &Window) -> Option<String> {
    window.metrics().into_iter().find(|metric| metric.name == "cpus")?.value.map(Estimate::brief)
}

/// Each name once, in the order in which they first come.
fn union<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

fn side_by_side(windows: &[Window], style: Style) -> Vec<String> {
    let name_width = (terminal::WIDTH - 2 - 11 * windows.len()).min(44);
    let cell_width = (terminal::WIDTH - 2 - name_width) / windows.len() - 2;
    let row = |name: &str, cell: &dyn Fn(usize, &Window) -> Option<String>| -> Vec<String> {
        let cells = windows
            .iter()
            .enumerate()
            .map(|(index, window)| fit(&cell(index, window).unwrap_or_else(|| ABSENT.into()), cell_width));
        [fit(name, name_width)].into_iter().chain(cells).collect()
    };
    let mut rows = vec![row("window", &|_, window| Some(window.number.to_string()))];
    if windows.iter().any(|window| window.label.is_some()) {
        rows.push(row("label", &|_, window| Some(window.label.clone().unwrap_or_default())));
    }
    rows.push(row("length", &|_, window| window.duration_ns.map(time)));
    let metrics: Vec<_> = windows.iter().map(Window::metrics).collect();
    let derived = metrics.iter().flatten().filter(|metric| {
        metric.kind != MetricKind::Rate && (metric.value.is_some() || metric.kind == MetricKind::Own)
    });
    for name in union(derived.map(|metric| &*metric.name)) {
        rows.push(row(name, &|index, _| {
            metrics[index].iter().find(|metric| metric.name == name)?.value.map(Estimate::brief)
        }));
    }
    let counters = || windows.iter().flat_map(|window| &window.counters);
    for name in union(counters().filter(|counter| counter.outcome.is_ok()).map(|counter| &*counter.name)) {
        rows.push(row(name, &|_, window| {
            let counter = window.counters.iter().find(|counter| counter.name == name)?;
            let count = counter.outcome.as_ref().ok()?;
            Some(format!(
                "{}{}",
                if count.scaling.is_some() { "~" } else { "" },
                if is_in_ticks(name) { ticks(count.value) } else { brief(count.value, counter.unit) }
            ))
        }));
    }
    rows.push(row("samples", &|_, window| {
        window.sample_count().ok().map(|samples| brief(samples, analysis::Unit::Events))
    }));

    let (mut native, mut scripted) = (Weights::new(), HashMap::new());
    for (index, window) in windows.iter().enumerate() {
        for hotness in hotness::of(&window.profile) {
            let (name, module) = hotness.function.identity();
            let title = format!("{name} {module}").trim_end().into();
            native.entry(title).or_insert_with(|| vec![0; windows.len()])[index] += hotness.own_code.weight;
        }
        for script in scripts::functions(&window.profile) {
            let new = || (script.symbol.name.clone(), vec![0; windows.len()]);
            scripted.entry(script.name).or_insert_with(new).1[index] += script.own.weight;
        }
    }
    let shares: Vec<_> = windows.iter().map(|window| window.profile.shares()).collect();
    let wholes: Vec<u64> = windows.iter().map(|window| window.profile.weight()).collect();
    for (heading, weights) in [(None, native), (Some("with native code:"), scripted.into_values().collect())]
    {
        let hottest = hottest(weights, &wholes);
        if !hottest.is_empty() {
            rows.push(Vec::new());
            rows.extend(heading.map(|heading| vec![heading.into()]));
        }
        for (name, own) in hottest {
            rows.push(row(&name, &|index, _| (wholes[index] > 0).then(|| shares[index](own[index]))));
        }
    }
    terminal::table("<>>>>>", rows, style)
}

/// Each function's own weight in each window.
type Weights = HashMap<String, Vec<u64>>;

/// The functions that have the largest share of some window, whose whole weights are `wholes`.
fn hottest(weights: Weights, wholes: &[u64]) -> Vec<(String, Vec<u64>)> {
    let most = |own: &[u64]| {
        own.iter().zip(wholes).map(|(own, whole)| *own as f64 / (*whole).max(1) as f64).fold(0.0, f64::max)
    };
    let mut hottest: Vec<_> = weights.into_iter().filter(|(_, own)| most(own) > 0.0).collect();
    hottest.sort_by(|a, b| most(&b.1).total_cmp(&most(&a.1)).then(a.0.cmp(&b.0)));
    hottest.truncate(FUNCTIONS);
    hottest
}

fn list(windows: &[Window], style: Style) -> Vec<String> {
    let first_ns = windows.iter().filter_map(|window| window.start_unix_ns).min().unwrap_or(0);
    let row = |window: &Window| {
        let hottest = hotness::of(&window.profile).into_iter().max_by_key(|hotness| hotness.own_code.weight);
        let cells = [
            Some(window.number.to_string()),
            Some(fit(window.label.as_deref().unwrap_or_default(), 10)),
            window.start_unix_ns.map(|start_ns| time(start_ns - first_ns)),
            window.duration_ns.map(time),
            cpus(window),
            hottest.map(|hottest| {
                format!(
                    "{:>6} {}",
                    window.profile.shares()(hottest.own_code.weight),
                    fit(&hottest.function.name, 23)
                )
            }),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| ABSENT.into())).to_vec()
    };
    let heading = ["window", "label", "at", "length", "cpus", "hottest function"].map(String::from).into();
    terminal::table("><>>><", [heading].into_iter().chain(windows.iter().map(row)).collect(), style)
}

//! The text about a window's ranks: how many took part, how far apart they started, and which differ.

use super::layout::{self, fit};
use super::names::{fit_name_and_file, fit_symbol};
use crate::analysis::{Outlier, OutlierMeasure, RankValue, Spread, WaitingCall, Window};
use crate::support::terminal::Style;
use crate::support::units::{plural, reading, time};

const MAX_OUTLIERS: usize = 4;

/// Returns the sentences that go below a window's title. A job with one rank on one host has none.
pub fn headlines(window: &Window) -> Vec<String> {
    let ranks = window.ranks.as_ref();
    let has_several_ranks =
        ranks.is_some_and(|ranks| ranks.each.len() > 1 || ranks.expected.unwrap_or(1) > 1);
    if !has_several_ranks && window.host_count < 2 {
        return Vec::new();
    }
    let mut lines = vec![describe_participants(window)];
    let outliers = ranks.map_or(&[][..], |ranks| &ranks.outliers);
    lines.extend(outliers.iter().take(MAX_OUTLIERS).map(|outlier| describe_outlier(window, outlier)));
    if outliers.len() > MAX_OUTLIERS {
        lines.push(format!("and {} more outliers, which --json lists", outliers.len() - MAX_OUTLIERS));
    }
    lines
}

/// Returns a text such as `8/8 ranks on 2 nodes, start skew 40 µs`.
fn describe_participants(window: &Window) -> String {
    let mut text = match &window.ranks {
        Some(ranks) => match ranks.expected {
            Some(expected) => format!("{}/{expected} ranks on ", ranks.each.len()),
            None => plural(ranks.each.len(), "rank on ", "ranks on "),
        },
        None => String::new(),
    };
    text += &plural(window.host_count, "node", "nodes");
    if let Some(skew_ns) = window.start_skew_ns {
        text += &format!(", start skew {}", time(skew_ns));
        match window.skew_uncertainty_ns {
            Some(0) => {}
            Some(error_ns) => text += &format!(" (the clocks agree to {})", time(error_ns)),
            None => text += " (if the nodes' clocks agree)",
        }
    }
    text
}

/// Returns a text such as ``rank 3 on n2 used 2.0x the median CPU, mostly in `solve` ``.
fn describe_outlier(window: &Window, outlier: &Outlier) -> String {
    let Outlier { rank, host, ratio, measure, functions } = outlier;
    let resource = match measure {
        OutlierMeasure::Cpu => "CPU",
        OutlierMeasure::CpuOutsideMpi => "CPU outside MPI",
        OutlierMeasure::CpuOutsideWaits => "CPU outside waits",
        OutlierMeasure::OffCpu => return describe_off_cpu_outlier(window, outlier),
    };
    let is_of_two = window.ranks.as_ref().is_some_and(|ranks| ranks.each.len() == 2);
    let baseline = if is_of_two { "the other's" } else { "the median" };
    let usage = if ratio.is_finite() {
        let decimals = if *ratio < 1.0 { 2 } else { 1 };
        format!("{ratio:.decimals$}x {baseline} {resource}")
    } else {
        format!("{resource} while most used none")
    };
    let names: Vec<String> = functions
        .iter()
        .map(|blamed| {
            format!("`{}`", fit_name_and_file(&window.profile.tables.functions[blamed.function], 50))
        })
        .collect();
    let location = match functions.first() {
        None => String::new(),
        Some(_) if *ratio < 1.0 => format!(", with less in {}", names.join(", ")),
        Some(first) if first.share > 0.5 => format!(", mostly in {}", names[0]),
        Some(_) => format!(", with more in {}", names.join(", ")),
    };
    format!("rank {rank} on {host} used {usage}{location}")
}

fn describe_off_cpu_outlier(window: &Window, Outlier { rank, host, functions, .. }: &Outlier) -> String {
    let reason = match functions.first() {
        Some(blamed) => format!(
            "blocked, mostly in `{}`",
            fit_name_and_file(&window.profile.tables.functions[blamed.function], 50)
        ),
        None if window.has_off_cpu_time() => "in the kernel, or off the CPU".into(),
        None => "in the kernel, or off the CPU; --off-cpu shows where".into(),
    };
    format!("rank {rank} on {host} kept the others waiting while it was {reason}")
}

/// Renders the time in each call of MPI and the like, and the ranks with the least and the most of it.
pub fn render_waits(window: &Window, max_rows: usize, style: Style) -> Vec<String> {
    let Some(ranks) = window.ranks.as_ref().filter(|ranks| !ranks.waits.is_empty()) else {
        return Vec::new();
    };
    let mut rows = vec![layout::row(&["", "of CPU", "min", "rank", "max", "rank"])];
    rows[0].extend(window.has_off_cpu_time().then(|| "blocked".into()));
    let is_sampled = window.all_samples() > 0;
    let percent = |share: f64| layout::or_dash(is_sampled.then(|| format!("{:.0}%", 100.0 * share)));
    let with_rank = |RankValue { value, rank }| {
        [percent(value as f64 / 1000.0), layout::or_dash(is_sampled.then(|| rank.to_string()))]
    };
    for WaitingCall { name, share, min, max, blocked_ns } in ranks.waits.iter().take(max_rows) {
        let mut row = vec![fit_symbol(name, 30), percent(*share)];
        row.extend(with_rank(*min).into_iter().chain(with_rank(*max)).chain(blocked_ns.map(time)));
        rows.push(row);
    }
    let mut title = layout::top_title("Waiting in parallel calls", max_rows, ranks.waits.len(), style);
    if window.filter.is_some() {
        title += " (of all ranks)";
    }
    layout::titled_table(title, "<>>>>>>", rows, style)
}

/// Renders the minimum, the median and the maximum of each counter across the ranks.
pub fn render_spread(window: &Window, style: Style) -> Vec<String> {
    let Some(ranks) = window.ranks.as_ref().filter(|ranks| ranks.each.len() > 1) else { return Vec::new() };
    let mut rows = vec![layout::row(&["", "min", "rank", "median", "max", "rank"])];
    for Spread { name, unit, min, median, max } in &ranks.spread {
        if max.value > 0 {
            rows.push(vec![
                fit(name, 20),
                reading(name, min.value, *unit),
                min.rank.to_string(),
                reading(name, *median, *unit),
                reading(name, max.value, *unit),
                max.rank.to_string(),
            ]);
        }
    }
    let scope = if window.filter.is_some() { " (of the whole window)" } else { "" };
    layout::titled_table(style.bold("Across ranks") + scope, "<>>>>>", rows, style)
}

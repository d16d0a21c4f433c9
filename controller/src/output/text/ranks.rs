//! A window's ranks: who took part, how far apart they began, and which differ.

use serde_json::{Map, Value, json};

use super::terminal::{self, Style, fit};
use crate::analysis::{Outlier, Ranks, Spread, Window};
use crate::support::units::{plural, reading, time};

const OUTLIERS: usize = 4;

/// Some sentences for below the window's title.
pub fn headlines(window: &Window) -> Vec<String> {
    let ranks = window.ranks.as_ref();
    if ranks.is_none_or(|ranks| ranks.each.len() < 2 && ranks.expected.unwrap_or(1) < 2) && window.hosts < 2 {
        return Vec::new();
    }
    let who = ranks.map(|ranks| match ranks.expected {
        Some(expected) => format!("{}/{expected} ranks on ", ranks.each.len()),
        None => plural(ranks.each.len(), "rank on ", "ranks on "),
    });
    let trust = match window.skew_doubt_ns {
        Some(0) => String::new(),
        Some(doubt_ns) => format!(" (the clocks agree to {})", time(doubt_ns)),
        None => " (if the nodes' clocks agree)".into(),
    };
    let skew = window
        .start_skew_ns
        .map(|skew_ns| format!(", start skew {}{trust}", time(skew_ns)))
        .unwrap_or_default();
    let mut lines =
        vec![format!("{}{}{skew}", who.unwrap_or_default(), plural(window.hosts, "node", "nodes"))];
    let outliers = ranks.map_or(&[][..], |ranks| &ranks.outliers);
    lines.extend(outliers.iter().take(OUTLIERS).map(|outlier| verdict(window, outlier)));
    lines.extend(
        (outliers.len() > OUTLIERS)
            .then(|| format!("and {} more outliers, which --json lists", outliers.len() - OUTLIERS)),
    );
    lines
}

fn verdict(window: &Window, outlier: &Outlier) -> String {
    let Outlier { rank, host, ratio, is_outside_mpi, functions } = outlier;
    let what = if *is_outside_mpi { "CPU outside MPI" } else { "CPU" };
    let how = match ratio.is_finite() {
        true => format!("{ratio:.0$}x the median {what}", if *ratio < 1.0 { 2 } else { 1 }),
        false => format!("{what} while most used none"),
    };
    let names = |functions: &[(usize, f64)]| {
        functions
            .iter()
            .map(|(function, _)| format!("`{}`", fit(&window.profile.code.functions[*function].name, 50)))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let place = match &functions[..] {
        [] => String::new(),
        all if *ratio < 1.0 => format!(", with less in {}", names(all)),
        [(_, share), ..] if *share > 0.5 => format!(", mostly in {}", names(&functions[..1])),
        all => format!(", with more in {}", names(all)),
    };
    format!("rank {rank} on {host} used {how}{place}")
}

pub fn spread(window: &Window, style: Style) -> Vec<String> {
    let Some(ranks) = window.ranks.as_ref().filter(|ranks| ranks.each.len() > 1) else { return Vec::new() };
    let row = |Spread { name, unit, min, median, max }: &Spread| {
        vec![
            fit(name, 20),
            reading(name, min.0, *unit),
            min.1.to_string(),
            reading(name, *median, *unit),
            reading(name, max.0, *unit),
            max.1.to_string(),
        ]
    };
    let heading = ["", "min", "rank", "median", "max", "rank"].map(String::from).into();
    let rows = [heading].into_iter().chain(ranks.spread.iter().filter(|spread| spread.max.0 > 0).map(row));
    let scope = if window.filter.is_some() { " (of the whole window)" } else { "" };
    [style.bold("Across ranks") + scope]
        .into_iter()
        .chain(terminal::table("<>>>>>", rows.collect(), style))
        .collect()
}

pub fn json(window: &Window, ranks: &Ranks) -> Value {
    let spread = |Spread { name, min, median, max, .. }: &Spread| {
        (
            name.clone(),
            json!({"min": min.0, "min_rank": min.1, "median": median, "max": max.0, "max_rank": max.1}),
        )
    };
    let function = |(function, share): &(usize, f64)| {
        let function = &window.profile.code.functions[*function];
        json!({"name": function.name, "module": function.module, "share": share})
    };
    let outlier = |outlier: &Outlier| {
        json!({
            "rank": outlier.rank,
            "host": outlier.host,
            "ratio": outlier.ratio,
            "outside_mpi": outlier.is_outside_mpi,
            "functions": outlier.functions.iter().map(function).collect::<Vec<_>>(),
        })
    };
    json!({
        "measured": ranks.each.len(),
        "expected": ranks.expected,
        "spread": ranks.spread.iter().map(spread).collect::<Map<_, _>>(),
        "outliers": ranks.outliers.iter().map(outlier).collect::<Vec<_>>(),
    })
}

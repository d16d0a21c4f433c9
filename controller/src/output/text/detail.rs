//! One window in depth: callers and callees, source lines, and breakdowns.

use clap::ValueEnum;
use serde_json::{Value, json};

use super::tasks::{self, Tasks};
use super::terminal::{self, Style, fit};
use crate::analysis::calls::{self, Neighbours};
use crate::analysis::{Amount, Window};
use crate::support::units::{count, share, ticks, time};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum By {
    Rank,
    Process,
    Thread,
    Cpu,
    Region,
    Module,
    Line,
}

/// A title, and the first `most` rows below their heading.
fn section(
    title: &str,
    alignment: &str,
    heading: &[&str],
    rows: impl ExactSizeIterator<Item = Vec<String>>,
    most: usize,
    style: Style,
) -> Vec<String> {
    let total = rows.len();
    titled(title, alignment, heading, rows.take(most).collect(), total.min(most), total, style)
}

/// A title, and the rows of `shown` out of `total` things below their heading.
fn titled(
    title: &str,
    alignment: &str,
    heading: &[&str],
    rows: Vec<Vec<String>>,
    shown: usize,
    total: usize,
    style: Style,
) -> Vec<String> {
    if total == 0 {
        return Vec::new();
    }
    let some = if total > shown {
        format!(" ({shown} of {}; --top shows more)", count(total as u64))
    } else {
        String::new()
    };
    let rows = [heading.iter().map(|cell| (*cell).into()).collect()].into_iter().chain(rows);
    [style.bold(title) + &some].into_iter().chain(terminal::table(alignment, rows.collect(), style)).collect()
}

pub fn neighbours(window: &Window, around: &Neighbours, most: usize, style: Style) -> Vec<String> {
    let (functions, share) = (&window.profile.code.functions, window.profile.shares());
    let row = |lead: &str, weight: u64, function: Option<usize>, otherwise: &str| {
        let (name, module) = function
            .map_or((otherwise, ""), |function| (&functions[function].name, &functions[function].module));
        vec![share(weight), format!("{lead}{}", fit(name, 50 - lead.len())), fit(module, 18)]
    };
    let side = |lead, list: &[(Option<usize>, Amount)], otherwise| {
        let rest = list.get(most..).filter(|rest| !rest.is_empty());
        let rest = rest.map(|rest| {
            row(
                lead,
                rest.iter().map(|(_, amount)| amount.weight).sum(),
                None,
                &format!("({} more)", rest.len()),
            )
        });
        list.iter()
            .take(most)
            .map(|(function, amount)| row(lead, amount.weight, *function, otherwise))
            .chain(rest)
            .collect::<Vec<_>>()
    };
    let own = row("", around.total.weight, Some(around.function), "");
    let rows = [
        side("  from ", &around.callers, "(no caller was found)"),
        vec![own],
        side("    in ", &around.callees, "(its own code)"),
    ];
    [style.bold("Callers and callees")].into_iter().chain(terminal::columns("><<", rows.concat())).collect()
}

pub fn lines(window: &Window, within: Option<usize>, most: usize, style: Style) -> Vec<String> {
    let (whole, share) = (window.profile.weight(), window.profile.shares());
    let row = |((file, line, function), amount): (calls::Line<'_>, Amount)| {
        let file = file.rsplit('/').next().unwrap_or(file);
        vec![
            share(amount.weight),
            format!("{}:{line}", fit(file, 22)),
            fit(&window.profile.code.functions[function].name, 36),
        ]
    };
    let known = calls::lines(&window.profile, within);
    let unknown = whole - known.iter().map(|(_, amount)| amount.weight).sum::<u64>();
    let mut lines = section(
        "Hottest lines",
        "><<",
        &["self", "line", "function"],
        known.into_iter().map(row),
        most,
        style,
    );
    if within.is_none() && !lines.is_empty() && unknown > whole / 10 {
        lines.push(
            style.dim(&format!("  {} of the samples are in code with no line information.", share(unknown))),
        );
    }
    lines
}

pub fn breakdown(window: &Window, by: By, most: usize, style: Style) -> Vec<String> {
    let all = window.profile.samples();
    let of_all = |samples: u64| (all > 0).then(|| share(samples, all, all));
    let cell = |value: Option<String>| value.unwrap_or_else(|| "-".into());
    let of_tasks = |title, tasks: Tasks<'_>| {
        titled(title, tasks::ALIGNMENT, &tasks.heading(), tasks.rows(most, most), most, tasks.count(), style)
    };
    let no_samples =
        if window.all_samples() > 0 { "the filter leaves it no samples" } else { "it has no samples" };
    let (lines, lack) = match by {
        By::Process => (of_tasks("By process", Tasks::processes(window)), "no process was seen"),
        By::Thread => (of_tasks("By thread", Tasks::threads(window)), "no thread was seen"),
        By::Rank => {
            let rows = window.ranks.as_ref().map_or(&[][..], |ranks| &ranks.each).iter().map(|rank| {
                let hottest = rank.chosen.work.iter().max_by_key(|(_, weight)| *weight);
                let hottest = hottest.map(|(f, weight)| {
                    format!(
                        "{:>6} {}",
                        share(*weight, rank.chosen.weight, rank.chosen.samples),
                        fit(&window.profile.code.functions[*f].name, 28)
                    )
                });
                vec![
                    rank.number.to_string(),
                    fit(&rank.host, 12),
                    cell(rank.sample_count().ok().and_then(of_all)),
                    cell(rank.cpu_ns.map(if rank.is_in_ticks { ticks } else { time })),
                    cell(hottest),
                ]
            });
            (
                section(
                    "By rank",
                    "><>><",
                    &["rank", "host", "samples", "CPU time", "hottest outside MPI"],
                    rows,
                    most,
                    style,
                ),
                "no process is a rank",
            )
        }
        By::Cpu => {
            let rows = window
                .cpu_samples
                .iter()
                .map(|(cpu, samples)| vec![cpu.to_string(), count(*samples), cell(of_all(*samples))]);
            (section("By CPU", ">>>", &["CPU", "samples", "share"], rows, most, style), no_samples)
        }
        By::Module => {
            let share = window.profile.shares();
            let rows = calls::modules(&window.profile)
                .into_iter()
                .map(|(module, amount)| vec![share(amount.weight), fit(module, 68)]);
            (section("By module", "><", &["self", "module"], rows, most, style), no_samples)
        }
        By::Region => (super::regions::render(window, most, style), "it has no regions"),
        By::Line => (
            self::lines(window, None, most, style),
            "no sample is in code that has debug information; build with -g",
        ),
    };
    if lines.is_empty() {
        terminal::wrapped("", &format!("There is no such breakdown of window {}: {lack}.", window.number))
    } else {
        lines
    }
}

pub fn lines_json(window: &Window) -> Vec<Value> {
    let line = |((file, line, function), amount): (calls::Line<'_>, Amount)| json!({"file": file, "line": line, "function": window.profile.code.functions[function].name, "self": amount.samples});
    calls::lines(&window.profile, None).into_iter().map(line).collect()
}

pub fn neighbours_json(window: &Window, around: &Neighbours) -> Value {
    let functions = &window.profile.code.functions;
    let entry = |(function, amount): &(Option<usize>, Amount)| json!({"name": function.map(|f| &functions[f].name), "module": function.map(|f| &functions[f].module), "samples": amount.samples});
    let mut fields = entry(&(Some(around.function), around.total));
    fields["callers"] = around.callers.iter().map(entry).collect();
    fields["callees"] = around.callees.iter().map(entry).collect();
    fields
}

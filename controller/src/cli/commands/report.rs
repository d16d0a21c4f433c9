//! `report`.

use std::path::Path;

use anyhow::{Result, bail};
use perftap_common::metric;

use super::selection::load_selection;
use crate::analysis::{Window, calls, hotness};
use crate::cli::arguments::{Format, Report};
use crate::output::html;
use crate::output::json;
use crate::output::text::{detail, overview, summary};
use crate::recording::read::Choice;
use crate::support::console;
use crate::support::failure::{Failure, Outcome};

pub fn report(report: &Report) -> Outcome {
    let mut windows = load_selection(&report.selection, Choice::default())?;
    let counters: Vec<&str> =
        windows.iter().flat_map(|window| &window.counters).map(|counter| &*counter.name).collect();
    let metrics = metric::parse(&report.metrics.join(";"), &counters).map_err(Failure::Usage)?;
    windows.iter_mut().for_each(|window| window.own_metrics.extend(metrics.iter().cloned()));
    let around: Vec<_> = windows
        .iter()
        .map(|window| {
            Some(calls::neighbours(&window.profile, find_function(window, report.function.as_ref()?)?))
        })
        .collect();
    if let Some(name) = report.function.as_ref().filter(|_| around.iter().all(Option::is_none)) {
        bail!(
            "no sample is in a function with {name:?} in its name; `perftap report --top 100` lists those that have some"
        );
    }
    if let Some(path) = &report.html {
        console::emit_to(path, |out| html::write(&windows, None, out))?;
    }
    let (style, most) = (console::style(), report.top);
    if report.format.json {
        let mut fields = json::report(windows.last().map_or("", |window| &window.session), &windows);
        for (index, around) in around.iter().enumerate().filter(|_| report.function.is_some()) {
            fields["windows"][index]["function"] =
                around.as_ref().map(|around| detail::neighbours_json(&windows[index], around)).into();
        }
        console::emit_json(&fields)?;
    } else if let Some(path) = &report.html {
        if path != Path::new("-") {
            console::tell(&format!("wrote {}; open it in a browser", path.display()));
        }
    } else if report.function.is_some() || !report.by.is_empty() {
        let chosen = |(window, around): (&Window, &Option<calls::Neighbours>)| {
            let of_function = around.iter().flat_map(|around| {
                [
                    detail::neighbours(window, around, most, style),
                    detail::lines(window, Some(around.function), most, style),
                ]
            });
            summary::around(
                window,
                of_function
                    .chain(report.by.iter().map(|by| detail::breakdown(window, *by, most, style)))
                    .collect(),
                style,
            )
        };
        console::emit_text(&windows.iter().zip(&around).map(chosen).collect::<Vec<_>>().join("\n"))?;
    } else if let [only] = &windows[..] {
        console::emit_text(&summary::in_depth(only, most, style))?;
    } else {
        console::emit_text(&overview::render(&windows, style))?;
    }
    Ok(status(&windows))
}

/// The hottest that has the name, or else that has it in its name.
fn find_function(window: &Window, name: &str) -> Option<usize> {
    let named =
        hotness::of(&window.profile).into_iter().filter(|hotness| hotness.function.name.contains(name));
    named
        .max_by_key(|hotness| (hotness.function.name == name, hotness.total.weight))
        .map(|hotness| hotness.index)
}

/// What is sound in a damaged recording is shown, but a script must be able to tell.
pub fn status(windows: &[Window]) -> u8 {
    let damage: Vec<&String> = windows.iter().flat_map(|window| &window.damage).collect();
    damage.iter().for_each(|damage| console::tell(damage));
    u8::from(!damage.is_empty())
}

pub fn print(session: &str, windows: &[Window], format: Format) -> Result<()> {
    if format.json {
        return console::emit_json(&json::report(session, windows));
    }
    let summaries: Vec<String> =
        windows.iter().map(|window| summary::render(window, console::style())).collect();
    console::emit_text(&summaries.join("\n"))
}

//! The verb `report`.

use std::path::Path;

use anyhow::{Result, bail};
use perftap_common::metric;

use super::selection::load_selected;
use crate::analysis::Window;
use crate::analysis::calls::{self, CallersAndCallees};
use crate::cli::arguments::ReportArgs;
use crate::cli::flags::JsonFlag;
use crate::cli::print;
use crate::output::json::{DumpJson, ReportJson};
use crate::output::{html, text};
use crate::recording::read::ReadOptions;
use crate::support::console;
use crate::support::failure::{Failure, Outcome};

pub fn report(args: &ReportArgs) -> Outcome {
    let filter = args.selection.filter.filter();
    let options = match args.html {
        Some(_) => html::read_options(filter),
        None => ReadOptions { filter, ..ReadOptions::default() },
    };
    let mut windows = load_selected(&args.selection, &options)?;
    if args.dump {
        return print_dump(&windows, args.format);
    }
    if args.sort.is_some() && (args.format.json || args.html.is_some()) {
        console::tell(
            "--sort orders only the text report; the JSON and the page have both columns for every row",
        );
    }
    add_metrics(&mut windows, &args.metrics)?;
    let neighbours = find_neighbours(&windows, args.function.as_deref())?;
    if let Some(path) = &args.html {
        let function = args.function.as_deref();
        let page = html::Page {
            windows: &windows,
            diff: None,
            function,
            top: args.tables().max_rows(),
            breakdowns: &args.by,
        };
        console::emit_to(path, |out| html::write(&page, out))?;
    }
    if args.format.json {
        let mut json = ReportJson::new(windows.last().map_or("", |window| &window.session), &windows);
        if args.function.is_some() {
            json.add_function_views(&neighbours);
        }
        console::emit_json(&json)?;
    } else if let Some(path) = &args.html {
        if path != Path::new("-") {
            console::tell(&format!("wrote {}; open it in a browser", path.display()));
        }
    } else {
        console::emit_text(&render_text(&windows, &neighbours, args))?;
    }
    Ok(print::damage(&windows))
}

/// Prints the dump of the last of the windows that has one.
fn print_dump(windows: &[Window], format: JsonFlag) -> Outcome {
    let Some((window, dump)) = windows.iter().rev().find_map(|window| Some((window, window.dump.as_ref()?)))
    else {
        bail!(
            "only a snapshot, or a window that a trigger has fired, holds a dump; `perftap dump` takes one now"
        );
    };
    if windows.len() > 1 {
        console::tell(&format!("this is the dump of window {}; -w chooses another", window.number));
    }
    if format.json {
        console::emit_json(&DumpJson::of(dump))?;
    } else {
        console::emit_text(&text::dump::render(dump, print::style()))?;
    }
    Ok(print::damage(windows))
}

/// Adds the metrics that `definitions` derive from the recorded counters to each window.
fn add_metrics(windows: &mut [Window], definitions: &[String]) -> Result<(), Failure> {
    let counters: Vec<&str> =
        windows.iter().flat_map(|window| &window.counters).map(|counter| &*counter.name).collect();
    let metrics = metric::parse(&definitions.join(";"), &counters).map_err(Failure::usage)?;
    for window in windows {
        window.user_metrics.extend(metrics.iter().cloned());
    }
    Ok(())
}

/// Returns the callers and callees of `function` in each window. Fails if no window has that function.
fn find_neighbours<'a>(
    windows: &'a [Window],
    function: Option<&str>,
) -> Result<Vec<Option<CallersAndCallees<'a>>>> {
    let neighbours: Vec<_> = windows.iter().map(|window| calls::find(window, function?)).collect();
    if let Some(name) = function
        && neighbours.iter().all(Option::is_none)
    {
        bail!(
            "no sample is in a function with {name:?} in its name; \
             `perftap report --top 100` lists those that have some"
        );
    }
    Ok(neighbours)
}

fn render_text(
    windows: &[Window],
    neighbours: &[Option<CallersAndCallees<'_>>],
    args: &ReportArgs,
) -> String {
    let (style, tables) = (print::style(), &args.tables());
    if args.function.is_none() && args.by.is_empty() {
        return match windows {
            [only] => text::summary::render_in_depth(only, tables, style),
            _ => text::overview::render(windows, style),
        };
    }
    let mut reports = Vec::new();
    for (window, neighbours) in windows.iter().zip(neighbours) {
        let mut sections = Vec::new();
        if let Some(neighbours) = neighbours {
            sections.push(text::calls::render_callers_and_callees(neighbours, tables.max_rows(), style));
            sections.extend(text::calls::render_lines_of(neighbours, tables, style));
        }
        for breakdown in &args.by {
            sections.push(text::breakdown::render(window, *breakdown, tables, style));
        }
        reports.push(text::summary::render_sections(window, sections, style));
    }
    reports.join("\n")
}

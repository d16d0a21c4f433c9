//! The verb `report`.

use std::path::Path;
use std::slice;

use anyhow::{Result, bail};
use perftap_common::metric;

use super::selection::Selection;
use crate::analysis::calls::{self, CallersAndCallees};
use crate::analysis::{Window, trends};
use crate::cli::arguments::ReportArgs;
use crate::cli::flags::JsonFlag;
use crate::cli::print;
use crate::load;
use crate::output::json::{OverviewJson, ReportJson};
use crate::output::{html, text};
use crate::recording::read::ReadOptions;
use crate::support::console;
use crate::support::failure::{ExitStatus, Failure, Outcome};

/// A page shows at most this many windows in depth. The others are only in its trends.
const MAX_PAGE_WINDOWS: usize = 200;

/// Their samples are all in memory at once, so large windows get fewer places, down to those of a text report.
const MAX_PAGE_SAMPLES: u64 = 2_000_000;

/// The page's trends follow this many functions.
const PAGE_TREND_FUNCTIONS: usize = 12;

pub fn report(args: &ReportArgs) -> Outcome {
    let mut selection = Selection::of(&args.selection)?;
    let is_overview =
        selection.numbers.len() > 1 && !selection.is_merged && args.function.is_none() && args.by.is_empty();
    if args.sort.is_some() && (args.format.json || args.html.is_some() || is_overview) {
        console::tell(
            "--sort does not order the JSON, the page or an overview; it is for the text of one window",
        );
    }
    let mut status = ExitStatus::SUCCESS;
    if let Some(path) = &args.html {
        status = write_page(path, &selection, args)?;
        if !args.format.json {
            if path != Path::new("-") {
                console::tell(&format!("wrote {}; open it in a browser", path.display()));
            }
            return Ok(status);
        }
    }
    let wants_each_window = args.format.json || args.dump || args.function.is_some() || !args.by.is_empty();
    if selection.numbers.len() > text::overview::MAX_WINDOWS && !selection.is_merged && !wants_each_window {
        let merged = load_overview(&selection, args)?;
        if merged.parts.len() > text::overview::MAX_WINDOWS {
            console::emit_text(&text::trends::render(&merged, &args.tables(), print::style()))?;
            return Ok(print::damage(&[merged]));
        }
        // Only a few windows are long enough to have the stretch.
        selection.numbers = merged.parts.iter().map(|part| part.number).collect();
    }

    let mut windows =
        selection.load(&ReadOptions { filter: args.selection.filter.filter(), ..ReadOptions::default() })?;
    if args.dump {
        return print_dump(&windows, args.format);
    }
    add_metrics(&mut windows, &args.metrics)?;
    let neighbours = find_neighbours(&windows, args.function.as_deref())?;
    if args.format.json {
        let mut json = ReportJson::new(windows.last().map_or("", |window| &window.session), &windows);
        if args.function.is_some() {
            json.add_function_views(&neighbours);
        }
        console::emit_json(&json)?;
    } else {
        console::emit_text(&render_text(&windows, &neighbours, args))?;
    }
    // The page has told of any damage already.
    Ok(if args.html.is_some() { status } else { print::damage(&windows) })
}

fn load_overview(selection: &Selection, args: &ReportArgs) -> Result<Window> {
    let mut merged =
        load::load_overview(&selection.directory, &selection.numbers, &args.selection.filter.filter())?;
    add_metrics(slice::from_mut(&mut merged), &args.metrics)?;
    Ok(merged)
}

fn write_page(path: &Path, selection: &Selection, args: &ReportArgs) -> Outcome {
    let options = html::read_options(args.selection.filter.filter());
    let (mut windows, overview) = if selection.numbers.len() == 1 || selection.is_merged {
        (selection.load(&options)?, None)
    } else {
        let merged = load_overview(selection, args)?;
        let trends = trends::find(&merged, PAGE_TREND_FUNCTIONS);
        let mean_samples = merged.cpu_profile().samples() / merged.parts.len() as u64;
        let places = (MAX_PAGE_SAMPLES / mean_samples.max(1)) as usize;
        let numbers = trends::choose_windows(
            &merged,
            &trends,
            places.clamp(text::overview::MAX_WINDOWS, MAX_PAGE_WINDOWS),
        );
        let overview = (OverviewJson::new(&merged, trends), print::damage(slice::from_ref(&merged)));
        drop(merged);
        (load::load_windows(&selection.directory, &numbers, &options)?, Some(overview))
    };
    add_metrics(&mut windows, &args.metrics)?;
    let function = args.function.as_deref();
    find_neighbours(&windows, function)?;
    let (overview, status) = overview.unzip();
    let page = html::Page {
        windows: &windows,
        diff: None,
        overview: overview.as_ref(),
        function,
        top: args.tables().max_rows(),
        breakdowns: &args.by,
    };
    console::emit_to(path, |out| html::write(&page, out))?;
    Ok(status.unwrap_or_else(|| print::damage(&windows)))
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
    print::dump(dump, format)?;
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
            _ => text::overview::render(windows, tables, style),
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

//! `export`.

mod follow;

use std::io::IsTerminal;
use std::path::Path;

use super::report::status;
use super::selection::{directory_of, load_selection};
use crate::analysis::Window;
use crate::cli::arguments::Export;
use crate::output::export::feed::Feed;
use crate::output::export::plugin::Plugin;
use crate::output::export::{Format, profile_of};
use crate::recording::read::Choice;
use crate::support::console;
use crate::support::failure::{Failure, Outcome};

pub fn export(export: &Export) -> Outcome {
    if let Some(fault) = misuse(export) {
        return Err(Failure::Usage(fault.into()).into());
    }
    if let Some(plugin) = export.plugin.as_ref().filter(|_| export.follow) {
        return follow::follow(&directory_of(&export.selection)?, plugin, &export.output);
    }
    let choice = Choice { has_moments: export.format.is_none_or(Format::has_times), ..Choice::default() };
    let windows = load_selection(&export.selection, choice)?;
    for window in windows.iter().filter(|window| !window.is_complete) {
        console::tell(&format!("window {} is incomplete; `perftap report` says why", window.number));
    }
    if let Some(format) = export.format {
        tell_shortcomings(format, &windows, export.off_cpu);
        console::emit_to(&export.output, |out| format.write(&windows, export.off_cpu, out))?;
    }
    if let Some(path) = &export.plugin {
        Plugin::run(path, &export.output, |plugin| {
            windows.iter().try_for_each(|window| Feed::begin(plugin, window)?.end(plugin, window))
        })?;
    }
    Ok(status(&windows))
}

fn misuse(export: &Export) -> Option<&'static str> {
    let is_to_terminal = export.output == Path::new("-") && std::io::stdout().is_terminal();
    if export.off_cpu && !matches!(export.format, Some(Format::Folded | Format::Pprof)) {
        Some("blocked time has stacks but no samples; export it with --format folded or pprof")
    } else if export.format.is_some_and(Format::is_binary) && is_to_terminal {
        Some("that format is not text; name a file with -o")
    } else if export.follow && export.selection.filter.describe().is_some() {
        // A sample's region, rank or command may be written only after the sample.
        Some(
            "--follow gives every sample; choose among them in the plugin, or export once the window has closed",
        )
    } else {
        None
    }
}

fn tell_shortcomings(format: Format, windows: &[Window], is_off_cpu: bool) {
    let with_stacks: Vec<&Window> =
        windows.iter().filter(|window| !profile_of(window, is_off_cpu).stacks.is_empty()).collect();
    if with_stacks.is_empty() && is_off_cpu {
        console::tell(
            "there are no stacks that threads blocked in; they need a window with --off-cpu, and a view of the kernel",
        );
    } else if with_stacks.is_empty() && format.needs_stacks() {
        console::tell("there are no samples to export; a window has none with -F 0, or while its job sleeps");
    }
    let samplings: Vec<_> = with_stacks.iter().filter_map(|window| window.sampling.as_ref()).collect();
    let are_alike =
        samplings.windows(2).all(|two| two[0].event == two[1].event && two[0].rate == two[1].rate);
    if format.mixes_samples() && !is_off_cpu && !are_alike {
        console::tell(
            "the windows were sampled at different rates or on different events, so their samples do not add up; choose one with -w",
        );
    }
    for window in windows.iter().filter(|window| format.has_times() && window.calls_left_out > 0) {
        console::tell(&format!(
            "the time line of window {} lacks the {} shortest calls of regions",
            window.number, window.calls_left_out
        ));
    }
}

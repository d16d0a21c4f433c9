//! The verb `export`.

use std::io::IsTerminal;
use std::path::Path;

use anyhow::Result;

use super::selection::Selection;
use crate::analysis::{Rate, TimeKind, Window};
use crate::cli::arguments::ExportArgs;
use crate::cli::{print, signals};
use crate::output::export::plugin::{Plugin, WindowFeed};
use crate::output::export::{Destination, Format, Layout, WindowWriter, profile_of};
use crate::recording::filter::WallThreads;
use crate::recording::read::ReadOptions;
use crate::session::follow::{Backlog, RecordFollower, WindowFollower};
use crate::support::console;
use crate::support::failure::{ExitStatus, Failure, Outcome};

const ENDING_SIGNALS: [libc::c_int; 2] = [libc::SIGINT, libc::SIGTERM];

/// A scheduled window and a snapshot can be open at once.
const MAX_OPEN_WINDOWS: usize = 2;

const MIXED_SAMPLES: &str = "the windows were sampled at different rates or on different events, \
                             so their samples do not add up";

pub fn export(args: &ExportArgs) -> Outcome {
    check_usage(args)?;
    match (args.format, &args.plugin) {
        (Some(format), _) if args.follow => follow_in_format(args, format),
        (Some(format), _) => export_in_format(args, format),
        (None, Some(plugin)) if args.follow => follow_with_plugin(args, plugin),
        (None, Some(plugin)) => export_to_plugin(args, plugin),
        (None, None) => unreachable!("the parser requires a format or a plugin"),
    }
}

/// Whether the export has the time of every sample, as that to a plugin always does.
fn has_timeline(args: &ExportArgs) -> bool {
    args.format.is_none_or(|format| format.exporter().has_timeline)
}

fn read_options(args: &ExportArgs) -> ReadOptions {
    let mut filter = args.selection.filter.filter();
    // Other tools can leave threads out themselves.
    if filter.wall.is_some() {
        filter.wall = Some(WallThreads::All);
    }
    ReadOptions { filter, keeps_timeline: has_timeline(args), ..ReadOptions::default() }
}

fn select(args: &ExportArgs) -> Result<Selection> {
    let mut selection = Selection::of(&args.selection)?;
    // A timeline has all windows in one file anyway, and merging would lose their times.
    selection.is_merged &= !has_timeline(args);
    Ok(selection)
}

fn export_in_format(args: &ExportArgs, format: Format) -> Outcome {
    let destination = Destination::new(&args.output, format)?;
    let is_split = destination.has_file_for_each_window();
    let is_latest_only = format.exporter().layout == Layout::LatestOnly && !is_split;
    let mut selection = select(args)?;
    if is_latest_only && !selection.is_merged {
        selection.numbers.drain(..selection.numbers.len().saturating_sub(MAX_OPEN_WINDOWS + 1));
    }
    let mut windows = selection.load(&read_options(args))?;
    if is_latest_only {
        keep_only_latest(&mut windows);
    }
    tell_which_are_incomplete(&windows);
    for notice in describe_what_is_missing(format, &windows, args.off_cpu) {
        console::tell(&notice);
    }
    let samplings: Vec<_> =
        windows.iter().filter_map(|window| summed_sampling(format, window, args.off_cpu)).collect();
    if !is_split && samplings.windows(2).any(|pair| pair[0] != pair[1]) {
        console::tell(&format!("{MIXED_SAMPLES}; choose one with -w"));
    }
    if is_split || is_latest_only {
        let mut writer = WindowWriter::open(format, args.off_cpu, destination)?;
        for window in &windows {
            // The files are wanted even if nobody reads their names.
            let _ = writer.write(window)?;
        }
    } else {
        console::emit_to(&args.output, |out| format.write(&windows, args.off_cpu, out))?;
    }
    Ok(print::damage(&windows))
}

/// Leaves the latest window that has closed, or else the one that is open.
fn keep_only_latest(windows: &mut Vec<Window>) {
    if windows.len() < 2 {
        return;
    }
    let index = windows.iter().rposition(|window| !window.is_being_written).unwrap_or(windows.len() - 1);
    let latest = windows.swap_remove(index);
    console::tell(&format!(
        "that format holds one window, so this is window {}; choose another with -w",
        latest.number
    ));
    *windows = vec![latest];
}

fn export_to_plugin(args: &ExportArgs, plugin: &Path) -> Outcome {
    let windows = select(args)?.load(&read_options(args))?;
    tell_which_are_incomplete(&windows);
    Plugin::run(plugin, &args.output, |plugin| {
        for window in &windows {
            WindowFeed::begin(plugin, window)?.end(plugin, window)?;
        }
        Ok(())
    })?;
    Ok(print::damage(&windows))
}

fn follow_in_format(args: &ExportArgs, format: Format) -> Outcome {
    let destination = Destination::new(&args.output, format)?;
    let is_split = destination.has_file_for_each_window();
    let backlog = match format.exporter().layout {
        _ if is_split => Backlog::All,
        Layout::Appendable => Backlog::All,
        Layout::LatestOnly => Backlog::OnlyLatest,
        Layout::WholeFile => return Err(explain_whole_file(format).into()),
    };
    let (recording, options) = (args.selection.find_directory()?, read_options(args));
    let follower = WindowFollower::new(&recording, &options, backlog)?;
    let is_interrupted = prepare_to_follow()?;
    let mut writer = WindowWriter::open(format, args.off_cpu, destination)?;
    let mut status = ExitStatus::SUCCESS;
    let (mut last_notices, mut last_sampling) = (Vec::new(), None);
    follower.run(is_interrupted, |window| {
        let windows = std::slice::from_ref(&window);
        tell_which_are_incomplete(windows);
        // What holds for one window after another is told only once.
        let notices = describe_what_is_missing(format, windows, args.off_cpu);
        for notice in notices.iter().filter(|notice| !last_notices.contains(*notice)) {
            console::tell(&format!("at window {}, {notice}", window.number));
        }
        last_notices = notices;
        if let Some(sampling) = summed_sampling(format, &window, args.off_cpu).filter(|_| !is_split)
            && last_sampling.replace(sampling.clone()).is_some_and(|last| last != sampling)
        {
            console::tell(&format!("at window {}, {MIXED_SAMPLES}; name a directory with -o", window.number));
        }
        status = status.max(print::damage(windows));
        writer.write(&window)
    })?;
    Ok(status)
}

fn explain_whole_file(format: Format) -> Failure {
    let exporter = format.exporter();
    Failure::Usage(format!(
        "{} cannot be appended to, so --follow needs a file for each window; give -o DIR/ or -o 'job-{{window}}.{}'",
        exporter.name, exporter.extension
    ))
}

fn follow_with_plugin(args: &ExportArgs, plugin: &Path) -> Outcome {
    let recording = args.selection.find_directory()?;
    let mut follower = RecordFollower::new(&recording)?;
    let is_interrupted = prepare_to_follow()?;
    let mut status = ExitStatus::SUCCESS;
    let check_damage = |window| status = status.max(print::damage(&[window]));
    Plugin::run(plugin, &args.output, |plugin| follower.run(plugin, is_interrupted, check_damage))?;
    Ok(status)
}

/// Returns a function that says whether a signal has asked for the end.
fn prepare_to_follow() -> Result<impl Fn() -> bool> {
    console::hide_progress();
    Ok(signals::catch(&ENDING_SIGNALS)?)
}

fn check_usage(args: &ExportArgs) -> Result<(), Failure> {
    let exporter = args.format.map(Format::exporter);
    let filter = args.selection.filter.filter();
    if args.off_cpu && !exporter.is_some_and(|exporter| exporter.supports_off_cpu) {
        let exporters = Format::ALL.iter().map(|format| format.exporter());
        let names: Vec<&str> =
            exporters.filter(|exporter| exporter.supports_off_cpu).map(|exporter| exporter.name).collect();
        let names = names.join(" or ");
        return Err(Failure::Usage(format!(
            "blocked time has stacks but no samples; export it with --format {names}"
        )));
    }
    if filter.wall.is_some() && has_timeline(args) {
        return Err(Failure::usage(
            "waits have no place on a timeline; export --wall with --format folded, pprof, csv, json or openmetrics",
        ));
    }
    if filter.gpu && has_timeline(args) {
        return Err(Failure::usage(
            "a timeline has the GPU's work without --gpu; export --gpu with --format folded, pprof, csv, json or openmetrics",
        ));
    }
    let is_to_terminal = args.output == Path::new("-") && std::io::stdout().is_terminal();
    if is_to_terminal && !args.follow && exporter.is_some_and(|exporter| exporter.is_binary) {
        return Err(Failure::usage("that format is not text; name a file with -o"));
    }
    // A filter cannot be applied as samples arrive, since their region, rank or command may be written later.
    let follows_samples = args.follow && args.plugin.is_some();
    if follows_samples && !filter.selects_all() {
        return Err(Failure::usage(
            "--follow gives every sample; choose among them in the plugin, or export once the window has closed",
        ));
    }
    if follows_samples && filter.frames.is_some() {
        return Err(Failure::usage(
            "--follow gives every frame; export once the window has closed to use --frames",
        ));
    }
    Ok(())
}

fn tell_which_are_incomplete(windows: &[Window]) {
    for window in windows.iter().filter(|window| !window.is_complete) {
        console::tell(&format!("window {} is incomplete; `perftap report` says why", window.number));
    }
}

/// Returns how a window was sampled, if the format adds its samples to those of other windows.
fn summed_sampling(format: Format, window: &Window, is_off_cpu: bool) -> Option<(String, Rate, Vec<u64>)> {
    let is_summed = format.exporter().mixes_samples
        && !is_off_cpu
        && window.time_view.is_none()
        && !window.profile.stacks.is_empty();
    let sampling = window.sampling.as_ref().filter(|_| is_summed)?;
    Some((sampling.event.clone(), sampling.rate, sampling.mixed_hertz.clone()))
}

/// Returns a notice for anything that the export will lack or misrepresent.
fn describe_what_is_missing(format: Format, windows: &[Window], is_off_cpu: bool) -> Vec<String> {
    let exporter = format.exporter();
    let mut notices: Vec<String> = Vec::new();
    let with_stacks: Vec<&Window> =
        windows.iter().filter(|window| !profile_of(window, is_off_cpu).stacks.is_empty()).collect();
    if with_stacks.is_empty() && is_off_cpu {
        notices.push("there are no stacks that threads blocked in; they need a window with --off-cpu".into());
    } else if with_stacks.is_empty() && windows.iter().any(|window| window.time_kind() == Some(TimeKind::Gpu))
    {
        notices.push("there is no GPU work to export; `perftap report` says why".into());
    } else if with_stacks.is_empty() && exporter.needs_stacks {
        notices.push(
            "there are no samples to export; a window has none with -F 0, or while its job sleeps".into(),
        );
    }
    if matches!(format, Format::Perfetto) && with_stacks.iter().any(|window| window.has_mixed_rates()) {
        notices.push(
            "processes were sampled at different rates, and Perfetto counts every sample as one; \
             compare samples only within a process, or record with -F"
                .into(),
        );
    }
    for window in windows.iter().filter(|window| exporter.has_timeline && window.calls_left_out > 0) {
        notices.push(format!(
            "the time line of window {} lacks the {} shortest calls of regions",
            window.number, window.calls_left_out
        ));
    }
    notices
}

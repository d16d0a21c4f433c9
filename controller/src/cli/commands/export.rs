//! The verb `export`.

use std::io::IsTerminal;
use std::path::Path;

use super::selection::load_selected;
use crate::analysis::{TimeKind, Window};
use crate::cli::arguments::ExportArgs;
use crate::cli::{print, signals};
use crate::output::export::plugin::{Plugin, WindowFeed};
use crate::output::export::{Format, profile_of};
use crate::recording::filter::WallThreads;
use crate::recording::read::ReadOptions;
use crate::session::follow::Follower;
use crate::support::console;
use crate::support::failure::{ExitStatus, Failure, Outcome};

pub fn export(args: &ExportArgs) -> Outcome {
    check_usage(args)?;
    if let Some(plugin) = &args.plugin
        && args.follow
    {
        return follow(&args.selection.find_directory()?, plugin, &args.output);
    }
    // A plugin gets the time of every sample.
    let has_timeline = args.format.is_none_or(|format| format.exporter().has_timeline);
    let mut filter = args.selection.filter.filter();
    // Other tools can leave threads out themselves.
    filter.wall = filter.wall.and(Some(WallThreads::All));
    let windows = load_selected(
        &args.selection,
        &ReadOptions { filter, keeps_timeline: has_timeline, ..ReadOptions::default() },
    )?;
    for window in windows.iter().filter(|window| !window.is_complete) {
        console::tell(&format!("window {} is incomplete; `perftap report` says why", window.number));
    }
    if let Some(format) = args.format {
        tell_what_is_missing(format, &windows, args.off_cpu);
        console::emit_to(&args.output, |out| format.write(&windows, args.off_cpu, out))?;
    }
    if let Some(path) = &args.plugin {
        Plugin::run(path, &args.output, |plugin| {
            for window in &windows {
                WindowFeed::begin(plugin, window)?.end(plugin, window)?;
            }
            Ok(())
        })?;
    }
    Ok(print::damage(&windows))
}

fn follow(recording: &Path, plugin: &Path, output: &Path) -> Outcome {
    let mut follower = Follower::new(recording)?;
    console::hide_progress();
    let is_interrupted = signals::catch(&[libc::SIGINT, libc::SIGTERM])?;
    let mut status = ExitStatus::SUCCESS;
    let check_damage = |window| status = status.max(print::damage(&[window]));
    Plugin::run(plugin, output, |plugin| follower.run(plugin, is_interrupted, check_damage))?;
    Ok(status)
}

fn check_usage(args: &ExportArgs) -> Result<(), Failure> {
    let exporter = args.format.map(Format::exporter);
    if args.off_cpu && !exporter.is_some_and(|exporter| exporter.supports_off_cpu) {
        let exporters = Format::ALL.iter().map(|format| format.exporter());
        let names: Vec<&str> =
            exporters.filter(|exporter| exporter.supports_off_cpu).map(|exporter| exporter.name).collect();
        let names = names.join(" or ");
        return Err(Failure::Usage(format!(
            "blocked time has stacks but no samples; export it with --format {names}"
        )));
    }
    if args.selection.filter.filter().wall.is_some() && exporter.is_none_or(|exporter| exporter.has_timeline)
    {
        return Err(Failure::usage(
            "waits have no place on a timeline; export --wall with --format folded, pprof, csv or json",
        ));
    }
    if args.selection.filter.filter().gpu && exporter.is_none_or(|exporter| exporter.has_timeline) {
        return Err(Failure::usage(
            "a timeline has the GPU's work without --gpu; export --gpu with --format folded, pprof, csv or json",
        ));
    }
    let is_to_terminal = args.output == Path::new("-") && std::io::stdout().is_terminal();
    if is_to_terminal && exporter.is_some_and(|exporter| exporter.is_binary) {
        return Err(Failure::usage("that format is not text; name a file with -o"));
    }
    // A filter cannot be applied as samples arrive, since their region, rank or command may be written later.
    if args.follow && !args.selection.filter.filter().selects_all() {
        return Err(Failure::usage(
            "--follow gives every sample; choose among them in the plugin, or export once the window has closed",
        ));
    }
    if args.follow && args.selection.filter.filter().frames.is_some() {
        return Err(Failure::usage(
            "--follow gives every frame; export once the window has closed to use --frames",
        ));
    }
    Ok(())
}

/// Tells the user of anything that the export will lack or misrepresent.
fn tell_what_is_missing(format: Format, windows: &[Window], is_off_cpu: bool) {
    let exporter = format.exporter();
    let with_stacks: Vec<&Window> =
        windows.iter().filter(|window| !profile_of(window, is_off_cpu).stacks.is_empty()).collect();
    if with_stacks.is_empty() && is_off_cpu {
        console::tell("there are no stacks that threads blocked in; they need a window with --off-cpu");
    } else if with_stacks.is_empty() && windows.iter().any(|window| window.time_kind() == Some(TimeKind::Gpu))
    {
        console::tell("there is no GPU work to export; `perftap report` says why");
    } else if with_stacks.is_empty() && exporter.needs_stacks {
        console::tell("there are no samples to export; a window has none with -F 0, or while its job sleeps");
    }
    let samplings: Vec<_> = with_stacks.iter().filter_map(|window| window.sampling.as_ref()).collect();
    let are_sampled_alike = samplings.windows(2).all(|pair| {
        pair[0].event == pair[1].event
            && pair[0].rate == pair[1].rate
            && pair[0].mixed_hertz == pair[1].mixed_hertz
    });
    if exporter.mixes_samples
        && !is_off_cpu
        && windows.iter().all(|window| window.time_view.is_none())
        && !are_sampled_alike
    {
        console::tell(
            "the windows were sampled at different rates or on different events, \
             so their samples do not add up; choose one with -w",
        );
    }
    if matches!(format, Format::Perfetto) && with_stacks.iter().any(|window| window.has_mixed_rates()) {
        console::tell(
            "processes were sampled at different rates, and Perfetto counts every sample as one; \
             compare samples only within a process, or record with -F",
        );
    }
    for window in windows.iter().filter(|window| exporter.has_timeline && window.calls_left_out > 0) {
        console::tell(&format!(
            "the time line of window {} lacks the {} shortest calls of regions",
            window.number, window.calls_left_out
        ));
    }
}

//! `export`.

use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use perftap_common::control::Session;
use perftap_common::recording::{WindowNumber, directory};

use super::report::{directory_of, load_selection, status};
use crate::cli::Export;
use crate::export::plugin::{Plugin, Progress};
use crate::export::{Format, profile_of};
use crate::failure::{Failure, Outcome};
use crate::reading::Choice;
use crate::{console, loading};

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// An open window is read anew each time, so the pause grows with it.
const PAUSE_FACTOR: u32 = 3;

pub fn export(export: &Export) -> Outcome {
    let choice = Choice {
        filter: export.selection.filter.clone(),
        has_moments: export.format.is_none_or(Format::has_times),
        ..Choice::default()
    };
    if export.off_cpu && !matches!(export.format, Some(Format::Folded | Format::Pprof)) {
        return Err(Failure::Usage(
            "blocked time has stacks but no samples; export it with --format folded or pprof".into(),
        )
        .into());
    }
    if export.format.is_some_and(Format::is_binary)
        && export.output == Path::new("-")
        && std::io::stdout().is_terminal()
    {
        return Err(Failure::Usage("that format is not text; name a file with -o".into()).into());
    }
    if let Some(plugin) = export.plugin.as_ref().filter(|_| export.follow) {
        let output = directory_of(&export.selection)?;
        return Plugin::run(plugin, &export.output, |plugin| follow(plugin, &output, &choice)).map(|()| 0);
    }
    let windows = load_selection(&export.selection, choice)?;
    if windows.iter().all(|window| profile_of(window, export.off_cpu).stacks.is_empty()) {
        console::tell(match export.off_cpu {
            true => {
                "there are no stacks that threads blocked in; they need a window with --off-cpu, and a view of the kernel"
            }
            false => "there are no samples to export; a window has none with -F 0, or while its job sleeps",
        });
    }
    for window in &windows {
        if !window.is_complete {
            console::tell(&format!("window {} is incomplete; `perftap report` says why", window.number));
        }
        if window.calls_left_out > 0 && export.format.is_some_and(Format::has_times) {
            console::tell(&format!(
                "the time line of window {} lacks the {} shortest calls of regions",
                window.number, window.calls_left_out
            ));
        }
    }
    if let Some(format) = export.format {
        console::emit_to(&export.output, |out| format.write(&windows, export.off_cpu, out))?;
    }
    if let Some(path) = &export.plugin {
        Plugin::run(path, &export.output, |plugin| {
            windows.iter().try_for_each(|window| {
                plugin.advance(window, &mut Progress::default()).and_then(|()| plugin.conclude(window))
            })
        })?;
    }
    Ok(status(&windows))
}

/// Feeds the plugin until no live session records in `output`, or until Ctrl-C.
fn follow(plugin: &mut Plugin, output: &Path, choice: &Choice) -> Result<()> {
    let is_interrupted = console::watch_for_interrupt()?;
    let is_ours = |session: &Session| {
        std::path::absolute(output).is_ok_and(|own| own == session.output())
            || same_directory(output, session.output())
    };
    let (mut done, mut progress) = (WindowNumber(0), Progress::default());
    loop {
        let began = Instant::now();
        let mut sessions = Session::all_live();
        sessions.retain(is_ours);
        if sessions.is_empty() && done.0 == 0 && !output.exists() {
            bail!(
                "there is no recording at {}, and no session records there; launch the job first",
                output.display()
            );
        }
        let is_last = sessions.is_empty() || is_interrupted();
        // Until every agent has answered, some may be yet to write or close their files.
        let is_settled = |session: &Session, number| {
            let has_answered = session
                .members
                .iter()
                .all(|member| !member.is_serving() || member.slot.has_carried_out(session.wanted.sequence));
            let is_open = session.wanted.order.as_ref().is_some_and(|order| order.window == number);
            Some(number) < session.wanted.last_window
                || (Some(number) == session.wanted.last_window && !is_open && has_answered)
                || session.wanted.last_window.is_none()
        };
        let mut numbers = directory::windows(output).unwrap_or_default();
        numbers.retain(|number| *number > done);
        for number in numbers {
            // One that is newer than our look at the sessions may have only just opened.
            let has_closed = is_last || sessions.iter().all(|session| is_settled(session, number));
            let window =
                loading::load_live(output, number, choice).filter(|window| window.start_unix_ns.is_some());
            window.iter().try_for_each(|window| plugin.advance(window, &mut progress))?;
            if !is_last
                && (!has_closed
                    || window.as_ref().is_none_or(|window| window.is_being_written)
                        && Some(number) >= directory::windows(output)?.pop())
            {
                break;
            }
            window.iter().try_for_each(|window| plugin.conclude(window))?;
            (done, progress) = (number, Progress::default());
        }
        if is_last {
            return Ok(());
        }
        std::thread::sleep((began.elapsed() * PAUSE_FACTOR).max(LOOK_EVERY));
    }
}

fn same_directory(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

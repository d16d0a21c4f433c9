//! The verbs that command a live session: `arm`, `start`, `record`, `stop`, `snapshot` and `exit`.

use anyhow::Result;
use serde::Serialize;

use crate::cli::arguments::{ArmArgs, RecordArgs, SnapshotArgs, StartArgs};
use crate::cli::flags::ControlFlags;
use crate::cli::{print, signals};
use crate::output::json::SCHEMA;
use crate::output::records::Pending;
use crate::output::status::SessionStatus;
use crate::session::connect;
use crate::session::options::{ScheduleOptions, StartOptions};
use crate::session::verbs::{Closed, Opened, StartMode, Verbs};
use crate::support::console;
use crate::support::failure::{ExitStatus, Failure, Outcome};

pub const RECORD_WITH_LAST: &str = "a flight recorder has no end to wait for; use `perftap start --last`";

/// What `start --json` and `arm --json` print.
#[derive(Serialize)]
struct StartJson<'a> {
    schema: u32,
    session: &'a str,
    window: Option<u32>,
    label: &'a Option<String>,
    /// Whether this command has opened the window.
    opened: bool,
    pending: Option<&'a Pending>,
    warnings: &'a [String],
}

pub fn arm(args: &ArmArgs) -> Outcome {
    let options = StartOptions { measure: args.measure.options(), ..StartOptions::default() };
    start_or_arm(&args.control, &options, StartMode::Arm)
}

pub fn start(args: &StartArgs) -> Outcome {
    start_or_arm(&args.control, &args.options(), StartMode::Measure)
}

fn start_or_arm(flags: &ControlFlags, options: &StartOptions, mode: StartMode) -> Outcome {
    let mut session = connect::connect_to_start(&flags.options(), flags.nodes.prepare().as_ref(), options)?;
    let opened = session.start(options, mode)?;
    print_opened(&opened, &options.schedule, flags)?;
    for warning in &opened.warnings {
        console::tell(warning);
    }
    print::faults(opened.faults)
}

fn print_opened(opened: &Opened, schedule: &ScheduleOptions, flags: &ControlFlags) -> Result<()> {
    let Opened { status, is_new, .. } = opened;
    // A window that is open beside a new schedule is not this command's.
    let window = status.window.as_ref().filter(|_| !schedule.is_deferred());
    let pending = schedule.kind().map_or(status.pending.as_ref(), |kind| status.pending_of(kind));
    if flags.format.json {
        console::emit_json(&StartJson {
            schema: SCHEMA,
            session: &status.session,
            window: window.map(|window| window.index.0),
            label: window.map_or(&schedule.label, |window| &window.label),
            opened: *is_new && window.is_some(),
            pending,
            warnings: &opened.warnings,
        })?;
        if *is_new {
            return Ok(());
        }
    }
    let name = &status.session;
    let size =
        if flags.nodes.is_remote() { format!(" for {}", status.describe_size()) } else { String::new() };
    console::tell(&match (window, pending) {
        (Some(window), _) if *is_new => format!("window {} of {name} is open{size}", window.index),
        (Some(window), _) => {
            format!("window {} of {name} was open already, and goes on as it was", window.index)
        }
        (None, _) if status.armed => format!("{name} is armed{size}; `perftap start` begins its window"),
        (None, Some(pending)) if *is_new => format!("{name} is waiting{size}: {}", pending.description),
        (None, Some(pending)) => {
            format!("{name} was waiting already, and goes on as it was: {}", pending.description)
        }
        (None, None) => format!("{name} has fired already"),
    });
    Ok(())
}

/// Takes a timed window of a live session, or the windows of a schedule.
pub fn record(args: &RecordArgs) -> Outcome {
    let (flags, options) = (&args.start.control, args.start.options());
    let schedule = &options.schedule;
    let relays_trigger =
        flags.nodes.is_remote() && (schedule.condition.is_some() || schedule.at_region.is_some());
    if schedule.last.is_some() && !relays_trigger {
        return Err(Failure::usage(RECORD_WITH_LAST).into());
    }
    if schedule.duration.is_none() && schedule.last.is_none() {
        return Err(Failure::usage("say what to record: --for TIME on a session's job, or -- CMD").into());
    }
    if args.gpu {
        let message = "a GPU's runtime loads its tracer as it starts; launch the job with `perftap run --gpu`, \
                       and every window of it traces the GPU";
        return Err(Failure::usage(message).into());
    }
    if args.setup.is_any_given() {
        let message = "-o, --poll and --flush are fixed when a session begins; \
                       give them to `perftap run` or `perftap attach`";
        return Err(Failure::usage(message).into());
    }
    // Ctrl-C closes the window early, and it is still printed.
    let is_interrupted = signals::catch(&[libc::SIGINT])?;
    let mut session = connect::connect_to_start(&flags.options(), flags.nodes.prepare().as_ref(), &options)?;
    let closed = session.record(&options, &is_interrupted)?;
    print_closed(&*session, closed, flags)
}

pub fn stop(flags: &ControlFlags) -> Outcome {
    let mut session = connect_as(flags)?;
    let stopped = session.stop()?;
    tell_what_was_stopped(&stopped.before);
    if stopped.closed.may_be_gone && !flags.format.json {
        // The session was stopped already, so the verb has succeeded even if the summary cannot be printed.
        let summary = session.read(stopped.closed);
        if let Some(windows) = &summary.windows
            && let Err(error) = print::windows(session.name(), None, windows, flags.format)
        {
            console::tell(&format!("{error:#}"));
        }
        return print::faults(summary.faults);
    }
    print_closed(&*session, stopped.closed, flags)
}

/// Tells what a stop has found. An open window needs no notice, since its summary follows.
fn tell_what_was_stopped(before: &SessionStatus) {
    let name = &before.session;
    for pending in before.all_pending() {
        console::tell(&format!("cancelled for {name}: {}", pending.description));
    }
    if before.window.is_some() {
        return;
    }
    if before.armed {
        console::tell(&format!("{name} is no longer armed"));
    } else if before.pending.is_none() {
        console::tell(&match before.last_window {
            Some(window) => format!("no window of {name} is open; the last one was {window}"),
            None => format!("no window of {name} is open; `perftap start` opens one"),
        });
    }
}

pub fn snapshot(args: &SnapshotArgs) -> Outcome {
    let mut session = connect_as(&args.control)?;
    let closed = session.snapshot(args.label.as_deref())?;
    print_closed(&*session, closed, &args.control)
}

pub fn exit(flags: &ControlFlags) -> Outcome {
    let mut session = match connect_as(flags) {
        Ok(session) => session,
        Err(error) if flags.nodes.is_remote() => return Err(error),
        Err(error) => {
            let name = flags.session.selector().name_if_exited().ok_or(error)?;
            console::tell(&format!("session {name} has exited already"));
            print::windows(name.as_str(), None, &[], flags.format)?;
            return Ok(ExitStatus::SUCCESS);
        }
    };
    let closed = session.exit()?;
    console::tell(&format!("session {} has ended; its job goes on", session.name()));
    print_closed(&*session, closed, flags)
}

fn connect_as(flags: &ControlFlags) -> Result<Box<dyn Verbs>> {
    connect::connect(&flags.options(), flags.nodes.prepare().as_ref())
}

fn print_closed(session: &dyn Verbs, closed: Closed, flags: &ControlFlags) -> Outcome {
    let output = flags.format.json.then(|| session.status().status.output);
    print::summary(session.name(), output.as_deref(), session.read(closed), flags.format)
}

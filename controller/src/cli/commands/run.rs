//! `run`: become the job, with an agent.
//!
//! Wrong usage is refused before anything starts. After that the job comes first: whatever goes
//! wrong with its session is said, and the job runs all the same.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use perftap_agent::outside::Reservation;
use perftap_agent::probe;
use perftap_common::control::{self, Client, DEFAULT_TIMEOUT, Request, Session};
use perftap_common::name::SessionName;
use perftap_common::process::ProcessId;
use perftap_common::settings::{self, Launch};
use perftap_common::spec::Changes;

use crate::cli::arguments::Run;
use crate::launch::job::{self, Plan};
use crate::launch::program;
use crate::support::failure::{Failure, Outcome};
use crate::support::{console, shared_library};

/// A job that is to be measured from its start waits this long for a busy session.
const START_TIMEOUT: Duration = Duration::from_secs(10);

pub fn run(run: &Run) -> Outcome {
    let starts = run.start || run.when.is_pending();
    if !starts && (run.when.label.is_some() || run.when.duration.is_some()) {
        return Err(Failure::Usage(
            "--label and --for are for a window; add --start, or give them to `perftap start`".into(),
        )
        .into());
    }
    let name = SessionName::after_program(Path::new(&run.command[0]));
    let mut plan = Plan::new(&run.which, &run.setup, run.forward.forward_shm.as_ref(), &run.what, name)?;
    let request = run.when.request(&plan.settings.defaults, Changes::default(), 0)?;
    let program = program::locate(&run.command[0])?;

    let (reservation, failure) = match begin_session(run, &mut plan, &program, starts.then_some(&request)) {
        Ok((reservation, library)) => {
            (reservation, job::exec(&run.command, plan.environment(library.as_deref())))
        }
        Err(error) => {
            console::tell(&format!("{error:#}"));
            console::tell("running the job with no agent; `perftap attach PID` can give it one later");
            (None, job::exec(&run.command, std::env::vars_os()))
        }
    };
    reservation.into_iter().for_each(Reservation::cancel);
    Err(failure.into())
}

/// Returns the library to preload, unless the agent is outside.
fn begin_session(
    run: &Run,
    plan: &mut Plan,
    program: &Path,
    request: Option<&Request>,
) -> Result<(Option<Reservation>, Option<PathBuf>)> {
    if let Err(error) = plan.check_output() {
        console::tell(&error.to_string());
        let prefix = format!("{}-", plan.settings.session.default_output().display());
        plan.set_output(tempfile::Builder::new().prefix(&prefix).tempdir()?.keep());
        console::tell(&format!("recording in {} instead", plan.settings.output.display()));
    }
    if let Some(Err(why)) = plan.settings.defaults.cpus.as_ref().map(probe::check_cpus) {
        console::tell(&format!("no window will open: {why}"));
    }
    let me = ProcessId::current().context("/proc is not mounted for this pid namespace; mount it")?;
    plan.variables.set(settings::LAUNCH, Launch::of(me).to_string());

    let library = (!run.outside).then(|| library_for(program)).flatten();
    let reservation = match library {
        Some(_) => match Reservation::new(&plan.settings, me) {
            Err(control::Error::Busy) => {
                console::tell("other processes keep the session busy; the job's agent will join it late");
                None
            }
            reservation => reservation?,
        },
        None => plan.start_outside_agent(Some(me.pid)).map(|()| None)?,
    };
    if let Some(request) = request {
        let began = Instant::now();
        let started = loop {
            match start_window(plan, request, library.is_some()) {
                // The rank that holds the lock may not have made the board yet.
                Err(control::Error::Busy | control::Error::Gone) if began.elapsed() < START_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                outcome => break outcome,
            }
        };
        started.unwrap_or_else(|error| console::tell(&error.to_string()));
    }
    Ok((reservation, library))
}

fn start_window(plan: &Plan, request: &Request, is_preloaded: bool) -> control::Result<()> {
    let session = Session::read(&plan.settings.segment)?;
    if !is_preloaded {
        return Client::new(session, DEFAULT_TIMEOUT).telling(console::tell).start(request).map(drop);
    }
    // The agent comes with the `exec`, and opens the window before the job's `main`.
    session.board.start(request).map(drop)
}

/// `None`, and says why, if the job has to be measured from outside.
fn library_for(program: &Path) -> Option<PathBuf> {
    let outcome = if let Some(obstacle) = program::obstacle_to_preloading(program) {
        Err(format!("{} {obstacle}", program.display()))
    } else if !probe::can_run_inside() {
        Err("both close_range and unshare are refused here".into())
    } else {
        shared_library::path().map_err(|error| error.to_string())
    };
    outcome
        .inspect_err(|why| console::tell(&format!("measuring from outside, as with --outside: {why}")))
        .ok()
}

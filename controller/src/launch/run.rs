//! Replaces this process with a job that has an agent, as `perftap run` does.
//!
//! Wrong usage is refused before anything starts. After that the job comes first: whatever goes wrong with
//! its session, the user is told and the job runs all the same.

use std::convert::Infallible;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use perftap_agent::outside::Reservation;
use perftap_agent::probe;
use perftap_common::control::{self, Session, StartRequest};
use perftap_common::name::SessionName;
use perftap_common::process::{Pid, ProcessId};
use perftap_common::settings::{self, Launch};
use perftap_common::spec::SpecChanges;

use super::exec::{Environment, exec};
use super::plan::{LaunchOptions, LaunchPlan};
use super::{outside_agent, program};
use crate::session::local::LocalSession;
use crate::session::options::ScheduleOptions;
use crate::session::verbs::ControlOptions;
use crate::support::failure::Failure;
use crate::support::{console, shared_library};

/// How long a job that is to be measured from its start waits for a busy session.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const START_RETRY_INTERVAL: Duration = Duration::from_millis(20);

pub struct RunOptions {
    /// The program and its arguments. It is never empty.
    pub command: Vec<OsString>,
    pub launch: LaunchOptions,
    /// Whether to open a window before the job begins. A deferred `schedule` is set even without this.
    pub starts: bool,
    pub schedule: ScheduleOptions,
    /// Whether to use an outside agent even if the library could be preloaded.
    pub is_outside: bool,
}

/// The agent that the job will have once it is executed.
enum JobAgent {
    Outside,
    Preloaded {
        library: PathBuf,
        /// The slot on the board that is kept for the agent, so that no command is issued without it.
        reservation: Option<Box<Reservation>>,
    },
}

/// Executes the job, and returns only if that fails.
///
/// # Safety
///
/// The process must have only one thread, since it forks to probe the kernel.
pub unsafe fn run(options: &RunOptions) -> Result<Infallible> {
    let RunOptions { command, schedule, .. } = options;
    let starts = options.starts || schedule.is_deferred();
    if !starts && (schedule.label.is_some() || schedule.duration.is_some()) {
        let message = "--label and --for are for a window; add --start, or give them to `perftap start`";
        return Err(Failure::usage(message).into());
    }
    let mut plan = LaunchPlan::new(&options.launch, SessionName::after_program(Path::new(&command[0])))?;
    let request = schedule.request(&plan.settings.defaults, SpecChanges::default(), 0)?;
    let program = program::locate(&command[0])?;
    plan.note_command(command, &program);

    // SAFETY: The caller guarantees that the process has only one thread.
    let agent = match unsafe { begin_session(&mut plan, &program, options.is_outside) } {
        Ok(agent) => agent,
        Err(error) => {
            console::tell(&format!("{error:#}"));
            console::tell("running the job with no agent; `perftap attach PID` can give it one later");
            return Err(exec(command, &Environment::inherited()).into());
        }
    };
    if starts && let Err(error) = retry_while_busy(|| issue_start(&plan, &request, &agent)) {
        console::tell(&error.to_string());
    }
    let (library, reservation) = match agent {
        JobAgent::Outside => (None, None),
        JobAgent::Preloaded { library, reservation } => (Some(library), reservation),
    };
    let mut environment = Environment::for_session(&plan.variables, library.as_deref());
    environment.extend(&plan.gpu_variables);
    let failure = exec(command, &environment);
    if let Some(reservation) = reservation {
        reservation.cancel();
    }
    Err(failure.into())
}

/// Starts an outside agent for this process, or reserves a slot for a preloaded one.
///
/// # Safety
///
/// The process must have only one thread.
unsafe fn begin_session(plan: &mut LaunchPlan, program: &Path, is_outside: bool) -> Result<JobAgent> {
    if let Err(error) = plan.prepare_output() {
        console::tell(&error.to_string());
        let prefix = format!("{}-", plan.settings.session.default_output().display());
        plan.set_output(tempfile::Builder::new().prefix(&prefix).tempdir()?.keep());
        console::tell(&format!("recording in {} instead", plan.settings.output.display()));
    }
    if let Some(cpus) = &plan.settings.defaults.cpus
        && let Err(error) = probe::check_cpus(cpus)
    {
        console::tell(&format!("no window will open: {error}"));
    }
    let job = ProcessId::current().context("/proc is not mounted for this pid namespace; mount it")?;
    plan.variables.set(settings::LAUNCH, Launch::of(job).to_string());
    // The first process of a container would adopt the monitor, and then find it among its children.
    if job.pid != Pid(1) {
        plan.start_gpu_monitor();
    }

    // SAFETY: The caller guarantees that the process has only one thread.
    let library = if is_outside { None } else { unsafe { library_to_preload(program) } };
    let Some(library) = library else {
        allow_reading_memory(outside_agent::spawn(
            &plan.variables,
            &outside_agent::Target::Process(job.pid),
        )?);
        return Ok(JobAgent::Outside);
    };
    let reservation = match Reservation::new(&plan.settings, job) {
        Err(control::Error::Busy) => {
            console::tell("other processes keep the session busy; the job's agent will join it late");
            None
        }
        reservation => reservation?,
    };
    Ok(JobAgent::Preloaded { library, reservation: reservation.map(Box::new) })
}

/// Lets `agent` read this process's memory, which Yama otherwise allows only its ancestors. Python's frames are
/// read there. The permission survives `exec`, but does not pass to children.
fn allow_reading_memory(agent: Pid) {
    // SAFETY: The call takes no pointer. It fails if the kernel has no Yama, and then nothing is needed.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(agent.0), 0, 0, 0) };
}

/// Returns the library to preload into `program`. If it cannot be, tells the user why and returns `None`.
///
/// # Safety
///
/// The process must have only one thread.
unsafe fn library_to_preload(program: &Path) -> Option<PathBuf> {
    // SAFETY: The caller guarantees that the process has only one thread.
    let can_isolate_thread = || unsafe { probe::can_isolate_thread() };
    let reason = if let Some(obstacle) = program::obstacle_to_preloading(program) {
        format!("{} {obstacle}", program.display())
    } else if !can_isolate_thread() {
        "both close_range and unshare are refused here".into()
    } else {
        match shared_library::unpack() {
            Ok(library) => return Some(library),
            Err(error) => error.to_string(),
        }
    };
    console::tell(&format!("measuring from outside, as with --outside: {reason}"));
    None
}

fn issue_start(plan: &LaunchPlan, request: &StartRequest, agent: &JobAgent) -> control::Result<()> {
    let session = Session::read(&plan.settings.segment)?;
    match agent {
        JobAgent::Outside => {
            LocalSession::new(session, &ControlOptions::default()).issue_start(request).map(drop)
        }
        // There is no answer to wait for. The agent comes with the `exec`, and opens the window before
        // `main`.
        JobAgent::Preloaded { .. } => session.board.start(request).map(drop),
    }
}

/// Repeats `attempt` for up to [`START_TIMEOUT`] while other ranks, which are launched at the same moment,
/// hold the session's lock.
fn retry_while_busy(attempt: impl Fn() -> control::Result<()>) -> control::Result<()> {
    let began = Instant::now();
    loop {
        match attempt() {
            // The session is `Gone` while the rank that holds the lock has yet to create the board.
            Err(control::Error::Busy | control::Error::Gone) if began.elapsed() < START_TIMEOUT => {
                std::thread::sleep(START_RETRY_INTERVAL);
            }
            outcome => return outcome,
        }
    }
}

//! Measures a command from its first instruction to its exit, as `perftap record -- CMD` does.
//!
//! This process is both the command's parent and its outside agent. That works for any program, and sees
//! the command to its very end.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use nix::unistd::{ForkResult, fork};
use perftap_agent::outside::{Outside, raise_limits};
use perftap_common::control::Session;
use perftap_common::name::SessionName;
use perftap_common::process::{Pid, Stat};
use perftap_common::spec::SpecChanges;

use super::exec::{Environment, exec};
use super::plan::{LaunchOptions, LaunchPlan};
use super::program;
use super::signal_forwarding::SignalForwarder;
use crate::session::local::LocalSession;
use crate::session::options::ScheduleOptions;
use crate::session::verbs::{Closed, ControlOptions, Fault, Summary, Verbs};
use crate::support::failure::{self, ExitStatus};
use crate::support::shared_library;

/// A command that has been measured and has ended.
pub struct RecordedCommand {
    /// The command's status, as a shell would give it.
    pub status: ExitStatus,
    /// The name of the session that measured it.
    pub session: String,
    pub summary: Summary,
}

/// Runs `command`, which must not be empty, and measures it on `schedule`.
///
/// # Safety
///
/// The process must have only one thread, since it forks.
pub unsafe fn record_command(
    command: &[OsString],
    launch: &LaunchOptions,
    schedule: &ScheduleOptions,
    control: &ControlOptions,
) -> Result<RecordedCommand> {
    let name = SessionName::after_program(Path::new(&command[0]));
    let mut plan = LaunchPlan::new(launch, name.clone())?;
    if launch.selector.named()?.is_none() {
        // Two recordings of the same program must not become one session.
        plan.settings.segment = plan.variables.segment(&format!("{name}-{}", Pid::current()).parse()?)?;
    }
    let request = schedule.request(&plan.settings.defaults, SpecChanges::default(), 0)?;
    plan.note_command(command, &program::locate(&command[0])?);
    plan.prepare_output()?;
    plan.start_gpu_monitor();
    let mut environment = Environment::inherited();
    environment.send_nvtx_to(shared_library::unpack().ok().as_deref());
    environment.extend(&plan.gpu_variables);

    // SAFETY: The caller guarantees that the process has only one thread.
    let mut child = unsafe { HeldChild::fork(command, &environment) }?;
    let forwarder = SignalForwarder::new()?;
    raise_limits();
    let target =
        Stat::read(Pid(child.pid.as_raw().cast_unsigned())).context("/proc is not mounted; mount it")?;
    let agent = Outside::start(plan.settings.clone(), target.id)?;
    let mut session = LocalSession::new(Session::read(&plan.settings.segment)?, control);
    let started = session.issue_start(&request)?;
    child.release()?;

    let status = forwarder.forward_until_exit(child.pid)?;
    let stopped = session.stop_own(&started);
    drop(agent);
    forwarder.finish()?;
    let mut summary = session.read(Closed { windows: session.windows_of(&started), ..Closed::default() });
    summary.faults.extend(stopped.err().map(|error| Fault::Incomplete(error.into())));
    Ok(RecordedCommand { status, session: session.name().into(), summary })
}

/// A child process that waits before its `exec`, so that a window can be opened first. The `exec` then
/// enables the window's events.
struct HeldChild {
    pid: nix::unistd::Pid,
    /// The child waits on a socket because, unlike a read of a pipe, that is not counted in `read-bytes`.
    socket: UnixStream,
    /// The parent keeps the child's end open too, so that releasing a child that was killed does not fail.
    _child_socket: UnixStream,
}

impl HeldChild {
    /// Returns only in the parent.
    ///
    /// # Safety
    ///
    /// The process must have only one thread.
    unsafe fn fork(command: &[OsString], environment: &Environment) -> Result<Self> {
        let (mut child_socket, socket) = UnixStream::pair()?;
        // SAFETY: The caller guarantees that the process has only one thread.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self { pid: child, socket, _child_socket: child_socket });
        }
        drop(socket);
        let status = match child_socket.read_exact(&mut [0]) {
            Ok(()) => failure::report(&exec(command, environment).into()),
            // The parent has failed, and has said why.
            Err(_) => ExitStatus::FAILED,
        };
        std::process::exit(status.0.into())
    }

    /// Lets the child execute its command.
    fn release(&mut self) -> std::io::Result<()> {
        self.socket.write_all(&[1])
    }
}

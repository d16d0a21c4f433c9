//! Starts and ends the shared library's agent, and tells it when the process exits or calls `exec`.
//!
//! A process has at most one agent. It is either *preloaded*, and starts when the library is loaded, or
//! *requested* by a call of `perftap_init`.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use nix::unistd::{getpid, gettid};
use perftap_common::control::exited;
use perftap_common::process::{Pid, ProcessId};
use perftap_common::settings::Settings;

use super::isolation::loader;
use super::{credentials, environment, successor};
use crate::api::agent::Agent;
use crate::api::error::Error;
use crate::proc::coverage::{self, Coverage};
use crate::runtime::forks::PerProcess;
use crate::runtime::mailbox::{MAILBOX, Request};
use crate::runtime::panics::{self, catch_on_job_thread};
use crate::session::launch::{self, Role};
use crate::sources::gpu;

static REQUESTED_AGENT: PerProcess<Option<Agent>> = PerProcess::new();

/// The process that has started a preloaded agent, or 0. A forked child sees its parent's pid here.
static PRELOADED_AGENT_PID: AtomicU32 = AtomicU32::new(0);

/// Sets up what the agent's threads need and a dormant library does without. Only the first call acts.
pub fn prepare_runtime() {
    static IS_PREPARED: AtomicBool = AtomicBool::new(false);
    if !IS_PREPARED.swap(true, SeqCst) {
        panics::install_hook();
        // SAFETY: this runs once, and every path that starts a thread calls this function first.
        unsafe { loader::redirect_allocations() };
    }
}

/// Starts an agent in the environment's session. Returns this process if that has succeeded.
pub(super) fn start_preloaded_agent() -> Option<ProcessId> {
    let variables = &environment::session()?.variables;
    let process = ProcessId::current()?;
    let mut settings = Settings::new(variables.session().ok()??, variables).ok()?;
    settings.starts_at_once = settings.session.as_str() == environment::implicit_session_name(process);
    prepare_runtime();
    launch::start(settings, Role::Inside { process, successor: successor::command(variables) }).ok()?;
    PRELOADED_AGENT_PID.store(process.pid.0, SeqCst);
    after_start();
    Some(process)
}

/// Starts an agent in `session`, or in the default one. This does nothing if the process has an agent.
pub fn start_requested_agent(session: Option<&str>) -> Result<(), Error> {
    let mut requested = REQUESTED_AGENT.lock();
    // The handle of an agent that has exited is dropped first, since dropping it later would end the new one.
    requested.take_if(|agent| !agent.is_running());
    let mut builder = Agent::builder();
    if let Some(name) = session {
        builder = builder.session(name);
    }
    match builder.start() {
        Err(Error::AlreadyRunning) => {}
        started => {
            *requested = Some(started?);
            after_start();
        }
    }
    Ok(())
}

pub fn end_requested_agent() {
    REQUESTED_AGENT.lock().take();
}

/// This must run on the thread that has just started an agent.
fn after_start() {
    credentials::note_inherited_by_agent();
    end_agent_with_main_thread();
}

/// Makes the agent end if the calling thread is the main thread, and later calls `pthread_exit`.
///
/// Such a process ends with its last thread. That must not be the agent's, which would never end, and
/// could not run the job's exit handlers.
fn end_agent_with_main_thread() {
    extern "C" fn on_main_thread_exit(_: *mut c_void) {
        catch_on_job_thread(|| MAILBOX.ask_and_await_exit(Request::Leave));
    }
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let key = KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: `key` is writable, and the destructor stays valid because the library is never unloaded.
        (unsafe { libc::pthread_key_create(&raw mut key, Some(on_main_thread_exit)) } == 0).then_some(key)
    });
    if let Some(key) = key
        && gettid() == getpid()
    {
        // SAFETY: the key exists. Any value but null makes the destructor run, and it is never read.
        unsafe { libc::pthread_setspecific(*key, std::ptr::dangling()) };
    }
}

/// Has the agent close its window and end. This may run in a signal handler, so it must not allocate.
pub(super) fn before_exit() {
    catch_on_job_thread(|| {
        gpu::hooks::before_exit();
        launch::end_with_job();
    });
}

/// Removes the [mark](exited) that `perftap exit` may have left for this process's preloaded agent.
pub(super) fn remove_exit_mark() {
    if PRELOADED_AGENT_PID.load(SeqCst) == Pid::current().0
        && let Some(session) = environment::session()
        && let Some(process) = ProcessId::current()
    {
        exited::unmark(&session.segment, process);
    }
}

/// Has the agent write out its window, and then stay idle until the `exec` has happened.
pub(super) fn before_exec() {
    catch_on_job_thread(|| MAILBOX.ask(Request::PrepareForExec));
}

pub(super) fn after_failed_exec() {
    catch_on_job_thread(|| MAILBOX.ask(Request::Resume));
}

/// Ends the agent's threads, runs `call`, and starts the agent again. The new agent inherits the
/// credentials and the namespaces that the calling thread has by then.
pub(super) fn with_agent_stopped<T>(call: impl FnOnce() -> T) -> T {
    if !MAILBOX.has_agent() {
        return call();
    }
    catch_on_job_thread(|| {
        MAILBOX.ask_and_await_exit(Request::EndForRestart);
        launch::free_ended_thread();
    });
    let outcome = call();
    catch_on_job_thread(|| {
        if let Some(agent) = &*REQUESTED_AGENT.lock() {
            agent.restart();
        }
        if MAILBOX.has_agent() {
            after_start();
        } else if let Some(session) = environment::session()
            && coverage::of_this_process(&session.segment, session.variables.launch()) == Coverage::Uncovered
        {
            start_preloaded_agent();
        }
    });
    outcome
}

/// Restarts the agent, so that it inherits the calling thread's credentials.
pub(super) fn restart_agent() {
    with_agent_stopped(|| ());
}

//! What makes the agent a library to preload: when it starts, and how it follows the process.
//!
//! A process starts an agent only if no agent above it covers it. Otherwise the library stays
//! dormant: no thread, no descriptor, and hooks that go straight on to libc.

mod credentials;
mod exec;
mod hooks;
mod isolation;
mod next;
mod objects;
mod successor;

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::{self, getpgid, getpgrp, getpid, getppid, getsid};
use perftap_common::control::exited;
use perftap_common::name::Segment;
use perftap_common::process::{self, Pid, ProcessId};
use perftap_common::rank::Rank;
use perftap_common::settings::{self, Launch, Settings, Variables};

use crate::kernel::seccomp;
use crate::proc::coverage::{self, Coverage};
use crate::proc::job_mark;
use crate::runtime::mailbox::{MAILBOX, Request};
use crate::runtime::panics;
use crate::session::launch::{self, Role};

/// The session as the process first found it. Daemons wipe their environment later.
static SESSION: OnceLock<Option<(Variables, Segment)>> = OnceLock::new();

/// The job's first process, whose agent adopts this one if it is orphaned.
static ROOT: OnceLock<ProcessId> = OnceLock::new();

/// The process that has started an agent, and so may have an exit mark to remove. A forked child has not.
static AGENT_PROCESS: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = on_exit;

/// Runs `body` on one of the job's threads, leaving it no trace: neither a panic nor an errno.
fn quietly(body: impl FnOnce()) {
    let errno = Errno::last_raw();
    panics::catch(body);
    Errno::set_raw(errno);
}

extern "C" fn on_load() {
    quietly(|| {
        next::resolve_all();
        isolation::heap::guard_against_forks();
        if let Some(launch) = plainly_covering_launch() {
            let _ = ROOT.set(launch.process);
            return;
        }
        let Some((variables, segment)) = session() else { return };
        let (root, is_orphan) = match coverage::of_this_process(segment, variables.launch()) {
            Coverage::Uncovered => (start(), false),
            Coverage::Covered { root, is_orphan } => (Some(root), is_orphan),
            Coverage::Barred => return,
        };
        if let Some(root) = variables.launch().map(|launch| launch.process).or(root) {
            let _ = ROOT.set(root);
        }
        if is_orphan || getsid(None) == Ok(getpid()) {
            mark_as_daemon();
        }
    });
}

/// Lets the job's agent find this process and its forks, even after they overwrite their environment.
fn mark_as_daemon() {
    static IS_MARKED: AtomicBool = AtomicBool::new(false);
    let Some(root) = ROOT.get().filter(|_| !IS_MARKED.swap(true, SeqCst)) else { return };
    // A seccomp filter that `perftap run` has not tried may kill for the calls.
    let tried = with_variable(c"PERFTAP_SECCOMP", |filters| Some(filters.to_string_lossy().into_owned()));
    if tried.is_none_or(|tried| seccomp::filters().is_none_or(|filters| filters == tried)) {
        let _ = job_mark::set(*root);
    }
}

/// Passes a variable's value to `read`, without copying it.
fn with_variable<T>(name: &CStr, read: impl FnOnce(&CStr) -> Option<T>) -> Option<T> {
    // SAFETY: we are in a constructor, or in a process that is detaching itself; no other thread of
    // the job changes the environment then. The value is not kept.
    unsafe { libc::getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) }.and_then(read)
}

/// The `NAME=VALUE`s that a launcher of ranks may have set, in place.
fn environment() -> impl Iterator<Item = &'static [u8]> + Clone {
    // SAFETY: as in `with_variable`. The list ends with null, and holds C strings.
    unsafe {
        let list = libc::environ;
        let entries = (0..)
            .map_while(move |at| (!list.is_null()).then(|| *list.add(at)).filter(|entry| !entry.is_null()));
        entries
            .filter(|entry| Rank::INITIALS.contains(&(**entry as u8)))
            .map(|entry| CStr::from_ptr(entry).to_bytes())
    }
}

/// Returns the launch if this is an ordinary command of a job that `perftap run` launched and that
/// still runs. Scripts run those by the thousand, so this opens nothing and allocates nothing.
fn plainly_covering_launch() -> Option<Launch> {
    let launch = with_variable(c"PERFTAP_LAUNCH", |launch| launch.to_str().ok()?.parse::<Launch>().ok())?;
    let is_new_rank = Rank::identity(environment()).is_some_and(|rank| launch.rank != Some(rank));
    let launched = unistd::Pid::from_raw(launch.process.pid.0.cast_signed());
    let (me, parent, leader) = (getpid(), getppid(), getsid(None));
    if is_new_rank || launched.as_raw() <= 0 || launched == me || leader == Ok(me) {
        return None;
    }
    // A parent in our own process group is part of the job, and not one that has adopted an orphan.
    let is_covered = parent == launched
        || (leader != Ok(parent) && getpgid(Some(parent)) == Ok(getpgrp()) && kill(launched, None).is_ok());
    is_covered.then_some(launch)
}

fn session() -> Option<&'static (Variables, Segment)> {
    SESSION.get_or_init(find_session).as_ref()
}

fn find_session() -> Option<(Variables, Segment)> {
    // Under `dlopen` the loader holds a lock that a new thread needs, so waiting for one would hang.
    with_variable(c"LD_PRELOAD", |preloads| preloads.to_string_lossy().contains("libperftap").then_some(()))?;
    let mut variables = Variables::of_this_process();
    if variables.get(settings::HELPER).is_some() {
        return None;
    }
    if variables.session() == Ok(None) && variables.get(settings::OUTPUT).is_some() {
        variables.set(settings::SESSION, unnamed_session()?);
    }
    let found = variables.session().and_then(|session| {
        session.map(|session| variables.segment(&session).map(|segment| (session, segment))).transpose()
    });
    // With no segment there is nowhere else to say it.
    let (session, segment) = found.inspect_err(|error| eprintln!("perftap: {error}")).ok()??;
    if variables.launch().is_none() {
        // `perftap run` has done this; here the job may yet change its directory and daemonize.
        let output = variables.get(settings::OUTPUT).map_or_else(|| session.default_output(), Into::into);
        variables.set(settings::OUTPUT, std::path::absolute(output).ok()?);
    }
    Some((variables, segment))
}

/// With an output but no session, a job is measured from load to exit. Its session is named after
/// its first process, which its descendants find among their ancestors.
fn unnamed_session() -> Option<String> {
    let me = ProcessId::current()?;
    let is_first = |process: &ProcessId| {
        let segment = unnamed(*process).parse().map(|name| Segment::of(unistd::geteuid().as_raw(), &name));
        segment.is_ok_and(|segment| segment.board_path().exists() || exited::is_marked(&segment, *process))
    };
    Some(unnamed(process::ancestors(me.pid).find(is_first).unwrap_or(me)))
}

fn unnamed(first: ProcessId) -> String {
    format!("pid-{}-{}", first.pid, first.started)
}

/// Returns this process, if it has got an agent.
fn start() -> Option<ProcessId> {
    let (variables, _) = session()?;
    let process = ProcessId::current()?;
    let mut settings = Settings::new(variables.session().ok()??, variables).ok()?;
    settings.starts_at_once = settings.session.as_str() == unnamed(process);
    prepare_for_threads();
    launch::start(settings, Role::Inside { process, successor: successor::command(variables) }).ok()?;
    AGENT_PROCESS.store(process.pid.0, SeqCst);
    after_start();
    Some(process)
}

/// Sets up what a dormant library does without.
pub fn prepare_for_threads() {
    static IS_PREPARED: AtomicBool = AtomicBool::new(false);
    if !IS_PREPARED.swap(true, SeqCst) {
        panics::install_hook();
        isolation::loader::redirect_allocations();
    }
}

/// This is for the thread that has just started an agent.
pub fn after_start() {
    credentials::note_inherited();
    retire_with_main_thread();
}

/// A process whose main thread calls `pthread_exit` ends with its last thread. That must not be
/// ours, which would never end, and could not run the job's exit handlers.
fn retire_with_main_thread() {
    extern "C" fn on_main_thread_exit(_: *mut c_void) {
        quietly(|| MAILBOX.dismiss(Request::Leave));
    }
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let key = KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: `key` is writable, and the library is never unloaded, so the destructor stays.
        (unsafe { libc::pthread_key_create(&raw mut key, Some(on_main_thread_exit)) } == 0).then_some(key)
    });
    if let (Some(key), true) = (key, unistd::gettid() == getpid()) {
        // SAFETY: the key exists. Any value but null makes the destructor run; it is never read.
        unsafe { libc::pthread_setspecific(*key, std::ptr::dangling()) };
    }
}

/// May run in a signal handler, so it must not allocate.
fn before_exit() {
    quietly(|| launch::end_with_job());
}

extern "C" fn on_exit() {
    before_exit();
    quietly(|| {
        if AGENT_PROCESS.load(SeqCst) == Pid::current().0
            && let Some((_, segment)) = session()
            && let Some(me) = ProcessId::current()
        {
            let _ = std::fs::remove_file(exited::path(segment, me));
        }
    });
}

fn before_exec() {
    quietly(|| MAILBOX.ask(Request::PrepareForExec));
}

fn after_failed_exec() {
    quietly(|| MAILBOX.ask(Request::Resume));
}

/// Runs a call that needs the process to have no thread of ours. The agent that is started afterwards
/// inherits the caller's rights and namespaces.
fn without_agent<T>(call: impl FnOnce() -> T) -> T {
    if !MAILBOX.has_agent() {
        return call();
    }
    quietly(|| {
        MAILBOX.dismiss(Request::StepAside);
        launch::free_ended_thread();
    });
    let outcome = call();
    quietly(|| {
        super::ffi::resume_agent();
        if MAILBOX.has_agent() {
            after_start();
        } else if let Some((variables, segment)) = session()
            && coverage::of_this_process(segment, variables.launch()) == Coverage::Uncovered
        {
            start();
        }
    });
    outcome
}

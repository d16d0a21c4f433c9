//! What makes the agent a library to preload: when it starts, and how it follows the process.
//!
//! A process starts an agent only if no agent above it covers it. Otherwise the library stays
//! dormant: no thread, no descriptor, and hooks that go straight on to libc.

mod exec;
mod hooks;
mod next;

use std::ffi::{CStr, c_void};
use std::panic::{UnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::{self, getpgid, getpgrp, getpid, getppid, getsid};
use perftap_common::clock;
use perftap_common::control::exited;
use perftap_common::name::Segment;
use perftap_common::process::{self, Pid, ProcessId, Stat};
use perftap_common::rank::Rank;
use perftap_common::settings::{self, Launch, Settings, Variables};

use crate::coverage::{self, Coverage};
use crate::launch::{self, Role};
use crate::mailbox::{MAILBOX, Request};

/// A daemon forks for the second time right after `setsid`.
const DAEMONIZING_NS: u64 = 1_000_000_000;

/// The session as the process first found it. Daemons wipe their environment later.
static SESSION: OnceLock<Option<(Variables, Segment)>> = OnceLock::new();

/// The process that owns this memory. In a child of `vfork`, which must start no thread, it differs
/// from the pid.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// When this process called `setsid`, or 0.
static DETACHED_NS: AtomicU64 = AtomicU64::new(0);

/// Whether this process has ever started an agent, and so may have an exit mark to remove.
static HAD_AGENT: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = on_exit;

/// Runs `body` on one of the job's threads, leaving it no trace: neither a panic nor an errno.
fn quietly(body: impl FnOnce() + UnwindSafe) {
    let errno = Errno::last_raw();
    let _ = catch_unwind(body);
    Errno::set_raw(errno);
}

extern "C" fn on_load() {
    quietly(|| {
        next::resolve_all();
        OWNER.store(Pid::current().0, SeqCst);
        if is_plainly_covered() {
            return;
        }
        let Some((variables, segment)) = session() else { return };
        match coverage::of_this_process(segment, variables.launch()) {
            Coverage::Uncovered => start(Role::Inside),
            Coverage::Covered if has_just_detached() => start(Role::Heir { elder: None }),
            Coverage::Covered | Coverage::Barred => {}
        }
    });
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

/// Whether this is an ordinary command of a job that `perftap run` launched and that still runs.
/// Scripts run those by the thousand, so this opens nothing and allocates nothing.
fn is_plainly_covered() -> bool {
    let launch = with_variable(c"PERFTAP_LAUNCH", |launch| launch.to_str().ok()?.parse::<Launch>().ok());
    let launch =
        launch.filter(|launch| Rank::find(environment()).is_none_or(|rank| launch.rank == Some(rank.number)));
    let launched = launch
        .map(|launch| launch.process.pid.0.cast_signed())
        .filter(|pid| *pid > 0)
        .map(unistd::Pid::from_raw);
    let Some(launched) = launched.filter(|launched| *launched != getpid()) else { return false };
    let (parent, leader) = (getppid(), getsid(None));
    if leader == Ok(getpid()) {
        return false;
    }
    // A parent in our own process group is part of the job, and not one that has adopted an orphan.
    parent == launched
        || (leader != Ok(parent) && getpgid(Some(parent)) == Ok(getpgrp()) && kill(launched, None).is_ok())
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

/// Whether this program was started in a session of its own, or by the leader of a new one.
fn has_just_detached() -> bool {
    let is_new = |pid: Pid| Stat::read(pid).is_some_and(|stat| stat.id.age_ns() < DAEMONIZING_NS);
    let is_launched =
        |pid: Pid| session().and_then(|(v, _)| v.launch()).is_some_and(|l| l.process.pid == pid);
    getsid(None).is_ok_and(|leader| {
        let pid = Pid(leader.as_raw().cast_unsigned());
        leader == getpid() || (leader == getppid() && !is_launched(pid) && is_new(pid))
    })
}

fn start(role: Role) {
    let Some((variables, _)) = session() else { return };
    let (Ok(Some(name)), Some(process)) = (variables.session(), ProcessId::current()) else { return };
    let Ok(mut settings) = Settings::new(name, variables) else { return };
    settings.starts_at_once = settings.session.as_str() == unnamed(process);
    silence_panics();
    if launch::start(settings, process, role).is_ok() {
        HAD_AGENT.store(true, SeqCst);
        retire_with_main_thread();
    }
}

/// This library has a standard library of its own, so the job's panics are not affected.
pub fn silence_panics() {
    static IS_SILENT: AtomicBool = AtomicBool::new(false);
    if !IS_SILENT.swap(true, SeqCst) {
        std::panic::set_hook(Box::new(|_| {}));
    }
}

/// Starts an agent unless the session has exited; it waits if the process is still covered.
fn start_if_allowed(elder: Option<Pid>) {
    let Some((variables, segment)) = session() else { return };
    match coverage::below(elder, segment, variables.launch()) {
        Coverage::Uncovered => start(Role::Inside),
        Coverage::Covered => start(Role::Heir { elder }),
        Coverage::Barred => {}
    }
}

/// A process whose main thread calls `pthread_exit` ends with its last thread. That must not be
/// ours, which would never end, and could not run the job's exit handlers.
pub fn retire_with_main_thread() {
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

fn owns_its_memory() -> bool {
    OWNER.load(SeqCst) == Pid::current().0
}

/// May run in a signal handler, so it must not allocate.
fn before_exit() {
    quietly(|| launch::end_with_job());
}

extern "C" fn on_exit() {
    before_exit();
    quietly(|| {
        if HAD_AGENT.load(SeqCst)
            && owns_its_memory()
            && let Some((_, segment)) = session()
        {
            ProcessId::current()
                .into_iter()
                .for_each(|me| drop(std::fs::remove_file(exited::path(segment, me))));
        }
    });
}

fn before_exec() {
    quietly(|| MAILBOX.ask(Request::PrepareForExec));
}

fn after_failed_exec() {
    quietly(|| MAILBOX.ask(Request::Resume));
}

fn after_fork_in_child() {
    let parent = Pid(OWNER.swap(Pid::current().0, SeqCst));
    let detached_ns = DETACHED_NS.swap(0, SeqCst);
    if detached_ns != 0 && clock::monotonic_ns() - detached_ns < DAEMONIZING_NS {
        quietly(|| start_if_allowed(Some(parent)));
    }
}

fn after_setsid() {
    if owns_its_memory() {
        DETACHED_NS.store(clock::monotonic_ns(), SeqCst);
        if !MAILBOX.has_agent() {
            quietly(|| start_if_allowed(None));
        }
    }
}

/// Runs a call that needs the process to have no thread of ours, or that changes only the calling
/// thread's rights. The agent that is started afterwards inherits the new ones.
fn without_agent(mut call: impl FnMut() -> libc::c_int) -> libc::c_int {
    if !MAILBOX.has_agent() {
        return call();
    }
    quietly(|| MAILBOX.dismiss(Request::StepAside));
    let mut outcome = call();
    // The kernel counts a thread for a moment after it has ended.
    for _ in 0..20 {
        if outcome == 0 || Errno::last() != Errno::EINVAL {
            break;
        }
        std::thread::sleep(std::time::Duration::from_micros(500));
        outcome = call();
    }
    quietly(crate::ffi::resume_agent);
    quietly(|| start_if_allowed(None));
    outcome
}

//! Finds out from the environment which session and which job this process belongs to.

use std::ffi::CStr;
use std::sync::OnceLock;

use nix::sys::signal::kill;
use nix::unistd::{self, getpgid, getpgrp, getpid, getppid, getsid};
use perftap_common::control::{self, exited};
use perftap_common::name::Segment;
use perftap_common::process::{self, ProcessId};
use perftap_common::rank::Rank;
use perftap_common::settings::{self, Launch, Variables};

/// The session that the library has been preloaded for.
pub struct PreloadSession {
    pub variables: Variables,
    pub segment: Segment,
}

/// Passes a variable's value to `read` without copying it. Returns `None` if the variable is not set.
pub fn with_variable<T>(name: &CStr, read: impl FnOnce(&CStr) -> Option<T>) -> Option<T> {
    // SAFETY: whoever changes the environment must make sure that no other thread reads it. The callers
    // run in a constructor or in a process that is detaching itself, and the value is not kept.
    let value = unsafe {
        let value = libc::getenv(name.as_ptr());
        if value.is_null() { None } else { Some(CStr::from_ptr(value)) }
    };
    read(value?)
}

/// Returns the `NAME=VALUE` entries that an MPI launcher may have set, without copying them.
///
/// # Safety
/// The environment must not change for `'a`.
unsafe fn possible_rank_variables<'a>() -> impl Iterator<Item = &'a [u8]> + Clone {
    // SAFETY: `environ` is null, or a list of C strings that ends with null. The caller keeps it unchanged.
    unsafe {
        let list = libc::environ;
        let entries =
            (0..).map(move |index| if list.is_null() { std::ptr::null_mut() } else { *list.add(index) });
        entries
            .take_while(|entry| !entry.is_null())
            .filter(|entry| Rank::VARIABLE_INITIALS.contains(&*entry.cast::<u8>()))
            .map(|entry| CStr::from_ptr(entry).to_bytes())
    }
}

/// Returns the launch if this is an ordinary command of a job that `perftap run` has launched and that still
/// runs. Scripts run such commands by the thousand, so this opens nothing and allocates nothing.
pub fn obviously_covering_launch() -> Option<Launch> {
    let launch = with_variable(c"PERFTAP_LAUNCH", |launch| launch.to_str().ok()?.parse::<Launch>().ok())?;
    // SAFETY: as in `with_variable`. No entry is kept after this statement.
    let rank = Rank::identity(unsafe { possible_rank_variables() });
    let is_new_rank = rank.is_some_and(|rank| launch.rank != Some(rank));
    let launched = unistd::Pid::from_raw(launch.process.pid.0.cast_signed());
    let (this_process, parent, session_leader) = (getpid(), getppid(), getsid(None));
    if is_new_rank || launched.as_raw() <= 0 || launched == this_process || session_leader == Ok(this_process)
    {
        return None;
    }
    // A parent in the same process group is part of the job, and not a process that has adopted an orphan.
    let is_parent_in_job = || session_leader != Ok(parent) && getpgid(Some(parent)) == Ok(getpgrp());
    let is_covered = parent == launched || (is_parent_in_job() && kill(launched, None).is_ok());
    is_covered.then_some(launch)
}

/// Returns the session as the process first found it, since daemons wipe their environment later.
pub fn session() -> Option<&'static PreloadSession> {
    static SESSION: OnceLock<Option<PreloadSession>> = OnceLock::new();
    SESSION.get_or_init(find_session).as_ref()
}

fn find_session() -> Option<PreloadSession> {
    // Only a preloaded library starts an agent by itself. Under `dlopen` the dynamic linker holds a lock
    // that a new thread needs, so waiting for one would hang.
    if !with_variable(c"LD_PRELOAD", |preloads| Some(preloads.to_string_lossy().contains("libperftap")))? {
        return None;
    }
    let mut variables = Variables::of_this_process();
    if variables.get(settings::HELPER).is_some() {
        return None;
    }
    if variables.session() == Ok(None) && variables.get(settings::OUTPUT).is_some() {
        variables.set(settings::SESSION, find_implicit_session()?);
    }
    // Without a segment there is no board on which to report an error.
    let name = variables.session().inspect_err(|error| eprintln!("perftap: {error}")).ok()??;
    let segment = variables.segment(&name).inspect_err(|error| eprintln!("perftap: {error}")).ok()?;
    if variables.launch().is_none() {
        // The job may change its directory later. `perftap run` would have made the path absolute.
        let output = variables.get(settings::OUTPUT).map_or_else(|| name.default_output(), Into::into);
        variables.set(settings::OUTPUT, std::path::absolute(output).ok()?);
    }
    Some(PreloadSession { variables, segment })
}

/// A job that has an output directory but no session is measured from load to exit, in an *implicit
/// session*. That is named after the job's first process, which its descendants find among their ancestors.
fn find_implicit_session() -> Option<String> {
    let this_process = ProcessId::current()?;
    let is_first = |process: &ProcessId| {
        let Ok(name) = implicit_session_name(*process).parse() else { return false };
        let segment = Segment::of(unistd::geteuid().as_raw(), &name);
        control::has_board(&segment) || exited::is_marked(&segment, *process)
    };
    Some(implicit_session_name(process::ancestors(this_process.pid).find(is_first).unwrap_or(this_process)))
}

/// Returns the name of the implicit session of a job whose first process is `first`.
pub fn implicit_session_name(first: ProcessId) -> String {
    format!("pid-{}-{}", first.pid, first.started)
}

//! Runs this library as a program, the *successor*. That is an outside agent which takes over from the agent
//! of its parent, when the parent ends before the rest of the job.
//!
//! The job's machine may not have the `perftap` command, but it has this library and a dynamic linker that
//! can run it. The controller's `build.rs` names the entry point.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::parent_id;

use nix::sys::signal::{SigSet, Signal};
use perftap_common::process::{Pid, Stat};
use perftap_common::settings::{Settings, Variables};

use super::objects;
use crate::api::outside::{self, Outside};
use crate::runtime::panics;
use crate::session::handover::Successor;

/// Returns the command that runs this library with `variables` as its environment.
pub fn command(variables: &Variables) -> Option<Successor> {
    // The path is made absolute now, because the job may change its directory later.
    let library = std::path::absolute(OsStr::from_bytes(objects::this_library()?.path.as_bytes())).ok()?;
    let mut environment = Vec::new();
    for (name, value) in &variables.0 {
        environment.push(CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()).ok()?);
    }
    Some(Successor {
        program: objects::dynamic_linker()?.path,
        arguments: vec![c"perftap".into(), CString::new(library.into_os_string().into_vec()).ok()?],
        environment,
    })
}

std::arch::global_asm!(".hidden perftap_successor");

/// The program's entry point. On x86-64 a function expects a return address on the stack, and a process
/// starts with none, so this makes a call. It aligns the stack first, because before glibc 2.36 the dynamic
/// linker removes its own argument by moving the stack pointer.
#[cfg(target_arch = "x86_64")]
#[unsafe(no_mangle)]
#[unsafe(naked)]
extern "C" fn perftap_successor() -> ! {
    std::arch::naked_asm!("and rsp, -16", "call {main}", main = sym main)
}

/// On aarch64 a function is entered with the stack aligned as it is when a process starts.
#[cfg(not(target_arch = "x86_64"))]
#[unsafe(no_mangle)]
extern "C" fn perftap_successor() -> ! {
    main()
}

extern "C" fn main() -> ! {
    panics::install_hook();
    let status = if panics::catch(serve).flatten().is_some() { 0 } else { 1 };
    // SAFETY: the call takes no pointer. It is not `_exit`, whose hook has not been set up in this program.
    unsafe { libc::syscall(libc::SYS_exit_group, status) };
    unreachable!("the process has ended");
}

/// Measures what is left of the job until that ends. Returns `None` if the takeover has failed.
fn serve() -> Option<()> {
    let _ = nix::sys::prctl::set_name(c"perftap");
    let _ = nix::unistd::chdir("/");
    outside::raise_limits();
    let variables = Variables::of_this_process();
    let settings = Settings::new(variables.session().ok()??, &variables).ok()?;
    let parent = Stat::read(Pid(parent_id()))?.id;
    Outside::take_over(settings, parent).ok()??.wait(has_termination_signal);
    Some(())
}

/// The process has inherited a mask that blocks every signal, so one that has been sent is still pending.
fn has_termination_signal() -> bool {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: the set is initialized, and the call only writes to it.
    let pending = unsafe {
        libc::sigpending(&raw mut pending);
        SigSet::from_sigset_t_unchecked(pending)
    };
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().any(|signal| pending.contains(signal))
}

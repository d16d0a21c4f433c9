//! Recognises a command that `perftap record` has forked, and that is still to call `exec`.
//!
//! Until that call the process runs perftap's code, so its events are opened with `enable_on_exec`.

use perftap_common::process::Pid;

use super::tree::read_stat;
use crate::kernel::{Attr, Kernel};

/// The task flag for "forked but didn't exec", from `linux/sched.h`.
const PF_FORKNOEXEC: u64 = 0x40;

/// Whether `pid` is a child of this process that still runs this program.
pub fn is_pending(kernel: &dyn Kernel, pid: Pid) -> bool {
    let flags = || {
        let stat = kernel.read_text(&format!("/proc/{pid}/stat")).ok()?;
        // The flags are the seventh field after the name.
        stat.rsplit_once(") ")?.1.split(' ').nth(6)?.parse::<u64>().ok()
    };
    pid != Pid::current()
        && read_stat(kernel, pid).is_some_and(|stat| stat.parent == Pid::current())
        && flags().is_some_and(|flags| flags & PF_FORKNOEXEC != 0)
}

pub fn enable_on_exec(attr: &mut Attr) {
    attr.set_disabled(1);
    attr.set_enable_on_exec(1);
}

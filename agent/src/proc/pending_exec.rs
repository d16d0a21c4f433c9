//! Recognises a command that `perftap record` has forked, and that has not yet called `exec`.
//!
//! Until that call the process runs perftap's code, so its events are opened with `enable_on_exec`.

use perftap_common::process::Pid;

use super::tasks::read_stat;
use crate::kernel::{Attr, Kernel};

/// Whether `pid` is a child of this process that still runs this program.
pub fn is_pending(kernel: &dyn Kernel, pid: Pid) -> bool {
    pid != Pid::current()
        && read_stat(kernel, pid)
            .is_some_and(|stat| stat.parent == Pid::current() && stat.is_fork_without_exec())
}

/// Makes an event stay disabled until its thread calls `exec`.
pub fn enable_on_exec(attr: &mut Attr) {
    attr.set_disabled(1);
    attr.set_enable_on_exec(1);
}

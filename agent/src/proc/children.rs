//! Lists the children of a process, with or without the kernel's `children` files.

use std::cell::OnceCell;
use std::collections::HashMap;

use perftap_common::process::{Pid, Tid};

use super::tasks::read_stat;
use crate::kernel::Kernel;

/// Each thread has a `children` file of its own. With more threads than this, it pays to ask first
/// whether the process has any child.
const MAX_THREADS_READ_BLINDLY: usize = 8;

/// Answers any number of questions about children, for one pass over a process tree.
pub struct ChildLister<'a> {
    kernel: &'a dyn Kernel,
    /// Every process of the machine by its parent, if the kernel lacks `CONFIG_PROC_CHILDREN`. That is looked
    /// into only once a `children` file cannot be read.
    by_parent: OnceCell<Option<HashMap<Pid, Vec<Pid>>>>,
}

impl<'a> ChildLister<'a> {
    pub fn new(kernel: &'a dyn Kernel) -> Self {
        Self { kernel, by_parent: OnceCell::new() }
    }

    /// Returns the children of these threads of `pid`. Without `children` files it returns those of all
    /// its threads.
    pub fn children(&self, pid: Pid, threads: &[Tid]) -> Vec<Pid> {
        if threads.len() > MAX_THREADS_READ_BLINDLY && pid == Pid::current() && self.kernel.is_childless() {
            return Vec::new();
        }
        let mut children = Vec::new();
        for tid in threads {
            if let Ok(text) = self.kernel.read_text(&format!("/proc/{pid}/task/{tid}/children")) {
                children.extend(text.split_whitespace().filter_map(|child| child.parse().ok().map(Pid)));
            } else if let Some(by_parent) = self.by_parent.get_or_init(|| self.scan_if_files_are_missing()) {
                return by_parent.get(&pid).cloned().unwrap_or_default();
            }
        }
        children
    }

    fn scan_if_files_are_missing(&self) -> Option<HashMap<Pid, Vec<Pid>>> {
        if self.kernel.open("/proc/thread-self/children").is_ok() {
            return None;
        }
        let mut by_parent: HashMap<Pid, Vec<Pid>> = HashMap::new();
        for pid in self.kernel.list("/proc").unwrap_or_default() {
            if let Some(stat) = read_stat(self.kernel, Pid(pid)) {
                by_parent.entry(stat.parent).or_default().push(stat.id.pid);
            }
        }
        Some(by_parent)
    }
}

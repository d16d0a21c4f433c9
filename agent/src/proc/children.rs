//! Lists the children of a process, with or without the kernel's `children` files.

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
    /// Every process of the machine by its parent, if the kernel lacks `CONFIG_PROC_CHILDREN`.
    by_parent: Option<HashMap<Pid, Vec<Pid>>>,
}

impl<'a> ChildLister<'a> {
    pub fn new(kernel: &'a dyn Kernel) -> Self {
        if kernel.open("/proc/thread-self/children").is_ok() {
            return Self { kernel, by_parent: None };
        }
        let mut by_parent: HashMap<Pid, Vec<Pid>> = HashMap::new();
        for pid in kernel.list("/proc").unwrap_or_default() {
            if let Some(stat) = read_stat(kernel, Pid(pid)) {
                by_parent.entry(stat.parent).or_default().push(stat.id.pid);
            }
        }
        Self { kernel, by_parent: Some(by_parent) }
    }

    /// Returns the children of these threads of `pid`. Without `children` files it returns those of all
    /// its threads.
    pub fn children(&self, pid: Pid, threads: &[Tid]) -> Vec<Pid> {
        if let Some(by_parent) = &self.by_parent {
            return by_parent.get(&pid).cloned().unwrap_or_default();
        }
        if threads.len() > MAX_THREADS_READ_BLINDLY && pid == Pid::current() && self.kernel.is_childless() {
            return Vec::new();
        }
        let mut children = Vec::new();
        for tid in threads {
            let text = self.kernel.read_text(&format!("/proc/{pid}/task/{tid}/children")).unwrap_or_default();
            children.extend(text.split_whitespace().filter_map(|child| child.parse().ok().map(Pid)));
        }
        children
    }
}

//! Prepares an idle agent to start its first window quickly.
//!
//! Opening a perf event waits for up to 31 ms in the kernel unless another exists. The agent therefore
//! keeps a *placeholder* event open, which measures nothing.

use std::os::fd::OwnedFd;

use perftap_common::clock;

use crate::kernel::{Kernel, attr, current_tid, seccomp};
use crate::runtime::isolation;

/// A job that ends sooner than this never waits for the kernel to set up the placeholder.
const WARM_UP_DELAY_NS: u64 = 50_000_000;

pub enum WarmUp {
    Pending {
        due_ns: u64,
    },
    /// The placeholder is `None` if the kernel has refused it.
    Done {
        _placeholder: Option<OwnedFd>,
    },
}

impl WarmUp {
    pub fn after(agent_started_ns: u64) -> Self {
        Self::Pending { due_ns: agent_started_ns + WARM_UP_DELAY_NS }
    }

    pub fn is_due(&self) -> bool {
        matches!(self, Self::Pending { due_ns } if clock::monotonic_ns() >= *due_ns)
    }

    /// Opens the placeholder, and asks the scheduler to run the calling thread promptly when it wakes.
    pub fn perform(kernel: &dyn Kernel) -> Self {
        let placeholder = kernel.open_event(&attr::placeholder(), current_tid(), None).ok();
        // A seccomp filter may kill the job for a call that it does not expect.
        if seccomp::filters().is_none() {
            isolation::request_short_time_slices();
        }
        Self::Done { _placeholder: placeholder }
    }
}

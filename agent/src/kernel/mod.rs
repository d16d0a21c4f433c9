//! The lowest layer: the kernel's perf interface, behind the [`Kernel`] trait.
//!
//! This layer knows the attributes of events and the calls that act on them. It knows nothing of
//! jobs, windows or sessions.

pub mod attr;
pub mod bare_read;
mod calls;
mod count;
pub mod counter_page;
pub mod explain;
pub mod group;
pub mod job_table;
mod ring;
pub mod seccomp;
mod system;

pub use attr::Attr;
pub use calls::{EVERY_THREAD, IOCTL_NUMBER, Kernel, Linux, Pmu};
pub use count::Count;
pub use ring::{Ring, RingMemory, RingPeeker};
pub use system::{current_tid, page_bytes};

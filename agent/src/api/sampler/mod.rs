//! Sampling with no agent: the kernel's records, typed, and read where they lie.
//!
//! ```
//! use std::time::Duration;
//! use perftap_agent::Sampler;
//! use perftap_agent::sampler::Field;
//!
//! let mut sampler = Sampler::options("cpu-clock").frequency(2000).fields(&[Field::Ip]).batch(10).open()?;
//! sampler.start()?;
//! while !sampler.wait(Duration::ZERO)? {
//!     std::hint::black_box((0..100_000_u64).map(std::hint::black_box).sum::<u64>());
//! }
//! sampler.stop()?;
//!
//! let batch = sampler.batch();
//! assert!(batch.samples().count() >= 10);
//! assert!(batch.samples().all(|sample| sample.ip.is_some() && sample.time.is_none()));
//! # Ok::<(), perftap_agent::Error>(())
//! ```

mod open;
mod options;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::error::Error;
use crate::kernel::{Kernel, Linux, Ring};
use crate::perf::raw_record::Layout;
pub use crate::perf::raw_record::{Branch, BranchStack, CallChain, ReadValues, Record, Registers, Sample};
use crate::perf::ring_bytes::Backlog;
pub use crate::perf::ring_bytes::Words;
use crate::runtime::poller::Poller;
pub use options::{Clock, Field, Options};

/// Samples one event on one thread or CPU. Its descriptor becomes readable with each batch, for
/// `poll`, `epoll` or an async runtime.
#[derive(Debug)]
pub struct Sampler {
    // Before the ring, so that the thread ends before the descriptor that it polls.
    _signaller: Option<Poller>,
    ring: Ring,
    _also_read: Vec<OwnedFd>,
    layout: Layout,
    is_user_only: bool,
    scratch: Vec<u8>,
}

impl Sampler {
    /// The event is spelled as for `perftap start --sample-event`.
    pub fn options(event: &str) -> Options {
        Options::new(event)
    }

    /// Begins or resumes sampling.
    pub fn start(&self) -> Result<(), Error> {
        Linux.enable(self.as_fd()).map_err(failed)
    }

    /// Pauses it. What has been sampled can still be read.
    pub fn stop(&self) -> Result<(), Error> {
        Linux.disable(self.as_fd()).map_err(failed)
    }

    /// Whether nothing is sampled in the kernel, because this user may not see it.
    pub fn is_user_only(&self) -> bool {
        self.is_user_only
    }

    /// Returns true once a batch has come, or the thread has ended. Returns false after `timeout`,
    /// or when a signal handler has run.
    pub fn wait(&self, timeout: Duration) -> Result<bool, Error> {
        let timeout =
            PollTimeout::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], timeout) {
            Err(Errno::EINTR) => Ok(false),
            outcome => outcome.map(|ready| ready > 0).map_err(failed),
        }
    }

    /// All that is waiting. Only a record that wraps round the buffer's end is copied.
    pub fn batch(&mut self) -> Batch<'_> {
        let runs = Backlog(self.ring.unread()).unwrapped(&mut self.scratch);
        Batch { ring: &self.ring, runs, layout: self.layout }
    }
}

fn failed(errno: Errno) -> Error {
    Error::System(format!("the sampler's descriptor failed ({errno}); open a new sampler"))
}

impl AsFd for Sampler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

impl AsRawFd for Sampler {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// Records in a sampler's buffer. Dropping it gives their room back to the kernel.
#[derive(Debug)]
pub struct Batch<'a> {
    ring: &'a Ring,
    runs: [&'a [u8]; 3],
    layout: Layout,
}

impl Batch<'_> {
    /// The oldest first.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        let records = self.runs.into_iter().flat_map(|mut run| {
            std::iter::from_fn(move || run.split_off(..Backlog([run, &[]]).first_length()?))
        });
        records.filter_map(|bytes| Record::decode(bytes, self.layout))
    }

    /// The samples alone. [`Batch::records`] also tells of those that were lost.
    pub fn samples(&self) -> impl Iterator<Item = Sample<'_>> {
        self.records()
            .filter_map(|record| if let Record::Sample(sample) = record { Some(sample) } else { None })
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let bytes = std::mem::take(&mut self.runs).iter().map(|run| run.len()).sum();
        // SAFETY: the batch has the sampler to itself, and no record outlives its borrow of the batch.
        unsafe { self.ring.release(bytes) };
    }
}

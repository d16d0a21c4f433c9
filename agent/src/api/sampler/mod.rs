//! Takes samples with no agent, and gives the program the kernel's records as typed values.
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
//!
//! The kernel writes records to a ring buffer, and a [`Batch`] borrows them from there without copying them.

mod config;
mod open;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use perftap_common::spec::Rate;

use super::error::Error;
use crate::kernel::{Kernel, Linux, Ring, current_tid, explain};
use crate::perf::raw_record::SampleLayout;
pub use crate::perf::raw_record::{Branch, BranchStack, CallChain, ReadValues, Record, Registers, Sample};
use crate::perf::ring_bytes::Backlog;
pub use crate::perf::ring_bytes::Words;
use crate::runtime::poller::{Polled, Poller};
pub use config::{Clock, Field};
use config::{SampleTarget, SamplerConfig};
use open::{OpenEvents, open_events};

/// Samples one event on one thread or one CPU. The [module's documentation](self) has an example.
///
/// The sampler's descriptor becomes readable whenever a batch of samples is ready, so it can be used with
/// `poll`, `epoll` or an async runtime.
#[derive(Debug)]
pub struct Sampler {
    // This comes before the ring, so that its thread ends before the descriptor that it polls is closed.
    _signaller: Option<Poller>,
    ring: Ring,
    _also_read: Vec<OwnedFd>,
    layout: SampleLayout,
    is_user_only: bool,
    precision: u8,
    /// The name of the sampled event, if that is pinned.
    pinned_event: Option<String>,
    /// A copy of the record that wraps around the end of the ring.
    scratch: Vec<u8>,
}

impl Sampler {
    /// Returns the default options for sampling an event, which has the same name as in
    /// `perftap start --sample-event`.
    ///
    /// So `cycles:pp` and `cycles:P` are precise, and `cycles:D` is pinned. A `period` or `freq` term overrides
    /// the options. `{cycles,instructions}:S` samples on the first event, and puts the counts of all into
    /// [`Sample::read`].
    pub fn options(event: &str) -> Options {
        Options(SamplerConfig::new(event))
    }

    /// Begins or resumes sampling.
    pub fn start(&self) -> Result<(), Error> {
        Linux.enable(self.as_fd()).map_err(descriptor_error)
    }

    /// Pauses sampling. The samples that have been taken can still be read.
    ///
    /// It fails with [`Error::Unavailable`] if the event is pinned and has lost its counter since
    /// [`start`](Self::start). The samples then end at that moment.
    pub fn stop(&self) -> Result<(), Error> {
        Linux.disable(self.as_fd()).map_err(descriptor_error)?;
        self.check_pinned()
    }

    /// Returns the precision of the samples' addresses, from 0 for any skid to 3 for none. With `:P` it is the
    /// highest that the PMU has accepted.
    pub fn precision(&self) -> u8 {
        self.precision
    }

    /// A read of an event that the kernel has turned off returns nothing. Any other read fails here, because a
    /// group's counts do not fit the buffer.
    fn check_pinned(&self) -> Result<(), Error> {
        match &self.pinned_event {
            Some(event) if Linux.read_event(self.as_fd()) == Err(Errno::ENODATA) => {
                Err(Error::Unavailable { event: event.clone(), why: explain::LOST_PINNED.into() })
            }
            _ => Ok(()),
        }
    }

    /// Returns whether no samples are taken in the kernel, because this user is not allowed to see it.
    pub fn is_user_only(&self) -> bool {
        self.is_user_only
    }

    /// Waits for a batch. Returns true once one is ready or the sampled thread has ended. Returns false after
    /// `timeout`, or when a signal handler has run. It fails as [`stop`](Self::stop) does.
    pub fn wait(&self, timeout: Duration) -> Result<bool, Error> {
        let timeout =
            PollTimeout::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(PollTimeout::MAX);
        let outcome = poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], timeout);
        self.check_pinned()?;
        match outcome {
            Err(Errno::EINTR) => Ok(false),
            outcome => outcome.map(|ready| ready > 0).map_err(descriptor_error),
        }
    }

    /// Returns all records that have not been read yet. Only a record that wraps around the end of the ring
    /// buffer is copied.
    pub fn batch(&mut self) -> Batch<'_> {
        let runs = Backlog(self.ring.memory.unread()).unwrapped(&mut self.scratch);
        Batch { ring: &self.ring, runs, layout: self.layout }
    }
}

fn descriptor_error(errno: Errno) -> Error {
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

/// The settings of a [`Sampler`] that has not been opened yet.
///
/// ```no_run
/// use perftap_agent::Sampler;
/// use perftap_agent::sampler::Field;
///
/// let sampler = Sampler::options("page-faults").period(1).fields(&[Field::Ip, Field::Address]).open()?;
/// # Ok::<(), perftap_agent::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options(SamplerConfig);

impl Options {
    /// Takes this many samples in each second that the thread runs. The default is 999.
    pub fn frequency(mut self, hertz: u64) -> Self {
        self.0.rate = Rate::Hertz(hertz);
        self
    }

    /// Takes one sample for every so many events, instead of at a frequency.
    pub fn period(mut self, events: u64) -> Self {
        self.0.rate = Rate::Period(events);
        self
    }

    /// Samples the thread with this id. The default is the thread that opens the sampler.
    pub fn thread(mut self, tid: u32) -> Self {
        self.0.target = SampleTarget::Thread(tid);
        self
    }

    /// Samples whatever runs on one CPU, instead of a thread. That needs the privileges of
    /// `perftap start -C`.
    pub fn cpu(mut self, cpu: u32) -> Self {
        self.0.target = SampleTarget::Cpu(cpu);
        self
    }

    /// Sets the clock of the samples' times. The default is [`Clock::Monotonic`].
    pub fn clock(mut self, clock: Clock) -> Self {
        self.0.clock = clock;
        self
    }

    /// Sets the fields that each sample has. The default is the instruction pointer, thread, time and period.
    pub fn fields(mut self, fields: &[Field]) -> Self {
        self.0.field_bits = fields.iter().fold(0, |bits, field| bits | field.bit());
        self
    }

    /// Adds an event whose count [`Field::Read`] reports with each sample.
    pub fn also_read(mut self, event: &str) -> Self {
        self.0.events.push(event.into());
        self
    }

    /// Chooses the registers of [`Field::Registers`], with one bit for each number in `asm/perf_regs.h`. On
    /// x86-64 the default is the general registers and `rip`, and on aarch64 it is x0 to x30, `sp` and `pc`.
    /// Other architectures have no default.
    pub fn register_mask(mut self, registers: u64) -> Self {
        self.0.register_mask = registers;
        self
    }

    /// Sets how much of the stack [`Field::UserStack`] copies, up to 64 KiB. The default is 8 KiB.
    pub fn stack_bytes(mut self, stack_bytes: u32) -> Self {
        self.0.stack_bytes = stack_bytes;
        self
    }

    /// Sets the size of the ring buffer, which is rounded up to a power of two and counts as locked memory.
    /// The default is 256 KiB.
    pub fn buffer_bytes(mut self, buffer_bytes: usize) -> Self {
        self.0.buffer_bytes = buffer_bytes;
        self
    }

    /// Sets how many samples make the sampler readable. The default is 1. The sampler also becomes readable
    /// when its buffer is half full.
    pub fn batch(mut self, samples: u32) -> Self {
        self.0.batch_samples = samples;
        self
    }

    /// Announces each batch with this signal, instead of through the sampler's descriptor. A thread of the
    /// sampler sends it to the thread that opens the sampler, and the program must handle or block it.
    pub fn signal(mut self, number: i32) -> Self {
        self.0.signal = Some(number);
        self
    }

    /// Opens the sampler. It takes no samples until [`Sampler::start`] is called.
    pub fn open(mut self) -> Result<Sampler, Error> {
        let OpenEvents { ring, also_read, layout, is_user_only, precision, is_pinned } =
            open_events(&mut self.0)?;
        // SAFETY: the sampler drops the poller before the ring.
        let signaller =
            self.0.signal.map(|signal| unsafe { signal_each_batch(&ring, signal) }).transpose()?;
        Ok(Sampler {
            _signaller: signaller,
            ring,
            _also_read: also_read,
            layout,
            is_user_only,
            precision,
            pinned_event: is_pinned.then(|| self.0.events.swap_remove(0)),
            scratch: Vec::new(),
        })
    }
}

/// Starts a thread that signals the calling thread after each batch. The kernel's own `O_ASYNC` would
/// signal every sample, whatever the size of a batch.
///
/// # Safety
/// The ring must outlive the poller.
unsafe fn signal_each_batch(ring: &Ring, signal: i32) -> Result<Poller, Error> {
    let (receiver, mut has_waited) = (current_tid(), false);
    let announce = move |_: &mut Polled| {
        // The poller also calls this once before its first wait.
        if has_waited {
            // SAFETY: the call takes no pointer, and the program has asked for this signal.
            unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), receiver.0, signal) };
        }
        has_waited = true;
        PollTimeout::NONE
    };
    // SAFETY: the caller keeps the ring's descriptor open.
    unsafe { Poller::start(vec![ring.as_fd().as_raw_fd()], announce) }.map_err(|error| {
        Error::System(format!("cannot start the sampler's thread: {error}; raise `ulimit -u`"))
    })
}

/// Records in a sampler's ring buffer. Dropping the batch lets the kernel reuse their space.
#[derive(Debug)]
pub struct Batch<'a> {
    ring: &'a Ring,
    /// The records before the ring's end, a copy of one that wraps around it, and those after it.
    runs: [&'a [u8]; 3],
    layout: SampleLayout,
}

impl Batch<'_> {
    /// Returns the records, oldest first.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        let records = self.runs.into_iter().flat_map(|mut run| {
            std::iter::from_fn(move || run.split_off(..Backlog([run, &[]]).first_length()?))
        });
        records.filter_map(|bytes| Record::decode(bytes, self.layout))
    }

    /// Returns only the samples. To learn of samples that were lost, use [`Batch::records`].
    pub fn samples(&self) -> impl Iterator<Item = Sample<'_>> {
        self.records()
            .filter_map(|record| if let Record::Sample(sample) = record { Some(sample) } else { None })
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let bytes = std::mem::take(&mut self.runs).iter().map(|run| run.len()).sum();
        // SAFETY: the batch has the sampler to itself, and no record outlives its borrow of the batch.
        unsafe { self.ring.memory.release(bytes) };
    }
}

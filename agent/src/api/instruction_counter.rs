//! Counts the instructions that the calling thread retires in user space.
//!
//! ```
//! use perftap_agent::instruction_counter;
//!
//! match instruction_counter::start() {
//!     Ok(handle) => println!("{} instructions", instruction_counter::end(handle)?),
//!     Err(why) => println!("{why}"),
//! }
//! # Ok::<(), perftap_agent::Error>(())
//! ```

use super::counters::Counters;
use super::error::Error;
use crate::kernel::Count;
use crate::kernel::bare_read::BareRead;

const EVENT: &str = "instructions:u";

/// A count that has been started. Pass it to [`end`] on the same thread.
#[derive(Debug)]
#[must_use]
pub struct Handle(Box<Interval>);

/// Starts to count. This fails with [`Error::Unavailable`] on a machine with no hardware PMU.
#[inline]
pub fn start() -> Result<Handle, Error> {
    let mut interval = Interval::open()?;
    interval.read_start();
    Ok(Handle(interval))
}

/// Returns the number of instructions since [`start`]. The count is never an estimate: if the event was
/// multiplexed with others on the PMU, this fails with [`Error::Unavailable`].
#[inline]
pub fn end(Handle(mut interval): Handle) -> Result<u64, Error> {
    interval.read_end();
    interval.finish()
}

/// The event and its two readings. All other work comes before the first reading or after the second, so
/// that it is not counted.
#[derive(Debug)]
pub(crate) struct Interval {
    counters: Counters,
    /// Each end has one read for each kind of core.
    starts: Vec<BareRead>,
    ends: Vec<BareRead>,
}

impl Interval {
    pub(crate) fn open() -> Result<Box<Self>, Error> {
        let mut counters = Counters::for_thread_without_pages(&[EVENT])?;
        // An empty interval finds out whether the event can be counted.
        counters.enable()?;
        counters.disable()?.get(EVENT)?;
        let reads = || counters.events().map(BareRead::of).collect();
        Ok(Box::new(Self { starts: reads(), ends: reads(), counters }))
    }

    #[inline(always)]
    pub(crate) fn read_start(&mut self) {
        for read in &mut self.starts {
            read.perform();
        }
    }

    #[inline(always)]
    pub(crate) fn read_end(&mut self) {
        for read in &mut self.ends {
            read.perform();
        }
    }

    pub(crate) fn finish(&mut self) -> Result<u64, Error> {
        // This fails on another thread, and if the program has closed the descriptors.
        self.counters.enable()?;
        let sum = |reads: &[BareRead]| {
            let counts: Option<Vec<Count>> = reads.iter().map(BareRead::count).collect();
            counts?.into_iter().reduce(Count::with_other_core)
        };
        let unavailable = |why: &str| Error::Unavailable { event: EVENT.into(), why: why.into() };
        let (Some(start), Some(end)) = (sum(&self.starts), sum(&self.ends)) else {
            return Err(unavailable("the kernel failed a read of the counter"));
        };
        let reading = end.since(start, true);
        if reading.shared.is_some_and(|(enabled_ns, running_ns)| running_ns < enabled_ns) {
            return Err(unavailable(
                "it was multiplexed on the PMU, so its count is not exact; stop other profilers",
            ));
        }
        Ok(reading.value)
    }
}

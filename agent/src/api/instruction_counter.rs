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

const EVENT: &str = "instructions:u";

/// A count that has been started. Pass it to [`end`] on the same thread.
#[derive(Debug)]
#[must_use]
pub struct Handle(Counters);

/// Starts to count. This fails with [`Error::Unavailable`] on a machine with no hardware PMU.
pub fn start() -> Result<Handle, Error> {
    let mut counters = Counters::for_thread(&[EVENT])?;
    // An empty interval finds out whether the event can be counted, and pages in the code.
    counters.enable()?;
    counters.disable()?.get(EVENT)?;
    counters.enable()?;
    Ok(Handle(counters))
}

/// Returns the number of instructions since [`start`]. The count is never an estimate: if the event was
/// multiplexed with others on the PMU, this fails with [`Error::Unavailable`].
pub fn end(Handle(mut counters): Handle) -> Result<u64, Error> {
    let counts = counters.disable()?;
    if counts.iter().any(|count| count.share_of_time < 1.0) {
        let why = "it had to take turns on the PMU, so its count is not exact; stop other profilers".into();
        return Err(Error::Unavailable { event: EVENT.into(), why });
    }
    counts.get(EVENT)
}

//! A moment in a window at which the job's behaviour has changed.

use std::ops::Range;

use super::function::Function;

/// All times are from the window's start, even if a stretch is shown. Each pair is of before and after.
pub struct Change {
    pub at_ns: u64,
    /// The time from the previous change to the next.
    pub around_ns: Range<u64>,
    /// The number of CPUs that were busy, if that has changed.
    pub cpus: Option<[f64; 2]>,
    /// Where most of the samples are on the busier side, if the number of busy CPUs has changed.
    pub busy_in: Option<Function>,
    /// The function that has taken over, and the one that has given way.
    pub gained: Option<ShareShift>,
    pub lost: Option<ShareShift>,
}

pub struct ShareShift {
    pub function: Function,
    /// Its shares of the samples with what it calls, from 0 to 1.
    pub shares: [f64; 2],
}

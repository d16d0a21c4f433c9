//! Compares two windows, A and B, and says which differences are more than chance.
//!
//! Wherever there is a pair, as in `[T; 2]`, its first side is A's and its second is B's.

mod compare;
pub mod gpu;
mod moved_functions;
mod scatter;
mod shares;
mod statistics;

pub use compare::{Chance, CounterChange, Diff, compare_windows};
pub use scatter::MIN_WINDOWS as MIN_WINDOWS_FOR_SCATTER;
pub use shares::{FALSE_ALARM_RATE, ShareChange};

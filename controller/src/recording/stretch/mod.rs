//! Cuts a *stretch*, which is a range of time, out of a window's files. What is left is read like any window.
//!
//! Samples, calls of regions and the GPU's work have times of their own, and are cut exactly. All else is known only
//! at checkpoints, and is interpolated between them.
//!
//! | module | job |
//! |---|---|
//! | `bounds` | Turns what the user has asked for into the times of one window |
//! | `totals` | Finds a file's running totals at the stretch's two ends |
//! | `counters` | Cuts the counters, and estimates the error of the interpolation |
//! | `traces` | Cuts the GPU's traces |
//! | `cut` | Cuts the rest, and calls those two |

mod bounds;
mod counters;
mod cut;
mod totals;
mod traces;

pub use bounds::{Bounds, Moment, Stretch};
pub use counters::Interpolation;
pub use cut::cut;

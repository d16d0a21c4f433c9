//! The contracts between an agent and the two helpers that call a GPU vendor's libraries for it.
//!
//! An agent's threads have a descriptor table of their own, in which a driver would find the wrong files. So a
//! *tracer* inside each process records what its runtime does, and a *monitor* outside the job reads the figures of
//! whole devices.
//!
//! | module | job |
//! |---|---|
//! | [`buffer`] | The memory that a tracer shares with its agent |
//! | [`stack_copy`] | The message in which a thread sends its own stack |
//! | [`hooks`] | What a tracer calls in `libperftap.so` |
//! | [`monitor`] | The reports that a monitor sends |
//! | [`counter_sets`] | The GPU's own counters that a session collects |

pub mod buffer;
pub mod counter_sets;
pub mod hooks;
pub mod monitor;
pub mod stack_copy;

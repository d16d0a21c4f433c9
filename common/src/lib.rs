//! The contracts between perftap's agent and its controller: names, settings, what a window
//! measures, the control protocol and the recording format.
//!
//! This crate serves `perftap` and `perftap-agent`, which pin its exact version. It has no API of
//! its own that other programs may rely on.
#![doc(hidden)]

pub mod clock;
pub mod condition;
pub mod control;
pub mod cpus;
pub mod event;
pub mod formula;
pub mod metric;
pub mod name;
pub mod private;
pub mod process;
pub mod rank;
pub mod recording;
pub mod settings;
pub mod spec;

//! The flight recorder, which measures into memory and saves its latest seconds as a window on demand.
//!
//! It knows only the two kinds of recording frame that all others build on: `Profile`, which holds the
//! stack tables, and `Counts`, which gives each checkpoint its time. Every other kind says in
//! `perftap_common::recording::replay` how it is retained and replayed.

mod checkpoint;
mod counts_replay;
mod history;
mod recorder;
mod table_copier;
#[cfg(test)]
mod tests;

pub use recorder::FlightRecorder;

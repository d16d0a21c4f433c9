//! The recording format: a directory of windows, each with one append-only file per agent.
//! `docs/recording.md` describes it.

pub mod codec;
pub mod copies;
pub mod directory;
pub mod frame;
pub mod numbering;
pub mod part;

pub use directory::WindowNumber;

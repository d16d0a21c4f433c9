//! The recording format, which `docs/recording.md` describes.
//!
//! A recording is a directory of windows. A window is a directory that holds one append-only
//! *window file* for each agent. A window file is a sequence of *recording frames*, each of which is
//! a checksummed message. They have nothing to do with stack frames.

pub mod codec;
mod columns;
pub mod copies;
mod counts;
pub mod directory;
pub mod dump;
pub mod frame;
pub mod gpu;
pub mod gpu_trace;
mod jit_names;
mod location;
pub mod numbering;
mod packed_counts;
mod packed_profile;
mod profile;
pub mod replay;
pub mod window_file;
mod window_number;

pub use window_number::WindowNumber;

//! Reads CPython's own structures out of a process's memory. It knows nothing of perf or of the recording.
//!
//! `binary` recognises an interpreter's file and chooses its `layout`. `memory` copies from the process, and
//! `objects` decodes strings and attributes from that. `threads` finds a thread's state, `frames` follows
//! its chain of frames, `code` reads their code objects, and `lines` decodes those objects' line tables.
//! `gil` finds the global interpreter lock.
//!
//! The job may change anything at any time, so every read is bounded and every value may be wrong.

mod binary;
mod code;
mod frames;
mod gil;
mod layout;
mod lines;
mod memory;
mod objects;
#[cfg(test)]
mod tests;
mod threads;

pub use binary::{Binary, Interpreter, UnknownVersion};
pub use frames::{FrameReader, PythonStack};

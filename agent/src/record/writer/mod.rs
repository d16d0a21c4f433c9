//! Writes an agent's files: its window file, and the copies of the modules that the file refers to.

mod copier;
mod copy_writer;
mod extract;
mod libraries;
mod lists;
mod window_file;

pub use copier::ModuleCopier;
pub(super) use window_file::WindowFileWriter;

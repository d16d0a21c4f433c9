//! Unwinds the copy of a user stack that a sample carries.
//!
//! `walk` is the loop over a sample's frames. For each address it asks a [`CodeLookup`] for a [`Step`],
//! which says how to reach the caller. Most steps are rules from DWARF call frame information (CFI):
//! `image` reads the ELF file, `index` finds the entry, and `rule` decodes and applies it.
//!
//! This layer knows nothing of processes, mappings or symbols.

mod arch;
mod fallback;
pub mod image;
mod index;
mod rule;
mod state;
mod step;
mod walk;

#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

pub use index::IndexedImage;
pub use step::Step;
pub use walk::{CodeLookup, CodePoint, unwind};

//! Unwinds the copy of a user stack that a sample carries.
//!
//! `walk` is the loop over a sample's frames. For each address it asks a [`CodeLookup`] for a [`Step`],
//! which says how to reach the caller. Most steps are rules from DWARF call frame information (CFI):
//! `image` reads the ELF file, `index` finds the entry, and `rule` decodes and applies it. Where there
//! is no CFI, `x86_64` and `aarch64` read the instructions, and `fallback` takes the steps that need no rule.
//!
//! This layer knows nothing of processes, mappings or symbols.

mod aarch64;
mod arch;
mod fallback;
pub mod image;
mod index;
mod rule;
mod state;
mod step;
mod walk;
mod x86_64;

#[cfg(test)]
mod tests;

pub use arch::Arch;
pub use index::IndexedImage;
pub use step::Step;
pub use walk::{CodeLookup, CodePoint, UserFrame, unwind};

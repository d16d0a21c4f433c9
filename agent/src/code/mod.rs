//! Knows what code is at an address of a process at the time of a sample.
//!
//! A *module* is an ELF file that a process has mapped. A *location* is an offset in a module, or the
//! name of a JIT function. This layer turns addresses into locations and unwinding steps. It reads no
//! symbols: the controller names the locations later.

pub mod address_space;
mod code_map;
pub mod held_file;
pub mod interner;
pub mod jit;
mod kernel_code;
mod module_cache;
pub mod module_files;
mod moved_code;
mod process_memory;
mod recent_files;

pub use code_map::CodeMap;

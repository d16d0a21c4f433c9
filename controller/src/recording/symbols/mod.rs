//! Symbolizes the addresses in a recording: finds the functions, and the source line, at each.
//!
//! A name is either right or absent. So a module's file is used only if it is the one that the job ran,
//! and a symbol only for the addresses that its size covers.
//!
//! `lookup` does the work for whole windows. It takes what `names_file` has stored, and asks `kernel` or
//! `elf` for the rest. `elf` reads the files that `locate` finds, here or through `debuginfod`, with
//! `symbol_table`, `mini_debug_info`, `dwarf`, `go` and `unwind_ranges`.
//!
//! For `annotate`, `machine_code` reads whole functions, with `disassembler` and `call_targets`, and `source_file`
//! reads their source.

mod call_targets;
mod debug_sections;
mod debuginfod;
pub mod demangle;
mod disassembler;
mod dwarf;
pub mod elf;
mod go;
pub mod kernel;
mod line_table;
mod locate;
mod lookup;
pub mod machine_code;
mod mini_debug_info;
pub mod names_file;
mod section_cache;
pub mod source_file;
mod symbol_table;
mod types;
mod unwind_ranges;

pub use debuginfod::Downloads;
pub use lookup::{symbolize_merged, symbolize_stacks, symbolize_windows};
#[cfg(any(test, feature = "fuzzing"))]
pub use types::Detail;
pub use types::{AddressInfo, ModuleSymbols, NoCode, SourceLine, Unnamed, WindowSymbols, build_id};

//! The results of symbolization, and the reasons why a module can have none.

use std::collections::{BTreeMap, HashMap};
use std::io;

use perftap_common::recording::frame::FileOffset;
use serde::{Deserialize, Serialize};

use crate::recording::merge::ModuleKey;

/// The kernel's list of its own symbols.
pub const KALLSYMS_PATH: &str = "/proc/kallsyms";

/// What a module says of one address in it. Names files store this, so its fields cannot change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AddressInfo {
    /// The inlined functions, innermost first, and then the function that holds them. This is empty if
    /// the module has no name for the address.
    pub functions: Vec<String>,
    /// The source line in the innermost function.
    pub line: Option<SourceLine>,
}

/// A line of a source file. Names files store this, so its fields cannot change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceLine {
    pub file: String,
    pub number: u32,
}

/// The addresses of one module that have been looked up.
pub type ModuleSymbols = BTreeMap<FileOffset, AddressInfo>;

/// The symbols of all modules of one window.
#[derive(Default)]
pub struct WindowSymbols {
    pub modules: HashMap<ModuleKey, ModuleSymbols>,
    /// The message of the [`SymbolError`] for each module that could not be looked up.
    pub failures: HashMap<ModuleKey, String>,
    /// What else the reader of a report should know about its names.
    pub warnings: Vec<String>,
}

/// Why a module has no symbols. Each message follows "MODULE has no names: ".
#[derive(Debug, thiserror::Error)]
pub enum SymbolError {
    #[error("its file was replaced or removed while the job ran")]
    Unidentified,
    #[error(
        "the file that is there now is not the one that the job ran, and the recording has no copy \
         of its symbols; put that one back and report again"
    )]
    Replaced,
    #[error(
        "its file is not here, and the recording has no copy of its symbols; report once on the machine \
         that ran the job"
    )]
    Absent,
    #[error("its file cannot be read: {0}")]
    Malformed(object::Error),
    #[error("it is not the running one; report once on the job's machine, before it reboots")]
    OtherBoot,
    #[error("cannot read {KALLSYMS_PATH}: {0}")]
    KallsymsUnreadable(io::Error),
    #[error(
        "this user sees no addresses in {KALLSYMS_PATH}; root can allow it with \
         `sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1`"
    )]
    KallsymsRestricted,
}

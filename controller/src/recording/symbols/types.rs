//! The results of symbolization, and the reasons why a module can have none.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;

use perftap_common::recording::frame::{FileOffset, Identity};
use serde::{Deserialize, Serialize};

use crate::recording::merge::ModuleKey;

/// The kernel's list of its own symbols.
pub const KALLSYMS_PATH: &str = "/proc/kallsyms";

/// What a module says of one address in it. Names files store the first two fields in this form, so those
/// cannot change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AddressInfo {
    /// The inlined functions, innermost first, and then the function that holds them. This is empty if
    /// the module has no name for the address.
    pub functions: Vec<String>,
    /// The source line in the innermost function.
    pub line: Option<SourceLine>,
    /// For each of `functions` after the first, the line at which it calls the one before. This may be shorter.
    #[serde(skip)]
    pub caller_lines: Vec<Option<SourceLine>>,
    /// The other functions that have the same machine code as the last of `functions`.
    #[serde(skip)]
    pub shared_with: Vec<String>,
    #[serde(skip)]
    pub detail: Detail,
}

/// How much the files in which an address was looked up could say. It is looked up again once they can say more.
///
/// Names files store this, so its variants cannot change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Detail {
    #[default]
    Nothing,
    /// They had only the exported symbols.
    Exports,
    /// They had the names of all functions, and no DWARF.
    Symbols,
    /// They had DWARF that refers to a file which was not found.
    SomeDwarf,
    AllDwarf,
}

/// What DWARF or Go's table says of one address.
#[derive(Default)]
pub struct InlineStack {
    /// The function that holds the address, and then those that are inlined there, outermost first. An
    /// entry is `None` if the function has no name.
    pub functions: Vec<Option<String>>,
    /// Where each of `functions` was inlined.
    pub call_sites: Vec<CallSite>,
    pub line: Option<SourceLine>,
    /// Whether several functions of one compilation unit claim the address.
    pub is_ambiguous: bool,
    /// Whether the address is in a unit whose `.dwo` file was not found.
    pub lacks_split_unit: bool,
}

/// The place of a call that has been inlined.
#[derive(Clone, Default)]
pub struct CallSite {
    /// The index of the file in the unit's line table, and the number of the line.
    pub position: Option<(u64, u32)>,
    /// The same, once the line table has been read.
    pub line: Option<SourceLine>,
}

/// The inline stack at each address that has one.
pub type InlineStacks = BTreeMap<u64, InlineStack>;

impl AddressInfo {
    /// Returns whether the address has a name, and not just a placeholder such as `libfoo.so+0x15ae0`.
    pub fn is_named(&self) -> bool {
        let is_placeholder = |name: &str| {
            name.rsplit_once("+0x").is_some_and(|(_, start)| u64::from_str_radix(start, 16).is_ok())
        };
        self.functions.last().is_some_and(|name| !is_placeholder(name))
    }
}

/// A line of a source file. Names files store this, so its fields cannot change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceLine {
    pub file: String,
    pub number: u32,
}

/// What DWARF says of a source file.
pub struct SourceOrigin {
    /// The directory in which the compiler ran, from which a relative path leads to the file.
    pub compilation_directory: PathBuf,
    pub md5: Option<[u8; 16]>,
}

/// The origins of some source files, by the paths that their [`SourceLine`]s have.
pub type SourceOrigins = HashMap<String, SourceOrigin>;

/// The addresses of one module that have been looked up.
pub type ModuleSymbols = BTreeMap<FileOffset, AddressInfo>;

/// Adds an address to a module's symbols, unless they have it in as much detail. A name is never lost.
pub fn add_if_better(symbols: &mut ModuleSymbols, offset: FileOffset, new: AddressInfo) -> bool {
    let rank = |info: &AddressInfo| (info.is_named(), info.detail);
    let is_better = symbols.get(&offset).is_none_or(|old| rank(&new) > rank(old));
    if is_better {
        symbols.insert(offset, new);
    }
    is_better
}

/// The symbols of all modules of one window.
#[derive(Default)]
pub struct WindowSymbols {
    pub modules: HashMap<ModuleKey, ModuleSymbols>,
    /// The modules that could not be looked up.
    pub failures: HashMap<ModuleKey, Failure>,
    /// What else the reader of a report should know about its names.
    pub warnings: Vec<String>,
}

impl WindowSymbols {
    /// Returns why some addresses of a module have no names.
    pub fn why_unnamed(&self, module: &ModuleKey) -> Unnamed {
        match (self.failures.get(module), &module.identity) {
            (Some(failure), _) => failure.cause,
            (None, Identity::Boot(_)) => Unnamed::Kernel,
            (None, _) => Unnamed::Stripped,
        }
    }
}

/// Why addresses of a module have no names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unnamed {
    /// The right file was read, and has no symbol for them.
    Stripped,
    /// The module's file is not here.
    Gone,
    /// Another file is at the module's path.
    Changed,
    Unreadable,
    /// The kernel's symbols are hidden, are those of another boot, or do not cover the addresses.
    Kernel,
}

/// A [`SymbolError`], in a form that each window can keep.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub cause: Unnamed,
    pub message: String,
}

impl From<&SymbolError> for Failure {
    fn from(error: &SymbolError) -> Self {
        let cause = match error {
            SymbolError::Absent => Unnamed::Gone,
            SymbolError::Unidentified | SymbolError::Replaced => Unnamed::Changed,
            SymbolError::Malformed(_) => Unnamed::Unreadable,
            SymbolError::OtherBoot | SymbolError::KallsymsUnreadable(_) | SymbolError::KallsymsRestricted => {
                Unnamed::Kernel
            }
        };
        Self { cause, message: error.to_string() }
    }
}

/// Returns a module's build id in hex, if it has one.
pub fn build_id(module: &ModuleKey) -> Option<String> {
    match &module.identity {
        Identity::BuildId(id) => Some(to_hex(id)),
        _ => None,
    }
}

pub fn to_hex(build_id: &[u8]) -> String {
    build_id.iter().map(|byte| format!("{byte:02x}")).collect()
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

/// Why a function has no instructions. Each message follows the path of its module.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum NoCode {
    #[error("is the kernel, whose code perftap does not read")]
    Kernel,
    #[error(
        "is not here, and a recording keeps no machine code; put it back, or in a directory of PERFTAP_DEBUG_DIRS"
    )]
    Absent,
    #[error(
        "is no longer the file that the job ran, and a recording keeps no machine code; put that one back, or in a \
         directory of PERFTAP_DEBUG_DIRS"
    )]
    Replaced,
    #[error(
        "has no build id, and nothing else proves that it is the file that the job ran; link with --build-id"
    )]
    Unidentified,
    #[error("cannot be read, or lacks the function's code")]
    Unreadable,
    #[error("is for neither x86-64 nor aarch64")]
    OtherArchitecture,
    #[error("does not say where the function begins and ends")]
    NoExtent,
    #[error("has over 1 MiB of code in this function")]
    TooLarge,
}

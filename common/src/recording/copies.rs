//! Names the files of module copies, and of each window's lists of the copies that it uses.
//!
//! A module copy is an ELF file with only a module's symbols and debug information. It lets samples be
//! named after the module's own file has been replaced.

use std::path::{Path, PathBuf};

use super::directory::host_prefix;
use super::frame::Identity;

pub const EXTENSION: &str = "elf";
pub const LIST_EXTENSION: &str = "modules";

/// A file's name has room for this much of a build id. A reader checks the whole id in the copy.
const MAX_BUILD_ID_BYTES: usize = 64;

/// Returns the directory of the copies. It is hidden, so that `DIR/*` matches only windows.
pub fn directory(output: &Path) -> PathBuf {
    output.join(".modules")
}

/// Returns the name of a module's copy, or `None` for the kernel and for a file that was never identified.
pub fn file_name(identity: &Identity) -> Option<String> {
    let stem: String = match identity {
        Identity::BuildId(id) => {
            id.iter().take(MAX_BUILD_ID_BYTES).map(|byte| format!("{byte:02x}")).collect()
        }
        Identity::File { inode, size, changed_unix_ns } => format!("{inode}-{size}-{changed_unix_ns}"),
        Identity::Boot(_) | Identity::Unknown => return None,
    };
    (!stem.is_empty()).then(|| format!("{stem}.{EXTENSION}"))
}

/// Returns the path of a list, which has one copy's name on each line. Each host has its own list,
/// since appending is atomic only among the processes of one machine.
pub fn list_path(window: &Path, host: &str) -> PathBuf {
    window.join(format!("{}.{LIST_EXTENSION}", host_prefix(host)))
}

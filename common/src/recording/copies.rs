//! Where a recording keeps copies of its modules' symbols, and each window's lists of those it uses.

use std::path::{Path, PathBuf};

use super::directory::host_prefix;
use super::frame::Identity;

pub const EXTENSION: &str = "elf";
pub const LIST_EXTENSION: &str = "modules";

/// A file's name has room for this much of a build id. A reader checks the whole id in the copy.
const LONGEST_BUILD_ID: usize = 64;

/// It is hidden so that `DIR/*` is still the windows alone.
pub fn directory(output: &Path) -> PathBuf {
    output.join(".modules")
}

/// The name of a module's copy. `None` for the kernel, and for a file that was never identified.
pub fn file_name(identity: &Identity) -> Option<String> {
    let stem: String = match identity {
        Identity::BuildId(id) => id.iter().take(LONGEST_BUILD_ID).map(|byte| format!("{byte:02x}")).collect(),
        Identity::File { inode, size, changed_unix_ns } => format!("{inode}-{size}-{changed_unix_ns}"),
        Identity::Boot(_) | Identity::Unknown => return None,
    };
    (!stem.is_empty()).then(|| format!("{stem}.{EXTENSION}"))
}

/// The list has one copy's name on each line. Each host has its own, since appending is atomic only
/// among the processes of one machine.
pub fn list_path(window: &Path, host: &str) -> PathBuf {
    window.join(format!("{}.{LIST_EXTENSION}", host_prefix(host)))
}

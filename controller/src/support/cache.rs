//! Finds the cache directory, in which this user's perftap keeps files between runs.
//!
//! Only that user can write the directory. Everyone can read it, because a job that drops its privileges
//! must still be able to load the library from there.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use memmap2::Mmap;
use perftap_common::{private, settings};

/// The kernel's id of this boot. A cached file that must not outlive the boot is tagged with it.
pub static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into());

/// Returns the paths that the cache directory can have, the preferred one first.
pub fn candidates() -> Vec<PathBuf> {
    if let Some(chosen) = std::env::var_os(settings::LIBRARY_DIR).filter(|chosen| !chosen.is_empty()) {
        return Vec::from_iter(std::path::absolute(chosen));
    }
    // `/var/tmp` is preferred, because `/tmp` is often cleaned sooner than a long job ends.
    let shared = ["/var/tmp", "/tmp"]
        .map(|parent| Path::new(parent).join(format!("perftap-{}", nix::unistd::geteuid())));
    shared.into_iter().chain(std::env::home_dir().map(|home| home.join(".cache/perftap"))).collect()
}

/// Returns the first of the [`candidates`] that only this user can write, and creates it if need be.
pub fn directory() -> Option<PathBuf> {
    candidates().into_iter().find(|directory| create_or_check(directory).is_ok())
}

/// Creates a directory unless it exists, and fails if another user could write it.
pub fn create_or_check(directory: &Path) -> io::Result<()> {
    if directory.symlink_metadata().is_err() {
        DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
        private::check(&directory.symlink_metadata()?)?;
        // The umask may have taken away the permission to read.
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    private::check(&directory.symlink_metadata()?)
}

/// Maps a cached file, unless it is missing or another user could write it.
pub fn map_file(path: &Path) -> Option<Mmap> {
    let file = private::open(path, false).ok()?;
    // SAFETY: only this user can write the file, and perftap replaces or removes it but never changes it.
    unsafe { Mmap::map(&file) }.ok()
}

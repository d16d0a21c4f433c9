//! The directory where this user's perftap keeps things between runs. Only that user can write it,
//! but everyone can read it.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use memmap2::Mmap;
use perftap_common::{private, settings};

/// `/var/tmp` comes before `/tmp`, which is swept sooner than long jobs end.
pub fn candidates() -> Vec<PathBuf> {
    if let Some(chosen) = std::env::var_os(settings::LIBRARY_DIR).filter(|chosen| !chosen.is_empty()) {
        return Vec::from_iter(std::path::absolute(chosen));
    }
    let shared = ["/var/tmp", "/tmp"]
        .map(|parent| Path::new(parent).join(format!("perftap-{}", nix::unistd::geteuid())));
    shared.into_iter().chain(std::env::home_dir().map(|home| home.join(".cache/perftap"))).collect()
}

/// The first that is this user's alone to write.
pub fn directory() -> Option<PathBuf> {
    candidates().into_iter().find(|directory| prepare(directory).is_ok())
}

pub fn prepare(directory: &Path) -> io::Result<()> {
    if directory.symlink_metadata().is_err() {
        DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
        private::check(&directory.symlink_metadata()?)?;
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    private::check(&directory.symlink_metadata()?)
}

/// What must not outlive a boot is kept with this.
pub static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into());

pub fn map(path: &Path) -> Option<Mmap> {
    // SAFETY: only this user can write the file, and we replace or remove it but never change it.
    unsafe { Mmap::map(&private::open(path, false).ok()?) }.ok()
}

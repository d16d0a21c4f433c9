//! Unpacks the library that this binary carries, for jobs to preload.
//!
//! It goes where only this user can write but everyone can read, since a job that drops privileges
//! and then calls `exec` must still load it. Its name comes from its contents, so an upgrade never
//! changes the library under a running job.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use nix::sys::statvfs::{FsFlags, statvfs};
use perftap_common::{private, settings};

use crate::console;

const CONTENTS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libperftap.so"));
const NAME_PREFIX: &str = "libperftap-";

pub fn path() -> Result<PathBuf> {
    let mut refusals = Vec::new();
    for directory in directories() {
        match unpack(&directory) {
            Ok(path) => {
                refusals.iter().for_each(|refusal: &String| console::tell(refusal));
                return Ok(path);
            }
            Err(error) => {
                refusals.push(format!("refusing to keep the library in {}: {error}", directory.display()))
            }
        }
    }
    Err(anyhow!(
        "{}; set {} to a directory that only you can write",
        refusals.join("; "),
        settings::LIBRARY_DIR
    ))
}

/// Whether an entry of `LD_PRELOAD` is some version of our library.
pub fn is_ours(entry: &Path) -> bool {
    entry.file_name().is_some_and(|name| name.as_bytes().starts_with(NAME_PREFIX.as_bytes()))
}

/// `/var/tmp` comes before `/tmp`, which is swept sooner than long jobs end.
fn directories() -> Vec<PathBuf> {
    if let Some(chosen) = std::env::var_os(settings::LIBRARY_DIR).filter(|chosen| !chosen.is_empty()) {
        return Vec::from_iter(std::path::absolute(chosen));
    }
    let shared = ["/var/tmp", "/tmp"]
        .map(|parent| Path::new(parent).join(format!("perftap-{}", nix::unistd::geteuid())));
    shared.into_iter().chain(std::env::home_dir().map(|home| home.join(".cache/perftap"))).collect()
}

/// The first directory that is this user's alone to write, for other things that are kept between runs.
pub fn directory() -> Option<PathBuf> {
    directories().into_iter().find(|directory| prepare(directory).is_ok())
}

fn prepare(directory: &Path) -> io::Result<()> {
    if directory.symlink_metadata().is_err() {
        DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
        private::check(&directory.symlink_metadata()?)?;
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    private::check(&directory.symlink_metadata()?)
}

fn unpack(directory: &Path) -> io::Result<PathBuf> {
    if directory.as_os_str().as_bytes().iter().any(|byte| b": ".contains(byte)) {
        return Err(io::Error::other("LD_PRELOAD cannot hold a path with a space or a colon"));
    }
    prepare(directory)?;
    if statvfs(directory)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    let mut hash = DefaultHasher::new();
    hash.write(CONTENTS);
    let path = directory.join(format!("{NAME_PREFIX}{:016x}.so", hash.finish()));
    let is_sound =
        path.symlink_metadata().is_ok_and(|found| found.is_file() && private::check(&found).is_ok())
            && fs::read(&path).is_ok_and(|found| found == CONTENTS);
    if !is_sound {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(CONTENTS)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.persist(&path)?;
    }
    Ok(path)
}

//! Unpacks the library that this binary carries, for jobs to preload or link, with its header.
//!
//! It goes where only this user can write but everyone can read, since a job that drops privileges
//! and then calls `exec` must still load it. Its directory is named by its contents, so an upgrade never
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
const HEADER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/perftap.h"));
const NAME: &str = "libperftap.so";

const PKG_CONFIG: &str = concat!(
    "Name: perftap\nDescription: Windows, regions and counters from inside a program\nVersion: ",
    env!("CARGO_PKG_VERSION"),
    "\nCflags: -I${pcfiledir}\nLibs: -L${pcfiledir} -Wl,-rpath,${pcfiledir} -lperftap\n"
);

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
    entry.ends_with(NAME)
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
    let files = [
        ("perftap.h", HEADER),
        ("perftap_plugin.h", include_bytes!("../include/perftap_plugin.h")),
        ("perftap.pc", PKG_CONFIG.as_bytes()),
        (NAME, CONTENTS),
    ];
    let mut hash = DefaultHasher::new();
    files.iter().for_each(|(_, contents)| hash.write(contents));
    let directory = directory.join(format!("{:016x}", hash.finish()));
    prepare(&directory)?;
    files.into_iter().try_for_each(|(name, contents)| put(&directory, name, contents))?;
    Ok(directory.join(NAME))
}

fn put(directory: &Path, name: &str, contents: &[u8]) -> io::Result<()> {
    let path = directory.join(name);
    let is_sound =
        path.symlink_metadata().is_ok_and(|found| found.is_file() && private::check(&found).is_ok())
            && fs::read(&path).is_ok_and(|found| found == contents);
    if !is_sound {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(contents)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.persist(&path)?;
    }
    Ok(())
}

//! Unpacks the library that this binary carries, for jobs to preload or link, with its header.
//!
//! It goes where only this user can write but everyone can read, since a job that drops privileges
//! and then calls `exec` must still load it. Its directory is named by its contents, so an upgrade never
//! changes the library under a running job.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use nix::sys::statvfs::{FsFlags, statvfs};
use perftap_common::{private, settings};

use super::{cache, console, files};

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
    for directory in cache::candidates() {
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

fn unpack(directory: &Path) -> io::Result<PathBuf> {
    if directory.as_os_str().as_bytes().iter().any(|byte| b": ".contains(byte)) {
        return Err(io::Error::other("LD_PRELOAD cannot hold a path with a space or a colon"));
    }
    cache::prepare(directory)?;
    if statvfs(directory)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    let files = [
        ("perftap.h", HEADER),
        ("perftap_plugin.h", include_bytes!("../../include/perftap_plugin.h")),
        ("perftap.pc", PKG_CONFIG.as_bytes()),
        (NAME, CONTENTS),
    ];
    let mut hash = DefaultHasher::new();
    files.iter().for_each(|(_, contents)| hash.write(contents));
    let directory = directory.join(format!("{:016x}", hash.finish()));
    cache::prepare(&directory)?;
    files.into_iter().try_for_each(|(name, contents)| put(&directory, name, contents))?;
    Ok(directory.join(NAME))
}

fn put(directory: &Path, name: &str, contents: &[u8]) -> io::Result<()> {
    let path = directory.join(name);
    let is_sound =
        path.symlink_metadata().is_ok_and(|found| found.is_file() && private::check(&found).is_ok())
            && fs::read(&path).is_ok_and(|found| found == contents);
    if is_sound { Ok(()) } else { files::replace(&path, contents, files::PUBLIC) }
}

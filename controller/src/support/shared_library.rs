//! Unpacks the shared libraries that this binary embeds, with the C headers and the script that validates the tracing of
//! GPUs, for jobs to preload or link.
//!
//! The files go into the cache directory, which only this user can write but everyone can read, since a
//! job that drops privileges and then calls `exec` must still load the library. Their subdirectory is
//! named after a hash of their contents, so an upgrade never changes the library under a running job.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use nix::sys::statvfs::{FsFlags, statvfs};
use perftap_common::{private, settings};

use super::{cache, console, files};

const LIBRARY_NAME: &str = "libperftap.so";

/// The names of the other files that are beside that library.
pub const GPU_LIBRARY: &str = "libperftap-gpu.so";
pub const ROCM_LIBRARY: &str = "libperftap-rocm.so";
pub const GPU_VALIDATOR: &str = "validate_gpu.py";

const PKG_CONFIG: &str = concat!(
    "Name: perftap\nDescription: Windows, regions and counters from inside a program\nVersion: ",
    env!("CARGO_PKG_VERSION"),
    "\nCflags: -I${pcfiledir}\nLibs: -L${pcfiledir} -Wl,-rpath,${pcfiledir} -lperftap\n"
);

/// The name and the contents of each file that is unpacked.
static EMBEDDED_FILES: [(&str, &[u8]); 7] = [
    ("perftap.h", include_bytes!(concat!(env!("OUT_DIR"), "/perftap.h"))),
    ("perftap_plugin.h", include_bytes!("../../include/perftap_plugin.h")),
    ("perftap.pc", PKG_CONFIG.as_bytes()),
    (LIBRARY_NAME, include_bytes!(concat!(env!("OUT_DIR"), "/libperftap.so"))),
    (GPU_LIBRARY, include_bytes!(concat!(env!("OUT_DIR"), "/libperftap-gpu.so"))),
    (ROCM_LIBRARY, include_bytes!(concat!(env!("OUT_DIR"), "/libperftap-rocm.so"))),
    (GPU_VALIDATOR, include_bytes!("../../scripts/validate_gpu.py")),
];

/// Returns the path of the library, after unpacking it into the first cache directory that is fit for it.
pub fn unpack() -> Result<PathBuf> {
    let mut refusals: Vec<String> = Vec::new();
    for directory in cache::candidates() {
        match unpack_into(&directory) {
            Ok(path) => {
                for refusal in &refusals {
                    console::tell(refusal);
                }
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

/// Returns whether a path is of one of perftap's libraries, of this version or another.
pub fn is_ours(entry: &Path) -> bool {
    [LIBRARY_NAME, GPU_LIBRARY, ROCM_LIBRARY].iter().any(|name| entry.ends_with(name))
}

fn unpack_into(cache_directory: &Path) -> io::Result<PathBuf> {
    if cache_directory.as_os_str().as_bytes().iter().any(|byte| b": ".contains(byte)) {
        return Err(io::Error::other("LD_PRELOAD cannot hold a path with a space or a colon"));
    }
    cache::create_or_check(cache_directory)?;
    if statvfs(cache_directory)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    let mut hash = DefaultHasher::new();
    for (_, contents) in EMBEDDED_FILES {
        hash.write(contents);
    }
    let directory = cache_directory.join(format!("{:016x}", hash.finish()));
    cache::create_or_check(&directory)?;
    for (name, contents) in EMBEDDED_FILES {
        write_unless_intact(&directory.join(name), contents)?;
    }
    Ok(directory.join(LIBRARY_NAME))
}

/// Writes a file, unless it has those contents already and only this user can change it.
fn write_unless_intact(path: &Path, contents: &[u8]) -> io::Result<()> {
    let is_intact =
        path.symlink_metadata().is_ok_and(|metadata| metadata.is_file() && private::check(&metadata).is_ok())
            && fs::read(path).is_ok_and(|existing| existing == contents);
    if is_intact { Ok(()) } else { files::replace(path, contents, files::PUBLIC) }
}

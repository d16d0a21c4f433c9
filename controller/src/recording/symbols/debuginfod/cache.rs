//! The cache of downloaded files, which is shared with gdb, perf and elfutils.
//!
//! A file is at `BUILD-ID/debuginfo` or `BUILD-ID/executable`. An empty one says that no server had it.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use perftap_common::private;
use tempfile::NamedTempFile;

use super::config::path_in;
use crate::support::files;

/// How long a miss is remembered, unless the cache's file `cache_miss_s` gives another time.
const DEFAULT_MISS_SECONDS: u64 = 600;

/// A kind of file that a server has for a build id.
#[derive(Clone, Copy)]
pub enum Artifact {
    DebugInfo,
    Executable,
}

impl Artifact {
    /// Returns the last part of its URL, which is also the name of its file in the cache.
    pub fn name(self) -> &'static str {
        match self {
            Self::DebugInfo => "debuginfo",
            Self::Executable => "executable",
        }
    }
}

pub struct Cache {
    pub directory: PathBuf,
}

impl Cache {
    /// Returns the cache that elfutils would use, which may not exist yet.
    pub fn from_environment() -> Option<Self> {
        let home = std::env::home_dir();
        let directory = path_in("DEBUGINFOD_CACHE_PATH")
            .or_else(|| Some(home.as_ref()?.join(".debuginfod_client_cache")).filter(|old| old.is_dir()))
            .or_else(|| Some(path_in("XDG_CACHE_HOME")?.join("debuginfod_client")))
            .or_else(|| Some(home?.join(".cache/debuginfod_client")))?;
        Some(Self { directory })
    }

    pub fn path(&self, hex_build_id: &str, artifact: Artifact) -> PathBuf {
        self.directory.join(hex_build_id).join(artifact.name())
    }

    /// Returns whether the file at `path` is the record of a miss that has not expired.
    pub fn is_recent_miss(&self, path: &Path) -> bool {
        let Ok(metadata) = path.metadata() else { return false };
        let setting = files::read_beginning(&self.directory.join("cache_miss_s"), 32).unwrap_or_default();
        let seconds = String::from_utf8_lossy(&setting).trim().parse().unwrap_or(DEFAULT_MISS_SECONDS);
        // A file server's clock may be ahead of this machine's.
        let age = metadata.modified().ok().and_then(|written| written.elapsed().ok()).unwrap_or_default();
        metadata.len() == 0 && age < Duration::from_secs(seconds)
    }

    pub fn record_miss(&self, path: &Path) -> io::Result<()> {
        self.keep(self.create_temporary()?, path)
    }

    pub fn create_temporary(&self) -> io::Result<NamedTempFile> {
        private::create_directories(&self.directory)?;
        NamedTempFile::new_in(&self.directory)
    }

    /// Gives a temporary file its place. It is read-only, since other programs map it.
    pub fn keep(&self, file: NamedTempFile, path: &Path) -> io::Result<()> {
        private::create_directories(path.parent().unwrap_or(&self.directory))?;
        file.as_file().set_permissions(Permissions::from_mode(0o400))?;
        file.persist(path)?;
        Ok(())
    }
}

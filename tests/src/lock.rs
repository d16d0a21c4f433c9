//! Locks between tests. They are file locks, because nextest gives each test a process of its own.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{Flock, FlockArg};

use crate::deadline::{BUILD_TIMEOUT, until_within};

/// A lock that is held until it is dropped, or until its process ends.
pub struct Lock {
    _file: Flock<File>,
}

impl Lock {
    #[track_caller]
    pub fn exclusive(path: &Path) -> Self {
        until_within(BUILD_TIMEOUT, &format!("{} is free", path.display()), || Self::try_exclusive(path))
    }

    /// Waits for the lock on something that all tests on this machine share.
    #[track_caller]
    pub fn machine_wide(name: &str) -> Self {
        Self::exclusive(&machine_wide_path(name))
    }

    /// Returns the lowest number from `first` on that no running test process has reserved as a `kind`.
    /// The number stays reserved until this process ends.
    pub fn reserve(kind: &str, first: u32) -> u32 {
        let mut number = first;
        loop {
            if let Some(lock) = Self::try_exclusive(&machine_wide_path(&format!("{kind}-{number}"))) {
                std::mem::forget(lock);
                return number;
            }
            number += 1;
        }
    }

    /// Returns `None` if someone else holds the lock.
    pub fn try_exclusive(path: &Path) -> Option<Self> {
        Self::attempt(path, FlockArg::LockExclusiveNonblock)
    }

    /// Returns `None` if someone holds the lock exclusively.
    pub fn try_shared(path: &Path) -> Option<Self> {
        Self::attempt(path, FlockArg::LockSharedNonblock)
    }

    fn attempt(path: &Path, kind: FlockArg) -> Option<Self> {
        // Reading is enough to lock a file, also one that another user has created.
        let file = File::open(path).or_else(|_| File::create(path)).unwrap();
        Flock::lock(file, kind).ok().map(|file| Self { _file: file })
    }
}

fn machine_wide_path(name: &str) -> PathBuf {
    let directory = std::env::temp_dir().join("perftap-test-locks");
    if fs::create_dir(&directory).is_ok() {
        fs::set_permissions(&directory, Permissions::from_mode(0o1777)).unwrap();
    }
    directory.join(name)
}

//! Allows only one per-CPU window on a CPU at a time, across sessions and users.
//!
//! A *claim* is a file in `/dev/shm` that everyone can read. Its first line lists CPUs, and the rest
//! names their holder. It counts only while its creator holds a lock on it, so a killed agent holds nothing.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, Flock, FlockArg, fcntl};
use nix::unistd::geteuid;
use perftap_common::name::{SHM_DIRECTORY, SessionName};
use perftap_common::process::Pid;
use perftap_common::{clock, cpus, private};

use super::per_cpu::PerCpuError;
use crate::kernel::Kernel;

const FILE_PREFIX: &str = "perftap-cpus.";
const DIRECTORY_LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// Any user can write a claim, so only this much of one is read, and only this much of its holder is shown.
const MAX_CLAIM_BYTES: u64 = 64 * 1024;
const MAX_HOLDER_CHARS: usize = 230;

/// A write lock on a whole file.
const WRITE_LOCK: libc::flock =
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 };

/// This process's claim on some CPUs. Dropping it releases them.
pub struct CpuClaim {
    path: PathBuf,
    file: File,
}

/// The contents of a claim that is in force.
struct LiveClaim {
    uid: u32,
    cpus: BTreeSet<u32>,
    holder: String,
}

impl CpuClaim {
    /// Claims the CPUs for a session, unless another window has one of them.
    pub fn take(
        kernel: &dyn Kernel,
        wanted: &BTreeSet<u32>,
        session: &SessionName,
    ) -> Result<Self, PerCpuError> {
        // Without this lock, two agents that claim at once would both be refused, which is safe too.
        let _directory_lock = lock_directory();
        let claim = Self::publish(wanted, session).map_err(PerCpuError::CannotClaim)?;
        // A user who may not measure CPUs must not be able to keep them from others.
        let may_anyone_measure = kernel.sysctl("perf_event_paranoid").is_some_and(|level| level <= 0);
        for path in claim_paths().filter(|path| *path != claim.path) {
            let Some(LiveClaim { uid, cpus, holder }) = read_or_remove(&path) else { continue };
            let contested = &cpus & wanted;
            if !contested.is_empty() && (may_anyone_measure || uid == 0 || uid == geteuid().as_raw()) {
                return Err(PerCpuError::AlreadyClaimed { cpus: contested, holder, uid });
            }
        }
        Ok(claim)
    }

    fn publish(wanted: &BTreeSet<u32>, session: &SessionName) -> io::Result<Self> {
        let pid = Pid::current();
        let path = Path::new(SHM_DIRECTORY).join(format!("{FILE_PREFIX}{pid}.{}", clock::monotonic_ns()));
        let mut claim = Self { file: private::options().create_new(true).open(&path)?, path };
        fcntl(&claim.file, FcntlArg::F_OFD_SETLK(&WRITE_LOCK))?;
        claim.file.write_all(format!("{}\nsession {session} (pid {pid})", cpus::spell(wanted)).as_bytes())?;
        claim.file.set_permissions(Permissions::from_mode(0o644))?;
        Ok(claim)
    }
}

impl Drop for CpuClaim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Removes the claims of agents that were killed.
pub fn sweep_cpu_claims() {
    for path in claim_paths() {
        read_or_remove(&path);
    }
}

fn claim_paths() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(SHM_DIRECTORY).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(FILE_PREFIX.as_bytes()))
        .map(|entry| entry.path())
}

fn lock_directory() -> Option<Flock<File>> {
    let began = Instant::now();
    loop {
        match Flock::lock(File::open(SHM_DIRECTORY).ok()?, FlockArg::LockExclusiveNonblock) {
            Err(_) if began.elapsed() < DIRECTORY_LOCK_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(1))
            }
            outcome => return outcome.ok(),
        }
    }
}

/// Reads a claim. If nobody holds its lock any more, removes the file and returns `None`.
fn read_or_remove(path: &Path) -> Option<LiveClaim> {
    let file = private::options().write(false).open(path).ok()?;
    let mut text = String::new();
    (&file).take(MAX_CLAIM_BYTES).read_to_string(&mut text).ok()?;
    let (cpu_list, holder) = text.split_once('\n')?;
    let mut lock = WRITE_LOCK;
    fcntl(&file, FcntlArg::F_OFD_GETLK(&mut lock)).ok()?;
    if lock.l_type == libc::F_UNLCK as _ {
        let _ = fs::remove_file(path);
        return None;
    }
    Some(LiveClaim {
        uid: file.metadata().ok()?.uid(),
        cpus: cpus::parse_list(cpu_list)?,
        holder: holder.chars().take(MAX_HOLDER_CHARS).collect(),
    })
}

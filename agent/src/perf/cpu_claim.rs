//! Keeps a CPU to one per-CPU window at a time, across sessions and users.
//!
//! A claim is a file in `/dev/shm` that everyone can read, and that counts only while its maker
//! holds a lock on it. So a killed agent holds nothing.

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

use crate::kernel::Kernel;

const PREFIX: &str = "perftap-cpus.";
const PATIENCE: Duration = Duration::from_millis(500);

pub struct CpuClaim {
    path: PathBuf,
    file: File,
}

/// The whole file, for writing.
const EXCLUSIVE: libc::flock =
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 };

impl CpuClaim {
    pub fn take(kernel: &dyn Kernel, wanted: &BTreeSet<u32>, session: &SessionName) -> Result<Self, String> {
        // Without it two that claim at once would both be refused, which is safe too.
        let _turn = lock_directory();
        let claim = Self::publish(wanted, session)
            .map_err(|error| format!("cannot claim the CPUs in {SHM_DIRECTORY}: {error}"))?;
        // Someone who may not measure CPUs must not be able to keep them from others.
        let is_open_to_all = kernel.sysctl("perf_event_paranoid").is_some_and(|level| level <= 0);
        for path in claims().filter(|path| *path != claim.path) {
            let Some((uid, held, holder)) = read(&path) else { continue };
            let taken = &held & wanted;
            if !taken.is_empty() && (is_open_to_all || uid == 0 || uid == geteuid().as_raw()) {
                return Err(format!(
                    "CPU {} is being measured by {holder} of uid {uid}; stop that window, or choose other CPUs with -C",
                    cpus::spell(&taken)
                ));
            }
        }
        Ok(claim)
    }

    fn publish(wanted: &BTreeSet<u32>, session: &SessionName) -> io::Result<Self> {
        let path =
            Path::new(SHM_DIRECTORY).join(format!("{PREFIX}{}.{}", Pid::current(), clock::monotonic_ns()));
        let mut claim = Self { file: private::options().create_new(true).open(&path)?, path };
        fcntl(&claim.file, FcntlArg::F_OFD_SETLK(&EXCLUSIVE))?;
        claim.file.write_all(
            format!("{}\nsession {session} (pid {})", cpus::spell(wanted), Pid::current()).as_bytes(),
        )?;
        claim.file.set_permissions(Permissions::from_mode(0o644))?;
        Ok(claim)
    }
}

impl Drop for CpuClaim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn claims() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(SHM_DIRECTORY).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()))
        .map(|entry| entry.path())
}

/// Removes the claims of agents that were killed.
pub fn sweep_cpu_claims() {
    claims().for_each(|path| drop(read(&path)));
}

fn lock_directory() -> Option<Flock<File>> {
    let began = Instant::now();
    loop {
        match Flock::lock(File::open(SHM_DIRECTORY).ok()?, FlockArg::LockExclusiveNonblock) {
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(1)),
            outcome => return outcome.ok(),
        }
    }
}

/// Its maker's uid, its CPUs and who holds them. A claim that nobody holds any more is removed.
fn read(path: &Path) -> Option<(u32, BTreeSet<u32>, String)> {
    let file = private::options().write(false).open(path).ok()?;
    let (mut lock, mut text) = (EXCLUSIVE, String::new());
    (&file).take(64 * 1024).read_to_string(&mut text).ok()?;
    let (held, holder) = text.split_once('\n')?;
    fcntl(&file, FcntlArg::F_OFD_GETLK(&mut lock)).ok()?;
    if lock.l_type == libc::F_UNLCK as _ {
        let _ = fs::remove_file(path);
        return None;
    }
    Some((file.metadata().ok()?.uid(), cpus::parse_list(held)?, holder.chars().take(230).collect()))
}

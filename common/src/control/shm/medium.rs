//! The real medium: two files in `/dev/shm`, and the recording's directory.
//!
//! The board is mapped so that processes can sleep on its futexes, but only the kernel ever accesses
//! the mapping. Everything else is `pread` and `pwrite`, so neither a truncated board nor a full tmpfs
//! can raise SIGBUS in a job. The locks belong to a descriptor that is never mapped, because a mapping
//! would keep them alive in forked children.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl, posix_fallocate};
use shared_memory::{Shmem, ShmemConf};

use super::files::open_segment;
use super::word::WordFile;
use crate::clock;
use crate::control::error::{Error, Result};
use crate::control::futex;
use crate::control::protocol::layout::futex_offset;
use crate::control::protocol::medium::{CommandWord, Hosts, Medium, WakeChannel, WindowStore};
use crate::name::Segment;
use crate::process::{self, Pid, ProcessId};
use crate::recording::numbering::{self, AgreedNumber};
use crate::recording::{WindowNumber, directory};
use crate::settings::Launch;

/// The lock is held only briefly, so a board that goes unwritten for this long has a stopped holder.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// The longest wait for a lock that does change hands, as when all ranks of a node are launched at once.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);

/// The pause between two attempts to lock grows up to this, because hundreds of processes that tried
/// often would take the CPUs from the holder.
const MAX_LOCK_RETRY_DELAY: Duration = Duration::from_millis(50);

/// A process that cannot map the board cannot be woken, and so polls at this interval.
const UNMAPPED_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The board's lock is a file lock on this byte. The slots' claims are locks on later bytes.
const LOCK_BYTE: usize = 0;

/// One process's handle on a session's segments.
pub struct Shm {
    segment: Segment,
    board: File,
    /// The board is mapped on first use, so that a process which only reads it maps nothing.
    mapping: OnceCell<Shmem>,
    word: RefCell<WordFile>,
    /// The slot that this handle has claimed. The kernel reports only the locks of other descriptors.
    claimed: Cell<Option<usize>>,
}

impl Shm {
    /// Opens the board of a session that exists.
    pub fn open(segment: &Segment) -> Result<Self> {
        Self::new(segment, false)
    }

    /// Opens the board, or creates it empty for the first agent to fill.
    pub fn open_or_create(segment: &Segment) -> Result<Self> {
        Self::new(segment, true)
    }

    fn new(segment: &Segment, create: bool) -> Result<Self> {
        Ok(Self {
            board: open_segment(&segment.board_path(), create)?,
            segment: segment.clone(),
            mapping: OnceCell::new(),
            word: RefCell::new(WordFile::new(segment.word_path())),
            claimed: Cell::new(None),
        })
    }

    fn set_lock(&self, byte: usize, kind: libc::c_int) -> nix::Result<()> {
        fcntl(&self.board, FcntlArg::F_OFD_SETLK(&byte_lock(byte, kind))).map(drop)
    }

    fn is_worth_waiting(&self, waited: Duration) -> bool {
        let time_since_write = || self.board.metadata().ok()?.modified().ok()?.elapsed().ok();
        waited < LOCK_TIMEOUT
            || (waited < QUEUE_TIMEOUT && time_since_write().is_some_and(|time| time < LOCK_TIMEOUT))
    }

    fn clear_lock(&self, byte: usize) {
        // Unlocking a whole range of an open file has no way to fail.
        let _ = self.set_lock(byte, libc::F_UNLCK);
    }
}

fn byte_lock(byte: usize, kind: libc::c_int) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: byte as _, l_len: 1, l_pid: 0 }
}

/// Returns the byte of a slot's claim. One byte is left out, so that the kernel never merges a claim
/// with the board's lock.
fn claim_byte(slot: usize) -> usize {
    LOCK_BYTE + 2 + slot
}

impl Medium for Shm {
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let length = self.board.read_at(into, offset as u64)?;
        into[length..].fill(0);
        Ok(())
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.board.write_all_at(bytes, offset as u64)?)
    }

    fn reset(&self, length: usize) -> Result<()> {
        self.board.set_len(0)?;
        Ok(posix_fallocate(&self.board, 0, length as libc::off_t)?)
    }

    fn pause(&self) {
        std::thread::sleep(Duration::from_millis(1));
    }

    fn lock(&self) -> Result<()> {
        let began = Instant::now();
        let mut pause = Duration::from_micros(20);
        loop {
            match self.set_lock(LOCK_BYTE, libc::F_WRLCK) {
                Err(Errno::EAGAIN | Errno::EACCES) if !self.is_worth_waiting(began.elapsed()) => {
                    return Err(Error::Busy);
                }
                Err(Errno::EAGAIN | Errno::EACCES) => std::thread::sleep(pause),
                outcome => return Ok(outcome?),
            }
            pause = (pause * 3 / 2).min(MAX_LOCK_RETRY_DELAY);
        }
    }

    fn unlock(&self) {
        self.clear_lock(LOCK_BYTE);
    }

    fn claim(&self, slot: usize) -> Result<()> {
        self.set_lock(claim_byte(slot), libc::F_WRLCK)?;
        self.claimed.set(Some(slot));
        Ok(())
    }

    fn release_claim(&self) {
        if let Some(slot) = self.claimed.take() {
            self.clear_lock(claim_byte(slot));
        }
    }

    fn is_claimed(&self, slot: usize) -> bool {
        let mut lock = byte_lock(claim_byte(slot), libc::F_WRLCK);
        self.claimed.get() == Some(slot)
            || (fcntl(&self.board, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
                && lock.l_type != libc::F_UNLCK as _)
    }

    fn read_word(&self, known: CommandWord) -> Result<CommandWord> {
        self.word.borrow_mut().read(known)
    }

    fn write_word(&self, value: u32) -> Result<CommandWord> {
        self.word.borrow_mut().write(value)
    }

    fn remove_shared_word(&self) -> bool {
        self.word.borrow_mut().remove_if_shared()
    }

    fn is_word_older_than(&self, job: ProcessId) -> bool {
        // A job that was running before `attach` or `record` gave it an agent is measured from then on.
        let is_launched = Launch::carried_by(&process::environ(Pid::current())).is_some();
        let agent = ProcessId::current().filter(|_| !is_launched);
        let age_ns = agent.map_or(job.age_ns(), |agent| agent.age_ns().min(job.age_ns()));
        // A start time is known only to a clock tick. Within that the word counts as older, because a script
        // launches its next job right after a command, and obeying it would lose all that job's windows.
        let certain_age = Duration::from_nanos(age_ns.saturating_sub(clock::tick_ns()));
        self.word.borrow().age().is_some_and(|age| age > certain_age)
    }

    fn wake(&self, channel: WakeChannel) {
        if let Some(address) = self.wake_address(channel) {
            // SAFETY: the address is in this handle's mapping of the board, which no code reads or writes.
            unsafe { futex::increment_and_wake(address) };
        }
    }

    fn wait(&self, channel: WakeChannel, seen: u32, timeout: Duration) -> bool {
        let Some(address) = self.wake_address(channel) else {
            std::thread::sleep(timeout.min(UNMAPPED_POLL_INTERVAL));
            return false;
        };
        futex::wait(address, seen, timeout)
    }

    fn wake_address(&self, channel: WakeChannel) -> Option<usize> {
        if self.mapping.get().is_none() {
            let mut mapping = ShmemConf::new().os_id(self.segment.board_name()).open().ok()?;
            mapping.set_owner(false);
            // The mapping was opened by name, so it is of the same file only if that is still linked.
            if !self.is_unlinked() {
                let _ = self.mapping.set(mapping);
            }
        }
        Some(self.mapping.get()?.as_ptr().addr() + futex_offset(channel))
    }

    fn is_unlinked(&self) -> bool {
        self.board.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    fn unlink_word(&self) {
        self.word.borrow().unlink();
    }

    fn unlink_board(&self) {
        // Another process may have removed it first.
        let _ = std::fs::remove_file(self.segment.board_path());
    }

    fn now_ns(&self) -> u64 {
        clock::monotonic_ns()
    }

    fn is_running(&self, process: ProcessId) -> bool {
        process.is_running()
    }
}

impl WindowStore for Shm {
    fn reserve_window(
        &self,
        output: &Path,
        agreed: Option<AgreedNumber>,
        last: Option<WindowNumber>,
    ) -> io::Result<WindowNumber> {
        match agreed {
            Some(agreed) => numbering::reserve_agreed(output, agreed, last),
            None => numbering::reserve(output, last),
        }
    }

    fn give_back_window(&self, output: &Path, window: WindowNumber) {
        numbering::release(output, window);
    }

    fn cancel_window(&self, output: &Path, window: WindowNumber) {
        numbering::cancel(output, window);
    }

    fn remove_window(&self, output: &Path, window: WindowNumber, hosts: Hosts) {
        directory::remove(output, window, host_name(hosts).as_deref());
    }

    fn list_windows(&self, output: &Path) -> io::Result<Vec<WindowNumber>> {
        directory::windows(output)
    }

    fn is_window_empty(&self, output: &Path, window: WindowNumber) -> bool {
        directory::window_files(output, window).is_ok_and(|files| files.is_empty())
    }

    fn is_window_whole(&self, output: &Path, window: WindowNumber, hosts: Hosts) -> bool {
        directory::is_whole(output, window, host_name(hosts).as_deref())
    }
}

fn host_name(hosts: Hosts) -> Option<String> {
    match hosts {
        Hosts::All => None,
        Hosts::This => Some(process::host()),
    }
}

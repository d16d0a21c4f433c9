//! The interface between the protocol and the machine that it runs on.
//!
//! A session has two segments of shared memory. The *command word* is a 32-bit number that any
//! program may write, and the *board* holds everything else. A command that is given by writing only
//! the word is a *bare command*.

use std::io;
use std::path::Path;
use std::time::Duration;

use crate::control::error::Result;
use crate::process::ProcessId;
use crate::recording::WindowNumber;
use crate::recording::numbering::AgreedNumber;

/// The value of the command word that opens a window. All three values are those of AMDSYS.
pub const START: u32 = 4;
/// The value of the command word that closes the window and cancels the schedule.
pub const STOP: u32 = 5;
/// The value of the command word that ends the session.
pub const EXIT: u32 = 6;

/// A futex on the board. It counts its wake-ups, so that a process cannot miss one on its way to sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeChannel {
    /// Agents sleep on this one until the wanted state changes.
    Command,
    /// Controllers sleep on this one until a slot changes.
    Answer,
}

/// The contents of the command word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CommandWord {
    pub value: u32,
    /// The file that held the value. Writers may unlink the segment and create it again.
    pub inode: u64,
}

/// The hosts whose window files an operation covers. Several nodes may share one directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosts {
    All,
    This,
}

/// The directory of a recording, `output`, as far as the protocol numbers and removes its windows.
pub trait WindowStore {
    /// Takes an unused number above `last`. With `agreed`, it is that number if possible.
    fn reserve_window(
        &self,
        output: &Path,
        agreed: Option<AgreedNumber>,
        last: Option<WindowNumber>,
    ) -> io::Result<WindowNumber>;
    /// Frees a number under which no agent has written, or ever will.
    fn give_back_window(&self, output: &Path, window: WindowNumber);
    /// Keeps a number used forever, and removes its window unless that has files.
    fn cancel_window(&self, output: &Path, window: WindowNumber);
    fn remove_window(&self, output: &Path, window: WindowNumber, hosts: Hosts);

    /// Returns the windows in ascending order.
    fn list_windows(&self, output: &Path) -> io::Result<Vec<WindowNumber>>;
    /// Returns whether the window exists and has no window file.
    fn is_window_empty(&self, output: &Path, window: WindowNumber) -> bool;
    /// Returns whether the window has files, and each was written to its end.
    fn is_window_whole(&self, output: &Path, window: WindowNumber, hosts: Hosts) -> bool;
}

/// One process's handle on a session's two segments. The process may die between any two calls, and
/// its lock and its claim are then released.
pub trait Medium: WindowStore {
    /// Reads from the board. Bytes that were never written read as zeros, and a concurrent write may
    /// tear the read.
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<()>;
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Replaces the board by `length` zeros. They are allocated, so that writing there cannot fail.
    fn reset(&self, length: usize) -> Result<()>;

    /// Gives a writer that was preempted in the middle of a write the time to finish.
    fn pause(&self);

    fn lock(&self) -> Result<()>;
    fn unlock(&self);

    /// Marks a slot as having a live agent, until [`Medium::release_claim`] or the process's death.
    fn claim(&self, slot: usize) -> Result<()>;
    fn release_claim(&self);
    fn is_claimed(&self, slot: usize) -> bool;

    /// Reads the command word. `known` is the word as the board last recorded it. If an unlinked file
    /// holds a newer command than that, the command is returned before the file's replacement is read.
    fn read_word(&self, known: CommandWord) -> Result<CommandWord>;
    fn write_word(&self, value: u32) -> Result<CommandWord>;
    /// Removes the word if it is this user's but others may write it. Returns whether it did.
    fn remove_shared_word(&self) -> bool;
    /// Returns whether the word was stored before `job` began. Reading the word can change the answer,
    /// so this must be called first.
    fn is_word_older_than(&self, job: ProcessId) -> bool;

    /// Adds one to the channel's count, and wakes all who sleep on it.
    fn wake(&self, channel: WakeChannel);
    /// Sleeps unless the channel's count differs from `seen`. It may return early. Returns whether it has slept
    /// until the timeout, so that the count is known to be as it was.
    fn wait(&self, channel: WakeChannel, seen: u32, timeout: Duration) -> bool;
    /// Returns the address of the channel's futex in this process, if the medium has one.
    fn wake_address(&self, channel: WakeChannel) -> Option<usize>;

    /// Returns whether the board has been removed since this handle was opened.
    fn is_unlinked(&self) -> bool;
    fn unlink_word(&self);
    fn unlink_board(&self);

    /// Reads the monotonic clock.
    fn now_ns(&self) -> u64;
    fn is_running(&self, process: ProcessId) -> bool;
}

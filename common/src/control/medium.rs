//! Everything that the protocol asks of the world.

use std::io;
use std::path::Path;
use std::time::Duration;

use super::Result;
use crate::process::ProcessId;
use crate::recording::WindowNumber;

/// A counter on the board that processes sleep on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bell {
    /// Wakes agents.
    Command,
    /// Wakes controllers.
    Answer,
}

/// What the command word holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Word {
    pub value: u32,
    /// Which file held it; writers may unlink the segment and create it anew.
    pub file: u64,
}

/// One process's handle on a session's two segments. The process may die between any two calls;
/// its lock and its claim then lapse.
pub trait Medium {
    /// Bytes that were never written read as zeros. A read may be torn by a concurrent write.
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<()>;
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Makes the board `length` zeros, with room set aside so that writing there cannot fail.
    fn reset(&self, length: usize) -> Result<()>;

    /// Lets a writer finish that may have been preempted in the middle of a write.
    fn pause(&self);

    fn lock(&self) -> Result<()>;
    fn unlock(&self);

    /// Marks a slot as having a live agent, until [`Medium::release`] or death.
    fn claim(&self, slot: usize) -> Result<()>;
    fn release(&self);
    fn is_claimed(&self, slot: usize) -> bool;

    /// `known` is the board's memory of the word. It decides whether a file that has been unlinked
    /// still holds a command, which is then returned before its successor is looked at.
    fn read_word(&self, known: Word) -> Result<Word>;
    fn write_word(&self, value: u32) -> Result<Word>;
    /// Removes the word if it is this user's but others may write it. Returns whether it did.
    fn remove_shared_word(&self) -> bool;
    /// Whether the word was stored before `job` began. This must be asked before the word is read.
    fn is_word_older_than(&self, job: ProcessId) -> bool;

    fn ring(&self, bell: Bell);
    /// Sleeps unless the bell has moved on from `seen`. May return early.
    fn wait(&self, bell: Bell, seen: u32, timeout: Duration);

    fn is_unlinked(&self) -> bool;
    fn unlink_word(&self);
    fn unlink_board(&self);

    fn now_ns(&self) -> u64;
    fn is_running(&self, process: ProcessId) -> bool;
    fn reserve_window(&self, output: &Path, last: Option<WindowNumber>) -> io::Result<WindowNumber>;
}

//! A simulated machine whose medium is made of loom's primitives.
//!
//! Each call of the medium is one step that loom can interleave with others, and a long write is two.
//! A process can be made to die after any number of changes.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::time::Duration;

use loom::sync::{Arc, Condvar, Mutex, MutexGuard};
use perftap_common::control::{Board, CommandWord, Error, Hosts, Medium, Result, WakeChannel, WindowStore};
use perftap_common::process::ProcessId;
use perftap_common::recording::WindowNumber;
use perftap_common::recording::numbering::AgreedNumber;

/// Returns where `docs/protocol.md` puts a channel's futex.
fn offset(channel: WakeChannel) -> usize {
    if channel == WakeChannel::Command { 16 } else { 20 }
}

#[derive(Default)]
pub struct WorldState {
    board: BTreeMap<usize, u8>,
    pub word: u32,
    pub is_unlinked: bool,
    pub windows_reserved: u32,
    /// The pid that holds the lock.
    lock: Option<u32>,
    /// The pid that has claimed each slot.
    claims: BTreeMap<usize, u32>,
    dead: BTreeSet<u32>,
    clock: u64,
}

impl WorldState {
    fn wakes(&self, channel: WakeChannel) -> u32 {
        self.board.get(&offset(channel)).copied().unwrap_or(0).into()
    }
}

#[derive(Default)]
pub struct World {
    state: Mutex<WorldState>,
    changed: Condvar,
}

impl World {
    pub fn state(&self) -> MutexGuard<'_, WorldState> {
        self.state.lock().unwrap()
    }

    pub fn has_died(&self, pid: u32) -> bool {
        self.state().dead.contains(&pid)
    }
}

pub struct Process {
    world: Arc<World>,
    pid: u32,
    /// The number of changes that the process can still make before it is killed.
    lifetime: Cell<usize>,
}

/// Returns the board as a process sees it that never dies.
pub fn process(world: &Arc<World>, pid: u32) -> Board<Process> {
    mortal(world, pid, usize::MAX)
}

/// Returns the board as a process sees it that is killed after `lifetime` changes.
pub fn mortal(world: &Arc<World>, pid: u32, lifetime: usize) -> Board<Process> {
    Board::new(Process { world: Arc::clone(world), pid, lifetime: Cell::new(lifetime) })
}

impl Process {
    /// Makes one change to the world, or dies if the process has made its last.
    fn change<T>(&self, change: impl FnOnce(&mut WorldState) -> T) -> Result<T> {
        let mut state = self.world.state();
        match self.lifetime.get().checked_sub(1) {
            Some(left) => {
                self.lifetime.set(left);
                Ok(change(&mut state))
            }
            None => {
                state.dead.insert(self.pid);
                state.claims.retain(|_, holder| *holder != self.pid);
                state.lock.take_if(|holder| *holder == self.pid);
                self.world.changed.notify_all();
                Err(Error::Io(io::Error::other("killed")))
            }
        }
    }
}

impl Medium for Process {
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        into.fill(0);
        for (at, byte) in self.world.state().board.range(offset..offset + into.len()) {
            into[at - offset] = *byte;
        }
        Ok(())
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let store =
            |state: &mut WorldState, bytes: &[u8]| state.board.extend((offset..).zip(bytes.iter().copied()));
        // Readers can see half a write, but the kernel finishes a page before it lets a process die.
        self.change(|state| {
            store(state, &bytes[..if bytes.len() > 8 { bytes.len() / 2 } else { bytes.len() }])
        })?;
        if bytes.len() > 8 {
            store(&mut self.world.state(), bytes);
        }
        Ok(())
    }

    fn reset(&self, _: usize) -> Result<()> {
        self.change(|state| state.board.clear())
    }

    fn pause(&self) {
        loom::thread::yield_now();
    }

    fn lock(&self) -> Result<()> {
        let mut state = self.world.state();
        while state.lock.is_some() {
            state = self.world.changed.wait(state).unwrap();
        }
        state.lock = Some(self.pid).filter(|pid| !state.dead.contains(pid));
        Ok(())
    }

    fn unlock(&self) {
        if self.change(|state| state.lock = None).is_ok() {
            self.world.changed.notify_all();
        }
    }

    fn claim(&self, slot: usize) -> Result<()> {
        self.change(|state| assert_eq!(state.claims.insert(slot, self.pid), None, "a slot was claimed twice"))
    }

    fn release_claim(&self) {
        let _ = self.change(|state| state.claims.retain(|_, holder| *holder != self.pid));
    }

    fn is_claimed(&self, slot: usize) -> bool {
        self.world.state().claims.contains_key(&slot)
    }

    fn read_word(&self, _: CommandWord) -> Result<CommandWord> {
        Ok(CommandWord { value: self.world.state().word, inode: 1 })
    }

    fn write_word(&self, value: u32) -> Result<CommandWord> {
        self.change(|state| state.word = value).map(|()| CommandWord { value, inode: 1 })
    }

    fn remove_shared_word(&self) -> bool {
        false
    }

    fn is_word_older_than(&self, _: ProcessId) -> bool {
        false
    }

    fn wake(&self, channel: WakeChannel) {
        if self.change(|state| *state.board.entry(offset(channel)).or_default() += 1).is_ok() {
            self.world.changed.notify_all();
        }
    }

    /// This ignores the timeout, so that a lost wake-up shows as a deadlock.
    fn wait(&self, channel: WakeChannel, seen: u32, _: Duration) -> bool {
        let mut state = self.world.state();
        while state.wakes(channel) == seen {
            state = self.world.changed.wait(state).unwrap();
        }
        false
    }

    fn wake_address(&self, _: WakeChannel) -> Option<usize> {
        None
    }

    fn is_unlinked(&self) -> bool {
        self.world.state().is_unlinked
    }

    fn unlink_word(&self) {
        let _ = self.change(|state| state.word = 0);
    }

    fn unlink_board(&self) {
        let _ = self.change(|state| state.is_unlinked = true);
    }

    fn now_ns(&self) -> u64 {
        let mut state = self.world.state();
        state.clock += 1;
        state.clock
    }

    fn is_running(&self, process: ProcessId) -> bool {
        !self.world.has_died(process.pid.0)
    }
}

/// Only the number of reservations matters here. The agent's tests simulate a whole directory.
impl WindowStore for Process {
    fn reserve_window(
        &self,
        _: &Path,
        _: Option<AgreedNumber>,
        _: Option<WindowNumber>,
    ) -> io::Result<WindowNumber> {
        let reserve = |state: &mut WorldState| {
            state.windows_reserved += 1;
            WindowNumber(state.windows_reserved)
        };
        self.change(reserve).map_err(io::Error::other)
    }

    fn give_back_window(&self, _: &Path, _: WindowNumber) {}

    fn cancel_window(&self, _: &Path, _: WindowNumber) {}

    fn remove_window(&self, _: &Path, _: WindowNumber, _: Hosts) {}

    fn list_windows(&self, _: &Path) -> io::Result<Vec<WindowNumber>> {
        Ok(Vec::new())
    }

    fn is_window_empty(&self, _: &Path, _: WindowNumber) -> bool {
        true
    }

    fn is_window_whole(&self, _: &Path, _: WindowNumber, _: Hosts) -> bool {
        false
    }
}

//! A medium made of loom's primitives. Each call is one step, a long write is two, and a process
//! can be made to die after any number of them.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::time::Duration;

use loom::sync::{Arc, Condvar, Mutex, MutexGuard};
use perftap_common::control::{Bell, Board, Error, Medium, Result, Word};
use perftap_common::process::ProcessId;
use perftap_common::recording::WindowNumber;

/// Where `docs/protocol.md` puts the bells.
fn offset(bell: Bell) -> usize {
    if bell == Bell::Command { 16 } else { 20 }
}

#[derive(Default)]
pub struct State {
    board: BTreeMap<usize, u8>,
    pub word: u32,
    pub is_unlinked: bool,
    pub windows_reserved: u32,
    lock: Option<u32>,
    claims: BTreeMap<usize, u32>,
    dead: BTreeSet<u32>,
    clock: u64,
}

impl State {
    fn bell(&self, bell: Bell) -> u32 {
        self.board.get(&offset(bell)).copied().unwrap_or(0).into()
    }
}

#[derive(Default)]
pub struct World {
    state: Mutex<State>,
    changed: Condvar,
}

impl World {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

pub struct Process {
    world: Arc<World>,
    pid: u32,
    /// How many more changes it makes before it is killed.
    lifetime: Cell<usize>,
}

pub fn process(world: &Arc<World>, pid: u32) -> Board<Process> {
    mortal(world, pid, usize::MAX)
}

pub fn mortal(world: &Arc<World>, pid: u32, lifetime: usize) -> Board<Process> {
    Board::new(Process { world: Arc::clone(world), pid, lifetime: Cell::new(lifetime) })
}

impl Process {
    pub fn has_died(&self) -> bool {
        self.world.state().dead.contains(&self.pid)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T> {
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
        self.world
            .state()
            .board
            .range(offset..offset + into.len())
            .for_each(|(at, byte)| into[at - offset] = *byte);
        Ok(())
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let store =
            |state: &mut State, bytes: &[u8]| state.board.extend((offset..).zip(bytes.iter().copied()));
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

    fn release(&self) {
        let _ = self.change(|state| state.claims.retain(|_, holder| *holder != self.pid));
    }

    fn is_claimed(&self, slot: usize) -> bool {
        self.world.state().claims.contains_key(&slot)
    }

    fn read_word(&self, _: Word) -> Result<Word> {
        Ok(Word { value: self.world.state().word, file: 1 })
    }

    fn write_word(&self, value: u32) -> Result<Word> {
        self.change(|state| state.word = value).map(|()| Word { value, file: 1 })
    }

    fn remove_shared_word(&self) -> bool {
        false
    }

    fn is_word_older_than(&self, _: ProcessId) -> bool {
        false
    }

    fn ring(&self, bell: Bell) {
        if self.change(|state| *state.board.entry(offset(bell)).or_default() += 1).is_ok() {
            self.world.changed.notify_all();
        }
    }

    /// With no time-out, so that a lost wake-up shows as a deadlock.
    fn wait(&self, bell: Bell, seen: u32, _: Duration) {
        let mut state = self.world.state();
        while state.bell(bell) == seen {
            state = self.world.changed.wait(state).unwrap();
        }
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
        !self.world.state().dead.contains(&process.pid.0)
    }

    fn reserve_window(&self, _: &Path, _: Option<WindowNumber>) -> io::Result<WindowNumber> {
        let reserve = |state: &mut State| {
            state.windows_reserved += 1;
            WindowNumber(state.windows_reserved)
        };
        self.change(reserve).map_err(io::Error::other)
    }
}

//! A simulated machine: one board, one recording, a clock, and faults that a test can switch on.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use perftap_common::control::{
    CommandWord, Error, Hosts, Medium, Result, Schedule, WakeChannel, WindowStore,
};
use perftap_common::process::{Pid, ProcessId};
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::Ending;
use perftap_common::recording::numbering::AgreedNumber;

pub const MS: u64 = 1_000_000;

/// The board has room for this many bytes, which is enough for a few dozen slots.
const BOARD_BYTES: usize = 128 * 1024;

#[derive(Debug)]
pub struct WindowFile {
    pub writer: Pid,
    pub start_ns: u64,
    /// This is `None` until the file is complete.
    pub ending: Option<Ending>,
    pub end_ns: u64,
}

/// The schedule with `--keep` that a window belongs to.
#[derive(Clone, Copy, PartialEq)]
struct KeepRule {
    schedule_id: u64,
    keep: usize,
}

#[derive(Default)]
pub struct World {
    pub now_ns: u64,
    pub word: u32,
    /// How often the agents have been woken.
    pub command_wakes: u32,
    pub is_unlinked: bool,
    /// Whether a stopped process holds the board's lock.
    pub is_lock_stuck: bool,
    pub is_disk_full: bool,
    pub windows: BTreeMap<WindowNumber, Vec<WindowFile>>,
    board: Vec<u8>,
    claims: BTreeMap<usize, Pid>,
    ended: BTreeSet<Pid>,
    highest_cancelled: Option<WindowNumber>,
    /// The order or snapshot for which each number has been written under.
    written_for: BTreeMap<WindowNumber, u64>,
    keep_rules: BTreeMap<WindowNumber, KeepRule>,
    /// The windows that `--keep` has taken for closed on all agents.
    judged: BTreeSet<WindowNumber>,
}

impl World {
    /// Reads the clock. Each reading takes a microsecond, so that no two ids are the same.
    pub fn read_clock(&mut self) -> u64 {
        self.now_ns += 1000;
        self.now_ns
    }

    pub fn end_process(&mut self, pid: Pid) {
        self.ended.insert(pid);
        self.claims.retain(|_, holder| *holder != pid);
    }

    /// Creates a window file for the order or snapshot `id`.
    pub fn create_file(
        &mut self,
        window: WindowNumber,
        id: u64,
        writer: Pid,
        start_ns: u64,
    ) -> io::Result<()> {
        if self.is_disk_full {
            return Err(io::ErrorKind::StorageFull.into());
        }
        assert_eq!(*self.written_for.entry(window).or_insert(id), id, "two windows have the number {window}");
        assert!(!self.judged.contains(&window), "--keep judged window {window} before all had opened it");
        self.windows.entry(window).or_default().push(WindowFile {
            writer,
            start_ns,
            ending: None,
            end_ns: 0,
        });
        Ok(())
    }

    pub fn end_file(&mut self, window: WindowNumber, writer: Pid, ending: Ending) -> io::Result<()> {
        assert!(!self.judged.contains(&window), "--keep judged window {window} before all had closed it");
        let (now_ns, is_disk_full) = (self.now_ns, self.is_disk_full);
        let mut files = self.windows.get_mut(&window).into_iter().flatten().rev();
        // Only a leaving agent's `--keep`, which cannot wait for the others, removes a file that is open.
        let Some(file) = files.find(|file| file.writer == writer) else { return Ok(()) };
        file.ending = Some(ending).filter(|_| !is_disk_full);
        file.end_ns = now_ns;
        if is_disk_full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    pub fn discard_file(&mut self, window: WindowNumber, writer: Pid) {
        if let Some(files) = self.windows.get_mut(&window) {
            files.retain(|file| file.writer != writer);
        }
        self.cancel(window);
    }

    pub fn has_file(&self, window: WindowNumber, writer: Pid) -> bool {
        self.windows.get(&window).is_some_and(|files| files.iter().any(|file| file.writer == writer))
    }

    pub fn is_whole(&self, window: WindowNumber) -> bool {
        let Some(files) = self.windows.get(&window).filter(|files| !files.is_empty()) else { return false };
        files.iter().enumerate().all(|(index, file)| match file.ending {
            Some(Ending::Stopped | Ending::JobEnded) => true,
            Some(Ending::Suspended) => files[index + 1..].iter().any(|later| later.writer == file.writer),
            _ => false,
        })
    }

    /// Records that `window` belongs to a schedule with `--keep`.
    pub fn assign_to_schedule(&mut self, window: WindowNumber, schedule: &Schedule) {
        let keep = schedule.timing.keep.expect("only --keep makes a retention") as usize;
        self.keep_rules.insert(window, KeepRule { schedule_id: schedule.id, keep });
    }

    pub fn mark_judged(&mut self, window: WindowNumber) {
        self.judged.insert(window);
    }

    fn cancel(&mut self, window: WindowNumber) {
        self.highest_cancelled = self.highest_cancelled.max(Some(window));
        self.remove_if_empty(window);
    }

    fn remove_if_empty(&mut self, window: WindowNumber) {
        if self.windows.get(&window).is_some_and(Vec::is_empty) {
            self.windows.remove(&window);
        }
    }
}

/// One process's handle on the world.
pub struct SimulatedMedium {
    pub world: Rc<RefCell<World>>,
    pub pid: Pid,
}

impl Medium for SimulatedMedium {
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        match self.world.borrow().board.get(offset..offset + into.len()) {
            Some(bytes) => into.copy_from_slice(bytes),
            None => into.fill(0),
        }
        Ok(())
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.world.borrow_mut().board[offset..offset + bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn reset(&self, _: usize) -> Result<()> {
        self.world.borrow_mut().board = vec![0; BOARD_BYTES];
        Ok(())
    }

    fn pause(&self) {}

    /// Only one process runs at a time here. The loom tests in `perftap-common` interleave them.
    fn lock(&self) -> Result<()> {
        if self.world.borrow().is_lock_stuck { Err(Error::Busy) } else { Ok(()) }
    }

    fn unlock(&self) {}

    fn claim(&self, slot: usize) -> Result<()> {
        assert_eq!(self.world.borrow_mut().claims.insert(slot, self.pid), None, "a slot was claimed twice");
        Ok(())
    }

    fn release_claim(&self) {
        self.world.borrow_mut().claims.retain(|_, holder| *holder != self.pid);
    }

    fn is_claimed(&self, slot: usize) -> bool {
        self.world.borrow().claims.contains_key(&slot)
    }

    fn read_word(&self, _: CommandWord) -> Result<CommandWord> {
        Ok(CommandWord { value: self.world.borrow().word, inode: 1 })
    }

    fn write_word(&self, value: u32) -> Result<CommandWord> {
        self.world.borrow_mut().word = value;
        Ok(CommandWord { value, inode: 1 })
    }

    fn remove_shared_word(&self) -> bool {
        false
    }

    fn is_word_older_than(&self, _: ProcessId) -> bool {
        false
    }

    fn wake(&self, channel: WakeChannel) {
        if channel == WakeChannel::Command {
            self.world.borrow_mut().command_wakes += 1;
        }
    }

    fn wait(&self, _: WakeChannel, _: u32, _: Duration) -> bool {
        unreachable!("the simulation decides when an agent runs");
    }

    fn wake_address(&self, _: WakeChannel) -> Option<usize> {
        None
    }

    fn is_unlinked(&self) -> bool {
        self.world.borrow().is_unlinked
    }

    fn unlink_word(&self) {}

    fn unlink_board(&self) {
        self.world.borrow_mut().is_unlinked = true;
    }

    fn now_ns(&self) -> u64 {
        self.world.borrow_mut().read_clock()
    }

    fn is_running(&self, process: ProcessId) -> bool {
        !self.world.borrow().ended.contains(&process.pid)
    }
}

impl WindowStore for SimulatedMedium {
    fn reserve_window(
        &self,
        _: &Path,
        _: Option<AgreedNumber>,
        last: Option<WindowNumber>,
    ) -> io::Result<WindowNumber> {
        let world = &mut *self.world.borrow_mut();
        let highest = world.windows.keys().next_back().copied().max(world.highest_cancelled).max(last);
        let window = WindowNumber(highest.map_or(1, |highest| highest.0 + 1));
        world.windows.insert(window, Vec::new());
        world.keep_rules.remove(&window);
        Ok(window)
    }

    fn give_back_window(&self, _: &Path, window: WindowNumber) {
        self.world.borrow_mut().remove_if_empty(window);
    }

    fn cancel_window(&self, _: &Path, window: WindowNumber) {
        self.world.borrow_mut().cancel(window);
    }

    /// A window may go only if its own schedule has as many newer whole windows as it keeps.
    fn remove_window(&self, _: &Path, window: WindowNumber, _: Hosts) {
        let world = &mut *self.world.borrow_mut();
        if world.windows.remove(&window).is_none() {
            return;
        }
        let rule = *world.keep_rules.get(&window).expect("--keep removed a window that was taken by hand");
        let newer = world.keep_rules.range(window..).filter(|(_, other)| **other == rule);
        let whole = newer.filter(|(newer, _)| world.is_whole(**newer)).count();
        assert!(
            whole >= rule.keep,
            "--keep {} removed window {window} with {whole} newer whole ones",
            rule.keep
        );
    }

    fn list_windows(&self, _: &Path) -> io::Result<Vec<WindowNumber>> {
        Ok(self.world.borrow().windows.keys().copied().collect())
    }

    fn is_window_empty(&self, _: &Path, window: WindowNumber) -> bool {
        self.world.borrow().windows.get(&window).is_some_and(Vec::is_empty)
    }

    fn is_window_whole(&self, _: &Path, window: WindowNumber, _: Hosts) -> bool {
        self.world.borrow().is_whole(window)
    }
}

//! One stack of regions: its sheet, the agent that it belongs to, and the window that it is in.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use perftap_common::clock;

use super::buffer::{ALONE, IDLE, Sheet, WATCHED, fingerprint};
use super::mapped::Mapped;
use super::totals::{Grant, Tally};
use super::wire::{self, ENTER, JOIN, Line, SHEET};
use crate::kernel::current_tid;
use crate::proc::coverage;
use crate::runtime::forks::PerProcess;

/// How often a process with no agent looks for one, which `perftap attach` may have given it.
const SEARCH_EVERY_NS: u64 = 1_000_000_000;

/// A search that takes long is made rarer, so that it gets no more than this share of the time.
const SEARCH_SHARE: u64 = 100;

/// Calls that come faster than this look at the clock ever more rarely.
const QUICK_NS: u64 = 1_000_000;
const LONGEST_RESPITE: u32 = 256;

/// When this process may next look for an agent, having found none.
static NEXT_SEARCH_NS: AtomicU64 = AtomicU64::new(0);

/// Lanes whose thread or range has ended. They are used again, so that threads may come and go.
#[allow(clippy::vec_box, reason = "they come and go in their boxes")]
static SPARE: PerProcess<Vec<Box<Lane>>> = PerProcess::new();

pub struct Lane {
    sheet: Mapped,
    /// With the sheet's number there.
    desk: Option<(Line, u64)>,
    /// The signal that we have followed.
    turn: u64,
    tally: Option<Tally>,
    respite: u32,
    last_look_ns: u64,
}

impl Lane {
    /// A lane that belongs to no thread.
    pub fn new() -> Option<Self> {
        Some(Self {
            sheet: Mapped::private()?,
            desk: None,
            turn: IDLE,
            tally: None,
            respite: 0,
            last_look_ns: 0,
        })
    }

    /// A lane for the calling thread, with no open region.
    pub fn borrow() -> Option<Box<Self>> {
        let tid = current_tid().0;
        let spare = {
            let mut spare = SPARE.lock();
            let own = spare.iter().rposition(|lane| lane.sheet.tid.load(Relaxed) == tid);
            own.or(spare.len().checked_sub(1)).map(|at| spare.swap_remove(at))
        };
        let mut lane = spare.or_else(|| Self::new().map(Box::new))?;
        if lane.sheet.tid.load(Relaxed) != tid {
            lane.sheet.assign(tid);
            // Its counters are another thread's.
            lane.turn = IDLE;
        }
        Some(lane)
    }

    pub fn give_back(self: Box<Self>) {
        SPARE.lock().push(self);
    }

    pub fn expect_agent() {
        NEXT_SEARCH_NS.store(0, Relaxed);
    }

    pub fn sheet(&self) -> &Sheet {
        &self.sheet
    }

    pub fn respite(&self) -> u32 {
        self.respite
    }

    pub fn enter(&mut self, name: &[u8]) -> u64 {
        self.catch_up();
        let tripwire = self.sheet.tripwire.load(Relaxed);
        if let Some((line, number)) = self.desk.filter(|_| tripwire != 0 && tripwire == fingerprint(name))
            && line.ask(&[ENTER, number, tripwire]).is_err()
        {
            // An agent that does not answer must not hold up every entry.
            self.sheet.tripwire.store(0, Relaxed);
        }
        self.push(name, true)
    }

    /// Puts a region on the stack, and returns its token.
    pub fn push(&mut self, name: &[u8], is_new_call: bool) -> u64 {
        self.catch_up();
        if !self.read() {
            return self.sheet.push(name);
        }
        self.tally.as_mut().map_or(0, |tally| tally.enter(&self.sheet, name, is_new_call))
    }

    /// Leaves `depth` regions open.
    pub fn leave_to(&mut self, depth: usize) {
        if depth < self.sheet.depth() {
            self.catch_up();
            if self.read() {
                self.tally.iter_mut().for_each(|tally| tally.leave_to(&self.sheet, depth));
            }
            self.sheet.truncate(depth);
        }
    }

    #[cfg(feature = "preload")]
    pub fn count_folded_call(&mut self) {
        self.catch_up();
        super::buffer::add(&self.sheet.folded_calls, 1);
    }

    /// Returns whether there is a tally, with a fresh reading.
    fn read(&mut self) -> bool {
        let read = |lane: &mut Self| lane.tally.as_mut().map(Tally::read);
        if read(self) == Some(false) {
            // The job has closed our descriptors, and the agent still has its own; or the window has closed.
            self.join();
            if read(self) == Some(false) {
                self.sit_out();
            }
        }
        self.tally.is_some()
    }

    pub fn find_agent(&mut self) {
        if self.sheet.signal.load(Acquire) == ALONE {
            (self.desk, self.tally, self.turn) = (None, None, IDLE);
            self.search();
        }
    }

    pub fn catch_up(&mut self) {
        self.find_agent();
        match self.sheet.signal.load(Acquire) {
            IDLE | ALONE | WATCHED => self.tally = None,
            turn if turn != self.turn => self.join(),
            _ => {}
        }
    }

    fn join(&mut self) {
        self.turn = self.sheet.signal.load(Acquire);
        if self.sheet.missed_turn.load(Relaxed) == self.turn {
            return self.sit_out();
        }
        // Before the new ones come, which may get the same numbers.
        self.tally.iter_mut().for_each(Tally::let_go);
        let answer = self.desk.and_then(|(line, number)| line.ask(&[JOIN, number]).ok());
        let Some(grant) = answer.and_then(Grant::of) else { return self.sit_out() };
        self.turn = grant.turn;
        match &mut self.tally {
            Some(tally) if self.sheet.tallied_turn.load(Relaxed) == grant.turn => {
                tally.renew(&self.sheet, grant)
            }
            tally => {
                *tally = Some(Tally::begin(&self.sheet, grant));
                self.sheet.tallied_turn.store(self.turn, Release);
            }
        }
    }

    fn sit_out(&mut self) {
        self.tally = None;
        self.sheet.missed_turn.store(self.turn, Relaxed);
    }

    fn search(&mut self) {
        let now_ns = clock::monotonic_ns();
        let is_quick = now_ns - std::mem::replace(&mut self.last_look_ns, now_ns) < QUICK_NS;
        self.respite = if is_quick { (2 * self.respite + 1).min(LONGEST_RESPITE) } else { 0 };
        if now_ns < NEXT_SEARCH_NS.load(Relaxed) {
            return;
        }
        match fetch_sheet() {
            Some((sheet, line, number)) => {
                sheet.address.store(std::ptr::from_ref::<Sheet>(&sheet).addr() as u64, Relaxed);
                sheet.take_over_from(&self.sheet);
                (self.sheet, self.desk, self.respite) = (sheet, Some((line, number)), 0);
            }
            None => {
                let pause_ns = (SEARCH_SHARE * (clock::monotonic_ns() - now_ns)).max(SEARCH_EVERY_NS);
                NEXT_SEARCH_NS.store(now_ns + pause_ns, Relaxed);
            }
        }
    }
}

/// From the nearest agent that measures this process now.
fn fetch_sheet() -> Option<(Mapped, Line, u64)> {
    let began = Instant::now();
    let mut pause = Duration::from_micros(100);
    loop {
        let (session, member) = coverage::nearest_agents().into_iter().next()?;
        let line = Line { desk: wire::address(&member.slot).ok()?, uid: nix::unistd::geteuid().as_raw() };
        match line.ask(&[SHEET]) {
            Err(Errno::ECONNREFUSED) if began.elapsed() < wire::PATIENCE => {
                session.board.ask_for_desks().ok()?
            }
            answer => {
                let answer = answer.ok()?;
                return Some((Mapped::of(answer.descriptors.first()?).ok()?, line, *answer.words.first()?));
            }
        }
        std::thread::sleep(pause);
        pause = (2 * pause).min(Duration::from_millis(20));
    }
}

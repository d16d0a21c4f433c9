//! The agent's side of regions: the sheets that it has handed out, and the thread that hands them out.
//!
//! The desk opens only once some thread of the session has asked for it. Until then, as in most
//! jobs, regions cost the agent no thread, no socket and no system call.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::PollTimeout;
use parking_lot::{Mutex, MutexGuard};
use perftap_common::control::Slot;
use perftap_common::process::{Pid, ProcessId, Stat, Tid};
use perftap_common::settings::Launch;

use super::aggregator::{Panel, Survey};
use super::buffer::{ALONE, IDLE, Sheet, WATCHED, fingerprint};
use super::mapped::Mapped;
use super::wire::{self, ENTER, JOIN, Message, SHEET};
use crate::proc::coverage;
use crate::runtime::mailbox::MAILBOX;
use crate::runtime::poller::Poller;

pub const MOST_SHEETS: usize = 1024;

/// Outside a window, the sheets of ended processes are looked for once in this many new ones.
const SWEEP_EVERY: u64 = 64;

/// A sheet that has been handed out.
pub struct Filed {
    pub sheet: Mapped,
    pub process: ProcessId,
    file_name: String,
}

impl Filed {
    pub fn has_thread(&self, tid: Tid) -> bool {
        std::fs::exists(format!("/proc/{}/task/{tid}", self.process.pid)).unwrap_or(false)
    }

    /// Whether its process has ended, or become another program.
    fn is_abandoned(&self) -> bool {
        let start = self.sheet.address.load(Relaxed);
        let end = start.wrapping_add(size_of::<Sheet>() as u64);
        match std::fs::read_link(format!("/proc/{}/map_files/{start:x}-{end:x}", self.process.pid)) {
            Ok(file) => !file.to_string_lossy().contains(&self.file_name),
            Err(error) if start != 0 && error.kind() == std::io::ErrorKind::NotFound => true,
            Err(_) => !self.process.is_running(),
        }
    }
}

impl Drop for Filed {
    /// Its thread then looks for another agent.
    fn drop(&mut self) {
        self.sheet.signal.store(ALONE, SeqCst);
    }
}

#[derive(Default)]
pub struct Register {
    pub sheets: BTreeMap<u64, Filed>,
    pub survey: Option<Survey>,
    /// The last number that a sheet or a turn has had.
    numbered: u64,
    has_turned_away: bool,
    /// A name's fingerprint, and how many more of its entries it takes.
    tripwire: Option<(u64, u64)>,
    /// Set by the last of those entries, whose thread waits until it is cleared.
    pub is_tripped: bool,
}

pub type Shared = Arc<Mutex<Register>>;

impl Register {
    pub fn begin_survey(&mut self, panel: Panel, start_ns: u64) {
        self.sweep();
        self.numbered += 1;
        let survey = self.survey.insert(Survey::new(self.numbered, panel, start_ns));
        self.sheets.iter().for_each(|(number, filed)| survey.follow(*number, filed));
        if self.has_turned_away && self.sheets.len() == MOST_SHEETS {
            survey.note_missed_thread();
        }
    }

    pub fn end_survey(&mut self) {
        self.survey = None;
        self.sheets.values().for_each(|filed| self.post(&filed.sheet));
    }

    pub fn lay_tripwire(&mut self, entries_of: Option<(&str, u64)>) {
        self.tripwire = entries_of.map(|(name, entries)| (fingerprint(name.as_bytes()), entries));
        self.sheets.values().for_each(|filed| self.post(&filed.sheet));
    }

    /// Tells a thread what is wanted of it. A survey sets its own signal.
    fn post(&self, sheet: &Sheet) {
        sheet.tripwire.store(self.tripwire.map_or(0, |(name, _)| name), SeqCst);
        if self.survey.is_none() {
            sheet.signal.store(if self.tripwire.is_some() { WATCHED } else { IDLE }, SeqCst);
        }
    }

    fn count_entry(&mut self, entered: u64) {
        if let Some((_, left)) = self.tripwire.as_mut().filter(|(name, _)| *name == entered) {
            *left = left.saturating_sub(1);
            if *left == 0 {
                self.is_tripped = true;
                self.lay_tripwire(None);
            }
        }
    }

    pub fn sweep(&mut self) {
        self.dismiss(Filed::is_abandoned);
    }

    /// Sends the threads of processes that have come to have a nearer agent on to that one.
    pub fn yield_to(&mut self, root: ProcessId, others: &[ProcessId]) {
        let has_nearer = |filed: &Filed| {
            let line =
                [filed.process].into_iter().chain(perftap_common::process::ancestors(filed.process.pid));
            line.take_while(|process| *process != root).any(|process| others.contains(&process))
        };
        self.dismiss(has_nearer);
    }

    fn dismiss(&mut self, is_dismissed: impl Fn(&Filed) -> bool) {
        self.sheets.retain(|number, filed| {
            let is_dismissed = is_dismissed(filed);
            self.survey.iter_mut().filter(|_| is_dismissed).for_each(|survey| survey.settle(*number, filed));
            !is_dismissed
        });
    }

    fn new_sheet(&mut self, process: ProcessId) -> Option<(u64, OwnedFd)> {
        self.numbered += 1;
        let number = self.numbered;
        if number.is_multiple_of(SWEEP_EVERY) || self.sheets.len() == MOST_SHEETS {
            self.sweep();
        }
        let file_name = format!("perftap-regions.{number}.");
        let Some((sheet, file)) =
            (self.sheets.len() < MOST_SHEETS).then(|| Mapped::create(&file_name).ok()).flatten()
        else {
            self.has_turned_away = true;
            self.survey.iter_mut().for_each(Survey::note_missed_thread);
            return None;
        };
        self.post(&sheet);
        let filed = self.sheets.entry(number).or_insert(Filed { sheet, process, file_name });
        self.survey.iter_mut().for_each(|survey| survey.follow(number, filed));
        Some((number, file))
    }
}

pub struct Desk {
    poller: Poller,
}

impl Desk {
    /// Serves the process of `slot`, and those below it.
    pub fn open(slot: &Slot, launch: Option<Launch>, register: &Shared) -> std::io::Result<Self> {
        let clerk = Clerk {
            socket: wire::open(&wire::address(slot)?)?,
            root: slot.process,
            launch,
            register: Arc::clone(register),
        };
        let descriptors = vec![clerk.socket.as_raw_fd()];
        let serve = move || {
            match wire::receive(&clerk.socket, 0) {
                Ok(question) => clerk.answer(&question),
                Err(Errno::EAGAIN) => return PollTimeout::NONE,
                Err(_) => {}
            }
            PollTimeout::ZERO
        };
        // SAFETY: `serve` owns the socket.
        unsafe { Poller::start(descriptors, serve) }.map(|poller| Self { poller })
    }

    pub fn thread(&self) -> Tid {
        self.poller.tid
    }
}

struct Clerk {
    socket: OwnedFd,
    root: ProcessId,
    launch: Option<Launch>,
    register: Shared,
}

impl Clerk {
    /// No words mean no. Whoever does not take the answer has stopped waiting for it.
    fn answer(&self, question: &Message) {
        let reply = |words: &[u64], descriptors: &[_]| {
            let _ = wire::send(&self.socket, question.address.as_ref(), words, descriptors);
        };
        let pid = Pid(question.sender.pid().cast_unsigned());
        match question.words[..] {
            [SHEET] => {
                match self.covered(question, pid).and_then(|process| self.register.lock().new_sheet(process))
                {
                    Some((number, file)) => reply(&[number], &[file.as_raw_fd()]),
                    None => reply(&[], &[]),
                }
            }
            [JOIN, number] => {
                // Held until the answer is sent, since that keeps the descriptors open.
                let Register { sheets, survey, .. } = &mut *self.register.lock();
                let filed = sheets.get(&number).filter(|filed| filed.process.pid == pid);
                let grant = survey.as_mut().zip(filed).and_then(|(survey, filed)| survey.join(number, filed));
                let (words, leaders) = grant.unwrap_or_default();
                reply(&words, &leaders);
            }
            [ENTER, number, name] => {
                let began = Instant::now();
                let mut register = self.register.lock();
                if register.sheets.get(&number).is_some_and(|filed| filed.process.pid == pid) {
                    register.count_entry(name);
                }
                while register.is_tripped && began.elapsed() < wire::PATIENCE / 2 {
                    MutexGuard::unlocked(&mut register, || {
                        MAILBOX.wake();
                        std::thread::sleep(Duration::from_micros(200));
                    });
                }
                reply(&[], &[]);
            }
            _ => reply(&[], &[]),
        }
    }

    fn covered(&self, question: &Message, pid: Pid) -> Option<ProcessId> {
        let process =
            (question.sender.uid() == nix::unistd::geteuid().as_raw()).then(|| Stat::read(pid))??.id;
        (process == self.root || coverage::above(process, self.launch).contains(&self.root))
            .then_some(process)
    }
}

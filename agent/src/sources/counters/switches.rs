//! Counts context switches and CPU migrations from switch records. It does no I/O.
//!
//! For an ordinary user the kernel's own counters of these read 0, and `/proc` forgets a thread's counts
//! when it ends. Switch records are exact, and any user may have them for their own threads.

use perftap_common::event::EventCode;
use perftap_common::process::Tid;

use crate::perf::attach::InitialThread;
use crate::perf::record::PerfRecord;
use crate::perf::rings::ItemOrigin;
use crate::runtime::QuickMap;
use crate::sources::context::late_thread::LateThread;

#[derive(Clone, Copy, Default)]
struct RowCounts {
    switches: u64,
    migrations: u64,
}

/// The default is for a thread whose fork was not seen, which counts in the first row.
#[derive(Default)]
struct LiveThread {
    /// The row of the initial thread that this one is, or descends from.
    row: usize,
    last_cpu: Option<u32>,
    /// The switches before this time have been counted from `/proc`.
    counted_until_ns: u64,
}

pub struct SwitchCounter {
    threads: QuickMap<Tid, LiveThread>,
    /// One row for each initial thread.
    rows: Vec<RowCounts>,
    pub has_lost_records: bool,
    /// The number of new threads that have ended before they had a tracker.
    pub unseen_threads: u64,
}

impl SwitchCounter {
    pub fn new(initial_threads: &[InitialThread]) -> Self {
        let live = |(row, thread): (usize, &InitialThread)| {
            (thread.tid, LiveThread { row, last_cpu: Some(thread.stat.last_cpu), counted_until_ns: 0 })
        };
        Self {
            threads: initial_threads.iter().enumerate().map(live).collect(),
            rows: vec![RowCounts::default(); initial_threads.len()],
            has_lost_records: false,
            unseen_threads: 0,
        }
    }

    /// Handles a tracker's record. One from before the window only updates the threads' state.
    pub fn note(&mut self, record: &PerfRecord<'_>, origin: &ItemOrigin, is_in_window: bool) {
        let cpu = origin.cpu;
        match *record {
            PerfRecord::Fork { task, creator } => {
                let row = self.threads.get(&creator.tid).map_or(0, |creator| creator.row);
                self.threads.insert(task.tid, LiveThread { row, ..LiveThread::default() });
            }
            PerfRecord::Exit(task) => {
                self.threads.remove(&task.tid);
            }
            PerfRecord::Switch { task, out, .. } => {
                let thread = self.threads.entry(task.tid).or_default();
                if origin.time_ns < thread.counted_until_ns {
                    return;
                }
                let has_moved = thread.last_cpu.replace(cpu).is_some_and(|last| last != cpu);
                if is_in_window && let Some(counts) = self.rows.get_mut(thread.row) {
                    counts.switches += u64::from(out);
                    counts.migrations += u64::from(has_moved && !out);
                }
            }
            PerfRecord::Lost(_) => self.has_lost_records = true,
            _ => {}
        }
    }

    /// Adds switches in the window, between which the thread has stayed on its last CPU.
    pub fn add(&mut self, tid: Tid, switches: u64) {
        let row = self.threads.get(&tid).map_or(0, |thread| thread.row);
        if let Some(counts) = self.rows.get_mut(row) {
            counts.switches += switches;
        }
    }

    /// Takes back the switch that has just been counted in `row`.
    pub fn discount(&mut self, row: usize) {
        if let Some(counts) = self.rows.get_mut(row) {
            counts.switches = counts.switches.saturating_sub(1);
        }
    }

    /// Adds what a new thread has done before it had a tracker.
    pub fn note_late(&mut self, late: &LateThread, is_born_in_window: bool) {
        let thread = self.threads.entry(late.task.tid).or_default();
        thread.last_cpu = Some(late.last_cpu);
        thread.counted_until_ns = late.read_ns;
        if is_born_in_window && let Some(counts) = self.rows.get_mut(thread.row) {
            counts.switches += late.switches;
            counts.migrations += late.migrations;
        }
    }

    /// Whether the sums would be over 1% short if each unseen thread had switched once.
    pub fn lacks_many_threads(&self) -> bool {
        self.unseen_threads * 100 > self.rows.iter().map(|row| row.switches).sum()
    }

    /// Returns each row's count of the event `code`, which is either migrations or switches.
    pub fn counts(&self, code: EventCode) -> impl Iterator<Item = u64> {
        self.rows
            .iter()
            .map(move |row| if code == EventCode::CPU_MIGRATIONS { row.migrations } else { row.switches })
    }
}

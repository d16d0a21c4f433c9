//! Counts context switches and migrations from switch records.
//!
//! For an ordinary user the kernel's own counters of these say 0, and `/proc` forgets a thread's
//! figures when it ends. The records are exact, and anyone may have them for their own threads.

use perftap_common::event::Code;
use perftap_common::process::Tid;

use crate::perf::attach::Founder;
use crate::perf::record::Record;
use crate::runtime::QuickMap;

#[derive(Clone, Copy, Default)]
struct Tally {
    switches: u64,
    migrations: u64,
}

struct Thread {
    /// Whose row it counts in: its own, or that of the founder that it descends from.
    founder: usize,
    last_cpu: Option<u32>,
}

pub struct Switches {
    threads: QuickMap<Tid, Thread>,
    tallies: Vec<Tally>,
    pub has_lost_records: bool,
}

impl Switches {
    pub fn new(founders: &[Founder]) -> Self {
        let thread = |(index, founder): (usize, &Founder)| {
            (founder.tid, Thread { founder: index, last_cpu: Some(founder.stat.last_cpu) })
        };
        Self {
            threads: founders.iter().enumerate().map(thread).collect(),
            tallies: vec![Tally::default(); founders.len()],
            has_lost_records: false,
        }
    }

    /// Records from before the window only bring us up to date.
    pub fn note(&mut self, record: &Record<'_>, cpu: u32, in_window: bool) {
        match *record {
            Record::Born { task, creator } => {
                let founder = self.threads.get(&creator.tid).map_or(0, |thread| thread.founder);
                self.threads.insert(task.tid, Thread { founder, last_cpu: None });
            }
            Record::Died(task) => drop(self.threads.remove(&task.tid)),
            Record::Switched { task, out, .. } => {
                // A thread whose birth we did not see counts in the first row.
                let thread = self.threads.entry(task.tid).or_insert(Thread { founder: 0, last_cpu: None });
                let has_moved = thread.last_cpu.replace(cpu).is_some_and(|last| last != cpu);
                if let Some(tally) = self.tallies.get_mut(thread.founder).filter(|_| in_window) {
                    tally.switches += u64::from(out);
                    tally.migrations += u64::from(has_moved && !out);
                }
            }
            Record::Lost(_) => self.has_lost_records = true,
            _ => {}
        }
    }

    /// The count of `code` for each founder.
    pub fn counts(&self, code: Code) -> impl Iterator<Item = u64> {
        self.tallies.iter().map(move |t| if code == Code::CPU_MIGRATIONS { t.migrations } else { t.switches })
    }
}

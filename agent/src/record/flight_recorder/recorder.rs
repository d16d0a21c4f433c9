//! Runs a measurement into memory, and saves what is retained as a window file on demand.
//!
//! The measurement of a cgroup may be renewed. The recorder then also retains what the earlier ones have
//! measured, and saves a file for each.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::Path;

use perftap_common::control::Snapshot;
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::{Begin, ClockOffset, Ending, Frame, Module};

use super::history::{History, MAX_ITEMS};
use crate::code::held_file::HeldFile;
use crate::proc::cgroup_watch::CgroupWatch;
use crate::record::measurement::{Measurement, Owner};
use crate::record::renewal::{self, Renewed};
use crate::record::writer::{ModuleCopier, WindowFileWriter};
use crate::sources::dump::DumpSettings;
use crate::sources::source::CheckpointKind;

/// A snapshot has at most this many files of earlier measurements.
const MAX_EARLIER_MEASUREMENTS: usize = 256;

pub struct FlightRecorder {
    measurement: Measurement,
    history: History,
    length_ns: u64,
    /// The oldest comes first.
    earlier: VecDeque<EarlierMeasurement>,
    /// When the last one that was dropped for lack of room ended, on the monotonic clock.
    cut_short_ns: Option<u64>,
}

/// What is retained of a measurement that has been renewed.
struct EarlierMeasurement {
    begin: Begin,
    /// When it ended, on the monotonic clock.
    end_ns: u64,
    history: History,
    caveats: Vec<Frame>,
    /// The files of its modules, which a restart may have removed or replaced.
    files: HashMap<Module, HeldFile>,
}

/// What differs between the files of one snapshot.
struct SavedPart<'a> {
    begin: Begin,
    history: &'a History,
    /// The caveats, and in the last file the dump.
    notes: Vec<Frame>,
    ending: Ending,
    module_file: &'a dyn Fn(&Module) -> Option<HeldFile>,
}

impl FlightRecorder {
    /// Retains the latest `length_ns` of a measurement. With 0 it retains only the last checkpoint, which
    /// is enough to test a trigger's condition.
    pub fn new(measurement: Measurement, length_ns: u64) -> Self {
        let history = History::new(measurement.counters().to_vec(), length_ns);
        Self { measurement, history, length_ns, earlier: VecDeque::new(), cut_short_ns: None }
    }

    pub fn measurement(&self) -> &Measurement {
        &self.measurement
    }

    pub fn cgroup_watch(&mut self) -> Option<&mut CgroupWatch> {
        self.measurement.cgroup_watch()
    }

    /// Retains a new checkpoint, and lets old ones expire.
    pub fn checkpoint(&mut self) {
        let ends_tables = self.history.are_tables_full();
        let frames = self.measurement.checkpoint(CheckpointKind::Retained { ends_tables });
        self.history.push(frames, ends_tables);
        self.expire_earlier();
    }

    /// Goes on with a new measurement of the processes that the cgroup has now.
    pub fn renew(self, owner: &Owner<'_>) -> Self {
        let Some(armed) = renewal::arm(&self.measurement, owner) else { return self };
        let Self { measurement, mut history, length_ns, mut earlier, cut_short_ns } = self;
        let retire = |old: &Measurement, frames| {
            history.push(frames, false);
            // Each measurement opens the same libraries again, and one descriptor for each is enough.
            let file_of = |module: &Module| {
                let mut kept = earlier.iter().flat_map(|measurement| &measurement.files);
                let same =
                    kept.find(|(other, _)| other.path == module.path && other.identity == module.identity);
                same.map(|(_, file)| file.clone()).or_else(|| old.module_file(module))
            };
            let files =
                history.modules().filter_map(|module| Some((module.clone(), file_of(module)?))).collect();
            earlier.push_back(EarlierMeasurement {
                begin: old.begin(WindowNumber(0), None),
                end_ns: old.start_ns() + history.elapsed_ns(),
                history,
                caveats: old.lasting_caveats().collect(),
                files,
            });
        };
        let kind = CheckpointKind::Retained { ends_tables: false };
        let Renewed { measurement, .. } = renewal::switch(measurement, armed, owner, kind, retire);
        let mut renewed = Self { earlier, cut_short_ns, ..Self::new(measurement, length_ns) };
        renewed.expire_earlier();
        renewed
    }

    /// Returns the time of the latest checkpoint, on the monotonic clock.
    fn end_ns(&self) -> u64 {
        self.measurement.start_ns() + self.history.elapsed_ns()
    }

    fn expire_earlier(&mut self) {
        let now_ns = self.end_ns();
        // A condition may need the previous measurement until the present one has had a whole interval.
        let kept_for_condition = usize::from(self.is_in_first_interval());
        while self.earlier.len() > kept_for_condition {
            let age_ns = now_ns - self.earlier[0].end_ns;
            let items: usize = self.earlier.iter().map(|earlier| earlier.history.items()).sum();
            let has_room =
                self.earlier.len() <= MAX_EARLIER_MEASUREMENTS && items + self.history.items() <= MAX_ITEMS;
            if age_ns < self.length_ns {
                if has_room {
                    break;
                }
                self.cut_short_ns = Some(self.earlier[0].end_ns);
            }
            self.earlier.pop_front();
        }
        if let Some(oldest) = self.earlier.front_mut() {
            oldest.history.shorten_to(self.length_ns.saturating_sub(now_ns - oldest.end_ns));
        }
    }

    fn is_in_first_interval(&self) -> bool {
        self.history.elapsed_ns() == self.history.latest_interval_ns()
    }

    /// Returns the history whose latest interval a condition is tested on. A renewal cuts an interval in
    /// two, and a rate in the shorter part could be far from the truth.
    fn tested_history(&self) -> &History {
        let previous = self.earlier.back().map(|earlier| &earlier.history);
        previous
            .filter(|previous| {
                self.is_in_first_interval()
                    && previous.latest_interval_ns() > self.history.latest_interval_ns()
            })
            .unwrap_or(&self.history)
    }

    /// Returns a counter's growth per second between the last two checkpoints, or for memory what is
    /// held now.
    pub fn latest(&self, name: &str) -> Option<f64> {
        self.tested_history().latest(name)
    }

    /// Returns the time between the last two checkpoints.
    pub fn latest_interval_ns(&self) -> u64 {
        self.tested_history().latest_interval_ns()
    }

    /// Writes all that is retained, up to now, as window files in the recording `directory`, and gives
    /// `copier` their modules. The measurement goes on.
    pub fn save(
        &mut self,
        snapshot: &Snapshot,
        clock: Option<ClockOffset>,
        directory: &Path,
        copier: &mut ModuleCopier,
        dump_settings: DumpSettings,
    ) -> io::Result<()> {
        self.checkpoint();
        let mut is_first = true;
        let mut write = |SavedPart { begin, history, notes, ending, module_file }: SavedPart<'_>| {
            let replayed = history.replay();
            let begin = Begin {
                window: snapshot.window,
                label: snapshot.label.clone(),
                start_unix_ns: begin.start_unix_ns + replayed.skipped_ns,
                joined_late: !std::mem::take(&mut is_first),
                counters: history.counters().to_vec(),
                ..begin
            };
            let mut file =
                WindowFileWriter::create(directory, snapshot.window, &begin.host, begin.process.pid)?;
            let mut frames = self.measurement.heading(begin, clock, snapshot.cause.clone());
            frames.extend(replayed.frames);
            frames.extend(notes);
            frames.push(Frame::End(ending));
            file.append(&frames)?;
            copier.queue_new_modules(&mut file, module_file);
            io::Result::Ok(())
        };
        let is_recent = |end_ns: u64| self.end_ns() - end_ns < self.length_ns;
        for earlier in self.earlier.iter().filter(|earlier| is_recent(earlier.end_ns)) {
            write(SavedPart {
                begin: earlier.begin.clone(),
                history: &earlier.history,
                notes: earlier.caveats.clone(),
                ending: Ending::Suspended,
                module_file: &|module| earlier.files.get(module).cloned(),
            })?;
        }
        let mut notes: Vec<Frame> = self.measurement.final_caveats().collect();
        if let Some(cut_short_ns) = self.cut_short_ns.filter(|end_ns| is_recent(*end_ns)) {
            notes.push(Frame::Caveat(format!(
                "the flight recorder holds only {:.1} s in its memory, because processes kept entering the cgroup",
                (self.end_ns() - cut_short_ns) as f64 / 1e9
            )));
        }
        notes.extend(self.measurement.dump(dump_settings));
        write(SavedPart {
            begin: self.measurement.begin(snapshot.window, None),
            history: &self.history,
            notes,
            ending: Ending::Stopped,
            module_file: &|module| self.measurement.module_file(module),
        })
    }
}

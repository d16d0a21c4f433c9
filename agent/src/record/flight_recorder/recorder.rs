//! Retains the latest seconds of an agent's measurements, and saves them as a window on demand.
//!
//! One measurement can give way to another: that of a cgroup is renewed, and a window takes the place of the
//! recorder's own for as long as it is open. The recorder retains a *part* for each, and saves a file for each.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::Path;

use perftap_common::control::Snapshot;
use perftap_common::metric::OFF_CPU;
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::{
    ClockOffset, Counter, Ending, Frame, Missing, MissingStatus, Module, Regions,
};

use super::history::{History, MAX_ITEMS};
use crate::code::held_file::HeldFile;
use crate::record::measurement::{Heading, Measurement, Owner};
use crate::record::renewal::{self, Renewed};
use crate::record::writer::{ModuleCopier, WindowFileWriter};
use crate::sources::dump::DumpSettings;
use crate::sources::source::CheckpointKind;

/// A snapshot has at most this many files of earlier measurements.
const MAX_EARLIER_PARTS: usize = 256;

#[derive(Default)]
pub struct FlightRecorder {
    length_ns: u64,
    /// The oldest comes first. Only the last can be of a measurement that is still running.
    parts: VecDeque<RetainedPart>,
    /// When the last part that was dropped for lack of room ended, on the monotonic clock.
    cut_short_ns: Option<u64>,
}

/// What is retained of one measurement.
struct RetainedPart {
    heading: Heading,
    /// When the measurement started, on the monotonic clock.
    start_ns: u64,
    history: History,
    is_of_cgroup: bool,
    is_running: bool,
    /// This and the next are filled in when the measurement ends.
    caveats: Vec<Frame>,
    /// The files of its modules, which a restart may remove or replace.
    files: HashMap<Module, HeldFile>,
}

impl RetainedPart {
    /// Returns the time of the latest checkpoint, on the monotonic clock.
    fn end_ns(&self) -> u64 {
        self.start_ns + self.history.elapsed_ns()
    }

    fn has_counter(&self, name: &str) -> bool {
        self.history.counters().iter().any(|counter| counter.name == name)
    }

    fn is_in_first_interval(&self) -> bool {
        self.history.elapsed_ns() == self.history.latest_interval_ns()
    }
}

impl FlightRecorder {
    /// Retains the latest `length_ns`. With 0 it retains only the last checkpoint, which is enough to test a
    /// trigger's condition.
    pub fn new(length_ns: u64) -> Self {
        Self { length_ns, ..Self::default() }
    }

    /// Begins a part for a measurement that has just started. `first_frames` are those that it has yielded so far.
    pub fn begin_part(&mut self, measurement: &Measurement, first_frames: Vec<Frame>) {
        let mut history = History::new(measurement.counters().to_vec(), self.length_ns);
        history.add_frames(first_frames);
        self.parts.push_back(RetainedPart {
            heading: measurement.heading(WindowNumber(0), None),
            start_ns: measurement.start_ns(),
            history,
            is_of_cgroup: measurement.cgroup().is_some(),
            is_running: true,
            caveats: Vec::new(),
            files: HashMap::new(),
        });
        self.expire();
    }

    fn running_part(&mut self) -> Option<&mut RetainedPart> {
        self.parts.back_mut().filter(|part| part.is_running)
    }

    /// Retains a checkpoint of an open window, if a part has been begun for that.
    pub fn retain(&mut self, frames: Vec<Frame>) {
        self.push(frames, false);
    }

    /// Retains a new checkpoint of a measurement that goes to memory alone.
    pub fn checkpoint(&mut self, measurement: &mut Measurement) {
        let ends_tables = self.running_part().is_some_and(|part| part.history.are_tables_full());
        self.push(measurement.checkpoint(CheckpointKind::Retained { ends_tables }), ends_tables);
    }

    fn push(&mut self, frames: Vec<Frame>, ends_tables: bool) {
        if let Some(part) = self.running_part() {
            part.history.push(frames, ends_tables);
            self.expire();
        }
    }

    /// Ends the running part at its latest checkpoint. `measurement` is `None` if that may be stuck.
    pub fn end_part(&mut self, measurement: Option<&Measurement>) {
        let Some(mut part) = self.parts.pop_back() else { return };
        if let Some(measurement) = measurement.filter(|_| part.is_running) {
            // Each measurement opens the same libraries again, and one descriptor for each is enough.
            let file_of = |module: &Module| {
                let mut kept = self.parts.iter().flat_map(|earlier| &earlier.files);
                let same =
                    kept.find(|(other, _)| other.path == module.path && other.identity == module.identity);
                same.map(|(_, file)| file.clone()).or_else(|| measurement.module_file(module))
            };
            part.files = part
                .history
                .modules()
                .filter_map(|module| Some((module.clone(), file_of(module)?)))
                .collect();
            part.caveats = measurement.lasting_caveats().collect();
        }
        part.is_running = false;
        if part.history.elapsed_ns() > 0 {
            self.parts.push_back(part);
        }
    }

    /// Goes on with a new measurement of the processes that the cgroup has now, and returns that.
    pub fn renew(&mut self, measurement: Measurement, owner: &Owner<'_>) -> Measurement {
        let Some(armed) = renewal::arm(&measurement, owner) else { return measurement };
        let retire = |old: &Measurement, frames| {
            self.retain(frames);
            self.end_part(Some(old));
        };
        let kind = CheckpointKind::Retained { ends_tables: false };
        let Renewed { measurement, .. } = renewal::switch(measurement, armed, owner, kind, retire);
        self.begin_part(&measurement, Vec::new());
        measurement
    }

    fn expire(&mut self) {
        let Some(latest) = self.parts.back() else { return };
        let now_ns = latest.end_ns();
        // A condition may need the previous part until the latest has had a whole interval.
        let always_kept = 1 + usize::from(latest.is_in_first_interval());
        while self.parts.len() > always_kept {
            let oldest_end_ns = self.parts[0].end_ns();
            let items: usize = self.parts.iter().map(|part| part.history.items()).sum();
            if now_ns - oldest_end_ns < self.length_ns {
                if self.parts.len() <= MAX_EARLIER_PARTS + 1 && items <= MAX_ITEMS {
                    break;
                }
                self.cut_short_ns = Some(oldest_end_ns);
            }
            self.parts.pop_front();
        }
        let oldest = &mut self.parts[0];
        oldest.history.shorten_to(self.length_ns.saturating_sub(now_ns - oldest.end_ns()));
    }

    /// Returns the history whose latest interval a condition is tested on. A renewal cuts an interval in
    /// two, and a rate in the shorter part could be far from the truth.
    pub fn tested_history(&self) -> Option<&History> {
        let mut parts = self.parts.iter().rev();
        let latest = parts.next()?;
        let previous = parts.next().filter(|previous| {
            latest.is_of_cgroup
                && latest.is_in_first_interval()
                && previous.history.latest_interval_ns() > latest.history.latest_interval_ns()
        });
        Some(&previous.unwrap_or(latest).history)
    }

    /// Writes all that is retained as window files in the recording `directory`, and gives `copier` their
    /// modules. `running` is the measurement of the running part, which has just had a checkpoint.
    pub fn save(
        &self,
        running: Option<&Measurement>,
        snapshot: &Snapshot,
        clock: Option<ClockOffset>,
        directory: &Path,
        copier: &mut ModuleCopier,
        dump_settings: DumpSettings,
    ) -> io::Result<()> {
        let Some(now_ns) = self.parts.back().map(RetainedPart::end_ns) else { return Ok(()) };
        let parts: Vec<&RetainedPart> =
            self.parts.iter().filter(|part| now_ns - part.end_ns() < self.length_ns).collect();
        let has_waits = parts.iter().all(|part| part.has_counter(OFF_CPU[0]));
        for (index, part) in parts.iter().enumerate() {
            let replayed = part.history.replay();
            let mut heading = part.heading.clone();
            let begin = &mut heading.begin;
            begin.window = snapshot.window;
            begin.label = snapshot.label.clone();
            begin.start_unix_ns += replayed.skipped_ns;
            begin.joined_late = index > 0;
            begin.counters = part.history.counters().to_vec();
            withdraw_partial_counters(&mut begin.counters, &parts);
            let mut file =
                WindowFileWriter::create(directory, snapshot.window, &begin.host, begin.process.pid)?;

            let mut frames = heading.into_frames(clock, snapshot.cause.clone());
            for mut frame in replayed.frames {
                match &mut frame {
                    Frame::Waits(_) if !has_waits => continue,
                    Frame::Regions(Regions { counters: Some(counters), .. }) => {
                        withdraw_partial_counters(counters, &parts)
                    }
                    _ => {}
                }
                frames.push(frame);
            }
            frames.extend_from_slice(&part.caveats);
            let running = running.filter(|_| part.is_running);
            if let Some(measurement) = running {
                frames.extend(measurement.final_caveats());
                frames.extend(measurement.dump(dump_settings));
            }
            let is_last = index + 1 == parts.len();
            if is_last {
                self.add_caveats(&parts, now_ns, &mut frames);
            }
            // The controller finds the gaps between a cgroup's files itself.
            frames.push(Frame::End(if part.is_of_cgroup && !is_last {
                Ending::Suspended
            } else {
                Ending::Stopped
            }));
            file.append(&frames)?;
            copier.queue_new_modules(&mut file, |module| match running {
                Some(measurement) => measurement.module_file(module),
                None => part.files.get(module).cloned(),
            });
        }
        Ok(())
    }

    fn add_caveats(&self, parts: &[&RetainedPart], now_ns: u64, frames: &mut Vec<Frame>) {
        let is_of_cgroup = parts[0].is_of_cgroup;
        if let Some(cut_short_ns) = self.cut_short_ns.filter(|end_ns| now_ns - end_ns < self.length_ns) {
            frames.push(Frame::Caveat(format!(
                "the flight recorder holds only {:.1} s in its memory, because {}",
                (now_ns - cut_short_ns) as f64 / 1e9,
                if is_of_cgroup { "processes kept entering the cgroup" } else { "windows have filled it" }
            )));
        }
        let longest_gap_ns = parts.windows(2).map(|pair| pair[1].start_ns - pair[0].end_ns()).max();
        if let Some(gap_ns) = longest_gap_ns.filter(|_| !is_of_cgroup) {
            // The bound is a power of ten, so that the agents of many ranks mostly have one caveat between them.
            let bound_ms = 10_u64.pow((gap_ns / 1_000_000).max(1).ilog10() + 1);
            frames.push(Frame::Caveat(format!(
                "less than {bound_ms} ms each time that a window began or ended beside the flight recorder"
            )));
        }
    }
}

/// Marks the counters that some parts lack as missing, since they would pass for those of the whole snapshot.
fn withdraw_partial_counters(counters: &mut [Counter], parts: &[&RetainedPart]) {
    for counter in counters {
        let having = parts.iter().filter(|part| part.has_counter(&counter.name)).count();
        if (1..parts.len()).contains(&having) {
            let why = "the flight recorder and the windows beside it do not both count it; give both the same options";
            counter.source = Err(Missing { status: MissingStatus::NotCounted, why: why.into() });
        }
    }
}

//! Hands each record of the rings to the parts of the collector that need it.

use perftap_common::clock;

use super::other_agents::Ancestor;
use super::{Collector, Figures};
use crate::perf::record::{Record, Sample};
use crate::perf::streams::{Item, Kind, Origin};
use crate::runtime::isolation::THREAD_NAME;

impl Collector {
    pub fn drain(&mut self) {
        self.drain_until(clock::monotonic_ns());
    }

    pub(super) fn drain_until(&mut self, horizon_ns: u64) {
        if let Some(lineage) = &mut self.lineage {
            let named = self.streams.threads_named(THREAD_NAME).into_iter();
            for task in named.filter(|task| task.tid != task.pid.main_thread()) {
                lineage.mark_agent(task);
            }
        }
        let mut streams = std::mem::take(&mut self.streams);
        streams.drain(horizon_ns, |origin, item| self.take_in(&origin, item));
        self.streams = streams;
        self.drained_until_ns = horizon_ns;

        if let Some(profiler) = &mut self.profiler {
            profiler.end_pass();
        }
        if let (Some(lineage), Figures::Tree(meter)) = (&mut self.lineage, &mut self.figures) {
            for (task, row) in lineage.take_new_agents() {
                meter.other_agents.add(task, Some(Ancestor::Row(row)));
                // An earlier pass may have come between its birth and its name.
                if let Some(off_cpu) = &mut self.off_cpu {
                    off_cpu.forget(task);
                }
                if let Some(profiler) = &mut self.profiler {
                    profiler.rename_as_agent(task);
                }
            }
        }
        if let (Some(pacing), Some(sampler)) = (&mut self.pacing, &self.plan.sampler) {
            let lineage =
                self.lineage.as_ref().filter(|lineage| self.has_all_trackers && !lineage.has_lost_records);
            pacing.step(self.kernel, sampler, &self.streams, &mut self.shelf, lineage);
        }
    }

    fn take_in(&mut self, origin: &Origin, item: Item<'_>) {
        let Item::Record(record) = item else {
            if origin.kind == Kind::Tracker {
                self.note_tracker_gap();
            }
            return;
        };
        let is_in_window = origin.time_ns >= self.start_ns;
        let is_of_job = match (&mut self.lineage, &record) {
            (Some(lineage), Record::Sample(sample)) => !lineage.is_agent(sample.task),
            (Some(lineage), _) if origin.kind == Kind::Tracker => lineage.note(&record, is_in_window),
            _ => true,
        };
        if !is_of_job {
            return;
        }
        if let Some(reopening) = self.pacing.as_mut().and_then(|pacing| pacing.reopening.as_mut())
            && origin.kind != Kind::Departures
        {
            reopening.note(&record, origin.time_ns);
        }
        match (origin.kind, record) {
            (Kind::Samples, Record::Sample(sample)) if is_in_window => self.note_sample(&sample, origin),
            (Kind::Samples, Record::Lost(count)) => self.lost_samples += count,
            (Kind::Samples, Record::Throttled) => self.was_throttled = true,
            (Kind::Departures, Record::Sample(sample)) => {
                if let Some((off_cpu, profiler)) = self.off_cpu.as_mut().zip(self.profiler.as_mut())
                    && let Some(site) = profiler.site(&sample, origin)
                {
                    off_cpu.leaves_at(sample.task.tid, site);
                }
            }
            (Kind::Departures, Record::Lost(count)) => self.lost_departures += count,
            (Kind::Samples | Kind::Departures, _) => {}
            (Kind::Tracker, record) => self.note_tracked(&record, origin, is_in_window),
        }
    }

    fn note_sample(&mut self, sample: &Sample<'_>, origin: &Origin) {
        let copies = match (&mut self.pacing, sample.event) {
            (Some(pacing), Some(event)) => pacing.jitter.copies(event, sample.period, origin.time_ns),
            _ => 1,
        };
        if let Some(profiler) = &mut self.profiler {
            profiler.sample(sample, origin, self.start_ns, copies);
        }
    }

    fn note_tracked(&mut self, record: &Record<'_>, origin: &Origin, is_in_window: bool) {
        self.standby.has_changed |= !matches!(record, Record::Switched { .. } | Record::Mapped { .. });
        if let Some(switches) = &mut self.switches {
            switches.note(record, origin.cpu, is_in_window);
        }
        let Some(profiler) = &mut self.profiler else { return };
        profiler.note(record, origin.time_ns);
        if let Some(off_cpu) = &mut self.off_cpu {
            off_cpu.note(record, origin.time_ns);
            if let Record::Born { task, .. } | Record::Named { task, .. } = *record
                && off_cpu.has_row(task)
            {
                profiler.thread_number(task);
            }
        }
    }

    fn note_tracker_gap(&mut self) {
        self.standby.has_changed = true;
        if let Some(lineage) = &mut self.lineage {
            lineage.has_lost_records = true;
        }
        if let Some(switches) = &mut self.switches {
            switches.has_lost_records = true;
        }
        if let Some(profiler) = &mut self.profiler {
            profiler.forget_code();
        }
    }
}

//! Holds the agent's open measurements between the steps of the state machine.
//!
//! The machine knows which of them exist. A method does nothing if the one that it needs is absent.

use std::io;
use std::path::Path;

use perftap_common::condition::Condition;
use perftap_common::control::{Snapshot, UnsampledThreads, WindowOrder};
use perftap_common::metric;
use perftap_common::process::Tid;
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::{ClockOffset, Counter, Ending};

use crate::proc::cgroup_watch::CgroupWatch;
use crate::record::flight_recorder::FlightRecorder;
use crate::record::measurement::{ArmedMeasurement, Measurement, Owner};
use crate::record::window::OpenWindow;
use crate::record::writer::ModuleCopier;
use crate::runtime::diagnostics::note;
use crate::session::state_machine::ScheduledCondition;
use crate::sources::dump::DumpSettings;

/// A condition needs a counter that cannot be measured. It would never fire, and nobody would know why.
#[derive(Debug, thiserror::Error)]
#[error("the condition needs {name}, but {why}")]
pub struct MissingCounter {
    /// The schedule that has the condition.
    pub schedule_id: u64,
    name: String,
    why: String,
}

#[derive(Default)]
pub struct Measurements {
    window: Option<OpenWindow>,
    /// A window whose file is complete. Closing its events takes time, so that waits until after the answer.
    ended_window: Option<OpenWindow>,
    armed: Option<ArmedMeasurement>,
    probe: Option<Measurement>,
    /// Retains what the probe measures, and what a window measures in its place.
    recorder: Option<FlightRecorder>,
    /// Copies the symbols of the modules that any of them has sampled.
    pub copier: ModuleCopier,
}

impl Measurements {
    /// Keeps a new thread of the agent's out of the job's figures.
    pub fn exclude_thread(&self, tid: Tid) {
        if let Some(window) = &self.window {
            window.measurement.exclude_thread(tid);
        }
        if let Some(armed) = &self.armed {
            armed.exclude_thread(tid);
        }
        if let Some(probe) = &self.probe {
            probe.exclude_thread(tid);
        }
    }

    /// Returns the threads that the open window, the armed one or the probe cannot sample.
    pub fn unsampled(&self) -> Option<&UnsampledThreads> {
        let of_window = self.window.as_ref().and_then(|window| window.measurement.unsampled());
        let of_armed = self.armed.as_ref().and_then(ArmedMeasurement::unsampled);
        let of_probe = self.probe.as_ref().and_then(Measurement::unsampled);
        of_window.or(of_armed).or(of_probe)
    }

    pub fn set_armed(&mut self, armed: ArmedMeasurement) {
        self.armed = Some(armed);
    }

    pub fn hold_armed(&mut self) {
        if let Some(armed) = &mut self.armed {
            armed.hold();
        }
    }

    /// Returns whether the job still has the threads that were armed.
    pub fn refresh_armed(&mut self) -> bool {
        self.armed.as_mut().is_some_and(ArmedMeasurement::refresh)
    }

    pub fn disarm(&mut self) {
        self.armed = None;
    }

    /// Starts the armed measurement and creates its file. Returns the time at which it started. With `history_ns`,
    /// a flight recorder of that length retains the window.
    pub fn open_window(
        &mut self,
        order: &WindowOrder,
        at_ns: Option<u64>,
        is_late: bool,
        output: &Path,
        dump_settings: Option<DumpSettings>,
        history_ns: Option<u64>,
    ) -> io::Result<u64> {
        let armed = self.armed.take().expect("the state machine arms a window before it opens it");
        // The dump comes first, so that it is neither in the window's figures nor in the way of its end.
        let dump = dump_settings.and_then(|settings| armed.dump(settings));
        let measurement = armed.start(at_ns);
        let start_ns = measurement.start_ns();
        let recorder =
            history_ns.map(|length_ns| self.recorder.get_or_insert(FlightRecorder::new(length_ns)));
        self.window = Some(OpenWindow::open(measurement, order, output, is_late, dump, recorder)?);
        Ok(start_ns)
    }

    pub fn open_window_number(&self) -> Option<WindowNumber> {
        self.window.as_ref().map(|window| window.order.window)
    }

    /// Does the part of a window's start that was put off until after the answer.
    pub fn finish_window_start(&self) {
        if let Some(window) = &self.window {
            window.measurement.finish_start();
        }
    }

    /// Returns the watch of the open window or probe, if that measures a cgroup.
    pub fn cgroup_watch(&mut self) -> Option<&mut CgroupWatch> {
        match &mut self.window {
            Some(window) => window.measurement.cgroup_watch(),
            None => self.probe.as_mut()?.cgroup_watch(),
        }
    }

    /// Has the open window or probe go on with the processes that its cgroup has now.
    pub fn renew(&mut self, owner: &Owner<'_>, output: &Path) {
        if let Some(window) = self.window.take() {
            let (window, outcome) = window.renew(owner, output, &mut self.copier, self.recorder.as_mut());
            self.window = Some(window);
            if let Err(error) = outcome {
                note!(Warn, "cannot continue the window in a new file: {error}");
            }
        } else if let Some(recorder) = &mut self.recorder {
            self.probe = self.probe.take().map(|probe| recorder.renew(probe, owner));
        }
    }

    pub fn flush_window(&mut self) {
        if let Some(Err(error)) = self.window.as_mut().map(|window| window.flush(self.recorder.as_mut())) {
            note!(Debug, "cannot flush, and will try again: {error}");
        }
    }

    pub fn queue_module_copies(&mut self) {
        if let Some(window) = &mut self.window {
            window.queue_module_copies(&mut self.copier);
        }
    }

    /// Writes the window's file to its end. The first step of copying its modules comes before the answer,
    /// so that a script which goes on to move the recording finds the small ones there already.
    pub fn complete_window_file(&mut self, ending: Ending, caveat: Option<&str>) -> io::Result<()> {
        let Some(window) = &mut self.window else { return Ok(()) };
        let outcome = window.end(ending, caveat, self.recorder.as_mut());
        window.queue_module_copies(&mut self.copier);
        self.copier.step();
        outcome
    }

    /// Keeps the window's events open until [`Measurements::close_ended_window`].
    pub fn set_window_aside(&mut self) {
        self.ended_window = self.window.take();
        if let (Some(recorder), Some(window)) = (&mut self.recorder, &self.ended_window) {
            recorder.end_part(Some(&window.measurement));
        }
    }

    /// Ends the window at its last flush and sets it aside. Returns its number.
    pub fn abort_window(&mut self, why: &str) -> Option<WindowNumber> {
        let number = self.open_window_number();
        self.window.as_mut()?.abort(why.into());
        if let Some(recorder) = &mut self.recorder {
            recorder.end_part(None);
        }
        self.ended_window = self.window.take();
        number
    }

    pub fn discard_window(&mut self) {
        if let Some(window) = self.window.take() {
            if let Some(recorder) = &mut self.recorder {
                recorder.end_part(Some(&window.measurement));
            }
            window.discard();
        }
    }

    pub fn close_ended_window(&mut self) {
        self.ended_window = None;
    }

    /// A window that is dropped after a panic writes that panic to its file.
    pub fn drop_window_after_panic(&mut self) {
        self.window = None;
    }

    /// Starts the probe. A flight recorder whose last probe was suspended goes on with it.
    pub fn start_probe(
        &mut self,
        armed: ArmedMeasurement,
        history_ns: u64,
        conditions: &[ScheduledCondition],
    ) -> Result<(), MissingCounter> {
        let measurement = armed.start(None);
        measurement.finish_start();
        for condition in conditions {
            check_counters(condition, measurement.counters())?;
        }
        self.recorder.get_or_insert(FlightRecorder::new(history_ns)).begin_part(&measurement, Vec::new());
        self.probe = Some(measurement);
        Ok(())
    }

    pub fn checkpoint_probe(&mut self) {
        if let (Some(recorder), Some(probe)) = (&mut self.recorder, &mut self.probe) {
            recorder.checkpoint(probe);
        }
    }

    /// Returns whether the condition has held in the latest interval, and the length of that.
    pub fn test_condition(&self, condition: &Condition) -> (bool, u64) {
        let Some(history) = self.recorder.as_ref().and_then(FlightRecorder::tested_history) else {
            return (false, 0);
        };
        let comparison = condition.compare(&|name| history.latest(name));
        (comparison.is_some_and(|comparison| comparison.holds), history.latest_interval_ns())
    }

    /// Saves the flight recorder, up to now. As for a window, the first step of copying comes before the answer.
    pub fn save_snapshot(
        &mut self,
        snapshot: &Snapshot,
        clock: Option<ClockOffset>,
        output: &Path,
        dump_settings: DumpSettings,
    ) -> io::Result<()> {
        self.flush_window();
        self.checkpoint_probe();
        if let Some(recorder) = &self.recorder {
            let running = self.window.as_ref().map(|window| &window.measurement).or(self.probe.as_ref());
            recorder.save(running, snapshot, clock, output, &mut self.copier, dump_settings)?;
            self.copier.step();
        }
        Ok(())
    }

    /// Closes the probe's events, and keeps what the flight recorder holds.
    pub fn suspend_probe(&mut self) {
        self.checkpoint_probe();
        if let (Some(recorder), Some(probe)) = (&mut self.recorder, self.probe.take()) {
            recorder.end_part(Some(&probe));
        }
    }

    pub fn close_probe(&mut self) {
        self.probe = None;
        self.recorder = None;
    }
}

fn check_counters(
    ScheduledCondition { schedule_id, condition }: &ScheduledCondition,
    counters: &[Counter],
) -> Result<(), MissingCounter> {
    for name in condition.names() {
        let why = match counters.iter().find(|counter| counter.name == name).map(|counter| &counter.source) {
            _ if name == metric::SECONDS => continue,
            Some(Ok(_)) => continue,
            Some(Err(missing)) => &missing.why,
            None if metric::GPU_COUNTERS.contains(&name.as_str()) => {
                "the session reads no GPU's figures; `perftap doctor` says whether this node has any"
            }
            None => "a window of this kind does not have it; use another counter",
        };
        return Err(MissingCounter { schedule_id: *schedule_id, why: why.into(), name });
    }
    Ok(())
}

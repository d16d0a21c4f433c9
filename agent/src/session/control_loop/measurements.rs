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
use crate::record::measurement::{ArmedMeasurement, Owner};
use crate::record::window::OpenWindow;
use crate::record::writer::ModuleCopier;
use crate::runtime::diagnostics::note;
use crate::sources::dump::DumpSettings;

/// A condition needs a counter that cannot be measured. It would never fire, and nobody would know why.
#[derive(Debug, thiserror::Error)]
#[error("the condition needs {name}, but {why}")]
pub struct MissingCounter {
    name: String,
    why: String,
}

#[derive(Default)]
pub struct Measurements {
    window: Option<OpenWindow>,
    /// A window whose file is complete. Closing its events takes time, so that waits until after the answer.
    ended_window: Option<OpenWindow>,
    armed: Option<ArmedMeasurement>,
    probe: Option<FlightRecorder>,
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
            probe.measurement().exclude_thread(tid);
        }
    }

    /// Returns the threads that the open window, the armed one or the probe cannot sample.
    pub fn unsampled(&self) -> Option<&UnsampledThreads> {
        let of_window = self.window.as_ref().and_then(|window| window.measurement.unsampled());
        let of_armed = self.armed.as_ref().and_then(ArmedMeasurement::unsampled);
        let of_probe = self.probe.as_ref().and_then(|probe| probe.measurement().unsampled());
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

    /// Starts the armed measurement and creates its file. Returns the time at which it started.
    pub fn open_window(
        &mut self,
        order: &WindowOrder,
        at_ns: Option<u64>,
        is_late: bool,
        output: &Path,
        dump_settings: Option<DumpSettings>,
    ) -> io::Result<u64> {
        let armed = self.armed.take().expect("the state machine arms a window before it opens it");
        // The dump comes first, so that it is neither in the window's figures nor in the way of its end.
        let dump = dump_settings.and_then(|settings| armed.dump(settings));
        let measurement = armed.start(at_ns);
        let start_ns = measurement.start_ns();
        self.window = Some(OpenWindow::open(measurement, order, output, is_late, dump)?);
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
            let (window, outcome) = window.renew(owner, output, &mut self.copier);
            self.window = Some(window);
            if let Err(error) = outcome {
                note!(Warn, "cannot continue the window in a new file: {error}");
            }
        } else {
            self.probe = self.probe.take().map(|probe| probe.renew(owner));
        }
    }

    pub fn flush_window(&mut self) {
        if let Some(Err(error)) = self.window.as_mut().map(OpenWindow::flush) {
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
        let outcome = window.end(ending, caveat);
        window.queue_module_copies(&mut self.copier);
        self.copier.step();
        outcome
    }

    /// Keeps the window's events open until [`Measurements::close_ended_window`].
    pub fn set_window_aside(&mut self) {
        self.ended_window = self.window.take();
    }

    /// Ends the window at its last flush and sets it aside. Returns its number.
    pub fn abort_window(&mut self, why: &str) -> Option<WindowNumber> {
        let number = self.open_window_number();
        self.window.as_mut()?.abort(why.into());
        self.set_window_aside();
        number
    }

    pub fn discard_window(&mut self) {
        if let Some(window) = self.window.take() {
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

    pub fn start_probe(
        &mut self,
        armed: ArmedMeasurement,
        history_ns: u64,
        condition: Option<&Condition>,
    ) -> Result<(), MissingCounter> {
        let measurement = armed.start(None);
        measurement.finish_start();
        if let Some(condition) = condition {
            check_counters(condition, measurement.counters())?;
        }
        self.probe = Some(FlightRecorder::new(measurement, history_ns));
        Ok(())
    }

    pub fn checkpoint_probe(&mut self) {
        if let Some(probe) = &mut self.probe {
            probe.checkpoint();
        }
    }

    /// Returns whether the condition has held in the probe's latest interval.
    pub fn holds(&self, condition: &Condition) -> bool {
        let Some(probe) = &self.probe else { return false };
        condition.compare(&|name| probe.latest(name)).is_some_and(|comparison| comparison.holds)
    }

    pub fn latest_probe_interval_ns(&self) -> u64 {
        self.probe.as_ref().map_or(0, FlightRecorder::latest_interval_ns)
    }

    /// Saves the probe's history. As for a window, the first step of copying comes before the answer.
    pub fn save_snapshot(
        &mut self,
        snapshot: &Snapshot,
        clock: Option<ClockOffset>,
        output: &Path,
        dump_settings: DumpSettings,
    ) -> io::Result<()> {
        if let Some(probe) = &mut self.probe {
            probe.save(snapshot, clock, output, &mut self.copier, dump_settings)?;
            self.copier.step();
        }
        Ok(())
    }

    pub fn close_probe(&mut self) {
        self.probe = None;
    }
}

fn check_counters(condition: &Condition, counters: &[Counter]) -> Result<(), MissingCounter> {
    for name in condition.names() {
        let why = match counters.iter().find(|counter| counter.name == name).map(|counter| &counter.source) {
            _ if name == metric::SECONDS => continue,
            Some(Ok(_)) => continue,
            Some(Err(missing)) => &missing.why,
            None => "a window of this kind does not have it; use another counter",
        };
        return Err(MissingCounter { why: why.into(), name });
    }
    Ok(())
}

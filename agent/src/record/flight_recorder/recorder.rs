//! Runs a measurement into memory, and saves its latest stretch as a window on demand.

use std::io;
use std::path::Path;

use perftap_common::control::Snapshot;
use perftap_common::recording::frame::{Begin, ClockOffset, Ending, Frame};

use super::History;
use crate::record::measurement::Measurement;
use crate::record::writer::{Copier, Output};

pub struct FlightRecorder {
    measurement: Measurement,
    history: History,
}

impl FlightRecorder {
    pub fn new(measurement: Measurement, length_ns: u64) -> Self {
        Self { history: History::new(&measurement.begin, length_ns), measurement }
    }

    pub fn measurement(&self) -> &Measurement {
        &self.measurement
    }

    pub fn checkpoint(&mut self) {
        let is_crowded = self.history.is_crowded();
        let frames = self.measurement.checkpoint_and(false, |collector| collector.forget_past(is_crowded));
        self.history.push(frames, is_crowded);
    }

    pub fn latest(&self, name: &str) -> Option<f64> {
        self.history.latest(name)
    }

    pub fn latest_interval_ns(&self) -> u64 {
        self.history.latest_interval_ns()
    }

    pub fn save(
        &mut self,
        snapshot: &Snapshot,
        clock: Option<ClockOffset>,
        directory: &Path,
        copier: &mut Copier,
    ) -> io::Result<()> {
        self.checkpoint();
        let (skipped_ns, stretch) = self.history.replay();
        let begin = Begin {
            window: snapshot.window,
            label: snapshot.label.clone(),
            start_unix_ns: self.measurement.begin.start_unix_ns + skipped_ns,
            counters: self.history.counters.clone(),
            ..self.measurement.begin.clone()
        };
        let mut output = Output::create(directory, snapshot.window, &begin.host, begin.process.pid)?;
        let mut frames = self.measurement.heading(begin, clock, snapshot.cause.clone());
        frames.extend(stretch);
        frames.extend(self.measurement.caveats());
        frames.push(Frame::End(Ending::Stopped));
        output.append(&frames)?;
        copier.add(&mut output, |module| self.measurement.with_collector(|c| c.code()?.file(module)));
        Ok(())
    }
}

//! Runs a measurement into memory, and saves what is retained as a window file on demand.

use std::io;
use std::path::Path;

use perftap_common::control::Snapshot;
use perftap_common::recording::frame::{ClockOffset, Ending, Frame};

use super::history::History;
use crate::record::measurement::Measurement;
use crate::record::writer::{ModuleCopier, WindowFileWriter};
use crate::sources::source::CheckpointKind;

pub struct FlightRecorder {
    measurement: Measurement,
    history: History,
}

impl FlightRecorder {
    /// Retains the latest `length_ns` of a measurement. With 0 it retains only the last checkpoint, which
    /// is enough to test a trigger's condition.
    pub fn new(measurement: Measurement, length_ns: u64) -> Self {
        Self { history: History::new(measurement.counters().to_vec(), length_ns), measurement }
    }

    pub fn measurement(&self) -> &Measurement {
        &self.measurement
    }

    /// Retains a new checkpoint, and lets old ones expire.
    pub fn checkpoint(&mut self) {
        let ends_tables = self.history.are_tables_full();
        let frames = self.measurement.checkpoint(CheckpointKind::Retained { ends_tables });
        self.history.push(frames, ends_tables);
    }

    /// Returns a counter's growth per second between the last two checkpoints, or for memory what is
    /// held now.
    pub fn latest(&self, name: &str) -> Option<f64> {
        self.history.latest(name)
    }

    /// Returns the time between the last two checkpoints.
    pub fn latest_interval_ns(&self) -> u64 {
        self.history.latest_interval_ns()
    }

    /// Writes all that is retained, up to now, as a window file in the recording `directory`, and gives
    /// `copier` its modules. The measurement goes on.
    pub fn save(
        &mut self,
        snapshot: &Snapshot,
        clock: Option<ClockOffset>,
        directory: &Path,
        copier: &mut ModuleCopier,
    ) -> io::Result<()> {
        self.checkpoint();
        let replayed = self.history.replay();
        let mut begin = self.measurement.begin(snapshot.window, snapshot.label.clone());
        begin.start_unix_ns += replayed.skipped_ns;
        begin.counters = self.history.counters().to_vec();
        let mut file = WindowFileWriter::create(directory, snapshot.window, &begin.host, begin.process.pid)?;
        let mut frames = self.measurement.heading(begin, clock, snapshot.cause.clone());
        frames.extend(replayed.frames);
        frames.extend(self.measurement.final_caveats());
        frames.push(Frame::End(Ending::Stopped));
        file.append(&frames)?;
        copier.queue_new_modules(&mut file, |module| self.measurement.module_file(module));
        Ok(())
    }
}

//! An open window: a measurement, and the window file that its frames are appended to.

use std::io;
use std::path::Path;

use perftap_common::control::WindowOrder;
use perftap_common::recording::frame::{Begin, Ending, Frame};

use super::measurement::Measurement;
use super::writer::{ModuleCopier, WindowFileWriter};
use crate::runtime::panics;
use crate::sources::source::CheckpointKind;

pub struct OpenWindow {
    pub order: WindowOrder,
    pub measurement: Measurement,
    file: WindowFileWriter,
    /// Whether the file has its final ending, so that nothing more may be appended.
    is_closed: bool,
}

impl OpenWindow {
    /// Creates the window file in the recording `directory`. After a failure no file is left.
    pub fn open(
        measurement: Measurement,
        order: &WindowOrder,
        directory: &Path,
        joined_late: bool,
    ) -> io::Result<Self> {
        let begin = Begin { joined_late, ..measurement.begin(order.window, order.label.clone()) };
        let mut file = WindowFileWriter::create(directory, order.window, &begin.host, begin.process.pid)?;
        let mut frames = measurement.heading(begin, order.clock, order.cause.clone());
        frames.extend(measurement.take_pending_frames());
        if let Err(error) = file.append(&frames) {
            file.discard();
            return Err(error);
        }
        Ok(Self { order: order.clone(), measurement, file, is_closed: false })
    }

    /// Appends a checkpoint.
    pub fn flush(&mut self) -> io::Result<()> {
        self.file.append(&self.measurement.checkpoint(CheckpointKind::Flush))
    }

    /// Gives `copier` the modules that have been sampled for the first time since the last call.
    pub fn queue_module_copies(&mut self, copier: &mut ModuleCopier) {
        copier.queue_new_modules(&mut self.file, |module| self.measurement.module_file(module));
    }

    /// Completes the file as of now. The events stay open until the window is dropped, so that the slow
    /// work of closing them can wait until the controller has its answer.
    pub fn end(&mut self, ending: Ending, caveat: Option<&str>) -> io::Result<()> {
        let mut frames = self.measurement.checkpoint(CheckpointKind::Last);
        frames.extend(self.measurement.final_caveats());
        // If another thread has panicked, the frames lack whatever it was working on.
        if panics::first().is_some() {
            return Err(io::Error::other("the agent has panicked"));
        }
        frames.extend(caveat.map(|text| Frame::Caveat(text.into())));
        frames.push(Frame::End(ending));
        self.is_closed = ending != Ending::Suspended;
        if self.is_closed {
            // Another session may ask for these CPUs as soon as the controller has its answer.
            self.measurement.release_cpus();
        }
        let restored = self.file.restore();
        let appended = self.file.append(&frames);
        restored.and(appended)
    }

    /// Ends the window at its last flush, without touching a measurement that may be stuck or broken.
    pub fn abort(&mut self, why: String) {
        self.is_closed = true;
        // The caller reports the cause elsewhere too, and that matters more than a failure to write it here.
        let _ = self.file.append(&[Frame::Caveat(why), Frame::End(Ending::Aborted)]);
    }

    /// Removes the file of a window that has been cancelled.
    pub fn discard(self) {
        self.file.discard();
    }
}

impl Drop for OpenWindow {
    /// Writes a panic into the file. A panic may unwind past the window, so only this place can always
    /// do that.
    fn drop(&mut self) {
        let unwinding = || std::thread::panicking().then(|| "the agent panicked".into());
        if !self.is_closed
            && let Some(panic) = panics::first().or_else(unwinding)
        {
            self.abort(format!("{panic}; please report that"));
        }
    }
}

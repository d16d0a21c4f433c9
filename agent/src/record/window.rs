//! An open window: a measurement, and the window file that its frames are appended to.
//!
//! The methods that take a flight recorder give it the same frames, once they are written.

use std::io;
use std::path::Path;

use perftap_common::control::WindowOrder;
use perftap_common::recording::frame::{Ending, Frame};

use super::flight_recorder::FlightRecorder;
use super::measurement::{Heading, Measurement, Owner};
use super::renewal::{self, Renewed};
use super::writer::{ModuleCopier, WindowFileWriter};
use crate::runtime::panics;
use crate::sources::source::CheckpointKind;

pub struct OpenWindow {
    pub order: WindowOrder,
    /// This comes before the measurement, so that it is dropped first.
    file: OpenFile,
    pub measurement: Measurement,
}

/// The file that a window is being written to.
struct OpenFile {
    writer: WindowFileWriter,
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
        dump: Option<Frame>,
        recorder: Option<&mut FlightRecorder>,
    ) -> io::Result<Self> {
        let heading = measurement.heading(order.window, order.label.clone());
        let mut file = create_file(&heading, directory)?;
        let mut frames = first_frames(&measurement, heading, joined_late, order);
        frames.extend(dump);
        if let Err(error) = file.append(&frames) {
            file.discard();
            return Err(error);
        }
        if let Some(recorder) = recorder {
            recorder.begin_part(&measurement, frames);
        }
        Ok(Self { order: order.clone(), measurement, file: OpenFile { writer: file, is_closed: false } })
    }

    /// Continues the window in a new file, with a new measurement of the processes that the cgroup has now.
    /// The window stays as it is if that file cannot be created.
    pub fn renew(
        self,
        owner: &Owner<'_>,
        directory: &Path,
        copier: &mut ModuleCopier,
        mut recorder: Option<&mut FlightRecorder>,
    ) -> (Self, io::Result<()>) {
        let Some(armed) = renewal::arm(&self.measurement, owner) else { return (self, Ok(())) };
        let mut writer = match create_file(&self.measurement.heading(self.order.window, None), directory) {
            Ok(writer) => writer,
            Err(error) => return (self, Err(error)),
        };
        let Self { order, file: mut old_file, measurement } = self;
        let mut outcome = Ok(());
        let retire = |old: &Measurement, mut frames: Vec<Frame>| {
            let checkpoint_length = frames.len();
            frames.extend(old.lasting_caveats());
            frames.push(Frame::End(Ending::Suspended));
            outcome = old_file.writer.append(&frames);
            copier.queue_new_modules(&mut old_file.writer, |module| old.module_file(module));
            if let Some(recorder) = &mut recorder {
                frames.truncate(checkpoint_length);
                recorder.retain(frames);
                recorder.end_part(Some(old));
            }
        };
        let Renewed { measurement, old } =
            renewal::switch(measurement, armed, owner, CheckpointKind::Last, retire);
        let frames =
            first_frames(&measurement, measurement.heading(order.window, order.label.clone()), true, &order);
        // What cannot be written now is tried again at the next flush.
        let appended = writer.append(&frames);
        if let Some(recorder) = recorder {
            recorder.begin_part(&measurement, frames);
        }
        drop(old);
        (Self { order, measurement, file: OpenFile { writer, is_closed: false } }, outcome.and(appended))
    }

    /// Appends a checkpoint.
    pub fn flush(&mut self, recorder: Option<&mut FlightRecorder>) -> io::Result<()> {
        let frames = self.measurement.checkpoint(CheckpointKind::Flush);
        let appended = self.file.writer.append(&frames);
        if let Some(recorder) = recorder {
            recorder.retain(frames);
        }
        appended
    }

    /// Gives `copier` the modules that have been sampled for the first time since the last call.
    pub fn queue_module_copies(&mut self, copier: &mut ModuleCopier) {
        copier.queue_new_modules(&mut self.file.writer, |module| self.measurement.module_file(module));
    }

    /// Completes the file as of now. The events stay open until the window is dropped, so that the slow
    /// work of closing them can wait until the controller has its answer.
    pub fn end(
        &mut self,
        ending: Ending,
        caveat: Option<&str>,
        recorder: Option<&mut FlightRecorder>,
    ) -> io::Result<()> {
        if ending == Ending::JobEnded {
            self.measurement.announce_exit();
        }
        let mut frames = self.measurement.checkpoint(CheckpointKind::Last);
        let checkpoint_length = frames.len();
        frames.extend(self.measurement.final_caveats());
        // If another thread has panicked, the frames lack whatever it was working on.
        if panics::first().is_some() {
            return Err(io::Error::other("the agent has panicked"));
        }
        frames.extend(caveat.map(|text| Frame::Caveat(text.into())));
        frames.push(Frame::End(ending));
        self.file.is_closed = ending != Ending::Suspended;
        if self.file.is_closed {
            // Another session may ask for these CPUs as soon as the controller has its answer.
            self.measurement.release_cpus();
        }
        let restored = self.file.writer.restore();
        let appended = self.file.writer.append(&frames);
        if let Some(recorder) = recorder {
            frames.truncate(checkpoint_length);
            recorder.retain(frames);
        }
        restored.and(appended)
    }

    /// Ends the window at its last flush, without touching a measurement that may be stuck or broken.
    pub fn abort(&mut self, why: String) {
        self.file.abort(why);
    }

    /// Removes the file of a window that has been cancelled.
    pub fn discard(self) {
        self.file.writer.discard();
    }
}

fn create_file(Heading { begin, .. }: &Heading, directory: &Path) -> io::Result<WindowFileWriter> {
    WindowFileWriter::create(directory, begin.window, &begin.host, begin.process.pid)
}

fn first_frames(
    measurement: &Measurement,
    mut heading: Heading,
    joined_late: bool,
    order: &WindowOrder,
) -> Vec<Frame> {
    heading.begin.joined_late = joined_late;
    let mut frames = heading.into_frames(order.clock, order.cause.clone());
    frames.extend(measurement.take_pending_frames());
    frames
}

impl OpenFile {
    fn abort(&mut self, why: String) {
        self.is_closed = true;
        // The caller reports the cause elsewhere too, and that matters more than a failure to write it here.
        let _ = self.writer.append(&[Frame::Caveat(why), Frame::End(Ending::Aborted)]);
    }
}

impl Drop for OpenFile {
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

//! An open window: a measurement, and the file that it goes to.

use std::io;
use std::path::Path;

use perftap_common::control::Order;
use perftap_common::recording::frame::{Begin, Ending, Frame};

use super::measurement::Measurement;
use super::writer::Output;
use crate::runtime::panics;
use crate::sources::cpu::Collector;

pub struct Window {
    pub order: Order,
    pub measurement: Measurement,
    pub output: Output,
    is_closed: bool,
}

impl Window {
    pub fn open(
        measurement: Measurement,
        order: &Order,
        directory: &Path,
        joined_late: bool,
    ) -> io::Result<Self> {
        let begin = Begin {
            window: order.window,
            label: order.label.clone(),
            joined_late,
            ..measurement.begin.clone()
        };
        let mut output = Output::create(directory, order.window, &begin.host, begin.process.pid)?;
        let mut frames = measurement.heading(begin, order.clock, order.cause.clone());
        frames.extend(measurement.with_collector(Collector::take_news));
        output.append(&frames).inspect_err(|_| output.discard())?;
        Ok(Self { order: order.clone(), measurement, output, is_closed: false })
    }

    pub fn queue_module_copies(&mut self, copier: &mut super::writer::Copier) {
        copier.add(&mut self.output, |module| self.measurement.with_collector(|c| c.code()?.file(module)));
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.append(&self.measurement.checkpoint(false))
    }

    /// Makes the file whole as of now. The events stay open until the window is dropped, which can
    /// then wait until the controller has its answer.
    pub fn end(&mut self, ending: Ending, caveat: Option<&str>) -> io::Result<()> {
        let mut frames = self.measurement.checkpoint(true);
        // What another thread has lost in a panic is missing from these frames.
        if panics::first().is_some() {
            return Err(io::Error::other("the agent has panicked"));
        }
        self.is_closed = ending != Ending::Suspended;
        frames.extend(caveat.map(|text| Frame::Caveat(text.into())));
        frames.push(Frame::End(ending));
        if ending != Ending::Suspended {
            // Before the answer, upon which another session may want these CPUs.
            self.measurement.release_cpus();
        }
        self.output.restore().and(self.output.append(&frames))
    }

    /// Ends the window at its last flush, without touching a measurement that may be stuck or broken.
    pub fn abort(&mut self, why: String) {
        self.is_closed = true;
        // The caller reports the cause elsewhere too, which matters more than a failure to write it here.
        let _ = self.output.append(&[Frame::Caveat(why), Frame::End(Ending::Aborted)]);
    }

    pub fn discard(self) {
        self.output.discard();
    }
}

impl Drop for Window {
    /// A panic may unwind past the window, so this is the one place that can always tell of it.
    fn drop(&mut self) {
        let unwinding = || std::thread::panicking().then(|| "the agent panicked".into());
        if let Some(panic) = panics::first().or_else(unwinding).filter(|_| !self.is_closed) {
            self.abort(format!("{panic}; please report that"));
        }
    }
}

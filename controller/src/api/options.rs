//! What a window measures.

use std::time::Duration;

use perftap_common::{control, spec};

use crate::session::libpfm;
use crate::session::options::{MeasureOptions, ScheduleOptions, StartOptions};
use crate::support::failure::Failure;

/// What one window measures, where that differs from its session's settings.
///
/// The options are checked when they are used, and a mistake is an [`Error::Usage`](crate::Error::Usage).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    label: Option<String>,
    duration: Option<Duration>,
    sample_event: Option<String>,
    measure: MeasureOptions,
}

impl Options {
    /// Returns options that leave the session's settings as they are.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the window a name.
    pub fn label(mut self, label: &str) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Has the agents close the window after this long, as `--for` does.
    pub fn duration(mut self, duration: Duration) -> Self {
        self.duration = Some(duration);
        self
    }

    /// Adds events to count, written as for `-e`.
    pub fn events(mut self, events: &str) -> Self {
        self.measure.events.push(events.into());
        self
    }

    /// Adds a metric to derive, written as for `--metric`.
    pub fn metric(mut self, definition: &str) -> Self {
        self.measure.metrics.push(definition.into());
        self
    }

    /// Sets the number of samples a second. With 0, the window has only counters.
    pub fn frequency(mut self, hertz: u64) -> Self {
        self.measure.frequency = Some(hertz);
        self.measure.period = None;
        self
    }

    /// Takes a sample after every so many events, instead of at a frequency.
    pub fn period(mut self, events: u64) -> Self {
        self.measure.period = Some(events);
        self
    }

    /// Also measures how long each thread is blocked or waits for a CPU.
    pub fn off_cpu(mut self) -> Self {
        self.measure.off_cpu = true;
        self
    }

    /// Sets the event to sample on.
    pub fn sample_event(mut self, event: &str) -> Self {
        self.sample_event = Some(event.into());
        self
    }

    /// Checks what the command line's parser would check, and returns the options of a start on `schedule`.
    pub(super) fn to_start(&self, schedule: ScheduleOptions) -> Result<StartOptions, Failure> {
        let mut measure = self.measure.clone();
        if let Some(hertz) = measure.frequency {
            spec::parse_hertz(&hertz.to_string()).map_err(Failure::usage)?;
        }
        if let Some(period) = measure.period {
            spec::parse_period(&period.to_string()).map_err(Failure::usage)?;
        }
        if let Some(event) = &self.sample_event {
            measure.sample_event = Some(libpfm::catalog().parse_event(event).map_err(Failure::usage)?);
        }
        let label = self.label.as_deref().map(control::validate_label).transpose().map_err(Failure::usage)?;
        let schedule = ScheduleOptions { label, duration: self.duration, ..schedule };
        schedule.check()?;
        Ok(StartOptions { measure, schedule })
    }
}

//! Weighs the samples of a window whose files were sampled at different rates, as when only some run Python.
//!
//! Every sample of a clock weighs 1 as long as all stand for the same time. Otherwise each weighs its file's
//! period in nanoseconds, so that shares of the weight are still shares of the CPU time.

use std::collections::BTreeSet;

use perftap_common::recording::frame::Sampling;
use perftap_common::recording::window_file::WindowFile;
use perftap_common::spec::Rate;

/// The rates of those files of a window that have samples.
#[derive(Clone, Default)]
pub struct SampleRates {
    pub hertz: BTreeSet<u64>,
    /// The distinct results of [`period_ns`].
    periods_ns: BTreeSet<u64>,
}

impl SampleRates {
    /// Adds the rate of a file that still has all of its samples.
    pub fn add_file(&mut self, file: &WindowFile) {
        if file.profile.samples.is_empty() {
            return;
        }
        self.periods_ns.insert(period_ns(file));
        if let Some(Sampling { rate: Rate::Hertz(hertz), .. }) = file.begin.sampling {
            self.hertz.insert(hertz);
        }
    }

    /// Returns the period that all files have, or `None` if they differ and weights are nanoseconds.
    pub fn common_period_ns(&self) -> Option<u64> {
        (self.periods_ns.len() < 2).then(|| self.periods_ns.first().copied().unwrap_or(1))
    }

    /// Returns the factor that turns the weights in a file into those of its window.
    pub fn scale_of(&self, file: &WindowFile) -> u64 {
        if self.common_period_ns().is_some() { 1 } else { period_ns(file) }
    }
}

/// Returns the time between the file's samples, if it samples a clock by frequency. It returns 1 for any other
/// file, whose samples have weights of their own or a period that the user has set for all files.
pub fn period_ns(file: &WindowFile) -> u64 {
    match &file.begin.sampling {
        Some(Sampling { event, rate: Rate::Hertz(hertz), .. }) if is_clock(event) => {
            (1_000_000_000 / (*hertz).max(1)).max(1)
        }
        _ => 1,
    }
}

/// Returns the CPU time that each of the file's samples stands for, if it has sampled a clock.
pub fn cpu_ns_per_sample(file: &WindowFile) -> Option<u64> {
    let sampling = file
        .begin
        .sampling
        .as_ref()
        .filter(|sampling| sampling.source.is_ok() && is_clock(&sampling.event))?;
    Some(if let Rate::Period(period_ns) = sampling.rate { period_ns } else { period_ns(file) })
}

pub fn is_clock(event: &str) -> bool {
    matches!(event.split(':').next(), Some("cpu-clock" | "task-clock"))
}

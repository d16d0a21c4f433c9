//! Counts of samples that say why they are absent, so that "not sampled" is never shown as 0.

use perftap_common::recording::frame::{Missing, Source};
use perftap_common::spec::Rate;

use crate::recording::rates;

/// A number of samples, or the reason why no number should be shown.
pub type SampleCount = Result<u64, NoSamples>;

/// Why something has no samples, although it may not have been idle.
#[derive(Clone, Debug, PartialEq)]
pub enum NoSamples {
    /// Its agent was not asked for samples.
    Off,
    /// Its agent could not take any.
    Failed(Missing),
    /// It has samples, but the filter selected none of them.
    Filtered,
}

/// What a window was sampled on.
pub struct WindowSampling {
    pub event: String,
    /// The highest rate of the files that have samples.
    pub rate: Rate,
    /// The frequencies of those files in ascending order, if they differ. Otherwise this is empty.
    pub mixed_hertz: Vec<u64>,
    /// The source of the agent that could sample least.
    pub source: Result<Source, Missing>,
}

impl WindowSampling {
    /// Returns the CPU time that a sample at the highest rate stands for, if the sampled event is a clock.
    pub fn cpu_ns_per_sample(&self) -> Option<u64> {
        rates::is_clock(&self.event).then(|| match self.rate {
            Rate::Period(period) => period,
            Rate::Hertz(hertz) => 1_000_000_000 / hertz.max(1),
        })
    }

    /// Returns the CPU time that a weight of 1 stands for, if the sampled event is a clock.
    pub fn cpu_ns_per_weight(&self) -> Option<u64> {
        self.cpu_ns_per_sample().map(|cpu_ns| if self.mixed_hertz.is_empty() { cpu_ns } else { 1 })
    }

    /// Returns the frequencies in words, as in `249 and 999 Hz`, if they differ.
    pub fn describe_mixed_rates(&self) -> Option<String> {
        match self.mixed_hertz[..] {
            [low, high] => Some(format!("{low} and {high} Hz")),
            [low, .., high] => Some(format!("{low} to {high} Hz")),
            _ => None,
        }
    }
}

impl NoSamples {
    /// Returns why there are no samples, given their source, which is `None` if none were asked for.
    pub fn of_source(source: Option<&Result<Source, Missing>>) -> Option<Self> {
        match source {
            None => Some(Self::Off),
            Some(Err(missing)) => Some(Self::Failed(missing.clone())),
            Some(Ok(_)) => None,
        }
    }
}

/// Returns the count to show for something that has `all` samples, of which the filter has `selected` some.
pub fn sample_count(selected: u64, all: u64, unsampled: Option<&NoSamples>) -> SampleCount {
    match unsampled {
        Some(reason) if all == 0 => Err(reason.clone()),
        _ if selected == 0 && all > 0 => Err(NoSamples::Filtered),
        _ => Ok(selected),
    }
}

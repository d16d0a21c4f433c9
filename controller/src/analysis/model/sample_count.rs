//! Counts of samples that say why they are absent, so that "not sampled" is never shown as 0.

use perftap_common::recording::frame::{Missing, Source};
use perftap_common::spec::Rate;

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
    pub rate: Rate,
    /// The source of the agent that could sample least.
    pub source: Result<Source, Missing>,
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

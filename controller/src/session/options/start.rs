//! Everything that a start asks for.

use perftap_common::control::StartRequest;
use perftap_common::spec::Spec;

use super::measure::MeasureOptions;
use super::schedule::ScheduleOptions;
use crate::support::failure::Failure;

/// What to measure, and when.
#[derive(Clone, Debug, Default)]
pub struct StartOptions {
    pub measure: MeasureOptions,
    pub schedule: ScheduleOptions,
}

impl StartOptions {
    /// Checks the options, and returns the request for a session on this node whose settings are `defaults`.
    pub fn request(&self, defaults: &Spec) -> Result<StartRequest, Failure> {
        self.schedule.request(defaults, self.measure.changes(defaults)?, 0)
    }
}

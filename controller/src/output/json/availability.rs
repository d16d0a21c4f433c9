//! The values of `status` and `samples_status`, which say whether a figure was measured.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::analysis::{Missing, MissingStatus, NoSamples, SampleCount};

/// Whether a count exists, and if it does not, the kind of reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Availability {
    Ok,
    /// The event was multiplexed, so its value is an estimate.
    Scaled,
    /// Nothing of the kind was asked for.
    Off,
    /// There were samples, but the filter chose none of them.
    Filtered,
    NotCounted,
    Unsupported,
    Denied,
}

impl Availability {
    pub fn of_missing(missing: &Missing) -> Self {
        Self::of_status(missing.status)
    }

    pub fn of_status(status: MissingStatus) -> Self {
        match status {
            MissingStatus::NotCounted => Self::NotCounted,
            MissingStatus::Unsupported => Self::Unsupported,
            MissingStatus::Denied => Self::Denied,
        }
    }

    pub fn of_samples(samples: &SampleCount) -> Self {
        match samples {
            Ok(_) => Self::Ok,
            Err(NoSamples::Off) => Self::Off,
            Err(NoSamples::Failed(missing)) => Self::of_missing(missing),
            Err(NoSamples::Filtered) => Self::Filtered,
        }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Scaled => "scaled",
            Self::Off => "off",
            Self::Filtered => "filtered",
            Self::NotCounted => "not-counted",
            Self::Unsupported => "unsupported",
            Self::Denied => "denied",
        }
    }
}

impl fmt::Display for Availability {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl Serialize for Availability {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// Returns `STATUS: WHY`, for a format that has only one text field for both.
pub fn describe_missing(missing: &Missing) -> String {
    format!("{}: {}", Availability::of_missing(missing), missing.why)
}

/// Returns the `samples` field of a process, a thread or a region, which is null where there is no count.
/// Scripts rely on 0 in a window that has no samples at all, whose own status says why.
pub fn samples_field(samples: SampleCount, window_has_samples: bool) -> Option<u64> {
    if window_has_samples { samples.ok() } else { Some(0) }
}

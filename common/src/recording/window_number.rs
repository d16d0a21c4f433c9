//! The number that identifies a window within its recording.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A window's position in its recording, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WindowNumber(pub u32);

impl fmt::Display for WindowNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

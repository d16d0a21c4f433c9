//! The outcome of a start, by which a client later ends or undoes that start.

use super::error::{Error, Result};
use super::protocol::schedule::ScheduleKind;
use super::protocol::state::WindowOrder;
use crate::recording::WindowNumber;

pub struct Started {
    /// This is `None` if the start waits for a time or a trigger.
    pub order: Option<WindowOrder>,
    /// The id of the order or the schedule.
    pub id: u64,
    /// The kind of the schedule, if the start has set one.
    pub(super) kind: Option<ScheduleKind>,
    /// This is false if the session had that order or schedule already.
    pub is_new: bool,
    /// For a schedule, the last window that was on disk before it.
    pub previous_window: Option<WindowNumber>,
}

impl Started {
    /// Fails if the session had the order or schedule already.
    pub fn require_new(self) -> Result<Self> {
        if self.is_new {
            return Ok(self);
        }
        let message = match &self.order {
            // A `stop` would also cancel the schedule that may have opened it.
            Some(WindowOrder { window, duration_ns: Some(_), .. }) => {
                format!(
                    "window {window} is open already; try again once it has closed by itself, \
                     or end it and any schedule with `perftap stop`"
                )
            }
            Some(order) => {
                format!("window {} is open already; close it with `perftap stop` first", order.window)
            }
            None => "a start is pending already; cancel it with `perftap stop` first".into(),
        };
        Err(Error::Declined(message))
    }
}

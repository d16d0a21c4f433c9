//! Triggers: the events in a job that can fire a schedule.
//!
//! Every `match` on a [`Trigger`] names all its variants, so a new one does not compile until it is
//! encoded and described here, and watched by the agent's `ScheduleMachine`.
#![deny(clippy::wildcard_enum_match_arm)]

use serde::{Deserialize, Serialize};

use crate::condition::Condition;

/// An event that each agent watches for in its own processes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "EncodedTrigger", from = "EncodedTrigger")]
pub enum Trigger {
    /// A condition on counters has held for long enough (`--when`).
    Condition(Condition),
    /// A region has been entered this many times (`--at-region`).
    Region { name: String, entries: u64 },
}

impl Trigger {
    /// Returns the words that follow "a window" while the trigger is pending, as in `perftap status`.
    pub fn describe_pending(&self) -> String {
        match self {
            Self::Condition(condition) => format!("when {condition}"),
            Self::Region { name, entries } => format!("at entry {entries} of region {name}"),
        }
    }

    /// Returns the cause that a window records when the trigger has fired in `process`.
    pub fn describe_cause(&self, process: &str) -> String {
        match self {
            Self::Condition(condition) => format!("{condition}, in {process}"),
            Self::Region { name, entries } => format!("entry {entries} of region {name}, in {process}"),
        }
    }
}

/// A trigger as the board holds it: the index of its variant, and then its fields in order.
///
/// Jobs outlive upgrades, so these variants never change or move. An agent that meets an index which
/// it does not know takes the board for damaged. A new variant therefore needs a new protocol version,
/// or a way for the controller to tell that all the session's agents know it.
#[derive(Serialize, Deserialize)]
enum EncodedTrigger {
    Condition(Condition),
    Region { name: String, entries: u64 },
}

impl From<Trigger> for EncodedTrigger {
    fn from(trigger: Trigger) -> Self {
        match trigger {
            Trigger::Condition(condition) => Self::Condition(condition),
            Trigger::Region { name, entries } => Self::Region { name, entries },
        }
    }
}

impl From<EncodedTrigger> for Trigger {
    fn from(encoded: EncodedTrigger) -> Self {
        match encoded {
            EncodedTrigger::Condition(condition) => Self::Condition(condition),
            EncodedTrigger::Region { name, entries } => Self::Region { name, entries },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formula::Formula;

    #[test]
    fn every_trigger_has_the_bytes_that_released_agents_read() {
        let condition = Condition::parse("x < 1", &mut |name| Ok(Formula::Name(name.into()))).unwrap();
        for trigger in [Trigger::Condition(condition), Trigger::Region { name: "step".into(), entries: 300 }]
        {
            let released: &[u8] = match trigger {
                Trigger::Condition(_) => b"\x00\x05x < 1\x01x\x011\x01\x00\x00",
                Trigger::Region { .. } => b"\x01\x04step\xac\x02",
            };
            assert_eq!(postcard::to_stdvec(&trigger).unwrap(), released);
            assert_eq!(postcard::from_bytes::<Trigger>(released).unwrap(), trigger);
        }
    }
}

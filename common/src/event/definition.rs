//! An event as a user has asked for it: its name, its code, its privilege level and its group.

use serde::{Deserialize, Serialize};

use super::code::EventCode;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// The name that reports use.
    pub name: String,
    pub code: EventCode,
    pub level: Level,
    /// The number of the event's `{group}` within its list. A group's events are on the PMU at the same
    /// times.
    pub group: Option<u8>,
}

impl Event {
    /// Returns a spelling that parses back to this event without any table, sysfs or libpfm.
    fn spelling(&self) -> String {
        let EventCode { kind, config, config1, config2, breakpoint_access } = self.code;
        let (name, level) = (&self.name, self.level.modifier());
        format!(
            "{kind}/config={config},config1={config1},config2={config2},bp_type={breakpoint_access},name='{name}'/{level}"
        )
    }
}

/// Spells sets of events so that [`parse_sets`](super::parse_sets) gives them back.
pub fn spell(sets: &[Vec<Event>]) -> String {
    let spell_group = |events: &[Event]| {
        let members = events.iter().map(Event::spelling).collect::<Vec<_>>().join(",");
        if events[0].group.is_some() { format!("{{{members}}}") } else { members }
    };
    let spell_set = |set: &Vec<Event>| {
        set.chunk_by(|a, b| a.group == b.group).map(spell_group).collect::<Vec<_>>().join(",")
    };
    sets.iter().map(spell_set).collect::<Vec<_>>().join(";")
}

/// Appends each of `more` unless `events` has one of the same name.
pub(crate) fn add_missing(events: &mut Vec<Event>, more: impl IntoIterator<Item = Event>) {
    for event in more {
        if events.iter().all(|other| other.name != event.name) {
            events.push(event);
        }
    }
}

/// The privilege levels in which an event is counted, as perf's `:u` and `:k` modifiers choose them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Level {
    /// There is no modifier. The event counts in user mode, and in the kernel too if this user may see it.
    Permitted,
    User,
    Kernel,
    Both,
}

impl Level {
    /// Parses a modifier without its colon.
    pub(super) fn from_modifier(modifier: &str) -> Option<Self> {
        match modifier.to_ascii_lowercase().as_str() {
            "" => Some(Self::Permitted),
            "u" => Some(Self::User),
            "k" => Some(Self::Kernel),
            "uk" | "ku" => Some(Self::Both),
            _ => None,
        }
    }

    pub(super) fn modifier(self) -> &'static str {
        match self {
            Self::Permitted => "",
            Self::User => "u",
            Self::Kernel => "k",
            Self::Both => "uk",
        }
    }

    /// Returns the level of a group's member. As in perf, the group's modifier adds to the member's own.
    pub(super) fn in_group(self, group: Self) -> Self {
        match (self, group) {
            (level, Self::Permitted) | (Self::Permitted, level) => level,
            (own, group) if own == group => own,
            _ => Self::Both,
        }
    }
}

//! An event as a user has asked for it: its name, its code, its modifiers and its group.

use serde::{Deserialize, Serialize};

use super::code::EventCode;
use super::modifiers::Modifiers;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The name that reports use.
    pub name: String,
    pub code: EventCode,
    pub modifiers: Modifiers,
    /// The number of the event's `{group}` within its list. A group's events are on the PMU at the same
    /// times.
    pub group: Option<u8>,
    /// The value of a `period` or `freq` term, which asks for samples of this event.
    pub rate: Option<Rate>,
    pub scale: Option<Scale>,
}

/// How often an event is sampled. The board and recordings hold this, so its variants must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rate {
    /// The number of samples for each second that a thread runs.
    Hertz(u64),
    /// The number of events between two samples.
    Period(u64),
}

/// What one count of an event stands for, as the event's `.scale` and `.unit` files in sysfs say.
/// Recordings hold this struct, so its fields must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scale {
    pub factor: f64,
    /// This is empty if the scaled count is still a number of events.
    pub unit: String,
}

// The parser accepts only finite factors.
impl Eq for Scale {}

impl Default for Scale {
    fn default() -> Self {
        Self { factor: 1.0, unit: String::new() }
    }
}

impl Event {
    /// Returns an event with no modifier, no term and no group.
    pub fn new(name: impl Into<String>, code: EventCode) -> Self {
        Self {
            name: name.into(),
            code,
            modifiers: Modifiers::default(),
            group: None,
            rate: None,
            scale: None,
        }
    }

    /// Returns a spelling that parses back to this event without any table, sysfs or libpfm.
    pub(super) fn spelling(&self) -> String {
        let EventCode { kind, config, config1, config2, breakpoint_access } = self.code;
        let mut terms =
            format!("config={config},config1={config1},config2={config2},bp_type={breakpoint_access}");
        match self.rate {
            Some(Rate::Hertz(hertz)) => terms += &format!(",freq={hertz}"),
            Some(Rate::Period(period)) => terms += &format!(",period={period}"),
            None => {}
        }
        if let Some(Scale { factor, unit }) = &self.scale {
            terms += &format!(",scale={factor:e},unit='{unit}'");
        }
        format!("{kind}/{terms},name='{}'/{}", self.name, self.modifiers)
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

/// Returns `name`, or if one of `events` has that, the first of `name#2`, `name#3` and so on that none has.
/// Reports tell counters apart by their names alone.
pub fn unused_name(name: &str, events: &[Event]) -> String {
    let (mut candidate, mut number) = (name.to_owned(), 1);
    while events.iter().any(|event| event.name == candidate) {
        number += 1;
        candidate = format!("{name}#{number}");
    }
    candidate
}

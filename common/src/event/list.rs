//! Parses lists of events and groups, and sets of lists.

use super::catalog::{Catalog, malformed};
use super::definition::{Event, unused_name};
use super::error::{EventError, MAX_EVENTS, MAX_NAME_BYTES, MAX_SETS, SpellingError};
use super::modifiers::Modifiers;
use super::names;
use super::syntax::{is_event_separator, split_outside_brackets};

/// Parses a list of events with the default catalog.
pub fn parse_list(text: &str) -> Result<Vec<Event>, EventError> {
    Catalog::default().parse_list(text)
}

/// Parses sets of events with the default catalog.
pub fn parse_sets(text: &str) -> Result<Vec<Vec<Event>>, EventError> {
    Catalog::default().parse_sets(text)
}

impl Catalog {
    /// Parses lists that are separated by semicolons. Each is for a window, which measures perf's
    /// `duration_time`, `user_time` and `system_time` without being asked.
    pub fn parse_sets(&self, text: &str) -> Result<Vec<Vec<Event>>, EventError> {
        let lists = split_outside_brackets(text, |c| c == ';');
        if lists.len() > MAX_SETS {
            return Err(EventError::TooManySets);
        }
        let mut sets = Vec::new();
        for list in lists {
            let mut items = split_outside_brackets(list, is_event_separator);
            if !items.iter().all(|item| names::is_tool_event(item)) {
                items.retain(|item| !names::is_tool_event(item));
            }
            sets.push(self.parse_items(&items)?);
        }
        if sets.is_empty() { Err(EventError::Empty) } else { Ok(sets) }
    }

    /// Parses events and `{groups}` that are separated by commas or white space.
    pub fn parse_list(&self, text: &str) -> Result<Vec<Event>, EventError> {
        self.parse_items(&split_outside_brackets(text, is_event_separator))
    }

    fn parse_items(&self, items: &[&str]) -> Result<Vec<Event>, EventError> {
        let mut events: Vec<Event> = Vec::new();
        let mut group_numbers = 0..=u8::MAX;
        for item in items {
            let (members, group) = match strip_group_name(item) {
                Some(rest) => (self.parse_group(item, rest)?, group_numbers.next()),
                None => (self.parse_member(item, Modifiers::default())?, None),
            };
            if events.len() + members.len() > MAX_EVENTS {
                return Err(EventError::TooMany);
            }
            for member in members {
                let name = unused_name(&member.name, &events);
                if name.len() > MAX_NAME_BYTES {
                    return Err(EventError::TooLong);
                }
                events.push(Event { name, group, ..member });
            }
        }
        if events.is_empty() { Err(EventError::Empty) } else { Ok(events) }
    }

    /// Parses a group, of which `rest` is what follows the opening brace.
    fn parse_group(&self, spelling: &str, rest: &str) -> Result<Vec<Event>, EventError> {
        let refuse = |why| malformed(spelling, why);
        let (members, letters) = rest.rsplit_once('}').ok_or_else(|| refuse(SpellingError::UnclosedGroup))?;
        let modifiers = Modifiers::parse(letters.trim_start_matches(':')).map_err(refuse)?;
        // The kernel takes these two from the leader, for the whole group.
        let for_members = Modifiers { pinned: false, exclusive: false, ..modifiers };

        let mut events = Vec::new();
        for member in split_outside_brackets(members, is_event_separator) {
            if strip_group_name(member).is_some() {
                return Err(refuse(SpellingError::NestedGroup));
            }
            events.extend(self.parse_member(member, for_members)?);
            if events.len() > MAX_EVENTS {
                return Err(EventError::TooMany);
            }
        }
        let (leader, others) = events.split_first_mut().ok_or(EventError::Empty)?;
        if others.iter().any(|event| event.modifiers.pinned || event.modifiers.exclusive) {
            return Err(refuse(SpellingError::NotLeader));
        }
        leader.modifiers.pinned |= modifiers.pinned;
        leader.modifiers.exclusive |= modifiers.exclusive;
        Ok(events)
    }
}

/// Returns what follows the opening brace, if `item` is a group. A name may come before the brace. Like
/// `perf stat`, reports do not show it.
fn strip_group_name(item: &str) -> Option<&str> {
    let (name, rest) = item.split_once('{')?;
    (!name.contains(['/', '\''])).then_some(rest)
}

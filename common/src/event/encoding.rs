//! How an event is stored on the board, whose bytes are fixed because jobs outlive upgrades.
//!
//! The first release's events have a code, a level and a group, and nothing else. Its agents also write the
//! board, and drop any field that they do not know. So an event that has more is stored as a *placeholder*:
//! a software event that no kernel has, with the real event's spelling in its name. Such an agent keeps the
//! placeholder as it is, and reports it as unsupported. It never counts the event without its modifiers.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::catalog::parse_event;
use super::code::EventCode;
use super::definition::Event;
use super::modifiers::{Level, Modifiers};

const PLACEHOLDER_CODE: EventCode = EventCode::software(u32::MAX);

/// This comes between the name and the spelling in a placeholder's name. No event's name has a semicolon.
const SEPARATOR: &str = " (needs a newer agent); ";

/// The order and the names of the fields are part of the protocol.
#[derive(Serialize, Deserialize)]
struct EncodedEvent {
    name: String,
    code: EventCode,
    level: Level,
    group: Option<u8>,
}

/// Returns the name of the event that a placeholder stands for, or `None` if `name` is not a placeholder's.
pub fn name_behind_placeholder(name: &str) -> Option<&str> {
    name.split_once(SEPARATOR).map(|(name, _)| name)
}

impl Event {
    /// Whether an agent of the first release measures the event as it was asked for.
    pub fn suits_first_release(&self) -> bool {
        // That agent would count the switches between cgroups as 0 for an ordinary user.
        self.modifiers.is_only_level()
            && self.code != EventCode::CGROUP_SWITCHES
            && self.code.core_kind().is_none()
            && self.rate.is_none()
            && self.scale.is_none()
    }
}

impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (name, code) = if self.suits_first_release() {
            (self.name.clone(), self.code)
        } else {
            (format!("{}{SEPARATOR}{}", self.name, self.spelling()), PLACEHOLDER_CODE)
        };
        EncodedEvent { name, code, level: self.modifiers.level, group: self.group }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let EncodedEvent { name, code, level, group } = EncodedEvent::deserialize(deserializer)?;
        if code == PLACEHOLDER_CODE
            && let Some((_, spelling)) = name.split_once(SEPARATOR)
            && let Ok(event) = parse_event(spelling)
        {
            return Ok(Self { group, ..event });
        }
        // A placeholder whose spelling only a later release knows stays a placeholder.
        Ok(Self { modifiers: Modifiers::of_level(level), group, ..Self::new(name, code) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::parse_list;

    #[test]
    fn an_event_of_the_first_release_has_the_bytes_that_its_agents_read() {
        let event = parse_list("{faults}:k").unwrap().remove(0);
        let released = b"\x0dpage-faults:k\x01\x02\x00\x00\x00\x02\x01\x00";
        assert_eq!(postcard::to_stdvec(&event).unwrap(), released);
        assert_eq!(postcard::from_bytes::<Event>(released).unwrap(), event);
    }

    #[test]
    fn any_other_event_survives_an_agent_of_the_first_release_which_cannot_open_it() {
        let list =
            "{cycles:upp,r1a:G}:DW,faults/period=7/,1/config=2,scale=0.25,unit=MiB/,0/config=0x800000000/";
        for event in parse_list(list).unwrap() {
            let seen: EncodedEvent = postcard::from_bytes(&postcard::to_stdvec(&event).unwrap()).unwrap();
            assert_eq!(seen.code, PLACEHOLDER_CODE, "{}", event.name);
            assert!(seen.name.starts_with(&format!("{} (needs a newer agent)", event.name)));
            assert_eq!(postcard::from_bytes::<Event>(&postcard::to_stdvec(&seen).unwrap()).unwrap(), event);
        }
    }

    #[test]
    fn an_event_of_a_later_release_stays_a_placeholder() {
        let name = format!("x{SEPARATOR}0/config=0,later=1,name='x'/");
        let later = EncodedEvent { name, code: PLACEHOLDER_CODE, level: Level::User, group: None };
        let bytes = postcard::to_stdvec(&later).unwrap();
        let event: Event = postcard::from_bytes(&bytes).unwrap();
        assert_eq!((event.code, postcard::to_stdvec(&event).unwrap()), (PLACEHOLDER_CODE, bytes));
    }
}

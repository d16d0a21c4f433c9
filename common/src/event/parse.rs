//! Reads events in perf's syntax.

use perf_event_open_sys::bindings as sys;

use super::{Code, Event, Level, names};

/// The most events that one window counts.
pub const MAX_EVENTS: usize = 64;

const MAX_SPELLING_BYTES: usize = 128;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EventError {
    #[error("unknown event {name:?}; the nearest names are {}", nearest.join(", "))]
    Unknown { name: String, nearest: Vec<String> },
    #[error("{0:?} is not a breakpoint; write mem:ADDRESS[/LENGTH][:r|w|rw|x], as in mem:0x601040/8:w")]
    Breakpoint(String),
    #[error("the event {0} is given twice; remove one")]
    Duplicate(String),
    #[error("no event is given; name some, as in task-clock,page-faults")]
    Empty,
    #[error("more than {MAX_EVENTS} events are given; spread them over several windows")]
    TooMany,
    #[error("an event is spelled with more than {MAX_SPELLING_BYTES} bytes; separate events with commas")]
    TooLong,
}

/// Reads events that are separated by commas or white space.
pub fn parse_list(text: &str) -> Result<Vec<Event>, EventError> {
    let mut events: Vec<Event> = Vec::new();
    for spelling in text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty()) {
        let event = parse_event(spelling)?;
        if events.iter().any(|other| (other.code, other.level) == (event.code, event.level)) {
            return Err(EventError::Duplicate(event.name));
        }
        if events.len() == MAX_EVENTS {
            return Err(EventError::TooMany);
        }
        events.push(event);
    }
    if events.is_empty() { Err(EventError::Empty) } else { Ok(events) }
}

pub fn parse_event(spelling: &str) -> Result<Event, EventError> {
    let spelling = spelling.trim();
    if spelling.len() > MAX_SPELLING_BYTES {
        return Err(EventError::TooLong);
    }
    let (base, level) = match spelling.rsplit_once(':') {
        Some((base, "u" | "U")) => (base, Level::User),
        Some((base, "k" | "K")) => (base, Level::Kernel),
        Some((base, "uk" | "ku")) => (base, Level::Both),
        _ => (spelling, Level::Permitted),
    };
    let (name, code) = match base.strip_prefix("mem:") {
        Some(place) => (base.into(), breakpoint(place).ok_or_else(|| EventError::Breakpoint(base.into()))?),
        None => names::find(base)
            .ok_or_else(|| EventError::Unknown { name: spelling.into(), nearest: names::nearest(base) })?,
    };
    Ok(Event { name: name + &spelling[base.len()..].to_ascii_lowercase(), code, level })
}

/// Reads `ADDRESS[/LENGTH][:ACCESS]`, with perf's defaults.
fn breakpoint(text: &str) -> Option<Code> {
    let (place, access) = text.split_once(':').unwrap_or((text, "rw"));
    let access = match access.to_ascii_lowercase().as_str() {
        "r" => sys::HW_BREAKPOINT_R,
        "w" => sys::HW_BREAKPOINT_W,
        "rw" | "wr" => sys::HW_BREAKPOINT_RW,
        "x" => sys::HW_BREAKPOINT_X,
        _ => return None,
    };
    let (address, length) = match place.split_once('/') {
        Some((address, length)) => (address, number(length).filter(|n| matches!(n, 1 | 2 | 4 | 8))?),
        None if access == sys::HW_BREAKPOINT_X => (place, size_of::<usize>() as u64),
        None => (place, 4),
    };
    Some(Code {
        config1: number(address)?,
        config2: length,
        breakpoint_access: access,
        ..Code::of(sys::PERF_TYPE_BREAKPOINT, 0)
    })
}

fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> Vec<String> {
        parse_list(text).unwrap().into_iter().map(|event| event.name).collect()
    }

    #[test]
    fn reads_lists_as_people_type_them() {
        assert_eq!(names(" Page_Faults, cs  cycles:U,"), ["page-faults", "context-switches", "cycles:u"]);
    }

    #[test]
    fn reads_breakpoints() {
        let code = parse_event("mem:0x1000/8:w:u").unwrap().code;
        assert_eq!((code.config1, code.config2, code.breakpoint_access), (0x1000, 8, sys::HW_BREAKPOINT_W));
        for spelling in ["mem:", "mem:0x10/3", "mem:0x10:q", "mem:main"] {
            assert!(matches!(parse_event(spelling), Err(EventError::Breakpoint(_))), "{spelling}");
        }
    }

    #[test]
    fn suggests_the_nearest_name_first() {
        let Err(EventError::Unknown { nearest, .. }) = parse_event("pagefualts") else { panic!() };
        assert_eq!(nearest[0], "page-faults");
    }

    #[test]
    fn refuses_duplicates_and_too_many() {
        assert_eq!(parse_list("faults,page-faults"), Err(EventError::Duplicate("page-faults".into())));
        let many: Vec<String> = (0..=MAX_EVENTS).map(|n| format!("mem:{}", n * 8)).collect();
        assert_eq!(parse_list(&many.join(",")), Err(EventError::TooMany));
        assert_eq!(parse_list(" , "), Err(EventError::Empty));
    }
}

//! Reads events in perf's syntax.

use std::path::PathBuf;

use perf_event_open_sys::bindings as sys;

use super::{Code, Event, Level, names, pmu};

/// The most events that one window counts.
pub const MAX_EVENTS: usize = 64;

/// The most sets that windows take in turn.
pub const MAX_SETS: usize = 16;

const MAX_NAME_BYTES: usize = 128;

/// A name, and the numbers that [`super::spell`] puts around it.
const MAX_SPELLING_BYTES: usize = MAX_NAME_BYTES + 128;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EventError {
    #[error("unknown event {name:?}; the nearest names are {} (`perftap list` shows all)", nearest.join(", "))]
    Unknown { name: String, nearest: Vec<String> },
    #[error("cannot use the event {spelling:?}: {why}")]
    Malformed { spelling: String, why: String },
    #[error("{0:?} is not a breakpoint; write mem:ADDRESS[/LENGTH][:r|w|rw|x], as in mem:0x601040/8:w")]
    Breakpoint(String),
    #[error("the event {0} is given twice; remove one")]
    Duplicate(String),
    #[error("no event is given; name some, as in task-clock,page-faults")]
    Empty,
    #[error("more than {MAX_EVENTS} events are given; spread them over several windows")]
    TooMany,
    #[error("more than {MAX_SETS} sets of events are given; split them between runs")]
    TooManySets,
    #[error("an event's name has more than {MAX_NAME_BYTES} bytes; separate events with commas")]
    TooLong,
}

/// Where names are looked up, beyond the built-in ones.
pub struct Catalog {
    pub devices: PathBuf,
    pub tracefs: Vec<PathBuf>,
    /// The CPU maker's names, which only the controller can look up.
    pub vendor: fn(&str) -> Option<Code>,
}

impl Default for Catalog {
    fn default() -> Self {
        Self { devices: pmu::DEVICES.into(), tracefs: pmu::TRACEFS.map(Into::into).into(), vendor: |_| None }
    }
}

pub fn parse_event(spelling: &str) -> Result<Event, EventError> {
    Catalog::default().event(spelling)
}

pub fn parse_list(text: &str) -> Result<Vec<Event>, EventError> {
    Catalog::default().list(text)
}

pub fn parse_sets(text: &str) -> Result<Vec<Vec<Event>>, EventError> {
    Catalog::default().sets(text)
}

/// Splits at separators that are not inside `{}`, `''` or the slashes of `pmu/terms/`.
pub(super) fn split_outside_brackets(text: &str, is_separator: fn(char) -> bool) -> Vec<&str> {
    let (mut pieces, mut start, mut word_start) = (Vec::new(), 0, 0);
    let (mut in_quotes, mut in_slashes, mut in_braces) = (false, false, false);
    for (at, c) in text.char_indices() {
        match c {
            '\'' => in_quotes = !in_quotes,
            _ if in_quotes => {}
            // A breakpoint has one slash, before its length.
            '/' if !text[word_start..].starts_with("mem:") => in_slashes = !in_slashes,
            _ if in_slashes => {}
            '{' | '}' => in_braces = c == '{',
            _ if is_separator(c) && !in_braces => {
                pieces.push(&text[std::mem::replace(&mut start, at + c.len_utf8())..at])
            }
            _ => {}
        }
        if !in_quotes && !in_slashes && (is_between_events(c) || "{;".contains(c)) {
            word_start = at + c.len_utf8();
        }
    }
    pieces.push(&text[start..]);
    pieces.into_iter().map(str::trim).filter(|piece| !piece.is_empty()).collect()
}

pub(super) fn is_between_events(c: char) -> bool {
    c == ',' || c.is_whitespace()
}

fn level(modifier: &str) -> Option<Level> {
    match modifier.to_ascii_lowercase().as_str() {
        "" => Some(Level::Permitted),
        "u" => Some(Level::User),
        "k" => Some(Level::Kernel),
        "uk" | "ku" => Some(Level::Both),
        _ => None,
    }
}

fn malformed(spelling: &str, why: &str) -> EventError {
    EventError::Malformed { spelling: spelling.chars().take(MAX_NAME_BYTES).collect(), why: why.into() }
}

const MODIFIERS: &str = "the only modifiers are :u, :k and :uk";

impl Catalog {
    /// Reads lists that are separated by semicolons.
    pub fn sets(&self, text: &str) -> Result<Vec<Vec<Event>>, EventError> {
        match split_outside_brackets(text, |c| c == ';').as_slice() {
            [] => Err(EventError::Empty),
            sets if sets.len() > MAX_SETS => Err(EventError::TooManySets),
            sets => sets.iter().map(|set| self.list(set)).collect(),
        }
    }

    /// Reads events and `{groups}` that are separated by commas or white space.
    pub fn list(&self, text: &str) -> Result<Vec<Event>, EventError> {
        let mut events: Vec<Event> = Vec::new();
        let mut groups = 0..=u8::MAX;
        for item in split_outside_brackets(text, is_between_events) {
            let (members, group, modifier) = match item.strip_prefix('{').map(|rest| rest.rsplit_once('}')) {
                Some(Some((members, after))) => {
                    (split_outside_brackets(members, is_between_events), groups.next(), after)
                }
                Some(None) => return Err(malformed(item, "its group is not closed; add a }")),
                None => (vec![item], None, ""),
            };
            let of_group =
                level(modifier.trim_start_matches(':')).ok_or_else(|| malformed(item, MODIFIERS))?;
            if members.is_empty() {
                return Err(EventError::Empty);
            }
            for member in members {
                let event = Event { group, ..self.event_at(member, of_group)? };
                if events.iter().any(|other| {
                    other.name == event.name || (other.code, other.level) == (event.code, event.level)
                }) {
                    return Err(EventError::Duplicate(event.name));
                }
                if events.len() == MAX_EVENTS {
                    return Err(EventError::TooMany);
                }
                events.push(event);
            }
        }
        if events.is_empty() { Err(EventError::Empty) } else { Ok(events) }
    }

    pub fn event(&self, spelling: &str) -> Result<Event, EventError> {
        self.event_at(spelling.trim(), Level::Permitted)
    }

    fn event_at(&self, spelling: &str, of_group: Level) -> Result<Event, EventError> {
        if spelling.len() > MAX_SPELLING_BYTES {
            return Err(EventError::TooLong);
        }
        let (name, code, level) = match spelling.split_once('/').filter(|_| !spelling.starts_with("mem:")) {
            Some((pmu, rest)) => {
                let (terms, modifier) =
                    rest.rsplit_once('/').ok_or_else(|| malformed(spelling, "it lacks its closing /"))?;
                let level = level(modifier.trim_start_matches(':'))
                    .ok_or_else(|| malformed(spelling, MODIFIERS))?
                    .in_group(of_group);
                let (code, name) = self.pmu_event(pmu, terms)?;
                (name.unwrap_or_else(|| format!("{pmu}/{terms}/{}", level.modifier())), code, level)
            }
            None => {
                let split = spelling
                    .rsplit_once(':')
                    .filter(|(_, modifier)| !modifier.is_empty())
                    .and_then(|(base, modifier)| Some((base, level(modifier)?)));
                let (base, level) = split.unwrap_or((spelling, Level::Permitted));
                let ((name, code), level) = (self.named(base)?, level.in_group(of_group));
                (
                    if level == Level::Permitted { name } else { format!("{name}:{}", level.modifier()) },
                    code,
                    level,
                )
            }
        };
        if name.len() > MAX_NAME_BYTES {
            return Err(EventError::TooLong);
        }
        if name.is_empty() || name.contains(['\'', '"', ';']) || name.contains(char::is_control) {
            return Err(malformed(spelling, "a name needs some text, and no quote or semicolon"));
        }
        Ok(Event { name, code, level, group: None })
    }

    fn named(&self, spelling: &str) -> Result<(String, Code), EventError> {
        if let Some(place) = spelling.strip_prefix("mem:") {
            return Ok((
                spelling.into(),
                breakpoint(place).ok_or_else(|| EventError::Breakpoint(spelling.into()))?,
            ));
        }
        let lower = spelling.to_ascii_lowercase();
        let raw = || {
            let digits = lower
                .strip_prefix("r0x")
                .or_else(|| lower.strip_prefix('r'))
                .filter(|digits| !digits.starts_with('+'))?;
            Some((lower.clone(), Code::of(sys::PERF_TYPE_RAW, u64::from_str_radix(digits, 16).ok()?)))
        };
        let in_sysfs = || {
            let (pmu, name) =
                self.named_in_sysfs().into_iter().find(|(_, name)| name.eq_ignore_ascii_case(spelling))?;
            Some((format!("{pmu}/{name}/"), self.pmu_event(&pmu, &name).ok()?.0))
        };
        if let Some(found) = names::find(spelling).or_else(raw).or_else(in_sysfs) {
            return Ok(found);
        }
        let parts = lower.split_once(':');
        if parts.is_some_and(|(base, _)| names::find(base).is_some()) {
            return Err(malformed(spelling, MODIFIERS));
        }
        let tracepoint = parts.map_or(Ok(None), |(system, name)| self.tracepoint(system, name));
        if let Ok(Some(code)) = tracepoint {
            return Ok((lower, code));
        }
        if let Some(code) = (self.vendor)(spelling) {
            return Ok((spelling.into(), code));
        }
        tracepoint.map_err(|why| malformed(spelling, &why))?;
        let known = names::basic()
            .into_iter()
            .map(|(name, ..)| name)
            .chain(self.named_in_sysfs().into_iter().map(|(_, name)| name));
        let known = known.chain(parts.map(|_| self.tracepoints()).unwrap_or_default());
        Err(EventError::Unknown { name: spelling.into(), nearest: names::nearest(spelling, known) })
    }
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

pub(super) fn number(text: &str) -> Option<u64> {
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

    /// A machine with AMD's layout of event numbers, and one tracepoint.
    fn machine() -> (tempfile::TempDir, Catalog) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("devices/cpu/type", "4\n"),
            ("devices/cpu/format/event", "config:0-7,32-35\n"),
            ("devices/cpu/format/umask", "config:8-15\n"),
            ("devices/cpu/format/inv", "config:23\n"),
            ("devices/cpu/format/ldlat", "config1:0-15\n"),
            ("devices/cpu/events/mem-loads", "event=0xcd,umask=0x1,ldlat=3\n"),
            ("tracing/events/sched/sched_switch/id", "301\n"),
        ] {
            std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), text).unwrap();
        }
        let catalog = Catalog {
            devices: root.path().join("devices"),
            tracefs: vec![root.path().join("tracing")],
            vendor: |_| None,
        };
        (root, catalog)
    }

    #[test]
    fn reads_terms_and_names_from_sysfs() {
        let (_root, catalog) = machine();
        for (spelling, name, config, config1) in [
            ("cpu/event=0x1c2,umask=2,inv/u", "cpu/event=0x1c2,umask=2,inv/u", 0x1_0080_02c2, 0),
            ("cpu/mem-loads,ldlat=30,name=slow/", "slow", 0x1cd, 30),
            ("MEM-LOADS:k", "cpu/mem-loads/:k", 0x1cd, 3),
            ("Sched:Sched_Switch", "sched:sched_switch", 301, 0),
        ] {
            let event = catalog.event(spelling).unwrap();
            assert_eq!((event.name.as_str(), event.code.config, event.code.config1), (name, config, config1));
        }
        for (spelling, phrase) in [
            ("cpu/umask=256/", "does not fit umask"),
            ("cpu/evnt=1/", "the nearest are event"),
            ("gpu/event=1/", "it has cpu"),
            ("cpu/event=1", "closing /"),
            ("cycles:pp", "only modifiers"),
            ("sched:sched_swich", "nearest names are sched:sched_switch"),
            ("iTLB-stores", "unknown event"),
            ("{cycles,faults", "not closed"),
        ] {
            assert!(catalog.list(spelling).unwrap_err().to_string().contains(phrase), "{spelling}");
        }
    }

    #[test]
    fn any_list_can_be_spelled_for_an_agent_that_has_no_tables() {
        let (_root, catalog) = machine();
        let sets = catalog
            .sets("{cycles, cpu/event=1,inv/k}:u mem:0x10/8:w,{r1a8};sched:sched_switch,l1d-miss")
            .unwrap();
        let names: Vec<_> = sets.concat().into_iter().map(|event| (event.name, event.group)).collect();
        let expected = [
            ("cycles:u", Some(0)),
            ("cpu/event=1,inv/uk", Some(0)),
            ("mem:0x10/8:w", None),
            ("r1a8", Some(1)),
            ("sched:sched_switch", None),
            ("L1-dcache-load-misses", None),
        ];
        assert_eq!(names, expected.map(|(name, group)| (name.to_owned(), group)));
        assert_eq!(parse_sets(&crate::event::spell(&sets)), Ok(sets));
    }
}

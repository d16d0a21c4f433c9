//! Parses events, lists and sets in perf's syntax.

use std::path::PathBuf;

use perf_event_open_sys::bindings as sys;

use super::code::EventCode;
use super::definition::{Event, Level};
use super::error::{EventError, MAX_EVENTS, MAX_NAME_BYTES, MAX_SETS, SpellingError};
use super::pmu::{self, ParsedTerms};
use super::syntax::{is_event_separator, parse_number, split_outside_brackets};
use super::{names, tracepoint};

/// This is enough for a name and the numbers that [`spell`](super::spell) puts around it.
const MAX_SPELLING_BYTES: usize = MAX_NAME_BYTES + 128;

/// The places where names are looked up if they are not built in.
pub struct Catalog {
    /// The PMUs' directory in sysfs.
    pub devices: PathBuf,
    /// The directories where tracefs may be mounted.
    pub tracefs: Vec<PathBuf>,
    /// Looks up one of the CPU maker's names. Only the controller can, since it takes libpfm.
    pub look_up_in_libpfm: fn(&str) -> Option<EventCode>,
}

impl Default for Catalog {
    fn default() -> Self {
        Self {
            devices: pmu::DEVICES.into(),
            tracefs: tracepoint::MOUNT_POINTS.map(Into::into).into(),
            look_up_in_libpfm: |_| None,
        }
    }
}

/// Parses one event with the default catalog.
pub fn parse_event(spelling: &str) -> Result<Event, EventError> {
    Catalog::default().parse_event(spelling)
}

/// Parses a list of events with the default catalog.
pub fn parse_list(text: &str) -> Result<Vec<Event>, EventError> {
    Catalog::default().parse_list(text)
}

/// Parses sets of events with the default catalog.
pub fn parse_sets(text: &str) -> Result<Vec<Vec<Event>>, EventError> {
    Catalog::default().parse_sets(text)
}

impl Catalog {
    /// Parses lists that are separated by semicolons.
    pub fn parse_sets(&self, text: &str) -> Result<Vec<Vec<Event>>, EventError> {
        match split_outside_brackets(text, |c| c == ';').as_slice() {
            [] => Err(EventError::Empty),
            sets if sets.len() > MAX_SETS => Err(EventError::TooManySets),
            sets => sets.iter().map(|set| self.parse_list(set)).collect(),
        }
    }

    /// Parses events and `{groups}` that are separated by commas or white space.
    pub fn parse_list(&self, text: &str) -> Result<Vec<Event>, EventError> {
        let mut events: Vec<Event> = Vec::new();
        let mut group_numbers = 0..=u8::MAX;
        for item in split_outside_brackets(text, is_event_separator) {
            let (members, group, group_level) = match item.strip_prefix('{') {
                Some(rest) => {
                    let (members, modifier) =
                        rest.rsplit_once('}').ok_or_else(|| malformed(item, SpellingError::UnclosedGroup))?;
                    let members = split_outside_brackets(members, is_event_separator);
                    (members, group_numbers.next(), parse_modifier(item, modifier)?)
                }
                None => (vec![item], None, Level::Permitted),
            };
            if members.is_empty() {
                return Err(EventError::Empty);
            }
            for member in members {
                let event = Event { group, ..self.parse_member(member, group_level)? };
                let is_same = |other: &Event| {
                    other.name == event.name || (other.code, other.level) == (event.code, event.level)
                };
                if events.iter().any(is_same) {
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

    /// Parses one event.
    pub fn parse_event(&self, spelling: &str) -> Result<Event, EventError> {
        self.parse_member(spelling.trim(), Level::Permitted)
    }

    /// Returns the PMU and the name of every `pmu/name/` in sysfs.
    pub fn named_in_sysfs(&self) -> Vec<(String, String)> {
        pmu::named_events(&self.devices)
    }

    /// Parses one event of a group that has `group_level`.
    fn parse_member(&self, spelling: &str, group_level: Level) -> Result<Event, EventError> {
        if spelling.len() > MAX_SPELLING_BYTES {
            return Err(EventError::TooLong);
        }
        let event = match spelling.split_once('/') {
            Some((pmu, rest)) if !spelling.starts_with("mem:") => {
                self.parse_with_terms(spelling, pmu, rest, group_level)?
            }
            _ => self.parse_named(spelling, group_level)?,
        };
        let name = &event.name;
        if name.len() > MAX_NAME_BYTES {
            return Err(EventError::TooLong);
        }
        if name.is_empty() || name.contains(['\'', '"', ';']) || name.contains(char::is_control) {
            return Err(malformed(spelling, SpellingError::Name));
        }
        Ok(event)
    }

    /// Parses `pmu/terms/modifier`, of which `rest` is what follows the first slash.
    fn parse_with_terms(
        &self,
        spelling: &str,
        pmu: &str,
        rest: &str,
        group_level: Level,
    ) -> Result<Event, EventError> {
        let (terms, modifier) =
            rest.rsplit_once('/').ok_or_else(|| malformed(spelling, SpellingError::UnclosedTerms))?;
        let level = parse_modifier(spelling, modifier)?.in_group(group_level);
        let ParsedTerms { code, name } = pmu::parse_terms(&self.devices, pmu, terms)
            .map_err(|why| EventError::Malformed { spelling: format!("{pmu}/{terms}/"), why })?;
        let name = name.unwrap_or_else(|| format!("{pmu}/{terms}/{}", level.modifier()));
        Ok(Event { name, code, level, group: None })
    }

    /// Parses `name[:modifier]`. Tracepoints and breakpoints have colons of their own, so the last part
    /// is taken off only if it is a modifier.
    fn parse_named(&self, spelling: &str, group_level: Level) -> Result<Event, EventError> {
        let (base, own_level) = spelling
            .rsplit_once(':')
            .filter(|(_, modifier)| !modifier.is_empty())
            .and_then(|(base, modifier)| Some((base, Level::from_modifier(modifier)?)))
            .unwrap_or((spelling, Level::Permitted));
        let (name, code) = self.look_up(base)?;
        let level = own_level.in_group(group_level);
        let name = if level == Level::Permitted { name } else { format!("{name}:{}", level.modifier()) };
        Ok(Event { name, code, level, group: None })
    }

    /// Returns the name that reports use for an event with no modifier, and its code.
    fn look_up(&self, spelling: &str) -> Result<(String, EventCode), EventError> {
        if let Some(rest) = spelling.strip_prefix("mem:") {
            let code = parse_breakpoint(rest).ok_or_else(|| EventError::Breakpoint(spelling.into()))?;
            return Ok((spelling.into(), code));
        }
        if let Some(found) = names::find(spelling) {
            return Ok(found);
        }
        let lower_case = spelling.to_ascii_lowercase();
        if let Some(code) = parse_raw(&lower_case) {
            return Ok((lower_case, code));
        }
        if let Some(found) = self.look_up_in_sysfs(spelling) {
            return Ok(found);
        }

        // A failure to read tracefs is reported only if libpfm, whose names have colons too, lacks the name.
        let mut tracefs_error = None;
        if let Some((system, name)) = lower_case.split_once(':') {
            if names::find(system).is_some() {
                return Err(malformed(spelling, SpellingError::Modifier));
            }
            match tracepoint::find(&self.tracefs, system, name) {
                Ok(Some(code)) => return Ok((lower_case, code)),
                Ok(None) => {}
                Err(error) => tracefs_error = Some(error),
            }
        }
        if let Some(code) = (self.look_up_in_libpfm)(spelling) {
            return Ok((spelling.into(), code));
        }
        Err(match tracefs_error {
            Some(error) => malformed(spelling, error),
            None => self.unknown_event(spelling),
        })
    }

    fn look_up_in_sysfs(&self, spelling: &str) -> Option<(String, EventCode)> {
        let (pmu, name) =
            self.named_in_sysfs().into_iter().find(|(_, name)| name.eq_ignore_ascii_case(spelling))?;
        Some((format!("{pmu}/{name}/"), pmu::parse_terms(&self.devices, &pmu, &name).ok()?.code))
    }

    fn unknown_event(&self, spelling: &str) -> EventError {
        let mut known: Vec<String> = names::builtin_events().into_iter().map(|event| event.name).collect();
        known.extend(self.named_in_sysfs().into_iter().map(|(_, name)| name));
        if spelling.contains(':') {
            known.extend(tracepoint::all_names(&self.tracefs));
        }
        EventError::Unknown { name: spelling.into(), nearest: names::nearest(spelling, known) }
    }
}

fn malformed(spelling: &str, why: SpellingError) -> EventError {
    EventError::Malformed { spelling: spelling.chars().take(MAX_NAME_BYTES).collect(), why }
}

/// Parses the modifier after a closing brace or slash, where the colon is optional.
fn parse_modifier(spelling: &str, modifier: &str) -> Result<Level, EventError> {
    Level::from_modifier(modifier.trim_start_matches(':'))
        .ok_or_else(|| malformed(spelling, SpellingError::Modifier))
}

/// Parses a raw event in lower case: `r` or `r0x`, and then hexadecimal digits.
fn parse_raw(spelling: &str) -> Option<EventCode> {
    let digits = spelling.strip_prefix("r0x").or_else(|| spelling.strip_prefix('r'))?;
    // `from_str_radix` would accept a sign.
    if digits.starts_with('+') {
        return None;
    }
    Some(EventCode::of(sys::PERF_TYPE_RAW, u64::from_str_radix(digits, 16).ok()?))
}

/// Parses `ADDRESS[/LENGTH][:ACCESS]`, with perf's defaults.
fn parse_breakpoint(text: &str) -> Option<EventCode> {
    let (range, access) = text.split_once(':').unwrap_or((text, "rw"));
    let access = match access.to_ascii_lowercase().as_str() {
        "r" => sys::HW_BREAKPOINT_R,
        "w" => sys::HW_BREAKPOINT_W,
        "rw" | "wr" => sys::HW_BREAKPOINT_RW,
        "x" => sys::HW_BREAKPOINT_X,
        _ => return None,
    };
    let (address, length) = match range.split_once('/') {
        Some((address, length)) => (address, parse_number(length).filter(|n| matches!(n, 1 | 2 | 4 | 8))?),
        None if access == sys::HW_BREAKPOINT_X => (range, size_of::<usize>() as u64),
        None => (range, 4),
    };
    Some(EventCode {
        config1: parse_number(address)?,
        config2: length,
        breakpoint_access: access,
        ..EventCode::of(sys::PERF_TYPE_BREAKPOINT, 0)
    })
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

    /// Returns the catalog of a machine with AMD's layout of event numbers, and one tracepoint.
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
            look_up_in_libpfm: |_| None,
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
            let event = catalog.parse_event(spelling).unwrap();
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
            assert!(catalog.parse_list(spelling).unwrap_err().to_string().contains(phrase), "{spelling}");
        }
    }

    #[test]
    fn any_list_can_be_spelled_for_an_agent_that_has_no_tables() {
        let (_root, catalog) = machine();
        let sets = catalog
            .parse_sets("{cycles, cpu/event=1,inv/k}:u mem:0x10/8:w,{r1a8};sched:sched_switch,l1d-miss")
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

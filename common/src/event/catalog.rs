//! Parses one event in perf's syntax, and looks its name up.
//!
//! An event is `NAME[:MODIFIERS]`, `NAME/TERMS/[MODIFIERS]` or `PMU/TERMS/[MODIFIERS]`. A wildcard in a
//! tracepoint, or the common name of several PMUs, stands for several events.

use std::path::PathBuf;

use perf_event_open_sys::bindings as sys;

use super::code::EventCode;
use super::definition::Event;
use super::error::{EventError, MAX_NAME_BYTES, SpellingError};
use super::modifiers::Modifiers;
use super::pmu::{self, PmuDirectory};
use super::syntax::{find_terms, parse_number, parse_raw};
use super::terms::{self, Draft};
use super::{names, tracepoint};

/// This is enough for a name and the terms that [`spell`](super::spell) puts around it.
const MAX_SPELLING_BYTES: usize = MAX_NAME_BYTES + 256;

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

impl Catalog {
    /// Parses a spelling that must stand for exactly one event.
    pub fn parse_event(&self, spelling: &str) -> Result<Event, EventError> {
        let spelling = spelling.trim();
        if spelling.split('/').next().is_some_and(|head| head.contains('{')) {
            return Err(malformed(spelling, SpellingError::GroupForOne));
        }
        match <[Event; 1]>::try_from(self.parse_member(spelling, Modifiers::default())?) {
            Ok([event]) => Ok(event),
            Err(events) => Err(malformed(spelling, SpellingError::SeveralForOne(events.len()))),
        }
    }

    /// Returns the PMU and the name of every `pmu/name/` in sysfs.
    pub fn named_in_sysfs(&self) -> Vec<(String, String)> {
        let mut events = Vec::new();
        for pmu in PmuDirectory::all(&self.devices) {
            events.extend(pmu.event_names().into_iter().map(|name| (pmu.name.clone(), name)));
        }
        events
    }

    /// Parses one member of a group that has the modifiers `of_group`. The result is never empty.
    pub(super) fn parse_member(&self, spelling: &str, of_group: Modifiers) -> Result<Vec<Event>, EventError> {
        if spelling.len() > MAX_SPELLING_BYTES {
            return Err(EventError::TooLong);
        }
        let refuse = |why| malformed(spelling, why);
        let (drafts, own) = match find_terms(spelling) {
            Some((head, rest)) => {
                let (terms, letters) =
                    rest.rsplit_once('/').ok_or_else(|| refuse(SpellingError::UnclosedTerms))?;
                let own = Modifiers::parse(letters.trim_start_matches(':')).map_err(refuse)?;
                (self.parse_with_terms(head, terms)?, own)
            }
            None => self.parse_named(spelling)?,
        };
        let modifiers = own.plus(of_group).map_err(refuse)?;
        // A group's other modifiers stay out of the name, so that `{cycles,instructions}:D` still gives `ipc`.
        let letters = own.plus(of_group.filters()).map_err(refuse)?.to_string();

        let mut events = Vec::new();
        for draft in drafts {
            let event = Event { modifiers, ..draft.finish(&letters) };
            if event.name.len() > MAX_NAME_BYTES {
                return Err(EventError::TooLong);
            }
            if event.name.is_empty() || !terms::can_be_quoted(&event.name) {
                return Err(refuse(SpellingError::Name));
            }
            events.push(event);
        }
        Ok(events)
    }

    /// Parses `HEAD/TERMS/`, where the head names a PMU or an event.
    fn parse_with_terms(&self, head: &str, terms: &str) -> Result<Vec<Draft>, EventError> {
        let refuse = |why| malformed(&format!("{head}/{terms}/"), why);
        let mut drafts = Vec::new();
        if let Ok(kind) = head.parse() {
            drafts.push(Draft::of_pmu(head, kind, None));
        } else {
            let pmus = PmuDirectory::matching(&self.devices, head);
            for pmu in &pmus {
                let name = if pmus.len() == 1 { head } else { &pmu.name };
                drafts.extend(pmu.kind().map(|kind| Draft::of_pmu(name, kind, Some(pmu.clone()))));
            }
        }
        // Only x86 calls its PMU `cpu`, but `cpu/cycles/` has a plain meaning on any machine.
        if drafts.is_empty() && head.eq_ignore_ascii_case("cpu") && terms::has_generic_event(terms) {
            drafts.push(Draft::of_generic_pmu(head));
        }
        if drafts.is_empty() {
            drafts = self.look_up(head).map_err(|error| match error {
                EventError::Unknown { .. } if !head.contains(':') => {
                    let known = PmuDirectory::all(&self.devices).into_iter().map(|pmu| pmu.name).collect();
                    refuse(SpellingError::UnknownPmu { pmu: head.into(), known })
                }
                other => other,
            })?;
        }
        for draft in &mut drafts {
            draft.apply(terms).map_err(refuse)?;
        }
        Ok(drafts)
    }

    /// Parses `NAME[:MODIFIERS]`. Tracepoints, breakpoints and libpfm's names have colons of their own, so
    /// the last part need not be modifiers.
    fn parse_named(&self, spelling: &str) -> Result<(Vec<Draft>, Modifiers), EventError> {
        let unmodified = |drafts| (drafts, Modifiers::default());
        let Some((base, letters)) = spelling.rsplit_once(':') else {
            return self.look_up(spelling).map(unmodified);
        };
        let parsed = Modifiers::parse(letters);
        let refuse = |why| malformed(spelling, why);
        let is_builtin = names::find(base).is_some() || parse_raw(base).is_some();
        let is_level = parsed.as_ref().is_ok_and(|modifiers| modifiers.is_only_level());
        if is_builtin || (is_level && base != "mem") {
            return Ok((self.look_up(base)?, parsed.map_err(refuse)?));
        }
        // The whole comes first, because libpfm has unit masks that look like modifiers: `L2_LINES_IN:S`.
        match (self.look_up(spelling), parsed) {
            (Ok(drafts), _) => Ok(unmodified(drafts)),
            (Err(_), Ok(modifiers)) if base != "mem" => Ok((self.look_up(base)?, modifiers)),
            (Err(_), Err(why)) if !base.starts_with("mem:") && self.look_up(base).is_ok() => Err(refuse(why)),
            (Err(error), _) => Err(error),
        }
    }

    /// Looks up a name that has no modifiers and no terms.
    fn look_up(&self, spelling: &str) -> Result<Vec<Draft>, EventError> {
        let one = |name: &str, code| Ok(vec![Draft::of_name(name, code)]);
        if let Some(rest) = spelling.strip_prefix("mem:") {
            return one(
                spelling,
                parse_breakpoint(rest).ok_or_else(|| EventError::Breakpoint(spelling.into()))?,
            );
        }
        if let Some((name, code)) = names::find(spelling) {
            return one(&name, code);
        }
        if let Some(config) = parse_raw(spelling) {
            return one(&spelling.to_ascii_lowercase(), EventCode::of(sys::PERF_TYPE_RAW, config));
        }
        if let Some(code) = parse_type_and_config(spelling) {
            return one(spelling, code);
        }
        if names::is_tool_event(spelling) {
            return Err(malformed(spelling, SpellingError::ToolEvent));
        }
        for pmu in PmuDirectory::all(&self.devices) {
            if let Some(draft) = Draft::of_sysfs_event(pmu, spelling) {
                return Ok(vec![draft.map_err(|why| malformed(spelling, why))?]);
            }
        }

        // A failure to read tracefs is reported only if libpfm, whose names have colons too, lacks the name.
        let mut tracefs_error = None;
        if let Some((system, name)) = spelling.split_once(':') {
            if names::find(system).is_some() || parse_raw(system).is_some() {
                return Err(malformed(spelling, SpellingError::SecondColon));
            }
            match tracepoint::find(&self.tracefs, system, name) {
                Ok(found) if found.is_empty() => {}
                Ok(found) => {
                    return Ok(found.iter().map(|event| Draft::of_name(&event.name, event.code)).collect());
                }
                Err(error) => tracefs_error = Some(error),
            }
        }
        if let Some(code) = (self.look_up_in_libpfm)(spelling) {
            return one(spelling, code);
        }
        Err(match tracefs_error {
            Some(error) => malformed(spelling, error),
            None => self.unknown_event(spelling),
        })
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

pub(super) fn malformed(spelling: &str, why: SpellingError) -> EventError {
    EventError::Malformed { spelling: spelling.chars().take(MAX_NAME_BYTES).collect(), why }
}

/// Parses `TYPE:CONFIG`.
fn parse_type_and_config(spelling: &str) -> Option<EventCode> {
    let (kind, config) = spelling.split_once(':')?;
    Some(EventCode::of(parse_number(kind)?.try_into().ok()?, parse_number(config)?))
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

//! Looks up the events that the kernel describes in sysfs, which are spelled `pmu/terms/`.
//!
//! Each PMU has a directory. Its `type` file has the PMU's number, `format/` says which bits of the
//! configuration each term sets, and `events/` has named lists of terms.

use std::fs;
use std::path::Path;

use super::code::EventCode;
use super::error::SpellingError;
use super::names;
use super::syntax::{parse_number, split_outside_brackets};

/// The directory that holds the PMUs' directories.
pub const DEVICES: &str = "/sys/bus/event_source/devices";

/// The result of parsing the terms of an event.
pub(super) struct ParsedTerms {
    pub code: EventCode,
    /// The value of the `name` term.
    pub name: Option<String>,
}

/// Returns the name of every named event below `devices`, each after that of its PMU.
pub(super) fn named_events(devices: &Path) -> Vec<(String, String)> {
    let mut events = Vec::new();
    for pmu in sorted_entries(devices) {
        for name in sorted_entries(&devices.join(&pmu).join("events")) {
            // A file with a dot in its name holds an event's scale or unit.
            if !name.contains('.') {
                events.push((pmu.clone(), name));
            }
        }
    }
    events
}

/// Parses `TERM[=VALUE],...` for a PMU that is given by its name or its number.
pub(super) fn parse_terms(devices: &Path, pmu: &str, terms: &str) -> Result<ParsedTerms, SpellingError> {
    let directory = devices.join(find_entry(devices, pmu).unwrap_or_default());
    let kind = pmu.parse().ok().or_else(|| read_entry(&directory, "type")?.parse().ok());
    let kind =
        kind.ok_or_else(|| SpellingError::UnknownPmu { pmu: pmu.into(), known: sorted_entries(devices) })?;

    let mut parsed = ParsedTerms { code: EventCode::of(kind, 0), name: None };
    for given in split_terms(terms) {
        // The name of an event stands for its terms.
        let expansion = read_entry(&directory.join("events"), given);
        for term in split_terms(expansion.as_deref().unwrap_or(given)) {
            apply_term(&mut parsed, &directory, pmu, term)?;
        }
    }
    Ok(parsed)
}

fn split_terms(terms: &str) -> Vec<&str> {
    split_outside_brackets(terms, |c| c == ',')
}

fn apply_term(
    parsed: &mut ParsedTerms,
    directory: &Path,
    pmu: &str,
    term: &str,
) -> Result<(), SpellingError> {
    let (key, text) = term.split_once('=').map_or((term, "1"), |(key, text)| (key.trim(), text.trim()));
    if key == "name" {
        parsed.name = Some(text.trim_matches('\'').to_owned());
        return Ok(());
    }
    // A named event writes `?` for a value that the user is to give after it.
    let value = if text == "?" {
        0
    } else {
        parse_number(text).ok_or_else(|| SpellingError::NotANumber(text.into()))?
    };
    if key == "bp_type" {
        parsed.code.breakpoint_access = value as u32;
        return Ok(());
    }
    let format = match key {
        "config" | "config1" | "config2" => format!("{key}:0-63"),
        _ => read_entry(&directory.join("format"), key).ok_or_else(|| unknown_term(directory, pmu, key))?,
    };
    set_bits(&mut parsed.code, &format, value)
        .ok_or_else(|| SpellingError::ValueTooLarge { value: text.into(), term: key.into() })
}

fn unknown_term(directory: &Path, pmu: &str, term: &str) -> SpellingError {
    let mut known = sorted_entries(&directory.join("format"));
    known.extend(sorted_entries(&directory.join("events")));
    known.push("config".into());
    SpellingError::UnknownTerm { pmu: pmu.into(), term: term.into(), nearest: names::nearest(term, known) }
}

/// Spreads `value` over the bits that a format such as `config:0-7,32-35` names, low bits first.
/// Returns `None` if it does not fit, or if the format is malformed.
fn set_bits(code: &mut EventCode, format: &str, mut value: u64) -> Option<()> {
    let (field, ranges) = format.split_once(':')?;
    let field = match field {
        "config" => &mut code.config,
        "config1" => &mut code.config1,
        "config2" => &mut code.config2,
        _ => return None,
    };
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        for bit in low.parse::<u32>().ok()?..=high.parse::<u32>().ok().filter(|high| *high < 64)? {
            *field = *field & !(1 << bit) | (value & 1) << bit;
            value >>= 1;
        }
    }
    (value == 0).then_some(())
}

/// Returns the names in a directory, or none if it cannot be read.
pub(super) fn sorted_entries(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_unstable();
    names
}

/// Returns the entry of `directory` that has this name in any letter case.
fn find_entry(directory: &Path, name: &str) -> Option<String> {
    sorted_entries(directory).into_iter().find(|entry| entry.eq_ignore_ascii_case(name))
}

/// Returns the trimmed contents of the file in `directory` that has this name in any letter case.
fn read_entry(directory: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(directory.join(find_entry(directory, name)?)).ok()?;
    Some(text.trim().into())
}

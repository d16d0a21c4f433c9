//! Looks up tracepoints in tracefs.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use perf_event_open_sys::bindings as sys;

use super::code::EventCode;
use super::definition::Event;
use super::error::SpellingError;
use super::pmu::sorted_entries;
use super::syntax::matches_pattern;

/// The places where tracefs is usually mounted.
pub const MOUNT_POINTS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

/// Returns the tracepoints that match `system:name`, in the first of `roots` that is mounted. Both parts may
/// have wildcards, and any letter case.
pub fn find(roots: &[PathBuf], system: &str, name: &str) -> Result<Vec<Event>, SpellingError> {
    for events in roots.iter().map(|root| root.join("events")) {
        match fs::read_dir(&events) {
            Ok(_) => return find_below(&events, system, name),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(SpellingError::TracefsDenied(events));
            }
            Err(_) => {}
        }
    }
    Err(SpellingError::NoTracefs { mount_point: MOUNT_POINTS[0] })
}

fn find_below(events: &Path, system: &str, name: &str) -> Result<Vec<Event>, SpellingError> {
    let mut found = Vec::new();
    for system in matching_entries(events, system) {
        for name in matching_entries(&events.join(&system), name) {
            match fs::read_to_string(events.join(&system).join(&name).join("id")) {
                Ok(id) => {
                    let code = id.trim().parse().map(|id| EventCode::of(sys::PERF_TYPE_TRACEPOINT, id));
                    found.extend(code.map(|code| Event::new(format!("{system}:{name}"), code)));
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    return Err(SpellingError::TracefsDenied(events.into()));
                }
                // Files such as `enable` lie between the tracepoints' directories.
                Err(_) => {}
            }
        }
    }
    Ok(found)
}

/// An entry with exactly this name hides those that differ from it only in letter case.
fn matching_entries(directory: &Path, pattern: &str) -> Vec<String> {
    let mut entries = sorted_entries(directory);
    let has_exact = entries.iter().any(|entry| entry == pattern);
    entries.retain(|entry| if has_exact { entry == pattern } else { matches_pattern(pattern, entry) });
    entries
}

/// Returns every `system:name` below `roots`.
pub fn all_names(roots: &[PathBuf]) -> Vec<String> {
    let mut names = Vec::new();
    for events in roots.iter().map(|root| root.join("events")) {
        for system in sorted_entries(&events) {
            for name in sorted_entries(&events.join(&system)) {
                if events.join(&system).join(&name).is_dir() {
                    names.push(format!("{system}:{name}"));
                }
            }
        }
    }
    names
}

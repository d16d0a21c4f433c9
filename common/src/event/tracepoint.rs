//! Looks up tracepoints in tracefs.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use perf_event_open_sys::bindings as sys;

use super::code::EventCode;
use super::error::SpellingError;
use super::pmu::sorted_entries;

/// The places where tracefs is usually mounted.
pub const MOUNT_POINTS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

/// Looks up `system:name` in the first of `roots` that is mounted. Returns `Ok(None)` if that has no
/// such event.
pub fn find(roots: &[PathBuf], system: &str, name: &str) -> Result<Option<EventCode>, SpellingError> {
    for events in roots.iter().map(|root| root.join("events")) {
        match fs::read_to_string(events.join(system).join(name).join("id")) {
            Ok(id) => {
                return Ok(id.trim().parse().ok().map(|id| EventCode::of(sys::PERF_TYPE_TRACEPOINT, id)));
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(SpellingError::TracefsDenied(events));
            }
            Err(_) if events.exists() => return Ok(None),
            Err(_) => {}
        }
    }
    Err(SpellingError::NoTracefs { mount_point: MOUNT_POINTS[0] })
}

/// Returns every `system:name` below `roots`.
pub fn all_names(roots: &[PathBuf]) -> Vec<String> {
    let mut names = Vec::new();
    for events in roots.iter().map(|root| root.join("events")) {
        for system in sorted_entries(&events) {
            for name in sorted_entries(&events.join(&system)) {
                names.push(format!("{system}:{name}"));
            }
        }
    }
    names
}

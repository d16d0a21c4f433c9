//! Reads what the kernel says of its PMUs in sysfs.
//!
//! Each PMU has a directory. Its `type` file has the PMU's number, `format/` says which bits of the
//! configuration each term sets, and `events/` has named lists of terms.

use std::fs;
use std::path::{Path, PathBuf};

use super::syntax::matches_pattern;
use crate::sort;

/// The directory that holds the PMUs' directories.
pub const DEVICES: &str = "/sys/bus/event_source/devices";

#[derive(Clone)]
pub(super) struct PmuDirectory {
    pub name: String,
    devices: PathBuf,
}

/// The files of one event in a PMU's `events/`.
pub(super) struct NamedEvent {
    pub terms: String,
    pub scale: Option<String>,
    pub unit: Option<String>,
}

impl PmuDirectory {
    pub fn all(devices: &Path) -> Vec<Self> {
        sorted_entries(devices).into_iter().map(|name| Self { name, devices: devices.into() }).collect()
    }

    /// Returns the PMU that has this name. If none has, it returns those that the name matches as a pattern,
    /// or without their `uncore_` and their number, as `imc` matches `uncore_imc_0`.
    pub fn matching(devices: &Path, name: &str) -> Vec<Self> {
        let mut pmus = Self::all(devices);
        if let Some(exact) = pmus.iter().find(|pmu| pmu.name.eq_ignore_ascii_case(name)) {
            return vec![exact.clone()];
        }
        pmus.retain(|pmu| {
            let unnumbered = pmu.name.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_');
            let short = |name| str::strip_prefix(name, "uncore_").unwrap_or(name);
            [&pmu.name, unnumbered, short(&pmu.name), short(unnumbered)]
                .iter()
                .any(|known| matches_pattern(name, known))
        });
        pmus
    }

    /// Returns the `perf_event_attr::type` of the PMU's events.
    pub fn kind(&self) -> Option<u32> {
        fs::read_to_string(self.path("type")).ok()?.trim().parse().ok()
    }

    pub fn is_core(&self) -> bool {
        self.name == "cpu" || self.path("cpus").exists()
    }

    /// Whether the machine has several kinds of core, each with a PMU.
    pub fn is_of_hybrid_cpu(&self) -> bool {
        Self::all(&self.devices).iter().filter(|pmu| pmu.is_core()).count() > 1
    }

    pub fn event_names(&self) -> Vec<String> {
        let mut names = sorted_entries(&self.path("events"));
        // A file with a dot in its name holds a property of an event, such as its scale.
        names.retain(|name| !name.contains('.'));
        names
    }

    /// Returns all that may stand between the PMU's slashes.
    pub fn term_names(&self) -> Vec<String> {
        [sorted_entries(&self.path("format")), self.event_names()].concat()
    }

    pub fn named_event(&self, name: &str) -> Option<NamedEvent> {
        if name.contains('.') {
            return None;
        }
        let read = |suffix: &str| read_entry(&self.path("events"), &format!("{name}{suffix}"));
        Some(NamedEvent { terms: read("")?, scale: read(".scale"), unit: read(".unit") })
    }

    /// Returns the bits that a term sets, as in `config:0-7,32-35`.
    pub fn format(&self, term: &str) -> Option<String> {
        read_entry(&self.path("format"), term)
    }

    fn path(&self, entry: &str) -> PathBuf {
        self.devices.join(&self.name).join(entry)
    }
}

/// Returns the names in a directory, or none if it cannot be read.
pub(super) fn sorted_entries(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    sort::ascending(&mut names);
    names
}

/// Returns the trimmed contents of the file in `directory` that has this name in any letter case.
fn read_entry(directory: &Path, name: &str) -> Option<String> {
    let entry = sorted_entries(directory).into_iter().find(|entry| entry.eq_ignore_ascii_case(name))?;
    Some(fs::read_to_string(directory.join(entry)).ok()?.trim().into())
}

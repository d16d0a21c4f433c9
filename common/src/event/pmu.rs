//! The events that the kernel describes in sysfs and tracefs.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use perf_event_open_sys::bindings as sys;

use super::parse::{number, split_outside_brackets};
use super::{Catalog, Code, EventError, names};

pub const DEVICES: &str = "/sys/bus/event_source/devices";
pub(super) const TRACEFS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

fn entries(directory: &Path) -> Vec<String> {
    let mut names: Vec<String> = fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort_unstable();
    names
}

/// The contents of the file in `directory` that has this name, in any letter case.
fn read_entry(directory: &Path, name: &str) -> Option<(String, String)> {
    let found = entries(directory).into_iter().find(|entry| entry.eq_ignore_ascii_case(name))?;
    fs::read_to_string(directory.join(&found)).ok().map(|text| (found, text.trim().into()))
}

impl Catalog {
    /// Every `pmu/name/` in sysfs.
    pub fn named_in_sysfs(&self) -> Vec<(String, String)> {
        let of_pmu = |pmu: String| {
            // A name with a dot is that of an event's scale or unit.
            let events = entries(&self.devices.join(&pmu).join("events"))
                .into_iter()
                .filter(|name| !name.contains('.'));
            events.map(move |name| (pmu.clone(), name))
        };
        entries(&self.devices).into_iter().flat_map(of_pmu).collect()
    }

    /// Reads `TERM[=VALUE],...` for a PMU that is given by name or number. Returns the name term too.
    pub(super) fn pmu_event(&self, pmu: &str, terms: &str) -> Result<(Code, Option<String>), EventError> {
        let fault = |why: String| EventError::Malformed { spelling: format!("{pmu}/{terms}/"), why };
        let pmus = || entries(&self.devices);
        let directory = self
            .devices
            .join(pmus().into_iter().find(|name| name.eq_ignore_ascii_case(pmu)).unwrap_or_default());
        let kind = pmu.parse().ok().or_else(|| read_entry(&directory, "type")?.1.parse().ok());
        let kind = kind
            .ok_or_else(|| fault(format!("this machine has no PMU {pmu:?}; it has {}", pmus().join(", "))))?;

        let (mut code, mut name) = (Code::of(kind, 0), None);
        let named = |term: &&str| read_entry(&directory.join("events"), term).map(|(_, terms)| terms);
        let expanded: Vec<String> = split_outside_brackets(terms, |c| c == ',')
            .iter()
            .map(|t| named(t).unwrap_or((*t).into()))
            .collect();
        for term in expanded.iter().flat_map(|terms| split_outside_brackets(terms, |c| c == ',')) {
            let (key, text) =
                term.split_once('=').map_or((term, "1"), |(key, text)| (key.trim(), text.trim()));
            if key == "name" {
                name = Some(text.trim_matches('\'').to_owned());
                continue;
            }
            // A named event leaves such a term for the user to give after it.
            let value = if text == "?" { Some(0) } else { number(text) };
            let value =
                value.ok_or_else(|| fault(format!("{text:?} is not a number; write it like 12 or 0x3c")))?;
            let format = match key {
                "config" | "config1" | "config2" => Some(format!("{key}:0-63")),
                "bp_type" => {
                    code.breakpoint_access = value as u32;
                    continue;
                }
                _ => read_entry(&directory.join("format"), key).map(|(_, format)| format),
            };
            let known = || {
                ["format", "events"]
                    .into_iter()
                    .flat_map(|kind| entries(&directory.join(kind)))
                    .chain(["config".into()])
            };
            let unknown = || {
                fault(format!(
                    "{pmu} has no {key:?}; the nearest are {}",
                    names::nearest(key, known()).join(", ")
                ))
            };
            place(&mut code, &format.ok_or_else(unknown)?, value)
                .ok_or_else(|| fault(format!("{text} does not fit {key}; give a smaller value")))?;
        }
        Ok((code, name))
    }

    /// `Ok(None)` if tracefs is readable and has no such event.
    pub(super) fn tracepoint(&self, system: &str, name: &str) -> Result<Option<Code>, String> {
        let mut why =
            format!("tracefs is not mounted; root can mount it with `mount -t tracefs none {}`", TRACEFS[0]);
        for events in self.tracefs.iter().map(|root| root.join("events")) {
            match fs::read_to_string(events.join(system).join(name).join("id")) {
                Ok(id) => {
                    return Ok(id.trim().parse().ok().map(|id| Code::of(sys::PERF_TYPE_TRACEPOINT, id)));
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    why = format!("this user may not read {}; tracepoints need root", events.display());
                    break;
                }
                Err(_) if events.exists() => return Ok(None),
                Err(_) => {}
            }
        }
        Err(why)
    }

    pub(super) fn tracepoints(&self) -> Vec<String> {
        let of_root = |events: std::path::PathBuf| {
            entries(&events).into_iter().flat_map(move |system| {
                entries(&events.join(&system)).into_iter().map(move |name| format!("{system}:{name}"))
            })
        };
        self.tracefs.iter().map(|root| root.join("events")).flat_map(of_root).collect()
    }
}

/// Spreads `value` over the bits that a format such as `config:0-7,32-35` names, low bits first.
fn place(code: &mut Code, format: &str, mut value: u64) -> Option<()> {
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

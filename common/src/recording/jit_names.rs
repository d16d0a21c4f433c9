//! Defines the names that generated code gets after it was sampled, and puts them into a table of locations.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::location::{GeneratedCode, Location};
use crate::process::{Pid, ProcessId};

/// What has been learned about a file's [`Location::Generated`] entries since the previous such frame.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JitNames {
    pub runtimes: Vec<JitRuntime>,
    pub names: Vec<JitName>,
}

/// A process that runs generated code, with what is needed to find its perf map or its jitdump. A later entry
/// for the same pid replaces an earlier one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JitRuntime {
    pub process: ProcessId,
    /// The pid that the process has in its own namespace, after which it names its perf map.
    pub own_pid: Pid,
    pub uid: u32,
    pub jitdump: Option<JitdumpFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JitdumpFile {
    /// The path as the kernel showed it.
    pub path: Vec<u8>,
    pub inode: u64,
    /// What the process's time namespace adds to the monotonic clock.
    pub clock_offset_ns: i64,
}

/// The function that some sampled addresses were in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JitName {
    /// This is `None` if no later map may name the addresses, because their code has been replaced or has gone.
    pub name: Option<String>,
    pub code: Vec<GeneratedCode>,
}

impl JitName {
    /// A name is copied to each of its locations, so a long one would let a small file take much memory.
    pub const MAX_BYTES: usize = 4096;
}

impl JitNames {
    pub fn is_empty(&self) -> bool {
        self.runtimes.is_empty() && self.names.is_empty()
    }

    /// Adds a name. It is stored once for a run of addresses that have the same.
    pub fn add(&mut self, code: GeneratedCode, name: Option<&str>) {
        match self.names.last_mut() {
            Some(last) if last.name.as_deref() == name => last.code.push(code),
            _ => self.names.push(JitName { name: name.map(String::from), code: vec![code] }),
        }
    }

    /// Replaces the locations that have an entry here.
    pub fn apply(&self, locations: &mut [Location]) {
        if self.names.is_empty() {
            return;
        }
        let mut names = HashMap::new();
        for entry in &self.names {
            if entry.name.as_ref().is_none_or(|name| name.len() <= JitName::MAX_BYTES) {
                for code in &entry.code {
                    names.insert(*code, &entry.name);
                }
            }
        }
        for location in locations {
            if let Location::Generated(code) = location
                && let Some(name) = names.get(code)
            {
                *location = match name {
                    Some(name) => Location::Jit(name.clone()),
                    None => Location::Generated(GeneratedCode::NAMELESS),
                };
            }
        }
    }
}

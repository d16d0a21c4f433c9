//! Reads and sets the variables.

use std::ffi::{OsStr, OsString};
use std::fmt;

use nix::unistd::geteuid;

use super::Launch;
use super::names::*;
use crate::event::pmc::{self, PassOver};
use crate::event::{self, Catalog, Event};
use crate::name::{BadName, Segment, SessionName};
use crate::spec::{Changes, Rate};

/// A copy of perftap's variables. Agents read this, since the job may change its environment at any time.
#[derive(Clone, Debug, Default)]
pub struct Variables(pub Vec<(OsString, OsString)>);

impl Variables {
    pub fn of_this_process() -> Self {
        Self(std::env::vars_os().filter(|(name, _)| Self::includes(name)).collect())
    }

    pub fn includes(name: &OsStr) -> bool {
        let is_amds = || AMD_SEGMENTS.iter().chain(&[AMD_COUNTERS, AMD_FLUSH]).any(|amds| name == *amds);
        name.as_encoded_bytes().starts_with(PREFIX.as_bytes()) || is_amds()
    }

    /// An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, value)| &**value)
            .filter(|value| !value.is_empty())
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.remove(name);
        self.0.push((name.into(), value.into()));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(key, _)| key != name);
    }

    /// The session that is named, or else one that is called after the segment that is.
    pub fn session(&self) -> Result<Option<SessionName>, BadName> {
        match self.get(SESSION) {
            Some(name) => name.to_string_lossy().parse().map(Some),
            None => Ok(self.named_segment().map(|segment| SessionName::after_program(segment.as_ref()))),
        }
    }

    /// A segment that commands are forwarded to is AMD's agent's, and not ours to watch.
    pub fn named_segment(&self) -> Option<&OsStr> {
        let segment = |name: &OsStr| name.to_string_lossy().parse::<Segment>().ok();
        let amds = AMD_SEGMENTS.iter().find_map(|variable| self.get(variable));
        self.get(SHM)
            .or(amds.filter(|amds| self.get(FORWARD).is_none_or(|forward| segment(forward) != segment(amds))))
    }

    /// Chooses a session, and forgets what `perftap run` handed down for a different one.
    pub fn set_session(&mut self, name: &str) {
        if self.launch().is_some() && self.get(SESSION).is_some_and(|inherited| inherited != name) {
            [SHM, OUTPUT, LAUNCH, FORWARD].into_iter().for_each(|variable| self.remove(variable));
        }
        self.set(SESSION, name);
    }

    pub fn launch(&self) -> Option<Launch> {
        self.get(LAUNCH)?.to_str()?.parse().ok()
    }

    pub fn segment(&self, session: &SessionName) -> Result<Segment, BadName> {
        match self.named_segment() {
            Some(name) => name.to_string_lossy().parse(),
            None => Ok(Segment::of(self.launch().map_or_else(|| geteuid().as_raw(), |l| l.uid), session)),
        }
    }

    /// Sets the variables that give `changes` back when they are read.
    pub fn set_changes(&mut self, changes: &Changes) {
        if !changes.sets.is_empty() {
            self.set(EVENTS, event::spell(&changes.sets));
        }
        if let Some(event) = &changes.sample_event {
            self.set(SAMPLE_EVENT, event::spell(&[vec![event.clone()]]));
        }
        if !changes.metrics.is_empty() {
            let definitions: Vec<String> =
                changes.metrics.iter().map(|m| format!("{}={}", m.name, m.formula)).collect();
            self.set(METRICS, definitions.join(";"));
        }
        if let Some(cpus) = &changes.cpus {
            self.set(CPUS, cpus.spelling());
        }
        match changes.period.map(Rate::Period).or(changes.hertz.map(Rate::Hertz)) {
            Some(Rate::Period(period)) => self.set(PERIOD, period.to_string()),
            Some(Rate::Hertz(hertz)) => {
                self.remove(PERIOD);
                self.set(FREQUENCY, hertz.to_string());
            }
            None => {}
        }
        if let Some(bytes) = changes.stack_bytes {
            self.set(STACK_SIZE, bytes.to_string());
        }
        if changes.off_cpu {
            self.set(OFF_CPU, "1");
        }
    }

    /// The CPU events among AMD's counters. They were written for another tool, so nothing in them is a fault.
    pub fn amd_counters(&self, catalog: &Catalog, notices: &mut Vec<String>) -> Vec<Vec<Event>> {
        let counters = self
            .parsed(AMD_COUNTERS, |text| pmc::parse(text, catalog, PassOver::AllUnknown), notices)
            .unwrap_or_default();
        notices.extend(counters.notices.iter().map(|notice| format!("{AMD_COUNTERS}: {notice}")));
        counters.sets
    }

    pub(super) fn parsed<T, E: fmt::Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
        faults: &mut Vec<String>,
    ) -> Option<T> {
        parse(&self.get(name)?.to_string_lossy())
            .map_err(|error| faults.push(format!("{name}: {error}")))
            .ok()
    }
}

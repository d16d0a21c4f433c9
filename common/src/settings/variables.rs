//! Reads and edits a copy of the environment variables that configure perftap.

use std::ffi::{OsStr, OsString};
use std::fmt;

use nix::unistd::geteuid;

use super::launch::Launch;
use super::names::*;
use crate::event::pmc::{self, SkipPolicy};
use crate::event::{self, Catalog, Event};
use crate::name::{BadName, Segment, SessionName};
use crate::spec::{Rate, SpecChanges};

/// The names and values of perftap's variables. Agents read this copy, since the job may change its
/// environment at any time.
#[derive(Clone, Debug, Default)]
pub struct Variables(pub Vec<(OsString, OsString)>);

impl Variables {
    pub fn of_this_process() -> Self {
        Self(std::env::vars_os().filter(|(name, _)| Self::includes(name)).collect())
    }

    /// Whether a variable of this name belongs in the copy.
    pub fn includes(name: &OsStr) -> bool {
        let is_amds = || AMD_SEGMENTS.iter().chain(&[AMD_COUNTERS, AMD_FLUSH]).any(|amds| name == *amds);
        name.as_encoded_bytes().starts_with(PREFIX.as_bytes()) || is_amds()
    }

    /// Returns a variable's value. An empty variable counts as unset.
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

    /// Returns the session that the variables name. If they name only a segment, it is called after that.
    pub fn session(&self) -> Result<Option<SessionName>, BadName> {
        match self.get(SESSION) {
            Some(name) => name.to_string_lossy().parse().map(Some),
            None => Ok(self.named_segment().map(|segment| SessionName::after_program(segment.as_ref()))),
        }
    }

    /// Returns the segment that the variables name explicitly.
    ///
    /// AMD's variable is ignored if commands are forwarded to its segment, since AMD's own agent reads
    /// that one.
    pub fn named_segment(&self) -> Option<&OsStr> {
        let parse_segment = |name: &OsStr| name.to_string_lossy().parse::<Segment>().ok();
        let is_forwarded_to = |name: &OsStr| {
            self.get(FORWARD).is_some_and(|forward| parse_segment(forward) == parse_segment(name))
        };
        let amd_segment = AMD_SEGMENTS.iter().find_map(|variable| self.get(variable));
        self.get(SHM).or(amd_segment.filter(|name| !is_forwarded_to(name)))
    }

    /// Chooses a session, and removes the variables that `perftap run` has set for a different one.
    pub fn set_session(&mut self, name: &str) {
        if self.launch().is_some() && self.get(SESSION).is_some_and(|inherited| inherited != name) {
            for variable in [SHM, OUTPUT, LAUNCH, FORWARD] {
                self.remove(variable);
            }
        }
        self.set(SESSION, name);
    }

    /// Whether the launcher has found seccomp filters that may kill the job for reading Python's frames.
    pub fn may_filters_kill_readers(&self) -> bool {
        self.get(SECCOMP).is_some_and(|filters| filters != "none")
            && self.get(SECCOMP_SPARES_READERS).is_none()
    }

    pub fn launch(&self) -> Option<Launch> {
        self.get(LAUNCH)?.to_str()?.parse().ok()
    }

    /// Returns the session's segment: the named one, or else the default for the user who launched the job.
    pub fn segment(&self, session: &SessionName) -> Result<Segment, BadName> {
        match self.named_segment() {
            Some(name) => name.to_string_lossy().parse(),
            None => Ok(Segment::of(
                self.launch().map_or_else(|| geteuid().as_raw(), |launch| launch.uid),
                session,
            )),
        }
    }

    /// Sets the variables that give `changes` back when they are read.
    pub fn set_changes(&mut self, changes: &SpecChanges) {
        if !changes.sets.is_empty() {
            let unscaled = changes.without_scales().sets;
            self.set(EVENTS, event::spell(&unscaled));
            if unscaled == changes.sets {
                self.remove(SCALED_EVENTS);
            } else {
                self.set(SCALED_EVENTS, event::spell(&changes.sets));
            }
        }
        if let Some(event) = &changes.sample_event {
            self.set(SAMPLE_EVENT, event::spell(&[vec![event.clone()]]));
        }
        if !changes.metrics.is_empty() {
            let definitions: Vec<String> =
                changes.metrics.iter().map(|metric| format!("{}={}", metric.name, metric.formula)).collect();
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

    /// Returns `sets` with the scales that the launcher has given them. The scales do not apply if the job has
    /// since chosen other events.
    pub(super) fn with_scales(&self, sets: Vec<Vec<Event>>) -> Vec<Vec<Event>> {
        let scaled_sets = self.parse_variable(SCALED_EVENTS, event::parse_sets, &mut Vec::new());
        let scaled = SpecChanges { sets: scaled_sets.unwrap_or_default(), ..SpecChanges::default() };
        if scaled.without_scales().sets == sets { scaled.sets } else { sets }
    }

    /// Returns the sets of CPU events among AMD's counters. Those were written for another tool, so
    /// whatever is wrong with them is only a notice.
    pub fn amd_counters(&self, catalog: &Catalog, notices: &mut Vec<String>) -> Vec<Vec<Event>> {
        let counters = self
            .parse_variable(AMD_COUNTERS, |text| pmc::parse(text, catalog, SkipPolicy::AllUnknown), notices)
            .unwrap_or_default();
        notices.extend(counters.notices.iter().map(|notice| format!("{AMD_COUNTERS}: {notice}")));
        counters.sets
    }

    /// Parses a variable if it is set. If that fails, adds a message to `errors` and returns `None`.
    pub(super) fn parse_variable<T, E: fmt::Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
        errors: &mut Vec<String>,
    ) -> Option<T> {
        match parse(&self.get(name)?.to_string_lossy()) {
            Ok(value) => Some(value),
            Err(error) => {
                errors.push(format!("{name}: {error}"));
                None
            }
        }
    }
}

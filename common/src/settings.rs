//! An agent's settings, and every environment variable that carries them.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use nix::unistd::geteuid;

use crate::clock::parse_duration;
use crate::cpus::Cpus;
use crate::event::pmc::{self, PassOver};
use crate::event::{self, Catalog, Event};
use crate::metric;
use crate::name::{BadName, Segment, SessionName};
use crate::process::{Pid, ProcessId};
use crate::rank::Rank;
use crate::spec::{self, Changes, Rate, Spec};

pub const PREFIX: &str = "PERFTAP_";
pub const SESSION: &str = "PERFTAP_SESSION";
pub const SHM: &str = "PERFTAP_SHM";
pub const OUTPUT: &str = "PERFTAP_OUTPUT";
pub const POLL: &str = "PERFTAP_POLL";
pub const FLUSH: &str = "PERFTAP_FLUSH";
pub const EVENTS: &str = "PERFTAP_EVENTS";
pub const FREQUENCY: &str = "PERFTAP_FREQUENCY";
pub const PERIOD: &str = "PERFTAP_PERIOD";
pub const SAMPLE_EVENT: &str = "PERFTAP_SAMPLE_EVENT";
pub const STACK_SIZE: &str = "PERFTAP_STACK_SIZE";
pub const METRICS: &str = "PERFTAP_METRICS";
pub const CPUS: &str = "PERFTAP_CPUS";
pub const OFF_CPU: &str = "PERFTAP_OFF_CPU";
pub const FORWARD: &str = "PERFTAP_FORWARD_SHM";
pub const LOG: &str = "PERFTAP_LOG";
pub const LIBRARY_DIR: &str = "PERFTAP_LIBRARY_DIR";
pub const SSH: &str = "PERFTAP_SSH";
pub const DEBUG_DIRS: &str = "PERFTAP_DEBUG_DIRS";
/// Set by perftap alone, for its helpers on other nodes: a site may preload every task, and they are no ranks.
pub const HELPER: &str = "PERFTAP_HELPER";
/// Set by `perftap run` alone; see [`Launch`].
pub const LAUNCH: &str = "PERFTAP_LAUNCH";

/// Set by perftap alone: the seccomp filters under which it has seen `perf_event_open` not to kill.
pub const SECCOMP: &str = "PERFTAP_SECCOMP";

/// AMD's variables, which count where ours are absent. The second is the first's name since ROCm 6.0.
const AMD_SEGMENTS: [&str; 2] = ["ROCPROFILER_ENABLE_AMDSYS", "ROCPROFILER_ENABLE_ROCSYS"];
const AMD_COUNTERS: &str = "ROCPROFILER_COUNTERS";
const AMD_FLUSH: &str = "ROCPROFILER_FLUSH_INTERVAL";

pub const DEFAULT_POLL: Duration = Duration::from_millis(100);

/// For a segment that is named from outside, whose writers are not ours and wake nobody.
const FOREIGN_POLL: Duration = Duration::from_millis(10);

/// Short enough that a killed job loses at most 250 ms, though a flush itself takes time.
pub const DEFAULT_FLUSH: Duration = Duration::from_millis(200);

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

    fn parsed<T, E: fmt::Display>(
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

#[derive(Clone, Debug)]
pub struct Settings {
    pub session: SessionName,
    pub segment: Segment,
    /// Absolute, since the job may change its directory.
    pub output: PathBuf,
    pub poll: Duration,
    pub flush: Duration,
    pub defaults: Spec,
    pub forward: Option<Segment>,
    /// Whether to open a window as the session begins.
    pub starts_at_once: bool,
    pub launch: Option<Launch>,
    pub log: Option<PathBuf>,
    /// See [`SECCOMP`].
    pub harmless_filters: Option<String>,
    /// What was wrong with the variables. Each such setting keeps its default.
    pub faults: Vec<String>,
    /// What was passed over in AMD's variables.
    pub notices: Vec<String>,
}

impl Settings {
    pub fn new(session: SessionName, variables: &Variables) -> Result<Self, BadName> {
        let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path);
        let mut faults = Vec::new();
        let mut notices = Vec::new();
        let sets = match variables.get(EVENTS) {
            Some(_) => variables.parsed(EVENTS, event::parse_sets, &mut faults).unwrap_or_default(),
            None => variables.amd_counters(&Catalog::default(), &mut notices),
        };
        let off_cpu = variables.get(OFF_CPU).is_some_and(|value| value != "0");
        let names = sets.iter().flatten().map(|event| event.name.as_str());
        let names: Vec<&str> = names.chain(metric::OFF_CPU.into_iter().filter(|_| off_cpu)).collect();
        let changes = Changes {
            off_cpu,
            metrics: variables
                .parsed(METRICS, |text| metric::parse(text, &names), &mut faults)
                .unwrap_or_default(),
            sets,
            cpus: variables.parsed(CPUS, Cpus::parse, &mut faults),
            sample_event: variables.parsed(SAMPLE_EVENT, event::parse_event, &mut faults),
            hertz: variables.parsed(FREQUENCY, spec::parse_hertz, &mut faults),
            period: variables.parsed(PERIOD, spec::parse_period, &mut faults),
            stack_bytes: variables.parsed(STACK_SIZE, spec::parse_stack_bytes, &mut faults),
        };
        let segment = variables.segment(&session)?;
        let poll = if variables.named_segment().is_some() { FOREIGN_POLL } else { DEFAULT_POLL };
        // To AMD's tool, 0 means no flushing at intervals.
        let amd_flush =
            variables.parsed(AMD_FLUSH, |text| text.trim().parse::<u64>(), &mut notices).filter(|ms| *ms > 0);
        let forward = variables.parsed(FORWARD, Segment::from_str, &mut faults);
        if forward.as_ref() == Some(&segment) {
            faults.push(format!(
                "commands cannot be forwarded to {segment}, which the session itself watches; choose another"
            ));
        }
        Ok(Self {
            forward: forward.filter(|forward| *forward != segment),
            starts_at_once: false,
            segment,
            output: absolute(variables.get(OUTPUT).map_or_else(|| session.default_output(), PathBuf::from)),
            poll: variables.parsed(POLL, parse_interval, &mut faults).unwrap_or(poll),
            flush: variables
                .parsed(FLUSH, parse_interval, &mut faults)
                .or(amd_flush.map(Duration::from_millis))
                .unwrap_or(DEFAULT_FLUSH),
            defaults: Spec::default().with(&changes),
            launch: variables.launch(),
            log: variables.get(LOG).map(|path| absolute(path.into())),
            harmless_filters: variables.get(SECCOMP).map(|filters| filters.to_string_lossy().into()),
            session,
            faults,
            notices,
        })
    }
}

/// Reads how often the agent does something. Below a millisecond it would compete with the job.
pub fn parse_interval(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        interval if interval < Duration::from_millis(1) => {
            Err(format!("{text:?} is too short; give 1ms or more"))
        }
        interval => Ok(interval),
    }
}

/// The process that `perftap run` became. Its descendants inherit this, so they still find their
/// session after changing user, and can be recognised after they are orphaned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub process: ProcessId,
    pub uid: u32,
    pub pid_namespace: u64,
    /// A descendant with another rank gets an agent of its own.
    pub rank: Option<u32>,
}

impl Launch {
    /// For this process, which is about to become `program`.
    pub fn of(process: ProcessId, program: &str) -> Self {
        let environ = std::fs::read("/proc/self/environ").unwrap_or_default();
        let rank = Rank::of_program(program, &environ).map(|rank| rank.number);
        Self { process, uid: geteuid().as_raw(), pid_namespace: pid_namespace(), rank }
    }

    /// Whether pids mean the same to this process as they did to the launched one.
    pub fn is_in_reach(&self) -> bool {
        self.pid_namespace == pid_namespace()
    }

    /// Whether `environ`, as `/proc` shows it, carries this launch.
    pub fn marks(&self, environ: &[u8]) -> bool {
        let entry = format!("{LAUNCH}={self}");
        environ.split(|byte| *byte == 0).any(|found| found == entry.as_bytes())
    }
}

fn pid_namespace() -> u64 {
    std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}.{}", self.process.pid, self.process.started, self.uid, self.pid_namespace)?;
        self.rank.iter().try_for_each(|rank| write!(f, ".{rank}"))
    }
}

impl FromStr for Launch {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut fields = text.split('.');
        let mut next = || fields.next().unwrap_or_default();
        let process = ProcessId { pid: Pid(next().parse()?), started: next().parse()? };
        Ok(Self { process, uid: next().parse()?, pid_namespace: next().parse()?, rank: next().parse().ok() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(variables: &Variables) -> Settings {
        Settings::new("demo".parse().unwrap(), variables).unwrap()
    }

    #[test]
    fn changes_survive_the_environment() {
        let changes = Changes {
            sets: event::parse_sets("faults:u,mem:0x10/8:w;{cycles,instructions}").unwrap(),
            metrics: metric::parse("a=\"mem:0x10/8:w\"/cs;ipc", &[]).unwrap(),
            cpus: Cpus::parse("1,70-72").ok(),
            sample_event: event::parse_event("faults").ok(),
            hertz: Some(49),
            period: None,
            off_cpu: true,
            stack_bytes: Some(4096),
        };
        let mut variables = Variables::default();
        variables.set(PERIOD, "7");
        variables.set_changes(&changes);
        assert_eq!(settings(&variables).defaults, Spec::default().with(&changes));
    }

    #[test]
    fn a_bad_variable_is_named_and_keeps_its_default() {
        let mut variables = Variables::default();
        variables.set(POLL, "often");
        let settings = settings(&variables);
        assert_eq!(settings.poll, DEFAULT_POLL);
        assert!(settings.faults[0].starts_with("PERFTAP_POLL: \"often\""));
    }
}

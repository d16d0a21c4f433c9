//! Reads an agent's settings from its environment variables.

mod launch;
mod names;
mod variables;

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

pub use self::launch::Launch;
pub use self::names::*;
pub use self::variables::Variables;
use crate::clock::{DurationError, parse_duration};
use crate::cpus::Cpus;
use crate::event::{self, Catalog};
use crate::metric;
use crate::name::{BadName, Segment, SessionName};
use crate::spec::{self, GpuSpec, Spec, SpecChanges};

const DEFAULT_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A segment that the user names is polled more often, because other tools write it and wake nobody.
const NAMED_SEGMENT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// This is short enough that a killed job loses at most 250 ms, even though a flush itself takes time.
const DEFAULT_FLUSH_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum IntervalError {
    #[error(transparent)]
    NotADuration(#[from] DurationError),
    #[error("{0:?} is too short; give 1ms or more")]
    TooShort(String),
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is neither on nor off; give 1 or 0")]
struct SwitchError(String);

/// What the ring buffers of a job's window belong to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RingOwner {
    /// The agent chooses, by the number of CPUs and the memory that it may lock.
    #[default]
    Auto,
    Cpu,
    Thread,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no kind of ring; give cpu, thread or auto")]
struct RingOwnerError(String);

/// What a launcher has found out for an agent's reading of Python's frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct PythonSettings {
    /// Whether the job is going to run Python, even if it does not yet.
    pub is_expected: bool,
    /// Whether a seccomp filter may kill the job for the readers' system calls.
    pub is_forbidden: bool,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub session: SessionName,
    pub segment: Segment,
    /// The directory of the recording. It is absolute, since the job may change its working directory.
    pub output: PathBuf,
    /// How often the agent looks for a command that has not woken it.
    pub poll: Duration,
    /// How often an open window is written to its file.
    pub flush: Duration,
    /// What a window measures unless its command says otherwise.
    pub defaults: Spec,
    pub rings: RingOwner,
    pub python: PythonSettings,
    pub gpu: GpuSpec,
    /// The segment of another tool's agent, to which commands are forwarded.
    pub forward: Option<Segment>,
    /// Whether to open a window as the session begins.
    pub starts_at_once: bool,
    pub launch: Option<Launch>,
    /// The agent's log file.
    pub log: Option<PathBuf>,
    /// The value of [`SECCOMP`].
    pub harmless_filters: Option<String>,
    /// A message for each variable that is wrong. Each such setting keeps its default.
    pub errors: Vec<String>,
    /// The messages about what was skipped in AMD's variables.
    pub notices: Vec<String>,
}

impl Settings {
    /// Reads the settings. This fails only if the segment's name is bad; any other mistake is listed in
    /// the result.
    pub fn new(session: SessionName, variables: &Variables) -> Result<Self, BadName> {
        let (mut errors, mut notices) = (Vec::new(), Vec::new());
        let changes = read_spec_changes(variables, &mut errors, &mut notices);
        let segment = variables.segment(&session)?;

        let mut forward = variables.parse_variable(FORWARD, Segment::from_str, &mut errors);
        if forward.as_ref() == Some(&segment) {
            errors.push(format!(
                "commands cannot be forwarded to {segment}, which the session itself watches; choose another"
            ));
            forward = None;
        }

        let default_poll = if variables.named_segment().is_some() {
            NAMED_SEGMENT_POLL_INTERVAL
        } else {
            DEFAULT_POLL_INTERVAL
        };
        let poll = variables.parse_variable(POLL, parse_interval, &mut errors).unwrap_or(default_poll);
        let amd_flush_ms =
            variables.parse_variable(AMD_FLUSH, |text| text.trim().parse::<u64>(), &mut notices);
        // To AMD's tool, 0 means no flushing at intervals.
        let default_flush =
            amd_flush_ms.filter(|ms| *ms > 0).map_or(DEFAULT_FLUSH_INTERVAL, Duration::from_millis);
        let flush = variables.parse_variable(FLUSH, parse_interval, &mut errors).unwrap_or(default_flush);

        let text_of = |name| variables.get(name).map(|value| value.to_string_lossy().into_owned());
        let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path);
        Ok(Self {
            output: absolute(variables.get(OUTPUT).map_or_else(|| session.default_output(), PathBuf::from)),
            session,
            segment,
            poll,
            flush,
            defaults: Spec::default().with(&changes),
            rings: variables.parse_variable(RINGS, parse_ring_owner, &mut errors).unwrap_or_default(),
            python: PythonSettings {
                is_expected: variables.get(EXPECTS_PYTHON).is_some(),
                is_forbidden: variables.may_filters_kill_readers(),
            },
            gpu: GpuSpec {
                traces: variables.get(GPU).is_some(),
                obstacles: text_of(GPU_OBSTACLES).unwrap_or_default(),
                monitor: text_of(GPU_MONITOR),
            },
            forward,
            starts_at_once: false,
            launch: variables.launch(),
            log: variables.get(LOG).map(|path| absolute(path.into())),
            harmless_filters: text_of(SECCOMP),
            errors,
            notices,
        })
    }
}

/// Reads the variables that say what windows measure.
fn read_spec_changes(
    variables: &Variables,
    errors: &mut Vec<String>,
    notices: &mut Vec<String>,
) -> SpecChanges {
    let sets = match variables.get(EVENTS) {
        Some(_) => variables
            .with_scales(variables.parse_variable(EVENTS, event::parse_sets, errors).unwrap_or_default()),
        None => variables.amd_counters(&Catalog::default(), notices),
    };
    let off_cpu = variables.parse_variable(OFF_CPU, parse_switch, errors).unwrap_or(false);
    let mut counter_names: Vec<&str> = sets.iter().flatten().map(|event| event.name.as_str()).collect();
    if off_cpu {
        counter_names.extend(metric::OFF_CPU);
    }
    SpecChanges {
        off_cpu,
        metrics: variables
            .parse_variable(METRICS, |text| metric::parse(text, &counter_names), errors)
            .unwrap_or_default(),
        sets,
        cpus: variables.parse_variable(CPUS, Cpus::parse, errors),
        sample_event: variables.parse_variable(SAMPLE_EVENT, event::parse_event, errors),
        hertz: variables.parse_variable(FREQUENCY, spec::parse_hertz, errors),
        period: variables.parse_variable(PERIOD, spec::parse_period, errors),
        stack_bytes: variables.parse_variable(STACK_SIZE, spec::parse_stack_bytes, errors),
    }
}

fn parse_switch(text: &str) -> Result<bool, SwitchError> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(SwitchError(text.into())),
    }
}

fn parse_ring_owner(text: &str) -> Result<RingOwner, RingOwnerError> {
    match text.trim().to_ascii_lowercase().trim_start_matches("per-") {
        "auto" => Ok(RingOwner::Auto),
        "cpu" | "cpus" => Ok(RingOwner::Cpu),
        "thread" | "threads" => Ok(RingOwner::Thread),
        _ => Err(RingOwnerError(text.into())),
    }
}

/// Parses how often the agent does something. Below a millisecond it would compete with the job.
pub fn parse_interval(text: &str) -> Result<Duration, IntervalError> {
    let interval = parse_duration(text)?;
    if interval < Duration::from_millis(1) {
        return Err(IntervalError::TooShort(text.into()));
    }
    Ok(interval)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(variables: &Variables) -> Settings {
        Settings::new("demo".parse().unwrap(), variables).unwrap()
    }

    #[test]
    fn changes_survive_the_environment() {
        let changes = SpecChanges {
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
    fn scales_stay_out_of_the_variable_that_a_released_agent_reads() {
        let sets = event::parse_sets("1/config=2,scale=0.25,unit=MiB,name=paged/,cs").unwrap();
        let changes = SpecChanges { sets, ..SpecChanges::default() };
        let mut variables = Variables::default();
        variables.set_changes(&changes);
        assert!(!variables.get(EVENTS).unwrap().to_string_lossy().contains("scale"));
        assert_eq!(settings(&variables).defaults.scales().len(), 1);

        variables.set(EVENTS, "cs");
        let defaults = settings(&variables).defaults;
        assert_eq!((defaults.counters.len(), defaults.scales().len()), (1, 0));
    }

    #[test]
    fn a_bad_variable_is_named_and_keeps_its_default() {
        let mut variables = Variables::default();
        variables.set(POLL, "often");
        let settings = settings(&variables);
        assert_eq!(settings.poll, DEFAULT_POLL_INTERVAL);
        assert!(settings.errors[0].starts_with("PERFTAP_POLL: \"often\""));
    }

    #[test]
    fn a_switch_is_read_as_people_write_it() {
        let read = |text: &str| {
            let settings = settings(&Variables(vec![(OFF_CPU.into(), text.into())]));
            settings.errors.is_empty().then_some(settings.defaults.off_cpu)
        };
        assert_eq!(["1", "true", "Yes", "ON "].map(read), [Some(true); 4]);
        assert_eq!(["0", "False", "no", "off", ""].map(read), [Some(false); 5]);
        assert_eq!(read("maybe"), None);
    }
}

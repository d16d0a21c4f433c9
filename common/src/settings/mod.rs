//! An agent's settings, as its environment gives them.

mod launch;
mod names;
mod variables;

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

pub use self::launch::Launch;
pub use self::names::*;
pub use self::variables::Variables;
use crate::clock::parse_duration;
use crate::cpus::Cpus;
use crate::event::{self, Catalog};
use crate::metric;
use crate::name::{BadName, Segment, SessionName};
use crate::spec::{self, Changes, Spec};

const DEFAULT_POLL: Duration = Duration::from_millis(100);

/// For a segment that is named from outside, whose writers are not ours and wake nobody.
const FOREIGN_POLL: Duration = Duration::from_millis(10);

/// Short enough that a killed job loses at most 250 ms, though a flush itself takes time.
const DEFAULT_FLUSH: Duration = Duration::from_millis(200);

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
        let off_cpu = variables.parsed(OFF_CPU, parse_switch, &mut faults).unwrap_or(false);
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

fn parse_switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(format!("{text:?} is neither on nor off; give 1 or 0")),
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

    #[test]
    fn a_switch_is_read_as_people_write_it() {
        let read = |text: &str| {
            let settings = settings(&Variables(vec![(OFF_CPU.into(), text.into())]));
            settings.faults.is_empty().then_some(settings.defaults.off_cpu)
        };
        assert_eq!(["1", "true", "Yes", "ON "].map(read), [Some(true); 4]);
        assert_eq!(["0", "False", "no", "off", ""].map(read), [Some(false); 5]);
        assert_eq!(read("maybe"), None);
    }
}

//! The groups of flags that several verbs share, each with its conversion to the plain options that the
//! lower layers take.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use perftap_common::clock::parse_duration;
use perftap_common::control::{MAX_KEPT, validate_label};
use perftap_common::cpus::{self, Cpus};
use perftap_common::event::Event;
use perftap_common::name::{Segment, SessionName};
use perftap_common::settings::parse_interval;
use perftap_common::spec;

use super::{timeouts, times};
use crate::launch::plan::LaunchOptions;
use crate::recording::filter::{Filter, FrameChoice, RankList, WallThreads};
use crate::recording::period::{ClockTime, Period};
use crate::recording::stretch::{Moment, Stretch};
use crate::session::cluster::slurm::JobId;
use crate::session::cluster::{HostList, NodeList, Nodes};
use crate::session::find::SessionSelector;
use crate::session::options::{MeasureOptions, RegionEntry, ScheduleOptions, check_condition_syntax};
use crate::session::verbs::ControlOptions;
use crate::session::{libpfm, recording_directory};
use crate::support::failure::Failure;

#[derive(Args, Clone, Copy)]
pub struct JsonFlag {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct SessionFlags {
    /// The session [default: $PERFTAP_SESSION, the Slurm job, or the only one there is]
    #[arg(short, long, value_name = "NAME")]
    session: Option<SessionName>,
    /// The segment of the command word, verbatim [default: perftap.UID.NAME]
    // The aliases are rocprofv2's flags. They take the name of the segment, which `rocsys launch` derives
    // from that of the session.
    #[arg(long, value_name = "SEGMENT", visible_aliases = ["roc-sys", "amd-sys"])]
    shm: Option<Segment>,
    /// The segment that AMD's controller uses for this session name
    #[arg(long, value_name = "NAME", visible_alias = "amdsys", conflicts_with = "shm")]
    rocsys: Option<String>,
}

impl SessionFlags {
    pub fn selector(&self) -> SessionSelector {
        let segment = self.shm.clone().or_else(|| self.rocsys.as_deref().map(Segment::of_rocsys));
        SessionSelector { name: self.session.clone(), segment }
    }
}

#[derive(Args)]
pub struct ForwardFlag {
    /// Also send each command to the agent of AMD's that watches this segment
    #[arg(long, value_name = "SEGMENT")]
    pub forward_shm: Option<Segment>,
}

#[derive(Args)]
pub struct NodeFlags {
    /// Reach every node of this Slurm job, through srun
    #[arg(long, value_name = "ID")]
    job: Option<JobId>,
    /// Reach these hosts through ssh, as in n[1-4],login
    #[arg(long, value_name = "LIST", conflicts_with = "job")]
    hosts: Option<HostList>,
}

impl NodeFlags {
    pub fn of_job(job: Option<JobId>) -> Self {
        Self { job, hosts: None }
    }

    /// Returns whether the verb is for other nodes.
    pub fn is_remote(&self) -> bool {
        self.job.is_some() || self.hosts.is_some()
    }

    /// Returns the nodes to reach, or `None` if the verb is for this one.
    ///
    /// Each node may take two descriptors, so this also raises the limits of the process. The library
    /// leaves those to the program that it is in.
    pub fn prepare(&self) -> Option<Nodes> {
        let list = self.job.clone().map(NodeList::Job).or_else(|| self.hosts.clone().map(NodeList::Hosts))?;
        perftap_agent::outside::raise_limits();
        Some(Nodes { list, program: std::env::current_exe().unwrap_or_default() })
    }

    /// Returns the directory that the session records in, on the nodes or on this machine.
    pub fn find_recording(&self, session: &SessionFlags) -> anyhow::Result<PathBuf> {
        match self.prepare() {
            Some(nodes) => recording_directory::find_on_nodes(&session.selector(), &nodes),
            None => recording_directory::find(&session.selector()),
        }
    }
}

#[derive(Args)]
pub struct ControlFlags {
    #[command(flatten)]
    pub session: SessionFlags,
    #[command(flatten)]
    pub nodes: NodeFlags,
    /// Go on without the agents and nodes that refuse or are silent
    #[arg(long)]
    pub partial: bool,
    /// How long to wait for the agents
    #[arg(long, value_name = "TIME", default_value = timeouts::COMMAND.as_str(), value_parser = parse_duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub forward: ForwardFlag,
    #[command(flatten)]
    pub format: JsonFlag,
}

impl ControlFlags {
    pub fn options(&self) -> ControlOptions {
        ControlOptions {
            selector: self.session.selector(),
            timeout: self.timeout,
            is_partial: self.partial,
            forward_to: self.forward.forward_shm.clone(),
        }
    }
}

#[derive(Args)]
pub struct SetupFlags {
    /// The directory to record in [default: perftap-NAME]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// How often the agent looks for a bare command [default: 100ms]
    #[arg(long, value_name = "TIME", value_parser = parse_interval)]
    poll: Option<Duration>,
    /// How often counters are read and an open window is written out [default: 200ms]
    #[arg(long, visible_alias = "interval", value_name = "TIME", value_parser = parse_interval)]
    flush: Option<Duration>,
}

impl SetupFlags {
    pub fn is_any_given(&self) -> bool {
        self.output.is_some() || self.poll.is_some() || self.flush.is_some()
    }

    pub fn options(
        &self,
        session: &SessionFlags,
        forward: &ForwardFlag,
        measure: &MeasureFlags,
    ) -> LaunchOptions {
        LaunchOptions {
            selector: session.selector(),
            output: self.output.clone(),
            poll: self.poll,
            flush: self.flush,
            forward_to: forward.forward_shm.clone(),
            measure: measure.options(),
        }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "What to measure")]
pub struct MeasureFlags {
    /// The events to count, in perf's syntax, separated by commas
    #[arg(short, long = "events", visible_alias = "event", value_name = "EVENTS")]
    events: Vec<String>,
    /// Sets of events that windows take in turn: `pmc:` lines, or rocprofv3's YAML or JSON
    #[arg(short, long, value_name = "FILE", conflicts_with = "events")]
    input: Option<PathBuf>,
    /// A metric to derive, as in 'faults-per-ms=page-faults/task-clock*1e6'
    #[arg(long = "metric", value_name = "NAME=FORMULA")]
    metrics: Vec<String>,
    /// Samples a second; max for the most that the kernel allows, 0 for counters only
    /// [default: 999, and 249 for Python]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = spec::parse_hertz)]
    frequency: Option<u64>,
    /// Sample every so many events instead, as in 5000 or 1M
    #[arg(short = 'c', long, conflicts_with = "frequency", value_parser = spec::parse_period)]
    period: Option<u64>,
    /// The event to sample on [default: cpu-clock]
    #[arg(long, value_name = "EVENT", value_parser = |text: &str| libpfm::catalog().parse_event(text))]
    sample_event: Option<Event>,
    /// How much of the stack to unwind, up to 64K [default: 32K, and 64K for Python]
    #[arg(long, value_name = "BYTES", value_parser = spec::parse_stack_bytes)]
    stack_size: Option<u32>,
    /// Also measure how long each thread is blocked or waits for a CPU
    #[arg(long, conflicts_with_all = ["all_cpus", "cpus"])]
    off_cpu: bool,
    /// Measure every CPU, whatever runs on it
    #[arg(short, long)]
    all_cpus: bool,
    /// Measure these CPUs, as in 0,2-5
    #[arg(short = 'C', long, visible_alias = "cpu", value_name = "CPUS", value_parser = Cpus::parse)]
    cpus: Option<Cpus>,
}

impl MeasureFlags {
    pub fn options(&self) -> MeasureOptions {
        let flags = self.clone();
        MeasureOptions {
            events: flags.events,
            input: flags.input,
            input_text: None,
            metrics: flags.metrics,
            frequency: flags.frequency,
            period: flags.period,
            sample_event: flags.sample_event,
            stack_size: flags.stack_size,
            off_cpu: flags.off_cpu,
            all_cpus: flags.all_cpus,
            cpus: flags.cpus,
            traces_gpu: false,
        }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "When to measure")]
pub struct ScheduleFlags {
    /// A name for the window
    #[arg(short, long, value_parser = validate_label)]
    label: Option<String>,
    /// Have the agents close the window after this long, as in 10s
    #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Open it after this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    after: Option<Duration>,
    /// Open it at a time, as in 14:30, "2027-01-31 02:00" or @UNIX-SECONDS
    #[arg(long, value_name = "TIME", value_parser = times::parse_future, conflicts_with = "after")]
    at: Option<u64>,
    /// Open one again and again, this far apart
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with_all = ["condition", "at_region"])]
    every: Option<Duration>,
    /// Open it once this holds, as in 'cpus < 0.5 for 2s'
    #[arg(long = "when", value_name = "EXPR", value_parser = parse_condition)]
    condition: Option<String>,
    /// Open it as a region is entered for the Nth time, as in step:100
    #[arg(long, value_name = "NAME[:N]", conflicts_with = "condition")]
    at_region: Option<RegionEntry>,
    /// How many times to fire; 0 for no end [default: 1, and no end with --every]
    #[arg(long, value_name = "N")]
    count: Option<u32>,
    /// Keep only the latest N of these windows on disk
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_KEPT)))]
    keep: Option<u32>,
    /// Hold the latest stretch in memory, for `snapshot` or a trigger to save
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "duration")]
    last: Option<Duration>,
}

impl ScheduleFlags {
    pub fn options(&self) -> ScheduleOptions {
        let Self { label, duration, after, at, every, condition, at_region, count, keep, last } =
            self.clone();
        ScheduleOptions {
            label,
            duration,
            after,
            at_unix_ns: at,
            every,
            condition,
            at_region,
            count,
            keep,
            last,
        }
    }
}

fn parse_condition(text: &str) -> Result<String, Failure> {
    check_condition_syntax(text)?;
    Ok(text.into())
}

#[derive(Args)]
pub struct SelectionFlags {
    /// The recording [default: the session's]
    #[arg(value_name = "DIR", conflicts_with_all = ["job", "hosts"])]
    pub directory: Option<PathBuf>,
    /// Only these windows: a number, a label, last, or a list such as 3-9,12; label=1 is the label "1"
    #[arg(short, long, value_name = "WINDOWS", alias = "windows")]
    pub window: Option<String>,
    #[command(flatten)]
    pub many: ManyWindowsFlags,
    #[command(flatten)]
    pub session: SessionFlags,
    #[command(flatten)]
    pub nodes: NodeFlags,
    #[command(flatten)]
    pub filter: FilterFlags,
}

impl SelectionFlags {
    /// Returns the directory of the recording.
    pub fn find_directory(&self) -> anyhow::Result<PathBuf> {
        match &self.directory {
            Some(directory) => Ok(directory.clone()),
            None => self.nodes.find_recording(&self.session),
        }
    }
}

#[derive(Args, Clone, Copy)]
pub struct ManyWindowsFlags {
    /// Only windows that began at this time or later, as in 14:30, "2027-01-31 02:00", yesterday or 2h
    #[arg(long, value_name = "TIME", value_parser = times::parse_past, allow_hyphen_values = true)]
    since: Option<ClockTime>,
    /// Only windows that began by this time
    #[arg(long, value_name = "TIME", value_parser = times::parse_past, allow_hyphen_values = true)]
    until: Option<ClockTime>,
    /// Read the chosen windows as one
    #[arg(long)]
    pub merge: bool,
}

impl ManyWindowsFlags {
    pub fn period(self) -> Period {
        Period { since: self.since, until: self.until }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Which samples")]
pub struct FilterFlags {
    /// Only a stretch, counters included, from this time: 1.5s after the window's start, -2s before its end, or 14:30:05
    #[arg(long, value_name = "TIME", value_parser = times::parse_moment, allow_hyphen_values = true)]
    from: Option<Moment>,
    /// Only a stretch up to this time
    #[arg(long, value_name = "TIME", value_parser = times::parse_moment, allow_hyphen_values = true)]
    to: Option<Moment>,
    /// Only those of these ranks, as in 0,2-5
    #[arg(long, value_name = "RANKS")]
    rank: Option<RankList>,
    /// Only those of a process, by pid or command
    #[arg(long, visible_alias = "pid", value_name = "PROCESS")]
    process: Option<String>,
    /// Only those of a thread, by tid or name
    #[arg(long, visible_alias = "tid", value_name = "THREAD")]
    thread: Option<String>,
    /// Only those on these CPUs, as in 0,2-5
    #[arg(long, value_name = "CPUS", value_parser = |text: &str| cpus::parse_list(text).ok_or("write it like 0,2-5"))]
    cpu: Option<BTreeSet<u32>>,
    /// Only those in this region or below it: a name, or the end of a path such as step/solve
    #[arg(long, value_name = "REGION")]
    region: Option<String>,
    /// Which frames their stacks show [default: all]
    #[arg(long, value_name = "WHICH", ignore_case = true)]
    frames: Option<FrameChoice>,
    /// Weigh stacks by time on and off the CPU together; the window needs --off-cpu
    #[arg(long)]
    wall: bool,
    /// Weigh stacks by the GPU time that they launched, with the kernel on top; the job needs `run --gpu`
    #[arg(long, conflicts_with_all = ["wall", "cpu"])]
    gpu: bool,
}

impl FilterFlags {
    pub fn filter(&self) -> Filter {
        let Self { from, to, rank, process, thread, cpu, region, frames, wall, gpu } = self.clone();
        let wall = wall.then_some(if thread.is_some() { WallThreads::All } else { WallThreads::NotIdle });
        let stretch = (from.is_some() || to.is_some()).then_some(Stretch { from, to });
        Filter { rank, process, thread, cpu, region, frames, wall, gpu, stretch }
    }
}

//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use perftap_common::clock::{self, parse_duration};
use perftap_common::control::{MAX_LABEL_BYTES, Request};
use perftap_common::name::{Segment, SessionName};
use perftap_common::settings::parse_interval;
use perftap_common::spec::Changes;

use crate::what::What;

/// Open and close measured windows on a running job.
#[derive(Parser)]
#[command(
    name = "perftap",
    version,
    max_term_width = 100,
    after_help = "\
Example:
  perftap run -s demo -- xz -T2 -k big.tar &
  perftap start -s demo --label warm; sleep 5; perftap stop -s demo
  perftap exit -s demo

Exit status: 0 done, 1 failed, 2 wrong usage, 3 no such session, 4 some agent did not answer."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Become a command, with an idle agent inside it
    #[command(after_help = "Example:\n  perftap run -s demo -- xz -T2 -k big.tar")]
    Run(Run),
    /// Give a running process and its descendants an agent, from outside
    #[command(after_help = "Example:\n  perftap attach -s cache $(pidof redis-server)")]
    Attach(Attach),
    /// Open a window; returns once every agent measures
    #[command(after_help = "Example:\n  perftap start -s demo --label warm --for 1m")]
    Start(Start),
    /// Close the window and print its summary
    #[command(after_help = "Example:\n  perftap stop -s demo")]
    Stop(Control),
    /// Close an open window and retire the agents; the job goes on
    #[command(after_help = "Example:\n  perftap exit -s demo")]
    Exit(Control),
    /// Take one window and print its summary: for a time, or over a whole command
    #[command(after_help = "Examples:\n  perftap record -s demo --for 5s\n  perftap record -- make -j2")]
    Record(Record),
    /// List this user's live sessions
    Ls(Format),
    /// Show a session's agents
    Status(Status),
    /// Remove what dead jobs left in /dev/shm
    Clean(Format),
    /// Summarize the windows of a recording
    #[command(after_help = "Example:\n  perftap report perftap-demo -w warm")]
    Report(Report),
    /// Write a recording's samples for another tool
    #[command(after_help = "Example:\n  perftap export perftap-demo -w 2 --format folded -o stacks.txt")]
    Export(Export),
    /// List events and metrics, and whether this user can have each here
    #[command(after_help = "Example:\n  perftap list cache")]
    List(List),
    /// Say what can be measured here, and what would enable the rest
    Doctor(Format),
    /// Print the path of the library to preload
    #[command(
        after_help = "Example:\n  LD_PRELOAD=$(perftap lib-path) PERFTAP_SESSION=demo PERFTAP_OUTPUT=out ./job"
    )]
    LibPath(Format),
    /// The process of an outside agent
    #[command(hide = true)]
    Agent { pid: Option<u32> },
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Which {
    /// The session [default: $PERFTAP_SESSION, the Slurm job, or the only one there is]
    #[arg(short, long, value_name = "NAME")]
    pub session: Option<SessionName>,
    /// The segment of the command word, verbatim [default: perftap.UID.NAME]
    #[arg(long, value_name = "SEGMENT")]
    shm: Option<Segment>,
    /// The segment that AMD's controller uses for this session name
    #[arg(long, value_name = "NAME", conflicts_with = "shm")]
    rocsys: Option<String>,
}

impl Which {
    pub fn segment(&self) -> Option<Segment> {
        self.shm.clone().or_else(|| self.rocsys.as_deref().map(Segment::of_rocsys))
    }
}

#[derive(Args)]
pub struct Forward {
    /// Also send each command to the agent of AMD's that watches this segment
    #[arg(long, value_name = "SEGMENT")]
    pub forward_shm: Option<Segment>,
}

#[derive(Args)]
pub struct Naming {
    /// A name for the window
    #[arg(short, long, value_parser = parse_label)]
    pub label: Option<String>,
    /// Have the agents close the window after this long, as in 10s
    #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
    pub duration: Option<Duration>,
}

impl Naming {
    pub fn request(&self, changes: Changes) -> Request {
        Request { label: self.label.clone(), changes, duration_ns: self.duration.map(clock::nanos) }
    }
}

fn parse_label(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("a label cannot be empty; give one, or leave --label out".into()),
        label if label.len() > MAX_LABEL_BYTES => {
            Err(format!("a label has at most {MAX_LABEL_BYTES} bytes; shorten it"))
        }
        label => Ok(label.into()),
    }
}

/// The settings of a session that is yet to begin.
#[derive(Args)]
pub struct Setup {
    /// The directory to record in [default: perftap-NAME]
    #[arg(short, long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// How often the agent looks for a bare command [default: 100ms]
    #[arg(long, value_name = "TIME", value_parser = parse_interval)]
    pub poll: Option<Duration>,
    /// How often counters are read and an open window is written out [default: 200ms]
    #[arg(long, visible_alias = "interval", value_name = "TIME", value_parser = parse_interval)]
    pub flush: Option<Duration>,
}

#[derive(Args)]
pub struct Control {
    #[command(flatten)]
    pub which: Which,
    /// How long to wait for the agents
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub forward: Forward,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub which: Which,
    #[command(flatten)]
    pub setup: Setup,
    #[command(flatten)]
    pub forward: Forward,
    /// Measure from a process of its own, and put nothing into the job
    #[arg(long)]
    pub outside: bool,
    /// Open a window before the command begins
    #[arg(long, conflicts_with = "forward_shm")]
    pub start: bool,
    #[command(flatten)]
    pub naming: Naming,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub what: What,
}

#[derive(Args)]
pub struct Attach {
    /// The process; with -a or -C there need be none
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub pid: Option<u32>,
    #[command(flatten)]
    pub forward: Forward,
    #[command(flatten)]
    pub which: Which,
    #[command(flatten)]
    pub setup: Setup,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub what: What,
}

#[derive(Args)]
pub struct Start {
    #[command(flatten)]
    pub control: Control,
    #[command(flatten)]
    pub naming: Naming,
    #[command(flatten)]
    pub what: What,
}

#[derive(Args)]
pub struct Record {
    #[command(flatten)]
    pub setup: Setup,
    /// A command to measure from beginning to end, instead of a session's job
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub start: Start,
}

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub which: Which,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Selection {
    /// The recording [default: the session's]
    #[arg(value_name = "DIR")]
    pub directory: Option<PathBuf>,
    /// Only this window, by number or label
    #[arg(short, long)]
    pub window: Option<String>,
    #[command(flatten)]
    pub which: Which,
}

#[derive(Args)]
pub struct List {
    /// Only those with this in their name or meaning
    pub pattern: Option<String>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    pub selection: Selection,
    /// A metric to derive from the recorded counters
    #[arg(long = "metric", value_name = "NAME=FORMULA")]
    pub metrics: Vec<String>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    pub selection: Selection,
    /// The format to write
    #[arg(long, ignore_case = true)]
    pub format: ExportFormat,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    pub output: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    /// One line for each stack, as flame graph tools read
    Folded,
}

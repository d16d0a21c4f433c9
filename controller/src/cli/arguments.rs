//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use perftap_common::clock::parse_duration;
use perftap_common::control::parse_label;
use perftap_common::name::{Segment, SessionName};
use perftap_common::settings::parse_interval;

use crate::output::export;
use crate::output::text::detail::By;
use crate::recording::filter::Filter;
use crate::session::cluster::hosts::{self, Hosts};
use crate::session::cluster::slurm;
use crate::session::measure_options::What;
use crate::session::schedule_options::When;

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
    /// Open everything now, so that the next start is immediate
    #[command(after_help = "Example:\n  perftap arm -s demo -F 4000")]
    Arm(Arm),
    /// Open a window; returns once every agent measures
    #[command(
        after_help = "Examples:\n  perftap start -s demo --label warm --for 1m\n  perftap start --job 42 --every 10m --for 5s --keep 100\n  perftap start --last 30s --when 'cpus < 0.5 for 2s'"
    )]
    Start(Start),
    /// Close the window and print its summary; cancel what is pending
    #[command(after_help = "Example:\n  perftap stop -s demo")]
    Stop(Control),
    /// Save what the flight recorder holds as a window
    #[command(
        after_help = "Example:\n  perftap start -s demo --last 30s; perftap snapshot -s demo --label stall"
    )]
    Snapshot(Snapshot),
    /// Close an open window and retire the agents; the job goes on
    #[command(after_help = "Example:\n  perftap exit -s demo")]
    Exit(Control),
    /// Take one window and print its summary: for a time, or over a whole command
    #[command(after_help = "Examples:\n  perftap record -s demo --for 5s\n  perftap record -- make -j2")]
    Record(Record),
    /// List this user's live sessions
    #[command(after_help = "Example:\n  perftap ls --hosts 'n[1-4]'")]
    Ls(Everywhere),
    /// Show a session's agents
    #[command(after_help = "Examples:\n  perftap status -s demo\n  perftap status --job 42")]
    Status(Status),
    /// Remove what dead jobs left in /dev/shm
    #[command(after_help = "Example:\n  perftap clean")]
    Clean(Everywhere),
    /// Show a recording: all its windows side by side, or one in depth
    #[command(
        after_help = "Examples:\n  perftap report perftap-demo -w warm --by thread\n  perftap report perftap-demo --html demo.html"
    )]
    Report(Report),
    /// Say what is different between two windows, and whether that is more than chance
    #[command(
        after_help = "Examples:\n  perftap diff perftap-demo warm slow\n  perftap diff new old:1 1 --fail-if 'largest-gain > 5'"
    )]
    Diff(Diff),
    /// Watch sessions live; space opens and closes a window
    #[command(after_help = "Example:\n  perftap top -s demo")]
    Top(Which),
    /// Write a recording for another tool
    #[command(after_help = "Example:\n  perftap export perftap-demo -w 2 --format folded -o stacks.txt")]
    Export(Export),
    /// List events and metrics, and whether this user can have each here
    #[command(after_help = "Example:\n  perftap list cache")]
    List(List),
    /// Say what can be measured here, and what would enable the rest
    #[command(after_help = "Example:\n  perftap doctor")]
    Doctor(Format),
    /// Print the path of the library to preload or link
    #[command(
        after_help = "Example:\n  LD_PRELOAD=$(perftap lib-path) PERFTAP_SESSION=demo PERFTAP_OUTPUT=out ./job"
    )]
    LibPath(LibPath),
    /// Print the script that completes perftap's verbs and options in a shell
    #[command(after_help = "Example:\n  source <(perftap completions bash)")]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages
    #[command(after_help = "Example:\n  perftap man ~/.local/share/man/man1")]
    Man {
        /// The directory to write them in
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
    /// The process of an outside agent
    #[command(hide = true)]
    Agent { pid: Option<u32> },
    /// The helper on one node of a job
    #[command(hide = true)]
    Node,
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
    // rocprofv2's flags take the segment's name, which `rocsys launch` has derived from the session's.
    #[arg(long, value_name = "SEGMENT", visible_aliases = ["roc-sys", "amd-sys"])]
    shm: Option<Segment>,
    /// The segment that AMD's controller uses for this session name
    #[arg(long, value_name = "NAME", visible_alias = "amdsys", conflicts_with = "shm")]
    rocsys: Option<String>,
}

impl Which {
    pub fn of(session: Option<SessionName>, shm: Option<Segment>) -> Self {
        Self { session, shm, rocsys: None }
    }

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

#[derive(Args, Clone)]
pub struct Where {
    /// Reach every node of this Slurm job, through srun
    #[arg(long, value_name = "ID", value_parser = slurm::parse_id)]
    pub job: Option<String>,
    /// Reach these hosts through ssh, as in n[1-4],login
    #[arg(long, value_name = "LIST", value_parser = hosts::parse, conflicts_with = "job")]
    pub hosts: Option<Hosts>,
}

impl Where {
    pub fn is_elsewhere(&self) -> bool {
        self.job.is_some() || self.hosts.is_some()
    }
}

#[derive(Args)]
pub struct Everywhere {
    #[command(flatten)]
    pub place: Where,
    /// How long to wait for the nodes
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Arm {
    #[command(flatten)]
    control: Control,
    #[command(flatten)]
    what: What,
}

impl From<Arm> for Start {
    fn from(Arm { control, what }: Arm) -> Self {
        Self { control, when: When::default(), what }
    }
}

#[derive(Args)]
pub struct Snapshot {
    #[command(flatten)]
    pub control: Control,
    /// A name for the window
    #[arg(short, long, value_parser = parse_label)]
    pub label: Option<String>,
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
    #[command(flatten)]
    pub place: Where,
    /// Go on without the agents and nodes that refuse or are silent
    #[arg(long)]
    pub partial: bool,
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
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub when: When,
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
    pub when: When,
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
    pub everywhere: Everywhere,
}

#[derive(Args)]
pub struct Selection {
    /// The recording [default: the session's]
    #[arg(value_name = "DIR")]
    pub directory: Option<PathBuf>,
    /// Only this window, by number or label; label=1 is the label "1"
    #[arg(short, long)]
    pub window: Option<String>,
    #[command(flatten)]
    pub which: Which,
    #[command(flatten)]
    pub filter: Filter,
}

#[derive(Args)]
pub struct LibPath {
    /// Print the directory that holds it, with perftap.h and perftap.pc
    #[arg(long)]
    pub include_dir: bool,
    #[command(flatten)]
    pub format: Format,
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
    /// Break the samples and counters down
    #[arg(long, value_name = "WHAT", value_delimiter = ',', ignore_case = true)]
    pub by: Vec<By>,
    /// Show a function's callers, callees and lines
    #[arg(short, long, value_name = "NAME")]
    pub function: Option<String>,
    /// How many rows a table has
    #[arg(long, value_name = "N", default_value_t = 20)]
    pub top: usize,
    /// Write one page that needs no network, with charts and flame graphs
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// A metric to derive from the recorded counters
    #[arg(long = "metric", value_name = "NAME=FORMULA")]
    pub metrics: Vec<String>,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub selection: Selection,
}

#[derive(Args)]
pub struct Diff {
    /// Two windows, each a number, a label or OTHERDIR:WINDOW, after their recording [default: the session's]
    #[arg(value_name = "[DIR] A B", num_args = 2..=3, required = true)]
    pub operands: Vec<PathBuf>,
    /// Exit with 1 if this holds, as in 'b.task-clock > 1.1 * a.task-clock' or 'significant > 0'
    #[arg(long, value_name = "EXPR")]
    pub fail_if: Vec<String>,
    /// Also write a page with a differential flame graph
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// How many changed functions to list
    #[arg(long, value_name = "N", default_value_t = 15)]
    pub top: usize,
    #[command(flatten)]
    pub which: Which,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub filter: Filter,
}

#[derive(Args)]
pub struct Export {
    /// The format to write
    #[arg(long, ignore_case = true, required_unless_present_any = ["plugin", "follow"])]
    pub format: Option<export::Format>,
    /// A shared library to give the records to instead; see perftap_plugin.h
    #[arg(long, value_name = "LIB", conflicts_with = "format")]
    pub plugin: Option<PathBuf>,
    /// Go on feeding the plugin as the agents write, until the session ends
    #[arg(long, requires = "plugin", conflicts_with_all = ["format", "window"])]
    pub follow: bool,
    /// The stacks that threads blocked in, by nanoseconds, in place of the samples
    #[arg(long)]
    pub off_cpu: bool,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    pub output: PathBuf,
    #[command(flatten)]
    pub selection: Selection,
}

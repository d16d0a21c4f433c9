//! The verbs of the command line, and the arguments of each.
//!
//! Here and in [`super::flags`], the doc comments of variants and fields are the text of `--help`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::Resettable;
use clap::{Args, Parser, Subcommand};
use perftap_common::clock::parse_duration;
use perftap_common::control::validate_label;
use perftap_common::name::Segment;

use super::flags::{
    ControlFlags, FilterFlags, ForwardFlag, JsonFlag, ManyWindowsFlags, MeasureFlags, NodeFlags,
    ScheduleFlags, SelectionFlags, SessionFlags, SetupFlags,
};
use super::timeouts;
use crate::analysis::lines::SortOrder;
use crate::output::export;
use crate::output::text::breakdown::Breakdown;
use crate::output::text::tables::TableOptions;
use crate::session::cluster::slurm::JobId;
use crate::session::options::StartOptions;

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
    pub verb: Verb,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Become a command, with an idle agent inside it
    #[command(after_help = "Example:\n  perftap run -s demo -- xz -T2 -k big.tar")]
    Run(RunArgs),
    /// Give a running process and its descendants, or a cgroup, an agent, from outside
    #[command(
        after_help = "Examples:\n  perftap attach -s cache $(pidof redis-server)\n  perftap attach --cgroup /system.slice/redis.service\n  perftap attach --job 42"
    )]
    Attach(AttachArgs),
    /// Open everything now, so that the next start is immediate
    #[command(after_help = "Example:\n  perftap arm -s demo -F 4000")]
    Arm(ArmArgs),
    /// Open a window; returns once every agent measures
    #[command(
        after_help = "Examples:\n  perftap start -s demo --label warm --for 1m\n  perftap start --job 42 --every 10m --for 5s --keep 100\n  perftap start --last 30s --when 'cpus < 0.5 for 2s'"
    )]
    Start(StartArgs),
    /// Close the window and print its summary; cancel what is pending
    #[command(after_help = "Example:\n  perftap stop -s demo")]
    Stop(ControlFlags),
    /// Save what the flight recorder holds as a window
    #[command(
        after_help = "Example:\n  perftap start -s demo --last 30s; perftap snapshot -s demo --label stall"
    )]
    Snapshot(SnapshotArgs),
    /// Close an open window and retire the agents; the job goes on
    #[command(after_help = "Example:\n  perftap exit -s demo")]
    Exit(ControlFlags),
    /// Take one window and print its summary: for a time, or over a whole command
    #[command(after_help = "Examples:\n  perftap record -s demo --for 5s\n  perftap record -- make -j2")]
    Record(RecordArgs),
    /// Say where every thread is now, and what it waits for, without stopping the job
    #[command(after_help = "Examples:\n  perftap dump 4711\n  perftap dump -s demo\n  perftap dump --job 42")]
    Dump(DumpArgs),
    /// List this user's live sessions
    #[command(after_help = "Example:\n  perftap ls --hosts 'n[1-4]'")]
    Ls(InventoryArgs),
    /// Show a session's agents
    #[command(after_help = "Examples:\n  perftap status -s demo\n  perftap status --job 42")]
    Status(StatusArgs),
    /// Remove what dead jobs left in /dev/shm
    #[command(after_help = "Example:\n  perftap clean")]
    Clean(InventoryArgs),
    /// Show a recording: all its windows side by side, or one in depth
    #[command(
        after_help = "Examples:\n  perftap report perftap-demo -w warm --by thread\n  perftap report -w last --from 2s --to 2.5s\n  perftap report --since 14:00 --merge\n  perftap report perftap-demo --html demo.html"
    )]
    Report(ReportArgs),
    /// Show a function's source and instructions, each with its share of the samples
    #[command(
        override_usage = "perftap annotate [OPTIONS] [DIR] <FUNCTION>",
        after_help = "Examples:\n  perftap annotate hash_rows\n  perftap annotate perftap-demo -w slow Grid::relax --source-dir ~/src/grid"
    )]
    Annotate(AnnotateArgs),
    /// Say what is different between two windows, and whether that is more than chance
    #[command(
        override_usage = "perftap diff [OPTIONS] [DIR] <A> <B>",
        after_help = "Examples:\n  perftap diff perftap-demo warm slow\n  perftap diff 1-20 last\n  perftap diff 3@..2s 3@2s..\n  perftap diff new old:1 1 --fail-if 'largest-gain > 5'"
    )]
    Diff(DiffArgs),
    /// Watch sessions live; space opens and closes a window
    #[command(after_help = "Example:\n  perftap top -s demo")]
    Top(TopArgs),
    /// Write a recording for another tool
    #[command(after_help = "Example:\n  perftap export perftap-demo -w 2 --format folded -o stacks.txt")]
    Export(ExportArgs),
    /// List events and metrics, and whether this user can have each here
    #[command(after_help = "Example:\n  perftap list cache")]
    List(ListArgs),
    /// Say what can be measured here, and what would enable the rest
    #[command(after_help = "Example:\n  perftap doctor")]
    Doctor(JsonFlag),
    /// Print the path of the library to preload or link
    #[command(
        after_help = "Example:\n  LD_PRELOAD=$(perftap lib-path) PERFTAP_SESSION=demo PERFTAP_OUTPUT=out ./job"
    )]
    LibPath(LibPathArgs),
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
    Agent {
        pid: Option<u32>,
        #[arg(long, conflicts_with = "pid")]
        cgroup: Option<PathBuf>,
    },
    /// The process that reads the figures of GPUs for a session
    #[command(hide = true)]
    GpuMonitor { segment: Segment },
    /// The process in which a GPU vendor's library is tried
    #[command(hide = true)]
    GpuTrial { name: String, library: Option<PathBuf> },
    /// The helper on one node of a job
    #[command(hide = true)]
    Node,
}

#[derive(Args)]
pub struct InventoryArgs {
    #[command(flatten)]
    pub nodes: NodeFlags,
    /// How long to wait for the nodes
    #[arg(long, value_name = "TIME", default_value = timeouts::COMMAND.as_str(), value_parser = parse_duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub format: JsonFlag,
}

#[derive(Args)]
pub struct ArmArgs {
    #[command(flatten)]
    pub control: ControlFlags,
    #[command(flatten)]
    pub measure: MeasureFlags,
}

#[derive(Args)]
pub struct SnapshotArgs {
    #[command(flatten)]
    pub control: ControlFlags,
    /// A name for the window
    #[arg(short, long, value_parser = validate_label)]
    pub label: Option<String>,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub session: SessionFlags,
    #[command(flatten)]
    pub setup: SetupFlags,
    #[command(flatten)]
    pub forward: ForwardFlag,
    /// Measure from a process of its own, and put nothing into the job
    #[arg(long)]
    pub outside: bool,
    /// Have the session's windows trace the GPU too: CUDA, ROCm or OpenCL
    #[arg(long, conflicts_with_all = ["all_cpus", "cpus"])]
    pub gpu: bool,
    /// Open a window before the command begins
    #[arg(long, conflicts_with = "forward_shm")]
    pub start: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub schedule: ScheduleFlags,
    #[command(flatten)]
    pub measure: MeasureFlags,
}

#[derive(Args)]
pub struct AttachArgs {
    /// The process; with -a or -C there need be none
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub pid: Option<u32>,
    /// Measure whatever runs in this cgroup instead, such as a service or container, across its restarts
    #[arg(long, value_name = "PATH", conflicts_with_all = ["pid", "job"])]
    pub cgroup: Option<OsString>,
    /// Give every rank of this running Slurm job an agent instead
    #[arg(long, value_name = "ID", conflicts_with = "pid")]
    pub job: Option<JobId>,
    /// How long to wait for the job's nodes
    #[arg(long, value_name = "TIME", default_value = timeouts::CONNECT.as_str(), value_parser = parse_duration)]
    #[arg(requires = "job")]
    pub timeout: Duration,
    #[command(flatten)]
    pub forward: ForwardFlag,
    #[command(flatten)]
    pub session: SessionFlags,
    #[command(flatten)]
    pub setup: SetupFlags,
    #[command(flatten)]
    pub format: JsonFlag,
    #[command(flatten)]
    pub measure: MeasureFlags,
}

#[derive(Args)]
pub struct StartArgs {
    #[command(flatten)]
    pub control: ControlFlags,
    #[command(flatten)]
    pub schedule: ScheduleFlags,
    #[command(flatten)]
    pub measure: MeasureFlags,
}

impl StartArgs {
    pub fn options(&self) -> StartOptions {
        StartOptions { measure: self.measure.options(), schedule: self.schedule.options() }
    }
}

#[derive(Args)]
pub struct RecordArgs {
    #[command(flatten)]
    pub setup: SetupFlags,
    /// Trace the command's use of the GPU too: CUDA, ROCm or OpenCL
    #[arg(long, conflicts_with_all = ["all_cpus", "cpus"])]
    pub gpu: bool,
    /// A command to measure from beginning to end, instead of a session's job
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub start: StartArgs,
}

#[derive(Args)]
pub struct DumpArgs {
    /// A process, with its descendants; it needs no session [default: the session's]
    #[arg(value_parser = clap::value_parser!(u32).range(1..), conflicts_with_all = ["session", "shm", "rocsys", "job", "hosts"])]
    pub pid: Option<u32>,
    #[command(flatten)]
    pub session: SessionFlags,
    #[command(flatten)]
    pub nodes: NodeFlags,
    /// How long to wait for nodes, and for processes that are stuck in the kernel
    #[arg(long, value_name = "TIME", default_value = timeouts::DUMP.as_str(), value_parser = parse_duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub format: JsonFlag,
}

#[derive(Args)]
pub struct StatusArgs {
    #[command(flatten)]
    pub session: SessionFlags,
    #[command(flatten)]
    pub inventory: InventoryArgs,
}

#[derive(Args)]
pub struct TopArgs {
    #[command(flatten)]
    pub session: SessionFlags,
    #[command(flatten)]
    pub nodes: NodeFlags,
}

#[derive(Args)]
pub struct LibPathArgs {
    /// Print the directory that holds it, with perftap.h and perftap.pc
    #[arg(long)]
    pub include_dir: bool,
    #[command(flatten)]
    pub format: JsonFlag,
}

#[derive(Args)]
pub struct ListArgs {
    /// Only those with this in their name or meaning
    pub pattern: Option<String>,
    #[command(flatten)]
    pub format: JsonFlag,
}

#[derive(Args)]
pub struct ReportArgs {
    /// Break the samples and counters down
    #[arg(long, value_name = "WHAT", value_delimiter = ',', ignore_case = true)]
    pub by: Vec<Breakdown>,
    /// Show a function's callers, callees and lines
    #[arg(short, long, value_name = "NAME")]
    pub function: Option<String>,
    /// Show where every thread was when the window's trigger fired, or its snapshot was taken
    #[arg(long, conflicts_with_all = ["by", "function", "html", "wall", "gpu", "from", "to", "merge"])]
    pub dump: bool,
    /// How many rows each table has [default: 20, and fewer for the minor ones]
    #[arg(long, value_name = "N")]
    pub top: Option<usize>,
    /// The column by which the tables of functions, lines and modules are sorted [default: self, and total
    /// for the lines of -f]
    #[arg(long, value_name = "COLUMN", ignore_case = true, conflicts_with = "dump")]
    pub sort: Option<SortOrder>,
    /// Write one page that needs no network, with charts and flame graphs
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// A metric to derive from the recorded counters
    #[arg(long = "metric", value_name = "NAME=FORMULA")]
    pub metrics: Vec<String>,
    #[command(flatten)]
    pub format: JsonFlag,
    #[command(flatten)]
    pub selection: SelectionFlags,
}

impl ReportArgs {
    pub fn tables(&self) -> TableOptions {
        TableOptions { top: self.top, sort: self.sort, filter: self.selection.filter.filter() }
    }
}

// A lone operand is the function, so the first one cannot conflict with `--job` as a directory does.
#[derive(Args)]
#[command(mut_arg("directory", |operand| operand.index(1).conflicts_with(Resettable::Reset)))]
pub struct AnnotateArgs {
    /// The function: its name, with or without scopes and parameters, or a part that only it has
    #[arg(index = 2)]
    pub function: Option<String>,
    /// Only a function of the module whose file's name begins so
    #[arg(long, value_name = "NAME")]
    pub module: Option<String>,
    /// A directory in which to look for source that has moved; may be given several times
    #[arg(long = "source-dir", value_name = "DIR")]
    pub source_directories: Vec<PathBuf>,
    /// How many of the hottest lines and instructions a long function shows, each with its neighbours
    #[arg(long, value_name = "N", default_value_t = 10)]
    pub top: usize,
    /// Show every line and instruction of a long function
    #[arg(long, conflicts_with = "top")]
    pub all: bool,
    /// Show only the source
    #[arg(long)]
    pub no_instructions: bool,
    #[command(flatten)]
    pub format: JsonFlag,
    #[command(flatten)]
    pub selection: SelectionFlags,
}

#[derive(Args)]
pub struct DiffArgs {
    /// Two windows, after their recording [default: the session's]. Each is a number, a label, last, a range such as
    /// 1-20, a stretch such as 3@2s..5s, or OTHERDIR:WINDOW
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
    pub many: ManyWindowsFlags,
    #[command(flatten)]
    pub session: SessionFlags,
    #[command(flatten)]
    pub nodes: NodeFlags,
    #[command(flatten)]
    pub format: JsonFlag,
    #[command(flatten)]
    pub filter: FilterFlags,
}

#[derive(Args)]
pub struct ExportArgs {
    /// The format to write
    #[arg(long, ignore_case = true, required_unless_present = "plugin")]
    pub format: Option<export::Format>,
    /// A shared library to give the records to instead; see perftap_plugin.h
    #[arg(long, value_name = "LIB", conflicts_with = "format")]
    pub plugin: Option<PathBuf>,
    /// Go on exporting each window as it closes, until the session ends
    #[arg(long, conflicts_with_all = ["window", "since", "until", "merge", "from", "to"])]
    pub follow: bool,
    /// The stacks that threads blocked in, by nanoseconds, in place of the samples
    #[arg(long, conflicts_with_all = ["wall", "gpu"])]
    pub off_cpu: bool,
    /// The file to write, - for standard output, or a directory or a name with {window} for a file for each window
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    pub output: PathBuf,
    #[command(flatten)]
    pub selection: SelectionFlags,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn help_of(verb: &str) -> String {
        let help = Cli::command().find_subcommand_mut(verb).unwrap().render_help().to_string();
        help.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_help_has_each_default_and_the_operands_of_diff_once() {
        for (verb, phrase) in [
            ("diff", "Usage: perftap diff [OPTIONS] [DIR] <A> <B> Arguments:"),
            ("start", "[default: 999, and 249 for Python]"),
            ("start", "[default: 32K, and 64K for Python]"),
            ("start", "for the agents [default: 5s]"),
            ("ls", "for the nodes [default: 5s]"),
            ("attach", "for the job's nodes [default: 30s]"),
            ("dump", "in the kernel [default: 30s]"),
        ] {
            assert!(help_of(verb).contains(phrase), "{}", help_of(verb));
        }
    }
}

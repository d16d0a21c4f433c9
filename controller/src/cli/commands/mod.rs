//! One function for each verb. It converts the arguments, calls a lower layer, and prints the result.

mod annotate;
mod control;
mod diff;
mod doctor;
mod dump;
mod export;
mod launch;
mod lib_path;
mod list;
mod manual;
mod report;
mod selection;
mod status;

use perftap_common::cgroup::Cgroup;
use perftap_common::process::Pid;

use super::arguments::Verb;
use super::top;
use crate::launch::outside_agent::Target;
use crate::launch::{attach_job, gpu, outside_agent};
use crate::session::cluster::helper;
use crate::support::console;
use crate::support::failure::{ExitStatus, Outcome};

/// Runs `verb`.
///
/// # Safety
///
/// The process must have only one thread, and nothing in it may own a descriptor above 2.
pub unsafe fn dispatch(verb: Verb) -> Outcome {
    match verb {
        // SAFETY: The caller guarantees that the process has only one thread.
        Verb::Run(args) => unsafe { launch::run(&args) },
        Verb::Attach(args) => launch::attach(&args),
        Verb::Arm(args) => control::arm(&args),
        Verb::Start(args) => control::start(&args),
        Verb::Stop(flags) => control::stop(&flags),
        Verb::Snapshot(args) => control::snapshot(&args),
        Verb::Exit(flags) => control::exit(&flags),
        Verb::Record(args) if args.command.is_empty() => control::record(&args),
        // SAFETY: The caller guarantees that the process has only one thread.
        Verb::Record(args) => unsafe { launch::record(&args) },
        Verb::Dump(args) => dump::dump(&args),
        Verb::Ls(args) => status::ls(&args),
        Verb::Status(args) => status::status(&args),
        Verb::Clean(args) => status::clean(&args),
        Verb::Report(args) => report::report(&args),
        Verb::Annotate(args) => annotate::annotate(args),
        Verb::Diff(args) => diff::diff(&args),
        Verb::Top(args) => top::top(&args.session.selector(), args.nodes.prepare()),
        Verb::Export(args) => export::export(&args),
        Verb::List(args) => list::list(&args),
        // SAFETY: The caller guarantees that the process has only one thread.
        Verb::Doctor(format) => unsafe { doctor::doctor(format) },
        Verb::LibPath(args) => lib_path::lib_path(&args),
        Verb::Completions { shell } => manual::completions(shell),
        Verb::Man { directory } => manual::man(&directory),
        Verb::Agent { pid, cgroup } => {
            let target = match cgroup {
                Some(directory) => Target::Cgroup(Cgroup::at(directory)),
                None => pid.map(Pid).into(),
            };
            // SAFETY: The caller guarantees that there is one thread, and that nothing owns a descriptor.
            unsafe { outside_agent::serve(target) }.map(|()| ExitStatus::SUCCESS)
        }
        Verb::GpuMonitor { segment } => {
            // SAFETY: The caller guarantees that there is one thread, and that nothing owns a descriptor.
            unsafe { gpu::monitor::serve(&segment) }.map(|()| ExitStatus::SUCCESS)
        }
        Verb::GpuTrial { name, library } => {
            console::emit_text(&gpu::trial::serve(&name, library.as_deref()))?;
            Ok(ExitStatus::SUCCESS)
        }
        Verb::Node => helper::serve(attach_job::attach_on_node).map(|()| ExitStatus::SUCCESS),
    }
}

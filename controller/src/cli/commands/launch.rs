//! The verbs that begin a session: `run`, `attach`, and `record` with a command.

use perftap_common::process::Pid;

use super::control::RECORD_WITH_LAST;
use crate::cli::arguments::{AttachArgs, RecordArgs, RunArgs, StartArgs};
use crate::cli::flags::NodeFlags;
use crate::cli::print;
use crate::launch;
use crate::launch::run::RunOptions;
use crate::session::status;
use crate::session::verbs::Inspected;
use crate::support::console;
use crate::support::failure::{ExitStatus, Failure, Outcome};

/// Becomes the job, and returns only if that fails.
///
/// # Safety
///
/// The process must have only one thread.
pub unsafe fn run(args: &RunArgs) -> Outcome {
    let mut launch = args.setup.options(&args.session, &args.forward, &args.measure);
    launch.measure.traces_gpu = args.gpu;
    let options = RunOptions {
        command: args.command.clone(),
        launch,
        starts: args.start,
        schedule: args.schedule.options(),
        is_outside: args.outside,
    };
    // SAFETY: The caller guarantees that the process has only one thread.
    let Err(error) = unsafe { launch::run::run(&options) };
    Err(error)
}

pub fn attach(args: &AttachArgs) -> Outcome {
    let options = args.setup.options(&args.session, &args.forward, &args.measure);
    if let Some(nodes) = NodeFlags::of_job(args.job.clone()).prepare() {
        return print_attached_job(launch::attach_job::attach(&nodes, args.timeout, &options)?, args);
    }
    let session = match &args.cgroup {
        Some(path) => launch::attach_cgroup::attach(path, &options)?,
        None => launch::attach::attach(args.pid.map(Pid), &options)?,
    };
    if args.format.json {
        console::emit_json(&status::with_agents(&session))?;
    } else {
        let (name, output) = (session.name(), session.output().display());
        console::tell(&format!(
            "session {name} is ready, and records in {output}; try `perftap record -s {name} --for 5s`"
        ));
    }
    Ok(ExitStatus::SUCCESS)
}

fn print_attached_job(Inspected { status, faults }: Inspected, args: &AttachArgs) -> Outcome {
    if args.format.json {
        console::emit_json(&status)?;
    } else if let Some(job) = &args.job {
        let (name, size, output) = (&status.session, status.describe_size(), &status.output);
        if status.ranks() == 0 {
            console::tell("the job has no ranks at present, so its other processes are measured");
        }
        console::tell(&format!(
            "session {name} has {size}, and records in {output}; try `perftap record --job {} --for 5s`",
            job.as_str()
        ));
    }
    print::faults(faults)
}

/// Measures a command from beginning to end, and exits with the command's status.
///
/// # Safety
///
/// The process must have only one thread.
pub unsafe fn record(args: &RecordArgs) -> Outcome {
    let StartArgs { control, schedule, measure } = &args.start;
    let schedule = schedule.options();
    if control.forward.forward_shm.is_some() {
        let message = "AMD's agent is not there before its job is; use `perftap run --forward-shm`";
        return Err(Failure::usage(message).into());
    }
    if schedule.last.is_some() {
        return Err(Failure::usage(RECORD_WITH_LAST).into());
    }
    if control.nodes.is_remote() {
        let message = "--job and --hosts are for a job that is running; launch its ranks with `srun perftap run -- CMD`";
        return Err(Failure::usage(message).into());
    }
    let mut options = args.setup.options(&control.session, &control.forward, measure);
    options.measure.traces_gpu = args.gpu;
    // SAFETY: The caller guarantees that the process has only one thread.
    let recorded =
        unsafe { launch::record::record_command(&args.command, &options, &schedule, &control.options()) }?;
    // A script asks about the command's status, so perftap's own failures are only reported.
    if let Err(error) = print::summary(&recorded.session, None, recorded.summary, control.format) {
        console::tell(&format!("{error:#}"));
    }
    Ok(recorded.status)
}

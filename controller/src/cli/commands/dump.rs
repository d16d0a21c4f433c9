//! The verb `dump`.

use perftap_common::process::Pid;

use crate::cli::arguments::DumpArgs;
use crate::cli::print;
use crate::session::find::RESTORE_TIMEOUT;
use crate::session::{cluster, dump};
use crate::support::console;
use crate::support::failure::{ExitStatus, Outcome};

pub fn dump(args: &DumpArgs) -> Outcome {
    // Each running thread takes a descriptor and some lockable memory.
    perftap_agent::outside::raise_limits();
    let selector = args.session.selector();
    let (dump, faults) = match (args.pid, args.nodes.prepare()) {
        (Some(pid), _) => (dump::of_process(Pid(pid), args.timeout)?, Vec::new()),
        (None, Some(nodes)) => cluster::dump(&nodes, &selector, args.timeout)?,
        (None, None) => (dump::of_session(&selector.find(RESTORE_TIMEOUT)?, args.timeout), Vec::new()),
    };
    print::dump(&dump, args.format)?;
    print::faults(faults)?;
    if dump.threads.iter().all(|thread| dump.stacks[thread.stack].frames.is_empty()) {
        console::tell(&format!("no stack could be read: {}", dump.warnings.join("; ")));
        return Ok(ExitStatus::FAILED);
    }
    Ok(ExitStatus::SUCCESS)
}

//! The verb `dump`.

use perftap_common::process::Pid;

use crate::cli::arguments::DumpArgs;
use crate::cli::print;
use crate::output::json::DumpJson;
use crate::output::text;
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
    if args.format.json {
        console::emit_json(&DumpJson::of(&dump))?;
    } else {
        console::emit_text(&text::dump::render(&dump, print::style()))?;
    }
    print::faults(faults)?;
    if dump.threads.iter().all(|thread| dump.stacks[thread.stack].frames.is_empty()) {
        console::tell(&format!("no stack could be read: {}", dump.warnings.join("; ")));
        return Ok(ExitStatus::FAILED);
    }
    Ok(ExitStatus::SUCCESS)
}

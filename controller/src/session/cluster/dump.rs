//! Has each node dump its part of a job, and joins the parts. A node looks up its own symbols.

use std::time::Duration;

use anyhow::Result;

use super::connection::{Connection, Nodes};
use super::message::{NodeCommand, SessionQuery};
use super::node_errors;
use crate::analysis::Dump;
use crate::session::find::{RESTORE_TIMEOUT, SessionSelector};
use crate::session::verbs::Fault;
use crate::support::failure::{ExitStatus, Failure};

/// Returns the dump of the nodes that have answered, and the fault of the others. A Slurm job needs no session,
/// and is dumped whole unless `selector` names one.
pub fn dump(nodes: &Nodes, selector: &SessionSelector, timeout: Duration) -> Result<(Dump, Vec<Fault>)> {
    let mut connection = Connection::open(nodes, timeout)?;
    let is_named = selector.name.is_some() || selector.segment.is_some();
    let job = if is_named { None } else { connection.job_id() };
    let variables = selector.variables();
    let replies = connection.broadcast(&NodeCommand::Dump(SessionQuery {
        session: variables.session()?.map(|name| name.to_string()),
        segment: variables.named_segment().map(|segment| segment.to_string_lossy().into()),
        job,
        timeout,
        find_timeout: RESTORE_TIMEOUT,
        command_id: 0,
    }));
    let mut dump = Dump::default();
    for part in replies.into_values().filter_map(|received| received.reply.dump).filter(Dump::is_valid) {
        dump.append(part);
    }
    let failure = node_errors::combine("", &connection.failed);
    if dump.threads.is_empty() {
        let idle = || Failure::NoSession("the job has no process now; try again once it has".into());
        return Err(failure.unwrap_or_else(idle).into());
    }
    dump.warnings.extend(failure.as_ref().map(ToString::to_string));
    // A list of hosts may have some that the job does not use.
    let failure = failure.filter(|failure| failure.status() != ExitStatus::NO_SESSION);
    Ok((dump, node_errors::as_faults(failure)))
}

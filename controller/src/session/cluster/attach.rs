//! Has each node of a running Slurm job give its ranks outside agents.
//!
//! When a step ends, Slurm kills every process that the step has started. So the helpers that start the
//! agents stay until those have ended, and their `srun` outlives the controller.

use std::time::Duration;

use anyhow::Result;

use super::connection::{Connection, Nodes};
use super::message::{Attachment, NodeCommand};
use super::node_errors;
use super::slurm::StepKind;
use crate::output::status::SessionStatus;
use crate::session::verbs::Inspected;
use crate::support::failure::Failure;

/// A node starts its agents one after another, on CPUs that the job may fill.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(120);

/// Attaches to the job on `nodes`, and returns the status of its session.
///
/// `describe` gets the plain number of the job, since the session is named after that by default.
pub fn attach(
    nodes: &Nodes,
    timeout: Duration,
    describe: impl FnOnce(&str) -> Result<Attachment>,
) -> Result<Inspected> {
    let mut connection = Connection::open_step(nodes, timeout, StepKind::HoldsAgents)?;
    let job_id = connection.job_id().unwrap_or_default();
    let attachment = describe(&job_id)?;
    let mut statuses = Vec::new();
    for is_for_ranks in [true, false] {
        let command = NodeCommand::Attach(Box::new(Attachment { is_for_ranks, ..attachment.clone() }));
        for received in connection.broadcast_within(timeout.max(ATTACH_TIMEOUT), &command).into_values() {
            statuses.extend(received.reply.statuses);
        }
        // A node that has failed may have had the ranks.
        if !statuses.is_empty() || !connection.failed.is_empty() {
            break;
        }
    }
    let failure = node_errors::combine("", &connection.failed);
    let Some(status) = SessionStatus::merge(statuses) else {
        let idle = || Failure::NoSession(format!("job {job_id} has no process now; try again once it has"));
        return Err(failure.unwrap_or_else(idle).into());
    };
    connection.detach();
    Ok(Inspected { status, faults: node_errors::as_faults(failure) })
}

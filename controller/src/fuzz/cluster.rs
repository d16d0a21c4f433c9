//! Fuzzes the parsers of what Slurm and the other nodes of a cluster send.

use super::options::build_request;
use crate::output::status::SessionStatus;
use crate::output::text;
use crate::session::cluster::HostList;
use crate::session::cluster::fragments::Joiner;
use crate::session::cluster::message::{NodeCommand, NodeRequest, NodeResponse};
use crate::session::cluster::slurm::{JobId, SlurmJob};
use crate::session::options::StartOptions;
use crate::support::terminal::Style;

/// Takes the bytes for a host list, for the id of a job, and for the output of `squeue`.
pub fn slurm(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = text.parse::<HostList>();
    let _ = text.parse::<JobId>();
    if let Ok(job) = SlurmJob::from_listing("42", &text) {
        // A name goes on the command line of `ssh` or `srun`, where it must not pass for an option.
        assert!(!job.nodes.is_empty() && job.nodes.iter().all(|node| !node.starts_with('-')));
    }
}

/// Takes the bytes for a request to a helper, and for a helper's response.
pub fn cluster_message(bytes: &[u8]) {
    let mut joiner = Joiner::default();
    for line in bytes.split(|byte| *byte == b'\n') {
        joiner.push(line.into());
    }
    if let Ok(NodeRequest { command: NodeCommand::Prepare(preparation), .. }) = serde_json::from_slice(bytes)
    {
        build_request(StartOptions { measure: preparation.measure, schedule: preparation.schedule });
    }
    if let Ok(NodeResponse { outcome: Ok(reply), .. }) = serde_json::from_slice(bytes) {
        let style = Style { colour: false };
        if let Some(dump) = reply.dump.as_ref().filter(|dump| dump.is_valid()) {
            text::dump::render(dump, style);
        }
        text::status::render_removed(&reply.removed);
        text::status::render_list(&reply.statuses, style);
        if let Some(merged) = SessionStatus::merge(reply.statuses) {
            text::status::render_session(&merged, style);
        }
    }
}

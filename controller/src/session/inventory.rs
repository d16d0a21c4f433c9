//! The verbs that concern all of the user's sessions: `ls` and `clean`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use perftap_common::control::Session;

use super::cluster::message::NodeCommand;
use super::cluster::{self, Nodes};
use super::verbs::Fault;
use super::{find, status};
use crate::output::status::SessionStatus;

/// What the nodes that answered have found, and the fault of those that did not.
pub struct Inventory<T> {
    pub items: Vec<T>,
    pub faults: Vec<Fault>,
}

/// Returns the live sessions on `nodes`, or on this node, in the order of their segments.
pub fn list(nodes: Option<&Nodes>, timeout: Duration) -> Result<Inventory<SessionStatus>> {
    let (statuses, faults): (Vec<SessionStatus>, _) = match nodes {
        Some(nodes) => {
            let (replies, faults) = cluster::broadcast_once(nodes, timeout, &NodeCommand::List)?;
            (replies.into_iter().flat_map(|reply| reply.statuses).collect(), faults)
        }
        None => {
            find::tell_of_other_versions();
            (Session::all_live().iter().map(status::with_agents).collect(), Vec::new())
        }
    };
    let mut by_segment: BTreeMap<String, Vec<SessionStatus>> = BTreeMap::new();
    for status in statuses {
        by_segment.entry(status.segment.clone()).or_default().push(status);
    }
    Ok(Inventory { items: by_segment.into_values().filter_map(SessionStatus::merge).collect(), faults })
}

/// Removes what dead jobs have left on `nodes`, or on this node, and returns the removed segments.
pub fn clean(nodes: Option<&Nodes>, timeout: Duration) -> Result<Inventory<String>> {
    let Some(nodes) = nodes else {
        return Ok(Inventory { items: find::remove_dead_sessions(), faults: Vec::new() });
    };
    let (replies, faults) = cluster::broadcast_once(nodes, timeout, &NodeCommand::Clean)?;
    Ok(Inventory { items: replies.into_iter().flat_map(|reply| reply.removed).collect(), faults })
}

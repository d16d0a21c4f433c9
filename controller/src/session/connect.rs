//! Connects to a session, on this node or on several.

use std::time::Duration;

use anyhow::Result;
use perftap_common::spec::Spec;

use super::cluster::{ClusterSession, Nodes};
use super::find::{LAUNCH_TIMEOUT, RESTORE_TIMEOUT};
use super::local::LocalSession;
use super::options::StartOptions;
use super::verbs::{ControlOptions, Verbs};

/// Connects to the session on `nodes`, or on this node if there are none.
pub fn connect(options: &ControlOptions, nodes: Option<&Nodes>) -> Result<Box<dyn Verbs>> {
    connect_within(options, nodes, RESTORE_TIMEOUT)
}

/// Connects for a verb that starts measuring, which also waits for a job that is still being launched.
///
/// A mistake in `start` is reported in preference to a missing session.
pub fn connect_to_start(
    options: &ControlOptions,
    nodes: Option<&Nodes>,
    start: &StartOptions,
) -> Result<Box<dyn Verbs>> {
    start.schedule.check()?;
    let connected = connect_within(options, nodes, LAUNCH_TIMEOUT);
    // Only this node's events can be checked here, since other nodes may have other CPUs.
    if connected.is_err() && nodes.is_none() {
        start.request(&Spec::default())?;
    }
    connected
}

fn connect_within(
    options: &ControlOptions,
    nodes: Option<&Nodes>,
    find_timeout: Duration,
) -> Result<Box<dyn Verbs>> {
    Ok(match nodes {
        Some(nodes) => Box::new(ClusterSession::connect(nodes, options, find_timeout)?),
        None => Box::new(LocalSession::find(options, find_timeout)?),
    })
}

//! Starts a helper on each of a set of nodes, sends them commands, and tracks which nodes still answer.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::unistd::geteuid;

use super::hosts::HostList;
use super::link::{self, Link, LinkEvent, LinkEventKind};
use super::message::{NodeCommand, NodeError, NodeReply, NodeRequest, VERSION};
use super::node_errors;
use super::slurm::{JobId, SlurmJob, StepKind};
use crate::session::verbs::Fault;
use crate::support::console;
use crate::support::failure::{ExitStatus, Failure};

/// The most nodes that get a Slurm step each. More steps would burden Slurm, so a larger job goes on
/// without the nodes that one shared step does not reach.
const MAX_SLURM_STEPS: usize = 256;

/// How much longer the controller waits for a helper than the helper waits for its agents.
const TRANSPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// The nodes to reach, and how to run a helper on them.
#[derive(Clone, Debug)]
pub struct Nodes {
    pub list: NodeList,
    /// The `perftap` program to run where a node has it at this path. Other nodes search their `PATH`.
    pub program: PathBuf,
}

#[derive(Clone, Debug)]
pub enum NodeList {
    /// The nodes of a running Slurm job, which are reached through `srun`.
    Job(JobId),
    /// Hosts that are reached through `ssh`.
    Hosts(HostList),
}

pub struct ReceivedReply {
    pub reply: NodeReply,
    pub arrived_unix_ns: u64,
}

/// The replies to one command, by the name of the node.
pub type Replies = BTreeMap<String, ReceivedReply>;

/// The helpers on a set of nodes. They end when this is dropped.
pub struct Connection {
    pub job: Option<SlurmJob>,
    /// The nodes that have refused a command or not answered. No more replies are awaited from them.
    pub failed: BTreeMap<String, NodeError>,
    /// The nodes that have failed, but that the verb goes on without.
    excluded: BTreeSet<String>,
    timeout: Duration,
    links: Vec<Link>,
    events: Receiver<LinkEvent>,
    /// The serial number of the latest request.
    serial: u64,
}

impl Connection {
    /// Starts the helpers. A node whose helper does not answer within `timeout` is in `failed`.
    pub fn open(nodes: &Nodes, timeout: Duration) -> Result<Self> {
        Self::open_step(nodes, timeout, StepKind::Commands)
    }

    /// Does the same as [`Self::open`], with a step of the given kind if the nodes are a Slurm job's.
    pub fn open_step(nodes: &Nodes, timeout: Duration, kind: StepKind) -> Result<Self> {
        let (job, names) = match &nodes.list {
            NodeList::Job(id) => {
                let job = SlurmJob::find(id)?;
                let names = job.nodes.clone();
                (Some(job), names)
            }
            NodeList::Hosts(hosts) => (None, hosts.0.clone()),
        };
        // One step for all nodes is cheapest, but a single lost node can keep it from starting anywhere.
        if job.is_some() && names.len() > 1 {
            let shared = Self::open_links(job.clone(), [names.clone()], nodes, timeout, kind)?;
            if shared.failed.is_empty() || names.len() > MAX_SLURM_STEPS {
                return Ok(shared);
            }
        }
        Self::open_links(job, names.into_iter().map(|name| vec![name]), nodes, timeout, kind)
    }

    /// Opens one link to each group of nodes. Without a job, a group must be a single host.
    fn open_links(
        job: Option<SlurmJob>,
        groups: impl IntoIterator<Item = Vec<String>>,
        nodes: &Nodes,
        timeout: Duration,
        kind: StepKind,
    ) -> Result<Self> {
        let (event_sender, events) = mpsc::channel();
        let mut connection = Self {
            job,
            failed: BTreeMap::new(),
            excluded: BTreeSet::new(),
            timeout,
            links: Vec::new(),
            events,
            serial: 0,
        };
        for (index, group) in groups.into_iter().enumerate() {
            let command = match &connection.job {
                Some(job) => link::srun_command(job.srun(&group, kind), &nodes.program),
                None => link::ssh_command(&group[0], &nodes.program, timeout)?,
            };
            connection.links.push(Link::open(command, group, index, event_sender.clone())?);
        }
        let replies = connection.broadcast_within(timeout, &NodeCommand::ReadClock);
        if let Some(SlurmJob { id, owner, .. }) = &connection.job
            && replies.is_empty()
            && *owner != geteuid().as_raw()
        {
            let message = format!(
                "job {0} belongs to uid {owner}, and Slurm lets only that user into it; \
                 run perftap as that user, as in `sudo -u '#{owner}' perftap status --job {0}`",
                id.as_str()
            );
            return Err(Failure::OnNodes { status: ExitStatus::NO_ANSWER, message }.into());
        }
        Ok(connection)
    }

    /// Closes the helpers' input, and leaves their links running.
    pub fn detach(mut self) {
        self.links.clear();
    }

    /// Returns the plain number of the Slurm job, if the nodes are a job's.
    pub fn job_id(&self) -> Option<String> {
        self.job.as_ref().map(|job| job.id.as_str().to_owned())
    }

    /// Returns how long a helper may take to start, or to wait for its agents.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    fn is_active(&self, node: &String) -> bool {
        !self.failed.contains_key(node) && !self.excluded.contains(node)
    }

    /// Returns the number of nodes that still take part.
    pub fn active_nodes(&self) -> usize {
        self.links.iter().flat_map(|link| &link.nodes).filter(|node| self.is_active(node)).count()
    }

    /// Goes on without the failed nodes whose error `is_harmless`, and forgets those errors.
    pub fn exclude_failed(&mut self, is_harmless: impl Fn(&NodeError) -> bool) {
        for (node, error) in std::mem::take(&mut self.failed) {
            if is_harmless(&error) {
                self.excluded.insert(node);
            } else {
                self.failed.insert(node, error);
            }
        }
    }

    /// Sends `command` to every node, and allows each the time that it may wait for its agents.
    pub fn broadcast(&mut self, command: &NodeCommand) -> Replies {
        self.send_each(|_| command.clone())
    }

    /// Sends `command` to every node, and waits up to `timeout` for the replies.
    pub fn broadcast_within(&mut self, timeout: Duration, command: &NodeCommand) -> Replies {
        self.exchange(timeout, |_| command.clone())
    }

    /// Does the same as [`Self::broadcast`], with a command that depends on the nodes of each link.
    pub fn send_each(&mut self, command_for: impl Fn(&[String]) -> NodeCommand) -> Replies {
        self.exchange(self.timeout.saturating_add(TRANSPORT_TIMEOUT), command_for)
    }

    /// Sends a request on each link and collects the replies. A node that refuses or is silent has failed.
    fn exchange(&mut self, timeout: Duration, command_for: impl Fn(&[String]) -> NodeCommand) -> Replies {
        self.serial += 1;
        // Each node that has yet to answer, with the index of its link.
        let mut awaited: BTreeMap<String, usize> = BTreeMap::new();
        for (index, link) in self.links.iter().enumerate() {
            let command = command_for(&link.nodes);
            link.send(&NodeRequest {
                version: VERSION.into(),
                serial: self.serial,
                command,
                accepts_fragments: true,
            });
            for node in link.nodes.iter().filter(|node| self.is_active(node)) {
                awaited.insert(node.clone(), index);
            }
        }
        let began = Instant::now();
        let mut replies = Replies::new();
        while awaited.values().any(|index| !self.links[*index].is_closed)
            && let Ok(event) = self.events.recv_timeout(timeout.saturating_sub(began.elapsed()))
        {
            let link = &mut self.links[event.link];
            match event.kind {
                LinkEventKind::Closed => link.is_closed = true,
                LinkEventKind::OtherLine(line) if line.is_empty() => {}
                LinkEventKind::OtherLine(line) => link.last_other_line = Some(line),
                LinkEventKind::Response { response, arrived_unix_ns } => {
                    // A host's own name may differ from the one that ssh was given.
                    let node = if let [only] = &link.nodes[..] { only.clone() } else { response.node };
                    if response.serial != self.serial || awaited.remove(&node).is_none() {
                        continue;
                    }
                    for notice in &response.notices {
                        console::tell(&format!("{node}: {notice}"));
                    }
                    match response.outcome {
                        Ok(reply) => _ = replies.insert(node, ReceivedReply { reply, arrived_unix_ns }),
                        Err(error) => _ = self.failed.insert(node, error),
                    }
                }
            }
        }
        for (node, index) in awaited {
            let message = self.links[index].explain_silence(timeout);
            self.failed.insert(node, NodeError { status: ExitStatus::NO_ANSWER, message });
        }
        replies
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        link::close_all(&mut self.links);
    }
}

/// Connects to `nodes` for a single command, and returns the replies and the fault of the other nodes.
pub fn broadcast_once(
    nodes: &Nodes,
    timeout: Duration,
    command: &NodeCommand,
) -> Result<(Vec<NodeReply>, Vec<Fault>)> {
    let mut connection = Connection::open(nodes, timeout)?;
    let replies = connection.broadcast(command).into_values().map(|received| received.reply).collect();
    let failure = node_errors::combine("", &connection.failed);
    Ok((replies, node_errors::as_faults(failure)))
}

//! Reaches the nodes of a job through `srun` or `ssh`, with no daemon or port of our own.

pub mod hosts;
mod link;
pub mod message;
pub mod node;
pub mod slurm;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_common::clock;
use perftap_common::recording::frame::ClockOffset;

use crate::cli::arguments::Where;
use crate::support::{console, failure};
use link::{Event, Link, Numbered};
use message::{Ask, Question, Refusal, Reply, VERSION};
use slurm::Job;

/// A step for each node is a burden on Slurm, so a larger job does without the nodes that one step does not reach.
const MOST_STEPS: usize = 256;

/// The quickest of these tells the most about a node's clock.
const CLOCK_ROUNDS: usize = 8;

pub struct Cluster {
    pub job: Option<Job>,
    pub timeout: Duration,
    /// The nodes that take no further part, and why.
    pub absent: BTreeMap<String, Refusal>,
    /// Those that the rest go on without.
    excused: BTreeSet<String>,
    links: Vec<Link>,
    /// The links before this one have been given up.
    first_link: usize,
    remarks: BTreeMap<usize, String>,
    closed: BTreeSet<usize>,
    events: (Sender<Numbered>, Receiver<Numbered>),
    serial: u64,
}

/// Each node's reply, and when it came.
pub type Replies = BTreeMap<String, (Reply, u64)>;

impl Cluster {
    /// `None` if the command is for this machine.
    pub fn reach(place: &Where, timeout: Duration) -> Result<Option<Self>> {
        let job = place.job.as_deref().map(Job::find).transpose()?;
        let Some(nodes) =
            job.as_ref().map(|job| &job.nodes).or(place.hosts.as_ref().map(|hosts| &hosts.0)).cloned()
        else {
            return Ok(None);
        };
        perftap_agent::outside::raise_limits();
        let (absent, excused, remarks, closed) = Default::default();
        let mut cluster = Self {
            job,
            timeout,
            absent,
            excused,
            links: Vec::new(),
            first_link: 0,
            remarks,
            closed,
            events: mpsc::channel(),
            serial: 0,
        };
        // One step for all is lightest, but a single lost node can keep it from starting anywhere.
        if cluster.job.is_some() && nodes.len() > 1 {
            cluster.open(nodes.clone())?;
            cluster.ask_within(timeout, |_| Ask::Time);
            if cluster.absent.is_empty() || nodes.len() > MOST_STEPS {
                return Ok(Some(cluster));
            }
            Link::close_all(&mut cluster.links);
            (cluster.first_link, cluster.absent) = (1, BTreeMap::new());
        }
        nodes.into_iter().try_for_each(|node| cluster.open(vec![node]))?;
        cluster.ask_within(timeout, |_| Ask::Time);
        Ok(Some(cluster))
    }

    fn open(&mut self, nodes: Vec<String>) -> Result<()> {
        let command = match &self.job {
            Some(job) => link::with_helper(job.srun(&nodes)),
            None => link::ssh(&nodes[0], self.timeout)?,
        };
        self.links.push(Link::open(command, nodes, self.links.len(), self.events.0.clone())?);
        Ok(())
    }

    fn takes_part(&self, node: &String) -> bool {
        !self.absent.contains_key(node) && !self.excused.contains(node)
    }

    pub fn nodes_left(&self) -> usize {
        self.links[self.first_link..]
            .iter()
            .flat_map(|link| &link.nodes)
            .filter(|node| self.takes_part(node))
            .count()
    }

    pub fn has_nodes(&self) -> bool {
        self.nodes_left() > 0
    }

    /// Stops counting the absence of some nodes as a failure.
    pub fn excuse(&mut self, is_excused: impl Fn(&Refusal) -> bool) {
        self.excused.extend(
            self.absent.iter().filter(|(_, refusal)| is_excused(refusal)).map(|(node, _)| node.clone()),
        );
        self.absent.retain(|_, refusal| !is_excused(refusal));
    }

    /// Allows a node the time that it may itself wait for its agents.
    pub fn ask(&mut self, ask: impl Fn(&[String]) -> Ask) -> Replies {
        self.ask_within(self.timeout.saturating_add(Duration::from_secs(3)), ask)
    }

    /// `ask` is given the nodes of each link. A node that refuses or is silent becomes absent.
    pub fn ask_within(&mut self, timeout: Duration, ask: impl Fn(&[String]) -> Ask) -> Replies {
        self.serial += 1;
        let mut waiting: BTreeMap<String, usize> = BTreeMap::new();
        for (number, link) in self.links.iter().enumerate().skip(self.first_link) {
            link.send(&Question { version: VERSION.into(), serial: self.serial, ask: ask(&link.nodes) });
            waiting.extend(
                link.nodes.iter().filter(|node| self.takes_part(node)).map(|node| (node.clone(), number)),
            );
        }
        let (began, mut replies) = (Instant::now(), Replies::new());
        while waiting.values().any(|number| !self.closed.contains(number))
            && let Ok((number, event)) = self.events.1.recv_timeout(timeout.saturating_sub(began.elapsed()))
        {
            match event {
                Event::Closed => _ = self.closed.insert(number),
                Event::Remark(remark) if !remark.is_empty() => _ = self.remarks.insert(number, remark),
                Event::Answer(answer, arrived_ns) if answer.serial == self.serial => {
                    let node =
                        if let [only] = &self.links[number].nodes[..] { only.clone() } else { answer.node };
                    if waiting.remove(&node).is_some() {
                        answer.notices.iter().for_each(|notice| console::tell(&format!("{node}: {notice}")));
                        match answer.outcome {
                            Ok(reply) => _ = replies.insert(node, (reply, arrived_ns)),
                            Err(refusal) => _ = self.absent.insert(node, refusal),
                        }
                    }
                }
                _ => {}
            }
        }
        for (node, number) in waiting {
            let why = self.explain_silence(number, timeout);
            self.absent.insert(node, Refusal { status: failure::NO_ANSWER, why });
        }
        replies
    }

    fn explain_silence(&self, number: usize, timeout: Duration) -> String {
        let program = &self.links[number].program;
        let remark = self
            .remarks
            .get(&number)
            .map(|remark| format!(" ({})", remark.chars().take(200).collect::<String>()));
        match self.closed.contains(&number) {
            true => format!("{program} cannot reach perftap there{}", remark.unwrap_or_default()),
            false => format!(
                "no answer came through {program} in {}{}",
                humantime::format_duration(timeout),
                remark.unwrap_or_default()
            ),
        }
    }

    /// Each node's clock against ours, and the longest that a quick question took.
    pub fn compare_clocks(&mut self) -> (Vec<(String, ClockOffset)>, u64) {
        let mut best: BTreeMap<String, [u64; 3]> = BTreeMap::new();
        for _ in 0..CLOCK_ROUNDS {
            let sent_ns = clock::unix_ns();
            for (node, (reply, arrived_ns)) in self.ask_within(self.timeout, |_| Ask::Time) {
                let round = [arrived_ns.saturating_sub(sent_ns), sent_ns, reply.unix_ns];
                best.entry(node).and_modify(|best| *best = round.min(*best)).or_insert(round);
            }
        }
        let slowest_ns = best.values().map(|[took_ns, ..]| *took_ns).max().unwrap_or(0);
        (
            best.into_iter()
                .map(|(node, [took_ns, sent_ns, read_ns])| (node, offset(sent_ns, took_ns, read_ns)))
                .collect(),
            slowest_ns,
        )
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        Link::close_all(&mut self.links);
    }
}

/// The node read its clock at some moment of the round trip. Clocks that may agree are taken to,
/// since whatever keeps them in step does better than one round trip can.
fn offset(sent_ns: u64, took_ns: u64, read_ns: u64) -> ClockOffset {
    let (ahead_ns, doubt_ns) = (read_ns.wrapping_sub(sent_ns + took_ns / 2).cast_signed(), took_ns / 2);
    match ahead_ns.unsigned_abs() {
        apart_ns if apart_ns <= doubt_ns => ClockOffset { ahead_ns: 0, doubt_ns: doubt_ns + apart_ns },
        _ => ClockOffset { ahead_ns, doubt_ns },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_is_corrected_only_if_it_must_be_wrong() {
        assert_eq!(offset(1000, 200, 1150), ClockOffset { ahead_ns: 0, doubt_ns: 150 });
        assert_eq!(offset(1000, 200, 500), ClockOffset { ahead_ns: -600, doubt_ns: 100 });
    }
}

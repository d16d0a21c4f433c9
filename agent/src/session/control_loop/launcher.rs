//! Finds out whether this agent's process is a *launcher*, which starts ranks and then only waits for them.
//!
//! A launcher that runs under `srun` has the variables of a rank. It can only learn what it is from the
//! ranks below it.

use perftap_common::control::{Header, Member, Result, ScheduleKind};
use perftap_common::process::{self, Pid};
use perftap_common::{clock, rank};

use crate::kernel::Linux;
use crate::proc::tree::ProcessTree;
use crate::session::membership::Membership;

/// An outside agent searches its job for ranks at this interval, because those have no agents to tell it.
const SEARCH_INTERVAL_NS: u64 = 1_000_000_000;

/// Remembers when an agent that takes itself for a rank has to check that again.
#[derive(Default)]
pub struct LauncherDetector {
    /// The last [`Header::nested_rank`] that the agent has acted on.
    seen_nested_rank: u32,
    next_search_ns: u64,
}

impl LauncherDetector {
    /// Removes the rank from the agent's slot if other ranks have appeared below its process.
    pub fn drop_rank_if_launcher(
        &mut self,
        membership: &mut Membership,
        tree: &ProcessTree,
        header: &Header,
    ) -> Result<()> {
        if membership.slot.rank.is_none() {
            return Ok(());
        }
        let is_announced =
            std::mem::replace(&mut self.seen_nested_rank, header.nested_rank) != header.nested_rank;
        let now_ns = clock::monotonic_ns();
        let is_search_due = membership.slot.outside && now_ns >= self.next_search_ns;
        if is_search_due {
            self.next_search_ns = now_ns + SEARCH_INTERVAL_NS;
        }
        let is_launcher = (is_announced || is_search_due)
            && !tree.has_never_forked(&Linux)
            && (has_agent_below(tree, &other_rank_agents(membership)?) || has_other_rank_below(tree));
        if is_launcher {
            membership.slot.rank = None;
            membership.publish_slot()?;
        }
        Ok(())
    }
}

/// Tells the session if this agent is a rank's, and the agent of an ancestor takes itself for a rank too.
pub fn announce_if_nested(membership: &Membership) -> Result<()> {
    let Membership { slot, board, .. } = membership;
    if slot.rank.is_some() && board.header()?.slots_used > 1 {
        let ancestors: Vec<_> = process::ancestors(slot.process.pid).collect();
        let ranks_above =
            board.members_where(|other| other.rank.is_some() && ancestors.contains(&other.process))?;
        if !ranks_above.is_empty() {
            board.announce_nested_rank(slot.process.pid)?;
        }
    }
    Ok(())
}

/// Returns whether this agent must not fire on a condition. A launcher is idle while its job is healthy,
/// so it leaves conditions to the agents of its ranks. If the ranks have no agents, this agent measures
/// them, and its figures are those of the job.
pub fn leaves_conditions_to_ranks(membership: &Membership, tree: &ProcessTree) -> Result<bool> {
    // One agent measures whole CPUs for all, whatever its process is.
    let schedule = ScheduleKind::ALL.into_iter().find_map(|kind| membership.wanted.schedule(kind));
    if schedule.is_some_and(|schedule| schedule.spec.cpus.is_some()) {
        return Ok(false);
    }
    let ranks = other_rank_agents(membership)?;
    if rank::is_known_launcher(membership.slot.process.pid) {
        // A launcher with no children may be waiting for other nodes before it starts any rank.
        return Ok(!ranks.is_empty() || !tree.has_descendants(&Linux));
    }
    Ok(!ranks.is_empty() && !tree.has_never_forked(&Linux) && has_agent_below(tree, &ranks))
}

fn other_rank_agents(membership: &Membership) -> Result<Vec<Member>> {
    let own_process = membership.slot.process;
    let mut ranks =
        membership.board.members_where(|slot| slot.rank.is_some() && slot.process != own_process)?;
    ranks.retain(Member::is_live);
    Ok(ranks)
}

fn has_agent_below(tree: &ProcessTree, agents: &[Member]) -> bool {
    let descendants = descendants(tree);
    agents.iter().any(|agent| descendants.contains(&agent.slot.process.pid))
}

fn has_other_rank_below(tree: &ProcessTree) -> bool {
    descendants(tree).into_iter().any(|pid| rank::is_other_rank(pid, tree.root.pid) == Some(true))
}

fn descendants(tree: &ProcessTree) -> Vec<Pid> {
    let listing = tree.list(&Linux, &tree.roots(&Linux));
    let ids = listing.processes.iter().map(|process| process.stat.id);
    ids.filter(|id| *id != tree.root).map(|id| id.pid).collect()
}

//! Finds out whether this agent's process is a launcher: one that has started ranks, and only waits.

use perftap_common::control::{Header, Member, Result};
use perftap_common::process::{self, Pid};
use perftap_common::{clock, rank};

use super::Watch;
use crate::kernel::Linux;

/// How often an agent outside its job looks for ranks there, since those have no agents to tell it.
const LOOK_INTERVAL_NS: u64 = 1_000_000_000;

#[derive(Default)]
pub struct LauncherSearch {
    /// The [`Header::nested_rank`] that we have acted on.
    seen: u32,
    next_look_ns: u64,
}

impl Watch<'_> {
    /// A launcher under `srun` has a rank's variables, and learns what it is from the ranks below it.
    pub(super) fn tell_launchers(&self) -> Result<()> {
        let (me, board) = (&self.seat.slot, &self.seat.board);
        if me.rank.is_some() && board.header()?.slots_used > 1 {
            let ancestors: Vec<_> = process::ancestors(me.process.pid).collect();
            if !board
                .members_where(|slot| slot.rank.is_some() && ancestors.contains(&slot.process))?
                .is_empty()
            {
                board.announce_nested_rank(me.process.pid)?;
            }
        }
        Ok(())
    }

    pub(super) fn give_up_rank_if_launcher(&mut self, header: &Header) -> Result<()> {
        if self.seat.slot.rank.is_none() {
            return Ok(());
        }
        let (search, now_ns) = (&mut self.launcher_search, clock::monotonic_ns());
        let is_told = std::mem::replace(&mut search.seen, header.nested_rank) != header.nested_rank;
        let is_time_to_look = self.seat.slot.outside && now_ns >= search.next_look_ns;
        if is_time_to_look {
            search.next_look_ns = now_ns + LOOK_INTERVAL_NS;
        }
        let is_launcher = (is_told || is_time_to_look)
            && !self.tree.is_childless(&Linux)
            && (self.has_rank_agent_below(&self.rank_agents()?) || self.has_other_rank_below());
        if is_launcher {
            self.seat.slot.rank = None;
            self.seat.answer()?;
        }
        Ok(())
    }

    /// A launcher is idle while its job is healthy, so it leaves conditions to the ranks' agents. If the
    /// ranks have none, this agent measures them, and its figures are the job's.
    pub(super) fn leaves_conditions_to_ranks(&self) -> Result<bool> {
        // A window of whole CPUs has one agent for all, whatever its process is.
        if self.seat.wanted.schedule.as_ref().is_some_and(|schedule| schedule.spec.cpus.is_some()) {
            return Ok(false);
        }
        let ranks = self.rank_agents()?;
        if rank::is_known_launcher(self.seat.slot.process.pid) {
            // It may be waiting for other nodes before it starts any rank.
            return Ok(!ranks.is_empty() || !self.tree.has_more_than_root(&Linux));
        }
        Ok(!ranks.is_empty() && !self.tree.is_childless(&Linux) && self.has_rank_agent_below(&ranks))
    }

    fn rank_agents(&self) -> Result<Vec<Member>> {
        let me = self.seat.slot.process;
        let mut ranks = self.seat.board.members_where(|slot| slot.rank.is_some() && slot.process != me)?;
        ranks.retain(Member::is_live);
        Ok(ranks)
    }

    fn has_rank_agent_below(&self, ranks: &[Member]) -> bool {
        let below = self.descendants();
        ranks.iter().any(|rank| below.contains(&rank.slot.process.pid))
    }

    fn has_other_rank_below(&self) -> bool {
        let me = self.seat.slot.process.pid;
        self.descendants().into_iter().any(|pid| rank::is_other_rank(pid, me) == Some(true))
    }

    fn descendants(&self) -> Vec<Pid> {
        let listing = self.tree.list(&Linux, &self.tree.roots(&Linux));
        let ids = listing.processes.iter().map(|process| process.stat.id);
        ids.filter(|id| *id != self.tree.root).map(|id| id.pid).collect()
    }
}

//! Finds out which agent measures this agent's process for one order or schedule.
//!
//! All agents must come to the same answer without talking to each other. They do so by counting only
//! the agents that had joined when the order or schedule was given, at `given_ns`.

use perftap_common::cgroup::Cgroup;
use perftap_common::control::{Member, Result, Slot};
use perftap_common::process::Pid;
use perftap_common::settings::Launch;

use crate::kernel::Linux;
use crate::proc::coverage;
use crate::proc::tree::ProcessTree;
use crate::session::membership::Membership;
use crate::session::state_machine::{Coverage, CoveringAgent};
use crate::sources::registries::Registries;

/// Whole CPUs are measured by the first of the agents that had joined.
pub fn of_cpus(membership: &Membership, given_ns: u64) -> Result<Coverage> {
    let is_first =
        given_ns >= membership.slot.joined_ns && membership.is_first_among(&others_at(membership, given_ns)?);
    Ok(if is_first { Coverage::Own { foreign: Vec::new() } } else { Coverage::OtherAgentsCpus })
}

/// A process is measured by its own agent if that had joined, and otherwise by the agent of an ancestor
/// or of its cgroup.
/// The threads of the processes that are left to other agents are sent there for their regions.
pub fn of_tree(
    membership: &Membership,
    tree: &ProcessTree,
    launch: Option<Launch>,
    registries: &Registries,
    given_ns: u64,
) -> Result<Coverage> {
    let Membership { slot, board, .. } = membership;
    if let Some(cgroup) = tree.cgroup() {
        return of_cgroup(membership, cgroup, given_ns);
    }
    if given_ns < slot.joined_ns {
        let ancestors = coverage::processes_above(slot.process, launch);
        let members = board.members_where(|other| {
            ancestors.contains(&other.process) || measures_cgroup_of(other, slot.process.pid)
        })?;
        if let Some(member) = members.iter().find(|member| member.is_serving()) {
            return Ok(covered_by(member));
        }
    }
    let mut foreign = Vec::new();
    // A session may have thousands of agents, so one whose process has no descendants reads no other slot.
    if board.header()?.slots_used > 1 && tree.has_descendants(&Linux) {
        foreign.extend(others_at(membership, given_ns)?.iter().map(|member| member.slot.process));
    }
    registries.release_to_nearer_agents(slot.process, &foreign);
    Ok(Coverage::Own { foreign })
}

/// The agent of a cgroup leaves out the processes that have agents of their own. Two commands that attach to
/// one cgroup at the same moment may each start an agent, and then only the first of those measures.
fn of_cgroup(membership: &Membership, cgroup: &Cgroup, given_ns: u64) -> Result<Coverage> {
    let twins = membership.board.members_where(|slot| Cgroup::of_agent(slot).as_ref() == Some(cgroup))?;
    let joined = |slot: &Slot| (slot.joined_ns, slot.process);
    let is_earlier = |twin: &&Member| twin.is_serving() && joined(&twin.slot) < joined(&membership.slot);
    if let Some(twin) = twins.iter().find(is_earlier) {
        return Ok(covered_by(twin));
    }
    let foreign = others_at(membership, given_ns)?.iter().map(|member| member.slot.process).collect();
    Ok(Coverage::Own { foreign })
}

fn measures_cgroup_of(agent: &Slot, pid: Pid) -> bool {
    Cgroup::of_agent(agent).is_some_and(|cgroup| cgroup.processes().pids.contains(&pid))
}

fn covered_by(member: &Member) -> Coverage {
    Coverage::Ancestor(CoveringAgent { slot_index: member.index, process: member.slot.process })
}

/// Returns the other live agents that had joined at `given_ns`.
fn others_at(membership: &Membership, given_ns: u64) -> Result<Vec<Member>> {
    let own_process = membership.slot.process;
    let mut others =
        membership.board.members_where(|slot| slot.process != own_process && slot.joined_ns <= given_ns)?;
    others.retain(Member::is_live);
    Ok(others)
}

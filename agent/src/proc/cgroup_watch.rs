//! Watches the cgroup of one measurement, and tells the recording what the measurement has missed.
//!
//! A process that enters or leaves the cgroup makes the measurement *outdated*. It must then be *renewed*,
//! which is to replace it with a measurement of the processes that the cgroup has now.

use nix::time::ClockId;
use perftap_common::cgroup::CpuCharge;
use perftap_common::clock;
use perftap_common::process::{Pid, Stat};
use perftap_common::recording::frame::{CgroupActivity, CgroupChangeKind, Frame};

use super::cgroup_members::{CgroupMembers, KnownProcess, Standing, Unmeasurable};
use super::ranks::RankFinder;
use super::tree::ProcessTree;
use crate::kernel::Kernel;

/// A caveat names no more than this many processes.
const MAX_NAMED_PIDS: usize = 8;

pub struct CgroupWatch {
    members: CgroupMembers,
    /// The processes that had entered or left when this measurement replaced the previous one.
    moved_before: Vec<KnownProcess>,
    /// The CPU times of the cgroup and of the agent, at the latest checkpoint.
    charge: Option<CpuCharge>,
    agent_cpu_ns: u64,
    has_reported_ranks: bool,
}

impl CgroupWatch {
    /// Returns the watch for a first measurement, or `None` unless `tree` is that of a cgroup.
    pub fn new(kernel: &'static dyn Kernel, tree: &ProcessTree) -> Option<Self> {
        let mut members = CgroupMembers::new(kernel, tree.cgroup()?.clone(), tree.clone());
        members.check();
        Some(Self::of(members.renewed(), Vec::new()))
    }

    /// Returns the watch for a measurement of the processes that the cgroup had at the latest check.
    pub fn renewed(&self) -> Self {
        Self::of(self.members.renewed(), self.members.moved().cloned().collect())
    }

    fn of(members: CgroupMembers, moved_before: Vec<KnownProcess>) -> Self {
        Self { members, moved_before, charge: None, agent_cpu_ns: 0, has_reported_ranks: false }
    }

    /// Returns the tree to open the measurement's events on.
    pub fn tree(&self) -> &ProcessTree {
        &self.members.tree
    }

    /// Notes what the processes that have entered were measured too late for. The measurement has just started.
    pub fn start(&mut self) {
        let now_ns = clock::monotonic_ns();
        self.members.changes.clear();
        for KnownProcess { stat, standing } in std::mem::take(&mut self.moved_before) {
            let current = self.members.read_again(&stat);
            let kind = match (standing, &current) {
                (Standing::Entered { since_ns }, Some(current)) => CgroupChangeKind::Entered {
                    delay_ns: now_ns.saturating_sub(since_ns),
                    cpu_ns: lifetime_cpu_ns(current),
                    faults: current.faults + current.reaped_faults,
                },
                (Standing::Left { since_ns }, _) => {
                    CgroupChangeKind::Left { delay_ns: now_ns.saturating_sub(since_ns) }
                }
                _ => CgroupChangeKind::Missed,
            };
            self.members.note_change(&current.unwrap_or(stat), kind);
        }
        self.charge = self.members.cgroup.cpu_charge();
        self.agent_cpu_ns = agent_cpu_ns();
    }

    /// Returns the cgroup's CPU time at the latest checkpoint.
    pub fn charge(&self) -> Option<CpuCharge> {
        self.charge
    }

    /// Counts the cgroup's CPU time from the previous measurement's end, so that none is left out in between.
    pub fn count_cpu_from(&mut self, charge: Option<CpuCharge>) {
        self.charge = charge;
    }

    /// Reads which processes the cgroup has now.
    pub fn check(&mut self) {
        self.members.check();
    }

    /// Whether the latest check has found that the measurement should be renewed. That of a cgroup which has
    /// become empty is renewed too, so that the recording shows when there was nothing to measure.
    pub fn is_outdated(&self) -> bool {
        let members = &self.members;
        members.moved().next().is_some() || (!members.is_any_measured() && !members.roots().is_empty())
    }

    /// Returns the frames of a checkpoint, with what has happened since the previous one.
    pub fn take_frames(&mut self) -> Vec<Frame> {
        let charge = self.members.cgroup.cpu_charge();
        let previous = std::mem::replace(&mut self.charge, charge);
        let mut cpu_ns = charge.map_or(0, |charge| charge.since(previous));
        let agent_before_ns = std::mem::replace(&mut self.agent_cpu_ns, agent_cpu_ns());
        if self.members.is_agent_inside {
            cpu_ns = cpu_ns.saturating_sub(self.agent_cpu_ns - agent_before_ns);
        }
        let activity = CgroupActivity { cpu_ns, changes: std::mem::take(&mut self.members.changes) };
        let mut frames = vec![Frame::Cgroup(activity)];
        // The source of usage finds only the ranks below a tree's root, which here may be a rank itself.
        if !std::mem::replace(&mut self.has_reported_ranks, true) {
            let mut ranks = RankFinder::default().find_new(self.members.roots().into_iter());
            ranks.retain(|(pid, _)| *pid == self.members.tree.root.pid);
            frames.extend((!ranks.is_empty()).then_some(Frame::Ranks(ranks)));
        }
        frames
    }

    /// Returns which of the cgroup's processes cannot be measured.
    pub fn caveats(&self) -> Vec<String> {
        let Unmeasurable { denied, has_invisible, unreadable } = &self.members.unmeasurable;
        let mut caveats = Vec::new();
        if !denied.is_empty() {
            caveats.push(format!(
                "{} in the cgroup could not be measured, because this user may not observe it; attach as root",
                describe_pids(denied.iter().copied())
            ));
        }
        if *has_invisible {
            caveats.push(
                "the cgroup has processes outside the agent's pid namespace, which were not measured; attach \
                 from the host"
                    .into(),
            );
        }
        if let Some(directory) = unreadable {
            caveats.push(format!(
                "this user may not read {}, so its processes were not measured; attach as root",
                directory.display()
            ));
        }
        caveats
    }

    /// Returns what a window lacks if it ends before the measurement has been renewed.
    pub fn caveats_unless_renewed(&self) -> Vec<String> {
        let (mut entered, mut left) = (Vec::new(), Vec::new());
        for process in self.members.moved() {
            match process.standing {
                Standing::Entered { .. } => entered.push(process.stat.id.pid),
                _ => left.push(process.stat.id.pid),
            }
        }
        let mut caveats = Vec::new();
        for (pids, what) in [
            (entered, "appeared in the cgroup, but the window ended before it was measured"),
            (left, "left the cgroup, but was measured until the window ended"),
        ] {
            if !pids.is_empty() {
                caveats.push(format!("{} {what}", describe_pids(pids.into_iter())));
            }
        }
        caveats
    }
}

fn agent_cpu_ns() -> u64 {
    clock::read(ClockId::CLOCK_PROCESS_CPUTIME_ID).unwrap_or(0)
}

/// Returns the CPU time of a process and of the children that it has reaped.
fn lifetime_cpu_ns(stat: &Stat) -> u64 {
    // The process's clock is exact, where `stat` has only ticks.
    let clock = ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(stat.id.pid.0.cast_signed()));
    let own_ns = clock.ok().and_then(clock::read);
    let tick_ns = clock::tick_ns();
    own_ns.unwrap_or((stat.user_ticks + stat.system_ticks) * tick_ns)
        + (stat.reaped_user_ticks + stat.reaped_system_ticks) * tick_ns
}

fn describe_pids(pids: impl ExactSizeIterator<Item = Pid>) -> String {
    let more = if pids.len() > MAX_NAMED_PIDS { " and more" } else { "" };
    let named: Vec<String> = pids.take(MAX_NAMED_PIDS).map(|pid| pid.to_string()).collect();
    format!("pid {}{more}", named.join(", "))
}

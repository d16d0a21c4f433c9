//! Tries whether events that must be on the PMU together find room there.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;

use super::trial::Trials;
use super::variants::EventAttrs;
use crate::kernel::attr;

/// The outcome of opening a group.
pub struct GroupTrial {
    /// The positions of the members that the kernel has refused, although each opens alone.
    pub refused: Vec<usize>,
    /// Whether the rest has failed to get on the PMU while the NMI watchdog holds a counter. The kernel does
    /// not count that one when it checks a group.
    pub is_blocked_by_watchdog: bool,
}

/// Opens `members` as a group that the first of them leads. On a hybrid CPU that is a group for each kind of core.
pub fn try_group(trials: &Trials<'_>, members: &[&EventAttrs]) -> GroupTrial {
    // The key is the number of an event's variants, and the index of one.
    let mut leaders: HashMap<(usize, usize), OwnedFd> = HashMap::new();
    let mut followers = Vec::new();
    let mut refused = Vec::new();
    for (position, member) in members.iter().enumerate() {
        for (index, variant) in member.variants.iter().enumerate() {
            let key = (member.variants.len(), index);
            if let Some(leader) = leaders.get(&key) {
                match trials.open(variant, Some(leader.as_fd())) {
                    Ok(follower) => followers.push(follower),
                    Err(Errno::EINVAL | Errno::ENOSPC) if !refused.contains(&position) => {
                        refused.push(position)
                    }
                    // Any other error comes again on the job, and is reported then.
                    Err(_) => {}
                }
            } else {
                // Arm's driver leaves a disabled event out of its check, unless an `exec` would enable it.
                let mut variant = variant.clone();
                variant.attr.set_disabled(1);
                variant.attr.set_enable_on_exec(1);
                leaders.extend(trials.open(&variant, None).map(|leader| (key, leader)));
            }
        }
    }
    let kernel = trials.kernel;
    let runs = |leader: &OwnedFd| {
        let count = kernel.enable(leader.as_fd()).and_then(|()| kernel.read_event(leader.as_fd()));
        count.is_ok_and(|count| count.running_ns > 0)
    };
    // On a hybrid CPU, only the group for the trial's own kind of core can run.
    let is_blocked_by_watchdog =
        kernel.sysctl("nmi_watchdog") == Some(1) && !leaders.is_empty() && !leaders.values().any(runs);
    GroupTrial { refused, is_blocked_by_watchdog }
}

/// Whether a pinned sampler gets a counter once the pinned `counters` have theirs. Nothing reads a window's
/// samplers, so no later step would notice that the kernel has turned one off.
pub fn has_room_for_pinned_sampler<'a>(
    trials: &Trials<'_>,
    counters: impl Iterator<Item = &'a EventAttrs>,
    sampler: &EventAttrs,
) -> bool {
    let variants = counters.flat_map(|counter| &counter.variants);
    let _rivals: Vec<OwnedFd> = variants.filter_map(|variant| trials.open(variant, None).ok()).collect();
    for variant in &sampler.variants {
        let mut variant = variant.clone();
        variant.attr.read_format = attr::COUNT_WITH_TIMES;
        if let Ok(event) = trials.open(&variant, None)
            && trials.kernel.read_event(event.as_fd()) == Err(Errno::ENODATA)
        {
            return false;
        }
    }
    true
}

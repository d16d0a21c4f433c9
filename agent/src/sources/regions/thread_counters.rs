//! The counters of one thread that has regions.
//!
//! They are the window's own events over again, but not inherited, and in groups. Those that need
//! the PMU are apart from the rest, which then stay exact when the PMU is crowded.

use std::os::fd::{AsRawFd, RawFd};

use nix::errno::Errno;
use nix::sys::resource::Resource;
use perftap_common::event::Code;
use perftap_common::metric::OFF_CPU;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{Counter, Reading};

use super::buffer::MAX_WIDTH;
use super::wire::MAX_GROUPS;
use crate::kernel::explain::{self, Attempt};
use crate::kernel::group::{self, Group, TIMES};
use crate::kernel::{Attr, Count, Kernel};
use crate::perf::plan::{Plan, Planned};
use crate::sources::cpu::spare_descriptors;

/// What every thread's gauges consist of. A reading is a time, and then each group's reading.
pub struct Panel {
    kernel: &'static dyn Kernel,
    pub counters: Vec<Counter>,
    /// For each counter, its code and whether it may take turns.
    kinds: Vec<(Code, bool)>,
    /// Each member with its counter's place.
    groups: Vec<Vec<(usize, Attr)>>,
}

/// `None` for a group that could not be opened, which reads as zeros.
pub struct Gauges {
    pub tid: Tid,
    groups: Vec<(usize, Option<Group>)>,
}

impl Panel {
    pub fn new(kernel: &'static dyn Kernel, plan: &Plan) -> Self {
        let mut panel =
            Self { kernel, counters: Vec::new(), kinds: Vec::new(), groups: vec![Vec::new(); MAX_GROUPS] };
        let is_event = |planned: &&Planned| !OFF_CPU.contains(&planned.counter.name.as_str());
        for (place, planned) in plan.counters.iter().filter(is_event).enumerate() {
            let mut counter = planned.counter.clone();
            match planned.opener.as_ref().filter(|_| counter.source.is_ok()) {
                Some(opener) => {
                    let groups = panel.groups.iter_mut().skip(planned.code.needs_slot().into());
                    groups.zip(opener.on(None)).for_each(|(group, attr)| group.push((place, *attr)));
                }
                None if counter.source.is_ok() => {
                    counter.source = Err(explain::hidden_kernel(kernel, planned.code))
                }
                None => {}
            }
            panel.counters.push(counter);
            panel.kinds.push((planned.code, planned.may_take_turns));
        }
        panel.groups.retain(|group| !group.is_empty());
        debug_assert!(panel.width() <= MAX_WIDTH);
        panel
    }

    pub fn width(&self) -> usize {
        1 + self.groups.iter().map(|group| TIMES + group.len()).sum::<usize>()
    }

    /// A counter that some thread cannot have is withdrawn for all, since their sum would be wrong.
    pub fn open(&mut self, tid: Tid, is_alive: bool) -> Gauges {
        let Self { kernel, counters, kinds, groups } = self;
        // The window needs descriptors too, for `/proc` and the job's modules.
        let limit =
            kernel.soft_limit(Resource::RLIMIT_NOFILE).saturating_sub(spare_descriptors(*kernel) as u64 / 2);
        let open = |members: &Vec<(usize, Attr)>| {
            let mut refused = |member: usize, errno| {
                let (place, _) = members[member];
                // A thread that has ended does nothing in the window.
                if errno != Errno::ESRCH && counters[place].source.is_ok() {
                    counters[place].source =
                        Err(explain::refusal(*kernel, errno, kinds[place].0, Attempt::JobThread));
                }
            };
            let group = is_alive
                .then(|| Group::open(*kernel, tid, members.iter().map(|(_, attr)| *attr), &mut refused));
            let is_within =
                |group: &Group| group.members.iter().all(|member| (member.as_raw_fd() as u64) < limit);
            let group =
                group.map(|group| group.and_then(|group| Some(group).filter(is_within).ok_or(Errno::EMFILE)));
            let group = group.and_then(|group| {
                group.inspect_err(|errno| (0..members.len()).for_each(|m| refused(m, *errno))).ok()
            });
            (TIMES + members.len(), group)
        };
        Gauges { tid, groups: groups.iter().map(open).collect() }
    }

    /// Each counter's share of `amounts`, which are sums of differences of readings.
    pub fn readings(&self, amounts: &[u64]) -> Vec<Reading> {
        let mut counts: Vec<Option<Count>> = vec![None; self.counters.len()];
        let mut rest = &amounts[1..];
        for members in &self.groups {
            let Some([enabled_ns, running_ns, values @ ..]) = rest.split_off(..TIMES + members.len()) else {
                break;
            };
            for ((place, _), value) in members.iter().zip(values) {
                let count = Count { value: *value, enabled_ns: *enabled_ns, running_ns: *running_ns };
                counts[*place] = Some(counts[*place].map_or(count, |other| other.with_other_core(count)));
            }
        }
        let reading = |(count, kind): (Option<Count>, &(Code, bool))| {
            count.unwrap_or_default().since(Count::default(), kind.1)
        };
        counts.into_iter().zip(&self.kinds).map(reading).collect()
    }
}

impl Gauges {
    pub fn read(&self, time_ns: u64) -> Vec<u64> {
        let mut reading = vec![time_ns];
        for (width, group) in &self.groups {
            let start = reading.len();
            reading.resize(start + width, 0);
            group
                .iter()
                .for_each(|group| _ = group::read(group.leader.as_raw_fd(), group.id, &mut reading[start..]));
        }
        reading
    }

    /// What a thread is told of them, and given.
    pub fn grant(&self) -> (Vec<u64>, Vec<RawFd>) {
        let words =
            self.groups.iter().flat_map(|(width, group)| [*width as u64, group.as_ref().map_or(0, |g| g.id)]);
        let leaders = self.groups.iter().flat_map(|(_, group)| group).map(|group| group.leader.as_raw_fd());
        (words.collect(), leaders.collect())
    }
}

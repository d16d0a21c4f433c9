//! Says which events a thread that has regions counts, and opens them.
//!
//! They are the window's events, but they are not inherited, and they are in groups so that few reads
//! suffice. The events that need the PMU are kept apart from the others, which then stay exact when the
//! PMU is multiplexed.

use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::resource::Resource;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{Counter, Missing, MissingStatus, Reading};

use super::pmu_sharing::{self, GroupMember, WindowEvents};
use super::thread_counters::{ThreadCounters, ThreadGroup};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::group::{Group, TIME_WORDS};
use crate::kernel::{Count, Kernel, counter_page};
use crate::perf::descriptor_pool::{CounterSwitch, spare_descriptors};
use crate::perf::plan::{Plan, PlannedCounter};
use crate::sources::regions::shared::buffer::MAX_WIDTH;
use crate::sources::regions::shared::protocol::{MAX_GROUPS, MAX_MAPPED_MEMBERS};

const NO_ROOM: &str = "the PMU has no counter left to count it a second time; \
                       name fewer events with -e, and first those that regions need";

const GIVEN_UP: &str = "its PMU counter went to the cycles and instructions of the job's regions; \
                        to keep it, name the events with -e, and this one first";

/// A counter that the window gives up if regions need its place on the PMU.
pub struct ExpendableCounter {
    /// The index in the plan.
    pub counter: usize,
    pub switch: CounterSwitch,
}

/// Says which events every thread's groups have, and so what each word of a reading means. A reading is
/// a time, followed for each group by its times enabled and running and its members' counts.
pub struct CounterLayout {
    kernel: &'static dyn Kernel,
    /// The counters as the recording describes them. They have the same indexes as in the plan.
    pub counters: Vec<Counter>,
    window: WindowEvents,
    expendable: Vec<ExpendableCounter>,
    /// The groups are chosen only when the first thread needs them, since most jobs have no regions.
    has_groups: bool,
    /// The members of each group. The first group is for events that need no PMU, if there are any.
    groups: Vec<Vec<GroupMember>>,
    /// The index of the group that threads may read in user space.
    mappable_group: Option<usize>,
    /// The counters that the window has given up and has not yet reported as missing.
    pub given_up: Vec<(usize, Missing)>,
}

impl CounterLayout {
    pub fn new(kernel: &'static dyn Kernel, plan: &Plan, expendable: Vec<ExpendableCounter>) -> Self {
        let is_event = |planned: &&PlannedCounter| !planned.is_off_cpu_time();
        let counters = plan.counters.iter().take_while(is_event).cloned().collect();
        Self {
            kernel,
            counters: Vec::new(),
            window: WindowEvents { counters, sampler: plan.sampler.clone() },
            expendable,
            has_groups: false,
            groups: Vec::new(),
            mappable_group: None,
            given_up: Vec::new(),
        }
    }

    fn choose_groups(&mut self) {
        let mut software_group = Vec::new();
        for (index, planned) in self.window.counters.iter().enumerate() {
            let mut counter = planned.counter.clone();
            match &planned.attrs {
                _ if counter.source.is_err() => {}
                Some(_) if planned.code.needs_pmu_counter() => {}
                Some(attrs) => software_group.push(GroupMember { counter: index, attr: *attrs.attr() }),
                None => counter.source = Err(explain::hidden_kernel(self.kernel, planned.code)),
            }
            self.counters.push(counter);
        }
        if !software_group.is_empty() {
            self.groups.push(software_group);
        }

        let expendable: Vec<usize> = self.expendable.iter().map(|expendable| expendable.counter).collect();
        let mut share = pmu_sharing::divide(self.kernel, &self.window, &expendable, MAX_GROUPS - 1);
        let not_counted = |why: &str| Missing { status: MissingStatus::NotCounted, why: why.into() };
        for counter in share.left_out {
            self.counters[counter].source = Err(not_counted(NO_ROOM));
        }
        for ExpendableCounter { counter, switch } in self.expendable.drain(..) {
            if share.given_up.contains(&counter) {
                switch.disable();
                self.counters[counter].source = Err(not_counted(GIVEN_UP));
                self.given_up.push((counter, not_counted(GIVEN_UP)));
            }
        }
        if let [members] = &mut share.groups[..]
            && members.len() <= MAX_MAPPED_MEMBERS
            && counter_page::is_offered(self.kernel)
            && members.iter_mut().all(|member| counter_page::request_access(self.kernel, &mut member.attr))
        {
            self.mappable_group = Some(self.groups.len());
        }
        self.groups.append(&mut share.groups);
        debug_assert!(self.width() <= MAX_WIDTH);
    }

    /// Returns the number of words in a reading.
    pub fn width(&self) -> usize {
        1 + self.groups.iter().map(|group| TIME_WORDS + group.len()).sum::<usize>()
    }

    /// Opens the counters of a thread. If the thread is not alive, they read as zeros.
    pub fn open(&mut self, tid: Tid, is_alive: bool) -> ThreadCounters {
        if !std::mem::replace(&mut self.has_groups, true) {
            self.choose_groups();
        }
        // The window needs descriptors too, for `/proc` and the job's modules.
        let reserved = spare_descriptors(self.kernel) as u64 / 2;
        let descriptor_limit = self.kernel.soft_limit(Resource::RLIMIT_NOFILE).saturating_sub(reserved);
        let mut groups = Vec::new();
        for index in 0..self.groups.len() {
            let group = if is_alive { self.open_group(index, tid, descriptor_limit) } else { None };
            groups.push(ThreadGroup { width: TIME_WORDS + self.groups[index].len(), group });
        }
        ThreadCounters { tid, groups, mappable_group: self.mappable_group }
    }

    /// Opens one group. A counter that fails is marked as missing for all threads, since their sum would
    /// be wrong.
    fn open_group(&mut self, index: usize, tid: Tid, descriptor_limit: u64) -> Option<Group> {
        let members = &self.groups[index];
        let mut mark_as_missing = |member: usize, errno: Errno| {
            let counter = members[member].counter;
            // A thread that has ended does nothing in the window, so the sum is still right.
            if errno != Errno::ESRCH && self.counters[counter].source.is_ok() {
                let code = self.window.counters[counter].code;
                self.counters[counter].source =
                    Err(explain::refusal(self.kernel, errno, code, Attempt::JobThread));
            }
        };
        let attrs = members.iter().map(|member| member.attr);
        let errno = match Group::open(self.kernel, tid, attrs, &mut mark_as_missing) {
            Ok(group) if group.members.iter().all(|fd| (fd.as_raw_fd() as u64) < descriptor_limit) => {
                return Some(group);
            }
            Ok(_) => Errno::EMFILE,
            Err(errno) => errno,
        };
        for member in 0..members.len() {
            mark_as_missing(member, errno);
        }
        None
    }

    /// Converts a region's amounts into one value for each counter, summed over the kinds of core.
    pub fn counter_values(&self, amounts: &[u64]) -> Vec<Reading> {
        let mut counts: Vec<Option<Count>> = vec![None; self.counters.len()];
        let mut rest = &amounts[1..];
        for members in &self.groups {
            let Some([enabled_ns, running_ns, values @ ..]) = rest.split_off(..TIME_WORDS + members.len())
            else {
                break;
            };
            for (member, value) in members.iter().zip(values) {
                let count = Count { value: *value, enabled_ns: *enabled_ns, running_ns: *running_ns };
                let sum = &mut counts[member.counter];
                *sum = Some(sum.map_or(count, |other| other.with_other_core(count)));
            }
        }
        let to_reading = |(count, event): (Option<Count>, &PlannedCounter)| {
            count.unwrap_or_default().since(Count::default(), event.may_be_multiplexed)
        };
        counts.into_iter().zip(&self.window.counters).map(to_reading).collect()
    }
}

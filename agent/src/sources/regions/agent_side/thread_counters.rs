//! Opens and reads the counters of a thread that has regions.
//!
//! They count the same events as the window does, but they are not inherited, and they are in groups so
//! that few reads suffice. The events that need the PMU are kept apart from the others, which then stay
//! exact when the PMU is multiplexed.

use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::resource::Resource;
use perftap_common::event::EventCode;
use perftap_common::metric::OFF_CPU;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{Counter, Reading};

use crate::kernel::explain::{self, Attempt};
use crate::kernel::group::{Group, TIME_WORDS};
use crate::kernel::{Attr, Count, Kernel};
use crate::perf::descriptor_pool::spare_descriptors;
use crate::perf::plan::Plan;
use crate::sources::regions::shared::buffer::MAX_WIDTH;
use crate::sources::regions::shared::protocol::{MAX_GROUPS, Reply};

/// Says which events every thread's groups have, and so what each word of a reading means. A reading is
/// a time, followed for each group by its times enabled and running and its members' counts.
pub struct CounterLayout {
    kernel: &'static dyn Kernel,
    /// The counters as the recording describes them.
    pub counters: Vec<Counter>,
    /// The event of each of `counters`.
    events: Vec<CounterEvent>,
    /// The members of each group. The first group is for events that need no PMU, if there are any.
    groups: Vec<Vec<GroupMember>>,
}

struct CounterEvent {
    code: EventCode,
    may_be_multiplexed: bool,
}

#[derive(Clone)]
struct GroupMember {
    /// The index in [`CounterLayout::counters`].
    counter: usize,
    attr: Attr,
}

impl CounterLayout {
    pub fn new(kernel: &'static dyn Kernel, plan: &Plan) -> Self {
        let mut layout =
            Self { kernel, counters: Vec::new(), events: Vec::new(), groups: vec![Vec::new(); MAX_GROUPS] };
        for planned in &plan.counters {
            if OFF_CPU.contains(&planned.counter.name.as_str()) {
                continue;
            }
            let mut counter = planned.counter.clone();
            match &planned.attrs {
                _ if counter.source.is_err() => {}
                Some(opener) => {
                    // An event has one set of attributes for each kind of core.
                    let groups = layout.groups.iter_mut().skip(planned.code.needs_pmu_counter().into());
                    for (group, attr) in groups.zip(opener.for_cpu(None)) {
                        group.push(GroupMember { counter: layout.counters.len(), attr: *attr });
                    }
                }
                None => counter.source = Err(explain::hidden_kernel(kernel, planned.code)),
            }
            layout.counters.push(counter);
            layout
                .events
                .push(CounterEvent { code: planned.code, may_be_multiplexed: planned.may_be_multiplexed });
        }
        layout.groups.retain(|group| !group.is_empty());
        debug_assert!(layout.width() <= MAX_WIDTH);
        layout
    }

    /// Returns the number of words in a reading.
    pub fn width(&self) -> usize {
        1 + self.groups.iter().map(|group| TIME_WORDS + group.len()).sum::<usize>()
    }

    /// Opens the counters of a thread. If the thread is not alive, they read as zeros.
    pub fn open(&mut self, tid: Tid, is_alive: bool) -> ThreadCounters {
        // The window needs descriptors too, for `/proc` and the job's modules.
        let reserved = spare_descriptors(self.kernel) as u64 / 2;
        let descriptor_limit = self.kernel.soft_limit(Resource::RLIMIT_NOFILE).saturating_sub(reserved);
        let mut groups = Vec::new();
        for index in 0..self.groups.len() {
            let group = if is_alive { self.open_group(index, tid, descriptor_limit) } else { None };
            groups.push(ThreadGroup { width: TIME_WORDS + self.groups[index].len(), group });
        }
        ThreadCounters { tid, groups }
    }

    /// Opens one group. A counter that fails is marked as missing for all threads, since their sum would
    /// be wrong.
    fn open_group(&mut self, index: usize, tid: Tid, descriptor_limit: u64) -> Option<Group> {
        let members = &self.groups[index];
        let mut mark_as_missing = |member: usize, errno: Errno| {
            let counter = members[member].counter;
            // A thread that has ended does nothing in the window, so the sum is still right.
            if errno != Errno::ESRCH && self.counters[counter].source.is_ok() {
                let code = self.events[counter].code;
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
        let to_reading = |(count, event): (Option<Count>, &CounterEvent)| {
            count.unwrap_or_default().since(Count::default(), event.may_be_multiplexed)
        };
        counts.into_iter().zip(&self.events).map(to_reading).collect()
    }
}

/// The open counter groups of one thread.
pub struct ThreadCounters {
    pub tid: Tid,
    groups: Vec<ThreadGroup>,
}

struct ThreadGroup {
    /// The number of words that the group has in a reading.
    width: usize,
    /// This is `None` if the group could not be opened, and it then reads as zeros.
    group: Option<Group>,
}

impl ThreadCounters {
    /// Takes a reading, whose first word is `time_ns`.
    pub fn read(&self, time_ns: u64) -> Vec<u64> {
        let mut reading = vec![time_ns];
        for ThreadGroup { width, group } in &self.groups {
            let start = reading.len();
            reading.resize(start + width, 0);
            if let Some(group) = group {
                group.read(&mut reading[start..]);
            }
        }
        reading
    }

    /// Returns the reply that gives these counters to their thread.
    pub fn join_reply(&self, generation: u64) -> Reply {
        let mut reply = Reply { words: vec![generation], descriptors: Vec::new() };
        for ThreadGroup { width, group } in &self.groups {
            reply.words.extend([*width as u64, group.as_ref().map_or(0, |group| group.id)]);
            if let Some(group) = group {
                reply.descriptors.push(group.leader.as_raw_fd());
            }
        }
        reply
    }
}

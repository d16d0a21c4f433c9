//! Finds out how each event of a spec can be measured here.
//!
//! Each event is opened once as a `trial`. The plan keeps the attributes that the kernel accepted
//! (`variants`), or the reason why it accepted none. `crowding` then tries the events that must be on the PMU
//! together, and `intel` knows the events that need more than their code.

mod crowding;
mod intel;
#[cfg(test)]
mod tests;
mod trial;
mod variants;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use perftap_common::clock;
use perftap_common::event::{Event, EventCode, Level, Modifiers};
use perftap_common::metric::{GIL_WAIT_TIME, OFF_CPU};
use perftap_common::recording::frame::{Counter, Missing, MissingStatus, Sampling, Source, Unit};
use perftap_common::sort;
use perftap_common::spec::{Rate, Spec};

use super::jitter::{self, Jitter};
use super::registers::REGISTER_MASK;
use super::rings::RingKind;
use crate::kernel::{Kernel, attr, explain};
use trial::{Trials, unsupported};
pub use variants::EventAttrs;

/// A blocked stack is copied at every context switch, and those can come far faster than samples.
const MAX_BLOCKED_STACK_BYTES: u32 = 16 * 1024;

/// How a window's events are to be opened, and which of them cannot be.
pub struct Plan {
    /// The counters of the spec in its order, then any `slots` that they need, and then those of off-CPU time.
    pub counters: Vec<PlannedCounter>,
    /// What the recording says about sampling, or `None` if the spec asks for none.
    pub sampling: Option<Sampling>,
    /// The sampling event, if the spec has one and it can be opened.
    pub sampler: Option<EventAttrs>,
    /// The period that each sample stands for, if the sampler is a clock whose period is varied.
    pub nominal_period_ns: Option<u64>,
    /// Whether each sample in a CPU's ring wakes the thread that polls it, as reading Python's frames needs.
    pub is_prompt: bool,
    /// Whether the job's events are to be enabled by its next `exec`.
    pub begins_at_exec: bool,
    /// Whether off-CPU time is measured.
    pub is_off_cpu: bool,
    /// Whether GPUs are traced, for which the stacks of launches are unwound.
    pub traces_gpu: bool,
    /// The event that samples the stack in which a thread blocks, if this user may open it.
    blocked_stack_sampler: Option<EventAttrs>,
    /// The caveats that the recording does not have yet.
    pub caveats: Vec<String>,
    /// The trial events. They stay open together, so that breakpoints compete for their registers as
    /// they will on the job.
    pub trials: Vec<OwnedFd>,
}

/// One counter of a plan.
#[derive(Clone)]
pub struct PlannedCounter {
    pub counter: Counter,
    pub code: EventCode,
    /// This is `None` if the counter is missing, or is derived from switch records.
    pub attrs: Option<EventAttrs>,
    /// The number of the `{group}` that the counter is in.
    pub(super) group: Option<u8>,
    /// Whether the kernel demands that this counter leads its group. Otherwise the first member does.
    pub(super) must_lead: bool,
    /// Whether it takes one of the cores' own counters.
    pub(super) is_of_core: bool,
    /// Whether running for less time than it was enabled means that the counter was multiplexed.
    pub may_be_multiplexed: bool,
}

impl PlannedCounter {
    /// Whether the source of off-CPU time reports this counter.
    pub fn is_off_cpu_time(&self) -> bool {
        self.code == EventCode::DUMMY && self.counter.unit == Unit::Nanoseconds
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.attrs.as_ref().is_some_and(|attrs| attrs.attr().pinned() != 0)
    }
}

/// Returns the indexes of `counters` in the order in which they must be opened.
pub(super) fn opening_order(counters: &[PlannedCounter]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..counters.len()).collect();
    sort::by_key(&mut order, |index| !counters[*index].must_lead);
    order
}

impl Plan {
    /// Tries the events of `spec`, for a per-CPU window if `cpus` are given and otherwise for a job.
    pub fn new(kernel: &dyn Kernel, spec: &Spec, cpus: Option<&BTreeSet<u32>>) -> Self {
        let needs_pmus =
            spec.counters.iter().chain([&spec.sample_event]).any(|event| event.code.needs_pmu_counter());
        let pmus = if needs_pmus { kernel.pmus() } else { Vec::new() };
        let mut trials = Trials { kernel, pmus, cpus, events: Vec::new() };
        let mut plan = Self {
            counters: Vec::new(),
            sampling: None,
            sampler: None,
            nominal_period_ns: None,
            is_prompt: false,
            begins_at_exec: false,
            is_off_cpu: spec.off_cpu && cpus.is_none(),
            traces_gpu: spec.gpu.traces && cpus.is_none(),
            blocked_stack_sampler: None,
            caveats: Vec::new(),
            trials: Vec::new(),
        };
        plan.add_counters(&mut trials, spec.counters.clone());
        if let Some(rate) = spec.rate {
            plan.add_sampler(&mut trials, spec, rate);
        }
        if plan.is_off_cpu {
            plan.add_off_cpu(&mut trials, spec);
        }
        plan.trials = trials.events;
        plan
    }

    /// Returns each event that takes samples, with the kind of ring that it writes to.
    pub fn samplers(&self) -> impl Iterator<Item = (RingKind, &EventAttrs)> {
        let samplers =
            [(RingKind::Samples, &self.sampler), (RingKind::BlockedStacks, &self.blocked_stack_sampler)];
        samplers.into_iter().filter_map(|(kind, attrs)| Some((kind, attrs.as_ref()?)))
    }

    /// Returns the event to blame when the kernel refuses a sampler or a tracker.
    pub fn sampled_code(&self) -> EventCode {
        self.sampler.as_ref().map_or(EventCode::DUMMY, |sampler| sampler.code)
    }

    /// Returns the time between a thread's samples. Unless a clock takes them, that is only assumed.
    pub fn rough_period_ns(&self) -> u64 {
        self.nominal_period_ns.unwrap_or(1_000_000)
    }

    /// Whether the job's threads and mappings must be followed. Off-CPU time needs the names even of
    /// threads that are never sampled.
    pub fn needs_profiler(&self) -> bool {
        self.sampler.is_some() || self.is_off_cpu || self.traces_gpu
    }

    /// Whether some counter is derived from `PERF_RECORD_SWITCH`.
    pub fn needs_switch_records(&self) -> bool {
        self.counters.iter().any(|planned| planned.counter.source == Ok(Source::SwitchRecords))
    }

    /// Whether trackers are to write switch records, which also show whether a prompt sample has been held.
    pub fn wants_switch_records(&self) -> bool {
        self.needs_switch_records() || self.is_prompt
    }

    /// Makes the samplers that are opened from now on prompt.
    pub fn make_prompt(&mut self) {
        for variant in self.sampler.iter_mut().flat_map(|sampler| &mut sampler.variants) {
            attr::with_wakeup_for_each_sample(&mut variant.attr);
            self.is_prompt = true;
        }
    }

    /// Marks everything that needs a ring as missing.
    pub fn withdraw_ring_events(&mut self, missing: &Missing) {
        self.withdraw_switch_counters(missing);
        self.blocked_stack_sampler = None;
        if let (Some(_), Some(sampling)) = (self.sampler.take(), &mut self.sampling) {
            sampling.source = Err(missing.clone());
        }
    }

    /// Marks the counters that are derived from switch records as missing.
    pub fn withdraw_switch_counters(&mut self, missing: &Missing) {
        for planned in &mut self.counters {
            if planned.counter.source == Ok(Source::SwitchRecords) {
                planned.counter.source = Err(missing.clone());
            }
        }
    }

    fn add_counters(&mut self, trials: &mut Trials<'_>, mut events: Vec<Event>) {
        let leaders = intel::group_top_down_events(trials.kernel, &mut events);
        for (index, event) in events.iter().enumerate() {
            // Any member may end up leading a kernel group, so each gets what only a leader may have.
            let mut event = event.clone();
            for member in events.iter().filter(|other| other.group.is_some() && other.group == event.group) {
                event.modifiers.pinned |= member.modifiers.pinned;
                event.modifiers.exclusive |= member.modifiers.exclusive;
            }
            self.add_counter(trials, &event, leaders.contains(&index));
        }
        for group in sort::set_of(events.iter().filter_map(|event| event.group)) {
            let is_weak = events.iter().any(|event| event.group == Some(group) && event.modifiers.weak);
            self.fit_group(trials, group, is_weak);
        }
    }

    fn add_counter(&mut self, trials: &mut Trials<'_>, event: &Event, must_lead: bool) {
        let code = event.code;
        let outcome = if intel::is_load_latency(trials.kernel, code) {
            Err(unsupported(
                "it counts only the loads that precise sampling has picked; give it to --sample-event",
            ))
        } else {
            trials.try_event(event, attr::counter)
        };
        let (source, attrs) = match outcome {
            // Switches and migrations happen in the kernel, so a counter that excludes it would read 0.
            Ok((_, attrs))
                if is_scheduler_event(code)
                    && attrs.attr().exclude_kernel() != 0
                    && trials.cpus.is_none() =>
            {
                (Ok(Source::SwitchRecords), None)
            }
            // A clock counts time in the kernel even if it is told to exclude that.
            Ok((_, attrs)) if code.is_clock() => (Ok(Source::Perf), Some(attrs)),
            Ok((source, attrs)) => (Ok(source), Some(attrs)),
            Err(missing) => (Err(missing), None),
        };
        // For an event of one kind of core, time on the other kind looks just like multiplexing.
        let kind = code.core_kind().unwrap_or(code.kind);
        let is_of_one_core_kind =
            trials.cpus.is_none() && trials.hybrid_pmus().iter().any(|pmu| pmu.kind == kind);
        if is_of_one_core_kind && source.is_ok() {
            self.caveats.push(format!("{} counts on one kind of core only, and is not scaled", event.name));
        }
        let unit = if code.is_clock() { Unit::Nanoseconds } else { Unit::Events };
        self.counters.push(PlannedCounter {
            counter: Counter { name: event.name.clone(), unit, source },
            code,
            attrs,
            group: event.group,
            must_lead,
            is_of_core: trials.is_of_core(code),
            may_be_multiplexed: (code.needs_pmu_counter() || event.group.is_some()) && !is_of_one_core_kind,
        });
    }

    /// Deals with a group that does not fit on the PMU. A weak one is taken apart. Any other loses the
    /// members that the kernel refuses.
    fn fit_group(&mut self, trials: &Trials<'_>, group: u8, is_weak: bool) {
        let (mut indexes, mut members) = (Vec::new(), Vec::new());
        for index in opening_order(&self.counters) {
            let planned = &self.counters[index];
            if let Some(attrs) = &planned.attrs
                && planned.group == Some(group)
                && planned.code.needs_pmu_counter()
            {
                indexes.push(index);
                members.push(attrs);
            }
        }
        if members.len() < 2 {
            return;
        }
        let trial = crowding::try_group(trials, &members);
        let leader = self.counters[indexes[0]].counter.name.clone();
        if is_weak && (trial.is_blocked_by_watchdog || !trial.refused.is_empty()) {
            self.caveats.push(format!(
                "the group of {leader} does not fit on the PMU, so its events were counted apart"
            ));
            for planned in self.counters.iter_mut().filter(|planned| planned.group == Some(group)) {
                if !planned.must_lead && intel::top_down_pmu(trials.kernel, planned.code).is_none() {
                    planned.group = None;
                }
            }
            return;
        }
        for position in trial.refused {
            let planned = &mut self.counters[indexes[position]];
            planned.attrs = None;
            planned.counter.source = Err(unsupported(
                "its group needs more counters than the PMU has, or spans two PMUs; split the group, or add :W",
            ));
        }
        if trial.is_blocked_by_watchdog {
            self.caveats.push(format!(
                "the group of {leader} did not get on the PMU at the start, since {}",
                explain::NMI_WATCHDOG
            ));
        }
    }

    fn add_sampler(&mut self, trials: &mut Trials<'_>, spec: &Spec, mut rate: Rate) {
        let kernel = trials.kernel;
        let mut event = spec.sample_event.clone();
        let limit = kernel.sysctl("perf_event_max_sample_rate");
        if let (Rate::Hertz(asked), Some(limit @ 1..)) = (rate, limit)
            && asked > limit as u64
        {
            rate = Rate::Hertz(limit as u64);
            self.caveats.push(format!(
                "sampled at {limit} Hz and not {asked}, the most that kernel.perf_event_max_sample_rate allows"
            ));
        }
        if is_scheduler_event(event.code) {
            event.modifiers.level = Level::Both;
        }
        if event.modifiers.precise == 0 && intel::is_load_latency(kernel, event.code) {
            event.modifiers = Modifiers { precise: 1, most_precise: true, ..event.modifiers };
        }
        // Only a clock's period is varied, since the kernel itself varies that of any other event with a
        // frequency. Near the limit on the rate it is not, since the shorter periods would be throttled.
        if let Rate::Hertz(hertz @ 1..) = rate
            && event.code.is_clock()
            && limit.is_none_or(|limit| hertz as f64 <= limit as f64 * (1.0 - jitter::SPREAD))
        {
            self.nominal_period_ns = Some(1_000_000_000 / hertz);
        }
        let first_period_ns = self
            .nominal_period_ns
            .map(|nominal_ns| Jitter::first_period_ns(nominal_ns, clock::monotonic_ns()));
        let build_attr = |code, privileges| {
            let mut attr = attr::sampler(code, privileges, rate, REGISTER_MASK, spec.stack_bytes);
            if let Some(period_ns) = first_period_ns {
                attr::with_varying_period(&mut attr, period_ns);
            }
            attr
        };
        let source = match trials.try_event(&event, build_attr) {
            Ok(_) if event.modifiers.reads_group => Err(unsupported(Spec::NO_COUNTS_IN_SAMPLES)),
            Ok((_, attrs)) if event.modifiers.pinned && !self.has_room_for_pinned(trials, &attrs) => {
                Err(Missing { status: MissingStatus::NotCounted, why: explain::LOST_PINNED.into() })
            }
            Ok((source, attrs)) => {
                self.sampler = Some(attrs);
                Ok(source)
            }
            Err(missing) => Err(missing),
        };
        self.sampling = Some(Sampling { event: event.name, rate, source });
    }

    fn has_room_for_pinned(&self, trials: &Trials<'_>, sampler: &EventAttrs) -> bool {
        let rivals = self.counters.iter().filter(|planned| planned.is_pinned() && planned.is_of_core);
        !sampler.code.needs_pmu_counter()
            || crowding::has_room_for_pinned_sampler(
                trials,
                rivals.flat_map(|planned| &planned.attrs),
                sampler,
            )
    }

    /// Adds the time that threads wait for the GIL, and gives up the kernel's samples of blocked stacks, which would
    /// lack Python's frames.
    pub fn adapt_off_cpu_to_python(&mut self, spec: &Spec) {
        if self.is_off_cpu && spec.stack_bytes > 0 {
            self.add_off_cpu_counter(GIL_WAIT_TIME);
            self.blocked_stack_sampler = None;
        }
    }

    fn add_off_cpu_counter(&mut self, name: &str) {
        self.counters.push(PlannedCounter {
            counter: Counter {
                name: name.into(),
                unit: Unit::Nanoseconds,
                source: Ok(Source::SwitchRecords),
            },
            code: EventCode::DUMMY,
            attrs: None,
            group: None,
            must_lead: false,
            is_of_core: false,
            may_be_multiplexed: false,
        });
    }

    fn add_off_cpu(&mut self, trials: &mut Trials<'_>, spec: &Spec) {
        for name in OFF_CPU {
            self.add_off_cpu_counter(name);
        }
        let stack_bytes = spec.stack_bytes.min(MAX_BLOCKED_STACK_BYTES);
        if stack_bytes == 0 {
            return;
        }
        let switches = Event {
            modifiers: Modifiers::of_level(Level::Both),
            ..Event::new("", EventCode::CONTEXT_SWITCHES)
        };
        let build_attr =
            |code, privileges| attr::sampler(code, privileges, Rate::Period(1), REGISTER_MASK, stack_bytes);
        // Where the kernel refuses, the agent reads the stacks itself.
        self.blocked_stack_sampler = trials.try_event(&switches, build_attr).ok().map(|(_, attrs)| attrs);
    }
}

fn is_scheduler_event(code: EventCode) -> bool {
    code == EventCode::CONTEXT_SWITCHES || code == EventCode::CPU_MIGRATIONS
}

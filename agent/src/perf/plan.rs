//! Finds out how each event of a spec can be measured here.
//!
//! Each event is opened once as a *trial*: on the agent's own thread, or for a per-CPU window on one of
//! its CPUs. The plan keeps the attributes that the kernel accepted, or the reason why it accepted none.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use perftap_common::clock;
use perftap_common::event::{Event, EventCode, Level};
use perftap_common::metric::OFF_CPU;
use perftap_common::recording::frame::{Counter, Missing, MissingStatus, Sampling, Source, Unit};
use perftap_common::spec::{Rate, Spec};

use super::jitter::{self, Jitter};
use super::registers::REGISTER_MASK;
use super::rings::RingKind;
use crate::kernel::attr::{self, Privileges};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Attr, EVERY_THREAD, Kernel, Pmu, current_tid};

/// A blocked stack is copied at every context switch, and those can come far faster than samples.
const MAX_BLOCKED_STACK_BYTES: u32 = 16 * 1024;

/// How a window's events are to be opened, and which of them cannot be.
pub struct Plan {
    /// The counters of the spec in its order, and then those of off-CPU time.
    pub counters: Vec<PlannedCounter>,
    /// What the recording says about sampling, or `None` if the spec asks for none.
    pub sampling: Option<Sampling>,
    /// The sampling event, if the spec has one and it can be opened.
    pub sampler: Option<EventAttrs>,
    /// The period that each sample stands for, if the sampler is a clock whose period is varied.
    pub nominal_period_ns: Option<u64>,
    /// Whether the job's events are to be enabled by its next `exec`.
    pub begins_at_exec: bool,
    /// Whether off-CPU time is measured.
    pub is_off_cpu: bool,
    /// The event that samples the stack in which a thread blocks, if this user may open it.
    blocked_stack_sampler: Option<EventAttrs>,
    /// The caveats that the recording does not have yet.
    pub caveats: Vec<String>,
    /// The trial events. They stay open together, so that breakpoints compete for their registers as
    /// they will on the job.
    pub trials: Vec<OwnedFd>,
    /// The machine's PMUs. They are read only if some event needs one.
    pmus: Vec<Pmu>,
    /// The CPUs of a per-CPU window.
    cpus: Option<BTreeSet<u32>>,
}

/// One counter of a plan.
#[derive(Clone)]
pub struct PlannedCounter {
    pub counter: Counter,
    pub code: EventCode,
    /// This is `None` if the counter is missing, or is derived from switch records.
    pub attrs: Option<EventAttrs>,
    /// The number of the user's `{group}` that the counter is in.
    pub(super) group: Option<u8>,
    /// Whether running for less time than it was enabled means that the counter was multiplexed.
    pub may_be_multiplexed: bool,
}

/// The accepted attributes of one event. It has one *variant*, or on a hybrid CPU one for each kind of core.
#[derive(Clone)]
pub struct EventAttrs {
    pub code: EventCode,
    variants: Vec<Variant>,
}

#[derive(Clone)]
struct Variant {
    attr: Attr,
    /// The CPUs that the variant's PMU serves, or `None` for all.
    cpus: Option<BTreeSet<u32>>,
}

/// A variant that has not been tried yet.
struct Candidate {
    code: EventCode,
    cpus: Option<BTreeSet<u32>>,
}

impl EventAttrs {
    /// Returns the first variant, for what all have in common, such as the layout of their samples.
    pub fn attr(&self) -> &Attr {
        &self.variants[0].attr
    }

    /// Returns the variants that count on `cpu`, or all of them for `None`.
    pub fn for_cpu(&self, cpu: Option<u32>) -> impl Iterator<Item = &Attr> {
        let serves_cpu = move |variant: &&Variant| match (cpu, &variant.cpus) {
            (Some(cpu), Some(cpus)) => cpus.contains(&cpu),
            _ => true,
        };
        self.variants.iter().filter(serves_cpu).map(|variant| &variant.attr)
    }
}

impl Plan {
    /// Tries the events of `spec`, for a per-CPU window if `cpus` are given and otherwise for a job.
    pub fn new(kernel: &dyn Kernel, spec: &Spec, cpus: Option<&BTreeSet<u32>>) -> Self {
        let needs_pmus =
            spec.counters.iter().chain([&spec.sample_event]).any(|event| event.code.needs_pmu_counter());
        let mut plan = Self {
            counters: Vec::new(),
            sampling: None,
            sampler: None,
            nominal_period_ns: None,
            begins_at_exec: false,
            is_off_cpu: spec.off_cpu && cpus.is_none(),
            blocked_stack_sampler: None,
            caveats: Vec::new(),
            trials: Vec::new(),
            pmus: if needs_pmus { kernel.pmus() } else { Vec::new() },
            cpus: cpus.cloned(),
        };
        for event in &spec.counters {
            plan.add_counter(kernel, event);
        }
        if let Some(rate) = spec.rate {
            plan.add_sampler(kernel, spec, rate);
        }
        if plan.is_off_cpu {
            plan.add_off_cpu(kernel, spec);
        }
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

    /// Whether the job's threads and mappings must be followed. Off-CPU time needs the names even of
    /// threads that are never sampled.
    pub fn needs_profiler(&self) -> bool {
        self.sampler.is_some() || self.is_off_cpu
    }

    /// Whether some counter is derived from `PERF_RECORD_SWITCH`.
    pub fn needs_switch_records(&self) -> bool {
        self.counters.iter().any(|planned| planned.counter.source == Ok(Source::SwitchRecords))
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

    fn add_counter(&mut self, kernel: &dyn Kernel, event: &Event) {
        let code = event.code;
        let (source, attrs) = match self.try_event(kernel, event, attr::counter) {
            // Switches and migrations happen in the kernel, so a counter that excludes it would read 0.
            Ok((_, attrs))
                if is_scheduler_event(code) && attrs.attr().exclude_kernel() != 0 && self.cpus.is_none() =>
            {
                (Ok(Source::SwitchRecords), None)
            }
            // A clock counts time in the kernel even if it is told to exclude that.
            Ok((_, attrs)) if code.is_clock() => (Ok(Source::Perf), Some(attrs)),
            Ok((source, attrs)) => (Ok(source), Some(attrs)),
            Err(missing) => (Err(missing), None),
        };
        // For an event of one kind of core, time on the other kind looks just like multiplexing.
        let is_of_one_core_kind =
            self.cpus.is_none() && self.hybrid_pmus().iter().any(|pmu| pmu.kind == code.kind);
        if is_of_one_core_kind && source.is_ok() {
            self.caveats.push(format!("{} counts on one kind of core only, and is not scaled", event.name));
        }
        let unit = if code.is_clock() { Unit::Nanoseconds } else { Unit::Events };
        self.counters.push(PlannedCounter {
            counter: Counter { name: event.name.clone(), unit, source },
            code,
            attrs,
            group: event.group,
            may_be_multiplexed: (code.needs_pmu_counter() || event.group.is_some()) && !is_of_one_core_kind,
        });
    }

    fn add_sampler(&mut self, kernel: &dyn Kernel, spec: &Spec, mut rate: Rate) {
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
            event.level = Level::Both;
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
        let source = match self.try_event(kernel, &event, build_attr) {
            Ok((source, attrs)) => {
                self.sampler = Some(attrs);
                Ok(source)
            }
            Err(missing) => Err(missing),
        };
        self.sampling = Some(Sampling { event: event.name, rate, source });
    }

    fn add_off_cpu(&mut self, kernel: &dyn Kernel, spec: &Spec) {
        for name in OFF_CPU {
            self.counters.push(PlannedCounter {
                counter: Counter {
                    name: name.into(),
                    unit: Unit::Nanoseconds,
                    source: Ok(Source::SwitchRecords),
                },
                code: EventCode::DUMMY,
                attrs: None,
                group: None,
                may_be_multiplexed: false,
            });
        }
        let stack_bytes = spec.stack_bytes.min(MAX_BLOCKED_STACK_BYTES);
        if stack_bytes == 0 {
            return;
        }
        let switches =
            Event { name: String::new(), code: EventCode::CONTEXT_SWITCHES, level: Level::Both, group: None };
        let build_attr =
            |code, privileges| attr::sampler(code, privileges, Rate::Period(1), REGISTER_MASK, stack_bytes);
        match self.try_event(kernel, &switches, build_attr) {
            Ok((_, attrs)) => self.blocked_stack_sampler = Some(attrs),
            Err(missing) => self.caveats.push(format!("the stacks that threads blocked in: {}", missing.why)),
        }
    }

    /// Returns the PMU of each kind of core, or nothing unless the CPU is hybrid.
    fn hybrid_pmus(&self) -> Vec<&Pmu> {
        let core_pmus: Vec<&Pmu> = self.pmus.iter().filter(|pmu| pmu.is_core).collect();
        if core_pmus.len() > 1 { core_pmus } else { Vec::new() }
    }

    /// Returns the variants of an event whose PMUs serve some CPU of the window.
    fn candidates(&self, code: EventCode) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for pmu in self.hybrid_pmus() {
            if let Some(code) = code.on_core(pmu.kind) {
                candidates.push(Candidate { code, cpus: pmu.cpus.clone() });
            }
        }
        if candidates.is_empty() {
            let pmu = self.pmus.iter().find(|pmu| pmu.kind == code.kind);
            candidates.push(Candidate { code, cpus: pmu.and_then(|pmu| pmu.cpus.clone()) });
        }
        if let Some(window_cpus) = &self.cpus {
            candidates.retain(|candidate| {
                candidate.cpus.as_ref().is_none_or(|cpus| !cpus.is_disjoint(window_cpus))
            });
        }
        candidates
    }

    /// Tries an event at the levels that the user named. If the user named none and the kernel is
    /// hidden from this user, it falls back to user mode.
    fn try_event(
        &mut self,
        kernel: &dyn Kernel,
        event: &Event,
        build_attr: impl Fn(EventCode, Privileges) -> Attr,
    ) -> Result<(Source, EventAttrs), Missing> {
        let candidates = self.candidates(event.code);
        let is_uncore =
            self.pmus.iter().any(|pmu| pmu.kind == event.code.kind && !pmu.is_core && pmu.cpus.is_some());
        if candidates.is_empty() || (is_uncore && self.cpus.is_none()) {
            let why = "its PMU counts whole CPUs, and only some of them; measure with -a".into();
            return Err(Missing { status: MissingStatus::Unsupported, why });
        }
        let mut try_at = |privileges: Privileges| -> nix::Result<EventAttrs> {
            let mut variants = Vec::new();
            for Candidate { code, cpus } in &candidates {
                let attr = self.open_trial(kernel, build_attr(*code, privileges), cpus.as_ref())?;
                variants.push(Variant { attr, cpus: cpus.clone() });
            }
            Ok(EventAttrs { code: event.code, variants })
        };
        let privileges = match event.level {
            Level::User => Privileges::USER,
            Level::Kernel => Privileges::KERNEL,
            Level::Both => Privileges::BOTH,
            Level::Permitted => Privileges::ALL,
        };
        let explain = |errno, attempt| explain::refusal(kernel, errno, event.code, attempt);
        match try_at(privileges) {
            Ok(attrs) => Ok((Source::Perf, attrs)),
            // A tracepoint has no such fallback, because it would count 0 in user mode.
            Err(denial @ (Errno::EACCES | Errno::EPERM))
                if event.level == Level::Permitted && !event.code.is_tracepoint() =>
            {
                match try_at(Privileges::USER) {
                    Ok(attrs) => Ok((Source::PerfUserOnly, attrs)),
                    // This PMU cannot exclude the kernel, so the first error is the real cause.
                    Err(Errno::EINVAL) if event.code.needs_pmu_counter() && !event.code.needs_core_pmu() => {
                        Err(explain(denial, Attempt::OwnKernelCode))
                    }
                    Err(errno) => Err(explain(errno, Attempt::OwnUserCode)),
                }
            }
            Err(errno) if privileges.kernel => Err(explain(errno, Attempt::OwnKernelCode)),
            Err(errno) => Err(explain(errno, Attempt::OwnUserCode)),
        }
    }

    /// Opens one trial event, and returns the attributes that the kernel has accepted.
    fn open_trial(
        &mut self,
        kernel: &dyn Kernel,
        mut attr: Attr,
        pmu_cpus: Option<&BTreeSet<u32>>,
    ) -> nix::Result<Attr> {
        let cpu =
            self.cpus.iter().flatten().copied().find(|cpu| pmu_cpus.is_none_or(|cpus| cpus.contains(cpu)));
        if cpu.is_some() {
            attr::for_whole_cpu(&mut attr);
        }
        let tid = if cpu.is_some() { EVERY_THREAD } else { current_tid() };
        let open_disabled = |mut attr: Attr| {
            attr.set_disabled(1);
            attr.set_inherit(0);
            kernel.open_event(&attr, tid, cpu)
        };
        let trial = match open_disabled(attr) {
            // Some PMUs can exclude nothing at all.
            Err(Errno::EINVAL | Errno::EOPNOTSUPP) if attr.exclude_guest() != 0 => {
                attr.set_exclude_guest(0);
                attr.set_exclude_idle(0);
                open_disabled(attr)?
            }
            outcome => outcome?,
        };
        self.trials.push(trial);
        Ok(attr)
    }
}

fn is_scheduler_event(code: EventCode) -> bool {
    code == EventCode::CONTEXT_SWITCHES || code == EventCode::CPU_MIGRATIONS
}

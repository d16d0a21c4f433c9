//! Finds out how each part of a spec can be measured here, by trying it on the agent's own thread,
//! or for a per-CPU window on one of its CPUs.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use perftap_common::clock;
use perftap_common::event::{Code, Event, Level};
use perftap_common::metric::OFF_CPU;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{Counter, Missing, MissingStatus, Sampling, Source, Unit};
use perftap_common::spec::{Rate, Spec};

use super::jitter::{self, Jitter};
use super::streams::Kind;
use crate::kernel::attr::{self, Sees};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Attr, EVERY_THREAD, Kernel, Pmu, current_tid};
use crate::proc::pending_exec;
use crate::unwind;

pub struct Plan {
    /// One for each counter of the spec, in its order.
    pub counters: Vec<Planned>,
    pub sampling: Option<Sampling>,
    pub sampler: Option<Opener>,
    /// The period that a clock's samples stand for, if that of its timers is varied.
    pub nominal_period_ns: Option<u64>,
    /// Whether the job's events are to be enabled by its next `exec`.
    pub begins_at_exec: bool,
    pub is_off_cpu: bool,
    /// Takes the stacks that threads block in, if this user may.
    departures: Option<Opener>,
    pub caveats: Vec<String>,
    /// Held together, so that breakpoints compete for their registers as they will on the job.
    pub trials: Vec<OwnedFd>,
    pmus: Vec<Pmu>,
    /// Those of a per-CPU window.
    cpus: Option<BTreeSet<u32>>,
}

#[derive(Clone)]
pub struct Planned {
    pub counter: Counter,
    pub code: Code,
    /// Present if it is a perf counter.
    pub opener: Option<Opener>,
    group: Option<u8>,
    /// Whether running for less time than it was enabled means that it took turns.
    pub may_take_turns: bool,
}

/// The perf events that make up one of ours: one, or one for each kind of core.
#[derive(Clone)]
pub struct Opener {
    pub code: Code,
    /// Each with the CPUs that its PMU serves, unless it serves all.
    variants: Vec<(Attr, Option<BTreeSet<u32>>)>,
}

impl Opener {
    /// What all variants have in common, such as the layout of their samples.
    pub fn attr(&self) -> &Attr {
        &self.variants[0].0
    }

    /// The variants that count on `cpu`, or anywhere.
    pub fn on(&self, cpu: Option<u32>) -> impl Iterator<Item = &Attr> {
        let serves = move |cpus: &Option<BTreeSet<u32>>| {
            cpu.zip(cpus.as_ref()).is_none_or(|(cpu, cpus)| cpus.contains(&cpu))
        };
        self.variants.iter().filter(move |(_, cpus)| serves(cpus)).map(|(attr, _)| attr)
    }
}

impl Plan {
    pub fn new(kernel: &dyn Kernel, spec: &Spec, cpus: Option<&BTreeSet<u32>>) -> Self {
        let needs_pmus =
            spec.counters.iter().chain([&spec.sample_event]).any(|event| event.code.needs_slot());
        let pmus = if needs_pmus { kernel.pmus() } else { Vec::new() };
        let mut plan = Self {
            counters: vec![],
            sampling: None,
            sampler: None,
            nominal_period_ns: None,
            begins_at_exec: false,
            is_off_cpu: spec.off_cpu && cpus.is_none(),
            departures: None,
            caveats: vec![],
            trials: vec![],
            pmus,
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

    pub fn samplers(&self) -> impl Iterator<Item = (Kind, &Opener)> {
        let samplers = [(Kind::Samples, &self.sampler), (Kind::Departures, &self.departures)];
        samplers.into_iter().filter_map(|(kind, opener)| Some((kind, opener.as_ref()?)))
    }

    /// To explain a refusal of what writes to the rings.
    pub fn sampled_code(&self) -> Code {
        self.sampler.as_ref().map_or(Code::DUMMY, |sampler| sampler.code)
    }

    /// Off the CPU, threads that are never sampled need their names too.
    pub fn needs_profiler(&self) -> bool {
        self.sampler.is_some() || self.is_off_cpu
    }

    pub fn needs_switch_records(&self) -> bool {
        self.counters.iter().any(|planned| planned.counter.source == Ok(Source::SwitchRecords))
    }

    /// Gives up all that needs rings.
    pub fn lose_streams(&mut self, missing: &Missing) {
        self.lose_switch_records(missing);
        self.departures = None;
        if let (Some(_), Some(sampling)) = (self.sampler.take(), &mut self.sampling) {
            sampling.source = Err(missing.clone());
        }
    }

    pub fn lose_switch_records(&mut self, missing: &Missing) {
        let derived =
            self.counters.iter_mut().filter(|planned| planned.counter.source == Ok(Source::SwitchRecords));
        derived.for_each(|planned| planned.counter.source = Err(missing.clone()));
    }

    fn add_counter(&mut self, kernel: &dyn Kernel, event: &Event) {
        let code = event.code;
        let (source, opener) = match self.try_out(kernel, event, attr::counter) {
            // These happen in the kernel, so a counter that is blind to it would say 0.
            Ok((_, opener))
                if is_switching(code) && opener.attr().exclude_kernel() != 0 && self.cpus.is_none() =>
            {
                (Ok(Source::SwitchRecords), None)
            }
            // Clocks count the kernel's share whatever they are told.
            Ok((_, opener)) if code.is_clock() => (Ok(Source::Perf), Some(opener)),
            Ok((source, opener)) => (Ok(source), Some(opener)),
            Err(missing) => (Err(missing), None),
        };
        // Time on the other kind of core looks just like waiting for a slot.
        let is_of_one_kind =
            self.cpus.is_none() && self.kinds_of_core().iter().any(|pmu| pmu.kind == code.kind);
        if is_of_one_kind && source.is_ok() {
            self.caveats.push(format!("{} counts on one kind of core only, and is not scaled", event.name));
        }
        let unit = if code.is_clock() { Unit::Nanoseconds } else { Unit::Events };
        self.counters.push(Planned {
            counter: Counter { name: event.name.clone(), unit, source },
            code,
            opener,
            group: event.group,
            may_take_turns: (code.needs_slot() || event.group.is_some()) && !is_of_one_kind,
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
        if is_switching(event.code) {
            event.level = Level::Both;
        }
        // The kernel itself varies the period of any other event that is given a frequency. Near
        // its limit, it would throttle the shorter periods.
        if let Rate::Hertz(hertz @ 1..) = rate
            && event.code.is_clock()
            && limit.is_none_or(|limit| hertz as f64 <= limit as f64 * (1.0 - jitter::SPREAD))
        {
            self.nominal_period_ns = Some(1_000_000_000 / hertz);
        }
        let first_period_ns = self
            .nominal_period_ns
            .map(|nominal_ns| Jitter::first_period_ns(nominal_ns, clock::monotonic_ns()));
        let build = |code, sees| {
            let mut attr = attr::sampler(code, sees, rate, unwind::REGISTER_MASK, spec.stack_bytes);
            if let Some(period_ns) = first_period_ns {
                attr::with_varying_period(&mut attr, period_ns);
            }
            attr
        };
        let outcome = self.try_out(kernel, &event, build);
        self.sampler = outcome.as_ref().ok().map(|(_, opener)| opener.clone());
        self.sampling = Some(Sampling { event: event.name, rate, source: outcome.map(|(source, _)| source) });
    }

    fn add_off_cpu(&mut self, kernel: &dyn Kernel, spec: &Spec) {
        self.counters.extend(OFF_CPU.map(|name| Planned {
            counter: Counter {
                name: name.into(),
                unit: Unit::Nanoseconds,
                source: Ok(Source::SwitchRecords),
            },
            code: Code::DUMMY,
            opener: None,
            group: None,
            may_take_turns: false,
        }));
        // There is one for each switch, and those can come far faster than samples.
        let stack_bytes = spec.stack_bytes.min(16 * 1024);
        let switch =
            Event { name: String::new(), code: Code::CONTEXT_SWITCHES, level: Level::Both, group: None };
        let build =
            |code, sees| attr::sampler(code, sees, Rate::Period(1), unwind::REGISTER_MASK, stack_bytes);
        match (stack_bytes > 0).then(|| self.try_out(kernel, &switch, build)) {
            Some(Ok((_, opener))) => self.departures = Some(opener),
            Some(Err(missing)) => {
                self.caveats.push(format!("the stacks that threads blocked in: {}", missing.why))
            }
            None => {}
        }
    }

    /// Empty unless the CPU is hybrid.
    fn kinds_of_core(&self) -> Vec<&Pmu> {
        Some(self.pmus.iter().filter(|pmu| pmu.is_core).collect::<Vec<_>>())
            .filter(|kinds| kinds.len() > 1)
            .unwrap_or_default()
    }

    /// Each variant's code, and the CPUs that it is for.
    fn variants(&self, code: Code) -> Vec<(Code, Option<BTreeSet<u32>>)> {
        let on_cores: Vec<_> = self
            .kinds_of_core()
            .iter()
            .filter_map(|pmu| Some((code.on_core(pmu.kind)?, pmu.cpus.clone())))
            .collect();
        let own = self.pmus.iter().find(|pmu| pmu.kind == code.kind).and_then(|pmu| pmu.cpus.clone());
        if on_cores.is_empty() { vec![(code, own)] } else { on_cores }
    }

    fn try_out(
        &mut self,
        kernel: &dyn Kernel,
        event: &Event,
        build: impl Fn(Code, Sees) -> Attr,
    ) -> Result<(Source, Opener), Missing> {
        let mut variants = self.variants(event.code);
        let is_of_package =
            self.pmus.iter().any(|pmu| pmu.kind == event.code.kind && !pmu.is_core && pmu.cpus.is_some());
        variants.retain(|(_, own)| {
            own.as_ref().zip(self.cpus.as_ref()).is_none_or(|(own, cpus)| !own.is_disjoint(cpus))
        });
        if variants.is_empty() || (is_of_package && self.cpus.is_none()) {
            let why = "its PMU counts whole CPUs, and only some of them; measure with -a".into();
            return Err(Missing { status: MissingStatus::Unsupported, why });
        }
        let mut open = |sees: Sees| -> nix::Result<Opener> {
            let tried = variants.iter().map(|(code, own)| {
                Ok((self.try_one(kernel, build(*code, sees), own.as_ref())?, own.clone()))
            });
            Ok(Opener { code: event.code, variants: tried.collect::<nix::Result<_>>()? })
        };
        let sees = match event.level {
            Level::User => Sees::USER,
            Level::Kernel => Sees::KERNEL,
            Level::Both => Sees::BOTH,
            Level::Permitted => Sees::ALL,
        };
        let explain = |errno, attempt| explain::refusal(kernel, errno, event.code, attempt);
        match open(sees) {
            Ok(opener) => Ok((Source::Perf, opener)),
            // A tracepoint that is blind to the kernel would say 0.
            Err(refusal @ (Errno::EACCES | Errno::EPERM))
                if event.level == Level::Permitted && !event.code.is_tracepoint() =>
            {
                open(Sees::USER).map(|opener| (Source::PerfUserOnly, opener)).map_err(|errno| match errno {
                    // This PMU cannot leave the kernel out.
                    Errno::EINVAL if event.code.needs_slot() && !event.code.needs_pmu() => {
                        explain(refusal, Attempt::OwnKernelCode)
                    }
                    errno => explain(errno, Attempt::OwnUserCode),
                })
            }
            Err(errno) => {
                Err(explain(errno, if sees.kernel { Attempt::OwnKernelCode } else { Attempt::OwnUserCode }))
            }
        }
    }

    /// Returns the attributes that the kernel has accepted.
    fn try_one(
        &mut self,
        kernel: &dyn Kernel,
        mut attr: Attr,
        own: Option<&BTreeSet<u32>>,
    ) -> nix::Result<Attr> {
        let cpu = self.cpus.iter().flatten().copied().find(|cpu| own.is_none_or(|own| own.contains(cpu)));
        if cpu.is_some() {
            attr::for_whole_cpu(&mut attr);
        }
        let open = |mut trial: Attr| {
            trial.set_disabled(1);
            trial.set_inherit(0);
            kernel.open_event(&trial, cpu.map_or_else(current_tid, |_| EVERY_THREAD), cpu)
        };
        let trial = open(attr).or_else(|errno| match errno {
            // Some PMUs can exclude nothing at all.
            Errno::EINVAL | Errno::EOPNOTSUPP if attr.exclude_guest() != 0 => {
                attr.set_exclude_guest(0);
                attr.set_exclude_idle(0);
                open(attr)
            }
            errno => Err(errno),
        });
        self.trials.push(trial?);
        Ok(attr)
    }
}

/// Opens every counter on one thread or CPU, and returns each event with its counter's place.
/// A group only schedules its members together; each is still read alone.
pub fn open_counters(
    kernel: &dyn Kernel,
    counters: &[Planned],
    tid: Tid,
    cpu: Option<u32>,
    begins_at_exec: bool,
) -> Vec<(usize, nix::Result<OwnedFd>)> {
    let mut opened: Vec<(usize, nix::Result<OwnedFd>)> = Vec::new();
    // No group spans two kinds of core.
    let mut leaders: HashMap<(u8, usize, usize), usize> = HashMap::new();
    for (counter, planned) in counters.iter().enumerate() {
        let attrs: Vec<&Attr> = planned.opener.iter().flat_map(|opener| opener.on(cpu)).collect();
        for (variant, mut attr) in attrs.iter().map(|attr| **attr).enumerate() {
            let group = planned.group.map(|group| (group, attrs.len(), variant));
            let leader = group.and_then(|group| opened[*leaders.get(&group)?].1.as_ref().ok());
            let is_leader = group.is_some() && leader.is_none();
            // Members that join a running group may not start until its thread next switches.
            attr.set_disabled(is_leader.into());
            if begins_at_exec && leader.is_none() {
                pending_exec::enable_on_exec(&mut attr);
            }
            let event = kernel.open_in_group(&attr, tid, cpu, leader.map(AsFd::as_fd));
            leaders.extend(group.filter(|_| is_leader).map(|group| (group, opened.len())));
            opened.push((counter, event));
        }
    }
    for leader in leaders.into_values().filter(|_| !begins_at_exec) {
        if let Some(errno) =
            opened[leader].1.as_ref().ok().and_then(|event| kernel.enable(event.as_fd()).err())
        {
            opened[leader].1 = Err(errno);
        }
    }
    opened
}

fn is_switching(code: Code) -> bool {
    code == Code::CONTEXT_SWITCHES || code == Code::CPU_MIGRATIONS
}

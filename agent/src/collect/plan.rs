//! Finds out how each part of a spec can be measured here, by trying it on the agent's own thread.

use std::os::fd::OwnedFd;

use nix::errno::Errno;
use perftap_common::event::{Code, Event, Level};
use perftap_common::recording::frame::{Counter, Missing, Sampling, Source, Unit};
use perftap_common::spec::{Rate, Spec};

use super::unwind;
use crate::kernel::attr::{self, Sees};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Attr, Kernel, current_tid};

pub struct Plan {
    /// One for each counter of the spec, in its order.
    pub counters: Vec<Planned>,
    pub sampling: Option<Sampling>,
    pub sampler: Option<(Code, Attr)>,
    pub caveats: Vec<String>,
    /// Held together, so that breakpoints compete for their registers as they will on the job.
    pub trials: Vec<OwnedFd>,
}

pub struct Planned {
    pub counter: Counter,
    pub code: Code,
    /// Present if it is a perf counter.
    pub attr: Option<Attr>,
}

impl Plan {
    pub fn new(kernel: &dyn Kernel, spec: &Spec) -> Self {
        let mut plan =
            Self { counters: vec![], sampling: None, sampler: None, caveats: vec![], trials: vec![] };
        for event in &spec.counters {
            plan.add_counter(kernel, event);
        }
        if let Some(rate) = spec.rate {
            plan.add_sampler(kernel, spec, rate);
        }
        plan
    }

    pub fn needs_switch_records(&self) -> bool {
        self.counters.iter().any(|planned| planned.counter.source == Ok(Source::SwitchRecords))
    }

    /// Gives up all that needs rings.
    pub fn lose_streams(&mut self, missing: &Missing) {
        self.lose_switch_records(missing);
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
        let (source, attr) = match self.try_out(kernel, event, |sees| attr::counter(code, sees)) {
            // These happen in the kernel, so a counter that is blind to it would say 0.
            Ok((_, attr)) if happens_in_kernel(code) && attr.exclude_kernel() != 0 => {
                (Ok(Source::SwitchRecords), None)
            }
            // Clocks count the kernel's share whatever they are told.
            Ok((_, attr)) if code.is_clock() => (Ok(Source::Perf), Some(attr)),
            Ok((source, attr)) => (Ok(source), Some(attr)),
            Err(missing) => (Err(missing), None),
        };
        let unit = if code.is_clock() { Unit::Nanoseconds } else { Unit::Events };
        self.counters.push(Planned {
            counter: Counter { name: event.name.clone(), unit, source },
            code,
            attr,
        });
    }

    fn add_sampler(&mut self, kernel: &dyn Kernel, spec: &Spec, mut rate: Rate) {
        let event = &spec.sample_event;
        if let (Rate::Hertz(asked), Some(limit @ 1..)) = (rate, kernel.sysctl("perf_event_max_sample_rate"))
            && asked > limit as u64
        {
            rate = Rate::Hertz(limit as u64);
            self.caveats.push(format!(
                "sampled at {limit} Hz and not {asked}, the most that kernel.perf_event_max_sample_rate allows"
            ));
        }
        let build = |sees| attr::sampler(event.code, sees, rate, unwind::REGISTER_MASK, spec.stack_bytes);
        let mut event_to_try = event.clone();
        if happens_in_kernel(event.code) {
            event_to_try.level = Level::Both;
        }
        let outcome = self.try_out(kernel, &event_to_try, build);
        self.sampler = outcome.as_ref().ok().map(|(_, attr)| (event.code, *attr));
        self.sampling =
            Some(Sampling { event: event.name.clone(), rate, source: outcome.map(|(source, _)| source) });
    }

    fn try_out(
        &mut self,
        kernel: &dyn Kernel,
        event: &Event,
        build: impl Fn(Sees) -> Attr,
    ) -> Result<(Source, Attr), Missing> {
        let mut open = |sees: Sees| -> nix::Result<Attr> {
            let mut trial = build(sees);
            trial.set_disabled(1);
            trial.set_inherit(0);
            self.trials.push(kernel.open_event(&trial, current_tid(), None)?);
            Ok(build(sees))
        };
        let sees = match event.level {
            Level::User => Sees::USER,
            Level::Kernel => Sees::KERNEL,
            Level::Both | Level::Permitted => Sees::BOTH,
        };
        let explain = |errno, attempt| explain::refusal(kernel, errno, event.code, attempt);
        match open(sees) {
            Ok(attr) => Ok((Source::Perf, attr)),
            Err(Errno::EACCES | Errno::EPERM) if event.level == Level::Permitted => open(Sees::USER)
                .map(|attr| (Source::PerfUserOnly, attr))
                .map_err(|errno| explain(errno, Attempt::OwnUserCode)),
            Err(errno) => {
                Err(explain(errno, if sees.kernel { Attempt::OwnKernelCode } else { Attempt::OwnUserCode }))
            }
        }
    }
}

fn happens_in_kernel(code: Code) -> bool {
    code == Code::CONTEXT_SWITCHES || code == Code::CPU_MIGRATIONS
}

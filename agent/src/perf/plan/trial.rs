//! Opens *trials*: events that only find out which attributes the kernel accepts, and why it refuses others.
//!
//! A trial is on the calling thread, or for a per-CPU window on one of its CPUs.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use perf_event_open_sys::bindings as sys;
use perftap_common::event::{self, Event, EventCode, Modifiers, pmu};
use perftap_common::recording::frame::{Missing, MissingStatus, Source};

use super::intel;
use super::variants::{EventAttrs, Variant};
use crate::kernel::attr::{self, Privileges};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Attr, EVERY_THREAD, Kernel, Pmu, current_tid};

/// The names in sysfs of the Arm events that the kernel's driver counts for the generic ones.
const ARM_EVENTS: [(u32, &str); 9] = [
    (sys::PERF_COUNT_HW_CPU_CYCLES, "cpu_cycles"),
    (sys::PERF_COUNT_HW_INSTRUCTIONS, "inst_retired"),
    (sys::PERF_COUNT_HW_CACHE_REFERENCES, "l1d_cache"),
    (sys::PERF_COUNT_HW_CACHE_MISSES, "l1d_cache_refill"),
    (sys::PERF_COUNT_HW_BRANCH_INSTRUCTIONS, "br_retired"),
    (sys::PERF_COUNT_HW_BRANCH_MISSES, "br_mis_pred"),
    (sys::PERF_COUNT_HW_BUS_CYCLES, "bus_cycles"),
    (sys::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND, "stall_frontend"),
    (sys::PERF_COUNT_HW_STALLED_CYCLES_BACKEND, "stall_backend"),
];

pub struct Trials<'a> {
    pub kernel: &'a dyn Kernel,
    /// The machine's PMUs. They are read only if some event needs one.
    pub pmus: Vec<Pmu>,
    /// The CPUs of a per-CPU window.
    pub cpus: Option<&'a BTreeSet<u32>>,
    /// The trials that have succeeded.
    pub events: Vec<OwnedFd>,
}

/// A variant that has not been tried yet.
struct Candidate {
    code: EventCode,
    cpus: Option<BTreeSet<u32>>,
}

/// A variant that the kernel has refused.
struct Refusal {
    errno: Errno,
    variant: Box<Variant>,
}

impl Trials<'_> {
    /// Returns the PMU of each kind of core, or nothing unless the CPU is hybrid.
    pub fn hybrid_pmus(&self) -> Vec<&Pmu> {
        let core_pmus: Vec<&Pmu> = self.pmus.iter().filter(|pmu| pmu.is_core).collect();
        if core_pmus.len() > 1 { core_pmus } else { Vec::new() }
    }

    /// Whether the event takes one of the cores' own counters.
    pub fn is_of_core(&self, code: EventCode) -> bool {
        code.needs_core_pmu() || self.pmus.iter().any(|pmu| pmu.is_core && pmu.kind == code.kind)
    }

    /// Tries an event at the levels that the user named. If the user named none and the kernel is
    /// hidden from this user, it falls back to user mode.
    pub fn try_event(
        &mut self,
        event: &Event,
        build_attr: impl Fn(EventCode, Privileges) -> Attr,
    ) -> Result<(Source, EventAttrs), Missing> {
        let code = event.code;
        let candidates = self.candidates(code);
        let is_uncore =
            self.pmus.iter().any(|pmu| pmu.kind == code.kind && !pmu.is_core && pmu.cpus.is_some());
        if candidates.is_empty() || (is_uncore && self.cpus.is_none()) {
            return Err(unsupported("its PMU counts whole CPUs, and only some of them; measure with -a"));
        }
        let try_at = |trials: &mut Self, privileges| {
            let mut variants = Vec::new();
            for candidate in &candidates {
                variants.push(
                    trials.try_candidate(candidate, event.modifiers, |code| build_attr(code, privileges))?,
                );
            }
            Ok::<_, Refusal>(EventAttrs { code, variants })
        };
        let first_refusal = match try_at(self, Privileges::of(event.modifiers)) {
            Ok(attrs) => return Ok((Source::Perf, attrs)),
            Err(refusal) => refusal,
        };
        // These happen only in the kernel, so they would count 0 in user mode.
        let is_kernel_only = code.is_tracepoint() || code == EventCode::CGROUP_SWITCHES;
        if !is_denial(first_refusal.errno) || event.modifiers.names_levels() || is_kernel_only {
            return Err(self.explain(event, &first_refusal));
        }
        match try_at(self, Privileges::USER) {
            Ok(attrs) => Ok((Source::PerfUserOnly, attrs)),
            // This PMU cannot exclude the kernel, so the first error is the real cause.
            Err(Refusal { errno: Errno::EINVAL, .. })
                if code.needs_pmu_counter() && !self.is_of_core(code) =>
            {
                Err(self.explain(event, &first_refusal))
            }
            Err(refusal) => Err(self.explain(event, &refusal)),
        }
    }

    /// Opens an event with these attributes on the trials' thread or CPU, and keeps nothing.
    pub fn open(&self, variant: &Variant, leader: Option<BorrowedFd<'_>>) -> nix::Result<OwnedFd> {
        let is_served = |cpu: &u32| variant.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu));
        let cpu = self.cpus.into_iter().flatten().copied().find(is_served);
        let mut attr = variant.attr;
        attr.set_inherit(0);
        if leader.is_some() {
            attr::as_group_member(&mut attr);
        }
        self.kernel.open_in_group(
            &attr,
            if cpu.is_some() { EVERY_THREAD } else { current_tid() },
            cpu,
            leader,
        )
    }

    /// Returns the variants of an event whose PMUs serve some CPU of the window.
    fn candidates(&self, code: EventCode) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for pmu in self.hybrid_pmus() {
            if code.core_kind().is_none_or(|kind| kind == pmu.kind)
                && let Some(code) = code.on_core(pmu.kind)
            {
                candidates.push(Candidate { code, cpus: pmu.cpus.clone() });
            }
        }
        if candidates.is_empty() {
            let pmu = self.pmus.iter().find(|pmu| pmu.kind == code.kind);
            candidates.push(Candidate { code, cpus: pmu.and_then(|pmu| pmu.cpus.clone()) });
        }
        if let Some(window_cpus) = self.cpus {
            candidates.retain(|candidate| {
                candidate.cpus.as_ref().is_none_or(|cpus| !cpus.is_disjoint(window_cpus))
            });
        }
        candidates
    }

    fn try_candidate(
        &mut self,
        candidate: &Candidate,
        modifiers: Modifiers,
        build_attr: impl Fn(EventCode) -> Attr,
    ) -> Result<Variant, Refusal> {
        let is_per_cpu = self.cpus.is_some();
        let variant_for = |code| {
            let mut attr = build_attr(code);
            if is_per_cpu {
                attr::for_whole_cpu(&mut attr);
            }
            attr::with_modifiers(&mut attr, modifiers);
            Variant { attr, cpus: candidate.cpus.clone() }
        };
        let outcome = self.try_precisions(variant_for(candidate.code), modifiers);
        // Before Linux 6.6, Arm's driver refuses a generic event that names its PMU.
        if let Err(Refusal { errno: Errno::ENOENT, .. }) = outcome
            && let Some(code) = arm_equivalent(candidate.code)
        {
            return self.try_precisions(variant_for(code), modifiers);
        }
        outcome
    }

    /// Lowers the precision until the kernel accepts it, but for a sampler not below what the user asked for.
    /// A count is the same at any precision, and x86 refuses a precise event that takes no samples.
    fn try_precisions(&mut self, mut variant: Variant, modifiers: Modifiers) -> Result<Variant, Refusal> {
        let lowest = if attr::is_sampler(&variant.attr) { modifiers.precise.into() } else { 0 };
        loop {
            match self.try_exclusions(&variant, modifiers) {
                Err(refusal) if !is_denial(refusal.errno) && variant.attr.precise_ip() > lowest => {
                    variant.attr.set_precise_ip(variant.attr.precise_ip() - 1);
                }
                outcome => return outcome,
            }
        }
    }

    /// Guests and idle time are excluded by default, but some PMUs can exclude nothing at all.
    fn try_exclusions(&mut self, variant: &Variant, modifiers: Modifiers) -> Result<Variant, Refusal> {
        let mut variant = variant.clone();
        let mut outcome = self.open_disabled(&variant);
        if let Err(Errno::EINVAL | Errno::EOPNOTSUPP) = outcome {
            let attr = &mut variant.attr;
            let before = (attr.exclude_guest(), attr.exclude_idle());
            attr.set_exclude_guest((modifiers.host && !modifiers.guest).into());
            attr.set_exclude_idle(modifiers.non_idle.into());
            if (attr.exclude_guest(), attr.exclude_idle()) != before {
                outcome = self.open_disabled(&variant);
            }
        }
        match outcome {
            Ok(event) => {
                self.events.push(event);
                Ok(variant)
            }
            Err(errno) => Err(Refusal { errno, variant: Box::new(variant) }),
        }
    }

    fn open_disabled(&self, variant: &Variant) -> nix::Result<OwnedFd> {
        let mut disabled = variant.clone();
        disabled.attr.set_disabled(1);
        if intel::top_down_pmu(self.kernel, EventCode::of(variant.attr.type_, variant.attr.config)).is_none()
        {
            return self.open(&disabled, None);
        }
        let mut slots = disabled.clone();
        slots.attr.config = intel::SLOTS.config;
        self.open(&disabled, Some(self.open(&slots, None)?.as_fd()))
    }

    fn explain(&self, event: &Event, Refusal { errno, variant }: &Refusal) -> Missing {
        if matches!(errno, Errno::EINVAL | Errno::EOPNOTSUPP)
            && let Some(why) = self.find_refused_part(event, variant)
        {
            return unsupported(why);
        }
        let attempt =
            if variant.attr.exclude_kernel() == 0 { Attempt::OwnKernelCode } else { Attempt::OwnUserCode };
        explain::refusal(self.kernel, *errno, event.code, attempt)
    }

    /// The kernel gives one errno for many faults. So this takes away one part of the request after another,
    /// and blames the part without which the event opens.
    fn find_refused_part(&self, event: &Event, refused: &Variant) -> Option<&'static str> {
        type Removal = fn(&mut Attr);
        let modifiers = event.modifiers;
        let parts: [(bool, Removal, &str); 5] = [
            (
                modifiers.precise > 0,
                |attr| attr.set_precise_ip(0),
                "its PMU cannot sample it so precisely; give fewer p, or :P for the highest precision that it has",
            ),
            (
                modifiers.non_idle,
                |attr| attr.set_exclude_idle(0),
                "its PMU cannot leave out idle time; remove :I",
            ),
            (
                modifiers.guest != modifiers.host,
                |attr| {
                    attr.set_exclude_guest(0);
                    attr.set_exclude_host(0);
                },
                "its PMU cannot tell guests from their host; remove :G and :H",
            ),
            (
                attr::is_sampler(&refused.attr),
                attr::without_sampling,
                "its PMU can count it, but not sample it; give it to -e",
            ),
            (
                modifiers.names_levels(),
                |attr| {
                    attr.set_exclude_user(0);
                    attr.set_exclude_kernel(0);
                    attr.set_exclude_hv(0);
                },
                "its PMU cannot tell user code from the kernel; remove :u, :k and :h",
            ),
        ];
        let mut variant = refused.clone();
        for (is_asked_for, remove, why) in parts {
            if !is_asked_for {
                continue;
            }
            remove(&mut variant.attr);
            match self.open_disabled(&variant) {
                Ok(_) => return Some(why),
                // An ordinary user cannot try without `:u`. Hardly any PMU outside the cores knows levels.
                Err(Errno::EACCES) if event.code.needs_pmu_counter() && !self.is_of_core(event.code) => {
                    return Some(why);
                }
                Err(_) => {}
            }
        }
        None
    }
}

pub fn unsupported(why: &str) -> Missing {
    Missing { status: MissingStatus::Unsupported, why: why.into() }
}

fn is_denial(errno: Errno) -> bool {
    matches!(errno, Errno::EACCES | Errno::EPERM)
}

/// Returns the PMU's own code for a generic event of one kind of core. Sysfs names only the events that the
/// core implements, and any other code would open and count 0.
fn arm_equivalent(code: EventCode) -> Option<EventCode> {
    let kind = code.core_kind()?;
    let is_same = |generic: u32| code.on_any_core() == EventCode::of(sys::PERF_TYPE_HARDWARE, generic.into());
    let (_, name) = ARM_EVENTS.into_iter().find(|(generic, _)| is_same(*generic))?;
    event::find_on_pmu(pmu::DEVICES.as_ref(), kind, name)
}

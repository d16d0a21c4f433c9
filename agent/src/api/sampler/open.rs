//! Opens a sampler's events and maps its ring buffer.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use perf_event_open_sys::bindings as sys;
use perftap_common::cpus::Cpus;
use perftap_common::event::EventCode;
use perftap_common::process::Tid;
use perftap_common::recording::frame::Source;
use perftap_common::spec::Spec;

use super::config::{Field, SampleTarget, SamplerConfig};
use crate::api::error::Error;
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Attr, EVERY_THREAD, Kernel, Linux, Ring, current_tid, page_bytes};
use crate::perf::per_cpu;
use crate::perf::plan::{EventAttrs, Plan};
use crate::perf::raw_record::SampleLayout;

/// An upper bound on the size of a sample, without its copy of the stack.
const MAX_SAMPLE_BYTES: usize = 2048;

/// A sampler's group of events, which is still disabled.
pub struct OpenEvents {
    /// The ring buffer, which owns the sampled event. That event leads the group.
    pub ring: Ring,
    /// The other members of the group.
    pub also_read: Vec<OwnedFd>,
    pub layout: SampleLayout,
    pub is_user_only: bool,
    /// The `precise_ip` that the kernel has accepted.
    pub precision: u8,
    pub is_pinned: bool,
}

pub fn open_events(config: &mut SamplerConfig) -> Result<OpenEvents, Error> {
    let parsed = config.parse_events()?;
    let spec = config.to_spec(parsed)?;
    let (tid, cpu) = match config.target {
        SampleTarget::OpeningThread => (current_tid(), None),
        SampleTarget::Thread(tid) if tid == 0 || tid.cast_signed() < 0 => return Err(no_such_thread(tid)),
        SampleTarget::Thread(tid) => (Tid(tid), None),
        SampleTarget::Cpu(cpu) => (EVERY_THREAD, Some(cpu)),
    };
    let cpus = cpu.map(|cpu| per_cpu::resolve(&Linux, &Cpus::Listed(BTreeSet::from([cpu]))));
    let cpus = cpus.transpose().map_err(|error| unavailable(&config.events[0], error.to_string()))?;
    let mut plan = Plan::new(&Linux, &spec, cpus.as_ref());
    plan.trials.clear();

    let sampled =
        plan.sampling.iter().map(|sampling| (&sampling.source, &plan.sampler, spec.sample_event.code));
    let also_read =
        plan.counters.iter().map(|planned| (&planned.counter.source, &planned.attrs, planned.code));
    let mut events: Vec<OwnedFd> = Vec::new();
    let mut layout = SampleLayout::default();
    let mut precision = 0;
    for ((source, attrs, code), name) in sampled.chain(also_read).zip(&config.events) {
        if let Err(missing) = source {
            return Err(unavailable(name, missing.why.clone()));
        }
        let mut attr = only_attr(name, code, attrs.as_ref(), cpu)?;
        attr.set_inherit(0);
        attr.set_use_clockid(1);
        attr.clockid = config.clock.id();
        if events.is_empty() {
            // A window varies this period as it goes, but a program's sampler keeps its own.
            if let Some(period_ns) = plan.nominal_period_ns {
                attr.__bindgen_anon_1.sample_period = period_ns;
            }
            layout = configure_leader(config, &spec, &mut attr);
            precision = attr.precise_ip() as u8;
        } else if attr.pinned() != 0 || attr.exclusive() != 0 {
            let why = "the sampled event leads the group, so only it can have :D or :e";
            return Err(unavailable(name, why.into()));
        }
        match Linux.open_in_group(&attr, tid, cpu, events.first().map(AsFd::as_fd)) {
            Ok(event) => events.push(event),
            Err(Errno::ESRCH) => return Err(no_such_thread(tid.0)),
            Err(errno) => return Err(unavailable(name, explain_refusal(config, errno, code))),
        }
    }

    let stack_bytes = if config.has(Field::UserStack) { spec.stack_bytes as usize } else { 0 };
    let min_bytes = (2 * (stack_bytes + MAX_SAMPLE_BYTES)).max(page_bytes());
    let ring = Linux.map_ring(events.remove(0), config.buffer_bytes.max(min_bytes).next_power_of_two());
    Ok(OpenEvents {
        ring: ring.map_err(|errno| Error::System(explain::ring_refusal(&Linux, errno).why))?,
        also_read: events,
        layout,
        precision,
        is_pinned: spec.sample_event.modifiers.pinned,
        is_user_only: plan.sampling.is_some_and(|sampling| sampling.source == Ok(Source::PerfUserOnly)),
    })
}

/// Returns an event's attributes. A sampler is one group, so it cannot have a set for each kind of core.
fn only_attr(
    name: &str,
    code: EventCode,
    attrs: Option<&EventAttrs>,
    cpu: Option<u32>,
) -> Result<Attr, Error> {
    let candidates: Vec<&Attr> = attrs.iter().flat_map(|attrs| attrs.for_cpu(cpu)).collect();
    match candidates[..] {
        [only] => Ok(*only),
        [] => Err(unavailable(name, explain::hidden_kernel(&Linux, code).why)),
        _ => Err(unavailable(
            name,
            "this CPU has several kinds of core; name one, as in cpu_core/cycles/".into(),
        )),
    }
}

/// Replaces the sample fields that a window would use with the caller's, and returns the samples' layout.
fn configure_leader(config: &SamplerConfig, spec: &Spec, attr: &mut Attr) -> SampleLayout {
    // SAFETY: both members of the union are plain numbers.
    let fixed_period = (attr.freq() == 0).then_some(unsafe { attr.__bindgen_anon_1.sample_period });
    attr.sample_type = config.field_bits;
    if fixed_period.is_some() {
        // With PERF_SAMPLE_PERIOD a software event would sample every hit, whatever its period. So the
        // layout supplies that field instead.
        attr.sample_type &= !Field::Period.bit();
    }
    attr.set_disabled(1);
    attr.set_sample_id_all(0);
    attr.__bindgen_anon_2.wakeup_events = config.batch_samples;
    attr.sample_regs_user = if config.has(Field::Registers) { config.register_mask } else { 0 };
    attr.sample_stack_user = if config.has(Field::UserStack) { spec.stack_bytes } else { 0 };
    attr.read_format = u64::from(
        sys::PERF_FORMAT_GROUP | sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING,
    );
    if config.has(Field::BranchStack) {
        attr.branch_sample_type = sys::PERF_SAMPLE_BRANCH_ANY.into();
    }
    SampleLayout {
        fixed_period: fixed_period.filter(|_| config.has(Field::Period)),
        ..SampleLayout::of(attr)
    }
}

fn explain_refusal(config: &SamplerConfig, errno: Errno, code: EventCode) -> String {
    match errno {
        Errno::EOPNOTSUPP if config.has(Field::BranchStack) => {
            "it has no branch stack here; that needs a hardware event, and a CPU that records branches".into()
        }
        Errno::EINVAL => {
            "the kernel rejects these options together (EINVAL); check the clock and the registers".into()
        }
        _ => explain::refusal(&Linux, errno, code, Attempt::JobThread).why,
    }
}

fn unavailable(event: &str, why: String) -> Error {
    Error::Unavailable { event: event.into(), why }
}

fn no_such_thread(tid: u32) -> Error {
    Error::Setting(format!("there is no thread {tid}; give the id that gettid returns"))
}

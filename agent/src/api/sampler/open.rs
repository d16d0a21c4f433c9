//! Turns a sampler's options into its events and its buffer.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use nix::poll::PollTimeout;
use perf_event_open_sys::bindings as sys;
use perftap_common::event::Code;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{Missing, Source};
use perftap_common::spec::{self, Rate, Spec};

use super::options::{Field, Options, Target};
use super::{Layout, Sampler};
use crate::api::counters;
use crate::api::error::Error;
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Attr, EVERY_THREAD, Kernel, Linux, Ring, current_tid, page_bytes};
use crate::perf::per_cpu;
use crate::perf::plan::Plan;
use crate::runtime::poller::Poller;

const MOST_BUFFER_BYTES: usize = 1 << 30;

/// More than a sample has beside its stack.
const SAMPLE_BYTES: usize = 2048;

impl Options {
    /// The sampler is stopped at first.
    pub fn open(self) -> Result<Sampler, Error> {
        let spec = self.spec()?;
        let (tid, cpu) = match self.target {
            Target::OpeningThread => (current_tid(), None),
            Target::Thread(tid) if tid == 0 || tid.cast_signed() < 0 => return Err(no_thread(tid)),
            Target::Thread(tid) => (Tid(tid), None),
            Target::Cpu(cpu) => (EVERY_THREAD, Some(cpu)),
        };
        let unavailable =
            |place: usize, why: String| Error::Unavailable { event: self.events[place].clone(), why };
        let listed = cpu.map(|cpu| perftap_common::cpus::Cpus::Listed(BTreeSet::from([cpu])));
        let cpus = listed
            .map(|cpus| per_cpu::resolve(&Linux, &cpus))
            .transpose()
            .map_err(|error| unavailable(0, error.to_string()))?;
        let mut plan = Plan::new(&Linux, &spec, cpus.as_ref());
        plan.trials.clear();

        let sampling =
            plan.sampling.iter().map(|sampling| (&sampling.source, &plan.sampler, spec.sample_event.code));
        let read =
            plan.counters.iter().map(|planned| (&planned.counter.source, &planned.opener, planned.code));
        let mut events: Vec<std::os::fd::OwnedFd> = Vec::new();
        let mut layout = Layout::default();
        for (place, (source, opener, code)) in sampling.chain(read).enumerate() {
            source.as_ref().map_err(|missing| unavailable(place, missing.why.clone()))?;
            let mut attr = match opener.iter().flat_map(|opener| opener.on(cpu)).collect::<Vec<_>>()[..] {
                [only] => *only,
                [] => return Err(unavailable(place, explain::hidden_kernel(&Linux, code).why)),
                _ => {
                    return Err(unavailable(
                        place,
                        "this CPU has several kinds of core; name one, as in cpu_core/cycles/".into(),
                    ));
                }
            };
            attr.set_inherit(0);
            attr.set_use_clockid(1);
            attr.clockid = self.clock.id();
            if place == 0 {
                // A window varies this period as it goes, and a program's sampler keeps the one it asked for.
                if let Some(period_ns) = plan.nominal_period_ns {
                    attr.__bindgen_anon_1.sample_period = period_ns;
                }
                layout = self.choose_fields(&mut attr, &spec);
            }
            let event = Linux.open_in_group(&attr, tid, cpu, events.first().map(AsFd::as_fd));
            events.push(event.map_err(|errno| match errno {
                Errno::ESRCH => no_thread(tid.0),
                errno => unavailable(place, self.explain(errno, code)),
            })?);
        }

        let stack_bytes = if self.has(Field::UserStack) { spec.stack_bytes as usize } else { 0 };
        let bytes =
            self.buffer_bytes.max(2 * (stack_bytes + SAMPLE_BYTES)).max(page_bytes()).next_power_of_two();
        let ring = Linux.map_ring(events.remove(0), bytes);
        let ring = ring.map_err(|errno| Error::System(explain::ring_refusal(&Linux, errno).why))?;
        Ok(Sampler {
            _signaller: self.signal.map(|number| signal_each_batch(&ring, number)).transpose()?,
            ring,
            _also_read: events,
            layout,
            is_user_only: plan.sampling.is_some_and(|sampling| sampling.source == Ok(Source::PerfUserOnly)),
            scratch: Vec::new(),
        })
    }

    fn has(&self, field: Field) -> bool {
        self.fields & field.bit() != 0
    }

    fn spec(&self) -> Result<Spec, Error> {
        let limit = (&Linux as &dyn Kernel)
            .sysctl("perf_event_max_sample_rate")
            .map_or(u64::MAX, |limit| limit as u64);
        let fault = match self.rate {
            Rate::Hertz(hertz) if !(1..=limit).contains(&hertz) => Some(format!(
                "{hertz} is not a frequency; give 1 to {limit}, which is kernel.perf_event_max_sample_rate"
            )),
            Rate::Period(period) => {
                spec::parse_period(&period.to_string()).err().map(|error| error.to_string())
            }
            Rate::Hertz(_) => None,
        };
        let faults = [
            (self.buffer_bytes > MOST_BUFFER_BYTES, "a sampler's buffer has at most 1 GiB; ask for less"),
            (self.batch == 0, "a batch has at least one sample; ask for 1 or more"),
            (
                self.has(Field::Registers) && self.registers == 0,
                "no register is chosen; give a register_mask",
            ),
            (
                self.signal.is_some_and(|n| !(1..=libc::SIGRTMAX()).contains(&n)),
                "there is no such signal; give one such as SIGIO",
            ),
        ];
        if let Some(fault) =
            fault.or_else(|| faults.iter().find(|(holds, _)| *holds).map(|(_, why)| (*why).into()))
        {
            return Err(Error::Setting(fault));
        }
        let stack_bytes = spec::parse_stack_bytes(&self.stack_bytes.to_string())
            .map_err(|error| Error::Setting(error.to_string()))?;
        let mut events = counters::parse(&self.events)?;
        Ok(Spec {
            sample_event: events.remove(0),
            counters: events,
            rate: Some(self.rate),
            stack_bytes,
            ..Spec::default()
        })
    }

    /// Puts the caller's fields in the place of the agent's.
    fn choose_fields(&self, attr: &mut Attr, spec: &Spec) -> Layout {
        // SAFETY: both members of the union are plain numbers.
        let fixed_period = (attr.freq() == 0).then_some(unsafe { attr.__bindgen_anon_1.sample_period });
        // With PERF_SAMPLE_PERIOD, a software event would sample every hit whatever its period.
        attr.sample_type = self.fields & !fixed_period.map_or(0, |_| Field::Period.bit());
        attr.set_disabled(1);
        attr.set_sample_id_all(0);
        attr.__bindgen_anon_2.wakeup_events = self.batch;
        attr.sample_regs_user = if self.has(Field::Registers) { self.registers } else { 0 };
        attr.sample_stack_user = if self.has(Field::UserStack) { spec.stack_bytes } else { 0 };
        attr.read_format = u64::from(
            sys::PERF_FORMAT_GROUP
                | sys::PERF_FORMAT_TOTAL_TIME_ENABLED
                | sys::PERF_FORMAT_TOTAL_TIME_RUNNING,
        );
        if self.has(Field::BranchStack) {
            attr.branch_sample_type = sys::PERF_SAMPLE_BRANCH_ANY.into();
        }
        Layout { fixed_period: fixed_period.filter(|_| self.has(Field::Period)), ..Layout::of(attr) }
    }

    fn explain(&self, errno: Errno, code: Code) -> String {
        let Missing { why, .. } = explain::refusal(&Linux, errno, code, Attempt::JobThread);
        match errno {
            Errno::EOPNOTSUPP if self.has(Field::BranchStack) => {
                "it has no branch stack here; that needs a hardware event, and a CPU that records branches"
                    .into()
            }
            Errno::EINVAL => {
                "the kernel rejects these options together (EINVAL); check the clock and the registers".into()
            }
            _ => why,
        }
    }
}

fn no_thread(tid: u32) -> Error {
    Error::Setting(format!("there is no thread {tid}; give the id that gettid returns"))
}

/// The kernel's own `O_ASYNC` would signal every sample, whatever the batch.
fn signal_each_batch(ring: &Ring, number: i32) -> Result<Poller, Error> {
    let (owner, mut has_waited) = (current_tid(), false);
    let announce = move || {
        if std::mem::replace(&mut has_waited, true) {
            // SAFETY: the call takes no memory, and the caller has asked for this signal.
            unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), owner.0, number) };
        }
        PollTimeout::NONE
    };
    // SAFETY: the sampler drops the poller before the ring.
    unsafe { Poller::start(vec![ring.as_fd().as_raw_fd()], announce) }.map_err(|error| {
        Error::System(format!("cannot start the sampler's thread: {error}; raise `ulimit -u`"))
    })
}

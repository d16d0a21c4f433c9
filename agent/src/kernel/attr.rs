//! The kinds of event that the agent opens. `collect::record` decodes what they write.

use perf_event_open_sys::bindings as sys;
use perftap_common::event::Code;
use perftap_common::spec::Rate;

pub type Attr = sys::perf_event_attr;

/// Which privilege levels an event sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sees {
    pub user: bool,
    pub kernel: bool,
    /// Left out whenever the user names the levels.
    hypervisor: bool,
}

impl Sees {
    pub const USER: Self = Self { user: true, kernel: false, hypervisor: false };
    pub const KERNEL: Self = Self { user: false, kernel: true, hypervisor: false };
    pub const BOTH: Self = Self { user: true, kernel: true, hypervisor: false };
    pub const ALL: Self = Self { hypervisor: true, ..Self::BOTH };
}

fn event(code: Code, sees: Sees) -> Attr {
    let mut attr = Attr {
        size: size_of::<Attr>() as u32,
        type_: code.kind,
        config: code.config,
        bp_type: code.breakpoint_access,
        ..Attr::default()
    };
    attr.__bindgen_anon_3.config1 = code.config1;
    attr.__bindgen_anon_4.config2 = code.config2;
    attr.set_exclude_user((!sees.user).into());
    attr.set_exclude_kernel((!sees.kernel).into());
    // As perf has them.
    attr.set_exclude_hv((!sees.hypervisor).into());
    attr.set_exclude_guest(sees.user.into());
    attr
}

/// Every record carries its thread and its time, on the clock that windows are cut by.
fn recording(code: Code, sees: Sees) -> Attr {
    let mut attr = event(code, sees);
    attr.sample_type = u64::from(sys::PERF_SAMPLE_TID | sys::PERF_SAMPLE_TIME);
    attr.set_sample_id_all(1);
    attr.set_use_clockid(1);
    attr.clockid = libc::CLOCK_MONOTONIC;
    attr
}

/// Counts from the moment it is opened: enabling it later would race with new threads. It is read
/// alone, because reading an inherited group fails while threads come and go.
pub fn counter(code: Code, sees: Sees) -> Attr {
    let mut attr = event(code, sees);
    attr.read_format = u64::from(sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING);
    attr.set_inherit(1);
    attr
}

/// Samples with the kernel's chain and, if `registers` names any, what unwinding needs.
pub fn sampler(code: Code, sees: Sees, rate: Rate, registers: u64, stack_bytes: u32) -> Attr {
    let mut attr = recording(code, sees);
    attr.set_inherit(1);
    attr.set_exclude_callchain_kernel((!sees.kernel).into());
    attr.sample_type |= u64::from(sys::PERF_SAMPLE_CALLCHAIN);
    attr.__bindgen_anon_1.sample_period = match rate {
        // With PERF_SAMPLE_PERIOD, a software event would sample every hit whatever its period.
        Rate::Period(period) => period,
        Rate::Hertz(hertz) if code.is_clock() => 1_000_000_000 / hertz.max(1),
        Rate::Hertz(hertz) => {
            attr.set_freq(1);
            attr.sample_type |= u64::from(sys::PERF_SAMPLE_PERIOD);
            hertz
        }
    };
    if registers != 0 && stack_bytes != 0 {
        attr.sample_type |= u64::from(sys::PERF_SAMPLE_REGS_USER | sys::PERF_SAMPLE_STACK_USER);
        attr.sample_regs_user = registers;
        attr.sample_stack_user = stack_bytes;
    }
    attr
}

/// Has a clock's samples say which event took them, and with which period that event began.
pub fn with_varying_period(attr: &mut Attr, first_period_ns: u64) {
    attr.sample_type |= u64::from(sys::PERF_SAMPLE_STREAM_ID | sys::PERF_SAMPLE_PERIOD);
    attr.__bindgen_anon_1.sample_period = first_period_ns;
}

/// Turns a thread's event into a CPU's. An idle CPU is counted, but not sampled.
pub fn for_whole_cpu(attr: &mut Attr) {
    attr.set_inherit(0);
    attr.set_exclude_idle((attr.sample_type != 0).into());
}

/// Reports births, names and deaths of threads, and what else is asked for.
pub fn tracker(mappings: bool, switches: bool) -> Attr {
    let mut attr = recording(Code::DUMMY, Sees::USER);
    attr.set_inherit(1);
    attr.set_task(1);
    attr.set_mmap(mappings.into());
    attr.set_mmap2(mappings.into());
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_context_switch(switches.into());
    attr
}

/// Owns a ring that other events write to. It sits on the agent's own thread, since a ring whose
/// owner has ended would make `poll` spin.
pub fn ring_owner(wake_at_bytes: usize) -> Attr {
    let mut attr = recording(Code::DUMMY, Sees::USER);
    attr.set_disabled(1);
    attr.set_watermark(1);
    attr.__bindgen_anon_2.wakeup_watermark = wake_at_bytes as u32;
    attr
}

/// Does nothing. While any event exists, opening another skips a 7-31 ms wait in the kernel.
pub fn placeholder() -> Attr {
    let mut attr = event(Code::DUMMY, Sees::USER);
    attr.set_disabled(1);
    attr
}

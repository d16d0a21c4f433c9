//! Builds the `perf_event_attr` of each kind of event that the agent opens.
//!
//! `perf::record` decodes the records that these events write.

use perf_event_open_sys::bindings as sys;
use perftap_common::event::{EventCode, Level, Modifiers};
use perftap_common::spec::Rate;

pub type Attr = sys::perf_event_attr;

/// The `read_format` of a counter.
pub const COUNT_WITH_TIMES: u64 =
    (sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING) as u64;

/// The `precise_ip` at which a sample's address has no skid.
const HIGHEST_PRECISION: u64 = 3;

/// The privilege levels in which an event counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Privileges {
    pub user: bool,
    pub kernel: bool,
    hypervisor: bool,
}

impl Privileges {
    pub const USER: Self = Self { user: true, kernel: false, hypervisor: false };

    /// Returns the levels that the modifiers name, or all if they name none.
    pub fn of(modifiers: Modifiers) -> Self {
        let names_none = !modifiers.names_levels();
        Self {
            user: names_none || matches!(modifiers.level, Level::User | Level::Both),
            kernel: names_none || matches!(modifiers.level, Level::Kernel | Level::Both),
            hypervisor: names_none || modifiers.hypervisor,
        }
    }
}

/// Returns the attributes that all kinds of event have in common.
fn base(code: EventCode, privileges: Privileges) -> Attr {
    let mut attr = Attr {
        size: size_of::<Attr>() as u32,
        type_: code.kind,
        config: code.config,
        bp_type: code.breakpoint_access,
        ..Attr::default()
    };
    attr.__bindgen_anon_3.config1 = code.config1;
    attr.__bindgen_anon_4.config2 = code.config2;
    attr.set_exclude_user((!privileges.user).into());
    attr.set_exclude_kernel((!privileges.kernel).into());
    // These two are set as `perf` sets them.
    attr.set_exclude_hv((!privileges.hypervisor).into());
    attr.set_exclude_guest(privileges.user.into());
    attr
}

/// Returns an event that writes records. Each record carries its thread, and its time on the clock
/// that also marks the start and the end of a window.
fn with_ring_output(code: EventCode, privileges: Privileges) -> Attr {
    let mut attr = base(code, privileges);
    attr.sample_type = u64::from(sys::PERF_SAMPLE_TID | sys::PERF_SAMPLE_TIME);
    attr.set_sample_id_all(1);
    attr.set_use_clockid(1);
    attr.clockid = libc::CLOCK_MONOTONIC;
    attr
}

/// Returns an inherited counter.
///
/// It counts from the moment it is opened, because enabling it later would race with new threads.
/// It is read alone, because reading an inherited group fails while threads start and exit.
pub fn counter(code: EventCode, privileges: Privileges) -> Attr {
    let mut attr = base(code, privileges);
    attr.read_format = COUNT_WITH_TIMES;
    attr.set_inherit(1);
    attr
}

/// Returns an inherited sampling event. Its samples have the kernel's call chain. Unless the mask
/// `registers` or `stack_bytes` is 0, they also have the user registers and stack that unwinding needs.
pub fn sampler(
    code: EventCode,
    privileges: Privileges,
    rate: Rate,
    registers: u64,
    stack_bytes: u32,
) -> Attr {
    let mut attr = with_ring_output(code, privileges);
    attr.set_inherit(1);
    attr.set_exclude_callchain_kernel((!privileges.kernel).into());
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
    // On aarch64 the kernel's call chain lacks the caller of a leaf function, which is in the link register.
    if registers != 0 && (stack_bytes != 0 || cfg!(target_arch = "aarch64")) {
        attr.sample_type |= u64::from(sys::PERF_SAMPLE_REGS_USER);
        attr.sample_regs_user = registers;
    }
    if registers != 0 && stack_bytes != 0 {
        attr.sample_type |= u64::from(sys::PERF_SAMPLE_STACK_USER);
        attr.sample_stack_user = stack_bytes;
    }
    attr
}

pub fn is_sampler(attr: &Attr) -> bool {
    attr.sample_type != 0
}

/// Turns a sampling event into one that only counts.
pub fn without_sampling(attr: &mut Attr) {
    attr.sample_type = 0;
    attr.__bindgen_anon_1.sample_period = 0;
    attr.set_freq(0);
    attr.set_precise_ip(0);
}

/// Applies all modifiers but the levels, which are in [`Privileges`].
pub fn with_modifiers(attr: &mut Attr, modifiers: Modifiers) {
    if modifiers.guest || modifiers.host {
        attr.set_exclude_guest((!modifiers.guest).into());
        attr.set_exclude_host((!modifiers.host).into());
    } else if modifiers.precise > 0 {
        // Most of Intel's CPUs cannot take precise samples while a guest runs.
        attr.set_exclude_guest(1);
    }
    if modifiers.non_idle {
        attr.set_exclude_idle(1);
    }
    let wants_highest = modifiers.most_precise && is_sampler(attr);
    attr.set_precise_ip(if wants_highest { HIGHEST_PRECISION } else { modifiers.precise.into() });
    attr.set_pinned(modifiers.pinned.into());
    attr.set_exclusive(modifiers.exclusive.into());
}

/// Clears what the kernel allows only on a group's leader.
pub fn as_group_member(attr: &mut Attr) {
    attr.set_pinned(0);
    attr.set_exclusive(0);
}

/// Makes a clock's samples carry the id of the event that took them, and that event's first period.
pub fn with_varying_period(attr: &mut Attr, first_period_ns: u64) {
    attr.sample_type |= u64::from(sys::PERF_SAMPLE_STREAM_ID | sys::PERF_SAMPLE_PERIOD);
    attr.__bindgen_anon_1.sample_period = first_period_ns;
}

/// Makes a sampler *prompt*: each of its samples wakes the thread that polls its ring.
pub fn with_wakeup_for_each_sample(attr: &mut Attr) {
    attr.set_watermark(0);
    attr.__bindgen_anon_2.wakeup_events = 1;
}

/// Turns a per-thread event into a per-CPU event. An idle CPU is then counted, but not sampled.
pub fn for_whole_cpu(attr: &mut Attr) {
    attr.set_inherit(0);
    attr.set_exclude_idle(is_sampler(attr).into());
}

/// The side-band records that a tracker writes besides `FORK`, `EXIT` and `COMM`.
#[derive(Clone, Copy)]
pub struct SideBand {
    pub mmaps: bool,
    pub switches: bool,
}

/// Returns a *tracker*: an inherited dummy event that writes side-band records and no samples.
pub fn tracker(SideBand { mmaps, switches }: SideBand) -> Attr {
    let mut attr = with_ring_output(EventCode::DUMMY, Privileges::USER);
    attr.set_inherit(1);
    attr.set_task(1);
    attr.set_mmap(mmaps.into());
    attr.set_mmap2(mmaps.into());
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_context_switch(switches.into());
    attr
}

/// Returns an inherited dummy event that writes only switch records, for a thread whose tracker writes none.
pub fn switch_tracker() -> Attr {
    let mut attr = with_ring_output(EventCode::DUMMY, Privileges::USER);
    attr.set_inherit(1);
    attr.set_context_switch(1);
    attr
}

/// Returns an event that owns a ring for other events to write to. It must be opened on the agent's
/// own thread, because `poll` spins on a ring whose owner's thread has exited.
pub fn ring_owner(wake_at_bytes: usize) -> Attr {
    let mut attr = with_ring_output(EventCode::DUMMY, Privileges::USER);
    attr.set_disabled(1);
    attr.set_watermark(1);
    attr.__bindgen_anon_2.wakeup_watermark = wake_at_bytes as u32;
    attr
}

/// Returns an event that does nothing. While any event exists, opening another skips a wait of
/// 7 to 31 ms in the kernel.
pub fn placeholder() -> Attr {
    let mut attr = base(EventCode::DUMMY, Privileges::USER);
    attr.set_disabled(1);
    attr
}

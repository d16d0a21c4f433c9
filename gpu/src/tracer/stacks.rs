//! Chooses the calls whose stacks are sent, and copies the calling thread's registers and stack.
//!
//! Each call is chosen with a known chance, so that the chosen ones can stand for all. The chance is high for the first
//! calls of a kernel or a region, and for long calls. Otherwise it is what keeps the rate of copies within a budget.

use std::hash::BuildHasher;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32};

use foldhash::fast::FixedState;
use perftap_common::gpu::stack_copy::REGISTERS;
use perftap_common::random::Random;

/// The mean rate of copies in one process.
const COPIES_PER_SECOND: f64 = 100.0;

/// The extra copies for first calls may double that rate, and this many may come at once.
const MAX_BURST: i32 = 256;

/// A call that takes this long is always chosen, which costs a small part of its time.
const LONG_CALL_NS: u64 = 10_000_000;

/// A deeper stack is cut short.
const MAX_STACK_BYTES: usize = 128 << 10;

const KEY_SLOTS: usize = 4096;

pub struct StackBudget {
    /// One in this many calls is chosen at least.
    period: AtomicU32,
    credit: AtomicI32,
    /// The number of calls with each key in this trace. Keys that share a slot only get fewer extra copies.
    calls_by_key: [AtomicU32; KEY_SLOTS],
    last_serial: AtomicU32,
}

impl StackBudget {
    pub fn new() -> Self {
        Self {
            period: AtomicU32::new(1),
            credit: AtomicI32::new(0),
            calls_by_key: [const { AtomicU32::new(0) }; KEY_SLOTS],
            last_serial: AtomicU32::new(0),
        }
    }

    pub fn reset(&self) {
        // The rate of calls is not known yet, so only the rule for first calls applies.
        self.period.store(u32::MAX, Relaxed);
        self.credit.store(MAX_BURST, Relaxed);
        for calls in &self.calls_by_key {
            calls.store(0, Relaxed);
        }
    }

    /// Adapts to an interval in which there were this many calls. The period falls slowly, since calls come in bursts.
    pub fn adapt(&self, calls: usize, interval_ns: u64) {
        let copies = COPIES_PER_SECOND * interval_ns as f64 / 1e9;
        let (needed, period) = ((calls as f64 / copies).ceil() as u32, self.period.load(Relaxed));
        let lowest = if period == u32::MAX { 1 } else { period - period.div_ceil(8) };
        self.period.store(needed.max(lowest).max(1), Relaxed);
        let earned = (2.0 * copies).ceil().min(MAX_BURST.into()) as i32;
        self.credit.store((self.credit.load(Relaxed).max(0) + earned).min(MAX_BURST), Relaxed);
    }

    /// Returns a serial and the inverse of its chance, if the call is chosen.
    pub fn choose(
        &self,
        key: impl std::hash::Hash,
        length_ns: u64,
        random: &mut Random,
    ) -> Option<(u32, f32)> {
        let slot = &self.calls_by_key[FixedState::default().hash_one(key) as usize % KEY_SLOTS];
        let calls = slot.load(Relaxed).saturating_add(1);
        slot.store(calls, Relaxed);
        let by_length = (LONG_CALL_NS / length_ns.max(1)).max(1);
        let period = u64::from(self.period.load(Relaxed).min(calls)).min(by_length);
        let is_chosen =
            random.below(period) == 0 && (by_length == 1 || self.credit.fetch_sub(1, Relaxed) > 0);
        is_chosen.then(|| (self.last_serial.fetch_add(1, Relaxed), period as f32))
    }
}

/// Returns the addresses of the calling thread's stack. For a main thread this reads `/proc`, so it is slow.
pub fn stack_bounds() -> Range<usize> {
    let (mut attributes, mut lowest, mut size) = (MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the attributes are used only once they have been initialized, and the other two are writable.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &raw mut lowest, &raw mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    lowest.addr()..lowest.addr() + size
}

/// Calls `send` with this function's registers, and with its stack from there up. Returns false if the thread is
/// on some other stack than `bounds`, as a coroutine is.
#[inline(never)]
pub fn with_own_stack(
    bounds: &Range<usize>,
    send: &mut dyn FnMut(&[u64; REGISTERS], *const [u8]) -> bool,
) -> bool {
    let mut registers = [0_u64; REGISTERS];
    let stack_pointer = read_registers(&mut registers);
    if !bounds.contains(&stack_pointer) {
        return false;
    }
    let length = (bounds.end - stack_pointer).min(MAX_STACK_BYTES);
    let is_sent = send(
        &registers,
        std::ptr::slice_from_raw_parts(std::ptr::with_exposed_provenance(stack_pointer), length),
    );
    // A tail call would give up the frame that the registers describe.
    std::hint::black_box(is_sent)
}

/// Stores the registers that unwinding needs, at their places in a perf sample, and returns the stack pointer.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn read_registers(registers: &mut [u64; REGISTERS]) -> usize {
    // SAFETY: the stores stay within the array.
    unsafe {
        std::arch::asm!(
            "mov [rdi + 8], rbx",
            "mov [rdi + 48], rbp",
            "mov [rdi + 56], rsp",
            "lea rax, [rip]",
            "mov [rdi + 64], rax",
            "mov [rdi + 104], r12",
            "mov [rdi + 112], r13",
            "mov [rdi + 120], r14",
            "mov [rdi + 128], r15",
            in("rdi") registers.as_mut_ptr(),
            out("rax") _,
        );
    }
    registers[7] as usize
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn read_registers(registers: &mut [u64; REGISTERS]) -> usize {
    // SAFETY: the stores stay within the array.
    unsafe {
        std::arch::asm!(
            "stp x19, x20, [x0, 152]",
            "stp x21, x22, [x0, 168]",
            "stp x23, x24, [x0, 184]",
            "stp x25, x26, [x0, 200]",
            "stp x27, x28, [x0, 216]",
            "stp x29, x30, [x0, 232]",
            "mov x1, sp",
            "adr x2, .",
            "stp x1, x2, [x0, 248]",
            in("x0") registers.as_mut_ptr(),
            out("x1") _,
            out("x2") _,
        );
    }
    registers[31] as usize
}

/// The agent unwinds no other architecture's stacks.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn read_registers(_: &mut [u64; REGISTERS]) -> usize {
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chosen_calls_stand_for_all_and_stay_within_the_budget() {
        let (budget, mut random) = (StackBudget::new(), Random::with_seed(7));
        budget.reset();
        let (mut estimates, mut copies) = ([0.0; 2], 0);
        // These are 100 seconds of 20,000 calls each, of which a quarter have the second key.
        for _ in 0..2000 {
            for call in 0..1000 {
                let key = usize::from(call % 4 == 0);
                if let Some((_, scale)) = budget.choose(key, 3000, &mut random) {
                    estimates[key] += f64::from(scale);
                    copies += 1;
                }
            }
            budget.adapt(1000, 50_000_000);
        }
        assert!(
            (estimates[0] / 1.5e6 - 1.0).abs() < 0.06 && (estimates[1] / 0.5e6 - 1.0).abs() < 0.06,
            "{estimates:?}"
        );
        assert!((9_500..10_500).contains(&copies), "{copies}");
        assert_eq!(budget.choose("new", 3000, &mut random).map(|(_, scale)| scale), Some(1.0));
    }
}

//! Reads a PMU register with `rdpmc`. The kernel allows that to a whole process for as long as it has the
//! page of an event mapped, so the instruction cannot fault if the thread is preempted on its way to it.

use std::arch::asm;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::kernel::attr::Attr;
use crate::kernel::calls::Kernel;

/// Only root can read the switch in sysfs, so each event's page has to give the answer.
pub fn is_allowed(_: &dyn Kernel) -> bool {
    true
}

pub fn request_access(_: &mut Attr) -> bool {
    true
}

/// Reads the register that a control page's `index` names, if it names one.
///
/// # Safety
/// The page must be mapped in this process, and have `cap_user_rdpmc`. The CPU must not be hybrid.
#[inline]
pub unsafe fn read_register(index: &AtomicU32) -> Option<u64> {
    let register = index.load(Relaxed).checked_sub(1)?;
    let (low, high): (u32, u32);
    // SAFETY: the kernel has named this register and granted access. The fence keeps the read from passing
    // the instructions before it.
    unsafe {
        asm!("lfence", "rdpmc", in("ecx") register, out("eax") low, out("edx") high, options(nostack, preserves_flags));
    }
    Some(u64::from(high) << 32 | u64::from(low))
}

/// Reads the time stamp counter.
#[inline]
pub fn read_clock() -> u64 {
    // SAFETY: the instruction touches no memory. A job that forbids it cannot call `clock_gettime` either.
    unsafe { std::arch::x86_64::_rdtsc() }
}

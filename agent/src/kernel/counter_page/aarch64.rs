//! Reads a PMU register with `mrs`.
//!
//! The kernel grants access to a CPU, not to a thread, and takes it back without changing the control page:
//! when `kernel.perf_user_access` is switched off, and when a preempted thread returns to find its event
//! disabled. So the read checks `PMUSERENR_EL0` itself. The check and the read are one restartable
//! sequence, which the kernel abandons if it preempts or signals the thread between them.

use std::arch::asm;
use std::sync::atomic::AtomicU32;

use crate::kernel::attr::Attr;
use crate::kernel::calls::Kernel;

/// The bit of `config1` that the PMU's format calls `rdpmc`.
const WANTS_USER_ACCESS: u64 = 1 << 1;

/// The bit of `PMUSERENR_EL0` that allows reading the event counters and the cycle counter.
const EVENT_READ_BIT: u32 = 3;

/// These are the offsets of two fields of the kernel's `struct rseq`.
const RSEQ_CPU_ID: usize = 4;
const RSEQ_CS: usize = 8;

/// The word that glibc tells the kernel to expect before an abort handler.
const RSEQ_SIGNATURE: u32 = 0xd428_bc00;

pub fn is_allowed(kernel: &dyn Kernel) -> bool {
    kernel.sysctl("perf_user_access") == Some(1)
}

/// An event that has other bits in `config1` is left alone, because the kernel refuses some combinations.
pub fn request_access(attr: &mut Attr) -> bool {
    // SAFETY: every member of the union is a plain word.
    let is_plain = unsafe { attr.__bindgen_anon_3.config1 } & !WANTS_USER_ACCESS == 0;
    if is_plain {
        attr.__bindgen_anon_3.config1 = WANTS_USER_ACCESS;
    }
    is_plain
}

/// Returns the calling thread's `struct rseq`, if its libc has registered one. glibc does so since 2.35.
#[inline]
fn rseq_area() -> Option<*mut u8> {
    let (offset, thread_pointer): (*const isize, *mut u8);
    // SAFETY: this only loads two addresses. That of a weak symbol which nothing defines is null.
    unsafe {
        asm!(
            ".weak __rseq_offset",
            "adrp {offset}, :got:__rseq_offset",
            "ldr {offset}, [{offset}, :got_lo12:__rseq_offset]",
            "mrs {thread_pointer}, tpidr_el0",
            offset = out(reg) offset,
            thread_pointer = out(reg) thread_pointer,
            options(nostack, preserves_flags, readonly),
        );
    }
    // SAFETY: the pointer is null, or points to a constant of libc's.
    let area = thread_pointer.wrapping_offset(*unsafe { offset.as_ref() }?);
    // SAFETY: libc gives every thread the area, and makes its CPU negative if it is not registered.
    (unsafe { area.add(RSEQ_CPU_ID).cast::<i32>().read_volatile() } >= 0).then_some(area)
}

/// Reads the register that a control page's `index` names. Returns `None` if it names none, if the thread
/// may not read it now, or if the thread was preempted.
///
/// # Safety
/// The page must be of an event of the calling thread.
#[inline(never)]
pub unsafe fn read_register(index: &AtomicU32) -> Option<u64> {
    let area = rseq_area()?;
    let (value, is_read): (u64, u64);
    // SAFETY: the register exists, since the kernel has named it on this very CPU, and access to it has just
    // been checked. The sequence's address is taken out of the area again, so the library can be unloaded.
    unsafe {
        asm!(
            // This is the `struct rseq_cs`: its version and flags, start, length and abort handler.
            ".pushsection .data.rel.ro.perftap_rseq, \"aw\"",
            ".balign 32",
            "2: .quad 0, 3f, 7f - 3f, 6f",
            ".popsection",
            "adrp {target}, 2b",
            "add {target}, {target}, :lo12:2b",
            "str {target}, [{area}, {rseq_cs}]",
            "3: ldr {value:w}, [{index}]",
            "sub {value:w}, {value:w}, 1",
            "cmp {value:w}, 31",
            "b.hi 6f",
            // A register's number is part of the instruction, so each has an entry of 24 bytes in a table.
            "adr {target}, 4f",
            "add {target}, {target}, {value}, lsl 4",
            "add {target}, {target}, {value}, lsl 3",
            "mov {is_read}, 1",
            "br {target}",
            "4:",
            ".irp register, pmevcntr0_el0, pmevcntr1_el0, pmevcntr2_el0, pmevcntr3_el0, pmevcntr4_el0, \
                pmevcntr5_el0, pmevcntr6_el0, pmevcntr7_el0, pmevcntr8_el0, pmevcntr9_el0, pmevcntr10_el0, \
                pmevcntr11_el0, pmevcntr12_el0, pmevcntr13_el0, pmevcntr14_el0, pmevcntr15_el0, \
                pmevcntr16_el0, pmevcntr17_el0, pmevcntr18_el0, pmevcntr19_el0, pmevcntr20_el0, \
                pmevcntr21_el0, pmevcntr22_el0, pmevcntr23_el0, pmevcntr24_el0, pmevcntr25_el0, \
                pmevcntr26_el0, pmevcntr27_el0, pmevcntr28_el0, pmevcntr29_el0, pmevcntr30_el0, pmccntr_el0",
            // This is `bti j`, which older CPUs ignore.
            "hint 36",
            "isb",
            "mrs {value}, pmuserenr_el0",
            "tbz {value}, {event_read_bit}, 6f",
            "mrs {value}, \\register",
            "b 5f",
            ".endr",
            "7: .inst {signature}",
            "6: mov {is_read}, 0",
            "5: str xzr, [{area}, {rseq_cs}]",
            area = in(reg) area,
            index = in(reg) index.as_ptr(),
            target = out(reg) _,
            value = out(reg) value,
            is_read = out(reg) is_read,
            rseq_cs = const RSEQ_CS,
            event_read_bit = const EVENT_READ_BIT,
            signature = const RSEQ_SIGNATURE,
            options(nostack),
        );
    }
    (is_read != 0).then_some(value)
}

/// Reads the generic timer's virtual count.
#[inline]
pub fn read_clock() -> u64 {
    let ticks;
    // SAFETY: Linux lets every thread read this register, or emulates the read.
    unsafe { asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nostack, preserves_flags)) };
    ticks
}

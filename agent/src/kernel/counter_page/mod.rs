//! Reads a thread's own hardware counter with no system call, through the event's mapped control page.
//!
//! The page says which PMU register holds the event, and what to add to that register's value. Reading a
//! register that the thread may not read kills the job. So every read first checks that it runs in the
//! process and on the thread that mapped the page, and gives `None` whenever it is in doubt. The caller then
//! uses `read`.

mod owner;

#[cfg_attr(all(target_arch = "aarch64", target_endian = "little"), path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(
    not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little"))),
    path = "other.rs"
)]
mod arch;

use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use perf_event_open_sys::bindings::perf_event_mmap_page as ControlPage;

use super::attr::Attr;
use super::calls::{Kernel, Linux};
use super::count::Count;
use super::system::page_bytes;
use owner::PageOwner;

/// These are bits of the page's `capabilities`.
const CAP_USER_RDPMC: u64 = 1 << 2;
const CAP_USER_TIME: u64 = 1 << 3;
const CAP_USER_TIME_SHORT: u64 = 1 << 5;

/// Returns whether a thread can hope to read its counters in user space on this machine.
///
/// A hybrid CPU is left out, because a thread can move to a core that lacks the register it is about to read.
pub fn is_offered(kernel: &dyn Kernel) -> bool {
    kernel.pmus().iter().filter(|pmu| pmu.is_core).count() == 1 && arch::is_allowed(kernel)
}

/// Prepares a per-thread event for being read in user space. Returns false unless the cores' PMU counts it.
pub fn request_access(kernel: &dyn Kernel, attr: &mut Attr) -> bool {
    let kind = perftap_common::event::EventCode { kind: attr.type_, ..Default::default() };
    let is_of_core_pmu = || kernel.pmus().iter().any(|pmu| pmu.is_core && pmu.kind == attr.type_);
    (kind.needs_core_pmu() || is_of_core_pmu()) && arch::request_access(attr)
}

/// The control page of one event. The mapping keeps the event open, even without a descriptor.
#[derive(Debug)]
pub struct CounterPage {
    page: NonNull<ControlPage>,
    owner: PageOwner,
}

// SAFETY: the page is only read, and only on the thread that mapped it. Any thread may unmap it.
unsafe impl Send for CounterPage {}
// SAFETY: a shared reference gives other threads no access to the page.
unsafe impl Sync for CounterPage {}

impl CounterPage {
    /// Maps the page of an enabled event that counts the calling thread, and that is read alone. Returns
    /// `None` if the process has mapped its share of pages, or if the page does not give the right count.
    pub fn map(event: BorrowedFd<'_>) -> Option<Self> {
        let (length, owner) = (NonZeroUsize::new(page_bytes())?, PageOwner::reserve_page()?);
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let page = unsafe { mmap(None, length, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, event, 0) };
        let page = Self { page: page.ok()?.cast(), owner };
        // If the event has been read since it was last put on the PMU, the new page's offset is wrong by
        // the range of the register. Putting the event there again corrects that.
        Linux.disable(event).ok()?;
        Linux.enable(event).ok()?;
        let before = Linux.read_event(event).ok()?.value;
        let in_user_space = page.read()?.value;
        let after = Linux.read_event(event).ok()?.value;
        (before..=after).contains(&in_user_space).then_some(page)
    }

    /// Returns whether the caller is the thread that mapped the page, and not a forked copy of it.
    #[inline]
    pub fn is_callers(&self) -> bool {
        self.owner.is_caller()
    }

    /// Reads the count. Returns `None` on any thread but the one that mapped the page, while the event is
    /// not on the PMU, and if the kernel has interfered with the read.
    #[inline]
    pub fn read(&self) -> Option<Count> {
        if !self.is_callers() {
            return None;
        }
        let page = self.page.as_ptr();
        macro_rules! field {
            ($($name:ident).+) => {
                // SAFETY: this is the process that mapped the page, so the page is there.
                unsafe { (&raw const (*page).$($name).+).read_volatile() }
            };
        }
        // SAFETY: the page is mapped, the field is an aligned word, and it is only loaded.
        let index = unsafe { AtomicU32::from_ptr(&raw mut (*page).index) };

        // The kernel changes the page while this thread is interrupted, so the sequence lock needs no
        // barrier between CPUs.
        let sequence = field!(lock);
        compiler_fence(SeqCst);
        let capabilities = field!(__bindgen_anon_1.capabilities);
        let needed = CAP_USER_RDPMC | CAP_USER_TIME;
        if capabilities & needed != needed || index.load(Relaxed) == 0 {
            return None;
        }
        let is_clock_short = capabilities & CAP_USER_TIME_SHORT != 0;
        let snapshot = Snapshot {
            // SAFETY: the page is of an event of this thread, and grants access.
            register: unsafe { arch::read_register(index) }?,
            register_bits: field!(pmc_width).into(),
            offset: field!(offset),
            enabled_ns: field!(time_enabled),
            running_ns: field!(time_running),
            clock: arch::read_clock(),
            clock_epoch: field!(time_cycles),
            clock_mask: if is_clock_short { field!(time_mask) } else { u64::MAX },
            clock_multiplier: field!(time_mult),
            clock_shift: field!(time_shift).into(),
            clock_offset_ns: field!(time_offset),
        };
        compiler_fence(SeqCst);
        (field!(lock) == sequence && sequence.is_multiple_of(2)).then(|| snapshot.count())
    }
}

impl Drop for CounterPage {
    fn drop(&mut self) {
        // A forked child does not inherit the mapping, and may have put something else at its address.
        if self.owner.is_in_this_process() {
            // SAFETY: this is the whole of our mapping, and nothing borrows from it.
            let _ = unsafe { munmap(self.page.cast(), page_bytes()) };
        }
    }
}

/// A PMU register, the CPU's clock and the control page, all as they were between two updates of that page.
#[derive(Default)]
struct Snapshot {
    register: u64,
    register_bits: u32,
    offset: i64,
    /// The two times are as of the page's last update.
    enabled_ns: u64,
    running_ns: u64,
    clock: u64,
    /// A clock with few bits wraps, so only its masked distance from this value counts.
    clock_epoch: u64,
    clock_mask: u64,
    clock_multiplier: u32,
    clock_shift: u32,
    /// Added to the clock in nanoseconds, this gives the time since the page's last update.
    clock_offset_ns: u64,
}

impl Snapshot {
    #[inline]
    fn count(&self) -> Count {
        // The register counts up to zero from a negative value.
        let unused_bits = u64::BITS.wrapping_sub(self.register_bits);
        let register = self.register.cast_signed().wrapping_shl(unused_bits).wrapping_shr(unused_bits);
        let ticks =
            self.clock_epoch.wrapping_add(self.clock.wrapping_sub(self.clock_epoch) & self.clock_mask);
        let clock_ns = (u128::from(ticks) * u128::from(self.clock_multiplier)).wrapping_shr(self.clock_shift);
        let since_update_ns = self.clock_offset_ns.wrapping_add(clock_ns as u64);
        Count {
            value: self.offset.wrapping_add(register).cast_unsigned(),
            enabled_ns: self.enabled_ns.wrapping_add(since_update_ns),
            running_ns: self.running_ns.wrapping_add(since_update_ns),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use perftap_common::event::EventCode;

    use super::*;
    use crate::kernel::attr::{self, Privileges};
    use crate::kernel::current_tid;

    #[test]
    fn a_register_of_any_width_is_extended_by_its_sign() {
        for register_bits in [32, 48, 64] {
            let start = -(i64::MAX >> (64 - register_bits));
            let register = (start + 700).cast_unsigned() & (u64::MAX >> (64 - register_bits));
            let offset = 5000_i64.wrapping_sub(start);
            assert_eq!(
                Snapshot { register, register_bits, offset, ..Snapshot::default() }.count().value,
                5700
            );
        }
    }

    #[test]
    fn both_times_go_on_from_the_last_update_when_a_short_clock_wraps() {
        // The clock has 32 bits and ticks every 2.5 ns. The page was updated 100 ticks before it wrapped.
        let clock_epoch = (1 << 32) - 100;
        let snapshot = Snapshot {
            enabled_ns: 9000,
            running_ns: 4000,
            clock: 300,
            clock_epoch,
            clock_mask: u32::MAX.into(),
            clock_multiplier: 5 << 20,
            clock_shift: 21,
            clock_offset_ns: (clock_epoch * 5 / 2).wrapping_neg(),
            ..Snapshot::default()
        };
        assert_eq!(snapshot.count(), Count { value: 0, enabled_ns: 10_000, running_ns: 5000 });
    }

    #[test]
    fn an_event_that_is_in_no_register_gets_no_page() {
        let mut attr = attr::counter(EventCode::TASK_CLOCK, Privileges::USER);
        attr.set_inherit(0);
        assert!(!request_access(&Linux, &mut attr));
        let event = Linux.open_event(&attr, current_tid(), None).unwrap();
        assert!(CounterPage::map(event.as_fd()).is_none());
    }
}

//! Stands in on the architectures whose PMU registers are not read in user space.

use std::sync::atomic::AtomicU32;

use crate::kernel::attr::Attr;
use crate::kernel::calls::Kernel;

pub fn is_allowed(_: &dyn Kernel) -> bool {
    false
}

pub fn request_access(_: &mut Attr) -> bool {
    false
}

/// # Safety
/// There is no requirement here. The function is unsafe because those of other architectures are.
pub unsafe fn read_register(_: &AtomicU32) -> Option<u64> {
    None
}

pub fn read_clock() -> u64 {
    0
}

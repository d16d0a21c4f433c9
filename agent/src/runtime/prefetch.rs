//! Loads memory ahead of its use. Another CPU has written a ring's records, so each first read of them misses.

const CACHE_LINE_BYTES: usize = 64;

/// Starts to load the cache lines of `bytes`.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    for byte in bytes.iter().step_by(CACHE_LINE_BYTES) {
        prefetch_line(byte);
    }
}

#[inline]
fn prefetch_line(byte: &u8) {
    let byte = std::ptr::from_ref(byte);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch can neither fault nor change anything.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(byte.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch can neither fault nor change anything.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) byte, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = byte;
}

//! The user registers that each sample carries for the unwinder.

/// The value of `sample_regs_user`, with a bit for each number in `asm/perf_regs.h`.
///
/// On x86-64 these are the general registers and `rip`; the gap is the flags and the segment registers.
/// On aarch64 they are x0 to x30, `sp` and `pc`. Elsewhere there are none, so stacks come from the kernel's
/// call chain.
pub const REGISTER_MASK: u64 = if cfg!(target_arch = "x86_64") {
    0x00ff_01ff
} else if cfg!(target_arch = "aarch64") {
    (1 << 33) - 1
} else {
    0
};

/// The number of the stack pointer in `asm/perf_regs.h`.
pub const STACK_POINTER: u32 = if cfg!(target_arch = "aarch64") { 31 } else { 7 };

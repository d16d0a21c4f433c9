//! The registers of each CPU architecture.
//!
//! The architecture is a value, so that any machine can test the rules of all of them. The agent only ever
//! passes [`Arch::NATIVE`].

/// No architecture has more tracked registers than this.
pub const MAX_REGISTERS: usize = 33;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
    /// No register is sampled, so stacks are the kernel's call chain.
    Other,
}

/// The DWARF numbers of the registers that have a role in a call.
#[derive(Clone, Copy)]
pub struct Roles {
    pub frame_pointer: usize,
    pub stack_pointer: usize,
    pub program_counter: usize,
    /// The register in which a call leaves its return address, unless a call pushes that on the stack.
    pub link_register: Option<usize>,
}

pub const X86_64: Roles =
    Roles { frame_pointer: 6, stack_pointer: 7, program_counter: 16, link_register: None };

pub const AARCH64: Roles =
    Roles { frame_pointer: 29, stack_pointer: 31, program_counter: 32, link_register: Some(30) };

impl Arch {
    pub const NATIVE: Self = if cfg!(target_arch = "x86_64") {
        Self::X86_64
    } else if cfg!(target_arch = "aarch64") {
        Self::Aarch64
    } else {
        Self::Other
    };

    #[inline]
    pub fn roles(self) -> Roles {
        match self {
            Self::X86_64 | Self::Other => X86_64,
            Self::Aarch64 => AARCH64,
        }
    }

    /// Returns the DWARF number of each register of `perf::registers::REGISTER_MASK`, in the order of a
    /// sample. The unwinder tracks exactly these, and their numbers have no gap.
    #[inline]
    pub fn sampled_order(self) -> &'static [usize] {
        match self {
            Self::X86_64 => &[0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15],
            Self::Aarch64 => &[
                0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,
                26, 27, 28, 29, 30, 31, 32,
            ],
            Self::Other => &[],
        }
    }

    /// Removes the signature that pointer authentication may have put in a return address.
    ///
    /// This leaves an unsigned address as it is, so it does not matter whether the CFI calls it signed.
    #[inline]
    pub fn strip_signature(self, address: u64) -> u64 {
        if self == Self::Aarch64 { strip_aarch64_signature(address) } else { address }
    }
}

/// The signature's bits depend on the kernel's size of virtual addresses, which the CPU knows.
#[cfg(target_arch = "aarch64")]
#[inline]
fn strip_aarch64_signature(mut address: u64) -> u64 {
    // SAFETY: this is `xpaclri`, which changes only x30 and needs no key. An older CPU takes it for a `nop`.
    unsafe {
        std::arch::asm!("hint #7", inout("x30") address, options(pure, nomem, nostack, preserves_flags));
    }
    address
}

/// Only tests get here, and their virtual addresses have 48 bits.
#[cfg(not(target_arch = "aarch64"))]
fn strip_aarch64_signature(address: u64) -> u64 {
    address & ((1 << 48) - 1)
}

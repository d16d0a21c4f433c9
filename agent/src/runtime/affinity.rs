//! Decides on which CPUs the agent's threads run.
//!
//! A thread inherits its creator's CPUs. With `OMP_PROC_BIND`, libgomp's constructor binds the main thread to
//! one place before any code of the agent runs, so the agent would compete with the OpenMP master for its CPU.
//! The agent therefore takes the *launch mask*: the CPUs that the program was started with, which reflect
//! `taskset`, a launcher's binding and the cpuset.

use crate::kernel::seccomp;

/// This holds the 8,192 CPUs that Linux supports at most.
const MASK_WORDS: usize = 128;

type Mask = [u64; MASK_WORDS];

/// Lets the calling thread run on all CPUs of the launch mask, if it has inherited only some of them.
///
/// This does nothing under a seccomp filter, which may kill the job for setting an affinity.
pub fn widen_to_launch_mask() {
    let Some(launch) = launch_mask::get() else { return };
    let mut own: Mask = [0; MASK_WORDS];
    // SAFETY: the mask is writable, and has that size.
    let is_read =
        unsafe { libc::syscall(libc::SYS_sched_getaffinity, 0, size_of::<Mask>(), &raw mut own) } > 0;
    // A thread that has other CPUs has been moved, and the launch mask no longer says where the job may run.
    let is_narrowed = own != *launch && own.iter().zip(launch).all(|(own, launch)| own & !launch == 0);
    if is_read && is_narrowed && seccomp::filters().is_none() {
        // SAFETY: the mask has that size. The kernel leaves out the CPUs that the cpuset has lost since.
        unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, size_of::<Mask>(), launch.as_ptr()) };
    }
}

/// Reads the launch mask in the resolver of an indirect function. The dynamic linker calls that while it
/// relocates, which is before any library's constructor. A library that is loaded by `dlopen` gets the mask
/// that the calling thread has then.
///
/// The resolver is written in assembly, because neither libc nor this library can be relied on that early.
#[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod launch_mask {
    use super::Mask;

    #[cfg(target_arch = "x86_64")]
    macro_rules! resolver_and_function {
        () => {
            "mov eax, {getaffinity}
             xor edi, edi
             mov esi, {bytes}
             lea rdx, [rip + .Lperftap_mask]
             syscall
             lea rax, [rip + .Lperftap_get_mask]
             ret
             .Lperftap_get_mask:
             lea rax, [rip + .Lperftap_mask]
             ret"
        };
    }

    // Both are reached by an indirect branch, so each begins with `bti c`, which is `hint 34`.
    #[cfg(target_arch = "aarch64")]
    macro_rules! resolver_and_function {
        () => {
            "hint 34
             mov x8, {getaffinity}
             mov x0, 0
             mov x1, {bytes}
             adrp x2, .Lperftap_mask
             add x2, x2, :lo12:.Lperftap_mask
             svc 0
             adr x0, .Lperftap_get_mask
             ret
             .Lperftap_get_mask:
             hint 34
             adrp x0, .Lperftap_mask
             add x0, x0, :lo12:.Lperftap_mask
             ret"
        };
    }

    // The symbol is weak, so that a program can link two versions of this crate.
    std::arch::global_asm!(
        ".pushsection .bss.perftap_launch_mask, \"aw\", %nobits",
        ".balign 8",
        ".Lperftap_mask: .zero {bytes}",
        ".popsection",
        ".pushsection .text.perftap_launch_mask, \"ax\", %progbits",
        ".balign 4",
        ".weak perftap_launch_mask",
        ".hidden perftap_launch_mask",
        ".type perftap_launch_mask, %gnu_indirect_function",
        "perftap_launch_mask:",
        resolver_and_function!(),
        ".popsection",
        getaffinity = const libc::SYS_sched_getaffinity,
        bytes = const size_of::<Mask>(),
    );

    unsafe extern "C" {
        safe fn perftap_launch_mask() -> &'static Mask;
    }

    /// The mask is empty if the kernel has refused the call.
    pub fn get() -> Option<&'static Mask> {
        Some(perftap_launch_mask())
    }
}

#[cfg(not(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod launch_mask {
    pub fn get() -> Option<&'static super::Mask> {
        None
    }
}

#[cfg(test)]
mod tests {
    use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
    use nix::unistd::Pid;

    use super::*;
    use crate::runtime::isolation::move_to_cpu;

    const THIS_THREAD: Pid = Pid::from_raw(0);

    fn cpus_in(set: &CpuSet) -> Vec<usize> {
        (0..CpuSet::count()).filter(|cpu| set.is_set(*cpu) == Ok(true)).collect()
    }

    #[test]
    fn a_bound_thread_gets_the_launch_mask_back_and_a_move_leaves_it_so() {
        let test = || {
            let launch = sched_getaffinity(THIS_THREAD).unwrap();
            let mut first = CpuSet::new();
            first.set(cpus_in(&launch)[0]).unwrap();
            sched_setaffinity(THIS_THREAD, &first).unwrap();
            widen_to_launch_mask();
            assert_eq!(sched_getaffinity(THIS_THREAD).unwrap(), launch);
            for cpu in cpus_in(&launch).into_iter().chain([CpuSet::count() - 1, 100_000]) {
                move_to_cpu(cpu as u32);
                assert_eq!(sched_getaffinity(THIS_THREAD).unwrap(), launch);
            }
        };
        std::thread::spawn(test).join().unwrap();
    }
}

//! Hooks on the `exec` family. Each has the agent write out its window, and then calls libc's function.

use std::ffi::{c_char, c_int};

use super::next::call_next;
use crate::cdylib::preload::lifecycle::{after_failed_exec, before_exec};

/// An array of C strings that ends with null.
type StringList = *const *const c_char;

macro_rules! hook {
    ($name:ident => $next:ident($($argument:ident: $type:ty),*)) => {
        /// # Safety
        /// The arguments must be valid for libc's function of the same name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            before_exec();
            // SAFETY: the signature is libc's, and the caller vouches for the arguments.
            let outcome = unsafe { call_next!($next($($argument: $type),*) -> c_int) };
            after_failed_exec();
            outcome
        }
    };
}

hook!(execve => EXECVE(path: *const c_char, arguments: StringList, environment: StringList));
hook!(execv => EXECV(path: *const c_char, arguments: StringList));
hook!(execvp => EXECVP(file: *const c_char, arguments: StringList));
hook!(execvpe => EXECVPE(file: *const c_char, arguments: StringList, environment: StringList));
hook!(fexecve => FEXECVE(program: c_int, arguments: StringList, environment: StringList));

/// This makes the system call itself. Only newer versions of libc have a wrapper, and it does nothing more.
///
/// # Safety
/// The arguments must be valid for execveat(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn execveat(
    directory: c_int,
    path: *const c_char,
    arguments: StringList,
    environment: StringList,
    flags: c_int,
) -> c_int {
    before_exec();
    // SAFETY: the caller vouches for the arguments.
    let outcome =
        unsafe { libc::syscall(libc::SYS_execveat, directory, path, arguments, environment, flags) };
    after_failed_exec();
    outcome as c_int
}

/// Rust cannot define a variadic function, so these hooks save the argument registers, tell the agent,
/// and jump to libc's function with the stack as they found it. They never learn that the `exec` has failed.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! variadic_hook {
    ($name:ident => $next:ident) => {
        /// # Safety
        /// This must be called from C, with arguments that are valid for libc's function of the same name.
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            extern "C" fn prepare() -> *mut std::ffi::c_void {
                before_exec();
                super::next::$next.address()
            }
            // Seven pushes leave the stack aligned for the call. No argument is floating-point.
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
                "call {prepare}",
                "mov r11, rax",
                "pop rax; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
                "jmp r11",
                prepare = sym prepare,
            );
            // The first instruction is `bti c`. A jump through x16 may land on libc's own `bti c`.
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "hint #34",
                "stp x29, x30, [sp, #-80]!",
                "mov x29, sp",
                "stp x0, x1, [sp, #16]; stp x2, x3, [sp, #32]; stp x4, x5, [sp, #48]; stp x6, x7, [sp, #64]",
                "bl {prepare}",
                "mov x16, x0",
                "ldp x0, x1, [sp, #16]; ldp x2, x3, [sp, #32]; ldp x4, x5, [sp, #48]; ldp x6, x7, [sp, #64]",
                "ldp x29, x30, [sp], #80",
                "br x16",
                prepare = sym prepare,
            );
        }
    };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
variadic_hook!(execl => EXECL);
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
variadic_hook!(execle => EXECLE);
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
variadic_hook!(execlp => EXECLP);

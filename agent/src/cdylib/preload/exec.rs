//! The `exec` family. Each has the agent write out its window first, and is then libc's own.

use std::ffi::{c_char, c_int};

use super::next::call_next;
use super::{after_failed_exec, before_exec};

type Text = *const c_char;
type List = *const Text;

macro_rules! hook {
    ($name:ident => $next:ident($($argument:ident: $type:ty),*)) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> c_int {
            before_exec();
            let outcome = call_next!($next($($argument: $type),*) -> c_int);
            after_failed_exec();
            outcome
        }
    };
}

hook!(execve => EXECVE(path: Text, arguments: List, environment: List));
hook!(execv => EXECV(path: Text, arguments: List));
hook!(execvp => EXECVP(file: Text, arguments: List));
hook!(execvpe => EXECVPE(file: Text, arguments: List, environment: List));
hook!(fexecve => FEXECVE(program: c_int, arguments: List, environment: List));

/// Only newer versions of libc have one to call, and theirs is no more than the system call.
#[unsafe(no_mangle)]
extern "C" fn execveat(
    directory: c_int,
    path: Text,
    arguments: List,
    environment: List,
    flags: c_int,
) -> c_int {
    before_exec();
    // SAFETY: the arguments are the caller's own, for the call that it has asked for.
    let outcome =
        unsafe { libc::syscall(libc::SYS_execveat, directory, path, arguments, environment, flags) };
    after_failed_exec();
    outcome as c_int
}

/// Rust cannot define a variadic function, so these save the argument registers, call out, and
/// jump on with the stack as they found it.
#[cfg(target_arch = "x86_64")]
macro_rules! variadic_hook {
    ($name:ident => $next:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        extern "C" fn $name() {
            extern "C" fn prepare() -> *mut std::ffi::c_void {
                before_exec();
                super::next::$next.address()
            }
            // Seven pushes leave the stack aligned for the call. No argument is floating-point.
            std::arch::naked_asm!(
                "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
                "call {prepare}",
                "mov r11, rax",
                "pop rax; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
                "jmp r11",
                prepare = sym prepare,
            )
        }
    };
}

#[cfg(target_arch = "x86_64")]
variadic_hook!(execl => EXECL);
#[cfg(target_arch = "x86_64")]
variadic_hook!(execle => EXECLE);
#[cfg(target_arch = "x86_64")]
variadic_hook!(execlp => EXECLP);

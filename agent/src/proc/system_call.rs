//! Reads `/proc/PID/task/TID/syscall`, which has the registers of a thread that is not running.
//!
//! The kernel demands the right to trace the thread, but the thread notices nothing.

use std::io::ErrorKind;

use perftap_common::process::{Pid, Tid};

use crate::kernel::{IOCTL_NUMBER, Kernel};

/// The calls whose first argument is the descriptor that they block on.
const DESCRIPTOR_CALLS: &[(i64, &str)] = &[
    (libc::SYS_read, "read"),
    (libc::SYS_write, "write"),
    (libc::SYS_readv, "readv"),
    (libc::SYS_writev, "writev"),
    (libc::SYS_pread64, "pread64"),
    (libc::SYS_pwrite64, "pwrite64"),
    (libc::SYS_recvfrom, "recvfrom"),
    (libc::SYS_recvmsg, "recvmsg"),
    (libc::SYS_recvmmsg, "recvmmsg"),
    (libc::SYS_sendto, "sendto"),
    (libc::SYS_sendmsg, "sendmsg"),
    (libc::SYS_sendmmsg, "sendmmsg"),
    (libc::SYS_accept, "accept"),
    (libc::SYS_accept4, "accept4"),
    (libc::SYS_connect, "connect"),
    (libc::SYS_flock, "flock"),
    (libc::SYS_fcntl, "fcntl"),
    (IOCTL_NUMBER, "ioctl"),
    (libc::SYS_fsync, "fsync"),
    (libc::SYS_fdatasync, "fdatasync"),
    (libc::SYS_splice, "splice"),
    (libc::SYS_getdents64, "getdents64"),
];

/// The other calls in which threads commonly block.
const OTHER_CALLS: &[(i64, &str)] = &[
    (libc::SYS_openat, "openat"),
    (libc::SYS_close, "close"),
    (libc::SYS_futex, "futex"),
    (libc::SYS_nanosleep, "nanosleep"),
    (libc::SYS_clock_nanosleep, "clock_nanosleep"),
    (libc::SYS_wait4, "wait4"),
    (libc::SYS_waitid, "waitid"),
    (libc::SYS_ppoll, "ppoll"),
    (libc::SYS_pselect6, "pselect6"),
    (libc::SYS_epoll_pwait, "epoll_pwait"),
    (libc::SYS_epoll_pwait2, "epoll_pwait2"),
    (libc::SYS_rt_sigtimedwait, "rt_sigtimedwait"),
    (libc::SYS_rt_sigsuspend, "rt_sigsuspend"),
    (libc::SYS_semop, "semop"),
    (libc::SYS_semtimedop, "semtimedop"),
    (libc::SYS_msgrcv, "msgrcv"),
    (libc::SYS_io_getevents, "io_getevents"),
    (libc::SYS_io_uring_enter, "io_uring_enter"),
    (libc::SYS_restart_syscall, "restart_syscall"),
    (libc::SYS_clone, "clone"),
    (libc::SYS_clone3, "clone3"),
    (libc::SYS_execve, "execve"),
    (libc::SYS_statx, "statx"),
    (libc::SYS_newfstatat, "newfstatat"),
    (libc::SYS_mmap, "mmap"),
    (libc::SYS_munmap, "munmap"),
    (libc::SYS_msync, "msync"),
    (libc::SYS_sync, "sync"),
    (libc::SYS_sched_yield, "sched_yield"),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_poll, "poll"),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_select, "select"),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_epoll_wait, "epoll_wait"),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_pause, "pause"),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_vfork, "vfork"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockedRegisters {
    /// This is `None` in a page fault, and for a thread that was stopped in its own code.
    pub call: Option<SystemCall>,
    pub stack_pointer: u64,
    pub program_counter: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SystemCall {
    pub number: i64,
    pub arguments: [u64; 6],
}

/// The reason why a thread's registers are not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unread {
    /// The thread has a CPU, or waits for one.
    Running,
    Refused,
    Ended,
}

pub fn read(kernel: &dyn Kernel, pid: Pid, tid: Tid) -> Result<BlockedRegisters, Unread> {
    match kernel.read_text(&format!("/proc/{pid}/task/{tid}/syscall")) {
        Ok(text) => parse(&text).ok_or(Unread::Running),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(Unread::Refused),
        Err(_) => Err(Unread::Ended),
    }
}

/// The text is the word `running`, or the call's number with its arguments, the stack pointer and the program
/// counter. Outside a call the number is -1, and there are no arguments.
fn parse(text: &str) -> Option<BlockedRegisters> {
    let mut words = text.split_whitespace();
    let number: i64 = words.next()?.parse().ok()?;
    let mut next_register = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let mut call = (number >= 0).then_some(SystemCall { number, arguments: [0; 6] });
    for argument in call.iter_mut().flat_map(|call| &mut call.arguments) {
        *argument = next_register()?;
    }
    Some(BlockedRegisters { call, stack_pointer: next_register()?, program_counter: next_register()? })
}

impl SystemCall {
    /// Returns the call's name if it is a common one, and otherwise its number.
    pub fn name(&self) -> String {
        let known = DESCRIPTOR_CALLS.iter().chain(OTHER_CALLS).find(|(number, _)| *number == self.number);
        known.map_or_else(|| self.number.to_string(), |(_, name)| (*name).into())
    }

    /// Returns the one descriptor that the call blocks on.
    pub fn descriptor(&self) -> Option<u32> {
        DESCRIPTOR_CALLS.iter().any(|(number, _)| *number == self.number).then_some(self.arguments[0] as u32)
    }

    /// Returns the address of the futex that the call waits on.
    pub fn futex(&self) -> Option<u64> {
        (self.number == libc::SYS_futex).then_some(self.arguments[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_form_of_the_file() {
        let registers = |call| Some(BlockedRegisters { call, stack_pointer: 0x70, program_counter: 0x40 });
        let call = SystemCall { number: 7, arguments: [1, 2, 3, 4, 5, u64::MAX] };
        assert_eq!(parse("7 0x1 0x2 0x3 0x4 0x5 0xffffffffffffffff 0x70 0x40\n"), registers(Some(call)));
        assert_eq!(parse("-1 0x70 0x40\n"), registers(None));
        assert_eq!(parse("running\n"), None);
    }
}

//! Finds out from its system call what a blocked thread waits for.
//!
//! A number from the job's memory is kept only if it turns out to be one of the job's descriptors or threads.

use perftap_common::process::{self, Pid, Tid};
use perftap_common::recording::dump::Awaited;

use crate::kernel::Kernel;
use crate::perf::record::Task;
use crate::proc::system_call::SystemCall;
use crate::proc::tree::ListedProcess;

/// A call of `poll` on more descriptors than this is an event loop's, and names none.
const MAX_POLLED: u64 = 4;

/// The word of glibc's ordinary mutex has this value while other threads wait.
const CONTENDED: u32 = 2;
/// The word of a robust mutex has this bit then.
const FUTEX_WAITERS: u32 = 1 << 31;
const FUTEX_LOCK_PI2: i32 = 13;
/// All the flags in the kind of a mutex are below this.
const MAX_MUTEX_KIND: u32 = 1024;

/// `processes` are all that the dump has, since a mutex may be shared between them.
pub fn find(
    kernel: &dyn Kernel,
    task: Task,
    call: &SystemCall,
    processes: &[ListedProcess],
) -> Option<Awaited> {
    let [first, second, ..] = call.arguments;
    let child = |own_pid: u64| {
        let children = processes.iter().filter(|process| process.stat.parent == task.pid);
        let mut pids = children.map(|process| process.stat.id.pid);
        Awaited::Child(pids.find(|pid| own_id(kernel, *pid, pid.main_thread()) == Some(own_pid as u32)))
    };
    match call.number {
        libc::SYS_futex => on_futex(kernel, task, call, processes),
        libc::SYS_wait4 if (first as i32) > 0 => Some(child(first)),
        libc::SYS_waitid if first as u32 == libc::P_PID => Some(child(second)),
        libc::SYS_wait4 | libc::SYS_waitid => Some(Awaited::Child(None)),
        libc::SYS_ppoll => on_poll(kernel, task, first, second),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => on_poll(kernel, task, first, second),
        _ => Some(Awaited::Descriptors(vec![target_of(task, call.descriptor()?)?])),
    }
}

fn target_of(Task { pid, tid }: Task, descriptor: u32) -> Option<String> {
    let target = std::fs::read_link(format!("/proc/{pid}/task/{tid}/fd/{descriptor}")).ok()?;
    Some(target.to_string_lossy().into())
}

fn on_poll(kernel: &dyn Kernel, task: Task, entries: u64, count: u64) -> Option<Awaited> {
    if count > MAX_POLLED {
        return None;
    }
    let mut targets = Vec::new();
    for index in 0..count {
        let [descriptor] =
            read_words(kernel, task.pid, entries.wrapping_add(index * size_of::<libc::pollfd>() as u64))?;
        targets.extend(target_of(task, descriptor));
    }
    (!targets.is_empty()).then_some(Awaited::Descriptors(targets))
}

fn on_futex(
    kernel: &dyn Kernel,
    task: Task,
    call: &SystemCall,
    processes: &[ListedProcess],
) -> Option<Awaited> {
    let [address, operation, expected, ..] = call.arguments;
    let (operation, expected) = (operation as i32, expected as u32);
    let is_pi = matches!(operation & libc::FUTEX_CMD_MASK, libc::FUTEX_LOCK_PI | FUTEX_LOCK_PI2);
    if is_pi || expected == CONTENDED || expected & FUTEX_WAITERS != 0 {
        // These are the first fields of glibc's `pthread_mutex_t`.
        let [_lock, _count, owner, users, kind] = read_words(kernel, task.pid, address)?;
        let holder = if users > 0 && kind < MAX_MUTEX_KIND {
            find_thread(kernel, task.pid, owner, processes)
        } else {
            None
        };
        return Some(Awaited::Mutex { holder });
    }
    // The kernel wakes the futex with a thread's id when that thread ends, and never as a private one.
    if operation & libc::FUTEX_PRIVATE_FLAG != 0 {
        return None;
    }
    let own_process = processes.iter().find(|process| process.stat.id.pid == task.pid)?;
    find_thread(kernel, task.pid, expected, std::slice::from_ref(own_process)).map(Awaited::Thread)
}

/// Returns the thread of `processes` that has this id in the pid namespace of the process `viewer`.
fn find_thread(kernel: &dyn Kernel, viewer: Pid, id: u32, processes: &[ListedProcess]) -> Option<Tid> {
    let shares_our_ids = own_id(kernel, viewer, viewer.main_thread()) == Some(viewer.0);
    for process in processes {
        let pid = process.stat.id.pid;
        let has_id = |tid: &&Tid| {
            if shares_our_ids { tid.0 == id } else { pid == viewer && own_id(kernel, pid, **tid) == Some(id) }
        };
        if let Some(tid) = process.threads.iter().find(has_id) {
            return Some(*tid);
        }
    }
    None
}

fn own_id(kernel: &dyn Kernel, pid: Pid, tid: Tid) -> Option<u32> {
    process::id_in_own_namespace(&kernel.read_text(&format!("/proc/{pid}/task/{tid}/status")).ok()?)
}

fn read_words<const N: usize>(kernel: &dyn Kernel, pid: Pid, address: u64) -> Option<[u32; N]> {
    let mut words = [[0; 4]; N];
    let length = kernel.read_memory(pid, &[address], words.as_flattened_mut()).ok()?;
    (length == 4 * N).then(|| words.map(u32::from_ne_bytes))
}

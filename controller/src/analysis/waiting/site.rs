//! Finds the two frames that best say where a thread is: the call that it is in, and the job's own caller.

use perftap_common::recording::frame::Module;

use super::libraries::{self, ParallelLibrary, is_interpreter, is_system, is_users_python};
use super::parallel::{ParallelWait, WaitFinder};
use crate::analysis::model::{FrameView, Function};

/// Python's functions of these names only pass a call on.
const PYTHON_WRAPPERS: [&str; 6] =
    ["wrapper", "inner", "__call__", "decorate_context", "_wrapped_call_impl", "_call_impl"];

/// A thread that waits for work to come does so in a function that has one of these in its name.
const IDLE_CALLS: [&str; 12] = [
    "cond_",
    "condition_variable",
    "Condvar",
    "poll",
    "select",
    "sem_",
    "sigwait",
    "sigtimedwait",
    "accept",
    "park",
    "futex",
    "syscall",
];

/// These functions of glibc's end in a jump to an inner one, so their own frames are gone.
const PUBLIC_NAMES: [(&str, &str); 2] =
    [("__new_sem_wait", "sem_wait"), ("__pthread_clockjoin", "pthread_join")];

const CHILD_CALLS: [&str; 5] = ["wait3", "wait4", "waitpid", "waitid", "sigsuspend"];

/// A function that has one of these in its name waits on behalf of its caller, which says more.
const WAIT_WRAPPERS: [&str; 6] = ["wait", "poll", "sleep", "park", "select", "latch"];
pub const MAX_WRAPPERS: usize = 6;

/// This many callers are searched for one that takes a lock.
const LOCK_DEPTH: usize = 8;

/// The positions are those in a stack whose innermost frame comes first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Site<'a> {
    /// The function of a library that `caller` has called.
    pub call: Option<usize>,
    /// The innermost frame of the job's own code. Where there is Python, it is a Python frame.
    pub caller: Option<usize>,
    /// The frames inward of this position are a library's business, and differ between threads in the same call.
    pub first_shown: usize,
    pub parallel: Option<ParallelWait<'a>>,
    pub is_in_lock: bool,
    pub waits_for_child: bool,
    /// Whether a blocked thread with this stack looks like one of a pool that has no work.
    pub is_idle: bool,
}

impl<'a> Site<'a> {
    pub fn of(frames: &[FrameView<'a>]) -> Self {
        let (mut finder, mut parallel_at) = (WaitFinder::default(), None);
        for (position, frame) in frames.iter().enumerate().rev() {
            if finder.enter(frame) {
                parallel_at = Some(position);
            }
        }
        let parallel_at = parallel_at.filter(|_| finder.wait.is_some());
        let caller = find_caller(frames, parallel_at.map_or(0, |position| position + 1));
        let inward = &frames[..caller.unwrap_or(frames.len())];
        let is_for_gil = frames.first().is_some_and(|frame| frame.name == Function::WAITING_FOR_GIL);
        let call = match caller {
            _ if is_for_gil => Some(0),
            _ if parallel_at.is_some() => parallel_at,
            Some(_) => inward
                .iter()
                .rposition(is_telling)
                .or(inward.len().checked_sub(1).filter(|last| is_system(&inward[*last]))),
            None => inward.iter().position(is_telling).or((!inward.is_empty()).then_some(0)),
        };
        let system_frames = inward.iter().take_while(|frame| is_system(frame)).count();
        let outermost_system = inward[..system_frames].iter().rposition(FrameView::is_named);
        let first_shown =
            if is_for_gil { None } else { parallel_at.or(caller.and(outermost_system).or(call)) };

        let has_python = caller.is_some_and(|caller| frames[caller].is_python);
        let is_in_lock = !has_python && frames.iter().take(inward.len() + LOCK_DEPTH).any(takes_lock);
        let is_idle = match frames.iter().find(|frame| frame.is_python) {
            Some(innermost) => {
                !frames.iter().any(is_users_python) && libraries::is_in_python_standard_library(innermost)
            }
            None if finder.wait.is_some_and(|wait| wait.library == ParallelLibrary::OpenMp) => {
                caller.is_none()
            }
            // A library's own threads wait for work in it, whereas the job's threads wait there for other ranks.
            None if finder.wait.is_some() && caller.is_some() => false,
            None => !is_in_lock && inward.iter().any(waits_for_work),
        };
        let waits_for_child =
            inward.iter().any(|frame| CHILD_CALLS.contains(&frame.name.trim_start_matches('_')));
        Self {
            call,
            caller,
            first_shown: first_shown.unwrap_or(0),
            parallel: finder.wait,
            is_in_lock,
            waits_for_child,
            is_idle: is_idle && !is_for_gil,
        }
    }

    /// Returns the frame of `call`, under the name that a programmer knows.
    pub fn call_frame(&self, frames: &[FrameView<'a>]) -> Option<FrameView<'a>> {
        let frame = frames[self.call?];
        let name = self
            .parallel
            .filter(|_| frame.name != Function::WAITING_FOR_GIL)
            .map_or(frame.name, |wait| wait.name);
        let public = PUBLIC_NAMES.iter().find(|(inner, _)| name.starts_with(inner));
        let name = public.map_or(name, |(_, public)| *public);
        // A parallel wait that shows only as a call of libc's has a name that is not libc's.
        let module = if self.parallel.is_some() && is_system(&frame) { "" } else { frame.module };
        Some(FrameView { name, module, file: None, line: None, ..frame })
    }

    /// Returns the first caller beyond `caller` that is no wrapper of a wait, if `caller` is one.
    pub fn beyond_wrappers(&self, frames: &[FrameView<'a>]) -> Option<FrameView<'a>> {
        let callers = &frames[self.caller?..];
        if callers[0].is_python || self.call.is_none() || !is_wait_wrapper(&callers[0]) {
            return None;
        }
        callers
            .iter()
            .filter(|frame| !is_system(frame))
            .take(1 + MAX_WRAPPERS)
            .copied()
            .find(|frame| !is_wait_wrapper(frame))
    }
}

/// Returns the position of the job's own innermost frame from `start` outwards.
fn find_caller(frames: &[FrameView<'_>], start: usize) -> Option<usize> {
    let find = |is_caller: &dyn Fn(&FrameView<'_>) -> bool| {
        (start..frames.len()).find(|position| is_caller(&frames[*position]))
    };
    let is_own = |frame: &FrameView<'_>| !is_system(frame) && libraries::parallel_library(frame).is_none();
    find(&is_users_python).or_else(|| find(&|frame| frame.is_python)).or_else(|| find(&is_own))
}

pub fn is_wait_wrapper(frame: &FrameView<'_>) -> bool {
    let name = frame.bare_name().to_lowercase();
    !frame.is_named() || WAIT_WRAPPERS.iter().any(|part| name.contains(part))
}

/// Whether a frame's name tells a programmer which call it is.
fn is_telling(frame: &FrameView<'_>) -> bool {
    let is_wrapper = if frame.is_python {
        frame.name.rsplit('.').next().is_some_and(|name| PYTHON_WRAPPERS.contains(&name))
    } else {
        frame.name.starts_with("__pyx_")
    };
    frame.is_named() && frame.module != Module::KERNEL && !is_interpreter(frame) && !is_wrapper
}

fn waits_for_work(frame: &FrameView<'_>) -> bool {
    // Every read and write of Go's passes through its packages `syscall` and `internal/poll`.
    let is_of_go_package = frame.name.starts_with("syscall.") || frame.bare_name().contains('/');
    !is_of_go_package && IDLE_CALLS.iter().any(|part| frame.bare_name().contains(part))
}

fn takes_lock(frame: &FrameView<'_>) -> bool {
    let name = frame.bare_name();
    frame.module != Module::KERNEL
        && ["_lock", "Lock", "::lock", "flock", "rwlock", "Monitor::enter"]
            .iter()
            .any(|part| name.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A frame is `MODULE!NAME`, or `NAME@FILE` for Python. Returns the call, the caller, and whether it is idle.
    fn site_of(stack: &'static str) -> (&'static str, &'static str, bool) {
        let parse = |text: &'static str| match (text.split_once('!'), text.split_once('@')) {
            (Some((module, name)), _) => FrameView { name, module, ..FrameView::default() },
            (_, python) => FrameView {
                name: python.unwrap().0,
                file: Some(python.unwrap().1),
                is_python: true,
                ..FrameView::default()
            },
        };
        let frames: Vec<_> = stack.split_whitespace().map(parse).collect();
        let site = Site::of(&frames);
        let call = site.call_frame(&frames).map_or("", |frame| frame.name);
        (call, site.caller.map_or("", |caller| frames[caller].name), site.is_idle)
    }

    #[test]
    fn finds_the_call_and_the_jobs_own_caller() {
        for (stack, expected) in [
            (
                "libc.so.6!futex_wait libc.so.6!pthread_mutex_lock job!save job!main",
                ("pthread_mutex_lock", "save", false),
            ),
            (
                "libc.so.6!pthread_cond_wait job!take_task libc.so.6!start_thread",
                ("pthread_cond_wait", "take_task", true),
            ),
            (
                "libc.so.6!poll libpal.so!spin libmpi.so!PMPI_Bcast libmpi_f.so!mpi_bcast_ job!step",
                ("MPI_Bcast", "step", false),
            ),
            (
                "libc.so.6!pthread_cond_wait libtorch.so!c10d::Reducer::finalize_backward() step@/job.py",
                ("DistributedDataParallel", "step", false),
            ),
            (
                "libtorch.so!at::copy libtorch.so!c10d::Reducer::finalize_backward() job!step",
                ("", "at::copy", false),
            ),
            (
                "job!runtime/internal/syscall.Syscall6 job!os.(*File).Read job!main.load",
                ("os.(*File).Read", "main.load", false),
            ),
            ("libgomp.so.1!libgomp.so.1+0x10 libc.so.6!start_thread", ("OpenMP", "", true)),
            ("job!relax libgomp.so.1!GOMP_parallel job!main", ("", "relax", false)),
            (
                "libc.so.6!select python3.11!time_sleep python3.11!eval step@/job.py",
                ("select", "step", false),
            ),
            (
                "libc.so.6!sem_wait wait@/lib/python3.9/threading.py get@/lib/python3.9/queue.py f@/job.py",
                ("get", "f", false),
            ),
            (
                "libc.so.6!sem_wait _worker@/lib/python3.9/concurrent/futures/thread.py",
                ("sem_wait", "_worker", true),
            ),
        ] {
            assert_eq!(site_of(stack), expected, "{stack}");
        }
    }
}

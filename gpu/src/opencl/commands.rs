//! Wraps the job's calls. During a trace each command gets an event, which is kept until its times have been read.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use perftap_common::clock;
use perftap_common::recording::gpu_trace::CopyKind;

use super::backend::OpenCl;
use super::dispatch::{Event, Handle, Query};
use super::state::{Command, Queues, State};
use crate::guard::{guarded, lock};
use crate::tracer::{self, Ended, Function, Kind, Role, Runtime, Tracer};

/// A command beyond this many unfinished ones gets no event, and its time is not seen.
const MAX_PENDING: usize = 1 << 21;

/// A wait is followed by an extra batch only if that takes little time.
const MAX_PENDING_FOR_EXTRA_BATCH: usize = 256;

/// `CL_KERNEL_FUNCTION_NAME`.
const KERNEL_NAME: u32 = 0x1190;

/// What a command does.
pub enum Action {
    Kernel(Handle),
    NativeKernel,
    Copy(CopyKind, usize),
}

/// Returns this process's tracer, and starts it at the first call.
#[inline]
pub fn tracer_and_state() -> Option<(&'static Tracer, &'static State)> {
    if !Runtime::OpenCl.is_started() {
        guarded(|| Runtime::OpenCl.start(|| Box::new(OpenCl::new(State::renew()))));
    }
    Runtime::OpenCl.tracer().zip(State::current())
}

/// Makes a call that enqueues a command. `call` gets the place for its event, and returns its status. `action` is
/// called only if that is 0.
///
/// # Safety
/// `queue` and `event_out` must be the job's arguments, and the action must be the call's.
#[inline(always)]
pub unsafe fn enqueue(
    function: &'static Function,
    queue: Handle,
    event_out: *mut Handle,
    action: impl FnOnce() -> Action,
    call: impl FnOnce(*mut Handle) -> i32,
) -> i32 {
    let Some((tracer, state)) = tracer_and_state() else { return call(event_out) };
    let is_recording = tracer.recording().is_some();
    let is_watched = if is_recording {
        state.pending.load(Relaxed) < MAX_PENDING
    } else {
        state.spare_events.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(1)).is_ok()
    };
    if !is_recording && !is_watched {
        // A command that blocks has ended before any later window can open.
        if function.role != Role::BlockingCopy {
            state.note_unwatched(queue);
        }
        return call(event_out);
    }

    let id = state.last_call_id.fetch_add(1, Relaxed) + 1;
    let start_ns =
        guarded(|| tracer::begin_call(tracer, id, function)).flatten().unwrap_or_else(clock::monotonic_ns);
    let mut own_event = 0;
    let status = call(if is_watched && event_out.is_null() { &raw mut own_event } else { event_out });
    guarded(|| {
        if status != 0 || !is_watched {
            tracer::end_call(function, Ended { awaits_work: status == 0, kernel_key: 0 });
            return;
        }
        let action = action();
        let kernel_key = if let Action::Kernel(kernel) = action { kernel } else { 0 };
        let end_ns = tracer::end_call(function, Ended { awaits_work: true, kernel_key })
            .unwrap_or_else(clock::monotonic_ns);
        // SAFETY: the call has succeeded, so it has made an event, and its queue and its kernel are live.
        unsafe {
            let event =
                if event_out.is_null() { Event::owned(own_event) } else { Event::retained(*event_out) };
            let mut queues = lock(&state.queues);
            let device = queues.device_of(queue);
            let (kind, bytes) = describe(action, &mut queues);
            state.pending.fetch_add(1, Relaxed);
            queues.new.push(Command {
                event,
                call: id,
                call_ns: start_ns..end_ns,
                device,
                queue,
                kind,
                bytes,
            });
        }
        after_call(tracer, state, function);
    });
    status
}

/// Makes a call that enqueues nothing.
#[inline(always)]
pub fn timed<T>(function: &'static Function, call: impl FnOnce() -> T) -> T {
    // Only a queue starts the tracer, since a process may list the devices and then fork its workers.
    let Some((tracer, state)) =
        Runtime::OpenCl.tracer().zip(State::current()).filter(|(tracer, _)| tracer.recording().is_some())
    else {
        return call();
    };
    guarded(|| tracer::begin_call(tracer, state.last_call_id.fetch_add(1, Relaxed) + 1, function));
    let outcome = call();
    guarded(|| {
        tracer::end_call(function, Ended::default());
        after_call(tracer, state, function);
    });
    outcome
}

fn after_call(tracer: &Tracer, state: &State, function: &Function) {
    let has_waited = matches!(function.role, Role::Wait | Role::BlockingCopy);
    if has_waited
        && tracer.recording().is_some()
        && state.pending.load(Relaxed) <= MAX_PENDING_FOR_EXTRA_BATCH
    {
        tracer.send_extra_batch();
    }
}

/// # Safety
/// The action's kernel must be live.
unsafe fn describe(action: Action, queues: &mut Queues) -> (Kind, u64) {
    match action {
        Action::Copy(kind, bytes) => (Kind::copy(kind), bytes as u64),
        Action::NativeKernel => (Kind::Kernel(queues.names.intern(b"[native kernel]")), 0),
        // SAFETY: the caller vouches for the kernel.
        Action::Kernel(kernel) => (Kind::Kernel(unsafe { kernel_name(kernel, queues) }), 0),
    }
}

/// The name is asked for at each launch, since a driver gives a released kernel's handle to the next.
///
/// # Safety
/// The kernel must be live.
unsafe fn kernel_name(kernel: Handle, queues: &mut Queues) -> Arc<str> {
    let (mut short, mut length) = ([0_u8; 128], 0);
    // SAFETY: the caller vouches for the kernel, and each buffer has the size that is given with it.
    unsafe {
        if Query::Kernel.raw(kernel, KERNEL_NAME, short.len(), short.as_mut_ptr().cast(), &raw mut length)
            == 0
        {
            return queues.names.intern(&short[..length.clamp(1, short.len()) - 1]);
        }
        Query::Kernel.raw(kernel, KERNEL_NAME, 0, ptr::null_mut(), &raw mut length);
        let mut long = vec![0_u8; length];
        Query::Kernel.raw(kernel, KERNEL_NAME, length, long.as_mut_ptr().cast(), ptr::null_mut());
        long.pop();
        queues.names.intern(&long)
    }
}

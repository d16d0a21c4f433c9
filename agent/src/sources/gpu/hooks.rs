//! What a tracer calls in this library. All of it runs in the job, and shares the job's descriptor table.

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use perftap_common::gpu::buffer::TraceBuffer;
use perftap_common::gpu::hooks::AgentHooks;
use perftap_common::process::Pid;
use perftap_common::settings::{self, Variables};

use crate::kernel::{current_tid, seccomp};
use crate::perf::record::Task;
use crate::runtime::forks::PerProcess;
use crate::runtime::mapping::Mapped;
use crate::runtime::panics::suppress_on_job_thread;
use crate::sources::python::own::OwnReader;
use crate::sources::regions::ThreadRequest;
use crate::sources::regions::job_side::current_thread;
use crate::sources::regions::job_side::nearest_agent::ask_nearest_agent;

pub static HOOKS: AgentHooks =
    AgentHooks { connect, call_before_exit, region_token, region_path, find_python, python_frames };

static BEFORE_EXIT: OnceLock<extern "C" fn()> = OnceLock::new();
static PYTHON: PerProcess<Option<OwnReader>> = PerProcess::new();

/// The environment as it was when the first tracer started, since the job may change it at any time.
static VARIABLES: OnceLock<Variables> = OnceLock::new();

/// Has this process's tracers send what they have. A signal handler may call this.
pub fn before_exit() {
    if let Some(end_tracers) = BEFORE_EXIT.get() {
        end_tracers();
    }
}

extern "C" fn call_before_exit(function: extern "C" fn()) {
    let _ = BEFORE_EXIT.set(function);
}

extern "C" fn connect() -> Option<&'static TraceBuffer> {
    suppress_on_job_thread(|| {
        VARIABLES.get_or_init(Variables::of_this_process);
        let (_, reply) = ask_nearest_agent(ThreadRequest::NewTraceBuffer)?;
        let mapped = Mapped::<TraceBuffer>::from_file(reply.descriptors.first()?).ok()?;
        let buffer: &TraceBuffer = Box::leak(Box::new(mapped));
        buffer.address.store(ptr::from_ref(buffer).addr() as u64, Relaxed);
        Some(buffer)
    })
}

extern "C" fn region_token() -> u64 {
    current_thread::innermost_token()
}

/// # Safety
/// `buffer` must be writable for `size` bytes.
unsafe extern "C" fn region_path(buffer: *mut u8, size: usize) -> usize {
    let path = suppress_on_job_thread(|| Some(current_thread::path())).unwrap_or_default();
    // SAFETY: the caller vouches for the buffer.
    unsafe { copy_out(&path, buffer, size) }
}

extern "C" fn find_python() {
    suppress_on_job_thread(|| {
        let variables = VARIABLES.get()?;
        let tried_filters = variables.get(settings::SECCOMP).and_then(|filters| filters.to_str());
        if variables.may_filters_kill_readers() || !seccomp::is_absent_or_tried(tried_filters) {
            *PYTHON.lock() = None;
        } else if PYTHON.lock().is_none() {
            let reader = OwnReader::find();
            *PYTHON.lock() = reader;
        }
        Some(())
    });
}

/// # Safety
/// `buffer` must be writable for `size` bytes.
unsafe extern "C" fn python_frames(buffer: *mut u8, size: usize) -> usize {
    let copy = || Some(PYTHON.lock().as_mut()?.copy(Task { pid: Pid::current(), tid: current_tid() }));
    // The outer frames of a copy that is cut short would be missing without a mark.
    let frames = suppress_on_job_thread(copy).filter(|frames| frames.len() <= size).unwrap_or_default();
    // SAFETY: the caller vouches for the buffer.
    unsafe { copy_out(&frames, buffer, size) }
}

/// # Safety
/// `buffer` must be writable for `size` bytes.
unsafe fn copy_out(bytes: &[u8], buffer: *mut u8, size: usize) -> usize {
    let length = bytes.len().min(size);
    // SAFETY: the caller vouches for the buffer, which belongs to another library than `bytes`.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), buffer, length) };
    length
}

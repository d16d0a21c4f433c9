//! Starts the tracer of each runtime in a process, ends it at exit, and forgets it in a forked child.

use std::path::Path;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{getpid, gettid};
use perftap_common::clock;
use perftap_common::control::futex;
use perftap_common::gpu::buffer::NO_TRACE;
use perftap_common::gpu::hooks::{self, AgentHooks};
use perftap_common::recording::frame::ThreadEntry;

use super::backend::Backend;
use super::calls::FORKS;
use super::control::Tracer;
use super::recorder::Recorder;
use crate::guard::{self, guarded};
use crate::loader::{self, Library};

/// The longest that a job waits for a vendor's profiling library, as its runtime starts in a window and at its exit.
const START_TIMEOUT_NS: u64 = 3_000_000_000;
const EXIT_TIMEOUT_NS: u64 = 1_000_000_000;

const AGENT_LIBRARY: &str = "libperftap.so";

#[derive(Clone, Copy)]
pub enum Runtime {
    Cuda,
    OpenCl,
    Rocm,
}

struct Slot {
    is_claimed: AtomicBool,
    is_starting: AtomicBool,
    tracer: AtomicPtr<Tracer>,
}

static SLOTS: [Slot; 3] = [const {
    Slot {
        is_claimed: AtomicBool::new(false),
        is_starting: AtomicBool::new(false),
        tracer: AtomicPtr::new(ptr::null_mut()),
    }
}; 3];

/// The process that the tracers are in. A child of `vfork` shares their memory, but has another pid.
static PID: AtomicU32 = AtomicU32::new(0);

/// The main thread's thread-local values are dropped only by `exit`, and before all its handlers. So this ends the
/// tracers in time even if a vendor has registered a handler at a moment that no back end knows of.
struct MainThreadEnd;

impl Drop for MainThreadEnd {
    fn drop(&mut self) {
        end_tracers();
    }
}

thread_local!(static MAIN_THREAD_END: MainThreadEnd = const { MainThreadEnd });

impl Runtime {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "CUDA",
            Self::OpenCl => "OpenCL",
            Self::Rocm => "ROCm",
        }
    }

    #[inline]
    pub fn tracer(self) -> Option<&'static Tracer> {
        // SAFETY: the pointer is null, or points to a box that has been leaked.
        unsafe { SLOTS[self as usize].tracer.load(Acquire).as_ref() }
    }

    /// Whether this process has tried to start the runtime's tracer.
    #[inline]
    pub fn is_started(self) -> bool {
        SLOTS[self as usize].is_claimed.load(Relaxed)
    }

    /// Starts the runtime's tracer, unless that has been tried. This must run on one of the job's threads, whose
    /// descriptor table the tracer's then shares. If a window is open, it returns once the trace has begun.
    pub fn start(self, make_backend: impl FnOnce() -> Box<dyn Backend>) {
        let slot = &SLOTS[self as usize];
        if slot.is_claimed.swap(true, AcqRel) {
            return;
        }
        let Some(hooks) = prepare_process() else { return };
        PID.store(std::process::id(), Relaxed);
        let tracer: &Tracer =
            Box::leak(Box::new(Tracer::new(self.name(), Recorder::new(hooks), make_backend())));
        let buffer = (hooks.connect)();
        tracer.set_buffer(buffer);
        slot.tracer.store(ptr::from_ref(tracer).cast_mut(), Release);
        end_tracers_first_at_exit();
        if gettid() == getpid() {
            let _ = MAIN_THREAD_END.try_with(|_| {});
        }
        slot.is_starting.store(true, SeqCst);
        let has_thread = spawn(tracer).is_some();
        let deadline_ns = clock::monotonic_ns() + START_TIMEOUT_NS;
        while let Some(buffer) = buffer.filter(|buffer| has_thread && buffer.wanted.load(SeqCst) != NO_TRACE)
            && buffer.answered.load(SeqCst) == 0
            && let Some(left_ns) = deadline_ns.checked_sub(clock::monotonic_ns())
        {
            futex::wait(buffer.answered.as_ptr().addr(), 0, Duration::from_nanos(left_ns));
        }
        slot.is_starting.store(false, SeqCst);
    }

    /// Whether the runtime's initialization is still waiting for its tracer, so that no work has been launched yet.
    pub fn is_starting(self) -> bool {
        SLOTS[self as usize].is_starting.load(SeqCst)
    }
}

/// The thread has every signal blocked, so that it never takes one that is meant for the job.
fn spawn(tracer: &'static Tracer) -> Option<()> {
    let original = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).ok()?;
    let thread = std::thread::Builder::new().name(ThreadEntry::GPU_TRACER.into()).spawn(|| tracer.run());
    original.thread_set_mask().ok()?;
    thread.ok().map(drop)
}

/// Has the tracers end before any exit handler that exists now has run. A vendor's handlers free its state, and a call
/// after them crashes the job. So this must be called again whenever a vendor's library may have registered one.
pub fn end_tracers_first_at_exit() {
    // SAFETY: the library is never unloaded, and the handler may run any number of times.
    unsafe { libc::atexit(end_tracers) };
}

/// Has the tracers send what they have. A signal handler may call this.
pub extern "C" fn end_tracers() {
    guarded(|| {
        let deadline_ns = clock::monotonic_ns() + EXIT_TIMEOUT_NS;
        for runtime in [Runtime::Cuda, Runtime::OpenCl, Runtime::Rocm] {
            if let Some(tracer) = runtime.tracer().filter(|_| PID.load(Relaxed) == std::process::id()) {
                tracer.end(deadline_ns);
            }
        }
    });
}

/// A child has none of the tracers' threads, and their locks may be held for ever.
extern "C" fn forget_in_child() {
    FORKS.fetch_add(1, Relaxed);
    for slot in &SLOTS {
        slot.tracer.store(ptr::null_mut(), Relaxed);
        slot.is_claimed.store(false, Relaxed);
    }
}

fn prepare_process() -> Option<&'static AgentHooks> {
    static HOOKS: OnceLock<Option<&'static AgentHooks>> = OnceLock::new();
    *HOOKS.get_or_init(|| {
        guard::install_panic_hook();
        let hooks = Library::loaded(Path::new(AGENT_LIBRARY)).and_then(hooks_of).or_else(|| {
            let beside_this = loader::find_loaded("libperftap-gpu.so")?.with_file_name(AGENT_LIBRARY);
            // SAFETY: the library is perftap's own, and starts nothing unless it is preloaded.
            hooks_of(unsafe { Library::load(&beside_this) }.ok()?)
        })?;
        (hooks.call_before_exit)(end_tracers);
        // SAFETY: the handler only stores to atomics.
        unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) };
        Some(hooks)
    })
}

fn hooks_of(library: Library) -> Option<&'static AgentHooks> {
    // SAFETY: every release that has the function has it with this signature.
    let find: extern "C" fn(u32) -> Option<&'static AgentHooks> =
        unsafe { library.function(hooks::SYMBOL) }.ok()?;
    find(hooks::VERSION)
}

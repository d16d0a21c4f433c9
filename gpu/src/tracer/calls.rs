//! Records the calls of a runtime, on the job's own threads.

use std::cell::RefCell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use perftap_common::clock;
use perftap_common::gpu::hooks::CopyOut;
use perftap_common::gpu::stack_copy::StackCopy;
use perftap_common::process::Tid;
use perftap_common::random::Random;

use super::recorder::{Call, Caller, OpenCall, Recorder, Sample};
use super::roles::{Function, Role};
use super::stacks;
use crate::guard::lock;

const MAX_REGION_BYTES: usize = 4096;
const MAX_PYTHON_BYTES: usize = 128 << 10;

/// The number of forks since the library was loaded. A child must not go on with its parent's thread state.
pub static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static THREAD: RefCell<Option<ThreadState>> = const { RefCell::new(None) };
}

struct ThreadState {
    forks: u32,
    caller: Arc<Caller>,
    /// The recorders that know of this thread.
    recorders: Vec<&'static Recorder>,
    /// The path of the innermost region, which is read again only when its token changes.
    region_token: u64,
    region: Option<Arc<str>>,
    random: Random,
    stack_bounds: Option<Range<usize>>,
    scratch: Vec<u8>,
}

/// What a back end knows of a call that has ended.
#[derive(Clone, Copy, Default)]
pub struct Ended {
    /// Whether work is certain to follow.
    pub awaits_work: bool,
    /// A number that tells the kernel from others, if the call has launched one.
    pub kernel_key: usize,
}

/// Notes that the calling thread enters a function. Returns the time, or `None` if the call is not recorded.
pub fn begin_call(recorder: &'static Recorder, id: u64, function: &'static Function) -> Option<u64> {
    let trace = recorder.recording()?;
    with_thread(|thread| {
        if !thread.recorders.iter().any(|known| ptr::eq(*known, recorder)) {
            thread.register(recorder);
        }
        let region = thread.current_region(recorder);
        let mut open = lock(&thread.caller.open);
        // A runtime's function calls the driver's, under the same id.
        if open.as_ref().is_some_and(|outer| outer.call.id == id && outer.trace == trace) {
            return None;
        }
        let start_ns = clock::monotonic_ns();
        let call = Call {
            id,
            function,
            tid: thread.caller.tid,
            region,
            start_ns,
            reported_until_ns: start_ns,
            end_ns: 0,
            awaits_work: false,
            sample: None,
        };
        // An outer call with another id ends here, so that no time counts twice.
        if let Some(outer) = open.replace(OpenCall { recorder, trace, call }) {
            drop(open);
            if outer.trace == outer.recorder.local_trace() {
                outer.recorder.add_call(Call { end_ns: start_ns, ..outer.call });
            }
        }
        Some(start_ns)
    })
}

/// Notes that the calling thread returns from a function. Returns the time, or `None` if the call is not recorded.
pub fn end_call(function: &'static Function, ended: Ended) -> Option<u64> {
    with_thread(|thread| {
        let OpenCall { recorder, trace, mut call } =
            lock(&thread.caller.open).take_if(|open| ptr::eq(open.call.function, function))?;
        if trace != recorder.local_trace() {
            return None;
        }
        let end_ns = clock::monotonic_ns();
        (call.end_ns, call.awaits_work) = (end_ns, ended.awaits_work);
        if matches!(function.role, Role::Launch | Role::Copy | Role::BlockingCopy | Role::Wait) {
            call.sample = thread.sample(recorder, &call, ended.kernel_key);
        }
        recorder.add_call(call);
        Some(end_ns)
    })
}

/// Returns `None` if the thread is ending, or if this call has interrupted another.
fn with_thread<T>(body: impl FnOnce(&mut ThreadState) -> Option<T>) -> Option<T> {
    let run = |cell: &RefCell<Option<ThreadState>>| {
        let (mut state, forks) = (cell.try_borrow_mut().ok()?, FORKS.load(Relaxed));
        state.take_if(|state| state.forks != forks);
        body(state.get_or_insert_with(|| ThreadState::new(forks)))
    };
    THREAD.try_with(run).ok()?
}

impl ThreadState {
    fn new(forks: u32) -> Self {
        let tid = Tid(nix::unistd::gettid().as_raw().cast_unsigned());
        Self {
            forks,
            caller: Arc::new(Caller { tid, open: Mutex::default() }),
            recorders: Vec::new(),
            region_token: 0,
            region: None,
            random: Random::seeded_by_clock(),
            stack_bounds: None,
            scratch: Vec::new(),
        }
    }

    #[cold]
    fn register(&mut self, recorder: &'static Recorder) {
        self.recorders.push(recorder);
        let mut callers = lock(&recorder.callers);
        callers.push(Arc::clone(&self.caller));
        recorder.publish_callers(&mut callers);
    }

    fn current_region(&mut self, recorder: &Recorder) -> Option<Arc<str>> {
        let token = (recorder.hooks.region_token)();
        if token != self.region_token {
            self.region_token = token;
            let path = copy_out(recorder.hooks.region_path, &mut self.scratch, MAX_REGION_BYTES);
            self.region = (token != 0).then(|| String::from_utf8_lossy(path).into());
        }
        self.region.clone()
    }

    fn sample(&mut self, recorder: &Recorder, call: &Call, kernel_key: usize) -> Option<Sample> {
        if recorder.buffer()?.wants_stacks.load(Relaxed) == 0 {
            return None;
        }
        let key = (ptr::from_ref(call.function), kernel_key, call.region.as_deref());
        let (serial, scale) = recorder.stacks.choose(key, call.end_ns - call.start_ns, &mut self.random)?;
        let python = copy_out(recorder.hooks.python_frames, &mut self.scratch, MAX_PYTHON_BYTES);
        let header = StackCopy::header(serial, call.tid, call.end_ns, python.len());
        let bounds = self.stack_bounds.get_or_insert_with(stacks::stack_bounds);
        let is_sent = stacks::with_own_stack(bounds, &mut |registers, stack| {
            let registers = registers.map(u64::to_ne_bytes);
            // SAFETY: the first three parts are slices, and the last is the part of this thread's stack that is in use.
            unsafe {
                recorder.try_send_stack(&[header.as_flattened(), registers.as_flattened(), python, stack])
            }
        });
        is_sent.then_some(Sample { serial, scale })
    }
}

fn copy_out(hook: CopyOut, scratch: &mut Vec<u8>, max_bytes: usize) -> &[u8] {
    scratch.clear();
    scratch.reserve(max_bytes);
    // SAFETY: the vector has that much room, and the hook initializes as many bytes as it returns.
    unsafe {
        let length = hook(scratch.as_mut_ptr(), max_bytes);
        scratch.set_len(length);
    }
    scratch
}

//! Creates the agent's threads, on stacks of their own.
//!
//! A stack that glibc allocates goes to a cache that the job's threads share, together with the
//! thread's table of TLS blocks. Reusing one in either direction would mix the two heaps.

use std::cell::RefCell;
use std::ffi::{CString, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use nix::sys::signal::{SigSet, SigmaskHow};
use perftap_common::recording::frame::ThreadEntry;

use super::{memory, panics};
use crate::kernel::page_bytes;

/// The stack is small, because a job that has called `mlockall` pays for all of it.
const STACK_BYTES: usize = 512 * 1024;

/// The value of this key is null on the job's threads, and points to [`Destructors`] on the agent's.
/// It is not a thread-local, because it is read while the dynamic linker allocates thread-locals.
static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

pub type Destructor = unsafe extern "C" fn(*mut c_void);

/// The destructors of a thread's thread-locals, each with its argument.
type Destructors = RefCell<Vec<(Destructor, *mut c_void)>>;

type Body = Box<dyn FnOnce() + Send>;

/// A running thread. If this is dropped, the thread runs on and its stack is never freed.
#[derive(Debug)]
pub struct AgentThread {
    id: libc::pthread_t,
    stack: *mut u8,
    stack_bytes: usize,
}

// SAFETY: any thread of the process may join a thread and unmap its stack.
unsafe impl Send for AgentThread {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for AgentThread {}

/// Starts a thread that has every signal blocked, so that it never takes one meant for the job.
/// A panic on it is recorded in [`panics`].
pub fn spawn(body: impl FnOnce() + Send + 'static) -> io::Result<AgentThread> {
    let stack_bytes = (page_bytes() + STACK_BYTES + reserved_bytes()).next_multiple_of(page_bytes());
    let original = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = as_agent_thread(|| create(Box::new(body), stack_bytes));
    original.thread_set_mask()?;
    thread
}

/// Maps a stack, whose lowest page is a guard page, and runs `body` on it.
fn create(body: Body, stack_bytes: usize) -> io::Result<AgentThread> {
    /// # Safety
    /// `body` must be a leaked `Box<Body>` that nothing else uses.
    unsafe extern "C" fn run(body: *mut c_void) -> *mut c_void {
        as_agent_thread(|| {
            let _ = nix::sys::prctl::set_name(&CString::new(ThreadEntry::AGENT).unwrap_or_default());
            // SAFETY: `create` has leaked this box for this thread alone.
            panics::catch(unsafe { Box::from_raw(body.cast::<Body>()) });
        });
        ptr::null_mut()
    }

    type Start = extern "C" fn(*mut c_void) -> *mut c_void;
    // SAFETY: the libc crate declares the start routine as a safe function, which has the same ABI. Only
    // `pthread_create` gets it, together with the leaked body.
    let start = unsafe { std::mem::transmute::<unsafe extern "C" fn(_) -> _, Start>(run) };
    let guard_bytes = page_bytes();
    let stack = memory::map(stack_bytes)?;
    let body = Box::into_raw(Box::new(body));
    let (mut attributes, mut id) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the stack is a fresh mapping of that size, the attributes are initialized before they
    // are used, and the body is freed here only if no thread has received it.
    unsafe {
        libc::mprotect(stack.cast(), guard_bytes, libc::PROT_NONE);
        libc::pthread_attr_init(attributes.as_mut_ptr());
        let (lowest, length) = (stack.add(guard_bytes).cast(), stack_bytes - guard_bytes);
        let errno = match libc::pthread_attr_setstack(attributes.as_mut_ptr(), lowest, length) {
            0 => libc::pthread_create(id.as_mut_ptr(), attributes.as_ptr(), start, body.cast()),
            errno => errno,
        };
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        if errno != 0 {
            drop(Box::from_raw(body));
            memory::unmap(stack, stack_bytes);
            return Err(io::Error::from_raw_os_error(errno));
        }
        Ok(AgentThread { id: id.assume_init(), stack, stack_bytes })
    }
}

/// Returns how much of a thread's stack glibc takes for the static TLS of the whole program. An OpenMP
/// `threadprivate` array can make that any size.
fn reserved_bytes() -> usize {
    // The answer is kept because `dlsym` waits for any `dlopen` of the job's.
    static BYTES: OnceLock<usize> = OnceLock::new();
    if let Some(bytes) = BYTES.get() {
        return *bytes;
    }
    type MinimumStack = unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize;
    // SAFETY: glibc defines the name with this signature, and newer versions ignore the attributes.
    // A null address becomes `None`.
    let bytes = unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"__pthread_get_minstack".as_ptr());
        let attributes: libc::pthread_attr_t = std::mem::zeroed();
        std::mem::transmute::<*mut c_void, Option<MinimumStack>>(address)
            .map_or(0, |minimum| minimum(&raw const attributes))
    };
    *BYTES.get_or_init(|| bytes)
}

impl AgentThread {
    /// Waits for the thread to end. The caller must be in the process that spawned it.
    pub fn join(self) {
        // SAFETY: the thread has not been joined or detached, and once it has ended nothing uses its stack.
        unsafe {
            if libc::pthread_join(self.id, ptr::null_mut()) == 0 {
                memory::unmap(self.stack, self.stack_bytes);
            }
        }
    }
}

/// Counts the calling thread as one of the agent's while `work` runs.
fn as_agent_thread<T>(work: impl FnOnce() -> T) -> T {
    let Some(key) = key().filter(|_| !is_agent_thread()) else { return work() };
    let destructors = Destructors::default();
    // SAFETY: the key exists, and its value is cleared before `destructors` goes.
    unsafe { libc::pthread_setspecific(key, (&raw const destructors).cast()) };
    let outcome = work();
    let next = || destructors.borrow_mut().pop();
    while let Some((destructor, argument)) = next() {
        // SAFETY: this thread has registered the pair, to be called once at its end.
        unsafe { destructor(argument) };
    }
    // SAFETY: the key exists.
    unsafe { libc::pthread_setspecific(key, ptr::null()) };
    outcome
}

fn key() -> Option<libc::pthread_key_t> {
    let mut key = 0;
    // SAFETY: `key` is writable.
    if KEY.get().is_none() && unsafe { libc::pthread_key_create(&raw mut key, None) } == 0 {
        // A thread that loses the race leaves one key unused.
        let _ = KEY.set(key);
    }
    KEY.get().copied()
}

fn own_destructors() -> *const Destructors {
    // SAFETY: the key exists.
    KEY.get().map_or(ptr::null(), |key| unsafe { libc::pthread_getspecific(*key) }.cast_const().cast())
}

/// Returns whether the calling thread is one of the agent's. This neither allocates nor uses a thread-local.
pub fn is_agent_thread() -> bool {
    !own_destructors().is_null()
}

/// Registers `destructor` to be called when the calling thread ends. On one of the job's threads this
/// does nothing and returns false.
///
/// # Safety
/// It must be safe to call `destructor` with `argument` at that time.
#[cfg(feature = "preload")]
pub unsafe fn call_at_end(destructor: Destructor, argument: *mut c_void) -> bool {
    // SAFETY: a value that is not null points into a frame of `as_agent_thread` that is still running.
    let Some(destructors) = (unsafe { own_destructors().as_ref() }) else { return false };
    destructors.borrow_mut().push((destructor, argument));
    true
}

//! The C ABI, which `include/perftap.h` declares and the Python package calls.
//!
//! Every pointer is null, or what the header says that it is. No panic leaves a function here.

mod counters;
mod nvtx;
mod pushed;
mod roctx;

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use super::preload;
use crate::api::agent::Agent;
use crate::api::error::Error;
use crate::api::window;
use crate::runtime::forks::PerProcess;
use crate::runtime::panics;
use crate::sources::regions::{MAX_NAME_BYTES, Name, local};

/// The agent that `perftap_init` has started.
static AGENT: PerProcess<Option<Agent>> = PerProcess::new();

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}

fn status(call: impl FnOnce() -> Result<(), Error>) -> c_int {
    preload::prepare_for_threads();
    let fault = || Err(Error::System(format!("{}; please report that", panics::first().unwrap_or_default())));
    let Err(error) = panics::catch(call).unwrap_or_else(fault) else { return 0 };
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&error.to_string())));
    match error {
        Error::AlreadyRunning | Error::System(_) => -1,
        Error::Setting(_) | Error::NoEvent | Error::UnknownEvent(_) | Error::DuplicateEvent(_) => -2,
        Error::NoAgent => -3,
        Error::NoAnswer(_) => -4,
        Error::Unavailable { .. } => -5,
        Error::Misuse(_) => -6,
    }
}

/// A C string, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    #[inline]
    fn prefix<'a>(self, most: usize) -> Option<&'a [u8]> {
        // SAFETY: it is a C string, which outlives the call that it was given to.
        (!self.0.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(self.0.cast(), libc::strnlen(self.0, most)) })
    }

    #[inline]
    fn region_name<'a>(self) -> &'a [u8] {
        self.prefix(MAX_NAME_BYTES).unwrap_or(UNNAMED)
    }

    /// Cut well past every limit on a name, so that a long one is refused by its limit.
    fn string(self) -> Option<String> {
        self.prefix(4096).map(|bytes| String::from_utf8_lossy(bytes).into())
    }
}

impl Name for Text {
    fn bytes(&self) -> &[u8] {
        self.region_name()
    }

    #[inline(always)]
    fn copy_to(self, place: &mut [u8; MAX_NAME_BYTES]) -> usize {
        const SHORT: usize = 24;
        #[inline(never)]
        fn copy_long(name: Text, place: &mut [u8; MAX_NAME_BYTES]) -> usize {
            name.region_name().copy_to(place)
        }
        for at in (0..SHORT).take_while(|_| !self.0.is_null()) {
            // SAFETY: it is a C string, and we stop at its end.
            match unsafe { *self.0.add(at) } as u8 {
                0 => return at,
                byte => place[at] = byte,
            }
        }
        copy_long(self, place)
    }
}

/// A place for a result. What is there now may be anything.
type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

const UNNAMED: &[u8] = b"(null)";

fn required<T>(pointer: Option<T>) -> Result<T, Error> {
    pointer.ok_or_else(|| Error::Setting("a pointer is null where perftap.h needs one; pass it".into()))
}

/// After the agent's thread has had to step aside.
pub fn resume_agent() {
    AGENT.lock().iter().for_each(Agent::resume);
}

#[unsafe(no_mangle)]
extern "C" fn perftap_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn perftap_init(session: Text) -> c_int {
    status(|| {
        let mut agent = AGENT.lock();
        // Dropped later, one that has exited would end its successor.
        agent.take_if(|agent| !agent.is_running());
        match session.string().iter().fold(Agent::builder(), |builder, name| builder.session(name)).start() {
            Err(Error::AlreadyRunning) => {}
            started => {
                *agent = Some(started?);
                preload::after_start();
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn perftap_shutdown() {
    status(|| {
        AGENT.lock().take();
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn perftap_start(label: Text) -> c_int {
    status(|| window::start(label.string().as_deref()))
}

#[unsafe(no_mangle)]
extern "C" fn perftap_stop() -> c_int {
    status(window::stop)
}

#[unsafe(no_mangle)]
extern "C" fn perftap_window_open(label: Text, window: Out<'_, u64>) -> c_int {
    status(|| {
        let window = required(window)?;
        window::open(label.string().as_deref()).map(|order| _ = window.write(order.unwrap_or(0)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn perftap_window_close(window: u64) -> c_int {
    status(|| if window == 0 { Ok(()) } else { window::close(Some(window)) })
}

#[unsafe(no_mangle)]
extern "C" fn perftap_region_begin(name: Text) {
    local::enter(name);
}

#[unsafe(no_mangle)]
extern "C" fn perftap_region_end() {
    local::leave_innermost();
}

#[unsafe(no_mangle)]
extern "C" fn perftap_region_enter(name: Text) -> u64 {
    local::enter(name)
}

#[unsafe(no_mangle)]
extern "C" fn perftap_region_leave(region: u64) {
    local::leave(region);
}

#[unsafe(no_mangle)]
extern "C" fn perftap_region_suspend(region: u64, reason: c_int) -> u64 {
    crate::sources::regions::coroutines::suspend(region, reason as usize)
}

#[unsafe(no_mangle)]
extern "C" fn perftap_region_resume(handle: u64, name: Text) -> u64 {
    crate::sources::regions::coroutines::resume(handle, name.region_name())
}

#[unsafe(no_mangle)]
extern "C" fn perftap_region_discard(handle: u64) {
    crate::sources::regions::coroutines::discard(handle);
}

//! Reports the job's calls of CUDA's runtime and driver. CUPTI runs this on the calling thread.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::library::Cupti;
use crate::guard::guarded;
use crate::loader;
use crate::tracer::{self, Ended, Function, Role, Runtime};

/// `CUPTI_CB_DOMAIN_DRIVER_API` and `CUPTI_CB_DOMAIN_RUNTIME_API`.
pub const DOMAINS: [u32; 2] = [1, 2];

/// CUDA 13 has about 830 functions in its larger domain.
const MAX_CALLBACK_ID: u32 = 2048;

/// For each domain, the functions that are timed, by their callback ids.
type Table = [Vec<Option<Function>>; 2];

static TABLE: OnceLock<Table> = OnceLock::new();

/// The number of streams that are being captured into graphs.
pub static CAPTURES: AtomicU32 = AtomicU32::new(0);

/// `CUpti_CallbackData`.
#[repr(C)]
struct CallbackData {
    is_exit: u32,
    function_name: *const c_char,
    parameters: *const c_void,
    status: *const i32,
    kernel_name: *const c_char,
    context: *const c_void,
    context_id: u32,
    correlation_data: *mut u64,
    correlation_id: u32,
}

/// Returns the index of the domain, the callback id and the role of each function that is timed.
pub fn timed_functions(cupti: &Cupti) -> impl Iterator<Item = (usize, u32, Role)> {
    let describe = |domain, id| {
        let mut name = std::ptr::null();
        // SAFETY: the pointer is writable, and on success CUPTI sets it to a static string.
        unsafe {
            let status = (cupti.functions.cuptiGetCallbackName)(domain, id, &raw mut name);
            if status == 0 { Function::of_vendor(&loader::text(name)) } else { None }
        }
    };
    let table = TABLE
        .get_or_init(|| DOMAINS.map(|domain| (0..MAX_CALLBACK_ID).map(|id| describe(domain, id)).collect()));
    let of_domain = |(domain, functions): (usize, &'static Vec<Option<Function>>)| {
        (0..).zip(functions).filter_map(move |(id, function)| Some((domain, id, function.as_ref()?.role)))
    };
    table.iter().enumerate().flat_map(of_domain)
}

/// # Safety
/// Only CUPTI may call this.
pub unsafe extern "C" fn on_call(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    guarded(|| {
        let function = TABLE.get()?.get(domain.wrapping_sub(1) as usize)?.get(id as usize)?.as_ref()?;
        // SAFETY: in these two domains the data has this type.
        let data = unsafe { data.cast::<CallbackData>().as_ref() }?;
        if data.is_exit == 0 {
            return tracer::begin_call(Runtime::Cuda.tracer()?, data.correlation_id.into(), function);
        }
        // SAFETY: at an exit this points to the function's status.
        let has_succeeded = unsafe { data.status.as_ref() }.is_some_and(|status| *status == 0);
        let awaits_work = function.role == Role::Launch && has_succeeded && CAPTURES.load(Relaxed) == 0;
        let kernel_key = if function.role == Role::Launch { data.kernel_name.addr() } else { 0 };
        let end_ns = tracer::end_call(function, Ended { awaits_work, kernel_key })?;
        function.role.count_capture(&CAPTURES, has_succeeded);
        Some(end_ns)
    });
}

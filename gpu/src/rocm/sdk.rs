//! The parts of rocprofiler-sdk 1's interface that the back end uses. Each of its ids is a struct of one 64-bit number.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;

use crate::functions;
use crate::loader::{self, Library};

pub const MAJOR_VERSION: u32 = 1;
pub const SONAME: &str = "librocprofiler-sdk.so.1";

static SDK: OnceLock<Result<Sdk, String>> = OnceLock::new();

/// `rocprofiler_client_id_t`.
#[repr(C)]
pub struct ClientId {
    size: usize,
    pub name: *const c_char,
    handle: u32,
}

/// `rocprofiler_tool_configure_result_t`.
#[repr(C)]
pub struct Configuration {
    pub size: usize,
    pub initialize: extern "C" fn(*const c_void, usize) -> c_int,
    pub finalize: extern "C" fn(usize),
    pub data: usize,
}

/// `rocprofiler_callback_tracing_record_t`.
#[repr(C)]
pub struct CallbackRecord {
    context: u64,
    thread: u64,
    pub correlation_id: u64,
    other_correlation_ids: [u64; 2],
    kind: u32,
    pub operation: i32,
    pub phase: u32,
    pub payload: *const c_void,
}

/// The beginning of `rocprofiler_callback_tracing_code_object_kernel_symbol_register_data_t`.
#[repr(C)]
pub struct KernelSymbol {
    size: u64,
    pub kernel: u64,
    code_object: u64,
    pub name: *const c_char,
}

/// `rocprofiler_record_header_t`.
#[repr(C)]
pub struct RecordHeader {
    pub category: u32,
    pub kind: u32,
    pub payload: *const c_void,
}

/// The beginning of a record of work, whose details depend on its kind.
#[repr(C)]
pub struct WorkRecord<T> {
    size: u64,
    kind: u32,
    pub operation: u32,
    pub correlation_id: u64,
    external_correlation_id: u64,
    thread: u64,
    pub start: u64,
    pub end: u64,
    pub details: T,
}

/// `rocprofiler_kernel_dispatch_info_t`.
#[repr(C)]
pub struct Dispatch {
    size: u64,
    pub agent: u64,
    pub queue: u64,
    pub kernel: u64,
    rest: [u64; 12],
}

#[repr(C)]
pub struct CopyDetails {
    pub to_agent: u64,
    pub from_agent: u64,
    pub bytes: u64,
}

/// `rocprofiler_dispatch_counting_service_data_t`.
#[repr(C)]
pub struct CountedDispatch {
    size: u64,
    correlation_ids: [u64; 2],
    start: u64,
    pub end: u64,
    pub dispatch: Dispatch,
}

/// `rocprofiler_counter_record_t`.
#[repr(C)]
pub struct CounterRecord {
    pub instance: u64,
    pub value: f64,
    rest: [u64; 3],
}

/// `rocprofiler_counter_info_v0_t`.
#[repr(C)]
pub struct CounterInfo {
    pub id: u64,
    pub name: *const c_char,
    pub rest: [u64; 4],
}

/// The beginning of `rocprofiler_agent_v0_t`. To the SDK an agent is a device.
#[repr(C)]
pub struct Agent {
    size: u64,
    pub id: u64,
    pub kind: u32,
    topology: [u32; 22],
    /// The PCI bus, slot and function.
    pub location: u32,
    pub domain: u32,
    properties: [u32; 19],
    pub gpu_id: u64,
    more_properties: [u64; 6],
    pub name: *const c_char,
    vendor_name: *const c_char,
    pub product_name: *const c_char,
}

#[cfg(target_pointer_width = "64")]
const _: () =
    assert!(size_of::<Agent>() == 272 && size_of::<Dispatch>() == 128 && size_of::<CallbackRecord>() == 64);

pub type CallCallback = unsafe extern "C" fn(CallbackRecord, *mut u64, *mut c_void);
pub type BufferCallback = unsafe extern "C" fn(u64, u64, *const *const RecordHeader, usize, *mut c_void, u64);
pub type AgentsCallback = unsafe extern "C" fn(u32, *const *const Agent, usize, *mut c_void) -> i32;
pub type CountersCallback = unsafe extern "C" fn(u64, *const u64, usize, *mut c_void) -> i32;
pub type DispatchCallback = unsafe extern "C" fn(CountedDispatch, *mut u64, *mut u64, *mut c_void);
pub type CountedCallback =
    unsafe extern "C" fn(CountedDispatch, *const CounterRecord, usize, u64, *mut c_void);

functions! {
    pub struct Sdk {
        rocprofiler_get_timestamp(*mut u64);
        rocprofiler_create_context(*mut u64);
        rocprofiler_start_context(u64);
        rocprofiler_stop_context(u64);
        rocprofiler_create_buffer(u64, usize, usize, u32, BufferCallback, *mut c_void, *mut u64);
        rocprofiler_flush_buffer(u64);
        rocprofiler_configure_buffer_tracing_service(u64, u32, *const i32, usize, u64);
        rocprofiler_configure_callback_tracing_service(u64, u32, *const i32, usize, CallCallback, *mut c_void);
        rocprofiler_query_callback_tracing_kind_operation_name(u32, i32, *mut *const c_char, *mut u64);
        rocprofiler_query_available_agents(u32, AgentsCallback, usize, *mut c_void);
        rocprofiler_configure_callback_dispatch_counting_service(u64, DispatchCallback, *mut c_void, CountedCallback, *mut c_void);
        rocprofiler_iterate_agent_supported_counters(u64, CountersCallback, *mut c_void);
        rocprofiler_query_counter_info(u64, u32, *mut CounterInfo);
        rocprofiler_query_record_counter_id(u64, *mut u64);
        rocprofiler_create_counter_config(u64, *const u64, usize, *mut u64);
    }
}

/// Returns the SDK that has loaded this library.
pub fn loaded() -> Result<&'static Sdk, String> {
    let find = || {
        let path = loader::find_loaded("librocprofiler-sdk.so").unwrap_or_else(|| SONAME.into());
        let library =
            Library::loaded(Path::new(&path)).ok_or("rocprofiler-sdk is not a library of the job's")?;
        // SAFETY: the signatures are those of this major version, which the SDK has announced.
        unsafe { Sdk::of(library) }.map_err(|why| format!("{} cannot be used, since {why}", path.display()))
    };
    SDK.get_or_init(find).as_ref().map_err(String::clone)
}

pub fn check(status: i32) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("rocprofiler-sdk has failed with status {status}")) }
}

/// # Safety
/// `items` must point to `count` values that live for `'a`, unless that is 0.
pub unsafe fn slice<'a, T>(items: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller vouches for the values.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(items, count) } }
}

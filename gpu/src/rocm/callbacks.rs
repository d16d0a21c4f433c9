//! Takes what rocprofiler-sdk reports: the job's calls of HIP, the names of kernels, and the records of work.

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use foldhash::HashMap;
use perftap_common::recording::gpu_trace::CopyKind;

use super::sdk::{self, CallbackRecord, CopyDetails, Dispatch, KernelSymbol, RecordHeader, Sdk, WorkRecord};
use crate::guard::{guarded, lock};
use crate::loader;
use crate::tracer::{self, CounterReading, DeviceWork, Ended, Function, Kind, Progress, Role, Runtime};

/// The values of `rocprofiler_callback_tracing_kind_t`, and the operation that names a kernel.
pub const HIP_CALLS: u32 = 5;
pub const CODE_OBJECTS: u32 = 10;
pub const KERNEL_SYMBOL: i32 = 2;

/// The values of `rocprofiler_buffer_tracing_kind_t`, and the category that they are in.
pub const COPIES: u32 = 10;
pub const DISPATCHES: u32 = 11;
const TRACING: u32 = 1;

/// The first phase of a call, in which a kernel is also loaded.
const ENTER: u32 = 1;

/// If the tracer's thread is stuck, no more than this is kept for it.
pub const MAX_WAITING: usize = 1 << 18;

/// The copies of a device have no queue of the job's.
const COPY_QUEUE: u64 = u64::MAX;

/// The functions that are timed, by their operations.
static FUNCTIONS: OnceLock<Vec<Option<Function>>> = OnceLock::new();
pub static CAPTURES: AtomicU32 = AtomicU32::new(0);
static KERNEL_NAMES: LazyLock<Mutex<HashMap<u64, Arc<str>>>> = LazyLock::new(Mutex::default);
pub static RETURNED: LazyLock<Mutex<Returned>> = LazyLock::new(Mutex::default);

/// The records that have come. Their times are on the SDK's clock.
#[derive(Default)]
pub struct Returned {
    pub work: Vec<DeviceWork>,
    pub counters: Vec<CounterReading>,
    pub caveats: Vec<String>,
    pub has_dropped: bool,
}

/// Returns the operations of the HIP functions that are timed.
pub fn timed_operations(sdk: &Sdk) -> Vec<i32> {
    let name_of = |operation| {
        let mut name = std::ptr::null();
        // SAFETY: the pointer is writable, and on success the SDK sets it to a static string.
        unsafe {
            let status = (sdk.rocprofiler_query_callback_tracing_kind_operation_name)(
                HIP_CALLS,
                operation,
                &raw mut name,
                &mut 0,
            );
            (status == 0 && !name.is_null()).then(|| loader::text(name))
        }
    };
    let functions = FUNCTIONS
        .get_or_init(|| (0..4096).map_while(name_of).map(|name| Function::of_vendor(&name)).collect());
    (0..).zip(functions).filter(|(_, function)| function.is_some()).map(|(operation, _)| operation).collect()
}

pub fn kernel_name(kernel: u64) -> Arc<str> {
    lock(&KERNEL_NAMES).get(&kernel).cloned().unwrap_or_else(|| "[unnamed]".into())
}

/// # Safety
/// Only the SDK may call this, as it may the next two.
pub unsafe extern "C" fn on_call(record: CallbackRecord, _: *mut u64, _: *mut c_void) {
    guarded(|| {
        let function = FUNCTIONS.get()?.get(usize::try_from(record.operation).ok()?)?.as_ref()?;
        if record.phase == ENTER {
            return tracer::begin_call(Runtime::Rocm.tracer()?, record.correlation_id, function);
        }
        // The place of a call's status changes with HIP's version, so every call is taken to have succeeded.
        let awaits_work = function.role == Role::Launch && CAPTURES.load(Relaxed) == 0;
        let end_ns = tracer::end_call(function, Ended { awaits_work, kernel_key: 0 })?;
        function.role.count_capture(&CAPTURES, true);
        Some(end_ns)
    });
}

/// A name is kept after its kernel has been unloaded, since the kernel's records may come later.
///
/// # Safety
/// See [`on_call`].
pub unsafe extern "C" fn on_kernel_symbol(record: CallbackRecord, _: *mut u64, _: *mut c_void) {
    guarded(|| {
        // SAFETY: the payload of this operation has this type, and its name is a C string.
        unsafe {
            let symbol = record.payload.cast::<KernelSymbol>().as_ref()?;
            if (record.operation, record.phase) == (KERNEL_SYMBOL, ENTER) {
                // The symbol is that of the kernel's descriptor.
                lock(&KERNEL_NAMES)
                    .insert(symbol.kernel, loader::text(symbol.name).trim_end_matches(".kd").into());
            }
        }
        Some(())
    });
}

/// # Safety
/// See [`on_call`].
pub unsafe extern "C" fn on_records(
    _: u64,
    _: u64,
    headers: *const *const RecordHeader,
    count: usize,
    _: *mut c_void,
    dropped: u64,
) {
    guarded(|| {
        let mut returned = lock(&RETURNED);
        returned.has_dropped |= dropped > 0 || returned.work.len() >= MAX_WAITING;
        if returned.work.len() < MAX_WAITING {
            // SAFETY: the SDK passes this many pointers to the headers of records.
            returned.work.extend(unsafe {
                sdk::slice(headers, count).iter().filter_map(|header| read(header.as_ref()?))
            });
        }
    });
}

/// # Safety
/// The header must be that of a record.
unsafe fn read(header: &RecordHeader) -> Option<DeviceWork> {
    fn work<T>(record: &WorkRecord<T>, device: u64, queue: u64, kind: Kind, bytes: u64) -> DeviceWork {
        let WorkRecord { start: start_ns, end: end_ns, .. } = *record;
        let progress = if start_ns != 0 && start_ns <= end_ns {
            Progress::Done { start_ns, end_ns }
        } else {
            Progress::Untimed
        };
        DeviceWork { call: record.correlation_id, device, queue, kind, bytes, progress }
    }
    match (header.category, header.kind) {
        (TRACING, DISPATCHES) => {
            // SAFETY: the header gives the payload's type.
            let record = unsafe { header.payload.cast::<WorkRecord<Dispatch>>().as_ref() }?;
            let Dispatch { agent, queue, kernel, .. } = record.details;
            Some(work(record, agent, queue, Kind::Kernel(kernel_name(kernel)), 0))
        }
        (TRACING, COPIES) => {
            // SAFETY: the header gives the payload's type.
            let record = unsafe { header.payload.cast::<WorkRecord<CopyDetails>>().as_ref() }?;
            let CopyDetails { to_agent, from_agent, bytes } = record.details;
            // A copy within the host uses no device.
            let (kind, device) = match record.operation {
                2 => (CopyKind::HostToDevice, to_agent),
                3 => (CopyKind::DeviceToHost, from_agent),
                4 if to_agent == from_agent => (CopyKind::DeviceToDevice, from_agent),
                4 => (CopyKind::PeerToPeer, from_agent),
                _ => return None,
            };
            Some(work(record, device, COPY_QUEUE, Kind::copy(kind), bytes))
        }
        _ => None,
    }
}

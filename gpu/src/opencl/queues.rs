//! Makes every command queue with profiling on, which cannot be turned on later, and hides that from the job.

use std::ffi::c_void;
use std::ptr;

use super::commands::{timed, tracer_and_state};
use super::dispatch::{self, Handle, Query, call_next};
use super::state::{Queue, State};
use crate::guard::{guarded, lock};
use crate::tracer::{Function, Role, Runtime};

const PROPERTIES: u32 = 0x1093;
const PROPERTIES_ARRAY: u32 = 0x1098;

/// The bits of `CL_QUEUE_PROPERTIES`. The host enqueues nothing on a queue that is on a device.
const PROFILING: u64 = 1 << 1;
const ON_DEVICE: u64 = 1 << 2;

/// # Safety
/// The arguments must be valid for `clCreateCommandQueue`.
pub unsafe extern "C" fn create(
    context: Handle,
    device: Handle,
    properties: u64,
    status: *mut i32,
) -> Handle {
    // SAFETY: the signature is that function's, and profiling is a valid property.
    let create = |properties| unsafe {
        call_next!(9, (context => Handle, device => Handle, properties => u64, status => *mut i32) -> Handle)
    };
    let profiled = (properties & PROFILING == 0).then(|| create(properties | PROFILING));
    // SAFETY: the queue is new, and has this device.
    unsafe { register(device, profiled, Vec::new(), || create(properties)) }
}

/// # Safety
/// The arguments must be valid for `clCreateCommandQueueWithProperties`.
pub unsafe extern "C" fn create_with_properties(
    context: Handle,
    device: Handle,
    list: *const u64,
    status: *mut i32,
) -> Handle {
    // SAFETY: the signature is that function's, and each list is valid.
    let create = |list| unsafe {
        call_next!(123, (context => Handle, device => Handle, list => *const u64, status => *mut i32) -> Handle)
    };
    let (mut own, mut extended, mut bits) = (Vec::new(), Vec::new(), 0);
    // SAFETY: the list is null, or has pairs of a name and a value, and then a 0.
    unsafe {
        while !list.is_null() && *list.add(own.len()) != 0 {
            let pair = [*list.add(own.len()), *list.add(own.len() + 1)];
            own.extend(pair);
            if pair[0] == PROPERTIES.into() {
                bits = pair[1];
            } else {
                extended.extend(pair);
            }
        }
    }
    own.extend((!list.is_null()).then_some(0));
    extended.extend([PROPERTIES.into(), bits | PROFILING, 0]);
    let profiled = (bits & (PROFILING | ON_DEVICE) == 0).then(|| create(extended.as_ptr()));
    // SAFETY: the queue is new, and has this device.
    unsafe { register(device, profiled, own, || create(list)) }
}

/// Returns the `profiled` queue, or else one that is made as the job has asked.
///
/// # Safety
/// `device` must be that of the queue.
unsafe fn register(
    device: Handle,
    profiled: Option<Handle>,
    own_properties: Vec<u64>,
    create: impl FnOnce() -> Handle,
) -> Handle {
    let (queue, own_properties) = match profiled {
        Some(queue @ 1..) => (queue, Some(own_properties)),
        _ => (create(), None),
    };
    if queue != 0 {
        guarded(|| {
            let (_, state) = tracer_and_state()?;
            // SAFETY: the queue keeps its device alive.
            unsafe { lock(&state.queues).add(queue, Queue { device, own_properties }) };
            Some(())
        });
    }
    queue
}

/// # Safety
/// The arguments must be valid for `clGetCommandQueueInfo`.
pub unsafe extern "C" fn get_info(
    queue: Handle,
    name: u32,
    size: usize,
    value: *mut c_void,
    size_out: *mut usize,
) -> i32 {
    let find = || {
        let state = Runtime::OpenCl.tracer().and(State::current())?;
        lock(&state.queues).by_handle.get(&queue)?.own_properties.clone()
    };
    let own_properties =
        if matches!(name, PROPERTIES | PROPERTIES_ARRAY) { guarded(find).flatten() } else { None };
    // SAFETY: the caller vouches for the arguments, and a query that succeeds has written the bits to `value`.
    unsafe {
        match own_properties {
            Some(own)
                if name == PROPERTIES_ARRAY
                    && Query::Queue.raw(queue, name, 0, ptr::null_mut(), &mut 0) == 0 =>
            {
                let bytes: Vec<u8> = own.into_iter().flat_map(u64::to_ne_bytes).collect();
                dispatch::answer_query(&bytes, size, value, size_out)
            }
            _ => {
                let status = Query::Queue.raw(queue, name, size, value, size_out);
                if status == 0 && name == PROPERTIES && own_properties.is_some() && !value.is_null() {
                    let bits = value.cast::<u64>();
                    bits.write_unaligned(bits.read_unaligned() & !PROFILING);
                }
                status
            }
        }
    }
}

/// # Safety
/// The argument must be valid for `clFinish`.
pub unsafe extern "C" fn finish(queue: Handle) -> i32 {
    static FUNCTION: Function = Function { name: "clFinish", role: Role::Wait };
    // SAFETY: the signature is that function's.
    let status = timed(&FUNCTION, || unsafe { call_next!(47, (queue => Handle) -> i32) });
    if let Some(state) = State::current() {
        state.note_finished(queue);
    }
    status
}

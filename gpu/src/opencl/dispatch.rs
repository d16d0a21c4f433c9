//! The table of OpenCL's functions below this layer, and typed calls of those that the layer itself needs.

use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;

use crate::loader::written_text;

/// The number of functions in `cl_icd_dispatch` as of OpenCL 3.0.
pub const ENTRIES: usize = 149;

pub const INVALID_VALUE: i32 = -30;

/// `CL_EVENT_COMMAND_EXECUTION_STATUS`, and three of the `CL_PROFILING_COMMAND_*` times.
const EXECUTION_STATUS: u32 = 0x11d3;
const TIME_QUEUED: u32 = 0x1280;
const TIME_STARTED: u32 = 0x1282;
const TIME_ENDED: u32 = 0x1283;

pub static NEXT: OnceLock<[usize; ENTRIES]> = OnceLock::new();
pub static LAYER: OnceLock<[usize; ENTRIES]> = OnceLock::new();

/// One of OpenCL's objects, which only the driver looks into.
pub type Handle = usize;

/// Calls the next layer's function with this index. This is unsafe: the signature must be that function's.
macro_rules! call_next {
    ($index:expr, ($($argument:expr => $type:ty),*) -> $output:ty) => {{
        let address = $crate::opencl::dispatch::NEXT.get().map_or(0, |table| table[$index]);
        std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> $output>(address)($($argument),*)
    }};
}
pub(super) use call_next;

/// The indexes of the `clGet*Info` functions, which all have one signature.
#[derive(Clone, Copy)]
pub enum Query {
    Platform = 1,
    Device = 3,
    Queue = 12,
    Image = 21,
    Kernel = 39,
    Event = 42,
    Profiling = 45,
}

impl Query {
    /// # Safety
    /// `object` must be a live object of the query's kind, and the pointers must be as OpenCL requires.
    pub unsafe fn raw(
        self,
        object: Handle,
        name: u32,
        size: usize,
        value: *mut c_void,
        size_out: *mut usize,
    ) -> i32 {
        // SAFETY: the layer is used only once it has its table, and the caller vouches for the arguments.
        unsafe {
            call_next!(self as usize, (object => Handle, name => u32, size => usize, value => *mut c_void, size_out => *mut usize) -> i32)
        }
    }

    /// # Safety
    /// `object` must be a live object of the query's kind, and any bytes must be a valid `T`.
    pub unsafe fn value<T: Default>(self, object: Handle, name: u32) -> Option<T> {
        let mut value = T::default();
        // SAFETY: the caller vouches for the object, and the buffer has the given size.
        let status =
            unsafe { self.raw(object, name, size_of::<T>(), (&raw mut value).cast(), ptr::null_mut()) };
        (status == 0).then_some(value)
    }

    /// # Safety
    /// `object` must be a live object of the query's kind.
    pub unsafe fn text(self, object: Handle, name: u32) -> Option<String> {
        // SAFETY: the caller vouches for the object, and the buffer has the given size.
        written_text(|buffer, size| unsafe { self.raw(object, name, size, buffer.cast(), ptr::null_mut()) })
    }
}

/// Answers a `clGet*Info` call.
///
/// # Safety
/// `value` must be null or have `size` bytes, and `size_out` must be null or writable.
pub unsafe fn answer_query(answer: &[u8], size: usize, value: *mut c_void, size_out: *mut usize) -> i32 {
    if !value.is_null() && size < answer.len() {
        return INVALID_VALUE;
    }
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        if !value.is_null() {
            ptr::copy_nonoverlapping(answer.as_ptr(), value.cast(), answer.len());
        }
        if let Some(size_out) = size_out.as_mut() {
            *size_out = answer.len();
        }
    }
    0
}

/// An event that the layer holds a reference to.
pub struct Event(Handle);

impl Event {
    /// # Safety
    /// The caller must own a reference to the event, which this takes over.
    pub unsafe fn owned(event: Handle) -> Self {
        Self(event)
    }

    /// # Safety
    /// The event must be live.
    pub unsafe fn retained(event: Handle) -> Self {
        // SAFETY: this is `clRetainEvent`, and the caller vouches for the event.
        unsafe { call_next!(43, (event => Handle) -> i32) };
        Self(event)
    }

    /// Returns `CL_EVENT_COMMAND_EXECUTION_STATUS`: 0 once it has ended, 1 while it runs, and less if it has failed.
    pub fn status(&self) -> i32 {
        // SAFETY: the event is live.
        unsafe { Query::Event.value(self.0, EXECUTION_STATUS) }.unwrap_or(INVALID_VALUE)
    }

    /// Returns when the command was queued, began and ended, on its device's clock.
    pub fn times(&self) -> Option<[u64; 3]> {
        // SAFETY: the event is live.
        let read = |name| unsafe { Query::Profiling.value::<u64>(self.0, name) };
        Some([read(TIME_QUEUED)?, read(TIME_STARTED)?, read(TIME_ENDED)?])
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is `clReleaseEvent`, and `self` owns one reference.
        unsafe { call_next!(44, (self.0 => Handle) -> i32) };
    }
}

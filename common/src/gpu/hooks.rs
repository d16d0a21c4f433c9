//! The functions of `libperftap.so` that a tracer calls. That library has the regions and the reader of Python's frames.

use super::buffer::TraceBuffer;

/// The name of a function that takes [`VERSION`], and returns a pointer to [`AgentHooks`] or null.
pub const SYMBOL: &str = "PerftapGpuHooks";

/// This changes with anything in this folder that a tracer uses, since a job may have loaded another release's library.
pub const VERSION: u32 = 1;

/// Copies some bytes to a buffer of the given size, and returns their number. They are cut short if they do not fit.
pub type CopyOut = unsafe extern "C" fn(buffer: *mut u8, size: usize) -> usize;

#[repr(C)]
pub struct AgentHooks {
    /// Gets a buffer from the agent that covers this process. It stays mapped for ever.
    pub connect: extern "C" fn() -> Option<&'static TraceBuffer>,
    /// Registers a function to be called before `_exit`, which runs no exit handlers.
    pub call_before_exit: extern "C" fn(extern "C" fn()),
    /// Returns a number that identifies the innermost call of a region on this thread, or 0 if there is none.
    pub region_token: extern "C" fn() -> u64,
    /// Copies the names of this thread's open regions, with slashes between them.
    pub region_path: CopyOut,
    /// Looks for an interpreter in this process, which is slow.
    pub find_python: extern "C" fn(),
    /// Copies this thread's Python frames, in a form that only the agent reads.
    pub python_frames: CopyOut,
}

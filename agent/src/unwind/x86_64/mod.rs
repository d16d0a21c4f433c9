//! Reads x86-64's instructions where CFI is missing or wrong.
//!
//! The assembly of MKL and OpenBLAS has no CFI, and oneDNN generates its kernels at run time. All three use
//! `rbp` as an ordinary register, and their frames hold stale return addresses. So neither the frame pointer
//! nor a scan of the stack finds their callers reliably, but their own way to a `ret` does.
//!
//! `decode` reduces an instruction to its length and its effect, `infer` follows a function's effects to its
//! return, and `patterns` knows a few sequences by sight. `leaf` spares most compiled leaves that search.

mod decode;
mod infer;
mod leaf;
mod patterns;
mod prologue;

pub use decode::{Effect, decode};
pub use infer::{Inference, MAX_INSTRUCTIONS, infer};
pub use leaf::is_frameless_leaf;
pub use patterns::{ends_with_call, return_address_offset, return_address_offset_in_trampoline};
pub use prologue::{FrameSize, frame_size};

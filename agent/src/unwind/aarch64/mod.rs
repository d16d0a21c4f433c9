//! Reads aarch64's instructions where CFI is missing or cannot be trusted.
//!
//! On this architecture the vDSO, the PLT and most hand-written numerical code have no CFI. The frame
//! pointer does not get past them either, because a leaf function keeps its return address in the link
//! register and makes no frame record.
//!
//! `decode` reduces an instruction to its effect, `infer` follows a function's effects to its return, and
//! `patterns` knows the few sequences for which that does not work.

mod decode;
mod infer;
mod patterns;

pub use infer::{Inference, infer};
pub use patterns::{correct_resolver_rule, has_frame_record_in_trampoline, known_rule};

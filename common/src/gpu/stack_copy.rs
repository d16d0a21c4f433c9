//! The message in which a thread that calls a GPU runtime sends its own stack to the agent, to be unwound there.
//!
//! It consists of a header of 64-bit words, the registers, the Python frames, and last the stack.

use crate::process::Tid;

/// The registers are those of a perf sample, in that order.
pub const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 33 } else { 17 };

const HEADER_WORDS: usize = 4;

pub struct StackCopy<'a> {
    /// The number by which the trace's batches refer to this stack.
    pub serial: u32,
    pub tid: Tid,
    pub time_ns: u64,
    pub registers: &'a [[u8; 8]],
    pub python: &'a [u8],
    /// The stack from its pointer upwards.
    pub stack: &'a [u8],
}

impl<'a> StackCopy<'a> {
    pub fn header(serial: u32, tid: Tid, time_ns: u64, python_bytes: usize) -> [[u8; 8]; HEADER_WORDS] {
        [serial.into(), tid.0.into(), time_ns, python_bytes as u64].map(u64::to_ne_bytes)
    }

    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (words, rest) = message.split_at_checked(8 * (HEADER_WORDS + REGISTERS))?;
        let (header, registers) = words.as_chunks().0.split_first_chunk::<HEADER_WORDS>()?;
        let [serial, tid, time_ns, python_bytes] = header.map(u64::from_ne_bytes);
        let (python, stack) = rest.split_at_checked(python_bytes.try_into().ok()?)?;
        Some(Self { serial: serial as u32, tid: Tid(tid as u32), time_ns, registers, python, stack })
    }
}

//! Keeps what the instructions of x86-64 have shown about each address.

use std::sync::Arc;

use perftap_common::process::Pid;

use super::x86_64::{FrameSize, Inference};
use crate::runtime::QuickMap;

/// An entry keeps this much of the code at its address, to notice that a runtime has replaced it.
pub const SIGNATURE_BYTES: usize = 16;

#[derive(Default)]
pub struct Inferences {
    pub(super) entries: QuickMap<Key, Entry>,
    /// The instructions that have been followed, and not yet paid for.
    pub(super) debt: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    /// The number of a location in a module, which holds for every process.
    Location(u32),
    Generated(Pid, u64),
}

pub(super) struct Entry {
    pub(super) signature: [u8; SIGNATURE_BYTES],
    /// Whether the signature begins with a call.
    pub(super) has_call: bool,
    pub(super) has_searched: bool,
    pub(super) inference: Option<Arc<Inference>>,
    pub(super) frame_size: Option<FrameSize>,
}

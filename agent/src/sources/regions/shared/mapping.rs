//! Maps a region buffer into memory.

use std::sync::atomic::Ordering::Relaxed;

use super::buffer::{NO_AGENT, RegionBuffer};
use crate::runtime::mapping::{Mapped, Shareable};

pub type MappedBuffer = Mapped<RegionBuffer>;

// SAFETY: every field is atomic.
unsafe impl Shareable for RegionBuffer {}

impl MappedBuffer {
    /// Maps a buffer that is not shared, for a thread that has no agent.
    pub fn private() -> Option<Self> {
        let buffer = Self::anonymous()?;
        buffer.mode.store(NO_AGENT, Relaxed);
        Some(buffer)
    }
}

//! A region buffer that the agent has handed out, and the process that it went to.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use perftap_common::process::{ProcessId, Tid};

use crate::sources::regions::shared::buffer::NO_AGENT;
use crate::sources::regions::shared::mapping::MappedBuffer;
use crate::sources::regions::shared::protocol::BufferId;

/// Dropping this tells the buffer's thread to look for another agent.
pub struct RegisteredBuffer {
    pub id: BufferId,
    pub buffer: MappedBuffer,
    pub process: ProcessId,
}

impl RegisteredBuffer {
    /// Creates a buffer for `process`, and also returns the file to send to it.
    pub fn create(id: BufferId, process: ProcessId) -> nix::Result<(Self, OwnedFd)> {
        let (buffer, file) = MappedBuffer::create(&file_name(id))?;
        Ok((Self { id, buffer, process }, file))
    }

    /// Returns whether `tid` is a live thread of the buffer's process.
    pub fn has_thread(&self, tid: Tid) -> bool {
        std::fs::exists(format!("/proc/{}/task/{tid}", self.process.pid)).unwrap_or(false)
    }

    /// Returns whether the process no longer has the buffer mapped, because it has ended or called `exec`.
    pub fn is_abandoned(&self) -> bool {
        MappedBuffer::is_abandoned_by(self.process, self.buffer.address.load(Relaxed), &file_name(self.id))
    }
}

impl Drop for RegisteredBuffer {
    fn drop(&mut self) {
        self.buffer.mode.store(NO_AGENT, SeqCst);
    }
}

fn file_name(id: BufferId) -> String {
    format!("perftap-regions.{}.", id.0)
}

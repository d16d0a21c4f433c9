//! The *trace buffer*, which is the memory that one tracer shares with its agent.
//!
//! A *trace* is what a tracer records for one measurement, and has a number that its agent never uses again. The agent
//! asks for one in the buffer's header. The tracer answers there, and sends what it records through a ring of messages.
//! The agent trusts nothing that it reads here.

use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::control::futex;

/// The value of [`TraceBuffer::wanted`] while the agent wants no trace.
pub const NO_TRACE: u32 = 0;
/// The value of [`TraceBuffer::wanted`] once the tracer must look for another agent.
pub const RELEASED: u32 = u32::MAX;

pub const RING_BYTES: usize = 4 << 20;

/// The agent reads the blocked stacks of at most this many threads of a process.
const MAX_CALLERS: usize = 64;

/// A message begins with three 32-bit numbers: its kind, its trace, and the length of its payload.
const HEADER_BYTES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageKind {
    /// The payload is an encoded [`Definitions`](crate::recording::gpu_trace::Definitions).
    Definitions,
    /// The payload is an encoded [`Batch`](crate::recording::gpu_trace::Batch).
    Batch,
    /// The payload is a [`StackCopy`](super::stack_copy::StackCopy).
    Stack,
    /// The payload is a sentence for the recording. An empty one only shows that the tracer is not stuck.
    Caveat,
}

const KINDS: [MessageKind; 4] =
    [MessageKind::Definitions, MessageKind::Batch, MessageKind::Stack, MessageKind::Caveat];

/// The agent writes the fields down to `stop_ns`, and `consumed`. The tracer writes the others.
#[repr(C)]
pub struct TraceBuffer {
    /// The number of the trace that the agent wants.
    pub wanted: AtomicU32,
    /// The number of times that the agent has changed `wanted`.
    pub requests: AtomicU32,
    pub agent_pid: AtomicU32,
    /// This is 0 if the measurement takes no stacks.
    pub wants_stacks: AtomicU32,
    /// The number of measurements that the agent has made before this one.
    pub measurement: AtomicU32,
    /// The tracer sleeps on this word. Both sides add to it.
    pub wakeups: AtomicU32,
    /// The edges of the measurement on the monotonic clock. Each is `u64::MAX` until it has come.
    pub start_ns: AtomicU64,
    pub stop_ns: AtomicU64,
    /// The value of `requests` that the tracer has carried out.
    pub answered: AtomicU32,
    pub tracer_tid: AtomicU32,
    /// This is 1 once the tracer has sent all that it has, as its process ends.
    pub has_ended: AtomicU32,
    /// The address at which the tracer's process has mapped this buffer.
    pub address: AtomicU64,
    /// The threads that call the runtime. An unused entry is 0.
    pub callers: [AtomicU32; MAX_CALLERS],
    /// The numbers of bytes that have ever been written to the ring, and read from it.
    produced: AtomicU64,
    consumed: AtomicU64,
    ring: UnsafeCell<[u8; RING_BYTES]>,
}

const _: () = assert!(size_of::<TraceBuffer>() == 336 + RING_BYTES);

// SAFETY: the ring is only copied through raw pointers, and the two counts hand each byte from one side to the other.
unsafe impl Sync for TraceBuffer {}

impl TraceBuffer {
    /// Asks for a trace, or for none.
    pub fn request(&self, trace: u32) {
        self.wanted.store(trace, SeqCst);
        self.requests.fetch_add(1, SeqCst);
        self.wake_tracer();
    }

    pub fn has_answered(&self) -> bool {
        self.answered.load(SeqCst) == self.requests.load(SeqCst)
    }

    /// A signal handler may call this.
    pub fn wake_tracer(&self) {
        self.wakeups.fetch_add(1, SeqCst);
        futex::wake(self.wakeups.as_ptr().addr());
    }

    pub fn unread_bytes(&self) -> usize {
        self.produced.load(Acquire).wrapping_sub(self.consumed.load(Acquire)) as usize
    }

    /// Appends a message whose payload is all of `parts`. Returns false if there is no room.
    ///
    /// # Safety
    /// Each part must be readable, though it need not be initialized. No other thread may send meanwhile.
    pub unsafe fn send(&self, kind: MessageKind, trace: u32, parts: &[*const [u8]]) -> bool {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        if self.unread_bytes().saturating_add(HEADER_BYTES + length) > RING_BYTES {
            return false;
        }
        let header = [kind as u32, trace, length as u32].map(u32::to_ne_bytes);
        let mut position = self.produced.load(Relaxed);
        for part in [ptr::from_ref(header.as_flattened())].iter().chain(parts) {
            for (in_ring, offset, bytes) in self.pieces(position, part.len()) {
                // SAFETY: the caller vouches for the part, and the agent does not read this piece of the ring yet.
                unsafe { ptr::copy_nonoverlapping(part.cast::<u8>().add(offset), in_ring, bytes) };
            }
            position = position.wrapping_add(part.len() as u64);
        }
        self.produced.store(position, Release);
        true
    }

    /// Moves the payload of the next message to `payload`, and returns its kind and its trace. If the ring is damaged,
    /// this empties it.
    pub fn receive(&self, payload: &mut Vec<u8>) -> Option<(MessageKind, u32)> {
        let (position, end) = (self.consumed.load(Relaxed), self.produced.load(Acquire));
        let unread = end.wrapping_sub(position) as usize;
        if unread == 0 {
            return None;
        }
        let mut header = [[0; 4]; 3];
        self.copy_out(position, header.as_flattened_mut());
        let [kind, trace, length] = header.map(u32::from_ne_bytes);
        let size = HEADER_BYTES + length as usize;
        let Some(kind) = KINDS.get(kind as usize).filter(|_| size <= unread && unread <= RING_BYTES) else {
            self.consumed.store(end, Release);
            return None;
        };
        payload.resize(length as usize, 0);
        self.copy_out(position.wrapping_add(HEADER_BYTES as u64), payload);
        self.consumed.store(position.wrapping_add(size as u64), Release);
        Some((*kind, trace))
    }

    fn copy_out(&self, position: u64, to: &mut [u8]) {
        for (in_ring, offset, bytes) in self.pieces(position, to.len()) {
            // SAFETY: the piece lies within the ring and within `to`, and any bytes are valid.
            unsafe { ptr::copy_nonoverlapping(in_ring, to.as_mut_ptr().add(offset), bytes) };
        }
    }

    /// Splits a stretch of at most the ring's size at the ring's end. Each piece is its address in the ring, its
    /// offset in the stretch, and its length.
    fn pieces(&self, position: u64, length: usize) -> [(*mut u8, usize, usize); 2] {
        let (ring, start) = (self.ring.get().cast::<u8>(), position as usize % RING_BYTES);
        let first = length.min(RING_BYTES - start);
        [(ring.wrapping_add(start), 0, first), (ring, first, length - first)]
    }
}

#[cfg(test)]
mod tests {
    use std::alloc::{Layout, alloc_zeroed};

    use super::*;

    fn new_buffer() -> Box<TraceBuffer> {
        // SAFETY: the memory has the layout of the type, for which all zeros is valid.
        unsafe { Box::from_raw(alloc_zeroed(Layout::new::<TraceBuffer>()).cast()) }
    }

    fn send(buffer: &TraceBuffer, trace: u32, bytes: &[u8]) -> bool {
        let (first, second) = bytes.split_at(bytes.len() / 3);
        // SAFETY: the parts are slices, and the test has one thread.
        unsafe { buffer.send(MessageKind::Batch, trace, &[first, second]) }
    }

    #[test]
    fn messages_arrive_whole_across_the_end_of_the_ring_and_are_refused_when_it_is_full() {
        let (buffer, mut received) = (new_buffer(), Vec::new());
        let sent: Vec<u8> = (0..RING_BYTES / 2 - 77).map(|at| (at % 251) as u8).collect();
        for trace in 1..6 {
            assert!(
                send(&buffer, trace, &sent)
                    && send(&buffer, trace, &sent[9..])
                    && !send(&buffer, trace, &sent)
            );
            for expected in [&sent[..], &sent[9..]] {
                assert_eq!(buffer.receive(&mut received), Some((MessageKind::Batch, trace)));
                assert!(received == expected);
            }
            assert_eq!(buffer.receive(&mut received), None);
        }
    }

    #[test]
    fn a_damaged_ring_is_emptied() {
        for produced in [5, 14, u64::MAX] {
            let buffer = new_buffer();
            assert!(send(&buffer, 1, b"payload"));
            buffer.produced.store(produced, Relaxed);
            assert_eq!((buffer.receive(&mut Vec::new()), buffer.unread_bytes()), (None, 0));
        }
    }
}

//! Lends buffers to CUPTI, and takes the records out of those that it returns. It does both on any thread.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex, OnceLock};

use foldhash::HashMap;

use super::library::Cupti;
use super::records::{self, Record};
use crate::guard::{guarded, lock};
use crate::tracer::{DeviceWork, Names};

/// CUPTI returns a buffer only once all its work has ended. So a buffer should hold about one batch.
const MIN_BUFFER_BYTES: usize = 8 << 10;
const MAX_BUFFER_BYTES: usize = 1 << 20;
const BYTES_PER_WORK: usize = 256;

/// If the tracer's thread is stuck, no more than this is kept for it.
const MAX_WAITING_WORK: usize = 1 << 18;

/// The clock needs only a few of the records of calls.
const MAX_WAITING_CALLS: usize = 256;

pub static CUPTI: OnceLock<Cupti> = OnceLock::new();

static BUFFER_BYTES: AtomicUsize = AtomicUsize::new(MIN_BUFFER_BYTES);

/// The buffers that CUPTI has, by their addresses. This has a lock of its own, since launching threads need it.
static LENT: LazyLock<Mutex<HashMap<usize, Vec<u64>>>> = LazyLock::new(Mutex::default);
static RETURNED: LazyLock<Mutex<(Returned, Names)>> = LazyLock::new(Mutex::default);

/// The records that have come. Their times are on CUPTI's clock.
#[derive(Default)]
pub struct Returned {
    pub work: Vec<(DeviceWork, Range<u64>)>,
    pub calls: Vec<(u64, Range<u64>)>,
    /// Whether CUPTI has dropped records, or this library has.
    pub has_dropped: bool,
}

pub fn take_returned() -> Returned {
    let returned = std::mem::take(&mut lock(&RETURNED).0);
    let (needed, bytes) = (returned.work.len() * BYTES_PER_WORK, BUFFER_BYTES.load(Relaxed));
    BUFFER_BYTES.store(needed.max(bytes / 2).clamp(MIN_BUFFER_BYTES, MAX_BUFFER_BYTES), Relaxed);
    returned
}

pub fn lent_count() -> usize {
    lock(&LENT).len()
}

/// # Safety
/// Only CUPTI may call this.
pub unsafe extern "C" fn on_request(address: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    let lend = || {
        let mut buffer: Vec<u64> = Vec::new();
        buffer.try_reserve_exact(BUFFER_BYTES.load(Relaxed) / 8).ok()?;
        let lent = (buffer.as_mut_ptr().cast::<u8>(), 8 * buffer.capacity());
        lock(&LENT).insert(lent.0.addr(), buffer);
        Some(lent)
    };
    // Without a buffer CUPTI drops its records, and counts them.
    let (start, bytes) = guarded(lend).flatten().unwrap_or((std::ptr::null_mut(), 0));
    // SAFETY: CUPTI gives three writable pointers.
    unsafe { (*address, *size, *max_records) = (start, bytes, 0) };
}

/// # Safety
/// Only CUPTI may call this.
pub unsafe extern "C" fn on_return(
    context: *mut c_void,
    stream: u32,
    address: *mut u8,
    _: usize,
    used_bytes: usize,
) {
    guarded(|| {
        // A buffer that another profiler has lent is neither read nor freed.
        let _buffer = lock(&LENT).remove(&address.addr())?;
        let cupti = &CUPTI.get()?.functions;
        let (mut record, mut dropped) = (std::ptr::null(), 0);
        // SAFETY: the count is writable.
        unsafe { (cupti.cuptiActivityGetNumDroppedRecords)(context, stream, &raw mut dropped) };
        let (returned, names) = &mut *lock(&RETURNED);
        returned.has_dropped |= dropped > 0;
        let next = cupti.cuptiActivityGetNextRecord;
        // SAFETY: CUPTI has filled this much of the buffer, and steps from one of its records to the next.
        while used_bytes > 0 && unsafe { next(address, used_bytes, &raw mut record) } == 0 {
            // SAFETY: CUPTI has just found this record.
            match unsafe { records::read(record, names) } {
                Some(Record::Work { .. }) if returned.work.len() == MAX_WAITING_WORK => {
                    returned.has_dropped = true
                }
                Some(Record::Work { work, times }) => returned.work.push((work, times)),
                Some(Record::Call { id, times }) if returned.calls.len() < MAX_WAITING_CALLS => {
                    returned.calls.push((id, times))
                }
                _ => {}
            }
        }
        Some(())
    });
}

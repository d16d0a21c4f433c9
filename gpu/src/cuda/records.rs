//! Reads CUPTI's activity records. Each release appends fields, and those that are read here have kept their offsets
//! from CUDA 11.8 to 13.

use std::ffi::c_char;
use std::ops::Range;

use perftap_common::recording::gpu_trace::CopyKind;

use crate::loader;
use crate::tracer::{DeviceWork, Kind, Names, Progress};

/// The values of `CUpti_ActivityKind`. The other kind for kernels would run them one at a time.
const COPY: u32 = 1;
const FILL: u32 = 2;
const KERNEL: u32 = 10;
const PEER_COPY: u32 = 22;
pub const WORK_KINDS: [u32; 4] = [KERNEL, COPY, FILL, PEER_COPY];
pub const CALL_KINDS: [u32; 2] = [4, 5];

/// `CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE`.
const PAGEABLE: u8 = 1;

/// The times are on CUPTI's clock.
pub enum Record {
    /// The work's `progress` is not set yet.
    Work {
        work: DeviceWork,
        times: Range<u64>,
    },
    Call {
        id: u64,
        times: Range<u64>,
    },
}

/// # Safety
/// `record` must point to an activity record.
pub unsafe fn read(record: *const u8, names: &mut Names) -> Option<Record> {
    // SAFETY: every record begins with its kind, and each offset is that of a field of the records of that kind.
    unsafe {
        let byte = |offset: usize| record.add(offset).read();
        let word = |offset: usize| u64::from(record.add(offset).cast::<u32>().read_unaligned());
        let long = |offset: usize| record.add(offset).cast::<u64>().read_unaligned();
        let copy = |kind: CopyKind, is_pageable: bool, call: u64| DeviceWork {
            call,
            device: word(32),
            queue: word(40),
            kind: Kind::Copy { kind, is_pageable },
            bytes: long(8),
            progress: Progress::Untimed,
        };
        let work = match word(0) as u32 {
            KERNEL => {
                let name = loader::bytes(record.add(104).cast::<*const c_char>().read_unaligned());
                let kind = Kind::Kernel(names.intern(name));
                DeviceWork {
                    call: word(92),
                    device: word(40),
                    queue: word(48),
                    kind,
                    bytes: 0,
                    progress: Progress::Untimed,
                }
            }
            COPY => copy(copy_kind(byte(4)), byte(5) == PAGEABLE || byte(6) == PAGEABLE, word(44)),
            FILL => copy(CopyKind::Fill, false, word(44)),
            PEER_COPY => copy(CopyKind::PeerToPeer, false, word(60)),
            kind if CALL_KINDS.contains(&kind) => {
                return Some(Record::Call { id: word(32), times: long(8)..long(16) });
            }
            _ => return None,
        };
        Some(Record::Work { work, times: long(16)..long(24) })
    }
}

/// Takes a `CUpti_ActivityMemcpyKind`, in which an array is a kind of device memory.
fn copy_kind(kind: u8) -> CopyKind {
    match kind {
        1 | 3 => CopyKind::HostToDevice,
        2 | 4 => CopyKind::DeviceToHost,
        5..=8 => CopyKind::DeviceToDevice,
        9 => CopyKind::HostToHost,
        10 => CopyKind::PeerToPeer,
        _ => CopyKind::Other,
    }
}

//! What a vendor's back end provides to its tracer. The tracer's own thread calls it, unless a method says otherwise.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;
use perftap_common::recording::gpu_trace::{CopyKind, Device};

/// A longer name is cut.
const MAX_NAME_BYTES: usize = 4096;
/// A set of names is emptied when it has this many.
const MAX_NAMES: usize = 8192;

/// Returns when the call with an id began and ended, if that is known.
pub type LaunchTimes<'a> = &'a dyn Fn(u64) -> Option<Range<u64>>;

pub trait Backend: Send {
    /// Begins to collect. The error is a sentence for the recording, with the cause and the remedy.
    fn start(&mut self, measurement: u32) -> Result<(), String>;

    /// Adds what the devices have finished. With `is_last`, it also adds what they have not.
    fn collect(&mut self, collected: &mut Collected, launches: LaunchTimes<'_>, is_last: bool);

    /// Says that the window has ended. Work that was launched in it is still collected.
    fn drain(&mut self) {}

    /// Whether some work is still to come, other than for the launches that the tracer knows to be waiting.
    fn has_pending_work(&self) -> bool;

    /// Leaves the runtime as it was before the start, as far as that is safe.
    fn stop(&mut self);

    /// This is called a few times a second between traces.
    fn tend(&mut self) {}

    /// Whether work may be running that this trace will have no record of.
    fn may_have_earlier_work(&self) -> bool;

    /// Whether a launch can go without a record for good.
    fn may_lose_records(&self) -> bool;

    /// Returns the keys of the devices that the process uses, as far as that is known before they have work.
    fn devices_in_use(&mut self) -> Vec<u64>;

    fn describe_device(&mut self, key: u64) -> Device;
}

#[derive(Default)]
pub struct Collected {
    pub work: Vec<DeviceWork>,
    pub counters: Vec<CounterReading>,
    pub caveats: Vec<String>,
    /// The name of the vendor's library, if records have been dropped.
    pub dropped_by: Option<&'static str>,
}

#[derive(Clone)]
pub struct DeviceWork {
    /// The id of the call that has launched it.
    pub call: u64,
    /// The back end's own keys.
    pub device: u64,
    pub queue: u64,
    pub kind: Kind,
    pub bytes: u64,
    pub progress: Progress,
}

#[derive(Clone)]
pub enum Kind {
    Kernel(Arc<str>),
    Copy { kind: CopyKind, is_pageable: bool },
}

impl Kind {
    pub fn copy(kind: CopyKind) -> Self {
        Self::Copy { kind, is_pageable: false }
    }
}

/// The times are on the monotonic clock.
#[derive(Clone, Copy)]
pub enum Progress {
    Done {
        start_ns: u64,
        end_ns: u64,
    },
    /// The work has begun, no earlier than this, and has not ended.
    Running {
        after_ns: u64,
    },
    /// The work has not begun, or has failed.
    NotRun,
    /// The vendor has given no times.
    Untimed,
}

/// One of the GPU's counters in one call of a kernel.
pub struct CounterReading {
    pub kernel: Arc<str>,
    pub counter: Arc<str>,
    pub end_ns: u64,
    pub value: f64,
}

/// Gives equal names one allocation.
#[derive(Default)]
pub struct Names(HashSet<Arc<str>>);

impl Names {
    pub fn intern(&mut self, name: &[u8]) -> Arc<str> {
        let name = &name[..name.len().min(MAX_NAME_BYTES)];
        if let Some(known) = str::from_utf8(name).ok().and_then(|name| self.0.get(name)) {
            return Arc::clone(known);
        }
        if self.0.len() == MAX_NAMES {
            self.0.clear();
        }
        let name: Arc<str> = String::from_utf8_lossy(name).into();
        self.0.insert(Arc::clone(&name));
        name
    }
}

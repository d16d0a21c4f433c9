//! The GPUs of a window, and their host's side in a diff, in the JSON.

use std::cmp::Reverse;

use perftap_common::process::Pid;
use serde::Serialize;

use super::by_name::ByName;
use crate::analysis::diff::gpu::{GpuDiff, TimeChange};
use crate::analysis::gpu::outlier;
use crate::analysis::gpu::places::{self, Place, PlaceTime};
use crate::analysis::{FrameView, Gpu, GpuFigures, KernelTotal, Window};

/// A device or a kernel lists no more places than this.
const MAX_PLACES: usize = 20;

#[derive(Serialize)]
pub struct GpuJson<'a> {
    devices: Vec<DeviceJson<'a>>,
    /// The device that differs from the others, if one does.
    outlier: Option<OutlierJson>,
    kernels: Vec<KernelJson<'a>>,
    copies: Vec<CopyJson>,
    calls: Vec<CallJson<'a>>,
    waits: Vec<WaitJson<'a>>,
    /// The number of calls whose stacks were sampled.
    sampled_calls: u64,
}

#[derive(Serialize)]
struct DeviceJson<'a> {
    name: &'a str,
    index: usize,
    host: &'a str,
    api: &'a str,
    pci_address: Option<String>,
    pids: &'a [Pid],
    ranks: &'a [u32],
    compute_ns: u64,
    communication_ns: u64,
    copy_ns: u64,
    idle_ns: u64,
    unseen_ns: u64,
    overlapped_communication_ns: u64,
    queued_ns: u64,
    idle_in: Vec<IdleJson<'a>>,
}

#[derive(Serialize)]
struct OutlierJson {
    /// An index into `devices`.
    device: usize,
    kind: &'static str,
    share: f64,
    median: f64,
}

/// The job's own code that some time belongs to.
#[derive(Serialize)]
struct PlaceJson<'a> {
    function: &'a str,
    file: Option<&'a str>,
    line: Option<u32>,
    time_ns: u64,
    /// The names in the stack that has most of the time, innermost first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stack: Vec<&'a str>,
}

#[derive(Serialize)]
struct IdleJson<'a> {
    #[serde(flatten)]
    place: PlaceJson<'a>,
    blocked: bool,
    call: Option<&'a str>,
    region: Option<&'a str>,
}

#[derive(Serialize)]
struct KernelJson<'a> {
    name: &'a str,
    calls: u64,
    time_ns: u64,
    communication: bool,
    regions: Vec<RegionTimeJson<'a>>,
    launched_from: Vec<LaunchJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    counters: Option<ByName<KernelCounterJson>>,
}

#[derive(Serialize)]
struct RegionTimeJson<'a> {
    path: &'a str,
    time_ns: u64,
}

#[derive(Serialize)]
struct LaunchJson<'a> {
    #[serde(flatten)]
    place: PlaceJson<'a>,
    operator: Option<String>,
}

#[derive(Serialize)]
struct KernelCounterJson {
    calls: u64,
    sum: f64,
}

#[derive(Serialize)]
struct CopyJson {
    kind: &'static str,
    calls: u64,
    bytes: u64,
    time_ns: u64,
    pageable_bytes: u64,
}

#[derive(Serialize)]
struct CallJson<'a> {
    name: &'a str,
    calls: u64,
    time_ns: u64,
}

#[derive(Serialize)]
struct WaitJson<'a> {
    #[serde(flatten)]
    place: PlaceJson<'a>,
    call: Option<&'a str>,
    region: Option<&'a str>,
    calls: u64,
    bytes: u64,
}

/// Makes the JSON of one window's traces.
struct Builder<'a> {
    gpu: &'a Gpu,
    max_places: usize,
    has_stacks: bool,
}

impl<'a> GpuJson<'a> {
    /// With `max_rows`, no list but that of the devices is longer than that, and there are no stacks.
    pub fn of(window: &'a Window, max_rows: Option<usize>) -> Option<Self> {
        let gpu = window.gpu.as_ref()?;
        let (sums, has_stacks, max_rows) = (&gpu.sums, max_rows.is_none(), max_rows.unwrap_or(usize::MAX));
        let builder = Builder { gpu, max_places: max_rows.min(MAX_PLACES), has_stacks };
        let copies = sums.copies.iter().map(|copy| CopyJson {
            kind: copy.kind.name(),
            calls: copy.calls,
            bytes: copy.bytes,
            time_ns: copy.time_ns,
            pageable_bytes: copy.pageable_bytes,
        });
        let calls = sums.calls.iter().map(|call| CallJson {
            name: &call.name,
            calls: call.calls,
            time_ns: call.time_ns,
        });
        let waits = places::waits(gpu).into_iter().map(|wait| WaitJson {
            place: builder.place(&wait),
            call: wait.place.call,
            region: wait.place.region,
            calls: wait.calls,
            bytes: wait.bytes,
        });
        Some(Self {
            devices: (0..sums.devices.len()).map(|index| builder.device(index)).collect(),
            outlier: outlier::find(&sums.devices).map(|outlier::Outlier { device, kind, share, median }| {
                OutlierJson { device, kind, share, median }
            }),
            kernels: sums.kernels.iter().take(max_rows).map(|kernel| builder.kernel(kernel)).collect(),
            copies: copies.collect(),
            calls: calls.take(max_rows).collect(),
            waits: waits.take(max_rows).collect(),
            sampled_calls: sums.sampled_calls,
        })
    }
}

impl<'a> Builder<'a> {
    fn place(&self, sum: &PlaceTime<'a>) -> PlaceJson<'a> {
        let FrameView { name: function, file, line, .. } = sum.place.caller;
        let frames =
            if self.has_stacks { self.gpu.launches.tables.views(sum.stack.node) } else { Vec::new() };
        PlaceJson {
            function,
            file,
            line,
            time_ns: sum.time_ns,
            stack: frames.iter().map(|frame| frame.name).collect(),
        }
    }

    fn device(&self, index: usize) -> DeviceJson<'a> {
        let traced = &self.gpu.sums.devices[index];
        let idle_in = places::idle(self.gpu, std::slice::from_ref(traced)).into_iter().map(|sum| IdleJson {
            place: self.place(&sum),
            blocked: sum.place.is_blocked,
            call: sum.place.call,
            region: sum.place.region,
        });
        DeviceJson {
            name: &traced.device.name,
            index: self.gpu.numbers[index],
            host: &traced.host,
            api: &traced.device.api,
            pci_address: traced.device.address.map(|address| address.to_string()),
            pids: &traced.pids,
            ranks: &traced.ranks,
            compute_ns: traced.time.compute_ns,
            communication_ns: traced.time.communication_ns,
            copy_ns: traced.time.copy_ns,
            idle_ns: traced.time.idle_ns,
            unseen_ns: traced.time.unseen_ns,
            overlapped_communication_ns: traced.time.overlapped_communication_ns,
            queued_ns: traced.queued_ns,
            idle_in: idle_in.take(self.max_places).collect(),
        }
    }

    fn kernel(&self, kernel: &'a KernelTotal) -> KernelJson<'a> {
        let in_regions = kernel.time_by_region.iter();
        let mut regions: Vec<_> = in_regions
            .filter_map(|(path, time_ns)| Some(RegionTimeJson { path: path.as_deref()?, time_ns: *time_ns }))
            .collect();
        regions.sort_by_key(|region| Reverse(region.time_ns));
        regions.truncate(self.max_places);
        let launches = places::launches(self.gpu, kernel).into_iter().take(self.max_places);
        let counters = kernel
            .counters
            .iter()
            .map(|(name, &(calls, sum))| (name.clone(), KernelCounterJson { calls, sum }));
        KernelJson {
            name: &kernel.name,
            calls: kernel.calls,
            time_ns: kernel.time_ns,
            communication: kernel.is_communication,
            regions,
            launched_from: launches
                .map(|sum| LaunchJson { place: self.place(&sum), operator: sum.place.operator })
                .collect(),
            counters: (!kernel.counters.is_empty()).then(|| counters.collect()),
        }
    }
}

/// The figures of one whole GPU. One that was not measured is null.
#[derive(Serialize)]
pub struct GpuFiguresJson<'a> {
    name: &'a str,
    index: usize,
    host: &'a str,
    pci_address: String,
    busy_ns: Option<u64>,
    memory_bytes: Option<u64>,
    millijoules: Option<u64>,
    throttled_ns: Option<u64>,
}

impl<'a> GpuFiguresJson<'a> {
    pub fn of(figures: &'a GpuFigures) -> Self {
        let [busy_ns, memory_bytes, millijoules, throttled_ns] = figures.values();
        let GpuFigures { host, number, gpu, .. } = figures;
        Self {
            name: &gpu.name,
            index: *number,
            host,
            pci_address: gpu.address.to_string(),
            busy_ns,
            memory_bytes,
            millijoules,
            throttled_ns,
        }
    }
}

/// How the host's side of the GPU's work differs between two windows. The largest change of each list comes first.
#[derive(Serialize)]
pub struct GpuHostChangesJson<'a> {
    idle_in: Vec<TimeChangeJson<'a>>,
    calls: Vec<TimeChangeJson<'a>>,
    waits: Vec<TimeChangeJson<'a>>,
}

#[derive(Serialize)]
struct TimeChangeJson<'a> {
    /// This is null for the idle time in which work was launched, but had not begun.
    function: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    call: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    region: Option<&'a str>,
    /// Idle time has no calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    calls_a: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    calls_b: Option<u64>,
    time_ns_a: u64,
    time_ns_b: u64,
    share_a: f64,
    share_b: f64,
}

impl<'a> GpuHostChangesJson<'a> {
    pub fn of(diff: &GpuDiff<'a>) -> Self {
        let of_cause = |change: &TimeChange<Option<Place<'a>>>| TimeChangeJson {
            calls_a: None,
            calls_b: None,
            ..TimeChangeJson::of(change, change.subject.as_ref())
        };
        let of_call = |change: &TimeChange<&'a str>| TimeChangeJson {
            function: Some(change.subject),
            ..TimeChangeJson::of(change, None)
        };
        Self {
            idle_in: diff.idle_causes.iter().map(of_cause).collect(),
            calls: diff.calls.iter().map(of_call).collect(),
            waits: diff
                .waits
                .iter()
                .map(|change| TimeChangeJson::of(change, Some(&change.subject)))
                .collect(),
        }
    }
}

impl<'a> TimeChangeJson<'a> {
    fn of<Subject>(change: &TimeChange<Subject>, place: Option<&Place<'a>>) -> Self {
        Self {
            function: place.map(|place| place.caller.name),
            call: place.and_then(|place| place.call),
            region: place.and_then(|place| place.region),
            calls_a: Some(change.calls[0]),
            calls_b: Some(change.calls[1]),
            time_ns_a: change.time_ns[0],
            time_ns_b: change.time_ns[1],
            share_a: change.shares[0],
            share_b: change.shares[1],
        }
    }
}

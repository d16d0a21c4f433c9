//! Sums the kernels, the copies, the calls and the waits that the filter selects.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use perftap_common::recording::frame::{Location, Mark};
use perftap_common::recording::gpu_trace::{Batch, CallSample, CallSite, CopyKind, Work, WorkKind};

use super::device::Class;
use super::file::{Trace, TracedFile};
use super::stacks::{SampledGroup, share_out};
use super::sums::{CallTotal, CopyTotal, GpuSums, KernelTotal, RegionPath, TimedWork, WaitTotal};
use crate::recording::filter::Filter;
use crate::recording::sums::{Amount, StackInSlice, TIME_SLICES, ThreadStack};
use crate::recording::symbols::demangle::demangle;
use crate::recording::tables::{IndexSet, TableInterner, intern};

/// A kernel with one of these in its name, in any case, moves data between devices.
const COMMUNICATION: [&str; 6] = ["nccl", "rccl", "msccl", "nvshmem", "rocshmem", "cross_device_reduce"];

/// The sums over all traces so far.
#[derive(Default)]
pub struct Totals {
    keeps_time_slices: bool,
    unknown_thread: u32,
    /// The demangled names, since every rank has the same ones.
    names: HashMap<String, Arc<str>>,
    kernels: HashMap<Arc<str>, KernelTotal>,
    copies: BTreeMap<CopyKind, CopyTotal>,
    calls: BTreeMap<String, CallTotal>,
    waits: Vec<WaitTotal>,
    launches: BTreeMap<ThreadStack, Amount>,
    launches_by_slice: HashMap<StackInSlice, u64>,
    sampled_calls: u64,
}

impl Totals {
    pub fn new(keeps_time_slices: bool, unknown_thread: u32) -> Self {
        Self { keeps_time_slices, unknown_thread, ..Self::default() }
    }

    fn kernel(&mut self, mangled: &str) -> &mut KernelTotal {
        let demangled = || demangle(mangled).map_or_else(|| mangled.into(), Into::into);
        let name = self.names.entry(mangled.into()).or_insert_with(demangled);
        self.kernels.entry(Arc::clone(name)).or_insert_with(|| {
            let lower_case = name.to_lowercase();
            let is_communication = COMMUNICATION.iter().any(|part| lower_case.contains(part));
            KernelTotal { name: Arc::clone(name), is_communication, ..KernelTotal::default() }
        })
    }

    pub fn finish(self, sums: &mut GpuSums) {
        sums.kernels = self.kernels.into_values().filter(|kernel| kernel.calls > 0).collect();
        sums.kernels.sort_by_key(|kernel| (Reverse(kernel.time_ns), Arc::clone(&kernel.name)));
        sums.copies = self.copies.into_values().collect();
        sums.copies.sort_by_key(|copy| Reverse(copy.time_ns));
        sums.calls = self.calls.into_values().collect();
        sums.calls.sort_by_key(|call| Reverse(call.time_ns));
        sums.waits = self.waits;
        sums.waits.sort_by_key(|wait| Reverse(wait.time_ns));
        sums.launches = self.launches.into_iter().collect();
        sums.launches_by_slice = self.launches_by_slice.into_iter().collect();
        sums.sampled_calls = self.sampled_calls;
    }
}

/// A runtime's function and a region, as numbers of a trace's names. Stacks are sampled in each such place apart.
type Place = (u32, Option<u32>);

/// The work of one kind from one place.
struct WorkGroup {
    kind: WorkKind,
    name: Arc<str>,
    class: Class,
    region: RegionPath,
    sampled: SampledGroup,
    time_by_slice: [u64; TIME_SLICES],
}

/// The sums of one trace, which [`TraceTotals::finish`] adds to the window's.
pub struct TraceTotals<'a> {
    totals: &'a mut Totals,
    tables: &'a mut TableInterner,
    file: &'a TracedFile,
    trace: &'a Trace,
    /// For each call site, whether the filter selects it.
    selected_calls: Vec<bool>,
    /// For each work site, its group and whether the filter selects it.
    work_sites: Vec<(usize, bool)>,
    groups: Vec<WorkGroup>,
    waits: BTreeMap<Place, SampledGroup>,
    samples: HashMap<u32, CallSample>,
}

impl<'a> TraceTotals<'a> {
    pub fn new(
        totals: &'a mut Totals,
        tables: &'a mut TableInterner,
        file: &'a TracedFile,
        trace: &'a Trace,
        filter: &Filter,
    ) -> Self {
        let name_of = |number: u32| &*trace.tables.names[number as usize];
        let is_selected = |site: &CallSite| {
            file.selected.as_ref().is_none_or(|(tids, _)| tids.contains(&site.tid))
                && filter.selects_path(site.region.map(name_of))
        };
        let selected_calls: Vec<bool> = trace.tables.call_sites.iter().map(is_selected).collect();
        let is_process_selected = file.selected.as_ref().is_none_or(|(_, pids)| pids.contains(&trace.pid));
        let selects_unknown_launch =
            is_process_selected && filter.thread.is_none() && filter.region.is_none();

        let (mut keys, mut groups, mut work_sites) = (IndexSet::default(), Vec::new(), Vec::new());
        for site in &trace.tables.work_sites {
            let call = site.call.map(|call| trace.tables.call_sites[call as usize]);
            let group = intern(&mut keys, (site.kind, call.map(|call| (call.name, call.region)))) as usize;
            if group == groups.len() {
                let (name, class) = match site.kind {
                    WorkKind::Copy { kind, .. } => (format!("[{} copy]", kind.name()).into(), Class::Copy),
                    WorkKind::Kernel { name } => {
                        let kernel = totals.kernel(name_of(name));
                        (
                            Arc::clone(&kernel.name),
                            if kernel.is_communication { Class::Communication } else { Class::Compute },
                        )
                    }
                };
                let region = call.and_then(|call| call.region).map(|region| name_of(region).into());
                groups.push(WorkGroup {
                    kind: site.kind,
                    name,
                    class,
                    region,
                    sampled: SampledGroup::default(),
                    time_by_slice: [0; TIME_SLICES],
                });
            }
            work_sites.push((
                group,
                site.call.map_or(selects_unknown_launch, |call| selected_calls[call as usize]),
            ));
        }
        Self {
            totals,
            tables,
            file,
            trace,
            selected_calls,
            work_sites,
            groups,
            waits: BTreeMap::new(),
            samples: HashMap::default(),
        }
    }

    fn name(&self, number: u32) -> &'a str {
        &self.trace.tables.names[number as usize]
    }

    /// Returns the call site, if the filter selects it.
    fn selected_call(&self, site: u32) -> Option<CallSite> {
        self.selected_calls[site as usize].then(|| self.trace.tables.call_sites[site as usize])
    }

    fn stack_of(&self, serial: u32) -> Option<ThreadStack> {
        Some(self.tables.without_tracer(*self.trace.stacks.get(&serial)?))
    }

    /// This must come before the batch's work, which refers to its samples.
    pub fn add_calls(&mut self, batch: &Batch) {
        for total in &batch.calls {
            let Some(site) = self.selected_call(total.site) else { continue };
            let name = self.name(site.name);
            let call = self
                .totals
                .calls
                .entry(name.into())
                .or_insert_with(|| CallTotal { name: name.into(), ..CallTotal::default() });
            (call.calls, call.time_ns) =
                (call.calls.saturating_add(total.calls), call.time_ns.saturating_add(total.time_ns));
            if site.is_wait {
                self.waits.entry((site.name, site.region)).or_default().add([
                    total.calls,
                    total.time_ns,
                    total.bytes,
                ]);
            }
        }
        for sample in &batch.samples {
            let (Some(site), Some(stack)) = (self.selected_call(sample.site), self.stack_of(sample.serial))
            else {
                continue;
            };
            self.totals.sampled_calls += 1;
            self.samples.insert(sample.serial, *sample);
            if site.is_wait {
                self.waits.entry((site.name, site.region)).or_default().add_sample(
                    stack,
                    sample.scale,
                    [1, sample.length_ns, 0],
                );
            }
        }
        for total in batch.counters.iter().filter(|total| total.sum.is_finite()) {
            if self.file.selected.as_ref().is_none_or(|(_, pids)| pids.contains(&self.trace.pid)) {
                let (kernel, counter) = (self.name(total.kernel), self.name(total.counter));
                let (calls, sum) = self.totals.kernel(kernel).counters.entry(counter.into()).or_default();
                (*calls, *sum) = (calls.saturating_add(total.calls), *sum + total.sum);
            }
        }
    }

    pub fn class(&self, work_site: usize) -> Class {
        self.groups[self.work_sites[work_site].0].class
    }

    /// Adds the part of some work that is in the window. Returns its entry for a timeline, if it needs one.
    pub fn add_work(
        &mut self,
        work: &Work,
        part_ns: &Range<u64>,
        serial: Option<&u32>,
        keeps_timeline: bool,
    ) -> Option<TimedWork> {
        let (index, is_selected) = self.work_sites[work.site as usize];
        if !is_selected {
            return None;
        }
        let length_ns = part_ns.end - part_ns.start;
        let bytes = if length_ns < work.length_ns {
            (work.bytes as f64 * length_ns as f64 / work.length_ns as f64) as u64
        } else {
            work.bytes
        };
        if let Some(sample) = serial.and_then(|serial| self.samples.get(serial)).copied()
            && let Some(stack) = self.stack_of(sample.serial)
        {
            self.groups[index].sampled.add_sample(stack, sample.scale, [1, length_ns, bytes]);
            let site = self.trace.tables.call_sites[sample.site as usize];
            if let Some(waits) = self.waits.get_mut(&(site.name, site.region)).filter(|_| site.is_wait) {
                waits.add_sample(stack, sample.scale, [0, 0, bytes]);
            }
        }
        let (group, window_ns) = (&mut self.groups[index], &self.file.window_ns);
        group.sampled.add([1, length_ns, bytes]);
        let after_ns = part_ns.start - window_ns.start;
        let in_slice = &mut group.time_by_slice
            [(after_ns / ((window_ns.end - window_ns.start) / TIME_SLICES as u64 + 1)) as usize];
        *in_slice = in_slice.saturating_add(length_ns);
        keeps_timeline.then(|| TimedWork {
            start_unix_ns: self.file.start_unix_ns.saturating_add(after_ns),
            length_ns,
            name: Arc::clone(&group.name),
            region: group.region.clone(),
            bytes,
        })
    }

    pub fn finish(mut self) {
        let main_thread =
            self.file.threads[&self.trace.pid.main_thread()].name.unwrap_or(self.totals.unknown_thread);
        for group in std::mem::take(&mut self.groups).into_iter().filter(|group| group.sampled.totals[0] > 0)
        {
            let by_stack = group.sampled.divide(|| self.tables.placeholder(Mark::NotSampled, main_thread));
            self.add_group(&group, &by_stack);
        }
        for ((function, region), group) in std::mem::take(&mut self.waits) {
            for (stack, [calls, time_ns, bytes]) in
                group.divide(|| self.tables.placeholder(Mark::NotSampled, main_thread))
            {
                let (function, region) =
                    (self.name(function).into(), region.map(|region| self.name(region).into()));
                self.totals.waits.push(WaitTotal { function, region, stack, calls, time_ns, bytes });
            }
        }
    }

    fn add_group(&mut self, group: &WorkGroup, by_stack: &[(ThreadStack, [u64; 3])]) {
        let [calls, time_ns, bytes] = group.sampled.totals;
        let add = |total: &mut u64, amount: u64| *total = total.saturating_add(amount);
        match group.kind {
            WorkKind::Kernel { name } => {
                let kernel = self.totals.kernel(self.name(name));
                add(&mut kernel.calls, calls);
                add(&mut kernel.time_ns, time_ns);
                add(kernel.time_by_region.entry(group.region.clone()).or_default(), time_ns);
                for (stack, [_, time_ns, _]) in by_stack {
                    add(kernel.time_by_stack.entry(*stack).or_default(), *time_ns);
                }
            }
            WorkKind::Copy { kind, is_pageable } => {
                let copy = self.totals.copies.entry(kind).or_insert(CopyTotal {
                    kind,
                    calls: 0,
                    bytes: 0,
                    pageable_bytes: 0,
                    time_ns: 0,
                });
                add(&mut copy.calls, calls);
                add(&mut copy.time_ns, time_ns);
                add(&mut copy.bytes, bytes);
                add(&mut copy.pageable_bytes, if is_pageable { bytes } else { 0 });
            }
        }
        for &(stack, [calls, time_ns, _]) in by_stack {
            let stack = self.tables.on_top_of(stack, Location::GpuWork(group.name.to_string()));
            *self.totals.launches.entry(stack).or_default() += Amount { samples: calls, weight: time_ns };
            if self.totals.keeps_time_slices {
                let shares = share_out(time_ns, &group.time_by_slice.map(|time_ns| time_ns as f64));
                for (slice, share_ns) in (0..).zip(shares.unwrap_or_default()) {
                    let key = StackInSlice { node: stack.node, slice, is_waiting_helper: false };
                    add(self.totals.launches_by_slice.entry(key).or_default(), share_ns);
                }
            }
        }
    }
}

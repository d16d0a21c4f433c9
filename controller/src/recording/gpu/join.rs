//! Adds the GPU sums of several windows together.

use std::cmp::Reverse;
use std::sync::Arc;

use super::sums::{DeviceTime, GpuSums, KernelTotal, TracedDevice};
use crate::support::sum::add_to;

impl GpuSums {
    /// Adds another window's sums, whose stacks are in the same call tree. [`Self::joined`] must follow the last.
    pub fn add(&mut self, other: Self) {
        let device_key = |traced: &TracedDevice| {
            (traced.host.clone(), traced.device.address, traced.device.identity.clone())
        };
        join(&mut self.devices, other.devices, device_key, add_device);
        join(&mut self.kernels, other.kernels, |kernel| Arc::clone(&kernel.name), add_kernel);
        join(
            &mut self.copies,
            other.copies,
            |copy| copy.kind,
            |sum, copy| {
                add_to(&mut sum.calls, copy.calls);
                add_to(&mut sum.bytes, copy.bytes);
                add_to(&mut sum.pageable_bytes, copy.pageable_bytes);
                add_to(&mut sum.time_ns, copy.time_ns);
            },
        );
        join(
            &mut self.calls,
            other.calls,
            |call| call.name.clone(),
            |sum, call| {
                add_to(&mut sum.calls, call.calls);
                add_to(&mut sum.time_ns, call.time_ns);
            },
        );
        join(
            &mut self.waits,
            other.waits,
            |wait| (wait.stack, wait.function.clone(), wait.region.clone()),
            |sum, wait| {
                add_to(&mut sum.calls, wait.calls);
                add_to(&mut sum.time_ns, wait.time_ns);
                add_to(&mut sum.bytes, wait.bytes);
            },
        );
        join(&mut self.launches, other.launches, |(stack, _)| *stack, |sum, (_, amount)| sum.1 += amount);
        self.launches_by_slice.extend(other.launches_by_slice);
        add_to(&mut self.sampled_calls, other.sampled_calls);
        join(&mut self.warnings, other.warnings, String::clone, |_, _| {});
    }

    /// Puts the longest of each list first again.
    pub fn joined(mut self) -> Self {
        self.kernels.sort_by_key(|kernel| Reverse(kernel.time_ns));
        self.copies.sort_by_key(|copy| Reverse(copy.time_ns));
        self.calls.sort_by_key(|call| Reverse(call.time_ns));
        self.waits.sort_by_key(|wait| Reverse(wait.time_ns));
        self
    }
}

/// Adds each new entry to the one that has its key, and keeps `sums` sorted by key.
fn join<T, K: Ord>(sums: &mut Vec<T>, new: Vec<T>, key_of: impl Fn(&T) -> K, add: impl Fn(&mut T, T)) {
    for entry in new {
        match sums.binary_search_by_key(&key_of(&entry), &key_of) {
            Ok(index) => add(&mut sums[index], entry),
            Err(index) => sums.insert(index, entry),
        }
    }
}

fn add_device(sum: &mut TracedDevice, device: TracedDevice) {
    join(&mut sum.pids, device.pids, |pid| *pid, |_, _| {});
    join(&mut sum.ranks, device.ranks, |rank| *rank, |_, _| {});
    let DeviceTime { compute_ns, communication_ns, copy_ns, unseen_ns, idle_ns, overlapped_communication_ns } =
        device.time;
    add_to(&mut sum.time.compute_ns, compute_ns);
    add_to(&mut sum.time.communication_ns, communication_ns);
    add_to(&mut sum.time.copy_ns, copy_ns);
    add_to(&mut sum.time.unseen_ns, unseen_ns);
    add_to(&mut sum.time.idle_ns, idle_ns);
    add_to(&mut sum.time.overlapped_communication_ns, overlapped_communication_ns);
    add_to(&mut sum.queued_ns, device.queued_ns);
    join(
        &mut sum.idle_in,
        device.idle_in,
        |(stack, region, _)| (*stack, region.clone()),
        |sum, (_, _, time_ns)| {
            add_to(&mut sum.2, time_ns);
        },
    );
}

fn add_kernel(sum: &mut KernelTotal, kernel: KernelTotal) {
    add_to(&mut sum.calls, kernel.calls);
    add_to(&mut sum.time_ns, kernel.time_ns);
    for (region, time_ns) in kernel.time_by_region {
        add_to(sum.time_by_region.entry(region).or_default(), time_ns);
    }
    for (stack, time_ns) in kernel.time_by_stack {
        add_to(sum.time_by_stack.entry(stack).or_default(), time_ns);
    }
    for (name, (calls, total)) in kernel.counters {
        let counter = sum.counters.entry(name).or_default();
        *counter = (counter.0.saturating_add(calls), counter.1 + total);
    }
}

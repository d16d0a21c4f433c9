//! Shows a window by wall time, for `--wall`: its samples and its waits together, weighted by nanoseconds.

use std::collections::HashMap;

use super::model::{Profile, SymbolizedLocation, ThreadRole, TimeKind, TimeView, Window, WindowSampling};
use super::waiting::site::Site;
use crate::recording::filter::WallThreads;
use crate::support::units::time;

/// Without samples of a clock, this much of a wait counts as one sample.
const DEFAULT_NS_PER_SAMPLE: u64 = 1_000_000;

/// Makes `wall` the window's profile. A wait then counts as the samples that its time would have had on a CPU.
pub fn apply(window: &mut Window, mut wall: Profile, threads: WallThreads) {
    let ns_per_sample = window.sampled().and_then(WindowSampling::cpu_ns_per_sample);
    let tables = &*wall.tables;
    let mut idleness = HashMap::new();
    let mut is_idle = |node: u32| {
        threads == WallThreads::NotIdle
            && *idleness.entry(node).or_insert_with(|| Site::of(&tables.views(node)).is_idle)
    };
    let (mut idle_ns, mut python_ns) = (0_u64, 0_u64);
    wall.stacks.retain_mut(|(stack, amount)| {
        if stack.is_waiting && stack.role == ThreadRole::Helper && is_idle(stack.node) {
            idle_ns = idle_ns.saturating_add(amount.weight);
            return false;
        }
        amount.samples = (amount.weight as f64 / ns_per_sample.unwrap_or(DEFAULT_NS_PER_SAMPLE).max(1) as f64)
            .round()
            .max(1.0) as u64;
        if tables.locations_of(stack.node).any(SymbolizedLocation::is_python) {
            python_ns = python_ns.saturating_add(amount.weight);
        }
        true
    });
    window.edit_weighted_stacks(|stack| !(stack.is_waiting_helper && is_idle(stack.node)));
    window.is_python_job |= python_ns > wall.weight() / 2;
    let samples = std::mem::replace(&mut window.profile, wall);
    window.time_view = Some(TimeView { kind: TimeKind::Wall { idle_ns }, samples });

    if !window.has_off_cpu_time() {
        window.warnings.push(
            "the wall time lacks all time off the CPU, which was not measured; start with --off-cpu".into(),
        );
    }
    if ns_per_sample.is_none() {
        window.warnings.push("the wall time lacks all time on the CPU, since no clock was sampled".into());
    }
    if idle_ns > 0 {
        window.warnings.push(format!(
            "the wall time leaves out {} of idle threads; --thread shows one of them",
            time(idle_ns)
        ));
    }
}

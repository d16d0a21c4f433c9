//! Shares a device's gaps out between the stacks of the thread that it was waiting for.
//!
//! A long gap is certain to hold a probe, so its exact length goes to the evidence in it. The short gaps of a thread
//! are pooled, and their exact total goes to the evidence that has fallen in any of them.

use std::ops::Range;

use foldhash::HashMap;
use perftap_common::recording::gpu::Probe;

use super::file::{Activity, Evidence};
use super::stacks::share_out;
use super::sums::RegionPath;

const LONG_GAP_NS: u64 = 2 * Probe::INTERVAL_NS;

/// Nanoseconds by what the thread was doing. [`Activity::Runnable`] stands for all time that has no sample or probe.
pub type IdleTimes = HashMap<(Activity, RegionPath), u64>;

/// Takes one thread's gaps. Both they and the evidence must be in the order of time.
pub struct Attribution<'a> {
    /// The evidence from the latest gap on.
    evidence: &'a [Evidence],
    pooled: Vec<&'a Evidence>,
    pooled_ns: u64,
    times: IdleTimes,
    /// The single gaps that have evidence in them, if a timeline needs those.
    pub gaps: Option<Vec<(Range<u64>, IdleTimes)>>,
}

impl<'a> Attribution<'a> {
    pub fn new(evidence: &'a [Evidence]) -> Self {
        Self { evidence, pooled: Vec::new(), pooled_ns: 0, times: IdleTimes::default(), gaps: None }
    }

    pub fn add(&mut self, gap: Range<u64>) {
        // Most gaps are far shorter than the time between two samples, so a linear search is the quicker.
        let earlier = self.evidence.iter().take_while(|item| item.time_ns < gap.start).count();
        self.evidence = &self.evidence[earlier..];
        let inside = self.evidence.iter().take_while(|item| item.time_ns < gap.end);
        if let Some(gaps) = &mut self.gaps
            && inside.clone().next().is_some()
        {
            let mut times = IdleTimes::default();
            share(gap.end - gap.start, &inside.clone().collect::<Vec<_>>(), &mut times);
            gaps.push((gap.clone(), times));
        }
        if gap.end - gap.start >= LONG_GAP_NS {
            share(gap.end - gap.start, &inside.collect::<Vec<_>>(), &mut self.times);
        } else {
            self.pooled_ns += gap.end - gap.start;
            self.pooled.extend(inside);
        }
    }

    pub fn finish(mut self) -> IdleTimes {
        share(self.pooled_ns, &self.pooled, &mut self.times);
        self.times
    }
}

fn share(length_ns: u64, evidence: &[&Evidence], times: &mut IdleTimes) {
    let weight_where = |is_counted: fn(&Activity) -> bool| -> f64 {
        evidence.iter().filter(|item| is_counted(&item.activity)).map(|item| item.weight_ns as f64).sum()
    };
    let sampled_ns = weight_where(|activity| matches!(activity, Activity::OnCpu(_)));
    let runnable_ns = weight_where(|activity| *activity == Activity::Runnable);
    let weigh = |item: &&Evidence| match item.activity {
        // The samples lack the waits for a CPU, and an ordinary user's lack the time in the kernel.
        Activity::OnCpu(_) => item.weight_ns as f64 * (runnable_ns / sampled_ns).max(1.0),
        Activity::Runnable if sampled_ns > 0.0 => 0.0,
        _ => item.weight_ns as f64,
    };
    let weights: Vec<f64> = evidence.iter().map(weigh).collect();
    match share_out(length_ns, &weights) {
        Some(shares) => {
            for (item, share_ns) in evidence.iter().zip(shares).filter(|(_, share_ns)| *share_ns > 0) {
                *times.entry((item.activity, item.region.clone())).or_default() += share_ns;
            }
        }
        None if length_ns > 0 => *times.entry((Activity::Runnable, None)).or_default() += length_ns,
        None => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    #[test]
    fn a_long_gap_keeps_its_length_and_short_ones_share_theirs() {
        let probe = |ms: u64, region: &str| Evidence {
            time_ns: ms * MS,
            weight_ns: Probe::INTERVAL_NS,
            activity: Activity::Blocked(None),
            region: Some(region.into()),
        };
        let evidence = [probe(5, "long"), probe(50, "busy"), probe(61, "a"), probe(71, "b"), probe(81, "b")];
        let gaps = [(0, 33), (60, 62), (65, 69), (70, 72), (80, 84), (100, 130)];
        let mut attribution = Attribution::new(&evidence);
        for (from, to) in gaps {
            attribution.add(from * MS..to * MS);
        }
        let times = attribution.finish();
        let mut found: Vec<_> =
            times.iter().map(|((_, region), time_ns)| (region.as_deref(), time_ns / MS)).collect();
        found.sort_unstable();
        assert_eq!(found, [(None, 30), (Some("a"), 4), (Some("b"), 8), (Some("long"), 33)]);
    }
}

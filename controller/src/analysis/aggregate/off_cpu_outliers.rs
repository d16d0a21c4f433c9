//! Finds the ranks that hold up the others without using a CPU, as when they sleep or read.
//!
//! Such a rank does no more work than the others. It shows by hardly waiting for them, while they wait long for it.

use super::outliers::median;
use crate::analysis::model::{FunctionShare, Outlier, OutlierMeasure, RankSummary, Window};

/// The others must have waited longer by at least this part of the window, and by at least this time.
const MIN_DIFFERENCE_SHARE: f64 = 0.1;
const MIN_DIFFERENCE_NS: f64 = 50e6;
/// An outlier has waited for at most this part of the time that the others have.
const MAX_WAITING_RATIO: f64 = 0.35;

/// Returns the outliers. The one that has waited least comes first.
pub fn find_off_cpu_outliers(window: &Window, ranks: &[RankSummary]) -> Vec<Outlier> {
    let ranks = Vec::from_iter(ranks.iter().filter(|rank| rank.unsampled.is_none() && rank.cpu_ns.is_some()));
    // A rank that was measured for only a part of the window has had less time to wait in.
    let Some(duration_ns) = window.duration_ns.filter(|_| window.is_complete && ranks.len() > 1) else {
        return Vec::new();
    };
    let duration_ns = duration_ns as f64;
    let sampled_ns = |rank: &RankSummary| rank.sampled_ns().unwrap_or(0) as f64;
    let waiting_ns = |rank: &RankSummary| {
        let spinning_ns = sampled_ns(rank) * rank.waiting_weight as f64 / rank.all.weight.max(1) as f64;
        (spinning_ns + rank.waiting_blocked_ns as f64).min(duration_ns)
    };
    let work_ns = |rank: &RankSummary| sampled_ns(rank) * rank.all.work_share();
    let baseline = match ranks[..] {
        [one, other] => vec![if waiting_ns(one) > waiting_ns(other) { one } else { other }],
        _ => ranks.clone(),
    };
    let (usual_waiting_ns, usual_work_ns) = (median(&baseline, waiting_ns), median(&baseline, work_ns));

    let mut outliers = Vec::new();
    for rank in ranks {
        let difference_ns = usual_waiting_ns - waiting_ns(rank);
        if difference_ns < MIN_DIFFERENCE_NS.max(MIN_DIFFERENCE_SHARE * duration_ns)
            || waiting_ns(rank) > MAX_WAITING_RATIO * usual_waiting_ns
            || work_ns(rank) - usual_work_ns > difference_ns / 2.0
        {
            continue;
        }
        let longest = rank.blocked.iter().max_by_key(|blocked| blocked.weight);
        let blamed = longest.map(|blocked| FunctionShare {
            function: blocked.function,
            share: (blocked.weight as f64 / difference_ns).min(1.0),
        });
        outliers.push(Outlier {
            rank: rank.number,
            host: rank.host.clone(),
            ratio: (duration_ns - waiting_ns(rank)) / (duration_ns - usual_waiting_ns),
            measure: OutlierMeasure::OffCpu,
            functions: Vec::from_iter(blamed.filter(|blamed| blamed.share > 0.5)),
        });
    }
    outliers.sort_by(|a, b| b.ratio.total_cmp(&a.ratio));
    outliers
}

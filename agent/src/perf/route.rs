//! Chooses the order in which threads get their events, and the CPU that each is opened from. Pure.
//!
//! For every event the kernel interrupts the CPU on which its thread last ran, unless the caller is
//! there. An idle CPU is slow to answer, so we go where many threads sleep, but never where the job runs.

use std::collections::BTreeMap;

/// Fewer threads would save too little to pay for the move.
const WORTH_A_MOVE: usize = 16;

/// Takes each thread's last CPU and whether it is running. Gives their places in `threads`, CPU by
/// CPU, and first those for which any CPU will do.
pub fn through(threads: &[(u32, bool)]) -> Vec<(Option<u32>, usize)> {
    let mut census: BTreeMap<u32, (Vec<usize>, bool)> = BTreeMap::new();
    for (place, (cpu, is_running)) in threads.iter().enumerate() {
        let (places, is_busy) = census.entry(*cpu).or_default();
        places.push(place);
        *is_busy |= is_running;
    }
    let (mut anywhere, mut visits) = (Vec::new(), Vec::new());
    for (cpu, (places, is_busy)) in census {
        let stop = (places.len() >= WORTH_A_MOVE && !is_busy).then_some(cpu);
        let route = if stop.is_some() { &mut visits } else { &mut anywhere };
        route.extend(places.into_iter().map(|place| (stop, place)));
    }
    [anywhere, visits].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visits_once_each_cpu_where_many_sleep_and_none_runs() {
        // Twenty on each of CPUs 0 to 2, of which one runs on CPU 1, and one alone on CPU 3.
        let threads = Vec::from_iter((0..60).map(|n| (n % 3, n == 1)).chain([(3, false)]));
        let on = |cpu: usize, stop| (cpu..60).step_by(3).map(move |place| (stop, place));
        let expected = on(1, None).chain([(None, 60)]).chain(on(0, Some(0))).chain(on(2, Some(2)));
        assert_eq!(through(&threads), Vec::from_iter(expected));
    }
}

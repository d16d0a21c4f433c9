//! Chooses the order in which threads get their events, and the CPU that each is opened from.
//!
//! To install an event, the kernel interrupts the CPU on which the thread last ran, unless the caller is
//! on that CPU. An idle CPU is slow to answer. So the agent moves to each CPU on which many threads
//! sleep, but never to one on which the job is running. This file does no I/O.

use std::collections::BTreeMap;

/// With fewer threads on a CPU, moving there costs more than it saves.
const MIN_THREADS_FOR_MOVE: usize = 16;

/// Where a thread last ran, and whether it is running now.
#[derive(Clone, Copy)]
pub struct ThreadPlacement {
    pub last_cpu: u32,
    pub is_running: bool,
}

/// One thread's position in the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenStep {
    /// The thread's index in the input.
    pub thread: usize,
    /// The CPU to open its events from, or `None` if any will do.
    pub from_cpu: Option<u32>,
}

#[derive(Default)]
struct ThreadsOnCpu {
    threads: Vec<usize>,
    is_busy: bool,
}

/// Orders the threads CPU by CPU, beginning with those for which any CPU will do.
pub fn choose(placements: impl Iterator<Item = ThreadPlacement>) -> Vec<OpenStep> {
    let mut by_cpu: BTreeMap<u32, ThreadsOnCpu> = BTreeMap::new();
    for (thread, placement) in placements.enumerate() {
        let on_cpu = by_cpu.entry(placement.last_cpu).or_default();
        on_cpu.threads.push(thread);
        on_cpu.is_busy |= placement.is_running;
    }
    let (mut from_anywhere, mut after_move) = (Vec::new(), Vec::new());
    for (cpu, ThreadsOnCpu { threads, is_busy }) in by_cpu {
        let from_cpu = (threads.len() >= MIN_THREADS_FOR_MOVE && !is_busy).then_some(cpu);
        let steps = if from_cpu.is_some() { &mut after_move } else { &mut from_anywhere };
        steps.extend(threads.into_iter().map(|thread| OpenStep { thread, from_cpu }));
    }
    [from_anywhere, after_move].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moves_once_to_each_cpu_where_many_threads_sleep_and_none_runs() {
        // CPUs 0 to 2 have twenty threads each, and one of CPU 1's is running. CPU 3 has one thread.
        let crowded = (0..60).map(|n| ThreadPlacement { last_cpu: n % 3, is_running: n == 1 });
        let threads = crowded.chain([ThreadPlacement { last_cpu: 3, is_running: false }]);
        let on = |cpu: usize, from_cpu| (cpu..60).step_by(3).map(move |thread| OpenStep { thread, from_cpu });
        let alone = OpenStep { thread: 60, from_cpu: None };
        let expected = on(1, None).chain([alone]).chain(on(0, Some(0))).chain(on(2, Some(2)));
        assert_eq!(choose(threads), Vec::from_iter(expected));
    }
}

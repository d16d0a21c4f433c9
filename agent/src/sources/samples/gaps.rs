//! Sums up what the samples lack where threads have rings of their own. This file does no I/O.

use crate::sources::context::late_thread::LateThread;

/// A gap is worth a caveat if it is more than one part in this many.
const REPORTED_PARTS: u64 = 100;

#[derive(Default)]
pub struct Gaps {
    samples: u64,
    /// The samples whose stack is not whole, and whose ring allowed a shorter copy than was asked for.
    shortened_samples: u64,
    late_threads: u64,
    /// The CPU time that those used before they were watched.
    late_cpu_ns: u64,
    unseen_threads: u64,
    /// The time from their forks until they were found to have ended, which bounds their CPU time.
    unseen_lives_ns: u64,
}

impl Gaps {
    pub fn note_sample(&mut self, is_shortened: bool) {
        self.samples += 1;
        self.shortened_samples += u64::from(is_shortened);
    }

    pub fn note_late(&mut self, thread: &LateThread) {
        self.late_threads += 1;
        self.late_cpu_ns += thread.times.cpu_ns;
    }

    pub fn note_unseen(&mut self, life_ns: u64) {
        self.unseen_threads += 1;
        self.unseen_lives_ns += life_ns;
    }

    /// `period_ns` is the CPU time that a sample stands for.
    pub fn caveats(&self, period_ns: u64) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.late_cpu_ns + self.unseen_lives_ns > period_ns * (self.samples / REPORTED_PARTS).max(1) {
            let mut parts = Vec::new();
            if self.late_threads > 0 {
                let cpu_ms = self.late_cpu_ns.div_ceil(1_000_000);
                parts.push(format!("{} had used {cpu_ms} ms of CPU time by then", self.late_threads));
            }
            if self.unseen_threads > 0 {
                parts.push(format!("{} had already ended", self.unseen_threads));
            }
            caveats.push(format!(
                "new threads were not watched until the agent found them, and {}; to sample them from their \
                 start, at a higher cost for each, launch with PERFTAP_RINGS=cpu",
                parts.join(" and ")
            ));
        }
        if self.shortened_samples > self.samples / REPORTED_PARTS {
            caveats.push(
                "some stacks are cut short, because samples copied less than --stack-size to fit the memory that \
                 this user may lock; raise `ulimit -l` before launching"
                    .into(),
            );
        }
        caveats
    }
}

//! Keeps a bounded, uniform choice of a window's samples with their times, from which its changes are found.

/// At most this many samples are kept, and at least about half as many if the window has them.
const MAX_SAMPLES: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct KeptSample {
    pub time_unix_ns: u64,
    /// The CPU time that the sample stands for, or its weight if the sampled event is no clock.
    pub weight: u64,
    pub node: u32,
    /// The sample is kept until the choice has been halved more often than this.
    level: u32,
}

#[derive(Default)]
pub struct Subsample {
    pub samples: Vec<KeptSample>,
    halvings: u32,
    offered: u64,
}

impl Subsample {
    pub fn offer(&mut self, time_unix_ns: u64, node: u32, weight: u64) {
        // A fixed stride could fall in step with the threads, whose samples alternate. The hash is SplitMix64's.
        self.offered += 1;
        let mut hash = self.offered.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let level = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb).leading_zeros();
        if level < self.halvings {
            return;
        }
        self.samples.push(KeptSample { time_unix_ns, weight, node, level });
        if self.samples.len() > MAX_SAMPLES {
            self.halvings += 1;
            self.samples.retain(|sample| sample.level >= self.halvings);
        }
    }

    /// Returns the number of samples that each kept one stands for.
    pub fn scale(&self) -> f64 {
        f64::from(self.halvings).exp2()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_alternate_keep_their_shares() {
        let mut subsample = Subsample::default();
        for index in 0..1_000_000 {
            subsample.offer(index, (index % 4) as u32, 1);
        }
        assert!(subsample.samples.len() <= MAX_SAMPLES);
        for node in 0..4 {
            let kept = subsample.samples.iter().filter(|sample| sample.node == node).count();
            assert!((kept as f64 * subsample.scale() / 250_000.0 - 1.0).abs() < 0.03, "{node}: {kept}");
        }
    }
}

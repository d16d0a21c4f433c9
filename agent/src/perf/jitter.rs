//! Keeps clock samples from falling in step with a loop of the job. This file does no I/O.
//!
//! A timer with a fixed period hits the same point of a loop that has that period, or a simple
//! fraction or multiple of it. So each timer gets another period after every few dozen samples.
//! Samples are then kept, dropped or doubled at random, in proportion to the period that they were
//! taken with, so that each recorded sample stands for the *nominal* period, which was asked for.

use crate::runtime::QuickMap;

/// Periods lie within this share of the nominal one, either way. With a narrower range, more of
/// them would be nearly in step with the same loop.
pub const SPREAD: f64 = 0.2;

/// A timer keeps its period for at least this many samples, because each change loses part of one.
const MIN_SAMPLES_PER_PERIOD: u64 = 32;
/// It also keeps it for at least about this long, which bounds the system calls at high rates.
const MIN_CHANGE_INTERVAL_NS: u64 = 32_000_000;

/// Each change costs a check for seccomp filters and an interrupt. So a timer that has run for long keeps a period
/// for longer, as long as it has still had this many periods.
const MIN_PERIODS_WHEN_LENGTHENED: u64 = 64;
/// It keeps a period for at most this many times the least number of samples.
const MAX_LENGTHENING: u64 = 4;

/// Every new thread brings new timers, so beyond this many those that were never changed are forgotten.
const MAX_TIMERS: usize = 8192;

/// Steps of this size through the unit interval leave no large gap, however many are taken.
const GOLDEN_STEP: f64 = 0.618_033_988_749_895;

/// The timer of one sampling event, which is that of one thread on one CPU.
#[derive(Default)]
struct Timer {
    /// The number of samples since its period last changed.
    samples: u64,
    /// The number of samples before that.
    earlier_samples: u64,
    /// The latest change, if there has been one.
    change: Option<PeriodChange>,
    /// The time that it had run towards its next sample when its period changed.
    lost_ns: u64,
}

/// A change of a timer's period. Samples go on reporting their event's first period, so later ones are
/// kept here.
#[derive(Clone, Copy)]
struct PeriodChange {
    time_ns: u64,
    /// This is `None` if the old period was the event's first.
    old_period_ns: Option<u64>,
    new_period_ns: u64,
    /// The position of the new period in the range, from 0 to 1.
    position: f64,
}

/// Chooses the periods of a window's timers, and how often each sample is recorded.
pub struct Jitter {
    nominal_ns: u64,
    /// The timers, by the kernel's id of their event.
    timers: QuickMap<u64, Timer>,
    /// The ids of the timers that have had their period for long enough.
    due: Vec<u64>,
    random: Random,
}

impl Jitter {
    pub fn new(nominal_ns: u64, seed: u64) -> Self {
        Self { nominal_ns, timers: QuickMap::default(), due: Vec::new(), random: Random(seed) }
    }

    /// Returns the period to open events with. It is never close to the nominal one, with which a job's own
    /// timers are the most likely to be in step.
    pub fn first_period_ns(nominal_ns: u64, seed: u64) -> u64 {
        (nominal_ns as f64 * (0.97 - 0.1 * Random(seed).fraction())) as u64
    }

    /// Returns how many samples to record for one that the kernel took: 0, 1 or 2.
    pub fn copies_of_sample(&mut self, event: u64, reported_period_ns: u64, time_ns: u64) -> u32 {
        let timer = self.timers.entry(event).or_default();
        timer.samples += 1;
        let least = MIN_SAMPLES_PER_PERIOD.max(MIN_CHANGE_INTERVAL_NS / self.nominal_ns);
        let samples_per_period =
            (timer.earlier_samples / MIN_PERIODS_WHEN_LENGTHENED).clamp(least, least * MAX_LENGTHENING);
        if timer.samples == samples_per_period {
            self.due.push(event);
        }
        let period_ns = match timer.change {
            Some(change) if time_ns >= change.time_ns => {
                change.new_period_ns + std::mem::take(&mut timer.lost_ns)
            }
            Some(change) => change.old_period_ns.unwrap_or(reported_period_ns),
            None => reported_period_ns,
        };
        // Carrying the remainder over instead would select samples at the nominal period, in step again.
        (period_ns as f64 / self.nominal_ns as f64 + self.random.fraction()) as u32
    }

    /// Whether [`Jitter::change_periods`] has anything to do.
    pub fn has_due_timers(&self) -> bool {
        !self.due.is_empty()
    }

    /// Gives each due timer its next period. `set_period` takes an event and a period, and returns
    /// the time of the change, or `None` for an inherited event. Returns whether there was such an event.
    pub fn change_periods(&mut self, mut set_period: impl FnMut(u64, u64) -> Option<u64>) -> bool {
        let mut has_inherited = false;
        for event in self.due.drain(..) {
            let Some(timer) = self.timers.get_mut(&event) else { continue };
            timer.earlier_samples += std::mem::take(&mut timer.samples);
            let position = match timer.change {
                Some(change) => (change.position + GOLDEN_STEP).fract(),
                None => self.random.fraction(),
            };
            let new_period_ns = (self.nominal_ns as f64 * (1.0 + SPREAD * (2.0 * position - 1.0))) as u64;
            match set_period(event, new_period_ns) {
                Some(time_ns) => {
                    let old_period_ns = timer.change.map(|change| change.new_period_ns);
                    timer.change = Some(PeriodChange { time_ns, old_period_ns, new_period_ns, position });
                    // The change restarts the timer. It tends to come soon after a sample has woken the agent.
                    timer.lost_ns = self.nominal_ns / 3;
                }
                None => has_inherited = true,
            }
        }
        if self.timers.len() > MAX_TIMERS {
            self.timers.retain(|_, timer| timer.change.is_some());
        }
        has_inherited
    }

    pub fn timer_count(&self) -> usize {
        self.timers.len()
    }

    /// Forgets the timers of all events but `open`, which must be in order.
    pub fn keep_only(&mut self, open: &[u64]) {
        self.timers.retain(|event, _| open.binary_search(event).is_ok());
    }

    /// Forgets all timers. The caller does this when it has closed their events.
    pub fn forget_timers(&mut self) {
        self.timers.clear();
    }
}

/// A linear congruential generator with Knuth's constants, of which only the high bits are used.
struct Random(u64);

impl Random {
    /// Returns a number from 0 to just below 1.
    fn fraction(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        f64::from((self.0 >> 32) as u32) / 2_f64.powi(32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOMINAL_NS: u64 = 1_001_001;

    /// Samples a loop for some seconds. Returns the samples in its first quarter, and all samples.
    fn sample_loop(loop_ns: u64, seconds: u64, seed: u64) -> (u32, u32) {
        let first_ns = Jitter::first_period_ns(NOMINAL_NS, seed);
        let mut jitter = Jitter::new(NOMINAL_NS, seed);
        let (mut period_ns, mut now_ns, mut in_quarter, mut all) = (first_ns, 0, 0, 0);
        while now_ns < seconds * 1_000_000_000 {
            now_ns += period_ns;
            let copies = jitter.copies_of_sample(1, first_ns, now_ns);
            all += copies;
            if now_ns % loop_ns < loop_ns / 4 {
                in_quarter += copies;
            }
            jitter.change_periods(|_, new_ns| {
                now_ns += NOMINAL_NS / 3;
                period_ns = new_ns;
                Some(now_ns)
            });
        }
        (in_quarter, all)
    }

    #[test]
    fn no_loop_is_in_step_and_each_sample_stands_for_the_nominal_period() {
        let simple = (1..=8).flat_map(|above| (1..=8).map(move |below| NOMINAL_NS * above / below));
        for (seed, loop_ns) in (0..).zip(simple.chain((200_000..3_000_000).step_by(2_500))) {
            // A long window is as exact as its many samples promise, although its periods change less often.
            let long = (seed % 8 == 0).then_some((20, 0.02));
            for (seconds, margin) in [(2, 0.05)].into_iter().chain(long) {
                let (in_quarter, all) = sample_loop(loop_ns, seconds, seed);
                let share = f64::from(in_quarter) / f64::from(all);
                assert!((share - 0.25).abs() < margin, "a quarter of a loop of {loop_ns} ns has {share}");
                assert!(u64::from(all).abs_diff(999 * seconds) < 30 * seconds, "{all} samples");
            }
        }
    }
}

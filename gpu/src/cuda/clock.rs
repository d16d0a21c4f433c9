//! Converts the times of CUPTI's records to the monotonic clock. This file does no I/O.
//!
//! They are usually on the clock that `cuptiGetTimestamp` reads. But another profiler may have registered a clock of
//! its own, even one that counts CPU cycles, and registering one again would corrupt the times. So the records of calls
//! are compared with the tracer's own times of the same calls.

use std::ops::Range;

/// A record may seem to lie this far outside its call, and still be on the usual clock.
const TOLERANCE_NS: u64 = 1_000_000;

/// Another clock's rate is known well enough from two calls that are this far apart.
const MIN_SPAN_NS: u64 = 20_000_000;

/// With no call to compare, the usual clock is believed only for a time this close to the present.
const MAX_UNCHECKED_AGE_NS: u64 = 3_600_000_000_000;

/// One moment on both clocks.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    pub theirs: u64,
    pub ours_ns: u64,
}

impl Moment {
    fn convert(self, time: u64, ns_per_tick: f64) -> u64 {
        let ticks = time.wrapping_sub(self.theirs).cast_signed();
        self.ours_ns.saturating_add_signed((ticks as f64 * ns_per_tick) as i64)
    }
}

#[derive(Default)]
pub struct Clock {
    /// The latest reading of the usual clock.
    usual: Moment,
    /// Whether any call has been compared.
    is_checked: bool,
    /// The first and the latest call that show another clock.
    foreign: Option<(Moment, Moment)>,
}

impl Clock {
    /// Each call has its times on CUPTI's clock, and then on ours.
    pub fn update(&mut self, usual: Moment, calls: &mut [(Range<u64>, Range<u64>)]) {
        self.usual = usual;
        // The shortest calls give the most exact moments.
        calls.sort_by_key(|(_, ours)| ours.end - ours.start);
        for (theirs, ours) in &calls[..calls.len().div_ceil(2)] {
            let call =
                Moment { theirs: theirs.start.midpoint(theirs.end), ours_ns: ours.start.midpoint(ours.end) };
            let is_usual = usual.convert(call.theirs, 1.0).abs_diff(call.ours_ns)
                < TOLERANCE_NS + (ours.end - ours.start);
            self.is_checked = true;
            if is_usual {
                self.foreign = None;
                return;
            }
            let (first, latest) = self.foreign.get_or_insert((call, call));
            if call.ours_ns < first.ours_ns {
                *first = call;
            } else if call.ours_ns > latest.ours_ns {
                *latest = call;
            }
        }
    }

    /// Returns `None` if too little is known yet. At the end, a rough rate is better than none.
    pub fn convert(&self, times: &Range<u64>, is_last: bool) -> Option<Range<u64>> {
        let (origin, ns_per_tick) = match self.foreign {
            Some((first, latest)) => {
                let span_ns = latest.ours_ns - first.ours_ns;
                let ticks = latest.theirs.checked_sub(first.theirs).filter(|ticks| *ticks > 0)?;
                let min_span_ns = if is_last { MIN_SPAN_NS / 100 } else { MIN_SPAN_NS };
                if span_ns < min_span_ns {
                    return None;
                }
                (latest, span_ns as f64 / ticks as f64)
            }
            None => (self.usual, 1.0),
        };
        let converted = origin.convert(times.start, ns_per_tick)..origin.convert(times.end, ns_per_tick);
        let is_plausible =
            self.usual.ours_ns.abs_diff(converted.end) < MAX_UNCHECKED_AGE_NS && converted.end > 0;
        (self.is_checked || is_plausible).then_some(converted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;
    const USUAL: Moment = Moment { theirs: 1 << 60, ours_ns: 9000 * MS };

    #[test]
    fn the_usual_clock_is_read_directly() {
        let mut clock = Clock::default();
        let theirs = |ours_ns: u64| USUAL.theirs - USUAL.ours_ns + ours_ns;
        clock.update(
            USUAL,
            &mut [(theirs(8000 * MS + 900)..theirs(8000 * MS + 2000), 8000 * MS..8000 * MS + 4000)],
        );
        assert_eq!(clock.convert(&(theirs(8100 * MS)..theirs(8200 * MS)), false), Some(8100 * MS..8200 * MS));
    }

    #[test]
    fn a_clock_of_cycles_is_fitted_once_two_calls_are_far_enough_apart() {
        let mut clock = Clock::default();
        let theirs = |ours_ns: u64| 77 + 4 * ours_ns;
        let call = |ms: u64| (theirs(ms * MS)..theirs(ms * MS + 2000), ms * MS..ms * MS + 2000);
        let kernel = theirs(8100 * MS)..theirs(8103 * MS);
        clock.update(USUAL, &mut []);
        assert_eq!(clock.convert(&kernel, true), None);
        clock.update(USUAL, &mut [call(8000)]);
        clock.update(USUAL, &mut [call(8001)]);
        assert_eq!(clock.convert(&kernel, false), None);
        clock.update(USUAL, &mut [call(8050)]);
        assert_eq!(clock.convert(&kernel, false), Some(8100 * MS..8103 * MS));
    }
}

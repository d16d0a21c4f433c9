//! Estimates the errors of `user-time` and `system-time`, and of whatever is derived from them.
//!
//! They have two errors. `/proc` rounds each process's times to ticks of 10 ms. Most kernels also divide
//! the time between the two by what the timer interrupt finds running, which is a form of sampling. The
//! second error moves time from one to the other, so their sum is free of it.

use perftap_common::formula::Formula;
use perftap_common::metric::{SYSTEM_TIME, USER_TIME};

use super::counter::{self, CounterTotal};
use crate::support::units::{self, Estimate, TICK_NS};

/// The sizes of the two errors, for one pair of user and system time.
#[derive(Clone, Copy)]
pub struct TickErrors {
    rounding_ns: f64,
    split_ns: f64,
}

impl TickErrors {
    /// Estimates the errors of `counters` that are sums of that many `readings`, whose errors are independent.
    pub fn new(counters: &[CounterTotal], readings: usize) -> Self {
        let [user, system] =
            [USER_TIME, SYSTEM_TIME].map(|name| counter::counter_value(counters, name).unwrap_or(0) as f64);
        let tick = TICK_NS as f64;
        Self {
            rounding_ns: tick * (readings.max(1) as f64).sqrt(),
            // This is the binomial deviation at 100 Hz, the slowest timer that a kernel can have.
            split_ns: (tick * user * system / (user + system).max(1.0)).sqrt(),
        }
    }

    /// Evaluates the formula at the measured times, and takes its margin from the extremes that they could have.
    ///
    /// Returns `None` if it has no value at one of them, as when it divides by a time that could be 0.
    pub fn evaluate(self, formula: &Formula, value_of: &dyn Fn(&str) -> Option<f64>) -> Option<Estimate> {
        let mut estimate = Estimate::exact(formula.evaluate(value_of)?);
        for user_error in [-self.rounding_ns, self.rounding_ns] {
            for system_error in [-self.rounding_ns, self.rounding_ns] {
                for split_error in [-self.split_ns, self.split_ns] {
                    let extreme = formula.evaluate(&|name| match name {
                        USER_TIME => Some((value_of(name)? + user_error + split_error).max(0.0)),
                        SYSTEM_TIME => Some((value_of(name)? + system_error - split_error).max(0.0)),
                        _ => value_of(name),
                    })?;
                    estimate.margin = estimate.margin.max((extreme - estimate.value).abs());
                }
            }
        }
        Some(estimate)
    }

    /// Returns the margin of the counter with that name, which is 0 for any but the two times.
    pub fn margin(self, counter: &str) -> f64 {
        if units::is_in_ticks(counter) { self.rounding_ns + self.split_ns } else { 0.0 }
    }
}

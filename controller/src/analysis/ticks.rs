//! How well `user-time` and `system-time` are known, and with them whatever is derived from them.
//!
//! They have two errors. `/proc` rounds each process's times to ticks of 10 ms. Most kernels also
//! divide the time between the two by what the timer interrupt finds running, which is sampling.
//! The second error moves time from one to the other, so their sum is free of it.

use perftap_common::formula::Formula;
use perftap_common::metric::{SYSTEM_TIME, USER_TIME};

use super::model::{self, Counter, Window};
use crate::support::units::{Estimate, TICK_NS};

#[derive(Clone, Copy)]
pub struct TickErrors {
    rounding_ns: f64,
    split_ns: f64,
}

impl TickErrors {
    /// The counters are sums of that many `readings`, whose errors are independent.
    pub fn new(counters: &[Counter], readings: usize) -> Self {
        let [user, system] =
            [USER_TIME, SYSTEM_TIME].map(|name| model::value(counters, name).unwrap_or(0) as f64);
        let tick = TICK_NS as f64;
        Self {
            rounding_ns: tick * (readings.max(1) as f64).sqrt(),
            // This is the binomial deviation at 100 Hz, the slowest timer that a kernel can have.
            split_ns: (tick * user * system / (user + system).max(1.0)).sqrt(),
        }
    }

    pub fn of(window: &Window) -> Self {
        let has_run = |process: &&model::Process| {
            model::value(&process.counters, USER_TIME).is_some()
                && model::value(&process.counters, "task-clock") != Some(0)
        };
        let readings = if window.is_per_cpu {
            window.cpus.len()
        } else {
            window.processes.iter().filter(has_run).count()
        };
        Self::new(&window.counters, readings)
    }

    /// Evaluates the formula at the measured times, and at each extreme that they could have.
    /// `None` if it has no value at one of them, as when it divides by a time that could be 0.
    pub fn evaluate(self, formula: &Formula, value: &dyn Fn(&str) -> Option<f64>) -> Option<Estimate> {
        let mut estimate = Estimate::exact(formula.evaluate(value)?);
        for user in [-self.rounding_ns, self.rounding_ns] {
            for system in [-self.rounding_ns, self.rounding_ns] {
                for split in [-self.split_ns, self.split_ns] {
                    let extreme = formula.evaluate(&|name| match name {
                        USER_TIME => Some((value(name)? + user + split).max(0.0)),
                        SYSTEM_TIME => Some((value(name)? + system - split).max(0.0)),
                        _ => value(name),
                    })?;
                    estimate.margin = estimate.margin.max((extreme - estimate.value).abs());
                }
            }
        }
        Some(estimate)
    }

    /// The margin of the counter with that name; 0 for any but the two times.
    pub fn margin(self, counter: &str) -> f64 {
        if [USER_TIME, SYSTEM_TIME].contains(&counter) { self.rounding_ns + self.split_ns } else { 0.0 }
    }
}

impl Window {
    /// The kernel's share of the CPU time, as in `about 4%`. `None` if the ticks are too few to tell.
    pub fn kernel_share(&self) -> Option<String> {
        let formula = Formula::parse_verbatim("100 * system-time / (user-time + system-time)").ok()?;
        let value = |name: &str| model::value(&self.counters, name).map(|ns| ns as f64);
        let share = TickErrors::of(self).evaluate(&formula, &value)?;
        let rounded = share.rounded();
        if share.value == 0.0 || rounded.margin > 30.0 {
            return None;
        }
        Some(if rounded.value == 0.0 {
            format!("under {}%", rounded.margin)
        } else if rounded.margin < 0.1 {
            format!("about {:.1}%", share.value)
        } else {
            format!("about {}%", rounded.value)
        })
    }
}

//! A reader's look at a sampled thread, and the check whether that thread had stayed as it was sampled.
//!
//! A sample wakes the reader on its CPU, which normally preempts the thread before that runs on. The kernel does
//! not promise this. So a reading is *held*, and is trusted, only if the thread's switch records show that it
//! left the CPU at once and did not get one again until the read had ended.

use std::sync::Arc;

use perftap_common::clock;
use perftap_common::sort;

use super::cpython::{FrameReader, Interpreter, PythonStack};
use crate::perf::peek::SampleHead;
use crate::perf::record::Task;

/// The typical times are the medians of this many readings.
const HISTORY: usize = 31;

/// A thread may leave its CPU this many times later after its sample than is typical.
const MAX_DELAYS: u64 = 2;
/// Where readers hardly ever preempt, the typical delay proves nothing. So the delay must also be within this
/// many times the typical length of a read, which stands for the machine's speed.
const MAX_READS: u64 = 30;

pub struct Reading {
    pub task: Task,
    pub sample_ns: u64,
    woke_ns: u64,
    ended_ns: u64,
    is_in_kernel: bool,
    /// Whether the top of the native stack was still as in the sample, if that could be compared.
    is_stack_unchanged: Option<bool>,
    /// The interpreter that the process was presumed to have.
    pub interpreter: Option<Arc<Interpreter>>,
    /// This is `None` if the frames were torn, or could not be read.
    pub stack: Option<PythonStack>,
    /// The thread's first switches out and in after the sample.
    left: Option<SwitchOut>,
    resumed_ns: Option<u64>,
}

#[derive(Clone, Copy)]
struct SwitchOut {
    time_ns: u64,
    is_preempted: bool,
}

impl Reading {
    /// Reads the frames of a thread whose sample has woken the caller at `woke_ns`. With no `interpreter` it
    /// reads nothing, but the thread has been preempted all the same.
    pub fn take(
        frames: &mut FrameReader,
        sample: &SampleHead<'_>,
        interpreter: Option<Arc<Interpreter>>,
        woke_ns: u64,
    ) -> Self {
        let (mut stack, mut is_stack_unchanged) = (None, None);
        if let Some(interpreter) = &interpreter {
            stack = frames.read(sample.task, interpreter);
            is_stack_unchanged =
                frames.finish_and_compare(sample.task, sample.stack_pointer, sample.stack_top);
        }
        Self {
            task: sample.task,
            sample_ns: sample.time_ns,
            woke_ns,
            ended_ns: clock::monotonic_ns(),
            is_in_kernel: sample.is_in_kernel,
            is_stack_unchanged,
            interpreter,
            stack,
            left: None,
            resumed_ns: None,
        }
    }

    /// Notes a switch record of the thread. They may come in any order.
    pub fn note_switch(&mut self, time_ns: u64, out: bool, is_preempted: bool) {
        if time_ns < self.sample_ns {
            return;
        }
        if !out {
            self.resumed_ns = Some(self.resumed_ns.map_or(time_ns, |known_ns| known_ns.min(time_ns)));
        } else if self.left.is_none_or(|known| time_ns < known.time_ns) {
            self.left = Some(SwitchOut { time_ns, is_preempted });
        }
    }
}

/// The time for which a reader has kept a thread from its CPU.
#[derive(Debug, PartialEq, Eq)]
pub struct Displacement {
    /// The time of the thread's switch record.
    pub from_ns: u64,
    pub length_ns: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Verdict {
    pub is_held: bool,
    pub displacement: Option<Displacement>,
}

/// Validates readings by the times that are typical on this machine.
#[derive(Default)]
pub struct ReadingValidator {
    delays_ns: RunningMedian,
    reads_ns: RunningMedian,
}

impl ReadingValidator {
    /// All switch records up to the reading's end must have been noted.
    pub fn validate(&mut self, reading: &Reading) -> Verdict {
        let Some(left) = reading.left.filter(|left| left.time_ns <= reading.woke_ns) else {
            return Verdict { is_held: false, displacement: None };
        };
        let delay_ns = left.time_ns - reading.sample_ns;
        let usual_ns = if left.is_preempted { MAX_DELAYS * self.delays_ns.add(delay_ns) } else { 0 };
        let read_ns =
            if reading.stack.is_some() { self.reads_ns.add(reading.ended_ns - reading.woke_ns) } else { 0 };
        let has_left_as_usual = left.is_preempted && delay_ns <= usual_ns;
        let has_left_soon = delay_ns <= MAX_READS * read_ns;
        let has_left_at_once = has_left_as_usual && has_left_soon;
        let has_stayed_away = reading.resumed_ns.is_none_or(|resumed_ns| resumed_ns > reading.ended_ns);
        let is_as_sampled = if reading.is_in_kernel {
            // The kernel may finish its work before it yields, which changes no frame. It may also write to the
            // stack, as the result of a system call.
            has_left_at_once || (has_left_soon && reading.is_stack_unchanged == Some(true))
        } else {
            has_left_at_once && reading.is_stack_unchanged != Some(false)
        };

        // The reader's wake-up can also hand the CPU to a third thread. The switch is then the reader's doing, but
        // a longer pause before or after the read is not.
        let is_brief = |from_ns: u64, to_ns: u64| to_ns.saturating_sub(from_ns) <= usual_ns.max(read_ns);
        let has_reader_followed = is_brief(left.time_ns, reading.woke_ns);
        let is_displaced = has_left_as_usual || (left.is_preempted && has_reader_followed);
        let began_ns = if has_reader_followed { left.time_ns } else { reading.woke_ns };
        let resumed_ns = reading.resumed_ns.filter(|resumed_ns| is_brief(reading.ended_ns, *resumed_ns));
        let length_ns = resumed_ns.unwrap_or(reading.ended_ns).saturating_sub(began_ns);
        Verdict {
            is_held: has_stayed_away && is_as_sampled,
            displacement: is_displaced.then_some(Displacement { from_ns: left.time_ns, length_ns }),
        }
    }
}

#[derive(Default)]
struct RunningMedian {
    values: [u64; HISTORY],
    count: usize,
}

impl RunningMedian {
    /// Adds a value, and returns the median of the latest ones.
    fn add(&mut self, value: u64) -> u64 {
        self.values[self.count % HISTORY] = value;
        self.count += 1;
        let mut copy = self.values;
        let latest = &mut copy[..self.count.min(HISTORY)];
        sort::ascending(latest);
        latest[(latest.len() - 1) / 2]
    }
}

#[cfg(test)]
mod tests {
    use perftap_common::process::{Pid, Tid};

    use super::*;

    /// Validates a reading from 35 to 45 µs after its sample, on a machine where threads leave after 30 µs.
    fn validate(switches: &[(u64, bool, bool)], change: fn(&mut Reading)) -> Verdict {
        let mut validator = ReadingValidator::default();
        for _ in 0..3 {
            validator.delays_ns.add(30);
            validator.reads_ns.add(10);
        }
        let mut reading = Reading {
            task: Task { pid: Pid(1), tid: Tid(1) },
            sample_ns: 1000,
            woke_ns: 1035,
            ended_ns: 1045,
            is_in_kernel: false,
            is_stack_unchanged: Some(true),
            interpreter: None,
            stack: Some(PythonStack::default()),
            left: None,
            resumed_ns: None,
        };
        change(&mut reading);
        for &(time_ns, out, is_preempted) in switches {
            reading.note_switch(time_ns, out, is_preempted);
        }
        validator.validate(&reading)
    }

    const PREEMPTED: (u64, bool, bool) = (1030, true, true);
    const BLOCKED: (u64, bool, bool) = (1030, true, false);

    #[test]
    fn a_thread_that_the_reader_has_preempted_at_once_is_held() {
        let verdict =
            validate(&[(1050, false, false), (990, false, false), (2000, true, false), PREEMPTED], |_| {});
        let displacement = Some(Displacement { from_ns: 1030, length_ns: 20 });
        assert_eq!(verdict, Verdict { is_held: true, displacement });
    }

    #[test]
    fn the_time_of_a_third_thread_before_the_reader_is_the_jobs_own_wait() {
        let verdict = validate(&[PREEMPTED], |reading| (reading.woke_ns, reading.ended_ns) = (4000, 4010));
        let displacement = Some(Displacement { from_ns: 1030, length_ns: 10 });
        assert_eq!(verdict, Verdict { is_held: true, displacement });
    }

    #[test]
    fn a_thread_that_may_have_run_on_is_not_held() {
        let ran_late = |reading: &mut Reading| (reading.woke_ns, reading.ended_ns) = (1105, 1115);
        assert!(!validate(&[], |_| {}).is_held, "it ran beside a reader on another CPU");
        assert!(!validate(&[BLOCKED], |_| {}).is_held, "it went to sleep");
        assert!(!validate(&[PREEMPTED, (1040, false, false)], |_| {}).is_held, "it got another CPU");
        assert!(!validate(&[(1100, true, true)], ran_late).is_held, "it left late");
        let ran_long = |reading: &mut Reading| {
            (reading.is_in_kernel, reading.woke_ns, reading.ended_ns) = (true, 9005, 9015)
        };
        assert!(
            !validate(&[(9000, true, true)], ran_long).is_held,
            "what matches may be a dead part of its stack"
        );
        assert!(!validate(&[PREEMPTED], |reading| reading.is_stack_unchanged = Some(false)).is_held);
    }

    #[test]
    fn a_thread_that_blocks_in_the_system_call_of_its_sample_is_held_but_not_displaced() {
        let verdict = validate(&[BLOCKED], |reading| reading.is_in_kernel = true);
        assert_eq!(verdict, Verdict { is_held: true, displacement: None });
    }
}

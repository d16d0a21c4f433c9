//! Divides one device's time into its kinds of work, and finds the gaps in which it was idle.

use std::ops::{Range, RangeInclusive};

use super::sums::DeviceTime;

/// Where intervals overlap, the one that comes first here gets the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Compute,
    Communication,
    Copy,
    Unseen,
}

#[derive(Clone, Copy, Debug)]
pub struct Interval {
    pub start_ns: u64,
    pub end_ns: u64,
    pub class: Class,
    /// When it was launched, and by which of the host's launching threads.
    pub launch: Option<(u64, u32)>,
}

/// The classes of each union that is measured. The first four grow by one class each.
const UNIONS: [RangeInclusive<Class>; 5] = [
    Class::Compute..=Class::Compute,
    Class::Compute..=Class::Communication,
    Class::Compute..=Class::Copy,
    Class::Compute..=Class::Unseen,
    Class::Communication..=Class::Communication,
];
const ALL: usize = 3;

/// Takes the intervals within a window, in the order of their starts.
pub struct Divider {
    window_ns: Range<u64>,
    /// For each union, its length so far and its end.
    unions_ns: [(u64, u64); 5],
    /// The thread of the latest launch.
    thread: u32,
    /// The idle time in which the next work had been launched already.
    pub queued_ns: u64,
}

/// A stretch of idle time, with the thread that the device was waiting for.
pub type Gap = (u32, Range<u64>);

impl Divider {
    /// `first_thread` has the gaps before any launch is known.
    pub fn new(window_ns: Range<u64>, first_thread: u32) -> Self {
        Self { unions_ns: [(0, window_ns.start); 5], window_ns, thread: first_thread, queued_ns: 0 }
    }

    /// Returns the gap before the interval's launch, if there is one.
    pub fn add(&mut self, interval: &Interval) -> Option<Gap> {
        let (_, idle_from_ns) = self.unions_ns[ALL];
        for (classes, (length_ns, end_ns)) in UNIONS.iter().zip(&mut self.unions_ns) {
            if classes.contains(&interval.class) {
                *length_ns += interval.end_ns.saturating_sub(interval.start_ns.max(*end_ns));
                *end_ns = interval.end_ns.max(*end_ns);
            }
        }
        self.thread = interval.launch.map_or(self.thread, |(_, launcher)| launcher);
        if interval.start_ns <= idle_from_ns {
            return None;
        }
        let launched_ns = match interval.launch {
            Some((time_ns, _)) => time_ns.clamp(idle_from_ns, interval.start_ns),
            // What is not seen begins with its launch, and work with no known launch is from before the trace.
            None if interval.class == Class::Unseen => interval.start_ns,
            None => idle_from_ns,
        };
        self.queued_ns += interval.start_ns - launched_ns;
        (launched_ns > idle_from_ns).then_some((self.thread, idle_from_ns..launched_ns))
    }

    /// Returns the gap from the end of all intervals to the end of the window, which may be empty.
    pub fn last_gap(&self) -> Gap {
        (self.thread, self.unions_ns[ALL].1..self.window_ns.end)
    }

    pub fn time(&self) -> DeviceTime {
        let [compute_ns, with_communication_ns, busy_ns, covered_ns, all_communication_ns] =
            self.unions_ns.map(|(length_ns, _)| length_ns);
        let communication_ns = with_communication_ns - compute_ns;
        DeviceTime {
            compute_ns,
            communication_ns,
            copy_ns: busy_ns - with_communication_ns,
            unseen_ns: covered_ns - busy_ns,
            idle_ns: self.window_ns.end - self.window_ns.start - covered_ns,
            overlapped_communication_ns: all_communication_ns - communication_ns,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_work_counts_once_and_a_gap_is_the_hosts_only_until_the_next_launch() {
        let interval = |start_ns, end_ns, class, launch| Interval { start_ns, end_ns, class, launch };
        let intervals = [
            interval(10, 40, Class::Compute, Some((8, 1))),
            interval(30, 60, Class::Communication, Some((5, 1))),
            interval(55, 65, Class::Copy, Some((5, 1))),
            interval(80, 85, Class::Compute, Some((75, 2))),
            interval(82, 90, Class::Unseen, None),
        ];
        let mut divider = Divider::new(0..100, 0);
        let gaps: Vec<Gap> = intervals.iter().filter_map(|interval| divider.add(interval)).collect();
        let expected = DeviceTime {
            compute_ns: 35,
            communication_ns: 20,
            copy_ns: 5,
            unseen_ns: 5,
            idle_ns: 35,
            overlapped_communication_ns: 10,
        };
        assert_eq!((divider.time(), divider.queued_ns), (expected, 2 + 5));
        assert_eq!((gaps, divider.last_gap()), (vec![(1, 0..8), (2, 65..75)], (2, 90..100)));
    }
}

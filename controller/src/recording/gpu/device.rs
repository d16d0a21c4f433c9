//! Divides one device's time into its kinds of work, and finds the gaps in which it was idle.

use std::ops::Range;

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

pub struct Division {
    pub time: DeviceTime,
    /// The idle time in which the next work had been launched already.
    pub queued_ns: u64,
    /// The rest of the idle time, each stretch with the thread that the device was waiting for.
    pub gaps: Vec<(u32, Range<u64>)>,
}

/// The intervals must lie within the window. `default_thread` is blamed if no thread has launched anything.
pub fn divide(window_ns: &Range<u64>, intervals: &mut [Interval], default_thread: u32) -> Division {
    intervals.sort_unstable_by_key(|interval| interval.start_ns);
    let union_ns = |is_counted: &dyn Fn(Class) -> bool| {
        let (mut total_ns, mut reached_ns) = (0, 0);
        for interval in intervals.iter().filter(|interval| is_counted(interval.class)) {
            total_ns += interval.end_ns.saturating_sub(interval.start_ns.max(reached_ns));
            reached_ns = reached_ns.max(interval.end_ns);
        }
        total_ns
    };
    let [compute_ns, with_communication_ns, busy_ns, covered_ns] =
        [Class::Compute, Class::Communication, Class::Copy, Class::Unseen]
            .map(|last| union_ns(&|class| class <= last));
    let communication_ns = with_communication_ns - compute_ns;
    let time = DeviceTime {
        compute_ns,
        communication_ns,
        copy_ns: busy_ns - with_communication_ns,
        unseen_ns: covered_ns - busy_ns,
        idle_ns: window_ns.end - window_ns.start - covered_ns,
        overlapped_communication_ns: union_ns(&|class| class == Class::Communication) - communication_ns,
    };

    let mut division = Division { time, queued_ns: 0, gaps: Vec::new() };
    let first_thread = intervals.iter().find_map(|interval| Some(interval.launch?.1));
    let (mut reached_ns, mut thread) = (window_ns.start, first_thread.unwrap_or(default_thread));
    for interval in intervals.iter() {
        thread = interval.launch.map_or(thread, |(_, launcher)| launcher);
        if interval.start_ns > reached_ns {
            // What is not seen begins with its launch, and work with no known launch is from before the trace.
            let unknown_launch_ns = if interval.class == Class::Unseen { interval.start_ns } else { 0 };
            let launched_ns = interval
                .launch
                .map_or(unknown_launch_ns, |(time_ns, _)| time_ns)
                .clamp(reached_ns, interval.start_ns);
            division.queued_ns += interval.start_ns - launched_ns;
            division.gaps.extend((launched_ns > reached_ns).then_some((thread, reached_ns..launched_ns)));
        }
        reached_ns = reached_ns.max(interval.end_ns);
    }
    division.gaps.extend((window_ns.end > reached_ns).then_some((thread, reached_ns..window_ns.end)));
    division
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_work_counts_once_and_a_gap_is_the_hosts_only_until_the_next_launch() {
        let interval = |start_ns, end_ns, class, launch| Interval { start_ns, end_ns, class, launch };
        let mut intervals = [
            interval(30, 60, Class::Communication, Some((5, 1))),
            interval(10, 40, Class::Compute, Some((8, 1))),
            interval(55, 65, Class::Copy, Some((5, 1))),
            interval(80, 85, Class::Compute, Some((75, 2))),
            interval(82, 90, Class::Unseen, None),
        ];
        let division = divide(&(0..100), &mut intervals, 0);
        let expected = DeviceTime {
            compute_ns: 35,
            communication_ns: 20,
            copy_ns: 5,
            unseen_ns: 5,
            idle_ns: 35,
            overlapped_communication_ns: 10,
        };
        assert_eq!((division.time, division.queued_ns), (expected, 2 + 5));
        assert_eq!(division.gaps, [(1, 0..8), (2, 65..75), (2, 90..100)]);
    }
}

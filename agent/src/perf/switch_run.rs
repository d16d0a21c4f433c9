//! Sums the switch records in which one thread leaves and regains one CPU. This file does no I/O.
//!
//! A server writes tens of thousands of them a second, and most windows need only their number.

use perf_event_open_sys::bindings as sys;

use super::ring_bytes::RecordParts;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct SwitchRun {
    pub records: usize,
    /// The number of those records in which the thread has left its CPU.
    pub switches: u64,
}

/// Sums the records at the front of `following` that are no later than `until_ns`, and that differ from the switch
/// record `first` only in their time and their direction.
pub fn after(first: &[u8], following: &[u8], until_ns: u64) -> SwitchRun {
    let mut run = SwitchRun::default();
    let first_words = first.as_chunks::<8>().0;
    let [first_header, first_task, _time, first_rest @ ..] = first_words else { return run };
    for record in following.as_chunks::<8>().0.chunks_exact(first_words.len()) {
        let [header, task, time, rest @ ..] = record else { break };
        let Some(RecordParts { kind: sys::PERF_RECORD_SWITCH, misc, .. }) = RecordParts::of(header) else {
            break;
        };
        let has_same_length = header[6..] == first_header[6..];
        let has_same_fields = task == first_task && rest.iter().eq(first_rest);
        if !has_same_length || !has_same_fields || u64::from_ne_bytes(*time) > until_ns {
            break;
        }
        run.records += 1;
        run.switches += u64::from(misc & sys::PERF_RECORD_MISC_SWITCH_OUT != 0);
    }
    run
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u32, is_out: bool, tid: u64, time_ns: u64, cpu: u64) -> Vec<u8> {
        let misc = if is_out { sys::PERF_RECORD_MISC_SWITCH_OUT as u16 } else { 0 };
        let header = [&kind.to_ne_bytes()[..], &misc.to_ne_bytes(), &32_u16.to_ne_bytes()].concat();
        [header, [tid, time_ns, cpu].map(u64::to_ne_bytes).concat()].concat()
    }

    #[test]
    fn a_run_ends_at_another_thread_cpu_or_kind_and_at_the_time_limit() {
        let switch = |is_out, time_ns| record(sys::PERF_RECORD_SWITCH, is_out, 7, time_ns, 1);
        let run = [switch(true, 11), switch(false, 12), switch(true, 13)].concat();
        for end in [
            record(sys::PERF_RECORD_SWITCH, false, 8, 14, 1),
            record(sys::PERF_RECORD_SWITCH, false, 7, 14, 0),
            record(sys::PERF_RECORD_EXIT, false, 7, 14, 1),
            switch(false, 21),
        ] {
            let following = [run.clone(), end, switch(true, 15)].concat();
            assert_eq!(after(&switch(false, 10), &following, 20), SwitchRun { records: 3, switches: 2 });
        }
        assert_eq!(
            after(&switch(false, 10), &run[..run.len() - 8], 20),
            SwitchRun { records: 2, switches: 1 }
        );
    }
}

//! The source of perf counts: the counters that the user chose, as totals since the start.

mod switches;

use std::collections::HashMap;

use perftap_common::event::EventCode;
use perftap_common::recording::frame::{Missing, MissingStatus, Reading, Source};

use super::context::Context;
use super::source::{ArmedSource, Checkpoint, Event, RunningSource, Start};
use crate::kernel::{Count, explain};
use crate::perf::descriptor_pool::CounterReading;
use crate::perf::event_set::CounterKey;
use crate::perf::pinned;
use crate::perf::plan::{Plan, PlannedCounter};
use crate::perf::rings::RingKind;
use switches::SwitchCounter;

pub fn arm(context: &Context) -> Option<Box<dyn ArmedSource>> {
    Some(Box::new(ArmedCounters { switches: new_switch_counter(context) }))
}

fn new_switch_counter(context: &Context) -> Option<SwitchCounter> {
    context.events.plan.needs_switch_records().then(|| SwitchCounter::new(&context.threads.initial))
}

fn count_switches(switches: &mut Option<SwitchCounter>, event: &Event<'_>) {
    let Some(switches) = switches else { return };
    match *event {
        Event::Record { record, origin, is_in_window } if origin.kind == RingKind::Tracker => {
            switches.note(record, origin, is_in_window);
        }
        Event::MoreSwitches { task, count } => switches.add(task.tid, count),
        Event::Displaced { row, .. } => switches.discount(row),
        Event::TrackerGap => switches.has_lost_records = true,
        Event::Late { thread, is_born_in_window } => switches.note_late(thread, is_born_in_window),
        Event::Unseen { is_born_in_window: true, .. } => switches.unseen_threads += 1,
        _ => {}
    }
}

struct ArmedCounters {
    switches: Option<SwitchCounter>,
}

impl ArmedSource for ArmedCounters {
    fn observe(&mut self, event: &Event<'_>) {
        count_switches(&mut self.switches, event);
    }

    fn reload(&mut self, context: &Context) {
        self.switches = new_switch_counter(context);
    }

    fn start(self: Box<Self>, context: &mut Context, start: &mut Start) -> Box<dyn RunningSource> {
        let baseline =
            start.perf_counts.iter().filter_map(|reading| Some((reading.key, reading.count.ok()?))).collect();
        Box::new(RunningCounters {
            baseline,
            switches: self.switches,
            displacements: vec![0; context.events.scopes.len()],
        })
    }
}

struct RunningCounters {
    /// The count of each event at the start. An event that could not be read then has none.
    baseline: HashMap<CounterKey, Count>,
    /// This is `None` unless some counter is derived from switch records.
    switches: Option<SwitchCounter>,
    /// How often the agent's own threads have preempted those of each row. Such switches are not the job's.
    displacements: Vec<u64>,
}

impl RunningSource for RunningCounters {
    fn observe(&mut self, _context: &mut Context, event: &Event<'_>) {
        count_switches(&mut self.switches, event);
        if let Event::Displaced { row, .. } = *event
            && let Some(count) = self.displacements.get_mut(row)
        {
            *count += 1;
        }
    }

    fn checkpoint(&mut self, context: &mut Context, checkpoint: &mut Checkpoint) {
        self.add_perf_rows(context, checkpoint);
        if let Some(switches) = &self.switches {
            add_switch_rows(switches, context, checkpoint);
        }
    }
}

impl RunningCounters {
    fn add_perf_rows(&self, context: &mut Context, checkpoint: &mut Checkpoint) {
        let events = &mut context.events;
        let mut readings = std::mem::take(&mut checkpoint.perf_counts);
        for row in readings.chunk_by(|a, b| a.key.row == b.key.row) {
            let row = row.iter().map(|reading| (reading.key.counter, reading.count));
            for counter in pinned::find_lost(&events.plan.counters, row) {
                withdraw(&mut events.plan, counter, explain::LOST_PINNED, checkpoint);
            }
        }
        readings.retain(|reading| reading.key.counter != pinned::REFERENCE);
        for CounterReading { key, count } in readings {
            let CounterKey { row, counter } = key;
            if let (Ok(now), Some(then)) = (count, self.baseline.get(&key)) {
                let planned = &events.plan.counters[counter];
                let mut reading = now.since(*then, planned.may_be_multiplexed);
                if planned.code == EventCode::CONTEXT_SWITCHES {
                    reading.value = reading.value.saturating_sub(self.displacements[row]);
                }
                checkpoint.add_row(events.scopes[row], counter, reading);
            } else {
                withdraw(&mut events.plan, counter, "the kernel failed a read of the counter", checkpoint);
            }
        }
    }
}

/// Adds the counts of switches and migrations. If switch records are missing, it instead withdraws every
/// counter that is derived from them, including those of off-CPU time.
fn add_switch_rows(switches: &SwitchCounter, context: &mut Context, checkpoint: &mut Checkpoint) {
    let why_incomplete = if switches.has_lost_records {
        Some(
            "the job switched faster than its records could be read; raise `ulimit -l`, or measure as root"
                .into(),
        )
    } else if let Some(rings) =
        context.events.rings.by_thread.as_ref().filter(|rings| rings.has_missed_records)
    {
        Some(format!("some threads were not watched: {}", rings.why_unwatched().why))
    } else if checkpoint.is_last() && switches.lacks_many_threads() {
        Some("new threads ended before the agent could watch them; launch with PERFTAP_RINGS=cpu".into())
    } else {
        None
    };
    let events = &mut context.events;
    for counter in 0..events.plan.counters.len() {
        let PlannedCounter { counter: description, code, .. } = &events.plan.counters[counter];
        if description.source != Ok(Source::SwitchRecords) {
            continue;
        }
        let is_off_cpu_time = events.plan.counters[counter].is_off_cpu_time();
        if let Some(why) = &why_incomplete {
            withdraw(&mut events.plan, counter, why, checkpoint);
        } else if !is_off_cpu_time {
            for (scope, count) in events.scopes.iter().zip(switches.counts(*code)) {
                checkpoint.add_row(*scope, counter, Reading::exact(count));
            }
        }
    }
}

/// Marks a counter as unreliable, in the plan and in the recording, unless it is missing already.
fn withdraw(plan: &mut Plan, counter: usize, why: &str, checkpoint: &mut Checkpoint) {
    if plan.counters[counter].counter.source.is_ok() {
        checkpoint.withdraw(plan, counter, Missing { status: MissingStatus::NotCounted, why: why.into() });
    }
}

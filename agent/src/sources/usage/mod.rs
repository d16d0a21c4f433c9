//! The source of what `/proc` tells: user and system time, I/O and resident memory, the ranks of new
//! processes, and the machine's steal and interrupt time.
//!
//! It also finds other agents' threads in the job, and takes what they use out of the job's counts.

mod accounting;
pub mod meter;
mod other_agents;

use perftap_common::recording::frame::{Frame, MachineTime, Reading, Scope};

use super::context::{Context, Target};
use super::source::{ArmedSource, Checkpoint, Event, RunningSource, Start};
use crate::perf::record::PerfRecord;
use crate::proc::cpu_times::{CpuTime, CpuTimeMeter};
use crate::proc::machine_time;
use crate::proc::ranks::RankFinder;
use crate::proc::tasks::read_thread_stat;
use meter::TreeMeter;
use other_agents::Ancestor;

pub fn arm(context: &Context) -> Option<Box<dyn ArmedSource>> {
    Some(Box::new(match &context.target {
        Target::Tree(tree) => {
            let mut meter = TreeMeter::new(context.kernel, tree.clone());
            meter.awaits_exec = context.events.plan.begins_at_exec;
            meter.other_agents.rule_out(context.threads.initial.iter().map(|thread| thread.tid));
            UsageMeter::Tree(Box::new(meter))
        }
        Target::Cpus(cpus) => UsageMeter::Cpus(CpuTimeMeter::new(context.kernel, cpus.clone())),
    }))
}

/// The meter for the measurement's target. On its own, it is the armed source.
enum UsageMeter {
    Tree(Box<TreeMeter>),
    Cpus(CpuTimeMeter),
}

impl UsageMeter {
    fn read_baselines(&mut self, context: &Context) {
        match self {
            Self::Tree(meter) => meter.start(&context.threads.listing, &context.threads.agent_threads),
            Self::Cpus(meter) => meter.start(),
        }
    }
}

impl ArmedSource for UsageMeter {
    fn observe(&mut self, event: &Event<'_>) {
        use PerfRecord::{Comm, Exit, Fork};
        let Self::Tree(meter) = self else { return };
        match *event {
            Event::AgentThread { task, row } => meter.other_agents.add(task, Some(Ancestor::Row(row))),
            Event::Record { record: Fork { .. } | Exit(_) | Comm { .. }, .. } => {
                meter.may_have_changed = true
            }
            _ => {}
        }
    }

    /// Reads the baselines once in advance. That leaves their files open, which makes the real start faster.
    fn hold(&mut self, context: &Context) {
        self.read_baselines(context);
    }

    fn start(mut self: Box<Self>, context: &mut Context, start: &mut Start) -> Box<dyn RunningSource> {
        self.read_baselines(context);
        let first_counter = start.counters.len();
        match &*self {
            Self::Tree(meter) => start.counters.extend(meter.counters()),
            Self::Cpus(_) => start.counters.extend(CpuTimeMeter::counters()),
        }
        Box::new(RunningUsage {
            meter: *self,
            first_counter,
            ranks: RankFinder::default(),
            machine_time_before: None,
        })
    }
}

struct RunningUsage {
    meter: UsageMeter,
    /// The index of the meter's first counter among the recording's.
    first_counter: usize,
    ranks: RankFinder,
    machine_time_before: Option<MachineTime>,
}

impl RunningSource for RunningUsage {
    fn finish_start(&mut self, context: &Context) {
        if self.machine_time_before.is_none() {
            self.machine_time_before = machine_time::read(context.kernel);
        }
    }

    fn observe(&mut self, _context: &mut Context, event: &Event<'_>) {
        self.meter.observe(event);
    }

    fn checkpoint(&mut self, context: &mut Context, checkpoint: &mut Checkpoint) {
        match &mut self.meter {
            UsageMeter::Tree(meter) => add_tree_rows(meter, self.first_counter, context, checkpoint),
            UsageMeter::Cpus(meter) => {
                for CpuTime { cpu, user_ns, system_ns } in meter.read() {
                    checkpoint.add_row(Scope::Cpu(cpu), self.first_counter, Reading::exact(user_ns));
                    checkpoint.add_row(Scope::Cpu(cpu), self.first_counter + 1, Reading::exact(system_ns));
                }
            }
        }
        if checkpoint.is_last()
            && let Some(before) = self.machine_time_before
        {
            checkpoint.frames.extend(machine_time::since(context.kernel, before).map(Frame::MachineTime));
        }
        if let UsageMeter::Tree(meter) = &self.meter {
            let ranks = self.ranks.find_new(meter.descendants());
            if !ranks.is_empty() {
                checkpoint.frames.push(Frame::Ranks(ranks));
            }
        }
    }

    fn caveats(&self, context: &Context) -> Vec<String> {
        let UsageMeter::Tree(meter) = &self.meter else { return Vec::new() };
        let mut caveats = Vec::new();
        if meter.has_lost_root() {
            caveats.push(
                "the process was gone before /proc could be read a last time, so user and system time, \
                 I/O and memory lack up to one flush interval"
                    .into(),
            );
        }
        caveats.extend(meter.other_agents.caveat(&context.events.plan));
        caveats
    }
}

fn add_tree_rows(
    meter: &mut TreeMeter,
    first_counter: usize,
    context: &mut Context,
    checkpoint: &mut Checkpoint,
) {
    let threads = &mut context.threads;
    meter.set_tracked_processes(threads.lineage.iter().flat_map(|lineage| lineage.processes()));
    meter.may_have_changed |= threads.complete_lineage().is_none()
        // A thread without a tracker of its own may have created others unseen.
        || context.events.rings.by_thread.as_ref().is_some_and(|rings| rings.has_missed_records);
    meter.update(&threads.agent_threads, checkpoint.is_last());
    meter.other_agents.subtract_from(&mut checkpoint.counts.rows, &context.events);
    for (pid, values) in meter.rows(context.is_exiting) {
        for (index, value) in values.enumerate() {
            checkpoint.add_row(Scope::Process(pid), first_counter + index, Reading::exact(value));
        }
    }
    // Each thread's own CPU time and name take a read for every thread, so they are read only once.
    if !checkpoint.is_last() {
        return;
    }
    for thread in &mut threads.initial {
        let stat = read_thread_stat(context.kernel, thread.pid, thread.tid);
        let Some(stat) = stat.filter(|stat| stat.id == thread.stat.id) else { continue };
        for (index, value) in meter.cpu_times_between(&thread.stat, &stat).into_iter().enumerate() {
            checkpoint.add_row(
                Scope::Thread(thread.pid, thread.tid),
                first_counter + index,
                Reading::exact(value),
            );
        }
        threads.are_names_written &= stat.name == thread.stat.name;
        thread.stat.name = stat.name;
    }
}

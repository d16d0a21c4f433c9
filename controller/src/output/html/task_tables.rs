//! The page's tables that divide the samples by thread, process, rank or CPU.

use std::cmp::Reverse;
use std::hash::Hash;

use foldhash::HashMap;
use perftap_common::process::{Pid, Tid};

use super::steps::{ByStep, Steps};
use super::table::{Column, Format, Row, Table};
use crate::analysis::stack_sums::StackAmount;
use crate::analysis::{self, Amount, CounterTotal, Window};

/// The number and the weight of some samples, by step.
#[derive(Clone, Default)]
pub struct TimedAmount {
    pub samples: ByStep,
    weight: ByStep,
}

impl TimedAmount {
    fn add_sample(&mut self, step: u32, weight: u64) {
        self.samples.add(step, 1);
        self.weight.add(step, weight);
    }
}

/// The samples that a thread has under one name in one window file.
struct TimedThread<'a> {
    host: &'a str,
    pid: Pid,
    tid: Tid,
    name: &'a str,
    amount: TimedAmount,
}

pub struct TaskTables<'a> {
    window: &'a Window,
    steps: Steps,
    threads: Vec<TimedThread<'a>>,
    /// All of the window's samples.
    pub all: TimedAmount,
}

impl<'a> TaskTables<'a> {
    pub fn new(window: &'a Window, steps: Steps) -> Self {
        let mut tables =
            Self { window, steps, threads: time_threads(window, steps), all: TimedAmount::default() };
        let amount =
            Amount { samples: window.cpu_profile().samples(), weight: window.cpu_profile().weight() };
        tables.all = scale(tables.sum_by(|_| ()).get(&()), amount);
        tables
    }

    /// Ranks the threads that have samples. A renamed thread is listed once for each of its names.
    pub fn busiest_threads(&self) -> Table {
        let times = self.sum_by(|task| (task.host, task.tid, task.name));
        let mut rows = Vec::new();
        for process in &self.window.processes {
            for thread in &process.threads {
                for name in thread.names.iter().filter(|name| name.samples > 0) {
                    let texts = vec![name.name.clone(), process.title(), thread.tid.to_string()];
                    let amount = Amount { samples: name.samples, weight: name.weight };
                    rows.push(row(
                        texts,
                        Some(amount),
                        times.get(&(&*process.host, thread.tid, &*name.name)),
                    ));
                }
            }
        }
        self.table("threads", "Busiest threads", &["thread", "process", "tid"], busiest_first(rows))
    }

    pub fn by_thread(&self) -> Table {
        let times = self.sum_by(|task| (task.host, task.tid));
        let mut tasks = Vec::new();
        for process in &self.window.processes {
            for thread in &process.threads {
                let texts = vec![analysis::thread_title([thread]), process.title(), thread.tid.to_string()];
                let amount = thread
                    .sample_count(process)
                    .ok()
                    .map(|samples| Amount { samples, weight: thread.weight() });
                tasks.push((row(texts, amount, times.get(&(&*process.host, thread.tid))), &*thread.counters));
            }
        }
        with_counters(self.table("by-thread", "By thread", &["thread", "process", "tid"], Vec::new()), tasks)
    }

    pub fn by_process(&self) -> Table {
        let times = self.sum_by(|task| (task.host, task.pid));
        let mut tasks = Vec::new();
        for process in &self.window.processes {
            let texts = vec![process.title(), process.host.clone(), process.pid.to_string()];
            let amount =
                process.sample_count().ok().map(|samples| Amount { samples, weight: process.weight() });
            tasks.push((row(texts, amount, times.get(&(&*process.host, process.pid))), &*process.counters));
        }
        with_counters(self.table("by-process", "By process", &["process", "host", "pid"], Vec::new()), tasks)
    }

    pub fn by_rank(&self) -> Table {
        let processes = self.window.processes.iter();
        let rank_of: HashMap<_, _> =
            processes.map(|process| ((&*process.host, process.pid), process.rank)).collect();
        let times = self.sum_by(|task| rank_of.get(&(task.host, task.pid)).copied().flatten());
        let ranks = self.window.ranks.as_ref().map_or(&[][..], |ranks| &ranks.each);
        let mut table = self.table("by-rank", "By rank", &["rank", "host"], Vec::new());
        table.columns.push(cpu_time_column(ranks.iter().any(|rank| rank.is_in_ticks)));
        for rank in ranks {
            let amount =
                rank.sample_count().ok().map(|samples| Amount { samples, weight: rank.selected.weight });
            let mut row =
                row(vec![rank.number.to_string(), rank.host.clone()], amount, times.get(&Some(rank.number)));
            row.amounts.push(rank.cpu_ns.map(ByStep::untimed));
            table.rows.push(row);
        }
        table
    }

    pub fn by_cpu(&self) -> Table {
        let mut times: HashMap<u32, TimedAmount> = HashMap::default();
        for timeline in &self.window.timelines {
            for sample in &timeline.samples {
                times
                    .entry(sample.cpu)
                    .or_default()
                    .add_sample(self.steps.of_sample(timeline, sample), sample.weight);
            }
        }
        let cpus = self.window.samples_by_cpu.iter();
        let rows = cpus.map(|(cpu, amount)| row(vec![cpu.to_string()], Some(*amount), times.get(cpu)));
        self.table("by-cpu", "By CPU", &["CPU"], rows.collect())
    }

    fn table(
        &self,
        id: &'static str,
        title: &str,
        headings: &'static [&'static str],
        rows: Vec<Row>,
    ) -> Table {
        let columns = vec![Column::timed("share", Format::Share), Column::timed("samples", Format::Count)];
        Table {
            id,
            title: title.into(),
            headings,
            columns,
            rows,
            whole: self.all.weight.clone(),
            ..Table::default()
        }
    }

    fn sum_by<Key: Hash + Eq>(&self, key_of: impl Fn(&TimedThread<'a>) -> Key) -> HashMap<Key, TimedAmount> {
        let mut sums: HashMap<Key, TimedAmount> = HashMap::default();
        for thread in &self.threads {
            let sum = sums.entry(key_of(thread)).or_default();
            sum.samples.add_all(&thread.amount.samples);
            sum.weight.add_all(&thread.amount.weight);
        }
        sums
    }
}

/// Returns the threads that have samples. Every table but that of the CPUs is summed from these, which are far fewer.
fn time_threads(window: &Window, steps: Steps) -> Vec<TimedThread<'_>> {
    let names = &window.cpu_profile().tables.thread_names;
    let mut sampled = Vec::new();
    for timeline in &window.timelines {
        let mut threads = Vec::from_iter(timeline.threads.iter().map(|_| None));
        for sample in &timeline.samples {
            let thread = threads[sample.thread as usize].get_or_insert_with(|| {
                let (pid, tid) = timeline.threads[sample.thread as usize];
                let name = &names[sample.stack.thread_name as usize];
                TimedThread { host: &timeline.host, pid, tid, name, amount: TimedAmount::default() }
            });
            thread.amount.add_sample(steps.of_sample(timeline, sample), sample.weight);
        }
        sampled.extend(threads.into_iter().flatten());
    }
    sampled
}

/// Divides an amount between the steps as `time` is divided.
fn scale(time: Option<&TimedAmount>, amount: Amount) -> TimedAmount {
    let time = time.cloned().unwrap_or_default();
    TimedAmount {
        samples: time.samples.scaled_to(amount.samples),
        weight: time.weight.scaled_to(amount.weight),
    }
}

/// The amount is `None` for a task that was not sampled, or that the filter has left out.
fn row(texts: Vec<String>, amount: Option<Amount>, time: Option<&TimedAmount>) -> Row {
    let amounts = match amount.map(|amount| scale(time, amount)) {
        Some(TimedAmount { samples, weight }) => vec![Some(weight), Some(samples)],
        None => vec![None, None],
    };
    Row { texts, amounts, ..Row::default() }
}

fn busiest_first(mut rows: Vec<Row>) -> Vec<Row> {
    let total = |amount: &Option<ByStep>| amount.as_ref().map(ByStep::total);
    rows.sort_by_cached_key(|row| Reverse(Vec::from_iter(row.amounts.iter().map(total))));
    rows
}

fn cpu_time_column(is_in_ticks: bool) -> Column {
    Column::untimed("CPU time", if is_in_ticks { Format::Ticks } else { Format::Time })
}

/// Fills a table with tasks, and adds columns for their counters.
fn with_counters(mut table: Table, tasks: Vec<(Row, &[CounterTotal])>) -> Table {
    let mut is_in_ticks = false;
    for (mut row, counters) in tasks {
        let cpu_ns = analysis::cpu_ns(counters);
        is_in_ticks |= cpu_ns.is_some() && analysis::clock_ns(counters).is_none();
        let values = [cpu_ns, analysis::counter_value(counters, "page-faults")];
        row.amounts.extend(values.map(|value| value.map(ByStep::untimed)));
        table.rows.push(row);
    }
    table.columns.extend([cpu_time_column(is_in_ticks), Column::untimed("page-faults", Format::Count)]);
    Table { note: "Counts include what each has spawned.", rows: busiest_first(table.rows), ..table }
}

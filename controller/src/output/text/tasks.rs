//! Tables of a window's tasks. As in the kernel, a task is a process or a thread.

use std::cmp::Reverse;

use super::layout::{self, fit, or_dash};
use crate::analysis::{self, Amount, CounterTotal, SampleCount, ThreadName, Window};
use crate::support::terminal::Style;
use crate::support::units::{count, plural, ticks, time};

const NAME_WIDTH: usize = 28;

struct Task<'a> {
    /// The pid or the tid.
    id: u32,
    name: String,
    host: &'a str,
    samples: SampleCount,
    weight: u64,
    counters: &'a [CounterTotal],
    /// The names under which a renamed thread was sampled. Any other task has none.
    names: &'a [ThreadName],
}

/// The processes or the threads of a window, busiest first.
pub struct TaskTable<'a> {
    window: &'a Window,
    id_heading: &'static str,
    tasks: Vec<Task<'a>>,
}

impl<'a> TaskTable<'a> {
    pub fn of_processes(window: &'a Window) -> Self {
        let tasks = window.processes.iter().map(|process| Task {
            id: process.pid.0,
            name: analysis::thread_title([process.main_thread()]),
            host: &process.host,
            samples: process.sample_count(),
            weight: process.weight(),
            counters: &process.counters,
            names: &[],
        });
        Self::sorted(window, "pid", tasks.collect())
    }

    pub fn of_threads(window: &'a Window) -> Self {
        let mut tasks = Vec::new();
        for process in &window.processes {
            tasks.extend(process.threads.iter().map(|thread| Task {
                id: thread.tid.0,
                name: thread.name.clone(),
                host: &process.host,
                samples: thread.sample_count(process),
                weight: thread.weight(),
                counters: &thread.counters,
                names: if thread.is_renamed() { &thread.names } else { &[] },
            }));
        }
        Self::sorted(window, "tid", tasks)
    }

    fn sorted(window: &'a Window, id_heading: &'static str, mut tasks: Vec<Task<'a>>) -> Self {
        tasks.sort_by_key(|task| {
            let samples =
                if window.has_mixed_rates() { task.weight } else { task.samples.clone().unwrap_or(0) };
            Reverse((samples, analysis::cpu_ns(task.counters)))
        });
        Self { window, id_heading, tasks }
    }

    pub fn task_count(&self) -> usize {
        self.tasks.len()
    }

    /// Renders the `max_tasks` busiest tasks. A renamed thread also gets a row for each of its busiest
    /// names, up to the same number.
    pub fn render(&self, title: String, max_tasks: usize, style: Style) -> Vec<String> {
        let format_share = self.window.task_share_formatter();
        let share_cell = |samples: SampleCount, weight: u64| {
            or_dash(samples.ok().and_then(|samples| format_share(Amount { samples, weight })))
        };
        let mut rows = vec![layout::row(&[self.id_heading, "name", "samples", "CPU time", "page-faults"])];
        for task in self.tasks.iter().take(max_tasks) {
            // Without a clock of perf's, the time is from `/proc`, and is shown no finer than a tick.
            let cpu_time = analysis::clock_ns(task.counters)
                .map(time)
                .or_else(|| analysis::cpu_ns(task.counters).map(ticks));
            rows.push(vec![
                task.id.to_string(),
                self.name_cell(task),
                share_cell(task.samples.clone(), task.weight),
                or_dash(cpu_time),
                or_dash(analysis::counter_value(task.counters, "page-faults").map(count)),
            ]);
            let mut names: Vec<&ThreadName> = task.names.iter().collect();
            names.sort_by_key(|name| Reverse(name.samples));
            for name in names.into_iter().take(max_tasks) {
                let indented = format!("  {}", fit(&name.name, NAME_WIDTH - 2));
                rows.push(vec![task.id.to_string(), indented, share_cell(name.sample_count(), name.weight)]);
            }
        }
        layout::titled_table(title, "><>>>", rows, style)
    }

    /// A renamed thread's names get rows of their own, so its own row says only that it was renamed.
    fn name_cell(&self, task: &Task<'_>) -> String {
        let mut name = match task.names.len() {
            0 => task.name.clone(),
            1 => "(renamed)".into(),
            names => format!("({})", plural(names, "name", "names")),
        };
        if self.window.host_count > 1 {
            name = format!("{name} on {}", task.host);
        }
        fit(&name, NAME_WIDTH)
    }
}

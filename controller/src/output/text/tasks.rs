//! Tables of a window's processes or threads.

use std::cmp::Reverse;

use super::terminal::fit;
use crate::analysis::{self, Counter, Samples, ThreadName, Window};
use crate::support::units::{count, plural, share, ticks, time};

pub const ALIGNMENT: &str = "><>>>";

const NAME_WIDTH: usize = 28;

struct Task<'a> {
    id: u32,
    name: String,
    host: &'a str,
    samples: Samples,
    counters: &'a [Counter],
    /// The names that a renamed thread was sampled under; empty for any other task.
    names: &'a [ThreadName],
}

/// The busiest first.
pub struct Tasks<'a> {
    window: &'a Window,
    id_heading: &'static str,
    all: Vec<Task<'a>>,
}

impl<'a> Tasks<'a> {
    pub fn processes(window: &'a Window) -> Self {
        let all = window.processes.iter().map(|process| Task {
            id: process.pid.0,
            name: analysis::thread_title([process.main_thread()]),
            host: &process.host,
            samples: process.sample_count(),
            names: &[],
            counters: &process.counters,
        });
        Self::ranked(window, "pid", all.collect())
    }

    pub fn threads(window: &'a Window) -> Self {
        let all = window.processes.iter().flat_map(|process| {
            process.threads.iter().map(|thread| Task {
                id: thread.tid.0,
                name: thread.name.clone(),
                host: &process.host,
                samples: thread.sample_count(process),
                names: if thread.is_renamed() { &thread.names } else { &[] },
                counters: &thread.counters,
            })
        });
        Self::ranked(window, "tid", all.collect())
    }

    fn ranked(window: &'a Window, id_heading: &'static str, mut all: Vec<Task<'a>>) -> Self {
        all.sort_by_key(|task| Reverse((task.samples.clone().unwrap_or(0), analysis::cpu_ns(task.counters))));
        Self { window, id_heading, all }
    }

    pub fn heading(&self) -> [&'static str; 5] {
        [self.id_heading, "name", "samples", "CPU time", "page-faults"]
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// The rows of the first `most` tasks. A renamed thread has one for each of its `most_names` busiest names too.
    pub fn rows(&self, most: usize, most_names: usize) -> Vec<Vec<String>> {
        let whole = self.window.profile.samples();
        let share =
            |samples: Samples| samples.ok().filter(|_| whole > 0).map(|part| share(part, whole, whole));
        let cell = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let mut rows = Vec::new();
        for task in self.all.iter().take(most) {
            let mut name = match task.names.len() {
                0 => task.name.clone(),
                1 => "(renamed)".into(),
                names => format!("({})", plural(names, "name", "names")),
            };
            if self.window.hosts > 1 {
                name = format!("{name} on {}", task.host);
            }
            let cpu_time = analysis::clock_ns(task.counters)
                .map(time)
                .or_else(|| analysis::cpu_ns(task.counters).map(ticks));
            rows.push(vec![
                task.id.to_string(),
                fit(&name, NAME_WIDTH),
                cell(share(task.samples.clone())),
                cell(cpu_time),
                cell(analysis::value(task.counters, "page-faults").map(count)),
            ]);
            let mut names: Vec<&ThreadName> = task.names.iter().collect();
            names.sort_by_key(|named| Reverse(named.samples));
            for named in names.into_iter().take(most_names) {
                let name = format!("  {}", fit(&named.name, NAME_WIDTH - 2));
                rows.push(vec![task.id.to_string(), name, cell(share(named.sample_count()))]);
            }
        }
        rows
    }
}

//! Tables of a window's processes or threads.

use std::cmp::Reverse;

use super::text::fit;
use crate::analysis::{self, Counter, Window};
use crate::units::{count, percent, time};

pub const ALIGNMENT: &str = "><>>>";

struct Task<'a> {
    id: u32,
    name: &'a str,
    host: &'a str,
    samples: u64,
    counters: &'a [Counter],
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
            name: &process.command,
            host: &process.host,
            samples: process.samples(),
            counters: &process.counters,
        });
        Self::ranked(window, "pid", all.collect())
    }

    pub fn threads(window: &'a Window) -> Self {
        let all = window.processes.iter().flat_map(|process| {
            process.threads.iter().map(|thread| Task {
                id: thread.tid.0,
                name: &thread.name,
                host: &process.host,
                samples: thread.samples,
                counters: &thread.counters,
            })
        });
        Self::ranked(window, "tid", all.collect())
    }

    fn ranked(window: &'a Window, id_heading: &'static str, mut all: Vec<Task<'a>>) -> Self {
        all.sort_by_key(|task| Reverse((task.samples, analysis::cpu_ns(task.counters))));
        Self { window, id_heading, all }
    }

    pub fn heading(&self) -> [&'static str; 5] {
        [self.id_heading, "name", "samples", "CPU time", "page-faults"]
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = Vec<String>> {
        let (samples, has_hosts) = (self.window.profile.samples(), self.window.hosts > 1);
        self.all.iter().map(move |task| {
            let name = if has_hosts { format!("{} on {}", task.name, task.host) } else { task.name.into() };
            let cells = [
                Some(task.id.to_string()),
                Some(fit(&name, 28)),
                (samples > 0).then(|| percent(task.samples, samples)),
                analysis::cpu_ns(task.counters).map(time),
                analysis::value(task.counters, "page-faults").map(count),
            ];
            cells.map(|cell| cell.unwrap_or_else(|| "-".into())).into()
        })
    }
}

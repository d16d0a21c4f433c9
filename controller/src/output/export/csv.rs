//! One long table, which a spreadsheet or a data frame can pivot.

use std::io::{self, Write};

use super::{caveats, reason, why_no_samples};
use crate::analysis::{
    Counter, Metric, NoSamples, Process, Samples, Source, Thread, Unit, Window, hotness, scripts,
    thread_title,
};
use crate::output::text::terminal::printable;
use crate::support::units::is_in_ticks;

const COLUMNS: [&str; 9] = ["window", "label", "kind", "name", "where", "measure", "value", "unit", "note"];

/// A spreadsheet would run a cell that begins like a formula.
fn inert(text: &str) -> String {
    let text = printable(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

struct Table<'a> {
    out: csv::Writer<&'a mut dyn Write>,
    /// The window, its label, and the kind, name and place of what the next rows are about.
    subject: [String; 5],
}

impl Table<'_> {
    fn about(&mut self, kind: &str, name: &str, place: &str) {
        self.subject[2..].clone_from_slice(&[kind, name, place].map(inert));
    }

    /// What was not measured has an empty value.
    fn row(&mut self, measure: &str, value: Option<impl ToString>, unit: &str, note: &str) -> io::Result<()> {
        let rest = [
            inert(measure),
            value.map(|value| value.to_string()).unwrap_or_default(),
            unit.into(),
            inert(note),
        ];
        self.out.write_record(self.subject.iter().chain(&rest)).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        })
    }

    fn counters(&mut self, prefix: &str, counters: &[Counter]) -> io::Result<()> {
        counters.iter().try_for_each(|counter| {
            let note = match &counter.outcome {
                Ok(count) => {
                    let is_user_only = count.source == Source::PerfUserOnly;
                    let notes = [
                        count.scaling.map(|_| "scaled"),
                        is_user_only.then_some("user only"),
                        is_in_ticks(&counter.name).then_some("in steps of 10 ms"),
                    ];
                    notes.into_iter().flatten().collect::<Vec<_>>().join(", ")
                }
                Err(missing) => reason(missing),
            };
            let value = counter.outcome.as_ref().ok().map(|count| count.value);
            self.row(&format!("{prefix}{}", counter.name), value, Unit::symbol(counter.unit), &note)
        })
    }

    fn samples(&mut self, measure: &str, samples: Samples) -> io::Result<()> {
        let why = samples.as_ref().err().map(why_no_samples);
        self.row(measure, samples.ok(), "samples", &why.unwrap_or_default())
    }

    fn metric(&mut self, metric: &Metric) -> io::Result<()> {
        let note = match metric.value {
            Some(estimate) if !estimate.is_exact() => format!("margin {}", estimate.margin),
            None if metric.lacks_ticks => "too few ticks".into(),
            _ => String::new(),
        };
        self.row(&metric.name, metric.value.map(|estimate| estimate.value), "", &note)
    }

    /// A renamed thread has its samples under each name, and its counters under all of them together.
    fn thread(&mut self, process: &Process, thread: &Thread) -> io::Result<()> {
        let place = format!("{}:{}:{}", process.host, process.pid, thread.tid);
        if thread.is_renamed() {
            for named in &thread.names {
                self.about("thread", &named.name, &place);
                self.samples("samples", named.sample_count())?;
            }
            self.about("thread", &thread_title([thread]), &place);
        } else {
            self.about("thread", &thread.name, &place);
            self.samples("samples", thread.sample_count(process))?;
        }
        self.counters("", &thread.counters)
    }

    fn window(&mut self, window: &Window) -> io::Result<()> {
        self.subject[..2].clone_from_slice(&[
            window.number.to_string(),
            inert(window.label.as_deref().unwrap_or_default()),
        ]);
        self.about("window", &window.session, "");
        self.row("start", window.start_unix_ns, "unix ns", "")?;
        self.row("duration", window.duration_ns, "ns", if window.is_complete { "" } else { "incomplete" })?;
        self.samples("samples", window.sample_count())?;
        let lost = match window.sample_count() {
            Ok(_) | Err(NoSamples::Filtered) => Ok(window.lost_samples),
            unsampled => unsampled,
        };
        self.samples("lost", lost)?;
        self.counters("", &window.counters)?;
        window.metrics().iter().try_for_each(|metric| self.metric(metric))?;
        caveats(window).try_for_each(|caveat| self.row("warning", None::<u64>, "", &caveat))?;
        for hotness in hotness::of(&window.profile) {
            self.about("function", &hotness.function.name, &hotness.function.module);
            self.row("self", Some(hotness.innermost.samples), "samples", "")?;
            self.row("total", Some(hotness.total.samples), "samples", "")?;
        }
        for script in scripts::functions(&window.profile) {
            let line = script.name.line.map(|line| format!(":{line}")).unwrap_or_default();
            self.about(
                "script function",
                script.name.name,
                &format!("{}{line}", script.name.file.unwrap_or_default()),
            );
            self.row("self", Some(script.own.samples), "samples", "with the native code that it calls")?;
            self.row("total", Some(script.total.samples), "samples", "")?;
        }
        for region in &window.regions {
            self.about("region", &region.name, &window.path(region).join("/"));
            self.row("calls", Some(region.calls), "", "")?;
            self.row("wall", Some(region.wall_ns), "ns", "")?;
            self.row("self wall", Some(region.self_wall_ns), "ns", "")?;
            for (measure, samples) in
                [("samples", region.sample_count()), ("self samples", region.self_sample_count())]
            {
                if region.has_all_samples {
                    self.samples(measure, samples)?;
                } else {
                    self.row(measure, None::<u64>, "samples", "its `with` block awaits or yields")?;
                }
            }
            self.counters("", &region.counters)?;
            self.counters("self ", &region.self_counters)?;
        }
        for process in &window.processes {
            self.about("process", &process.command, &format!("{}:{}", process.host, process.pid));
            process.rank.iter().try_for_each(|rank| self.row("rank", Some(rank), "", ""))?;
            self.samples("samples", process.sample_count())?;
            self.counters("", &process.counters)?;
            for thread in &process.threads {
                self.thread(process, thread)?;
            }
        }
        window.cpus.iter().try_for_each(|(cpu, counters)| {
            self.about("cpu", &cpu.to_string(), "");
            self.counters("", counters)
        })
    }
}

pub fn write(windows: &[Window], out: &mut dyn Write) -> io::Result<()> {
    let mut table = Table { out: csv::Writer::from_writer(out), subject: Default::default() };
    table.out.write_record(COLUMNS)?;
    windows.iter().try_for_each(|window| table.window(window))?;
    table.out.flush()
}

//! One long table, which a spreadsheet or a data frame can pivot.

use std::io::{self, Write};

use crate::analysis::{Counter, Unit, Window, hotness};
use crate::render::json;
use crate::render::text::printable;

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
                Ok(count) => count.scaling.map_or(String::new(), |_| "scaled".into()),
                Err(missing) => format!("{}: {}", json::status(missing), missing.why),
            };
            let value = counter.outcome.as_ref().ok().map(|count| count.value);
            self.row(&format!("{prefix}{}", counter.name), value, Unit::symbol(counter.unit), &note)
        })
    }

    fn window(&mut self, window: &Window) -> io::Result<()> {
        self.subject[..2].clone_from_slice(&[
            window.number.to_string(),
            inert(window.label.as_deref().unwrap_or_default()),
        ]);
        self.about("window", &window.session, "");
        self.row("start", window.start_unix_ns, "unix ns", "")?;
        self.row("duration", window.duration_ns, "ns", if window.is_complete { "" } else { "incomplete" })?;
        self.row("samples", window.sampling.as_ref().map(|_| window.profile.samples()), "", "")?;
        self.counters("", &window.counters)?;
        window.metrics().iter().try_for_each(|metric| self.row(&metric.name, metric.value, "", ""))?;
        window.warnings.iter().try_for_each(|warning| self.row("warning", None::<u64>, "", warning))?;
        for hotness in hotness::of(&window.profile) {
            self.about("function", &hotness.function.name, &hotness.function.module);
            self.row("self", Some(hotness.innermost.samples), "samples", "")?;
            self.row("total", Some(hotness.total.samples), "samples", "")?;
        }
        for region in &window.regions {
            self.about("region", &region.name, &window.path(region).join("/"));
            self.row("calls", Some(region.calls), "", "")?;
            self.row("wall", Some(region.wall_ns), "ns", "")?;
            self.row("self wall", Some(region.self_wall_ns), "ns", "")?;
            self.counters("", &region.counters)?;
            self.counters("self ", &region.self_counters)?;
        }
        for process in &window.processes {
            self.about("process", &process.command, &format!("{}:{}", process.host, process.pid));
            process.rank.iter().try_for_each(|rank| self.row("rank", Some(rank), "", ""))?;
            self.row("samples", window.sampling.as_ref().map(|_| process.samples()), "", "")?;
            self.counters("", &process.counters)?;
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

//! CSV in long form, which a spreadsheet or a data frame can pivot.
//!
//! Each row holds one value. Its first five columns give the subject, such as a function in a window, and
//! the others say what was measured of that subject.

use std::io::{self, Write};

use super::exporter::{ExportRequest, Exporter, Layout, Position};
use super::shared::caveats;
use crate::analysis::{
    CounterTotal, DerivedMetric, NoSamples, ProcessSummary, RegionSummary, SampleCount, ThreadSummary,
    Window, thread_title,
};
use crate::output::json::{
    Availability, CounterJson, FunctionJson, ScriptFunctionJson, ScriptLineJson, describe_missing,
};
use crate::support::terminal::printable;

pub const EXPORTER: Exporter = Exporter {
    name: "csv",
    help: "Counters, metrics, functions, regions, processes and threads, a value a row",
    has_timeline: false,
    needs_stacks: false,
    mixes_samples: false,
    is_binary: false,
    supports_off_cpu: false,
    extension: "csv",
    layout: Layout::Appendable,
    write,
};

const COLUMNS: [&str; 9] = ["window", "label", "kind", "name", "where", "measure", "value", "unit", "note"];

fn write(request: &ExportRequest<'_>, out: &mut dyn Write) -> io::Result<()> {
    let mut writer = CsvWriter {
        out: csv::Writer::from_writer(out),
        window: Default::default(),
        subject: Default::default(),
        total_weight: 1.0,
    };
    if request.position != Position::Appended {
        writer.out.write_record(COLUMNS)?;
    }
    for window in request.windows {
        writer.write_window(window)?;
    }
    writer.out.flush()
}

/// Escapes control codes, and puts a quote before text that a spreadsheet would run as a formula.
fn escape(text: &str) -> String {
    let text = printable(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

struct CsvWriter<'a> {
    out: csv::Writer<&'a mut dyn Write>,
    /// The `window` and `label` columns of the next rows.
    window: [String; 2],
    /// The `kind`, `name` and `where` columns of the next rows.
    subject: [String; 3],
    /// The weight of all samples of the current window.
    total_weight: f64,
}

impl CsvWriter<'_> {
    fn write_window(&mut self, window: &Window) -> io::Result<()> {
        self.window = [window.numbers(), escape(window.label.as_deref().unwrap_or_default())];
        self.total_weight = window.cpu_profile().weight().max(1) as f64;
        self.write_totals(window)?;
        self.write_functions(window)?;
        for region in &window.regions {
            self.write_region(window, region)?;
        }
        for process in &window.processes {
            self.write_process(window, process)?;
        }
        for (cpu, counters) in &window.counters_by_cpu {
            self.set_subject("cpu", &cpu.to_string(), "");
            self.write_counters("", counters)?;
        }
        Ok(())
    }

    fn write_totals(&mut self, window: &Window) -> io::Result<()> {
        self.set_subject("window", &window.session, "");
        self.write_row("start", window.start_unix_ns, "unix ns", "")?;
        self.write_row(
            "duration",
            window.duration_ns,
            "ns",
            if window.is_complete { "" } else { "incomplete" },
        )?;
        self.write_samples("samples", window.sample_count())?;
        let lost = match window.sample_count() {
            Ok(_) | Err(NoSamples::Filtered) => Ok(window.lost_samples),
            unsampled => unsampled,
        };
        self.write_samples("lost", lost)?;
        self.write_counters("", &window.counters)?;
        for metric in window.metrics() {
            self.write_metric(&metric)?;
        }
        for caveat in caveats(window) {
            self.write_row("warning", None::<u64>, "", &caveat)?;
        }
        Ok(())
    }

    fn write_functions(&mut self, window: &Window) -> io::Result<()> {
        for function in FunctionJson::all(&window.profile) {
            self.set_subject("function", function.name, function.module);
            self.write_row("self", Some(function.self_samples), "samples", "")?;
            self.write_row("total", Some(function.total_samples), "samples", "")?;
            self.write_shares(window, function.self_share, function.total_share)?;
        }
        for script in ScriptFunctionJson::all(&window.profile) {
            let line = script.line.map(|line| format!(":{line}")).unwrap_or_default();
            self.set_subject(
                "script function",
                script.name,
                &format!("{}{line}", script.file.unwrap_or_default()),
            );
            self.write_row(
                "self",
                Some(script.self_samples),
                "samples",
                "with the native code that it calls",
            )?;
            self.write_row("total", Some(script.total_samples), "samples", "")?;
            self.write_shares(window, script.self_share, script.total_share)?;
        }
        for line in ScriptLineJson::all(&window.profile) {
            self.set_subject("script line", line.function, &format!("{}:{}", line.file, line.line));
            self.write_row("self", Some(line.self_samples), "samples", "with the native code that it calls")?;
            self.write_row("total", Some(line.total_samples), "samples", "")?;
            self.write_shares(window, line.self_share, line.total_share)?;
        }
        Ok(())
    }

    /// Writes shares only where they do not follow from the numbers of samples.
    fn write_shares(&mut self, window: &Window, self_share: f64, total_share: f64) -> io::Result<()> {
        if window.has_mixed_rates() {
            self.write_row("self share", Some(self_share), "", "")?;
            self.write_row("total share", Some(total_share), "", "")?;
        }
        Ok(())
    }

    /// Does the same for a weight, unless its subject was not sampled.
    fn write_share(&mut self, window: &Window, measure: &str, weight: SampleCount) -> io::Result<()> {
        match weight {
            Ok(weight) if window.has_mixed_rates() => {
                self.write_row(measure, Some(weight as f64 / self.total_weight), "", "")
            }
            _ => Ok(()),
        }
    }

    fn write_region(&mut self, window: &Window, region: &RegionSummary) -> io::Result<()> {
        self.set_subject("region", &region.name, &window.region_path(region).join("/"));
        self.write_row("calls", Some(region.calls), "", "")?;
        self.write_row("wall", Some(region.wall_ns), "ns", "")?;
        self.write_row("self wall", Some(region.self_wall_ns), "ns", "")?;
        for (measure, samples) in
            [("samples", region.sample_count()), ("self samples", region.self_sample_count())]
        {
            if region.is_fully_observed {
                self.write_samples(measure, samples)?;
            } else {
                self.write_row(measure, None::<u64>, "samples", "its `with` block awaits or yields")?;
            }
        }
        if region.is_fully_observed {
            self.write_share(window, "share", region.sample_count().map(|_| region.weight))?;
            self.write_share(window, "self share", region.self_sample_count().map(|_| region.self_weight))?;
        }
        self.write_counters("", &region.counters)?;
        self.write_counters("self ", &region.self_counters)
    }

    fn write_process(&mut self, window: &Window, process: &ProcessSummary) -> io::Result<()> {
        self.set_subject("process", &process.command, &format!("{}:{}", process.host, process.pid));
        if process.rank.is_some() {
            self.write_row("rank", process.rank, "", "")?;
        }
        self.write_samples("samples", process.sample_count())?;
        self.write_share(window, "share", process.sample_count().map(|_| process.weight()))?;
        self.write_counters("", &process.counters)?;
        for thread in &process.threads {
            self.write_thread(window, process, thread)?;
        }
        Ok(())
    }

    /// A renamed thread has its samples under each of its names, and its counters under all names together.
    fn write_thread(
        &mut self,
        window: &Window,
        process: &ProcessSummary,
        thread: &ThreadSummary,
    ) -> io::Result<()> {
        let location = format!("{}:{}:{}", process.host, process.pid, thread.tid);
        if thread.is_renamed() {
            for name in &thread.names {
                self.set_subject("thread", &name.name, &location);
                self.write_samples("samples", name.sample_count())?;
                self.write_share(window, "share", name.sample_count().map(|_| name.weight))?;
            }
            self.set_subject("thread", &thread_title([thread]), &location);
        } else {
            self.set_subject("thread", &thread.name, &location);
            self.write_samples("samples", thread.sample_count(process))?;
            self.write_share(window, "share", thread.sample_count(process).map(|_| thread.weight()))?;
        }
        self.write_counters("", &thread.counters)
    }

    fn write_counters(&mut self, prefix: &str, counters: &[CounterTotal]) -> io::Result<()> {
        for counter in counters {
            let json = CounterJson::of(counter);
            let measure = format!("{prefix}{}", counter.name);
            self.write_row(&measure, json.value, counter.unit.symbol(), &counter_note(&json))?;
        }
        Ok(())
    }

    fn write_samples(&mut self, measure: &str, samples: SampleCount) -> io::Result<()> {
        let note = match &samples {
            Ok(_) => String::new(),
            Err(NoSamples::Failed(missing)) => describe_missing(missing),
            Err(NoSamples::Off | NoSamples::Filtered) => Availability::of_samples(&samples).to_string(),
        };
        self.write_row(measure, samples.ok(), "samples", &note)
    }

    fn write_metric(&mut self, metric: &DerivedMetric) -> io::Result<()> {
        let note = match metric.value {
            Some(estimate) if !estimate.is_exact() => format!("margin {}", estimate.margin),
            None if metric.lacks_ticks => "too few ticks".into(),
            _ => String::new(),
        };
        self.write_row(&metric.name, metric.value.map(|estimate| estimate.value), "", &note)
    }

    fn set_subject(&mut self, kind: &str, name: &str, location: &str) {
        self.subject = [kind, name, location].map(escape);
    }

    /// Writes a row about the current subject. The value of something that was not measured is empty.
    fn write_row(
        &mut self,
        measure: &str,
        value: Option<impl ToString>,
        unit: &str,
        note: &str,
    ) -> io::Result<()> {
        let value = value.map(|value| value.to_string()).unwrap_or_default();
        let measurement = [escape(measure), value, unit.into(), escape(note)];
        let cells = self.window.iter().chain(&self.subject).chain(&measurement);
        // An I/O error keeps its kind, by which the command recognises a closed pipe.
        self.out.write_record(cells).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        })
    }
}

/// Returns why a counter has no value, or else what limits the accuracy of its value.
fn counter_note(counter: &CounterJson<'_>) -> String {
    if let Some(reason) = counter.describe_missing() {
        return reason;
    }
    let limits = [
        counter.scaling.is_some().then_some("scaled"),
        counter.user_only.then_some("user only"),
        counter.resolution.is_some().then_some("in steps of 10 ms"),
    ];
    limits.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

//! The sections of a summary that show counters, derived metrics, and the CPUs of a per-CPU window.

use perftap_common::event::Scale;
use perftap_common::metric::RSS;
use unicode_width::UnicodeWidthStr;

use super::layout::{self, SCREEN_WIDTH, fit, mark_scaled, or_dash};
use crate::analysis::{self, CounterTotal, DerivedMetric, MetricKind, Source, Unit, Window};
use crate::support::terminal::Style;
use crate::support::units::{Estimate, TICK_NS, count, percent, rate, reading, share, time};

/// The number of events for which the table of CPUs has room.
const MAX_CPU_EVENTS: usize = 3;

/// Renders the perf events on the left, and the counters from `/proc` on the right.
pub fn render_totals(window: &Window) -> Vec<String> {
    let mut events = Vec::new();
    let mut procfs_counters = Vec::new();
    for counter in &window.counters {
        // The figures of GPUs have a line of their own.
        let Some(measured) = counter.outcome.as_ref().ok().filter(|count| count.source != Source::Gpu) else {
            continue;
        };
        // A job that has ended holds nothing, which goes without saying.
        if counter.name == RSS && measured.value == 0 {
            continue;
        }
        let name = match counter.name.as_str() {
            RSS => format!("{RSS} at the end"),
            name => fit(name, 26),
        };
        let value = match &counter.scale {
            Some(scale) => converted(measured.value as f64, scale),
            None => reading(&counter.name, measured.value, counter.unit),
        };
        if measured.source == Source::Procfs {
            procfs_counters.push([name, value]);
        } else if let Some(scaling) = measured.scaling {
            let time_counted = percent(scaling.running_ns, scaling.enabled_ns);
            events.push([name, format!("~{value}"), format!("from {time_counted}")]);
        } else {
            let per_second = match window.duration_ns {
                Some(duration_ns) if counter.unit == Unit::Events && measured.value > 0 => {
                    let each_second = measured.value as f64 * 1e9 / duration_ns.max(1) as f64;
                    match &counter.scale {
                        Some(scale) => converted(each_second, scale) + "/s",
                        None => rate(each_second),
                    }
                }
                _ => String::new(),
            };
            events.push([name, value, per_second]);
        }
    }
    if events.is_empty() {
        return layout::columns("<>", procfs_counters.into_iter().map(Vec::from).collect());
    }
    let mut rows = Vec::new();
    for index in 0..events.len().max(procfs_counters.len()) {
        let mut row = Vec::from(events.get(index).cloned().unwrap_or_default());
        // An empty column widens the gap between the two halves.
        row.push(String::new());
        row.extend(procfs_counters.get(index).cloned().unwrap_or_default());
        rows.push(row);
    }
    layout::columns("<>><<>", rows)
}

/// Formats a raw count in the unit of its event's scale, with at least three significant digits.
pub fn converted(raw: f64, scale: &Scale) -> String {
    let value = raw * scale.factor;
    let number = match value {
        100.0.. => count(value.round() as u64),
        0.0 => "0".into(),
        10.0.. => format!("{value:.1}"),
        1.0.. => format!("{value:.2}"),
        0.1.. => format!("{value:.3}"),
        _ => format!("{value:.2e}"),
    };
    format!("{number} {}", fit(&scale.unit, 12)).trim_end().into()
}

/// Renders the user's own metrics, even those without a value, and the built-in metrics whose events were
/// counted. The rates and the metrics of busy CPUs and of GPUs are left out, since other lines show them.
pub fn render_metrics(metrics: &[DerivedMetric]) -> Vec<String> {
    let is_shown = |metric: &&DerivedMetric| match metric.kind {
        MetricKind::Builtin => {
            (metric.value.is_some() || metric.lacks_ticks)
                && !["cpus", "gpus-busy", "gpu-watts"].contains(&&*metric.name)
        }
        MetricKind::UserDefined => true,
        MetricKind::Rate => false,
    };
    let shown: Vec<&DerivedMetric> = metrics.iter().filter(is_shown).collect();
    let mut rows: Vec<Vec<String>> = shown
        .iter()
        .map(|metric| {
            vec![
                fit(&metric.name, 22),
                mark_scaled(metric.value.map_or("no value".into(), Estimate::text), metric.is_scaled),
            ]
        })
        .collect();
    let column_width = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    // Each of the three columns has two spaces before it.
    let formula_width = SCREEN_WIDTH.saturating_sub(column_width(0) + column_width(1) + 6);
    for (row, metric) in rows.iter_mut().zip(&shown) {
        row.push(fit(&format!("= {}", metric.formula), formula_width));
    }
    let mut lines = layout::columns("<><", rows);

    let too_coarse: Vec<&str> =
        shown.iter().filter(|metric| metric.lacks_ticks).map(|metric| &*metric.name).collect();
    if !too_coarse.is_empty() {
        let names = too_coarse.join(", ");
        let note = format!("There are too few of /proc's 10 ms ticks for {names}; take a longer window.");
        lines.extend(layout::wrap("  ", &note));
    }
    lines
}

/// Renders a row for each CPU of a per-CPU window, and a row for their sum.
pub fn render_cpus(window: &Window, style: Style) -> Vec<String> {
    let (true, Some(duration_ns), Some(start_skew_ns)) =
        (window.is_per_cpu, window.duration_ns, window.start_skew_ns)
    else {
        return Vec::new();
    };
    let events: Vec<&CounterTotal> = window
        .counters
        .iter()
        .filter(|counter| {
            counter.unit == Unit::Events
                && counter.outcome.as_ref().is_ok_and(|count| count.source != Source::Gpu)
        })
        .take(MAX_CPU_EVENTS)
        .collect();
    let cpu_row = |name: String, counters: &[CounterTotal], cpu_count: usize| {
        let mut row = vec![name, or_dash(busy_share(counters, duration_ns.saturating_mul(cpu_count as u64)))];
        for event in &events {
            let value = analysis::counter_value(counters, &event.name);
            let cell = or_dash(match &event.scale {
                Some(scale) => value.map(|value| converted(value as f64, scale)),
                None => value.map(count),
            });
            let is_scaled = counters.iter().any(|counter| counter.name == event.name && counter.is_scaled());
            row.push(mark_scaled(cell, is_scaled));
        }
        row
    };
    let mut heading = layout::row(&["CPU", "busy"]);
    heading.extend(events.iter().map(|event| fit(&event.name, 19)));
    let mut rows = vec![heading];
    rows.extend(window.counters_by_cpu.iter().map(|(cpu, counters)| cpu_row(cpu.to_string(), counters, 1)));
    rows.push(cpu_row("all".into(), &window.counters, window.counters_by_cpu.len()));

    let stopped =
        window.stop_skew_ns.map(|skew_ns| format!(", stopped within {}", time(skew_ns))).unwrap_or_default();
    let title = format!("{} (started within {}{stopped})", style.bold("CPUs"), time(start_skew_ns));
    layout::titled_table(title, ">>>>>", rows, style)
}

/// Formats the user and system time as a share of the CPU time that was available.
fn busy_share(counters: &[CounterTotal], available_ns: u64) -> Option<String> {
    let user_ns = analysis::counter_value(counters, "user-time")?;
    let system_ns = analysis::counter_value(counters, "system-time")?;
    // Clock ticks can add up to a little more than the time that was available.
    let busy_ns = user_ns.saturating_add(system_ns).min(available_ns);
    Some(share(busy_ns, available_ns, available_ns / TICK_NS))
}

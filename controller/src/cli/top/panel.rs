//! Turns a window into the rows that `top` shows of it.

use std::cmp::Reverse;

use super::scene::{CounterRow, FunctionRow, WindowPanel};
use crate::analysis::{Amount, CounterSeries, CounterTotal, Function, Unit, Window, hotness, scripts};
use crate::output::text::names;
use crate::support::units::{Estimate, estimated_per_second, plural, reading, time};

const MAX_FUNCTIONS: usize = 100;
const MAX_PLACE_WIDTH: usize = 40;

pub fn of(window: &Window) -> WindowPanel {
    WindowPanel { title: title(window), counters: counter_rows(window), functions: function_rows(window) }
}

fn title(window: &Window) -> String {
    let label = window.label.as_ref().map(|label| format!(" \"{label}\"")).unwrap_or_default();
    let state = if window.is_being_written {
        "open"
    } else if window.is_complete {
        "closed"
    } else {
        "incomplete"
    };
    let length = window.duration_ns.map(|duration_ns| format!(", {}", time(duration_ns))).unwrap_or_default();
    let samples = match window.sample_count() {
        Ok(count) => plural(count as usize, "sample", "samples"),
        Err(_) => "not sampled".into(),
    };
    let damage = window.damage.first().map(|damage| format!("; {damage}")).unwrap_or_default();
    format!("Window {}{label}: {state}{length}, {samples}{damage}", window.number)
}

/// Returns a row for each counter, with those that have no count last.
fn counter_rows(window: &Window) -> Vec<CounterRow> {
    let tick_errors = window.tick_errors();
    // The interval that the rates are taken over, which their margins of error depend on.
    let interval_ns = if window.is_being_written {
        window.series.iter().filter_map(latest_interval_ns).min()
    } else {
        window.duration_ns
    };
    let mut counters: Vec<&CounterTotal> = window.counters.iter().collect();
    counters.sort_by_key(|counter| counter.outcome.is_err());
    let mut rows = Vec::new();
    for counter in counters {
        let total = counter.outcome.as_ref().ok().map(|count| count.value);
        let rate = if counter.unit == Unit::BytesHeld {
            None
        } else if window.is_being_written {
            window.series.iter().filter_map(|series| latest_rate(series, &counter.name)).reduce(|a, b| a + b)
        } else {
            total.zip(window.duration_ns).map(|(total, duration_ns)| per_second(total as f64, duration_ns))
        };
        let margin = per_second(tick_errors.margin(&counter.name), interval_ns.unwrap_or(1));
        rows.push(CounterRow {
            name: counter.name.clone(),
            total: total.map_or("-".into(), |total| reading(&counter.name, total, counter.unit)),
            rate: rate
                .map(|value| estimated_per_second(Estimate { value, margin }, counter.unit))
                .unwrap_or_default(),
        });
    }
    rows
}

fn per_second(amount: f64, interval_ns: u64) -> f64 {
    amount * 1e9 / interval_ns.max(1) as f64
}

fn latest_interval_ns(series: &CounterSeries) -> Option<u64> {
    let interval = series.intervals_ns().last()?;
    Some(interval.end.saturating_sub(interval.start))
}

fn latest_rate(series: &CounterSeries, counter: &str) -> Option<f64> {
    let (_, amounts) = series.counters.iter().find(|(name, _)| name == counter)?;
    Some(per_second(*amounts.last()? as f64, latest_interval_ns(series)?))
}

/// Returns a Python job's own functions, each with the native code that it calls, or any other job's native ones.
fn function_rows(window: &Window) -> Vec<FunctionRow> {
    let total_weight = window.profile.weight();
    let format_share = window.profile.share_formatter();
    let row = |function: &Function, own: Amount, total: Amount| FunctionRow {
        bar_length: own.weight as f64 / total_weight as f64,
        self_share: format_share(own.weight),
        total_share: format_share(total.weight),
        name: function.plain_name().into(),
        module: names::fit_place(function, MAX_PLACE_WIDTH),
    };
    if window.is_python_job {
        let hottest = scripts::functions(&window.profile).into_iter().filter(|script| script.own.samples > 0);
        return hottest
            .take(MAX_FUNCTIONS)
            .map(|script| row(script.symbol, script.own, script.total))
            .collect();
    }
    let mut hottest = hotness::by_function(&window.profile);
    hottest.retain(|hotness| hotness.own_code.samples > 0);
    hottest.sort_by_key(|hotness| Reverse(hotness.own_code.weight));
    hottest
        .iter()
        .take(MAX_FUNCTIONS)
        .map(|hotness| row(hotness.function, hotness.own_code, hotness.total))
        .collect()
}

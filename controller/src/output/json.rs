//! `report --json`. Scripts rely on these names, so they are only ever added to.

use serde_json::{Map, Value, json};

use crate::analysis::scripts::{self, ScriptFunction};
use crate::analysis::{
    Amount, Count, Counter, Missing, MissingStatus, NoSamples, Process, Rate, Region, Samples, Series, Site,
    Source, Thread, ThreadName, Unit, Window, hotness,
};
use crate::support::units::{TICK_NS, is_in_ticks};

pub const SCHEMA: u32 = 1;

pub fn report(session: &str, windows: &[Window]) -> Value {
    let mut fields = json!({"schema": SCHEMA, "session": session});
    fields["windows"] = windows.iter().map(window).collect();
    fields
}

/// Each window also has `stacks`, whose frames are places in its `functions`, innermost first.
pub fn with_stacks(windows: &[Window]) -> Value {
    let mut fields = report(windows.last().map_or("", |window| &window.session), windows);
    for (index, Window { profile, .. }) in windows.iter().enumerate() {
        let mut places = vec![0; profile.code.functions.len()];
        hotness::of(profile).iter().enumerate().for_each(|(place, hotness)| places[hotness.index] = place);
        let stack = |(site, amount): &(Site, Amount)| {
            let frames: Vec<usize> =
                profile.code.frames(site.node).map(|frame| places[frame.function]).collect();
            let thread = &profile.code.thread_names[site.thread_name as usize];
            json!({"thread": thread, "frames": frames, "whole": site.is_whole, "samples": amount.samples, "weight": amount.weight})
        };
        fields["windows"][index]["stacks"] = profile.stacks.iter().map(stack).collect();
    }
    fields
}

/// The fields whose size does not grow with the job's.
pub fn heading(window: &Window) -> Value {
    let metrics = window.metrics();
    let mut values = json!({"cpus": null});
    let mut margins = json!({});
    for metric in &metrics {
        values[&metric.name] = metric.value.map(|estimate| estimate.value).into();
        if let Some(estimate) = metric.value.filter(|estimate| !estimate.is_exact()) {
            margins[&metric.name] = estimate.margin.into();
        }
    }
    json!({
        "index": window.number,
        "label": window.label,
        "start_unix_ns": window.start_unix_ns,
        "duration_ns": window.duration_ns,
        "start_skew_ns": window.start_skew_ns,
        "start_skew_doubt_ns": window.skew_doubt_ns,
        "stop_skew_ns": window.stop_skew_ns,
        "complete": window.is_complete,
        "process_count": window.process_count,
        "thread_count": window.thread_count,
        "trigger": window.cause,
        "filter": window.filter,
        "counters": counters(&window.counters),
        "metrics": values,
        "metric_margins": margins,
        "formulas": metrics.iter().map(|metric| (metric.name.clone(), json!(metric.formula))).collect::<Map<_, _>>(),
        "samples": samples(window),
        "agent_cpu_ns": window.duration_ns.map(|_| window.agent_cpu_ns),
        "warnings": window.warnings,
    })
}

pub fn window(window: &Window) -> Value {
    let mut fields = heading(window);
    // Moved in one by one, since `json!` would copy each.
    fields["functions"] = functions(window).into();
    fields["script_functions"] = script_functions(window).into();
    fields["lines"] = super::text::detail::lines_json(window).into();
    let has_samples = window.all_samples() > 0;
    fields["processes"] = window.processes.iter().map(|own| process(own, has_samples)).collect();
    fields["cpus"] =
        window.cpus.iter().map(|(cpu, own)| json!({"cpu": cpu, "counters": counters(own)})).collect();
    fields["cpu_samples"] =
        window.cpu_samples.iter().map(|(cpu, samples)| json!({"cpu": cpu, "samples": samples})).collect();
    fields["series"] = window.series.iter().map(series).collect();
    fields["regions"] = window.regions.iter().map(|own| region(window, own, has_samples)).collect();
    fields["ranks"] = window.ranks.as_ref().map(|ranks| super::text::ranks::json(window, ranks)).into();
    fields["blocked_in"] = super::text::off_cpu::json(window).into();
    fields
}

fn extend(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

pub fn samples_status(samples: &Samples) -> &'static str {
    match samples {
        Ok(_) => "ok",
        Err(NoSamples::Off) => "off",
        Err(NoSamples::Failed(missing)) => status(missing),
        Err(NoSamples::Filtered) => "filtered",
    }
}

/// Null where there is no count. Scripts rely on 0 in a window that has no sample at all, whose own status says why.
fn sample_count(samples: Samples, window_has_samples: bool) -> Option<u64> {
    if window_has_samples { samples.ok() } else { Some(0) }
}

fn region(window: &Window, region: &Region, has_samples: bool) -> Value {
    json!({
        "path": window.path(region),
        "calls": region.calls,
        "wall_ns": region.wall_ns,
        "self_wall_ns": region.self_wall_ns,
        "samples": sample_count(region.sample_count(), has_samples),
        "self_samples": sample_count(region.self_sample_count(), has_samples),
        "has_all_samples": region.has_all_samples,
        "samples_status": samples_status(&region.sample_count()),
        "counters": counters(&region.counters),
        "self_counters": counters(&region.self_counters),
    })
}

fn series(series: &Series) -> Value {
    let counters: Map<_, _> =
        series.counters.iter().map(|(name, amounts)| (name.clone(), json!(amounts))).collect();
    json!({"host": series.host, "pid": series.pid, "start_ns": series.start_ns, "end_ns": series.end_ns, "counters": counters})
}

pub fn status(missing: &Missing) -> &'static str {
    match missing.status {
        MissingStatus::NotCounted => "not-counted",
        MissingStatus::Unsupported => "unsupported",
        MissingStatus::Denied => "denied",
    }
}

fn missing(missing: &Missing) -> Value {
    json!({"status": status(missing), "why": missing.why})
}

pub fn counters(counters: &[Counter]) -> Map<String, Value> {
    counters.iter().map(|counter| (counter.name.clone(), self::counter(counter))).collect()
}

fn counter(counter: &Counter) -> Value {
    let mut fields = json!({"status": "ok", "value": counter.outcome.as_ref().ok().map(|count| count.value)});
    if counter.unit != Unit::Events {
        fields["unit"] = counter.unit.symbol().into();
    }
    if is_in_ticks(&counter.name) {
        fields["resolution"] = TICK_NS.into();
    }
    match &counter.outcome {
        Ok(Count { source, scaling, .. }) => {
            if let Some(s) = scaling {
                extend(
                    &mut fields,
                    json!({"status": "scaled", "raw": s.raw, "enabled_ns": s.enabled_ns, "running_ns": s.running_ns}),
                );
            }
            if *source == Source::PerfUserOnly {
                fields["user_only"] = true.into();
            }
        }
        Err(why) => extend(&mut fields, missing(why)),
    }
    fields
}

fn samples(window: &Window) -> Value {
    let profile = &window.profile;
    let mut fields = json!({"count": profile.samples(), "whole": profile.whole_samples(), "lost": window.lost_samples, "status": "off"});
    fields["filtered"] = (window.all_samples() - profile.samples()).into();
    if let Some(sampling) = &window.sampling {
        fields["event"] = sampling.event.clone().into();
        match sampling.rate {
            Rate::Hertz(hertz) => fields["frequency"] = hertz.into(),
            Rate::Period(period) => fields["period"] = period.into(),
        }
        let outcome = sampling
            .source
            .as_ref()
            .map(|source| json!({"status": "ok", "user_only": *source == Source::PerfUserOnly}));
        extend(&mut fields, outcome.unwrap_or_else(missing));
    }
    fields
}

fn functions(window: &Window) -> Vec<Value> {
    let whole = window.profile.weight() as f64;
    let function = |hotness: hotness::Hotness<'_>| {
        json!({
            "name": hotness.function.name,
            "module": hotness.function.module,
            "self": hotness.innermost.samples,
            "total": hotness.total.samples,
            "self_with_inlined": hotness.own_code.samples,
            "self_share": hotness.innermost.weight as f64 / whole,
            "total_share": hotness.total.weight as f64 / whole,
        })
    };
    hotness::of(&window.profile).into_iter().map(function).collect()
}

pub fn script_functions(window: &Window) -> Vec<Value> {
    let whole = window.profile.weight() as f64;
    let function = |script: ScriptFunction<'_>| {
        json!({
            "name": script.name.name,
            "file": script.name.file,
            "line": script.name.line,
            "symbol": script.symbol.name,
            "self": script.own.samples,
            "total": script.total.samples,
            "self_share": script.own.weight as f64 / whole,
            "total_share": script.total.weight as f64 / whole,
        })
    };
    scripts::functions(&window.profile).into_iter().map(function).collect()
}

fn process(process: &Process, has_samples: bool) -> Value {
    let name = |named: &ThreadName| json!({"name": named.name, "samples": named.sample_count().ok()});
    let thread = |thread: &Thread| {
        json!({
            "tid": thread.tid,
            "name": thread.name,
            "names": thread.names.iter().map(name).collect::<Vec<_>>(),
            "samples": sample_count(thread.sample_count(process), has_samples),
            "samples_status": samples_status(&thread.sample_count(process)),
            "counters": counters(&thread.counters),
        })
    };
    json!({
        "host": process.host,
        "pid": process.pid,
        "rank": process.rank,
        "command": process.command,
        "samples": sample_count(process.sample_count(), has_samples),
        "samples_status": samples_status(&process.sample_count()),
        "counters": counters(&process.counters),
        "threads": process.threads.iter().map(thread).collect::<Vec<_>>(),
    })
}

//! `report --json`. Scripts rely on these names, so they are only ever added to.

use serde_json::{Map, Value, json};

use crate::analysis::{
    Count, Counter, Missing, MissingStatus, Process, Rate, Series, Source, Unit, Window, hotness,
};

pub const SCHEMA: u32 = 1;

pub fn report(session: &str, windows: &[Window]) -> Value {
    json!({"schema": SCHEMA, "session": session, "windows": windows.iter().map(window).collect::<Vec<_>>()})
}

fn window(window: &Window) -> Value {
    let metrics = window.metrics();
    let mut values = json!({"cpus": null});
    metrics.iter().for_each(|metric| values[&metric.name] = metric.value.into());
    json!({
        "index": window.number,
        "label": window.label,
        "start_unix_ns": window.start_unix_ns,
        "duration_ns": window.duration_ns,
        "start_skew_ns": window.start_skew_ns,
        "stop_skew_ns": window.stop_skew_ns,
        "complete": window.is_complete,
        "counters": counters(&window.counters),
        "metrics": values,
        "formulas": metrics.iter().map(|metric| (metric.name.clone(), json!(metric.formula))).collect::<Map<_, _>>(),
        "samples": samples(window),
        "functions": functions(window),
        "processes": window.processes.iter().map(process).collect::<Vec<_>>(),
        "cpus": window.cpus.iter().map(|(cpu, own)| json!({"cpu": cpu, "counters": counters(own)})).collect::<Vec<_>>(),
        "series": window.series.iter().map(series).collect::<Vec<_>>(),
        "regions": [],
        "agent_cpu_ns": window.duration_ns.map(|_| window.agent_cpu_ns),
        "warnings": window.warnings,
    })
}

fn extend(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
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

fn counters(counters: &[Counter]) -> Map<String, Value> {
    counters.iter().map(|counter| (counter.name.clone(), self::counter(counter))).collect()
}

fn counter(counter: &Counter) -> Value {
    let mut fields = json!({"status": "ok", "value": counter.outcome.as_ref().ok().map(|count| count.value)});
    match counter.unit {
        Unit::Events => {}
        Unit::Nanoseconds => fields["unit"] = "ns".into(),
        Unit::Bytes | Unit::BytesHeld => fields["unit"] = "bytes".into(),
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

fn process(process: &Process) -> Value {
    let threads = process.threads.iter().map(|thread| {
        json!({"tid": thread.tid, "name": thread.name, "samples": thread.samples, "counters": counters(&thread.counters)})
    });
    json!({
        "host": process.host,
        "pid": process.pid,
        "rank": process.rank,
        "command": process.command,
        "samples": process.samples(),
        "counters": counters(&process.counters),
        "threads": threads.collect::<Vec<_>>(),
    })
}

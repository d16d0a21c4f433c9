//! `report --json`. Scripts rely on these names, so they are only ever added to.

use serde_json::{Map, Value, json};

use crate::analysis::{
    Amount, Count, Counter, Missing, MissingStatus, Process, Rate, Region, Series, Site, Source, Unit,
    Window, hotness,
};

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
    metrics.iter().for_each(|metric| values[&metric.name] = metric.value.into());
    json!({
        "index": window.number,
        "label": window.label,
        "start_unix_ns": window.start_unix_ns,
        "duration_ns": window.duration_ns,
        "start_skew_ns": window.start_skew_ns,
        "start_skew_doubt_ns": window.skew_doubt_ns,
        "stop_skew_ns": window.stop_skew_ns,
        "complete": window.is_complete,
        "trigger": window.cause,
        "filter": window.filter,
        "counters": counters(&window.counters),
        "metrics": values,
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
    fields["lines"] = super::detail::lines_json(window).into();
    fields["processes"] = window.processes.iter().map(process).collect();
    fields["cpus"] =
        window.cpus.iter().map(|(cpu, own)| json!({"cpu": cpu, "counters": counters(own)})).collect();
    fields["cpu_samples"] =
        window.cpu_samples.iter().map(|(cpu, samples)| json!({"cpu": cpu, "samples": samples})).collect();
    fields["series"] = window.series.iter().map(series).collect();
    fields["regions"] = window.regions.iter().map(|own| region(window, own)).collect();
    fields["ranks"] = window.ranks.as_ref().map(|ranks| super::ranks::json(window, ranks)).into();
    fields["blocked_in"] = super::off_cpu::json(window).into();
    fields
}

fn extend(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

fn region(window: &Window, region: &Region) -> Value {
    json!({
        "path": window.path(region),
        "calls": region.calls,
        "wall_ns": region.wall_ns,
        "self_wall_ns": region.self_wall_ns,
        "samples": region.samples,
        "self_samples": region.self_samples,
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

//! One window on one screen.

use std::cmp::Reverse;

use super::detail;
use super::tasks::{self, Tasks};
use super::text::{self, Style, WIDTH, fit};
use crate::analysis::calls;
use crate::analysis::hotness::{self, Hotness};
use crate::analysis::{self, Amount, Counter, Metric, MetricKind, Rate, Source, Unit, Window};
use crate::units::{count, number, percent, plural, rate, reading, time};

const FUNCTIONS: usize = 10;
const JIT_FUNCTIONS: usize = 5;
const REGIONS: usize = 12;
const TASKS: usize = 4;
const MODULE_WIDTH: usize = 20;

pub fn render(window: &Window, style: Style) -> String {
    compose(window, FUNCTIONS, |_| Vec::new(), style)
}

/// With `most` functions, and then the hottest one's callers and callees, and the hottest lines.
pub fn in_depth(window: &Window, most: usize, style: Style) -> String {
    let more = |hotness: &[Hotness<'_>]| {
        let hottest = hotness.iter().max_by_key(|hotness| (hotness.own_code.weight, Reverse(hotness.index)));
        let around = hottest.map(|hottest| {
            detail::neighbours(window, &calls::neighbours(&window.profile, hottest.index), TASKS, style)
        });
        vec![around.unwrap_or_default(), detail::lines(window, None, most.div_ceil(2), style)]
    };
    compose(window, most, more, style)
}

/// Below the window's title, and above what it could not see.
pub fn around(window: &Window, sections: Vec<Vec<String>>, style: Style) -> String {
    let mut heading = heading(window, &window.metrics(), style);
    heading
        .extend(window.filter.iter().flat_map(|filter| text::wrapped("  ", &format!("samples in {filter}"))));
    text::sections([vec![heading], sections, vec![unseen(window, style)]].concat())
}

fn compose(
    window: &Window,
    most: usize,
    more: impl Fn(&[Hotness<'_>]) -> Vec<Vec<String>>,
    style: Style,
) -> String {
    let hotness = hotness::of(&window.profile);
    let metrics = window.metrics();
    let first = vec![
        heading(window, &metrics, style),
        counters(window),
        derived(&metrics),
        cpus(window, style),
        super::ranks::spread(window, style),
        functions(window, &hotness, most, style),
        jit_functions(window, &hotness, style),
    ];
    let last = vec![
        super::regions::render(window, REGIONS.max(most), style),
        busiest(window, style),
        super::off_cpu::threads(window, 2 * TASKS, style),
        super::off_cpu::stacks(window, TASKS, style),
        unseen(window, style),
    ];
    text::sections([first, more(&hotness), last].concat())
}

fn heading(window: &Window, metrics: &[Metric], style: Style) -> Vec<String> {
    let label = window.label.as_ref().map(|label| format!(" \"{}\"", fit(label, 32))).unwrap_or_default();
    let session =
        Some(&window.session).filter(|name| !name.is_empty()).map(|name| format!(" of {}", fit(name, 20)));
    let title = style.bold(&format!("Window {}{label}{}", window.number, session.unwrap_or_default()));
    let mut lines =
        vec![if window.is_complete { title } else { format!("{title} {}", style.warning("(incomplete)")) }];
    if let Some(duration) = window.duration_ns {
        let threads = window.processes.iter().map(|process| process.threads.len()).sum();
        let busy = metrics.iter().find(|metric| metric.name == "cpus").and_then(|metric| metric.value);
        let mut facts = vec![time(duration)];
        if window.is_per_cpu {
            facts.extend(busy.map(|busy| format!("{busy:.2} of {} CPUs busy", window.cpus.len())));
        } else {
            facts.extend(busy.map(|busy| format!("{busy:.2} CPUs busy")));
            facts.extend([
                plural(window.processes.len(), "process", "processes"),
                plural(threads, "thread", "threads"),
            ]);
        }
        lines.push(format!("  {}; perftap used {}", facts.join(", "), time(window.agent_cpu_ns)));
    }
    lines.extend(window.cause.iter().flat_map(|cause| text::wrapped("  ", &format!("fired by {cause}"))));
    lines.extend(super::ranks::headlines(window).iter().flat_map(|sentence| text::wrapped("  ", sentence)));
    lines
}

/// The events on the left, and the figures from `/proc` on the right.
fn counters(window: &Window) -> Vec<String> {
    let (mut events, mut figures) = (Vec::new(), Vec::new());
    for counter in &window.counters {
        let Ok(measured) = counter.outcome else { continue };
        let name = fit(&counter.name, 26);
        if measured.source == Source::Procfs {
            figures.push([name, reading(&counter.name, measured.value, counter.unit)]);
            continue;
        }
        let per_second = window.duration_ns.filter(|_| counter.unit == Unit::Events && measured.value > 0);
        let note = match measured.scaling {
            Some(scaling) => format!("from {}", percent(scaling.running_ns, scaling.enabled_ns)),
            None => {
                per_second.map(|ns| rate(measured.value as f64 * 1e9 / ns.max(1) as f64)).unwrap_or_default()
            }
        };
        let estimate = if measured.scaling.is_some() { "~" } else { "" };
        events.push([
            name,
            format!("{estimate}{}", reading(&counter.name, measured.value, counter.unit)),
            note,
        ]);
    }
    if events.is_empty() {
        return text::columns("<>", figures.into_iter().map(Vec::from).collect());
    }
    let row = |index: usize| {
        let (event, figure) = (events.get(index).cloned(), figures.get(index).cloned());
        event
            .unwrap_or_default()
            .into_iter()
            .chain([String::new()])
            .chain(figure.unwrap_or_default())
            .collect()
    };
    text::columns("<>><<>", (0..events.len().max(figures.len())).map(row).collect())
}

/// The user's own metrics even where they have no value, and the built-in ones that have.
fn derived(metrics: &[Metric]) -> Vec<String> {
    let is_shown = |metric: &&Metric| match metric.kind {
        MetricKind::Builtin => metric.value.is_some() && metric.name != "cpus",
        MetricKind::Own => true,
        MetricKind::Rate => false,
    };
    let row = |metric: &Metric| {
        vec![
            fit(&metric.name, 22),
            metric.value.map_or("no value".into(), number),
            fit(&format!("= {}", metric.formula), 42),
        ]
    };
    text::columns("<><", metrics.iter().filter(is_shown).map(row).collect())
}

/// A row for each CPU, with as many of the events as fit.
fn cpus(window: &Window, style: Style) -> Vec<String> {
    let Some((duration, start_skew)) =
        window.duration_ns.zip(window.start_skew_ns).filter(|_| window.is_per_cpu)
    else {
        return Vec::new();
    };
    let events =
        window.counters.iter().filter(|counter| counter.unit == Unit::Events && counter.outcome.is_ok());
    let names: Vec<&str> = events.map(|counter| &*counter.name).take(3).collect();
    let row = |cpu: String, counters: &[Counter], cpus: usize| {
        let busy = analysis::value(counters, "user-time").zip(analysis::value(counters, "system-time"));
        let available = duration.saturating_mul(cpus as u64);
        // Ticks can add up to a little more than the time that there was.
        let busy = busy.map(|(user, system)| percent(user.saturating_add(system).min(available), available));
        let counts = names.iter().map(|name| analysis::value(counters, name).map(count));
        [Some(cpu), busy].into_iter().chain(counts).map(|cell| cell.unwrap_or_else(|| "-".into())).collect()
    };
    let mut rows =
        vec![["CPU", "busy"].into_iter().chain(names.iter().copied()).map(|name| fit(name, 19)).collect()];
    rows.extend(window.cpus.iter().map(|(cpu, counters)| row(cpu.to_string(), counters, 1)));
    rows.push(row("all".into(), &window.counters, window.cpus.len()));
    let stopped =
        window.stop_skew_ns.map(|skew| format!(", stopped within {}", time(skew))).unwrap_or_default();
    let mut lines = vec![format!("{} (started within {}{stopped})", style.bold("CPUs"), time(start_skew))];
    lines.extend(text::table(">>>>>", rows, style));
    lines
}

fn functions(window: &Window, hotness: &[Hotness<'_>], most: usize, style: Style) -> Vec<String> {
    let Some(sampling) =
        window.sampling.as_ref().filter(|sampling| sampling.source.is_ok() || !hotness.is_empty())
    else {
        return Vec::new();
    };
    let how = match sampling.rate {
        Rate::Hertz(hertz) => format!("of {} at {hertz} Hz", fit(&sampling.event, 26)),
        Rate::Period(period) => format!("of {}, one in {}", fit(&sampling.event, 26), count(period)),
    };
    let how = window.filter.as_ref().map_or(how, |filter| format!("in {}", fit(filter, 40)));
    if hotness.is_empty() {
        return vec![format!("{} {how}", style.bold("No samples"))];
    }
    let samples = plural(window.profile.samples() as usize, "sample", "samples");
    let mut lines = vec![format!("{} ({samples} {how})", style.bold("Hottest functions"))];
    lines.extend(ranking(window, hotness, |hotness| hotness.own_code, most, style));
    lines
}

/// The time of an interpreted function is in its interpreter's code, so the table above hides it.
fn jit_functions(window: &Window, hotness: &[Hotness<'_>], style: Style) -> Vec<String> {
    let called: u64 =
        hotness.iter().map(|h| h.innermost_jit.samples.saturating_sub(h.own_code.samples)).sum();
    if called <= window.profile.samples() / 10 {
        return Vec::new();
    }
    let mut lines =
        vec![format!("{} (with the native code that each calls)", style.bold("Hottest script functions"))];
    lines.extend(ranking(window, hotness, |hotness| hotness.innermost_jit, JIT_FUNCTIONS, style));
    lines
}

fn ranking(
    window: &Window,
    hotness: &[Hotness<'_>],
    by: fn(&Hotness<'_>) -> Amount,
    most: usize,
    style: Style,
) -> Vec<String> {
    let mut ranked: Vec<&Hotness<'_>> = hotness.iter().filter(|hotness| by(hotness).samples > 0).collect();
    ranked.sort_by_key(|hotness| Reverse(by(hotness).weight));
    ranked.truncate(most);
    let module_width =
        ranked.iter().map(|h| h.function.module.len()).max().unwrap_or(0).clamp("module".len(), MODULE_WIDTH);
    let name_width = WIDTH - module_width - "  100.0%  100.0%    ".len();
    let whole = window.profile.weight();
    let row = |hotness: &&Hotness<'_>| {
        let name = &hotness.function.name;
        let with_inlined = hotness
            .mostly_in
            .map(|inner| format!("{name} > {}", inner.name))
            .filter(|both| both.len() <= name_width);
        vec![
            percent(by(hotness).weight, whole),
            percent(hotness.total.weight, whole),
            fit(with_inlined.as_ref().unwrap_or(name), name_width),
            fit(&hotness.function.module, module_width),
        ]
    };
    let heading = ["self", "total", "function", "module"].map(String::from).into();
    text::table(">><<", [heading].into_iter().chain(ranked.iter().map(row)).collect(), style)
}

/// The busiest processes, or the busiest threads of the only process.
fn busiest(window: &Window, style: Style) -> Vec<String> {
    let (title, tasks) = match window.processes.len() {
        1 => ("threads", Tasks::threads(window)),
        _ => ("processes", Tasks::processes(window)),
    };
    let total = tasks.rows().len();
    if total < 2 {
        return Vec::new();
    }
    let rows =
        [tasks.heading().map(String::from).into()].into_iter().chain(tasks.rows().take(TASKS)).collect();
    let shown = if total > TASKS { format!("{TASKS} of {}; ", count(total as u64)) } else { String::new() };
    let mut lines = vec![format!(
        "{} ({shown}counts include what each spawned)",
        style.bold(&format!("Busiest {title}"))
    )];
    lines.extend(text::table(tasks::ALIGNMENT, rows, style));
    lines
}

fn unseen(window: &Window, style: Style) -> Vec<String> {
    if window.warnings.is_empty() {
        return vec![format!("{}: nothing that perftap knows of", style.bold("Not seen"))];
    }
    let items = window.warnings.iter().flat_map(|warning| text::wrapped("  - ", warning));
    [style.warning("Not seen")].into_iter().chain(items).collect()
}

//! One window on one screen.

use std::cmp::Reverse;

use unicode_width::UnicodeWidthStr;

use super::detail;
use super::tasks::{self, Tasks};
use super::terminal::{self, Style, WIDTH, fit};
use crate::analysis::calls;
use crate::analysis::hotness::{self, Hotness};
use crate::analysis::scripts::{self, Scripts};
use crate::analysis::{self, Amount, Counter, Function, Metric, MetricKind, Rate, Source, Unit, Window};
use crate::support::units::{Estimate, TICK_NS, count, percent, plural, rate, reading, share, time};

const FUNCTIONS: usize = 10;

const REGIONS: usize = 12;
const TASKS: usize = 4;
const MODULE_WIDTH: usize = 20;

/// With fewer samples, chance alone can move a share by more than 5 points.
const ENOUGH_SAMPLES: u64 = 384;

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
    heading.extend(
        window.filter.iter().flat_map(|filter| terminal::wrapped("  ", &format!("samples in {filter}"))),
    );
    terminal::sections([vec![heading], sections, vec![unseen(window, style)]].concat())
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
        script_functions(window, &hotness, most.div_ceil(2), style),
    ];
    let last = vec![
        super::regions::render(window, REGIONS.max(most), style),
        busiest(window, style),
        super::off_cpu::threads(window, 2 * TASKS, style),
        super::off_cpu::stacks(window, TASKS, style),
        unseen(window, style),
    ];
    terminal::sections([first, more(&hotness), last].concat())
}

fn heading(window: &Window, metrics: &[Metric], style: Style) -> Vec<String> {
    let label = window.label.as_ref().map(|label| format!(" \"{}\"", fit(label, 32))).unwrap_or_default();
    let session =
        Some(&window.session).filter(|name| !name.is_empty()).map(|name| format!(" of {}", fit(name, 20)));
    let title = style.bold(&format!("Window {}{label}{}", window.number, session.unwrap_or_default()));
    let mut lines =
        vec![if window.is_complete { title } else { format!("{title} {}", style.warning("(incomplete)")) }];
    if let Some(duration) = window.duration_ns {
        let busy = metrics.iter().find(|metric| metric.name == "cpus").and_then(|metric| metric.value);
        let busy =
            busy.map(|busy| if busy.margin < 0.01 { format!("{:.2}", busy.value) } else { busy.brief() });
        let mut facts = vec![time(duration)];
        if window.is_per_cpu {
            facts.extend(busy.map(|busy| format!("{busy} of {} CPUs busy", window.cpus.len())));
        } else {
            facts.extend(busy.map(|busy| format!("{busy} CPUs busy")));
            facts.extend([
                plural(window.process_count as usize, "process", "processes"),
                plural(window.thread_count as usize, "thread", "threads"),
            ]);
        }
        lines.push(format!("  {}; perftap used {}", facts.join(", "), time(window.agent_cpu_ns)));
    }
    lines.extend(window.cause.iter().flat_map(|cause| terminal::wrapped("  ", &format!("fired by {cause}"))));
    lines.extend(
        super::ranks::headlines(window).iter().flat_map(|sentence| terminal::wrapped("  ", sentence)),
    );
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
        return terminal::columns("<>", figures.into_iter().map(Vec::from).collect());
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
    terminal::columns("<>><<>", (0..events.len().max(figures.len())).map(row).collect())
}

/// The user's own metrics even where they have no value, and the built-in ones whose events were counted.
fn derived(metrics: &[Metric]) -> Vec<String> {
    let is_shown = |metric: &&Metric| match metric.kind {
        MetricKind::Builtin => (metric.value.is_some() || metric.lacks_ticks) && metric.name != "cpus",
        MetricKind::Own => true,
        MetricKind::Rate => false,
    };
    let cells =
        |metric: &Metric| [fit(&metric.name, 22), metric.value.map_or("no value".into(), Estimate::text)];
    let shown: Vec<&Metric> = metrics.iter().filter(is_shown).collect();
    let widths =
        [0, 1].map(|column| shown.iter().map(|metric| cells(metric)[column].width()).max().unwrap_or(0));
    let formula_width = WIDTH.saturating_sub(widths[0] + widths[1] + 6);
    let row = |metric: &&Metric| {
        cells(metric).into_iter().chain([fit(&format!("= {}", metric.formula), formula_width)]).collect()
    };
    let mut lines = terminal::columns("<><", shown.iter().map(row).collect());
    let coarse: Vec<&str> =
        shown.iter().filter(|metric| metric.lacks_ticks).map(|metric| &*metric.name).collect();
    if !coarse.is_empty() {
        let note = format!(
            "There are too few of /proc's 10 ms ticks for {}; take a longer window.",
            coarse.join(", ")
        );
        lines.extend(terminal::wrapped("  ", &note));
    }
    lines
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
        let busy = busy.map(|(user, system)| {
            share(user.saturating_add(system).min(available), available, available / TICK_NS)
        });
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
    lines.extend(terminal::table(">>>>>", rows, style));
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
    let mut ranked: Vec<&Hotness<'_>> =
        hotness.iter().filter(|hotness| hotness.own_code.samples > 0).collect();
    ranked.sort_by_key(|hotness| Reverse(hotness.own_code.weight));
    let ranked = ranked.into_iter().take(most).map(|hotness| Ranked {
        function: hotness.function,
        mostly_in: hotness.mostly_in,
        own: hotness.own_code,
        total: hotness.total,
    });
    lines.extend(ranking(window, &ranked.collect::<Vec<_>>(), style));
    let taken = window.profile.samples();
    if taken < ENOUGH_SAMPLES {
        // This is the 95% interval of a share of one half, which is the least certain.
        let points = 98.0 / (taken as f64).sqrt();
        lines.push(style.dim(&format!("  With so few samples, a share can be off by {points:.0} points.")));
    }
    lines
}

/// The time of an interpreted function is in its interpreter's code, so the table above hides it.
fn script_functions(window: &Window, hotness: &[Hotness<'_>], most: usize, style: Style) -> Vec<String> {
    let scripts = scripts::functions(&window.profile);
    let in_scripts: u64 = scripts.iter().map(|script| script.own.samples).sum();
    let places = Scripts::of(&window.profile.code).places;
    let compiled = hotness.iter().filter(|hotness| places[hotness.index].is_some());
    let in_own_code: u64 = compiled.map(|hotness| hotness.own_code.samples).sum();
    if in_scripts.saturating_sub(in_own_code) <= window.profile.samples() / 10 {
        return Vec::new();
    }
    let ranked = scripts.iter().filter(|script| script.own.samples > 0).take(most).map(|script| Ranked {
        function: script.symbol,
        mostly_in: None,
        own: script.own,
        total: script.total,
    });
    let mut lines =
        vec![format!("{} (with the native code that each calls)", style.bold("Hottest script functions"))];
    lines.extend(ranking(window, &ranked.collect::<Vec<_>>(), style));
    lines
}

/// A row of a table of functions.
struct Ranked<'a> {
    function: &'a Function,
    mostly_in: Option<&'a Function>,
    own: Amount,
    total: Amount,
}

fn ranking(window: &Window, ranked: &[Ranked<'_>], style: Style) -> Vec<String> {
    let module_width = ranked
        .iter()
        .map(|row| row.function.module.len())
        .max()
        .unwrap_or(0)
        .clamp("module".len(), MODULE_WIDTH);
    let name_width = WIDTH - module_width - "  100.0%  100.0%    ".len();
    let share = window.profile.shares();
    let row = |ranked: &Ranked<'_>| {
        let name = &ranked.function.name;
        let with_inlined = ranked
            .mostly_in
            .map(|inner| format!("{name} > {}", inner.name))
            .filter(|both| both.len() <= name_width);
        vec![
            share(ranked.own.weight),
            share(ranked.total.weight),
            fit(with_inlined.as_ref().unwrap_or(name), name_width),
            fit(&ranked.function.module, module_width),
        ]
    };
    let heading = ["self", "total", "function", "module"].map(String::from).into();
    terminal::table(">><<", [heading].into_iter().chain(ranked.iter().map(row)).collect(), style)
}

/// The busiest processes, or the busiest threads of the only process.
fn busiest(window: &Window, style: Style) -> Vec<String> {
    let (title, tasks) = match window.processes.len() {
        1 => ("threads", Tasks::threads(window)),
        _ => ("processes", Tasks::processes(window)),
    };
    let total = tasks.count();
    if total < 2 {
        return Vec::new();
    }
    let rows =
        [tasks.heading().map(String::from).into()].into_iter().chain(tasks.rows(TASKS, TASKS)).collect();
    let shown = if total > TASKS { format!("{TASKS} of {}; ", count(total as u64)) } else { String::new() };
    let mut lines = vec![format!(
        "{} ({shown}counts include what each spawned)",
        style.bold(&format!("Busiest {title}"))
    )];
    lines.extend(terminal::table(tasks::ALIGNMENT, rows, style));
    lines
}

fn unseen(window: &Window, style: Style) -> Vec<String> {
    if window.warnings.is_empty() {
        return vec![format!("{}: nothing that perftap knows of", style.bold("Not seen"))];
    }
    let items = window.warnings.iter().flat_map(|warning| terminal::wrapped("  - ", warning));
    [style.warning("Not seen")].into_iter().chain(items).collect()
}

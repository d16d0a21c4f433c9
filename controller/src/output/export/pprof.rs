//! A pprof profile, gzipped. Windows and threads are labels of the samples.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::proto::profile::{Function, Label, Line, Location, Mapping, Profile, Sample, ValueType};
use super::{CUT, caveats, profile_of, qualified, sample_ns};
use crate::analysis::{Place, Rate, Window};
use crate::output::text::terminal::printable;
use crate::support::table::Table;

/// Ids count from 1, and strings from an empty one.
#[derive(Default)]
struct Tables {
    strings: Table<String>,
    modules: Table<u32>,
    functions: Table<(u32, u32)>,
    locations: Table<(u32, Vec<Line>)>,
}

impl Tables {
    fn text(&mut self, text: &str) -> u32 {
        self.strings.number(text.into())
    }

    fn location(
        &mut self,
        module: &str,
        names: impl Iterator<Item = String>,
        mut source: Option<&(String, u32)>,
    ) -> u32 {
        let line = |name: String| {
            let (file, line) = source.take().map_or(("", 0), |(file, line)| (file, *line));
            let function = (self.text(&name), self.text(file));
            Line { function: self.functions.number(function) + 1, line }
        };
        let (lines, module) = (names.map(line).collect(), self.text(module));
        self.locations.number((self.modules.number(module) + 1, lines)) + 1
    }

    fn label(&mut self, key: &str, text: &str) -> Label {
        Label { key: self.text(key), text: self.text(text) }
    }
}

/// What a window's weights are, and how many of that unit each stands for.
fn measure(window: &Window, is_off_cpu: bool) -> Option<(&str, &'static str, u64)> {
    if is_off_cpu {
        return Some(("blocked", "nanoseconds", 1));
    }
    let sampling = window.sampled()?;
    Some(match (sample_ns(window), sampling.rate) {
        (Some(ns), _) => ("cpu", "nanoseconds", ns),
        (None, Rate::Period(period)) => (&sampling.event, "count", period),
        (None, Rate::Hertz(_)) => (&sampling.event, "count", 1),
    })
}

/// The module at the root of the heaviest stack, preferring the main threads'.
fn program(windows: &[Window], is_off_cpu: bool) -> Option<&str> {
    let roots = windows.iter().map(|window| profile_of(window, is_off_cpu)).flat_map(|profile| {
        profile.stacks.iter().filter_map(|(site, amount)| {
            let root = &profile.code.functions[profile.code.frames(site.node).last()?.function];
            Some((!root.module.contains(".so") && site.is_whole, amount.weight, &*root.module))
        })
    });
    roots.max().map(|(.., module)| module)
}

pub fn write(windows: &[Window], is_off_cpu: bool, out: &mut dyn Write) -> io::Result<()> {
    let (mut tables, mut samples, mut kinds) = (Tables::default(), Vec::new(), Table::default());
    tables.text("");
    // pprof takes the first mapping for the program.
    if let Some(program) = program(windows, is_off_cpu) {
        let name = tables.text(program);
        tables.modules.number(name);
    }
    kinds.number((if is_off_cpu { "waits" } else { "samples" }, "count"));
    windows
        .iter()
        .filter_map(|window| measure(window, is_off_cpu))
        .for_each(|(name, unit, _)| _ = kinds.number((name, unit)));
    for (window, (name, unit, scale)) in
        windows.iter().filter_map(|window| Some((window, measure(window, is_off_cpu)?)))
    {
        let profile = profile_of(window, is_off_cpu);
        let code = &profile.code;
        let location = |place: &Place| {
            let names = place.frames.iter().map(|frame| qualified(&code.functions[frame.function]));
            tables.location(&code.functions[place.frames[0].function].module, names, place.line.as_ref())
        };
        let locations: Vec<u32> = code.places.iter().map(location).collect();
        let mut labels = vec![tables.label("window", &window.number.to_string())];
        labels.extend(window.label.iter().map(|label| tables.label("label", label)));
        for (site, amount) in &profile.stacks {
            let cut = (!site.is_whole).then(|| tables.location(CUT, [CUT.into()].into_iter(), None));
            let mut values = vec![0; kinds.all.len()];
            (values[0], values[kinds.number((name, unit)) as usize]) =
                (amount.samples, amount.weight.saturating_mul(scale));
            samples.push(Sample {
                locations: code
                    .locations(site.node)
                    .map(|location| locations[location as usize])
                    .chain(cut)
                    .collect(),
                values,
                labels: labels
                    .iter()
                    .cloned()
                    .chain([tables.label("thread", &code.thread_names[site.thread_name as usize])])
                    .collect(),
            });
        }
    }
    // pprof prints these as they are.
    let warnings = windows.iter().flat_map(|window| {
        caveats(window).map(|caveat| format!("window {}: {}", window.number, printable(&caveat)))
    });
    let sampled = windows.iter().filter(|window| measure(window, is_off_cpu).is_some());
    let profile = Profile {
        sample_types: kinds
            .all
            .iter()
            .map(|(name, unit)| ValueType { name: tables.text(name), unit: tables.text(unit) })
            .collect(),
        samples,
        comments: warnings.map(|warning| tables.text(&warning)).collect(),
        mappings: (1..)
            .zip(tables.modules.all)
            .map(|(id, file)| Mapping { id, file, has_functions: true })
            .collect(),
        locations: (1..)
            .zip(tables.locations.all)
            .map(|(id, (mapping, lines))| Location { id, mapping, lines })
            .collect(),
        functions: (1..)
            .zip(tables.functions.all)
            .map(|(id, (name, file))| Function { id, name, file })
            .collect(),
        strings: tables.strings.all,
        time_ns: windows.iter().filter_map(|window| window.start_unix_ns).min().unwrap_or(0),
        duration_ns: sampled.filter_map(|window| window.duration_ns).fold(0, u64::saturating_add),
    };
    let mut zipped = GzEncoder::new(out, Compression::fast());
    zipped.write_all(&profile.encode_to_vec())?;
    zipped.finish().map(drop)
}

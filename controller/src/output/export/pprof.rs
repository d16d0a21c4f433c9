//! pprof's gzipped protocol buffer. The window and the thread of a sample become its labels.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::exporter::{ExportRequest, Exporter, Layout, Position};
use super::proto::profile as proto;
use super::shared::{caveats, cpu_ns_per_weight, first_start_unix_ns, profile_of};
use crate::analysis::{Function, Rate, StackTables, SymbolizedLocation, TimeKind, Window};
use crate::output::stacks::{TRUNCATED_FRAME, frame_name};
use crate::recording::merge::IndexSet;
use crate::support::terminal::printable;

pub const EXPORTER: Exporter = Exporter {
    name: "pprof",
    help: "For `go tool pprof`",
    has_timeline: false,
    needs_stacks: true,
    mixes_samples: false,
    is_binary: true,
    supports_off_cpu: true,
    extension: "pb.gz",
    layout: Layout::WholeFile,
    write,
};

fn write(request: &ExportRequest<'_>, out: &mut dyn Write) -> io::Result<()> {
    let mut gzip = GzEncoder::new(out, Compression::fast());
    gzip.write_all(&build_profile(request).encode_to_vec())?;
    gzip.finish()?;
    Ok(())
}

fn build_profile(request: &ExportRequest<'_>) -> proto::Profile {
    let &ExportRequest { windows, is_off_cpu, position } = request;
    let sampled: Vec<(&Window, Weighting<'_>)> =
        windows.iter().filter_map(|window| Some((window, Weighting::of(window, is_off_cpu)?))).collect();

    // A server of profiles makes a series of each set of labels, so every window would begin new ones.
    let mut builder =
        ProfileBuilder { labels_window: position != Position::OwnFile, ..ProfileBuilder::default() };
    // pprof requires the first string to be empty, and takes the first mapping for the main program.
    builder.intern_string("");
    if let Some(program) = guess_main_program(request) {
        builder.intern_mapping(program);
    }
    // Every sample has a value for every type, so all types must be known before the first sample.
    builder
        .sample_types
        .insert(SampleType { name: if is_off_cpu { "waits" } else { "samples" }, unit: "count" });
    builder.sample_types.extend(sampled.iter().map(|(_, weighting)| weighting.sample_type));
    for (window, weighting) in &sampled {
        builder.add_samples(window, is_off_cpu, weighting);
    }

    let mut comments = Vec::new();
    for window in windows {
        // pprof prints comments as they are, so they are escaped here.
        let caveats = caveats(window).into_iter();
        comments.extend(caveats.map(|caveat| format!("window {}: {}", window.numbers(), printable(&caveat))));
    }
    let durations_ns = sampled.iter().filter_map(|(window, _)| window.duration_ns);
    let profile = builder.finish(&comments);
    proto::Profile {
        // Pyroscope names a profile's type after this too.
        period_type: profile.sample_types.get(1).cloned(),
        period: common_period(&sampled, is_off_cpu).unwrap_or(0),
        time_ns: first_start_unix_ns(windows),
        duration_ns: durations_ns.fold(0, u64::saturating_add),
        ..profile
    }
}

/// Returns what one sample stands for in the unit of the second sample type, if that is the same for all.
fn common_period(sampled: &[(&Window, Weighting<'_>)], is_off_cpu: bool) -> Option<u64> {
    let (_, first) = sampled.first().filter(|_| !is_off_cpu)?;
    let is_alike = |(_, other): &(&Window, Weighting<'_>)| {
        (other.sample_type, other.scale) == (first.sample_type, first.scale)
    };
    // With a scale of 1, each sample has a weight of its own.
    (first.scale > 1 && sampled.iter().all(is_alike)).then_some(first.scale)
}

/// Returns the module at the root of the heaviest stack. Whole stacks that do not begin in a shared library
/// are preferred, since those are the stacks of main threads.
fn guess_main_program<'a>(request: &ExportRequest<'a>) -> Option<ModuleName<'a>> {
    let mut best = None;
    for window in request.windows {
        let profile = profile_of(window, request.is_off_cpu);
        for (stack, amount) in &profile.stacks {
            let Some(root) = profile.tables.code_locations(stack.node).last() else { continue };
            let module = ModuleName::of(root, &profile.tables);
            let is_main_thread = stack.is_whole && !module.name.contains(".so");
            best = best.max(Some((is_main_thread, amount.weight, module)));
        }
    }
    best.map(|(_, _, module)| module)
}

/// One of the values that each sample has, such as CPU time in nanoseconds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SampleType<'a> {
    name: &'a str,
    unit: &'static str,
}

/// What the weights of a window's stacks measure.
struct Weighting<'a> {
    sample_type: SampleType<'a>,
    /// The amount, in the unit of the sample type, that a weight of 1 stands for.
    scale: u64,
}

impl<'a> Weighting<'a> {
    /// Returns `None` for a window that was not sampled.
    fn of(window: &'a Window, is_off_cpu: bool) -> Option<Self> {
        let new = |name, unit, scale| Self { sample_type: SampleType { name, unit }, scale };
        if is_off_cpu {
            return Some(new("blocked", "nanoseconds", 1));
        }
        if let Some(kind) = window.time_kind() {
            return Some(new(if kind == TimeKind::Gpu { "gpu" } else { "wall" }, "nanoseconds", 1));
        }
        let sampling = window.sampled()?;
        Some(match (cpu_ns_per_weight(window), sampling.rate) {
            (Some(cpu_ns), _) => new("cpu", "nanoseconds", cpu_ns),
            (None, Rate::Period(period)) => new(&sampling.event, "count", period),
            (None, Rate::Hertz(_)) => new(&sampling.event, "count", 1),
        })
    }
}

/// What a mapping says of its module.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ModuleName<'a> {
    name: &'a str,
    /// This is empty if the module has none.
    build_id: &'a str,
}

impl<'a> ModuleName<'a> {
    fn of(location: &SymbolizedLocation, tables: &'a StackTables) -> Self {
        let file = location.address.map(|address| &tables.modules[address.module as usize]);
        Self {
            name: &tables.functions[location.frames[0].function].module,
            build_id: file.and_then(|file| file.build_id.as_deref()).unwrap_or_default(),
        }
    }
}

/// A module, as two indexes into the string table.
#[derive(PartialEq, Eq, Hash)]
struct MappingKey {
    file: u32,
    build_id: u32,
}

/// A function, whose name and file are indexes into the string table.
#[derive(PartialEq, Eq, Hash)]
struct FunctionKey {
    name: u32,
    file: u32,
    first_line: u32,
}

#[derive(PartialEq, Eq, Hash)]
struct LocationKey {
    mapping: u32,
    /// The offset of unnamed code in its module. It is 0 for other code, whose instructions are added up by line.
    address: u64,
    lines: Vec<proto::Line>,
}

/// The tables of a profile. A string is referred to by its index, and an entry of any other table by its
/// id, which is its index plus 1.
#[derive(Default)]
struct ProfileBuilder<'a> {
    strings: IndexSet<String>,
    mappings: IndexSet<MappingKey>,
    functions: IndexSet<FunctionKey>,
    locations: IndexSet<LocationKey>,
    /// The first type is the number of samples.
    sample_types: IndexSet<SampleType<'a>>,
    samples: Vec<proto::Sample>,
    /// Whether samples have the number of their window as a label.
    labels_window: bool,
}

impl<'a> ProfileBuilder<'a> {
    fn add_samples(&mut self, window: &Window, is_off_cpu: bool, weighting: &Weighting<'a>) {
        let profile = profile_of(window, is_off_cpu);
        let tables = &profile.tables;
        // A location gets its id when a stack first has it, since the table also has the frames that were not chosen.
        let mut location_ids = vec![None; tables.locations.len()];
        let mut window_labels = Vec::new();
        if self.labels_window {
            window_labels.push(self.label("window", &window.numbers()));
        }
        if let Some(label) = &window.label {
            window_labels.push(self.label("label", label));
        }
        let (weight_index, _) = self.sample_types.insert_full(weighting.sample_type);
        for (stack, amount) in &profile.stacks {
            let mut locations = Vec::new();
            for index in tables.location_indices(stack.node).map(|index| index as usize) {
                let location = &tables.locations[index];
                if !location.drawn_frames().is_empty() {
                    locations.push(
                        *location_ids[index].get_or_insert_with(|| self.intern_location(location, tables)),
                    );
                }
            }
            if !stack.is_whole {
                locations.push(self.intern_truncation());
            }
            let mut values = vec![0; self.sample_types.len()];
            values[0] = amount.samples;
            values[weight_index] = amount.weight.saturating_mul(weighting.scale);
            let thread_label = self.label("thread", &tables.thread_names[stack.thread_name as usize]);
            let labels = window_labels.iter().cloned().chain([thread_label]).collect();
            self.samples.push(proto::Sample { locations, values, labels });
        }
    }

    /// Returns the id of a location. Only its innermost function is given a line.
    fn intern_location(&mut self, location: &SymbolizedLocation, tables: &StackTables) -> u32 {
        let mut source = location.line.as_ref().map(|line| (line.file.as_str(), line.number));
        let mut lines = Vec::new();
        for frame in &location.frames {
            let (file, line) = source.take().unwrap_or(("", 0));
            lines.push(proto::Line {
                function: self.intern_function(&tables.functions[frame.function], file),
                line,
            });
        }
        let mapping = self.intern_mapping(ModuleName::of(location, tables));
        let address = location.address.filter(|_| location.is_unnamed).map_or(0, |address| address.offset.0);
        self.locations.insert_full(LocationKey { mapping, address, lines }).0 as u32 + 1
    }

    /// Returns the id of the location that stands in for the root of a truncated stack.
    fn intern_truncation(&mut self) -> u32 {
        let function = self.intern_function(&Function::placeholder(TRUNCATED_FRAME), "");
        let mapping = self.intern_mapping(ModuleName { name: TRUNCATED_FRAME, build_id: "" });
        let lines = vec![proto::Line { function, line: 0 }];
        self.locations.insert_full(LocationKey { mapping, address: 0, lines }).0 as u32 + 1
    }

    /// `file` is that of the sampled line. A Python function has its own, even in a frame that has no line.
    fn intern_function(&mut self, function: &Function, file: &str) -> u32 {
        let python = function.python();
        let key = FunctionKey {
            name: self.intern_string(&frame_name(function)),
            file: self.intern_string(python.map_or(file, |python| &python.file)),
            first_line: python.and_then(|python| python.first_line).unwrap_or(0),
        };
        self.functions.insert_full(key).0 as u32 + 1
    }

    fn intern_mapping(&mut self, module: ModuleName<'_>) -> u32 {
        let key = MappingKey {
            file: self.intern_string(module.name),
            build_id: self.intern_string(module.build_id),
        };
        self.mappings.insert_full(key).0 as u32 + 1
    }

    fn intern_string(&mut self, text: &str) -> u32 {
        self.strings.get_index_of(text).unwrap_or_else(|| self.strings.insert_full(text.into()).0) as u32
    }

    fn label(&mut self, key: &str, text: &str) -> proto::Label {
        proto::Label { key: self.intern_string(key), text: self.intern_string(text) }
    }

    /// Returns the profile, without its start and its duration.
    fn finish(mut self, comments: &[String]) -> proto::Profile {
        let mut sample_types = Vec::new();
        for SampleType { name, unit } in std::mem::take(&mut self.sample_types) {
            sample_types
                .push(proto::ValueType { name: self.intern_string(name), unit: self.intern_string(unit) });
        }
        let comments = comments.iter().map(|comment| self.intern_string(comment)).collect();
        // `has_functions` keeps pprof from looking for the binary.
        let mut mappings: Vec<proto::Mapping> = (1..)
            .zip(self.mappings)
            .map(|(id, MappingKey { file, build_id })| proto::Mapping {
                id,
                limit: 0,
                file,
                build_id,
                has_functions: true,
            })
            .collect();
        for location in self.locations.iter().filter(|location| location.address > 0) {
            let limit = &mut mappings[location.mapping as usize - 1].limit;
            *limit = location.address.saturating_add(1).max(*limit);
        }
        let locations = (1..).zip(self.locations).map(|(id, LocationKey { mapping, address, lines })| {
            proto::Location { id, mapping, address, lines }
        });
        let functions = (1..).zip(self.functions).map(|(id, FunctionKey { name, file, first_line })| {
            proto::Function { id, name, file, first_line }
        });
        proto::Profile {
            sample_types,
            samples: self.samples,
            mappings,
            locations: locations.collect(),
            functions: functions.collect(),
            strings: self.strings.into_iter().collect(),
            comments,
            ..proto::Profile::default()
        }
    }
}

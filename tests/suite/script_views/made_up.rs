//! Writes recordings from stacks that are given as text.

use std::collections::BTreeMap;
use std::fs;

use perftap_common::process::{Pid, ProcessId, Tid};
use perftap_common::rank::Rank;
use perftap_common::recording::frame::{
    Begin, Counts, CutCause, Ending, FileOffset, Frame, Identity, Location, Mark, Module, Profile,
    PythonLine, Sample, Sampling, Source, StackNode, ThreadEntry,
};
use perftap_common::recording::{WindowNumber, codec, directory};
use perftap_common::spec::Rate;
use perftap_tests::*;
use serde_json::Value;

const START_UNIX_NS: u64 = 1_700_000_000_000_000_000;
const DURATION_US: u64 = 1_000_000;

/// The build id of every module.
pub const BUILD_ID: [u8; 4] = [0xde, 0xad, 0xbe, 0xef];

/// The functions at an address and its source line, as the first release's names files have them.
type StoredName = (Vec<String>, Option<(String, u32)>);

/// One process in one window.
pub struct Process<'a> {
    pub pid: u32,
    pub rank: Option<u32>,
    pub hertz: u64,
    /// Each stack with its number of samples. A stack has its frames outermost first, with `;` between them:
    ///
    /// - `MODULE!NAME` is a native function, and `MODULE!0xOFFSET` is code without a name.
    /// - `NAME@FILE:FIRST_LINE:LINE` is a line of Python.
    /// - `jit:NAME` is a function of a perf map, and `?` is generated code without a name.
    /// - `unread`, `guess`, `stack-copy`, `no-rule` and `bad-rule` are marks.
    pub stacks: &'a [(&'a str, u64)],
}

/// Returns the beginning of a window file on the host `n1`, which has no rank and measures nothing.
pub fn plain_begin(window: WindowNumber, pid: Pid) -> Begin {
    let process = ProcessId { pid, started: 1 };
    Begin {
        session: "made-up".into(),
        window,
        label: None,
        host: "n1".into(),
        process,
        writer: process,
        rank: None,
        start_unix_ns: START_UNIX_NS,
        joined_late: false,
        counters: Vec::new(),
        sampling: None,
        metrics: Vec::new(),
        is_per_cpu: false,
        start_span_ns: 0,
    }
}

/// Writes a complete window file with `frames` between its beginning and its end.
pub fn write_file(lab: &Lab, begin: Begin, frames: impl IntoIterator<Item = Frame>) {
    let directory = directory::window_path(&lab.output(), begin.window);
    let name = format!("{}-{}-1.rec", begin.host, begin.process.pid);
    let mut file = codec::header();
    Frame::Begin(Box::new(begin)).append_to(&mut file);
    for frame in frames {
        frame.append_to(&mut file);
    }
    Frame::End(Ending::Stopped).append_to(&mut file);
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join(name), file).unwrap();
}

/// Writes a window of one process.
pub fn write_stacks(lab: &Lab, number: u32, stacks: &[(&str, u64)]) {
    write_window(lab, number, &[Process { pid: 41, rank: None, hertz: 1000, stacks }]);
}

pub fn write_window(lab: &Lab, number: u32, processes: &[Process<'_>]) {
    let window = WindowNumber(number);
    let mut names = Names::default();
    for process in processes {
        let pid = Pid(process.pid);
        let sampling = Sampling {
            event: "cpu-clock".into(),
            rate: Rate::Hertz(process.hertz),
            source: Ok(Source::Perf),
        };
        let begin = Begin {
            rank: process.rank,
            start_unix_ns: START_UNIX_NS + u64::from(process.pid),
            sampling: Some(sampling),
            ..plain_begin(window, pid)
        };
        let frames = [
            Frame::Ranks(Vec::from_iter(process.rank.map(|number| (pid, Rank { number, of: None })))),
            Frame::Profile(build_profile(process, &mut names)),
            Frame::Counts(Counts { elapsed_ns: 1000 * DURATION_US, ..Counts::default() }),
        ];
        write_file(lab, begin, frames);
    }
    fs::write(directory::window_path(&lab.output(), window).join("n1.names"), names.encode()).unwrap();
}

/// The names at the offsets of each module.
#[derive(Default)]
struct Names(BTreeMap<String, BTreeMap<u64, StoredName>>);

impl Names {
    fn offset_of(&mut self, module: &str, name: &str) -> u64 {
        let names = self.0.entry(module.into()).or_default();
        let (offset, functions) = match name.strip_prefix("0x") {
            Some(digits) => (u64::from_str_radix(digits, 16).unwrap(), Vec::new()),
            None => {
                let known = names.iter().find(|(_, (functions, _))| functions == &[name]);
                (known.map_or(names.len() as u64, |(offset, _)| *offset), vec![name.into()])
            }
        };
        names.insert(offset, (functions, None));
        offset
    }

    fn encode(&self) -> Vec<u8> {
        let mut file = codec::header();
        for (module, names) in &self.0 {
            let Module { path, identity, .. } = module_named(module);
            codec::append(&mut file, 1, &((path, identity), names));
        }
        file
    }
}

fn module_named(name: &str) -> Module {
    Module {
        path: format!("/made-up/{name}").into(),
        identity: Identity::BuildId(BUILD_ID.into()),
        seen_in: Pid(41),
    }
}

fn build_profile(process: &Process<'_>, names: &mut Names) -> Profile {
    let thread =
        ThreadEntry { pid: Pid(process.pid), tid: Tid(process.pid), name: format!("job{}", process.pid) };
    let mut profile = Profile { threads: vec![thread], ..Profile::default() };
    let mut timed_samples = Vec::new();
    for (stack, samples) in process.stacks {
        let mut whole = true;
        for (depth, text) in stack.split(';').enumerate() {
            let location = parse_frame(text, &mut profile.modules, names);
            whole &= !matches!(location, Location::Mark(Mark::Cut(_)));
            let node =
                StackNode { caller_distance: u32::from(depth > 0), location: profile.locations.len() as u32 };
            profile.nodes.push(node);
            profile.locations.push(location);
        }
        let node = profile.nodes.len() as u32 - 1;
        let sample = Sample { after_us: 0, thread: 0, cpu: process.pid, node, whole, weight: 0 };
        // Each stack's samples are spread evenly, so that a diff sees no phases.
        timed_samples.extend((0..*samples).map(|index| (index * DURATION_US / samples, sample)));
    }
    timed_samples.sort_by_key(|(time_us, _)| *time_us);
    let mut previous_us = 0;
    for (time_us, sample) in timed_samples {
        profile.samples.push(Sample { after_us: time_us - previous_us, ..sample });
        previous_us = time_us;
    }
    profile
}

fn parse_frame(text: &str, modules: &mut Vec<Module>, names: &mut Names) -> Location {
    if let Some((module, name)) = text.split_once('!') {
        modules.push(module_named(module));
        return Location::Native {
            module: modules.len() as u32 - 1,
            offset: FileOffset(names.offset_of(module, name)),
        };
    }
    if let Some(name) = text.strip_prefix("jit:") {
        return Location::Jit(name.into());
    }
    if let Some((function, place)) = text.split_once('@') {
        let [file, first_line, line] = place.split(':').collect::<Vec<_>>()[..] else { panic!("{text}") };
        return Location::Python(Box::new(PythonLine {
            function: function.into(),
            file: file.into(),
            first_line: first_line.parse().unwrap(),
            line: line.parse().unwrap(),
        }));
    }
    match text {
        "?" => Location::Unknown,
        "unread" => Location::Mark(Mark::UnreadPython),
        "guess" => Location::Mark(Mark::Guessed),
        "stack-copy" => Location::Mark(Mark::Cut(CutCause::StackCopy)),
        "no-rule" => Location::Mark(Mark::Cut(CutCause::NoRule)),
        "bad-rule" => Location::Mark(Mark::Cut(CutCause::BadRule)),
        _ => panic!("{text} is no frame"),
    }
}

/// Returns the lines of a folded export.
pub fn folded(lab: &Lab, options: &str) -> Vec<String> {
    lab.sh(&format!("perftap export --format folded {options}")).out.lines().map(String::from).collect()
}

/// Returns these fields of each object in a list.
pub fn columns(list: &Value, fields: &[&str]) -> Value {
    let row = |object: &Value| Value::from_iter(fields.iter().map(|field| object[field].clone()));
    list.as_array().unwrap().iter().map(row).collect()
}

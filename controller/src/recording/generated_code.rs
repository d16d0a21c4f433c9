//! Names the generated code that an agent had to leave without names, from what its runtime has written since.
//!
//! A perf map is overwritten, and a jitdump may be removed. So the names of a closed window file are stored
//! beside it, in a file with the extension `jit`, which has the recording's container format.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use perftap_common::clock;
use perftap_common::jit::{Naming, jitdump, perf_map};
use perftap_common::process::{self, Pid, Stat};
use perftap_common::recording::codec::{self, Frames};
use perftap_common::recording::frame::{
    Frame, GeneratedCode, JitNames, JitRuntime, JitdumpFile, Location, Profile, changed_unix_ns,
};
use perftap_common::recording::window_file::WindowFile;

use super::container;
use super::tables::PYTHON_PREFIX;
use super::window_file::ParsedFile;
use crate::support::files;

const EXTENSION: &str = "jit";

/// A longer perf map or jitdump is not read.
const MAX_FILE_BYTES: u64 = 4 << 30;
/// A perf map that was written more recently than this may not be complete yet.
const MAP_WRITE_TIMEOUT_NS: u64 = 1_000_000_000;

/// Names what can be named of the file at `path`. The rest of its generated code becomes one location.
pub fn name_generated_code(path: &Path, file: &mut ParsedFile) {
    add_late_names(path, file);
    if file.contents.jit.runtimes.iter().any(|runtime| runtime.jitdump.is_some()) {
        skip_python_trampolines(&mut file.contents.profile);
    }
}

/// Under `-X perf_jit`, a trampoline has the name of the Python frame that follows it. The agent leaves such a
/// frame out only if it knows the name at the time of the sample, as it does from a perf map.
fn skip_python_trampolines(profile: &mut Profile) {
    for index in 0..profile.nodes.len() {
        let node = profile.nodes[index];
        let caller = profile.nodes[index - node.caller_distance as usize];
        if let Location::Python(_) = profile.locations[node.location as usize]
            && let Location::Jit(name) = &profile.locations[caller.location as usize]
            && name.starts_with(PYTHON_PREFIX)
        {
            profile.nodes[index].caller_distance = match caller.caller_distance {
                0 => 0,
                distance => node.caller_distance + distance,
            };
        }
    }
}

fn add_late_names(path: &Path, file: &mut ParsedFile) {
    let contents = &mut file.contents;
    if unnamed_code(contents).is_empty() {
        return;
    }
    let stored_path = path.with_extension(EXTENSION);
    let mut stored = read_stored(&stored_path);
    add_frames(contents, &stored);

    // A pid and a monotonic time mean nothing on another machine, or after a reboot.
    let boot_unix_ns = clock::unix_ns().saturating_sub(clock::boot_ns());
    if contents.begin.host == process::host() && contents.begin.start_unix_ns >= boot_unix_ns {
        let found = find_names(contents, file.is_being_written);
        add_frames(contents, &found);
        if !found.is_empty() && !file.is_being_written {
            stored.extend(found);
            store(&stored_path, &stored);
        }
    }
    for location in &mut contents.profile.locations {
        if let Location::Generated(code) = location {
            *code = GeneratedCode::NAMELESS;
        }
    }
}

/// Returns the addresses that may still get a name, in order, for each process.
fn unnamed_code(contents: &WindowFile) -> BTreeMap<Pid, Vec<GeneratedCode>> {
    let mut by_process: BTreeMap<Pid, Vec<GeneratedCode>> = BTreeMap::new();
    for location in &contents.profile.locations {
        if let Location::Generated(code) = location
            && *code != GeneratedCode::NAMELESS
        {
            by_process.entry(code.pid).or_default().push(*code);
        }
    }
    for code in by_process.values_mut() {
        code.sort_unstable();
    }
    by_process
}

fn add_frames(contents: &mut WindowFile, frames: &[Frame]) {
    for frame in frames {
        match frame {
            Frame::JitNames(names) => names.apply(&mut contents.profile.locations),
            Frame::Caveat(text) if !contents.caveats.contains(text) => contents.caveats.push(text.clone()),
            _ => {}
        }
    }
}

fn read_stored(path: &Path) -> Vec<Frame> {
    let Ok(file) = container::read(path) else { return Vec::new() };
    let frames = Frames::of(&file.bytes).into_iter().flatten().flatten();
    frames.filter_map(|raw| Frame::decode(&raw).ok()?).collect()
}

fn store(path: &Path, frames: &[Frame]) {
    let mut bytes = codec::header();
    for frame in frames {
        frame.append_to(&mut bytes);
    }
    if let Err(error) = files::replace(path, &bytes, files::PRIVATE) {
        log::info!("cannot store names in {}: {error}", path.display());
    }
}

/// Reads the files of the runtimes, and returns the names and the caveats that they give.
fn find_names(contents: &WindowFile, is_being_written: bool) -> Vec<Frame> {
    let runtimes: BTreeMap<Pid, &JitRuntime> =
        contents.jit.runtimes.iter().map(|runtime| (runtime.process.pid, runtime)).collect();
    let end_unix_ns = contents.begin.start_unix_ns.saturating_add(contents.elapsed_ns.unwrap_or(0));
    let (mut found, mut frames) = (JitNames::default(), Vec::new());
    for (pid, code) in unnamed_code(contents) {
        let Some(runtime) = runtimes.get(&pid) else { continue };
        // This is asked first, because a process that has ended has written all that it ever will.
        let mut is_complete = !runtime.process.is_running();
        let mut naming = Naming::new(&code);
        if let Some(dump) = &runtime.jitdump {
            let Some(file) = open_jitdump(pid, dump) else { continue };
            if jitdump::read(&mut reader(file), dump.clock_offset_ns, &mut naming).is_err() {
                continue;
            }
        } else {
            // The agent has read any map from before the end, and it alone could tell which code was replaced.
            let is_later = |metadata: &Metadata| changed_unix_ns(metadata) > end_unix_ns && !is_being_written;
            let Some((file, metadata)) = open_map(runtime).filter(|(_, metadata)| is_later(metadata)) else {
                continue;
            };
            if perf_map::read(&mut reader(file), &mut naming).is_err() {
                continue;
            }
            is_complete |= clock::unix_ns().saturating_sub(changed_unix_ns(&metadata)) > MAP_WRITE_TIMEOUT_NS;
            if (0..code.len()).any(|index| naming.name(index).is_some()) {
                frames.push(Frame::Caveat(format!(
                    "the perf map of process {pid} was written after the window, so code that was replaced in \
                     between has its successor's name; have the map written before `perftap stop`"
                )));
            }
        }
        for (index, code) in code.iter().enumerate() {
            if naming.name(index).is_some() || is_complete {
                found.add(*code, naming.name(index));
            }
        }
    }
    frames.extend((!found.is_empty()).then_some(Frame::JitNames(found)));
    frames
}

fn reader(file: File) -> BufReader<impl Read> {
    BufReader::with_capacity(256 << 10, file.take(MAX_FILE_BYTES))
}

fn open_jitdump(pid: Pid, dump: &JitdumpFile) -> Option<File> {
    let below_its_root = [format!("/proc/{pid}/root").as_bytes(), &dump.path].concat();
    let paths = [&dump.path, &below_its_root].map(|path| PathBuf::from(OsStr::from_bytes(path)));
    paths.iter().find_map(|path| {
        let file = files::open_regular(path).ok()?.into_inner();
        let metadata = file.metadata().ok()?;
        (metadata.ino() == dump.inode && metadata.len() <= MAX_FILE_BYTES).then_some(file)
    })
}

fn open_map(runtime: &JitRuntime) -> Option<(File, Metadata)> {
    let pid = runtime.process.pid;
    let is_pid_reused = Stat::read(pid).is_some_and(|stat| stat.id != runtime.process);
    if is_pid_reused {
        return None;
    }
    let paths =
        [perf_map::path(&format!("/proc/{pid}/root/tmp"), runtime.own_pid), perf_map::path("/tmp", pid)];
    let found = paths.iter().find_map(|path| perf_map::open(path, runtime.uid));
    found.filter(|(_, metadata)| metadata.len() <= MAX_FILE_BYTES)
}

//! Builds the model of a dump from what the agents or the controller have read, and from its symbols.

use std::collections::{HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};
use perftap_common::process::Pid;
use perftap_common::recording::dump::{self as recorded, DumpedProcess, DumpedStack, DumpedThread};

use super::{profiles, warnings};
use crate::analysis::model::{Awaited, Dump, DumpFrame, DumpStack, DumpThread, LocationKind, StackTables};
use crate::recording::merge::MergedStacks;
use crate::recording::symbols::WindowSymbols;
use crate::support::units::list_first;

/// One warning names this many processes, at most.
const MAX_NAMED: usize = 8;

/// Builds the dump of one host, whose parts have been merged into `stacks`.
pub fn build_dump(
    host: &str,
    parts: Vec<recorded::Dump>,
    stacks: MergedStacks,
    symbols: &WindowSymbols,
) -> Dump {
    let unnamed_modules = warnings::describe_unnamed_modules(&stacks.modules, symbols);
    let tables = profiles::build_profiles(stacks, symbols).samples.tables;
    let mut dump = join(parts.into_iter().map(|part| (host, part)), &tables);
    dump.warnings.extend(unnamed_modules);
    dump
}

/// Joins dumps, each with its host. Their stacks must be nodes of `tables`.
pub fn join<'a>(parts: impl Iterator<Item = (&'a str, recorded::Dump)>, tables: &StackTables) -> Dump {
    let mut builder =
        DumpBuilder { tables, frames: IndexSet::new(), stacks: IndexMap::new(), threads: Vec::new() };
    let mut caveats = IndexSet::new();
    let mut omissions: IndexMap<Option<String>, Vec<String>> = IndexMap::new();
    let mut processes_by_host: IndexMap<&str, Vec<DumpedProcess>> = IndexMap::new();
    for (host, part) in parts {
        caveats.extend(part.caveats);
        processes_by_host.entry(host).or_default().extend(part.processes);
    }
    for (host, mut processes) in processes_by_host {
        clear_ranks_of_launchers(&mut processes);
        for process in processes {
            if process.threads.is_empty() || process.refusal.is_some() {
                let refusal = process.refusal.clone().filter(|_| !process.threads.is_empty());
                omissions.entry(refusal).or_default().push(describe(host, &process));
            }
            builder.add_process(host, process);
        }
    }
    let mut warnings = Vec::new();
    for (refusal, names) in omissions {
        let names = list_first(names.iter(), MAX_NAMED);
        warnings.push(match refusal {
            Some(reason) => {
                format!("{names}: blocked threads and Python's frames cannot be read, since {reason}")
            }
            None => format!("{names} ended during the dump"),
        });
    }
    warnings.extend(caveats);
    let DumpBuilder { frames, stacks, threads, .. } = builder;
    if frames.iter().any(|frame| frame.name == profiles::UNKNOWN && frame.offset.is_none()) {
        warnings.push(
            "some frames are in generated code that no perf map names; have the runtime write one, as \
             `jcmd PID Compiler.perfmap` does"
                .into(),
        );
    }
    Dump { frames: frames.into_iter().collect(), stacks: stacks.into_values().collect(), threads, warnings }
}

fn describe(host: &str, process: &DumpedProcess) -> String {
    let rank = process.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
    format!("{} ({rank}pid {} on {host})", process.name, process.pid)
}

/// A process that has another rank below it is a launcher, whatever its own variables say.
fn clear_ranks_of_launchers(processes: &mut [DumpedProcess]) {
    let by_pid: HashMap<Pid, &DumpedProcess> =
        processes.iter().map(|process| (process.pid, process)).collect();
    let mut launchers = HashSet::new();
    for process in processes.iter().filter(|process| process.rank.is_some()) {
        let ancestors =
            std::iter::successors(by_pid.get(&process.parent), |ancestor| by_pid.get(&ancestor.parent));
        // The processes were not read at one instant, so a reused pid could make a circle.
        for ancestor in ancestors.take(by_pid.len()).skip_while(|ancestor| ancestor.rank == process.rank) {
            if !launchers.insert(ancestor.pid) {
                break;
            }
        }
    }
    for process in processes.iter_mut().filter(|process| launchers.contains(&process.pid)) {
        process.rank = None;
    }
}

struct DumpBuilder<'a> {
    tables: &'a StackTables,
    frames: IndexSet<DumpFrame>,
    /// These are by their node, if they have one, and the number of its innermost frames that they leave out.
    stacks: IndexMap<(Option<u32>, usize), DumpStack>,
    threads: Vec<DumpThread>,
}

impl DumpBuilder<'_> {
    fn add_process(&mut self, host: &str, process: DumpedProcess) {
        // The GIL can pass from one running thread to the next while they are read.
        let mut holders = process.threads.iter().filter(|thread| thread.holds_gil);
        let gil_holder = holders.next_back().map(|thread| thread.tid);
        for thread in process.threads {
            let stack = self.intern_stack(&thread.stacks);
            let DumpedThread { tid, name, state, system_call, awaited, has_kept_waiting, .. } = thread;
            let awaited = awaited.filter(|awaited| self.confirms(awaited, stack));
            let (pid, rank, holds_gil) = (process.pid, process.rank, gil_holder == Some(tid));
            self.threads.push(DumpThread {
                host: host.into(),
                pid,
                rank,
                tid,
                name,
                state,
                stack,
                system_call,
                awaited,
                has_kept_waiting,
                holds_gil,
            });
        }
    }

    /// Other locks use a futex just as glibc's mutex does, and have other things where that has its owner.
    fn confirms(&self, awaited: &Awaited, stack: usize) -> bool {
        let Awaited::Mutex { holder } = awaited else { return true };
        let frames = self.stacks[stack].frames.iter().map(|frame| &self.frames[*frame]);
        let is_in_glibc = |frame: &&DumpFrame| {
            ["libc.so", "libc-", "libpthread"].iter().any(|name| frame.module.starts_with(name))
        };
        let in_glibc = Vec::from_iter(frames.clone().take_while(is_in_glibc));
        // On aarch64 the stack may lack the frame of `pthread_mutex_lock`.
        let is_other_call = |frame: &&DumpFrame| {
            ["syscall", "cond", "sem_", "barrier", "rwlock"].iter().any(|part| frame.name.contains(part))
        };
        frames.take(4).any(|frame| frame.name.contains("pthread_mutex_"))
            || (holder.is_some() && !in_glibc.is_empty() && !in_glibc.iter().any(is_other_call))
    }

    /// Returns the index of the stack that has the functions which all of a thread's samples have in common.
    fn intern_stack(&mut self, samples: &[DumpedStack]) -> usize {
        let first = samples.iter().find(|sample| sample.whole).or(samples.first());
        let mut left_out = 0;
        if let Some(first) = first.filter(|first| first.whole && samples.len() > 1) {
            let functions_of = |node| Vec::from_iter(self.tables.frames(node).map(|frame| frame.function));
            let own = functions_of(first.node);
            for other in samples.iter().filter(|sample| sample.whole) {
                let other = functions_of(other.node);
                let common =
                    own.iter().rev().zip(other.iter().rev()).take_while(|(one, other)| one == other).count();
                left_out = left_out.max(if common == 0 { 0 } else { own.len() - common });
            }
        }
        let key = (first.map(|first| first.node), left_out);
        if let Some(index) = self.stacks.get_index_of(&key) {
            return index;
        }
        let stack = first.map(|first| DumpStack {
            frames: self.intern_frames(first.node).split_off(left_out),
            is_whole: first.whole,
        });
        self.stacks.insert_full(key, stack.unwrap_or_default()).0
    }

    fn intern_frames(&mut self, node: u32) -> Vec<usize> {
        let (mut frames, mut is_guessed) = (Vec::new(), false);
        for location in self.tables.locations_of(node) {
            is_guessed |= location.kind == LocationKind::Guess;
            if !self.tables.is_code(location, node) {
                continue;
            }
            for (depth, view) in self.tables.views_at(location).enumerate() {
                let address = location.address.filter(|_| depth + 1 == location.frames.len());
                let frame = DumpFrame {
                    name: view.name.into(),
                    module: view.module.into(),
                    file: view.file.map(String::from),
                    line: view.line,
                    offset: address.map(|address| address.offset.0),
                    is_python: view.is_python,
                    is_guessed: !view.is_python && std::mem::take(&mut is_guessed),
                };
                frames.push(self.frames.insert_full(frame).0);
            }
        }
        frames
    }
}

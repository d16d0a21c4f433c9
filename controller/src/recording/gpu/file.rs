//! Takes the traces out of one window file, with the evidence of what the threads that called a runtime were doing.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::Span;
use perftap_common::recording::gpu::{GpuActivity, Probe, ProbedState};
use perftap_common::recording::gpu_trace::{self, Definitions, WorkKind};
use perftap_common::recording::window_file::{GpuFrames, WindowFile};

use super::sums::RegionPath;
use crate::recording::filter::Filter;
use crate::recording::rates;
use crate::recording::sums::ThreadStack;

/// A region that is nested deeper than this is shown without its outermost names.
const MAX_PATH_NAMES: usize = 64;

/// Turns one of the file's threads and nodes, and whether the stack is whole, into a stack of the window.
pub type StackOf<'a> = &'a dyn Fn(u32, u32, bool) -> ThreadStack;

/// All times are on the monotonic clock of the file's host.
pub struct TracedFile {
    pub host: String,
    pub window_ns: Range<u64>,
    pub start_unix_ns: u64,
    pub traces: Vec<Trace>,
    pub threads: HashMap<Tid, CallingThread>,
    /// The threads and the processes that the filter selects, or `None` if it selects all.
    pub selected: Option<(HashSet<Tid>, HashSet<Pid>)>,
    /// Whether some trace's tables are damaged, so that it has been left out.
    pub has_damage: bool,
}

#[derive(Default)]
pub struct Trace {
    pub pid: Pid,
    pub rank: Option<u32>,
    pub tables: Definitions,
    pub batches: Vec<Vec<u8>>,
    /// The stacks of the sampled calls, by their serials.
    pub stacks: HashMap<u32, ThreadStack>,
    /// The time by which its process had gone.
    pub ended_ns: Option<u64>,
}

#[derive(Default)]
pub struct CallingThread {
    /// An index into the window's thread names.
    pub name: Option<u32>,
    /// These are in the order of time.
    pub evidence: Vec<Evidence>,
}

/// A sample or a probe.
pub struct Evidence {
    pub time_ns: u64,
    /// The time that it stands for.
    pub weight_ns: u64,
    pub activity: Activity,
    pub region: RegionPath,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activity {
    OnCpu(ThreadStack),
    Blocked(Option<ThreadStack>),
    /// The thread was not blocked. Its samples say where it was.
    Runnable,
}

/// Returns `None` unless the file's session traces GPUs. `thread_names` has an entry for each of the file's threads.
pub fn take(
    file: &mut WindowFile,
    filter: &Filter,
    thread_names: &[u32],
    stack_of: StackOf<'_>,
) -> Option<TracedFile> {
    let GpuFrames { definitions, activity } = file.gpu.take()?;
    let GpuActivity { origin_ns, batches, stacks, probes, ended } = activity;
    let (mut traces, mut has_damage) = (BTreeMap::<u32, Trace>::new(), false);
    for entry in definitions {
        let trace = traces.entry(entry.trace).or_default();
        (trace.pid, trace.rank) = (entry.pid, file.rank_of(entry.pid));
        let new: Option<Definitions> = gpu_trace::decode(&entry.encoded);
        has_damage |= new.is_none();
        let Definitions { names, devices, call_sites, work_sites } = new.unwrap_or_default();
        trace.tables.names.extend(names);
        trace.tables.devices.extend(devices);
        trace.tables.call_sites.extend(call_sites);
        trace.tables.work_sites.extend(work_sites);
    }
    has_damage |= traces.values().any(|trace| !are_valid(&trace.tables));
    traces.retain(|_, trace| are_valid(&trace.tables));
    for (number, batch) in batches {
        traces.entry(number).and_modify(|trace| trace.batches.push(batch));
    }
    for stack in stacks {
        let merged = stack_of(stack.thread, stack.node, stack.whole);
        traces.entry(stack.trace).and_modify(|trace| _ = trace.stacks.insert(stack.serial, merged));
    }
    for (number, time_ns) in ended {
        traces.entry(number).and_modify(|trace| trace.ended_ns = Some(time_ns));
    }
    // The flight recorder keeps a trace's tables for longer than its batches.
    let traces: Vec<Trace> = traces.into_values().filter(|trace| !trace.batches.is_empty()).collect();

    let mut threads: HashMap<Tid, CallingThread> = HashMap::default();
    for trace in &traces {
        let callers = trace.tables.call_sites.iter().map(|site| site.tid);
        threads.extend(callers.chain([trace.pid.main_thread()]).map(|tid| (tid, CallingThread::default())));
    }
    for (entry, name) in file.profile.threads.iter().zip(thread_names) {
        threads.entry(entry.tid).and_modify(|thread| thread.name = Some(*name));
    }
    if !threads.is_empty() {
        let mut paths = RegionPaths { file, known: HashMap::default() };
        add_probes(&mut threads, &probes, origin_ns, &mut paths, stack_of);
        add_samples(&mut threads, origin_ns, &mut paths, stack_of);
    }
    for thread in threads.values_mut() {
        thread.evidence.sort_by_key(|evidence| evidence.time_ns);
    }
    Some(TracedFile {
        host: file.begin.host.clone(),
        window_ns: origin_ns..origin_ns.saturating_add(file.elapsed_ns.unwrap_or(0)),
        start_unix_ns: file.begin.start_unix_ns,
        traces,
        threads,
        selected: select(file, filter),
        has_damage,
    })
}

fn are_valid(Definitions { names, devices, call_sites, work_sites }: &Definitions) -> bool {
    let is_name = |name: u32| (name as usize) < names.len();
    call_sites.iter().all(|site| is_name(site.name) && site.region.is_none_or(is_name))
        && work_sites.iter().all(|site| {
            (site.device as usize) < devices.len()
                && site.call.is_none_or(|call| (call as usize) < call_sites.len())
                && !matches!(site.kind, WorkKind::Kernel { name } if !is_name(name))
        })
}

fn select(file: &WindowFile, filter: &Filter) -> Option<(HashSet<Tid>, HashSet<Pid>)> {
    if filter.rank.is_none() && filter.process.is_none() && filter.thread.is_none() {
        return None;
    }
    let threads = file.profile.threads.iter().zip(filter.selected_threads(file));
    Some(threads.filter(|(_, is_selected)| *is_selected).map(|(thread, _)| (thread.tid, thread.pid)).unzip())
}

struct RegionPaths<'a> {
    file: &'a WindowFile,
    known: HashMap<u32, RegionPath>,
}

impl RegionPaths<'_> {
    fn of(&mut self, region: Option<u32>) -> RegionPath {
        let regions = &self.file.regions.names;
        let join = |region: &u32| {
            let ancestors = std::iter::successors(Some(&regions[*region as usize]), |region| {
                Some(&regions[region.parent? as usize])
            });
            let mut names: Vec<&str> = ancestors.take(MAX_PATH_NAMES).map(|region| &*region.name).collect();
            names.reverse();
            Some(names.join("/").into())
        };
        self.known.entry(region?).or_insert_with_key(join).clone()
    }
}

fn add_samples(
    threads: &mut HashMap<Tid, CallingThread>,
    origin_ns: u64,
    paths: &mut RegionPaths<'_>,
    stack_of: StackOf<'_>,
) {
    let file = paths.file;
    let Some(weight_ns) = rates::cpu_ns_per_sample(file) else { return };
    // A sample that is in a range as well as in a region counts in the first that is listed.
    let regions: HashMap<usize, u32> = file.regions.samples.iter().rev().copied().collect();
    let mut time_ns = origin_ns;
    for (index, sample) in file.profile.samples.iter().enumerate() {
        time_ns = time_ns.saturating_add(sample.after_us.saturating_mul(1000));
        if let Some(thread) = threads.get_mut(&file.profile.threads[sample.thread as usize].tid) {
            let activity = Activity::OnCpu(stack_of(sample.thread, sample.node, sample.whole));
            thread.evidence.push(Evidence {
                time_ns,
                weight_ns,
                activity,
                region: paths.of(regions.get(&index).copied()),
            });
        }
    }
}

/// A probe's region is that of the latest call of a region that was open on its thread.
fn add_probes(
    threads: &mut HashMap<Tid, CallingThread>,
    probes: &[Probe],
    origin_ns: u64,
    paths: &mut RegionPaths<'_>,
    stack_of: StackOf<'_>,
) {
    let file = paths.file;
    let mut spans: Vec<&Span> = file.regions.spans.ended.iter().chain(&file.regions.spans.open).collect();
    spans.sort_by_key(|span| (span.start_ns, std::cmp::Reverse(span.length_ns)));
    let (mut spans, mut begun) = (spans.into_iter().peekable(), HashMap::<Tid, Vec<&Span>>::default());
    for probe in probes {
        let (tid, after_ns) =
            (file.profile.threads[probe.thread as usize].tid, probe.time_ns.saturating_sub(origin_ns));
        while let Some(span) = spans.next_if(|span| span.start_ns <= after_ns) {
            begun.entry(span.tid).or_default().push(span);
        }
        let open = begun.entry(tid).or_default();
        while open.pop_if(|span| span.start_ns.saturating_add(span.length_ns) <= after_ns).is_some() {}
        let activity = match probe.state {
            ProbedState::Runnable => Activity::Runnable,
            ProbedState::Blocked { node, whole } => Activity::Blocked(Some(ThreadStack {
                is_waiting: true,
                ..stack_of(probe.thread, node, whole)
            })),
            ProbedState::Unread => Activity::Blocked(None),
        };
        if let Some(thread) = threads.get_mut(&tid) {
            let region = paths.of(open.last().map(|span| span.region));
            thread.evidence.push(Evidence {
                time_ns: probe.time_ns,
                weight_ns: Probe::INTERVAL_NS,
                activity,
                region,
            });
        }
    }
}

//! Tests of the collector on simulated machines, whose limits and refusals come through the `Kernel` trait.
//!
//! The job is a real process, and each event that a simulated machine allows is opened on the real kernel.

mod large_nodes;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::resource::Resource;
use parking_lot::Mutex;
use perftap_common::cpus::{self, Cpus};
use perftap_common::event::{EventCode, parse_list};
use perftap_common::process::{Pid, Stat, Tid};
use perftap_common::recording::frame::{
    Frame, Location, MissingStatus, Reading, Row, Sampling, Scope, Source,
};
use perftap_common::spec::Spec;

use super::collector::{ArmedCollector, Collector};
use super::context::Context;
use super::list::arm_all;
use super::source::CheckpointKind;
use crate::code::interner::Interner;
use crate::kernel::{Attr, Count, EVERY_THREAD, Kernel, Linux, Pmu, Ring, current_tid, page_bytes};
use crate::perf::per_cpu;
use crate::perf::plan::Plan;
use crate::perf::ring_choice::RingOptions;
use crate::proc::tree::ProcessTree;

/// A simulated machine. Its fields say how it differs from the real one.
#[derive(Default)]
struct Machine {
    refuse: Option<fn(&Attr) -> Option<Errno>>,
    /// The ends of paths, each with its file's contents, or with `None` if the file does not exist.
    files: Vec<(&'static str, Option<&'static str>)>,
    largest_ring: Option<usize>,
    /// The job has called `mlockall(MCL_FUTURE)`, so a larger ring fails with another errno.
    locks_future_memory: bool,
    max_descriptors: Option<u64>,
    /// No thread can have a descriptor table of its own.
    has_one_table: bool,
    /// Events are multiplexed, and run a quarter of the time.
    has_crowded_pmu: bool,
    pmus: Vec<Pmu>,
    broken_cpu: Option<u32>,
    configs_opened: Mutex<Vec<(u64, Option<u32>)>>,
    reads: AtomicU64,
    /// The number of agents on the node.
    agents: usize,
    /// The user is not root, and has this `ulimit -l`.
    lockable_bytes: Option<u64>,
    /// The size of all rings that have been mapped, with their control pages.
    mapped_bytes: AtomicUsize,
}

impl Kernel for Machine {
    fn open_in_group(
        &self,
        attr: &Attr,
        tid: Tid,
        cpu: Option<u32>,
        _: Option<BorrowedFd<'_>>,
    ) -> nix::Result<OwnedFd> {
        if let Some(errno) = self.refuse.and_then(|refuse| refuse(attr)) {
            return Err(errno);
        }
        if cpu.is_some() && cpu == self.broken_cpu {
            return Err(Errno::ENODEV);
        }
        self.configs_opened.lock().push((attr.config, cpu));
        // The calling thread stands in for a whole CPU, so that no test needs the privilege.
        let tid = if tid == EVERY_THREAD { current_tid() } else { tid };
        let mut attr = *attr;
        if self.has_crowded_pmu {
            (attr.type_, attr.config) = (EventCode::DUMMY.kind, EventCode::DUMMY.config);
        }
        attr.set_exclude_kernel(1);
        // The real CPU 0 stands in for every simulated CPU.
        Linux.open_event(&attr, tid, cpu.map(|_| 0))
    }

    fn read_event(&self, event: BorrowedFd<'_>) -> nix::Result<Count> {
        if !self.has_crowded_pmu {
            return Linux.read_event(event);
        }
        let reads = self.reads.fetch_add(1, Ordering::Relaxed) + 1;
        Ok(Count { value: 500 * reads, enabled_ns: 400 * reads, running_ns: 100 * reads })
    }

    fn map_ring(&self, owner: OwnedFd, bytes: usize) -> nix::Result<Ring> {
        if self.largest_ring.is_some_and(|largest| bytes > largest) {
            Err(if self.locks_future_memory { Errno::EAGAIN } else { Errno::EPERM })
        } else {
            self.mapped_bytes.fetch_add(bytes + page_bytes(), Ordering::Relaxed);
            Linux.map_ring(owner, bytes)
        }
    }

    fn open(&self, path: &str) -> io::Result<File> {
        let Some((_, contents)) = self.files.iter().find(|(end, _)| path.ends_with(end)) else {
            return Linux.open(path);
        };
        let mut file = tempfile::tempfile()?;
        file.write_all(contents.ok_or(io::ErrorKind::NotFound)?.as_bytes())?;
        file.rewind().map(|()| file)
    }

    fn pmus(&self) -> Vec<Pmu> {
        self.pmus.clone()
    }

    fn soft_limit(&self, resource: Resource) -> u64 {
        match (resource, self.max_descriptors) {
            (Resource::RLIMIT_MEMLOCK, _) => self.lockable_bytes.unwrap_or(8 << 20),
            (Resource::RLIMIT_NOFILE, Some(most)) => most,
            _ => Linux.soft_limit(resource),
        }
    }

    fn is_root(&self) -> bool {
        self.lockable_bytes.is_none()
    }

    unsafe fn unshare_and_close_from(&self, first: u32) -> nix::Result<()> {
        if self.has_one_table {
            return Err(Errno::ENOSYS);
        }
        // SAFETY: the caller meets the same conditions.
        unsafe { Linux.unshare_and_close_from(first) }
    }

    fn unshare(&self, what: CloneFlags) -> nix::Result<()> {
        if self.has_one_table { Err(Errno::EPERM) } else { Linux.unshare(what) }
    }
}

/// A job of two processes: a shell, and a child shell that waits for input.
struct Job(Child);

impl Job {
    fn new() -> Self {
        Self::of_script("sh -c 'echo ready; read line'; true")
    }

    /// Returns once the script has written a line.
    fn of_script(script: &str) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut job = Self(shell.spawn().unwrap());
        BufReader::new(job.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        job
    }

    fn measure(&self, machine: Machine, spec: &Spec) -> (Collector, &'static Machine) {
        let machine = Box::leak(Box::new(machine));
        let rings = RingOptions { agents_on_node: machine.agents, ..RingOptions::default() };
        let tree = ProcessTree::new(Stat::read(Pid(self.0.id())).unwrap().id, None);
        (start(Context::for_tree(machine, tree, spec, false, rings, Default::default()), spec), machine)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // `wait` closes its input first.
        self.0.wait().unwrap();
    }
}

fn start(context: Context, spec: &Spec) -> Collector {
    let sources = arm_all(&context, spec, None);
    ArmedCollector::new(context, sources).start(None)
}

fn sampling(collector: &Collector) -> Option<Sampling> {
    collector.inspect(|context| context.events.plan.sampling.clone())
}

fn counting(events: &str) -> Spec {
    Spec { counters: parse_list(events).unwrap(), rate: None, ..Spec::default() }
}

fn rows(collector: &mut Collector, counter: u32) -> Vec<Row> {
    let counts = collector.checkpoint(CheckpointKind::Last).into_iter().find_map(|frame| match frame {
        Frame::Counts(counts) => Some(counts),
        _ => None,
    });
    counts.unwrap().rows.into_iter().filter(|row| row.counter == counter).collect()
}

fn paranoid(level: &'static str) -> Vec<(&'static str, Option<&'static str>)> {
    vec![("perf_event_paranoid", Some(level))]
}

#[test]
fn each_refusal_gets_its_own_explanation_and_procfs_counters_remain() {
    use MissingStatus::*;
    type Refuse = fn(&Attr) -> Option<Errno>;
    let cases: [(Refuse, _, _, _, _); 9] = [
        (|_| Some(Errno::EACCES), "3", "faults", Denied, "sysctl kernel.perf_event_paranoid=2"),
        (|_| Some(Errno::EACCES), "4", "faults", Denied, "perf_event_paranoid is 4"),
        (|_| Some(Errno::EACCES), "2", "faults:k", Denied, "sysctl kernel.perf_event_paranoid=1"),
        (|_| Some(Errno::EACCES), "2", "faults", Denied, "SELinux"),
        (|_| Some(Errno::EPERM), "2", "faults", Denied, "seccomp"),
        (|_| Some(Errno::ENOENT), "2", "cycles", Unsupported, "no hardware PMU"),
        (|_| Some(Errno::ENOENT), "2", "faults", Unsupported, "does not offer"),
        (|_| Some(Errno::EMFILE), "2", "faults", NotCounted, "ulimit -n"),
        // The agent's own thread is allowed, and the job's is not.
        (|attr| (attr.inherit() != 0).then_some(Errno::EACCES), "2", "faults", Denied, "may not observe"),
    ];
    let job = Job::new();
    for (refuse, level, event, status, phrase) in cases {
        let machine = Machine { refuse: Some(refuse), files: paranoid(level), ..Machine::default() };
        let (mut collector, _) = job.measure(machine, &counting(event));
        let counters = collector.counters().to_vec();
        let missing = counters[0].source.clone().unwrap_err();
        assert!(missing.status == status && missing.why.contains(phrase), "{phrase}: {missing:?}");
        assert_eq!((counters[1].name.as_str(), rows(&mut collector, 1).is_empty()), ("user-time", false));
    }
}

#[test]
fn an_ordinary_user_gets_user_counts_and_switch_records() {
    let refuse = |attr: &Attr| (attr.exclude_kernel() == 0).then_some(Errno::EACCES);
    let machine = Machine { refuse: Some(refuse), files: paranoid("2"), ..Machine::default() };
    let (collector, _) = Job::new().measure(machine, &counting("task-clock,faults,cs"));
    let sources: Vec<_> =
        collector.counters().iter().take(3).map(|counter| counter.source.clone().unwrap()).collect();
    assert_eq!(sources, [Source::Perf, Source::PerfUserOnly, Source::SwitchRecords]);
}

#[test]
fn rings_shrink_to_the_lockable_memory_and_then_say_so() {
    let job = Job::new();
    for locks_future_memory in [false, true] {
        let machine =
            |bytes| Machine { largest_ring: Some(bytes), locks_future_memory, ..Machine::default() };
        let (collector, _) = job.measure(machine(200 << 10), &Spec::default());
        assert_eq!(collector.inspect(|context| context.events.rings.largest_ring_bytes()), 128 << 10);
        assert!(sampling(&collector).unwrap().source.is_ok());

        let (collector, _) = job.measure(machine(0), &Spec::default());
        let why = sampling(&collector).unwrap().source.unwrap_err().why;
        assert!(
            why.contains("raise `ulimit -l`") && why.contains("mlockall") == locks_future_memory,
            "{why}"
        );
        assert!(collector.counters()[0].source.is_ok());
    }
}

#[test]
fn a_crowded_pmu_gives_each_reading_its_share_of_time() {
    let (mut collector, _) =
        Job::new().measure(Machine { has_crowded_pmu: true, ..Machine::default() }, &counting("cycles"));
    let readings: Vec<Reading> = rows(&mut collector, 0).into_iter().map(|row| row.reading).collect();
    assert_eq!(readings, [Reading { value: 1000, shared: Some((800, 200)) }; 2]);
}

fn hybrid() -> Machine {
    let pmu = |kind, is_core, cpus| Pmu { kind, is_core, cpus: cpus::parse_list(cpus) };
    Machine {
        pmus: vec![pmu(4, true, "0"), pmu(10, true, "70"), pmu(20, false, "70")],
        files: vec![("cpu/online", Some("0,70\n"))],
        has_crowded_pmu: true,
        largest_ring: Some(128 << 10),
        ..Machine::default()
    }
}

#[test]
fn both_kinds_of_core_are_summed_and_each_is_sampled_on_its_own_cpus() {
    let spec = Spec {
        sample_event: parse_list("branches").unwrap().remove(0),
        rate: Spec::default().rate,
        ..counting("instructions")
    };
    let (mut collector, machine) = Job::new().measure(hybrid(), &spec);
    let opened = machine.configs_opened.lock().clone();
    assert!(
        [(4 << 32 | 1, None), (10 << 32 | 1, None), (4 << 32 | 4, Some(0)), (10 << 32 | 4, Some(70))]
            .iter()
            .all(|event| opened.contains(event))
    );
    assert!(!opened.contains(&(4 << 32 | 4, Some(70))));
    // Between its two reads each of a thread's two events has counted 2000, in 400 ns of 1600.
    let readings: Vec<Reading> = rows(&mut collector, 0).into_iter().map(|row| row.reading).collect();
    assert_eq!(readings, [Reading { value: 4000, shared: Some((1600, 800)) }; 2]);
}

#[test]
fn an_event_of_one_kind_of_core_is_not_stretched_over_the_other() {
    let (mut collector, _) = Job::new().measure(hybrid(), &counting("10/config=1/,20/config=1/"));
    assert!(collector.inspect(|context| context.events.plan.caveats[0].contains("one kind of core")));
    assert!(rows(&mut collector, 0).iter().all(|row| row.reading.shared.is_none()));
    assert!(collector.counters()[1].source.clone().unwrap_err().why.contains("measure with -a"));
}

fn on_cpus(machine: Machine, events: &str) -> Result<Collector, String> {
    let machine = Box::leak(Box::new(machine));
    let (cpus, spec) = (per_cpu::resolve(machine, &Cpus::Online).unwrap(), counting(events));
    let context = Context::for_cpus(machine, cpus, &spec).map_err(|error| error.to_string())?;
    Ok(start(context, &spec))
}

#[test]
fn cpus_with_gaps_and_high_numbers_each_get_a_row() {
    let machine = Machine { files: vec![("cpu/online", Some("0-1,64,255-256\n"))], ..Machine::default() };
    let scopes: Vec<Scope> =
        rows(&mut on_cpus(machine, "faults").unwrap(), 0).into_iter().map(|row| row.scope).collect();
    assert_eq!(scopes, [0, 1, 64, 255, 256].map(Scope::Cpu));
}

#[test]
fn an_event_of_a_package_is_counted_once() {
    let scopes: Vec<Scope> =
        rows(&mut on_cpus(hybrid(), "20/config=1/").unwrap(), 0).into_iter().map(|row| row.scope).collect();
    assert_eq!(scopes, [Scope::Cpu(70)]);
}

#[test]
fn one_cpu_that_fails_fails_the_start() {
    let machine =
        Machine { files: vec![("cpu/online", Some("0-3\n"))], broken_cpu: Some(2), ..Machine::default() };
    assert!(on_cpus(machine, "faults").err().unwrap().starts_with("CPU 2 refuses page-faults"));
}

#[test]
fn cpus_that_need_more_descriptors_than_a_table_holds_are_all_counted_or_none_is() {
    let cramped = || Machine {
        files: vec![("cpu/online", Some("0-99\n"))],
        max_descriptors: Some(64),
        ..Machine::default()
    };
    let mut collector = on_cpus(cramped(), "faults,task-clock").unwrap();
    assert!(collector.inspect(|context| context.events.pool.holder_threads().count()) >= 200 / 64);
    let scopes: Vec<Scope> = rows(&mut collector, 1).into_iter().map(|row| row.scope).collect();
    assert_eq!(scopes, Vec::from_iter((0..100).map(Scope::Cpu)));

    let refusal = on_cpus(Machine { has_one_table: true, ..cramped() }, "faults,task-clock").err().unwrap();
    assert!(refusal.contains("limit of 64 open files"), "{refusal}");
}

#[test]
fn a_kernel_without_children_files_or_io_accounts_still_finds_the_tree() {
    let job = Job::new();
    let machine = Machine { files: vec![("/children", None), ("/io", None)], ..Machine::default() };
    let (mut collector, _) = job.measure(machine, &counting("faults"));
    assert_eq!(rows(&mut collector, 0).len(), 2);
    let read_bytes =
        collector.counters().iter().find(|counter| counter.name == "read-bytes").unwrap().clone();
    assert!(read_bytes.source.unwrap_err().why.contains("CONFIG_TASK_IO_ACCOUNTING"));
}

#[test]
fn asks_for_nothing_that_linux_4_18_lacks() {
    // That kernel's attributes end after `sample_max_stack`, its flags after `namespaces`, and its
    // sample fields after PERF_SAMPLE_PHYS_ADDR.
    let refuse = |attr: &Attr| {
        let later_fields = u64::from(attr.aux_sample_size) | attr.sig_data | attr.config3;
        let later_flags = attr._bitfield_1.get(29, 35);
        (later_fields | later_flags | attr.sample_type >> 20 | attr.read_format >> 4 != 0)
            .then_some(Errno::EINVAL)
    };
    let machine = Machine { refuse: Some(refuse), largest_ring: Some(128 << 10), ..Machine::default() };
    let (collector, _) =
        Job::new().measure(machine, &Spec { rate: Spec::default().rate, ..counting("task-clock,faults,cs") });
    assert!(collector.counters().iter().all(|counter| counter.source.is_ok()));
    assert!(sampling(&collector).unwrap().source.is_ok());
}

#[test]
fn a_rate_above_the_kernels_limit_is_lowered_with_a_caveat() {
    let files = vec![("perf_event_max_sample_rate", Some("500\n"))];
    let spec =
        Spec { sample_event: perftap_common::event::parse_event("faults").unwrap(), ..Spec::default() };
    let plan = Plan::new(&Machine { files, ..Machine::default() }, &spec, None);
    assert_eq!(plan.sampler.map(|sampler| sampler.code), Some(EventCode::PAGE_FAULTS));
    assert!(plan.caveats[0].starts_with("sampled at 500 Hz and not 999"));
}

#[test]
fn stacks_stay_right_when_the_interner_has_to_forget() {
    let mut interner = Interner::default();
    let [root, leaf] =
        [Location::Unknown, Location::Jit("leaf".into())].map(|location| interner.intern_location(location));
    let first = interner.intern_stack(&[leaf, root]).unwrap();
    let mut nodes = interner.take().nodes;
    for other in 2..500_000 {
        interner.intern_stack(&[other, root]);
    }
    let second = interner.intern_stack(&[leaf, root]).unwrap();
    nodes.extend(interner.take().nodes);
    assert_ne!(first, second);
    for node in [first, second] {
        let caller = nodes[(node - nodes[node as usize].caller_distance) as usize];
        assert_eq!((nodes[node as usize].location, caller.location, caller.caller_distance), (leaf, root, 0));
    }
}

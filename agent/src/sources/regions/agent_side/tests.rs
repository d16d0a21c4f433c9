//! Tests how a window and its regions share simulated x86 PMUs, which have the branch and cache events.
//!
//! The job is a real process, and a dummy event stands in for each hardware event.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::process::{Command, Stdio};

use parking_lot::Mutex;
use perf_event_open_sys::bindings as sys;
use perftap_common::event::{EventCode, parse_event, parse_list};
use perftap_common::process::{Pid, Stat, Tid};
use perftap_common::recording::frame::Frame;
use perftap_common::spec::Spec;

use crate::kernel::{Attr, Count, Kernel, Linux, Pmu};
use crate::perf::ring_choice::RingOptions;
use crate::proc::tree::ProcessTree;
use crate::sources::collector::ArmedCollector;
use crate::sources::context::Context;
use crate::sources::list::arm_all;
use crate::sources::regions::shared::mapping::MappedBuffer;
use crate::sources::registries::Registries;
use crate::sources::source::CheckpointKind;

const CYCLES: u64 = sys::PERF_COUNT_HW_CPU_CYCLES as u64;
const INSTRUCTIONS: u64 = sys::PERF_COUNT_HW_INSTRUCTIONS as u64;

#[derive(Default)]
struct X86 {
    general_counters: usize,
    /// Intel has one more counter for cycles, and one more for instructions.
    has_fixed_counters: bool,
    /// The NMI watchdog pins an event that counts cycles.
    has_watchdog: bool,
    pmus: Vec<Pmu>,
    events: Mutex<Vec<HardwareEvent>>,
    clock_ns: Mutex<u64>,
}

struct HardwareEvent {
    number: RawFd,
    id: u64,
    tid: Tid,
    config: u64,
    is_enabled: bool,
}

impl X86 {
    fn amd() -> Self {
        Self { general_counters: 6, has_watchdog: true, ..Self::default() }
    }

    fn intel(general_counters: usize) -> Self {
        Self { general_counters, has_fixed_counters: true, has_watchdog: true, ..Self::default() }
    }

    /// Returns whether a thread's enabled events are too many for the PMU.
    fn is_multiplexed(&self, tid: Tid) -> bool {
        let mut events = self.events.lock();
        events.retain(|event| Linux.event_id(event.number) == Some(event.id));
        let enabled = events.iter().filter(|event| event.tid == tid && event.is_enabled);
        let mut configs: Vec<u64> = enabled.map(|event| event.config).collect();
        configs.extend(self.has_watchdog.then_some(CYCLES));
        let is_fixed = |config: &&u64| self.has_fixed_counters && configs.contains(config);
        configs.len() - [CYCLES, INSTRUCTIONS].iter().filter(is_fixed).count() > self.general_counters
    }
}

impl Kernel for X86 {
    fn open_in_group(
        &self,
        attr: &Attr,
        tid: Tid,
        cpu: Option<u32>,
        leader: Option<BorrowedFd<'_>>,
    ) -> nix::Result<OwnedFd> {
        let mut stand_in = *attr;
        stand_in.set_exclude_kernel(1);
        if attr.type_ == sys::PERF_TYPE_SOFTWARE {
            return Linux.open_in_group(&stand_in, tid, cpu, leader);
        }
        (stand_in.type_, stand_in.config) = (EventCode::DUMMY.kind, EventCode::DUMMY.config);
        let event = Linux.open_in_group(&stand_in, tid, cpu, leader)?;
        // A sampler has an event for each CPU, and only one of those runs at a time.
        let is_sampler_again = cpu.is_some() && self.events.lock().iter().any(|event| event.tid == tid);
        let number = event.as_raw_fd();
        let (id, is_enabled) = (Linux.event_id(number).unwrap(), attr.disabled() == 0 && !is_sampler_again);
        self.events.lock().push(HardwareEvent { number, id, tid, config: attr.config, is_enabled });
        Ok(event)
    }

    fn disable(&self, event: BorrowedFd<'_>) -> nix::Result<()> {
        let id = Linux.event_id(event.as_raw_fd());
        for event in self.events.lock().iter_mut().filter(|event| Some(event.id) == id) {
            event.is_enabled = false;
        }
        Linux.disable(event)
    }

    fn read_event(&self, event: BorrowedFd<'_>) -> nix::Result<Count> {
        let id = Linux.event_id(event.as_raw_fd());
        let tid = self.events.lock().iter().find(|event| Some(event.id) == id).map(|event| event.tid);
        let Some(tid) = tid else { return Linux.read_event(event) };
        let mut clock_ns = self.clock_ns.lock();
        *clock_ns += 100;
        let running_ns = if self.is_multiplexed(tid) { *clock_ns / 2 } else { *clock_ns };
        Ok(Count { value: running_ns, enabled_ns: *clock_ns, running_ns })
    }

    fn pmus(&self) -> Vec<Pmu> {
        self.pmus.clone()
    }
}

/// The names of the hardware events that were counted, each list joined by spaces.
#[derive(Debug, PartialEq)]
struct Counted {
    in_window: String,
    in_regions: String,
    is_multiplexed: bool,
}

fn exact(in_window: &str, in_regions: &str) -> Counted {
    Counted { in_window: in_window.into(), in_regions: in_regions.into(), is_multiplexed: false }
}

/// Opens a window on a job, whose thread then enters its first region if `has_regions`.
fn measure(machine: X86, spec: &Spec, has_regions: bool) -> Counted {
    let machine = Box::leak(Box::new(machine));
    let mut job = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let process = Stat::read(Pid(job.id())).unwrap().id;
    let registries = Registries::default();
    let context = Context::for_tree(
        machine,
        ProcessTree::new(process, None),
        spec,
        false,
        RingOptions::default(),
        Default::default(),
    );
    let sources = arm_all(&context, spec, Some(&registries));
    let mut collector = ArmedCollector::new(context, sources).start(None);
    if has_regions {
        let (id, file) = registries.regions.lock().create_buffer(process).unwrap();
        let buffer = MappedBuffer::from_file(&file).unwrap();
        buffer.assign_to(job.id());
        buffer.push(b"step");
        registries.regions.lock().join_window(process.pid, id).unwrap();
    }

    let (mut in_window, mut in_regions) = (collector.counters().to_vec(), Vec::new());
    for frame in collector.checkpoint(CheckpointKind::Last) {
        match frame {
            Frame::Regions(regions) => in_regions = regions.counters.unwrap(),
            Frame::Counts(counts) => {
                for (counter, missing) in counts.withdrawn {
                    in_window[counter as usize].source = Err(missing);
                }
            }
            _ => {}
        }
    }
    let is_multiplexed = machine.is_multiplexed(Tid(job.id()));
    job.wait().unwrap();
    let [in_window, in_regions] = [in_window, in_regions].map(|counters| {
        let counted = counters.iter().zip(&spec.counters);
        let counted =
            counted.filter(|(counter, event)| counter.source.is_ok() && event.code.needs_pmu_counter());
        counted.map(|(counter, _)| counter.name.as_str()).collect::<Vec<_>>().join(" ")
    });
    Counted { in_window, in_regions, is_multiplexed }
}

const DEFAULTS: &str = "cycles instructions branch-misses cache-misses";

fn defaults() -> Spec {
    Spec { rate: None, ..Spec::default() }
}

fn chosen(events: &str) -> Spec {
    Spec { counters: parse_list(events).unwrap(), ..defaults() }
}

#[test]
fn on_five_free_counters_the_default_events_are_exact_and_regions_have_ipc() {
    for machine in [X86::amd, || X86::intel(4)] {
        assert_eq!(measure(machine(), &defaults(), false), exact(DEFAULTS, ""));
        let counted = measure(machine(), &defaults(), true);
        assert_eq!(counted, exact("cycles instructions branch-misses", "cycles instructions"));
    }
}

#[test]
fn a_window_gives_up_no_more_than_regions_need() {
    assert_eq!(measure(X86::intel(8), &defaults(), true), exact(DEFAULTS, DEFAULTS));
    let without_watchdog = X86 { has_watchdog: false, ..X86::amd() };
    assert_eq!(measure(without_watchdog, &defaults(), true), exact(DEFAULTS, "cycles instructions"));
    let sampling_cycles = Spec { sample_event: parse_event("cycles").unwrap(), ..Spec::default() };
    assert_eq!(
        measure(X86::amd(), &sampling_cycles, true),
        exact("cycles instructions", "cycles instructions")
    );
}

#[test]
fn events_that_the_user_chose_are_never_given_up() {
    let spec = chosen("cache-misses,cycles,instructions,branch-misses");
    assert_eq!(
        measure(X86::amd(), &spec, true),
        exact("cache-misses cycles instructions branch-misses", "cache-misses")
    );
}

#[test]
fn a_window_that_is_multiplexed_anyway_gives_regions_as_many_events_as_their_groups_hold() {
    let names: Vec<String> = (1..=17).map(|number| format!("r{number}0")).collect();
    let counted = measure(X86::amd(), &chosen(&names.join(",")), true);
    assert_eq!((counted.in_window, counted.in_regions), (names.join(" "), names[..15].join(" ")));
}

#[test]
fn a_kind_of_core_that_the_job_cannot_run_on_takes_nothing_from_regions() {
    let core = |kind, cpu| Pmu { kind, is_core: true, cpus: Some(BTreeSet::from([cpu])) };
    let hybrid = X86 { pmus: vec![core(4, 100_000), core(10, 100_001)], ..X86::intel(8) };
    let counted = measure(hybrid, &defaults(), true);
    assert_eq!([counted.in_window, counted.in_regions], [DEFAULTS; 2]);
}

//! Counters, the sampler and the controller, as programs call them.

use std::hint::black_box;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::time::{ClockId, clock_gettime};
use perftap::{Options, Recording, Session};
use perftap_agent::sampler::{Clock, Field, Record};
use perftap_agent::{Counters, Error, Sampler, instruction_counter};
use perftap_tests::*;

/// A word of memory that one test owns. A breakpoint counts the stores to it exactly.
#[derive(Default)]
struct Watched(AtomicU64);

impl Watched {
    fn event(&self) -> String {
        format!("mem:{:p}/8:w:u", &self.0)
    }

    fn store(&self, times: u64) {
        for value in 0..times {
            black_box(&self.0).store(value, Ordering::Relaxed);
        }
    }
}

fn tid() -> u32 {
    nix::unistd::gettid().as_raw().cast_unsigned()
}

#[test]
fn pairs_nest_and_each_has_its_own_counts() {
    let watched = Watched::default();
    let event = watched.event();
    let mut counters = Counters::for_thread(&[&event, "cs", "task-clock"]).unwrap();
    watched.store(9);
    counters.enable().unwrap();
    watched.store(100);
    counters.enable().unwrap();
    watched.store(20);
    std::thread::scope(|scope| _ = scope.spawn(|| watched.store(7)));
    for _ in 0..5 {
        std::thread::sleep(Duration::from_millis(1));
    }
    let (inner, outer) = (counters.disable().unwrap(), counters.disable().unwrap());
    assert_eq!([inner.get(&event), outer.get(&event)], [Ok(20), Ok(120)]);
    assert!(inner.get("cs").unwrap() >= 5 && inner.get("context-switches") == inner.get("cs"));
    assert!(matches!(counters.disable(), Err(Error::Misuse(_))));
    let elsewhere = std::thread::scope(|scope| scope.spawn(|| counters.enable()).join().unwrap());
    assert!(matches!(elsewhere, Err(Error::Misuse(_))));
}

#[test]
fn bad_names_are_errors_of_their_kind() {
    let open = |names: &[&str]| Counters::for_thread(names).unwrap_err();
    assert_eq!([open(&[]), open(&["cs", " "])], [Error::NoEvent, Error::NoEvent]);
    assert_eq!(open(&["faults", "page-faults"]), Error::DuplicateEvent("page-faults".into()));
    assert!(matches!(open(&["page-fualts"]), Error::UnknownEvent(why) if why.contains("page-faults")));
}

#[test]
fn instructions_are_counted_or_the_error_names_the_pmu() {
    match instruction_counter::start() {
        Ok(handle) => {
            for n in 0..1_000_000 {
                black_box(n);
            }
            assert!(instruction_counter::end(handle).unwrap() > 1_000_000);
        }
        Err(error) => {
            assert!(matches!(&error, Error::Unavailable { why, .. } if why.contains("PMU")), "{error}");
            assert!(!is_in_guest(), "the guest has a PMU");
        }
    }
}

#[test]
fn a_cpu_is_counted_with_the_privilege_from_any_thread() {
    assert!(
        matches!(Counters::for_cpu(&["cs"], 5000), Err(Error::Setting(why)) if why.contains("not online"))
    );
    if !have_root() {
        return;
    }
    let cpu = nix::sched::sched_getcpu().unwrap();
    let mut counters = Counters::for_cpu(&["context-switches", "cpu-clock"], cpu as u32).unwrap();
    counters.enable().unwrap();
    let counts = std::thread::scope(|scope| {
        let on_that_cpu = scope.spawn(|| {
            let mut only = nix::sched::CpuSet::new();
            only.set(cpu).unwrap();
            nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &only).unwrap();
            for _ in 0..100 {
                std::thread::sleep(Duration::from_millis(1));
            }
            counters.disable().unwrap()
        });
        on_that_cpu.join().unwrap()
    });
    // The CPU's clock runs while the thread sleeps, and other programs add switches of their own.
    assert!(
        counts.get("context-switches").unwrap() >= 100 && counts.get("cpu-clock").unwrap() >= 100_000_000
    );
}

#[test]
fn counters_work_from_c_and_the_python_package_passes_its_tests() {
    each_user(|lab| {
        lab.sh(&format!("printf 'count\\ncount\\n' | {}", linked_host("regions.c")));
        if let Some(python) = python() {
            lab.sh(&format!("{python} -B {}", staged("test_package.py")));
        }
    });
}

/// Returns a command that runs the Python of a conda-forge environment with the installed wheel.
fn conda_python_with_wheel(lab: &Lab, environment: &str) -> Option<String> {
    let (installed, conda) = (python()?, conda_python(environment)?);
    let site = lab.sh(&format!("{installed} -c 'import sysconfig; print(sysconfig.get_path(\"purelib\"))'"));
    Some(format!("PYTHONPATH={} {conda} -B", site.out.trim()))
}

#[test]
fn a_python_block_reads_its_own_window_on_the_oldest_and_the_newest_python() {
    for environment in ["pythons/3.9", "pythons/3.14"] {
        let lab = Lab::new();
        let Some(python) = conda_python_with_wheel(&lab, environment) else { return };
        lab.sh(&format!("{python} {}", staged("test_windows.py")));
    }
}

#[test]
fn regions_survive_torch_compile() {
    let lab = Lab::new();
    let Some(python) = conda_python_with_wheel(&lab, "torch") else { return };
    lab.sh(&format!("{python} {} perftap", staged("test_torch.py")));
}

#[test]
fn regions_survive_torch_compile_if_torch_is_imported_first() {
    let lab = Lab::new();
    let Some(python) = conda_python_with_wheel(&lab, "torch") else { return };
    lab.sh(&format!("{python} {} torch -k every_kind_of_region", staged("test_torch.py")));
}

#[test]
fn every_field_of_a_sample_is_readable() {
    use Field::*;
    let watched = Watched::default();
    let fields =
        [Ip, Tid, Time, Address, Id, StreamId, Cpu, Period, Read, CallChain, Raw, Registers, UserStack];
    let options = Sampler::options(&watched.event()).period(10).clock(Clock::MonotonicRaw);
    let mut sampler = options.fields(&fields).also_read("task-clock").stack_bytes(512).open().unwrap();
    let now = || Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC_RAW).unwrap()).as_nanos() as u64;
    watched.store(50);
    let began = now();
    sampler.start().unwrap();
    watched.store(100);
    sampler.stop().unwrap();
    watched.store(50);

    let batch = sampler.batch();
    assert_eq!(batch.records().count(), 10);
    for (stores, sample) in (10..).step_by(10).zip(batch.samples()) {
        assert_eq!((sample.pid, sample.tid), (Some(std::process::id()), Some(tid())));
        assert_eq!((sample.address, sample.period), (Some(watched.0.as_ptr().addr() as u64), Some(10)));
        assert!((began..now()).contains(&sample.time.unwrap()) && sample.cpu.is_some());
        assert!(sample.id.is_some() && sample.id == sample.stream_id);
        let values: Vec<u64> = sample.read.unwrap().values.iter().collect();
        assert!(values.len() == 2 && values[0] == stores && values[1] > 0);
        assert_eq!(sample.call_chain.unwrap().user().iter().next(), sample.ip);
        assert_eq!(sample.registers.unwrap().get(8), sample.ip);
        assert_eq!(sample.user_stack.unwrap().len(), 512);
        assert_eq!((sample.raw, sample.branch_stack), (None, None));
    }
    drop(batch);
    assert_eq!(sampler.batch().records().count(), 0);
}

#[test]
fn no_sample_is_lost_at_the_wrap_and_a_full_buffer_says_how_many() {
    let watched = Watched::default();
    let options = Sampler::options(&watched.event()).period(1).fields(&[Field::Read]);
    let mut sampler = options.buffer_bytes(4096).open().unwrap();
    sampler.start().unwrap();
    let mut counts = Vec::new();
    for _ in 0..30 {
        watched.store(37);
        counts.extend(sampler.batch().samples().flat_map(|sample| sample.read.unwrap().values.iter()));
    }
    assert_eq!(counts, Vec::from_iter(1..=30 * 37));

    let mut accounted = 0;
    for stores in [1000, 1] {
        watched.store(stores);
        let share = |record| if let Record::Lost(lost) = record { lost } else { 1 };
        accounted += sampler.batch().records().map(share).sum::<u64>();
    }
    assert_eq!(accounted, 1001);
}

#[test]
fn a_batch_makes_the_descriptor_readable_or_sends_the_signal() {
    let watched = Watched::default();
    let options = Sampler::options(&watched.event()).period(1).batch(10);
    let sampler = options.clone().open().unwrap();
    sampler.start().unwrap();
    watched.store(9);
    assert_eq!(sampler.wait(Duration::from_millis(20)), Ok(false));
    watched.store(1);
    assert_eq!(
        poll(
            &mut [PollFd::new(sampler.as_fd(), PollFlags::POLLIN)],
            PollTimeout::try_from(CONDITION_TIMEOUT).unwrap()
        ),
        Ok(1)
    );
    drop(sampler);

    let signals = SigSet::from(Signal::SIGIO);
    signals.thread_block().unwrap();
    let mut sampler = options.signal(Signal::SIGIO as i32).open().unwrap();
    sampler.start().unwrap();
    watched.store(10);
    let pending = SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC).unwrap();
    assert_eq!(
        until("the signal has come", || pending.read_signal().unwrap()).ssi_signo,
        Signal::SIGIO as u32
    );
    assert_eq!(sampler.batch().samples().count(), 10);
}

#[test]
fn samples_another_process_by_frequency_and_a_cpu_with_the_privilege() {
    let lab = Lab::new();
    let job = lab.spawn("exec taskset -c 0 sh -c 'while :; do :; done'");
    let by_thread = Sampler::options("cpu-clock").frequency(1000).thread(job.pid);
    let by_cpu = have_root().then(|| by_thread.clone().cpu(0));
    for options in [by_thread].into_iter().chain(by_cpu) {
        let mut sampler = options.open().unwrap();
        sampler.start().unwrap();
        wait_until("the job is sampled", || {
            sampler
                .batch()
                .samples()
                .any(|sample| sample.pid == Some(job.pid) && sample.period == Some(1_000_000))
        });
    }
}

#[test]
fn a_tracepoint_has_its_raw_fields() {
    if have_root() {
        let lab = Lab::of(0);
        let mount = "mount -t tracefs none /sys/kernel/tracing 2> /dev/null";
        let id = lab.sh(&format!(
            "unshare -m sh -c '{mount}; cat /sys/kernel/tracing/events/syscalls/sys_enter_getppid/id'"
        ));
        let id: u16 = id.out.trim().parse().unwrap();
        let options = Sampler::options(&format!("tracepoint/config={id}/")).period(1).fields(&[Field::Raw]);
        let mut sampler = options.open().unwrap();
        sampler.start().unwrap();
        black_box(nix::unistd::getppid());
        let batch = sampler.batch();
        let raw = batch.samples().next().unwrap().raw.unwrap();
        assert_eq!((&raw[..2], &raw[4..8]), (&id.to_ne_bytes()[..], &tid().to_ne_bytes()[..]));
    }
}

#[test]
fn a_sampler_that_cannot_be_had_says_why() {
    let clock = || Sampler::options("cpu-clock");
    for (options, phrase) in [
        (clock().frequency(0), "not a frequency"),
        (clock().period(0), "not a period"),
        (clock().thread(0x3fff_fff0), "no thread"),
        (clock().stack_bytes(1 << 20), "up to 64K"),
        (clock().signal(999), "no such signal"),
        (clock().cpu(5000), "not online"),
        (clock().fields(&[Field::BranchStack]), "no branch stack"),
        (Sampler::options("cpu-clok"), "cpu-clock"),
    ] {
        assert_says(&options.open().unwrap_err().to_string(), &[phrase]);
    }
}

#[test]
fn a_rust_program_controls_a_job_and_reads_its_recording() {
    let lab = Lab::own();
    let mut job = lab.worker("");
    assert!(Session::list().iter().any(|session| session.name() == lab.session));
    let mut session = Session::open(&lab.session).unwrap();
    assert_eq!(session.stop(), Ok(None));
    assert!(matches!(session.start(&Options::new().events("nonsense")), Err(perftap::Error::Usage(_))));

    assert_eq!(session.start(&Options::new().label("pages").events("page-faults").frequency(0)), Ok(1));
    assert_eq!(session.status().unwrap().agents[0].state, "measuring");
    assert!(session.record(Duration::from_millis(1), &Options::new()).is_err());
    job.have_done("touch 5000");
    let first = session.stop().unwrap().unwrap();
    assert_near(first.counters["page-faults"].value.unwrap(), 5000, 0.01);

    let second = session.record(Duration::from_millis(30), &Options::new()).unwrap();
    assert!(second.complete && second.index == 2 && second.processes[0].pid == job.pid);
    assert_eq!(Recording::open(session.output()).unwrap().windows, [first, second]);
    session.exit().unwrap();
    assert!(matches!(Session::open(&lab.session), Err(perftap::Error::NoSession(_))));
}

//! Tests of the rings on a simulated node with 256 CPUs, for a user with `ulimit -n 1024`.

use std::collections::BTreeSet;

use perftap_common::recording::frame::{Profile, Unsampled};

use super::*;

const MIB: usize = 1 << 20;

/// Returns a node whose kernel counts perf's rings against the job's `ulimit -l`.
fn node(agents: usize, lockable_bytes: Option<u64>) -> Machine {
    Machine {
        files: vec![
            ("cpu/online", Some("0-255\n")),
            ("osrelease", Some("6.1.0-50-amd64\n")),
            ("mlock_kb", Some("516")),
        ],
        max_descriptors: Some(1024),
        agents,
        lockable_bytes,
        ..Machine::default()
    }
}

/// Returns a job of `count` processes besides its shell. Each works for some milliseconds after reading a line.
fn workers(count: usize) -> Job {
    let work = "read line <&3 || exit; i=0; while [ $i -lt 10000 ]; do i=$((i + 1)); done";
    Job::of_script(&format!(
        "exec 3<&0; n=0; while [ $n -lt {count} ]; do ({work}) & n=$((n + 1)); done; echo ready; wait; echo done; read line"
    ))
}

fn work(job: &mut Job, workers: usize) {
    job.0.stdin.as_mut().unwrap().write_all("\n".repeat(workers).as_bytes()).unwrap();
    BufReader::new(job.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
}

fn unsampled(collector: &Collector) -> Option<Unsampled> {
    collector.inspect(|context| context.events.unsampled.clone())
}

fn sampled_threads(frames: &[Frame]) -> BTreeSet<Tid> {
    let (mut threads, mut sampled) = (Vec::new(), BTreeSet::new());
    for frame in frames {
        if let Frame::Profile(Profile { threads: entries, samples, .. }) = frame {
            threads.extend(entries.iter().map(|entry| entry.tid));
            sampled.extend(samples.iter().map(|sample| threads[sample.thread as usize]));
        }
    }
    sampled
}

#[test]
fn a_rank_on_each_cpu_locks_at_most_512_mib_in_all() {
    for (lockable_bytes, threads) in [(None, 0), (None, 3), (None, 15), (Some(libc::RLIM_INFINITY), 3)] {
        let (rank, mut locked) = (workers(threads), 0);
        for _ in 0..256 {
            let (collector, machine) = rank.measure(node(256, lockable_bytes), &Spec::default());
            assert!(sampling(&collector).unwrap().source.is_ok());
            assert_eq!(unsampled(&collector), None);
            locked += machine.mapped_bytes.load(Ordering::Relaxed);
        }
        assert!(locked <= 512 * MIB, "{} MiB", locked / MIB);
    }
}

#[test]
fn all_200_threads_of_a_job_are_sampled_within_half_of_the_lockable_memory() {
    let mut job = workers(200);
    let (mut collector, machine) = job.measure(node(1, Some(8 << 20)), &Spec::default());
    assert!(machine.mapped_bytes.load(Ordering::Relaxed) <= 4 * MIB);
    assert!(machine.configs_opened.lock().iter().all(|(_, cpu)| cpu.is_none()));
    collector.finish_start();
    work(&mut job, 200);
    let mut sampled = sampled_threads(&collector.checkpoint(CheckpointKind::Last));
    sampled.remove(&Tid(job.0.id()));
    assert_eq!(sampled.len(), 200);
}

#[test]
fn threads_that_do_not_fit_are_named_and_get_rings_once_they_run() {
    let mut job = Job::of_script(
        "trap 'kill -KILL $pids' EXIT; for n in 1 2 3 4 5 6 7 8 9 10 11 12; do \
         sh -c 'kill -STOP $$; while :; do :; done' & pids=\"$pids $!\"; done; \
         for pid in $pids; do until grep -q stopped /proc/$pid/status; do :; done; done; echo ready; read line",
    );
    let (mut collector, _) = job.measure(node(1, Some(200 << 10)), &Spec::default());
    collector.finish_start();
    let unsampled = unsampled(&collector).unwrap();
    assert_eq!((unsampled.threads, unsampled.of), (8, 13));
    assert!(unsampled.why.contains("raise `ulimit -l`"), "{}", unsampled.why);

    let spinner = *unsampled.processes.iter().find(|pid| pid.0 != job.0.id()).unwrap();
    let pid = nix::unistd::Pid::from_raw(spinner.0.cast_signed());
    nix::sys::signal::kill(pid, nix::sys::signal::SIGCONT).unwrap();
    let (mut frames, began) = (Vec::new(), std::time::Instant::now());
    while !sampled_threads(&frames).contains(&spinner.main_thread()) && began.elapsed().as_secs() < 60 {
        std::thread::sleep(std::time::Duration::from_millis(50));
        frames.extend(collector.checkpoint(CheckpointKind::Flush));
    }
    drop(job.0.stdin.take());
    assert!(sampled_threads(&frames).contains(&spinner.main_thread()));
    assert!(frames.contains(&Frame::Unsampled(unsampled)));
}

#[test]
fn a_busy_threads_sampler_is_left_alone_once_the_kernel_has_refused_it_a_larger_ring() {
    let job = Job::of_script("trap 'kill $!' EXIT; (while :; do :; done) & echo ready; read line");
    let machine = Machine { largest_ring: Some(128 << 10), ..node(1, None) };
    let (mut collector, machine) = job.measure(machine, &Spec::default());
    collector.finish_start();
    let (mut frames, mut opened) = (Vec::new(), Vec::new());
    // This spans three reviews, each of which balances the rings.
    for _ in 0..3 {
        std::thread::sleep(std::time::Duration::from_millis(1100));
        frames.extend(collector.checkpoint(CheckpointKind::Flush));
        opened.push(machine.configs_opened.lock().len());
    }
    assert!(!sampled_threads(&frames).is_empty());
    assert_eq!(opened[1], opened[2]);
}

#[test]
fn counters_are_the_last_thing_given_up() {
    let (job, spec) =
        (workers(200), Spec { rate: Spec::default().rate, ..counting("task-clock,faults,minor-faults") });
    // One table has room for the 603 counters, but not for a sampler's descriptor for each thread too.
    let one_table = || Machine { has_one_table: true, ..node(1, Some(8 << 20)) };
    for (machine, is_sampled) in
        [(one_table(), true), (Machine { largest_ring: Some(0), ..one_table() }, false)]
    {
        let (mut collector, _) = job.measure(machine, &spec);
        assert!(collector.counters().iter().take(3).all(|counter| counter.source.is_ok()));
        assert_eq!(rows(&mut collector, 2).len(), 201);
        assert_eq!(sampling(&collector).unwrap().source.is_ok(), is_sampled);
        assert_eq!(unsampled(&collector), None);
    }
}

#[test]
fn a_limit_too_low_for_sampling_is_exceeded_unless_the_job_uses_io_uring() {
    let job = Job::new();
    let with_io_uring = ("/maps", Some("1000-2000 rw-s 00000000 00:0e 7 anon_inode:[io_uring]\n"));
    for (extra_file, is_within_half) in [(None, false), (Some(with_io_uring), true)] {
        let mut machine = node(1, Some(64 << 10));
        machine.files.extend(extra_file);
        let (_collector, machine) = job.measure(machine, &Spec::default());
        assert_eq!(machine.mapped_bytes.load(Ordering::Relaxed) <= 32 << 10, is_within_half);
    }
}

//! A running Python's functions and lines are read, in every version, and are right.

use perftap_tests::*;

const DEBIAN: &str = "/usr/bin/python3";

fn launch(lab: &Lab, launcher: &str, python: &str) -> Job {
    lab.launch(&format!("exec {launcher} {python} -B {}", staged("frames.py")))
}

/// Takes windows until one has the samples that a test needs, and returns those. On a busy machine few are read.
fn samples_when(
    lab: &Lab,
    mut take_window: impl FnMut(),
    is_enough: impl Fn(&[PythonSample]) -> bool,
) -> Vec<PythonSample> {
    until("a window has enough samples with Python's frames", || {
        take_window();
        Some(PythonSample::all_in(lab)).filter(|samples| is_enough(samples))
    })
}

fn has_many_in_zlib(samples: &[PythonSample]) -> bool {
    count(samples, |sample| sample.is_in_zlib && sample.is_under("plain")) >= 30
}

fn count(samples: &[PythonSample], is_counted: impl Fn(&PythonSample) -> bool) -> usize {
    samples.iter().filter(|sample| is_counted(sample)).count()
}

/// The benchmark has the samples to show that at most 0.1% are wrong. Here two more are allowed for chance.
#[track_caller]
fn assert_right(lab: &Lab, at_least: usize) {
    let Proof { checked, wrong } = Proof::of(lab);
    assert!(
        checked >= at_least,
        "{checked} samples were checked; {}",
        lab.report().last().unwrap().warnings()
    );
    assert!(wrong.len() <= 2 + checked / 1000, "{} of {checked} are wrong: {wrong:#?}", wrong.len());
}

fn reads_every_kind_of_call(python: &str) {
    let lab = Lab::new();
    let mut job = launch(&lab, "perftap run --", python);
    let jobs = ["plain", "generators", "callbacks", "coroutines", "deep", "generated", "threads", "workers"];
    let lines = jobs.map(|name| format!("{name} 120"));
    let take_window = || drop(lab.window_over(&mut job, "-F 1999", &lines.each_ref().map(String::as_str)));
    let callers = ["repeating", "__init__", "task", "made_a", "made_b", "in_forked", "in_spawned", "deep"];
    let samples = samples_when(&lab, take_window, |samples| {
        let has_caller = |caller| samples.iter().any(|sample| sample.is_in_zlib && sample.is_under(caller));
        let has_thread =
            |name| samples.iter().any(|sample| sample.thread == name && sample.is_under("plain"));
        has_many_in_zlib(samples)
            && callers.into_iter().all(has_caller)
            && ["loader for shard №1", "loader for shard №2"].into_iter().all(has_thread)
    });
    assert_right(&lab, 30);
    let deepest =
        samples.iter().map(|sample| sample.frames.iter().filter(|frame| frame.function == "deep").count());
    assert_eq!(deepest.max(), Some(301));
    // Only from 3.11 on does a code object know its class.
    let has_classes = lab.try_to(&format!("{python} -c '(lambda: 0).__code__.co_qualname'")).status == 0;
    assert_eq!(count(&samples, |sample| sample.is_under("Käfer.__init__")) > 0, has_classes);
}

#[test]
fn debians_python_is_read() {
    reads_every_kind_of_call(DEBIAN);
}

macro_rules! versions {
    ($($test:ident: $version:literal,)*) => {$(
        #[test]
        fn $test() {
            if let Some(python) = conda_python(concat!("pythons/", $version)) {
                reads_every_kind_of_call(&python);
            }
        }
    )*};
}

versions! {
    python_3_9_is_read: "3.9",
    python_3_10_is_read: "3.10",
    python_3_12_is_read: "3.12",
    python_3_13_is_read: "3.13",
    python_3_14_is_read: "3.14",
    free_threaded_python_is_read: "3.14t",
}

#[test]
fn a_running_python_is_read_from_outside_with_either_kind_of_ring() {
    each_user(|lab| {
        for rings in ["cpu", "thread"] {
            let lab = Lab::of(lab.uid);
            let mut job = launch(&lab, "chrt --batch 0", DEBIAN);
            lab.sh(&format!("PERFTAP_RINGS={rings} chrt --batch 0 perftap attach {}", job.pid));
            let take_window = || drop(lab.window_over(&mut job, "-F 999", &["plain 200", "threads 300"]));
            samples_when(&lab, take_window, |samples| {
                has_many_in_zlib(samples) && count(samples, |sample| sample.thread.starts_with("loader")) > 20
            });
            assert_right(&lab, 20);
        }
    });
}

#[test]
fn a_python_that_a_script_starts_in_the_window_is_read() {
    each_user(|lab| {
        for rings in ["cpu", "thread"] {
            let lab = Lab::of(lab.uid);
            std::fs::write(
                lab.path("job.sh"),
                format!("sleep 0.05; {DEBIAN} {} plain 600; true", staged("frames.py")),
            )
            .unwrap();
            let record = || drop(lab.sh(&format!("PERFTAP_RINGS={rings} perftap record -- sh job.sh")));
            samples_when(&lab, record, has_many_in_zlib);
            assert_eq!(lab.report()[0]["samples"]["frequency"], 999);
            assert_right(&lab, 20);
        }
    });
}

#[test]
fn a_python_with_pids_of_its_own_is_read() {
    if have_root() {
        let lab = Lab::of(0);
        let job = format!("unshare --pid --fork {DEBIAN} {} threads 300", staged("frames.py"));
        samples_when(&lab, || drop(lab.sh(&format!("perftap record -F 999 -- {job}"))), has_many_in_zlib);
        assert_right(&lab, 20);
    }
}

#[test]
fn the_flight_recorder_keeps_pythons_frames() {
    let lab = Lab::new();
    let mut job = launch(&lab, "perftap run --", DEBIAN);
    lab.start("-F 999 --last 30s");
    let take_snapshot = || {
        job.have_done("plain 300");
        lab.sh("perftap snapshot");
    };
    samples_when(&lab, take_snapshot, has_many_in_zlib);
    assert_right(&lab, 20);
}

/// A 3:1 split of 2,000 samples has a standard deviation of 1 point.
#[test]
fn short_calls_get_their_share_and_a_sleep_gets_little() {
    let lab = Lab::new();
    let mut job = launch(&lab, "perftap run --", DEBIAN);
    lab.start("-F 2999");
    let (thrice, once) = until("there are enough samples", || {
        job.have_done("split 400");
        let samples = PythonSample::all_in(&lab);
        let [thrice, once] = ["thrice", "once"].map(|name| count(&samples, |sample| sample.is_under(name)));
        (thrice + once >= 2000).then_some((thrice, once))
    });
    lab.stop();
    assert_near(thrice as u64, (thrice + once) as u64 * 3 / 4, 0.06);

    let take_window = || drop(lab.window_over(&mut job, "-F 1999", &["bursts 500"]));
    let in_bursts = |samples: &[PythonSample]| count(samples, |sample| sample.is_under("bursts"));
    let samples = samples_when(&lab, take_window, |samples| in_bursts(samples) > 100);
    let sleep = line_of("sleep");
    let (read, asleep) = (in_bursts(&samples), count(&samples, |sample| sample.is_on_line(sleep)));
    assert!(asleep * 10 <= read, "{asleep} of {read}");
}

#[test]
fn only_a_python_job_gets_readers_and_a_lower_default_rate() {
    let lab = Lab::new();
    let mut job = launch(&lab, "perftap run --", DEBIAN);
    assert_eq!(lab.window_over(&mut job, "", &["plain 50"])["samples"]["frequency"], 249);
    assert_eq!(lab.window_over(&mut job, "-F 999", &["plain 50"])["samples"]["frequency"], 999);
    wait_until("the readers have ended", || job.threads().len() == 2);

    let lab = Lab::new();
    lab.sh("echo '#!/usr/bin/env python3' > job; chmod +x job");
    assert_eq!(lab.window("record --json -- ./job")["samples"]["frequency"], 249);

    let lab = Lab::new();
    let mut job = lab.worker("--start");
    job.have_done("split 100");
    assert_eq!(job.threads().len(), 3, "the job has its own thread, the control thread and the drain thread");
    assert_eq!(lab.stop()["samples"]["frequency"], 999);
}

#[test]
fn the_readers_context_switches_and_waits_are_not_the_jobs() {
    each_user(|lab| {
        let mut job = launch(lab, "perftap run --", DEBIAN);
        let path = format!("/proc/{0}/task/{0}/schedstat", job.pid);
        let read = || -> Vec<u64> {
            std::fs::read_to_string(&path)
                .unwrap()
                .split_whitespace()
                .map(|word| word.parse().unwrap())
                .collect()
        };
        let (before, window, after, read_samples) =
            until("a window has enough samples that were read", || {
                let before = read();
                let window = lab.window_over(&mut job, "-F 1999 --off-cpu", &["plain 400"]);
                let after = read();
                let read_samples =
                    count(&PythonSample::all_in(lab), |sample| !sample.frames.is_empty()) as u64;
                (read_samples > 100).then_some((before, window, after, read_samples))
            });
        let left_out = (after[2] - before[2]).saturating_sub(window.count("context-switches"));
        assert!(left_out * 10 >= read_samples * 7, "{left_out} switches for {read_samples}");
        assert!(left_out <= window.samples() * 12 / 10, "{left_out} switches for {}", window.samples());
        // No read takes less than a microsecond.
        assert!(window.count("cpu-wait-time") + 1000 * left_out < after[1] - before[1]);
    });
}

/// The phases are long beside a sampling period, so their shares hardly vary by chance.
#[test]
fn pytorchs_samples_reach_the_script_and_its_phases_agree_with_timers() {
    let Some(python) = conda_python("torch") else { return };
    let lab = Lab::new();
    // Memory that glibc returned to the kernel would cost page faults, which an ordinary user's samples leave out.
    let variables = "OMP_NUM_THREADS=1 MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_MAX_=0";
    let mut job = lab.run_with(variables, &format!("-- {python} {} timed", staged("train.py")));
    let phases = ["forward_pass", "backward_pass", "update"];
    lab.start("-F 999");
    let timed: Vec<f64> = job.ask("2").split(' ').map(|share| share.parse().unwrap()).collect();
    lab.stop();
    let samples = PythonSample::all_in(&lab);
    assert!(count(&samples, |sample| sample.frames.is_empty() && !sample.is_unread) * 100 <= samples.len());
    let sampled = phases.map(|phase| count(&samples, |sample| sample.is_under(phase)));
    println!("{sampled:?} of {} samples, against {timed:?}", samples.len());
    for (sampled_in_phase, timed) in sampled.iter().zip(timed) {
        let share = *sampled_in_phase as f64 / sampled.iter().sum::<usize>() as f64;
        assert!((share - timed).abs() < 0.1, "{share} against {timed}");
    }
}

#[test]
fn with_its_perf_map_too_no_frame_appears_twice() {
    let Some(python) = conda_python("pythons/3.13") else { return };
    let lab = Lab::new();
    let mut job = launch(&lab, "perftap run --", &format!("{python} -X perf"));
    let take_window = || drop(lab.window_over(&mut job, "-F 999", &["plain 300"]));
    samples_when(&lab, take_window, |samples| {
        has_many_in_zlib(samples) && count(samples, |sample| sample.is_under("leaf_a")) > 20
    });
    assert_right(&lab, 20);
    for stack in lab.sh("perftap export --format folded").out.lines() {
        assert!(["py::plain:", "py::leaf_a:"].iter().all(|name| stack.matches(name).count() <= 1), "{stack}");
    }
    let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", job.pid));
}

#[test]
fn an_unknown_version_is_said() {
    let Some(python) = conda_python("pythons/3.8") else { return };
    let lab = Lab::new();
    let window = lab.window(&format!("record --json -- {python} {} plain 100", staged("frames.py")));
    assert_says(&window.warnings(), &["python3.8: its functions are not named", "Python 3.9 to 3.14"]);
    assert_eq!(count(&PythonSample::all_in(&lab), |sample| !sample.frames.is_empty() || sample.is_unread), 0);
}

#[test]
fn a_seccomp_filter_against_reading_costs_only_pythons_frames() {
    for rule in ["process_vm_readv=0", "sched_setaffinity=0", "process_vm_readv=1"] {
        let lab = Lab::new();
        let mut job = launch(&lab, &format!("{} {rule} -- perftap run --", host("confine")), DEBIAN);
        let window = lab.window_over(&mut job, "-F 999", &["plain 100"]);
        assert!(window.samples() > 0);
        assert_says(&window.warnings(), &["are not named", "seccomp"]);
    }
    let lab = Lab::new();
    let mut job = launch(&lab, "perftap run --", DEBIAN);
    let window = lab.window_over(&mut job, "-F 999", &["plain 100", "forbid_reading 100"]);
    assert_says(&window.warnings(), &["are not named", "seccomp"]);
    assert!(count(&PythonSample::all_in(&lab), |sample| sample.is_unread) > 50);
}

#[test]
fn on_aarch64_python_is_read_unless_yama_refuses() {
    if !Guest::aarch64().sysctl("kernel.yama.ptrace_scope", "1").enter() {
        return;
    }
    let lab = Lab::new();
    let mut job = launch(&lab, "perftap run --outside --", DEBIAN);
    lab.start("-F 199");
    until("both threads have been read", || {
        job.have_done("threads 1000");
        let in_zlib = |sample: &PythonSample| {
            sample.is_in_zlib && sample.is_under("plain") && sample.thread.starts_with("loader")
        };
        (count(&PythonSample::all_in(&lab), in_zlib) >= 20).then_some(())
    });
    lab.stop();
    assert_right(&lab, 10);

    lab.sh(&format!("perftap exit && perftap attach {}", job.pid));
    let window = lab.window_over(&mut job, "", &["plain 200"]);
    assert_says(&window.warnings(), &["kernel.yama.ptrace_scope=1", "`perftap run`"]);
    assert_says(&lab.sh("perftap doctor").out, &["no Python kernel.yama.ptrace_scope=1"]);
}

//! A window's figures agree with each other, or it says where they do not.

use perftap_common::recording::codec::{self, Frames};
use perftap_common::recording::frame::Frame;
use perftap_tests::*;

const MS: u64 = 1_000_000;

/// The period of the default rate.
const PERIOD_NS: u64 = 1_001_001;

fn elusive(lab: &Lab, options: &str) -> Job {
    lab.run(&format!("{options} -- {}", host("elusive")))
}

fn cpu_ns(window: &Window) -> u64 {
    window.count("user-time") + window.count("system-time")
}

#[track_caller]
fn assert_agrees(window: &Window) {
    let warnings = window.warnings();
    assert!(!warnings.contains("samples stand for") && !warnings.contains(" has only "), "{warnings}");
}

/// Takes out of the session's files the frames that the first release did not write.
fn rewrite_as_released(lab: &Lab) {
    for path in lab.files("rec") {
        let (old, mut new) = (std::fs::read(&path).unwrap(), codec::header());
        for raw in Frames::of(&old).unwrap().map(Result::unwrap) {
            match Frame::decode(&raw).unwrap().unwrap() {
                // The first release had no packed profiles or counts.
                Frame::Profile(profile) => codec::append(&mut new, 2, &profile),
                Frame::Counts(counts) => codec::append(&mut new, 3, &counts),
                frame if raw.kind <= 11 => frame.append_to(&mut new),
                _ => {}
            }
        }
        std::fs::write(path, new).unwrap();
    }
}

#[test]
fn healthy_windows_raise_no_alarm() {
    each_user(|lab| {
        let mut job = lab.worker("");
        job.have_all_done(&["child", "threads 20"]);
        let windows = [
            ("", "split 300"),
            ("", "nap 500"),
            ("-c 500000", "touch-everywhere 4000"),
            ("--sample-event page-faults -c 50 --stack-size 4K", "touch-everywhere 1000"),
            ("--sample-event cpu-clock:u --off-cpu", "touch 50000"),
            ("-F 0", "reap-child"),
        ];
        for (options, line) in windows {
            assert_agrees(&lab.window_over(&mut job, options, &[line]));
        }
        assert_agrees(&lab.window("report --json -w 1 --cpu 0"));
        rewrite_as_released(lab);
        for window in lab.report() {
            assert_agrees(&window);
        }
    });
}

#[track_caller]
fn assert_finds_the_quarter(window: &Window) {
    let [quarter, rest] = ["quarter", "rest"].map(|name| window.function(name, "total") as f64);
    let share = quarter / (quarter + rest);
    assert!((share - 0.25).abs() < 0.05, "a quarter of the loop has {share} of its samples");
    assert_agrees(window);
}

#[test]
fn samples_do_not_fall_in_step_with_a_loop() {
    let lab = Lab::new();
    let mut job = elusive(&lab, "");
    for verb in ["loop", "loop-in-thread"] {
        assert_finds_the_quarter(&lab.window_over(&mut job, "", &[&format!("{verb} {PERIOD_NS} 2000")]));
    }
}

/// Returns the times from each of the busiest thread's samples to its next, in microseconds.
fn sample_gaps(lab: &Lab) -> Vec<u64> {
    let file = std::fs::read(lab.files("rec").last().unwrap()).unwrap();
    let samples = perftap_common::recording::window_file::WindowFile::read(&file).unwrap().profile.samples;
    samples.iter().map(|sample| sample.after_us).collect()
}

/// Among the gaps in which the thread kept its CPU, returns the share that lies within 2% of the commonest gap.
fn share_of_commonest_period(gaps: &[u64]) -> f64 {
    let gaps: Vec<u64> = gaps.iter().copied().filter(|gap| (750..1250).contains(gap)).collect();
    let near = |gap: &u64| gaps.iter().filter(|other| other.abs_diff(*gap) <= 20).count();
    gaps.iter().map(near).max().unwrap() as f64 / gaps.len() as f64
}

#[test]
fn every_busy_threads_period_varies_unless_one_is_given() {
    let lab = Lab::new();
    let mut job = elusive(&lab, "");
    for verb in ["loop", "loop-in-thread", "loop-in-child"] {
        lab.window_over(&mut job, "", &[&format!("{verb} {MS} 1000")]);
        let share = share_of_commonest_period(&sample_gaps(&lab));
        assert!(share < 0.5, "{verb}: {share}");
    }
    lab.window_over(&mut job, &format!("-c {MS}"), &[&format!("loop {MS} 300")]);
    assert!(share_of_commonest_period(&sample_gaps(&lab)) > 0.6);
}

#[test]
fn the_period_varies_in_the_tables_of_keeper_threads() {
    let lab = Lab::new();
    let mut job = lab.launch(&format!("ulimit -n 128; exec perftap run -- {}", host("elusive")));
    job.have_all_done(&[&format!("loop {MS} 50"), "sleepers 40"]);
    lab.window_over(&mut job, "", &[&format!("loop {MS} 1000")]);
    assert!(share_of_commonest_period(&sample_gaps(&lab)) < 0.5);
}

#[test]
fn samples_times_the_period_is_the_cpu_time() {
    if !have_root() {
        return;
    }
    let lab = Lab::of(0);
    let mut job = elusive(&lab, "");
    for verb in ["loop", "loop-in-thread"] {
        let window = lab.window_over(&mut job, "", &[&format!("{verb} {MS} 1000")]);
        // The two clocks differ by what a virtual machine's host has taken.
        let sampled_ns = (window.samples() + window["samples"]["lost"].as_u64().unwrap()) * PERIOD_NS;
        assert!((940 * MS..window.count("task-clock") * 106 / 100).contains(&sampled_ns), "{sampled_ns}");
    }
}

#[test]
fn the_usage_of_children_that_nobody_waits_for_is_said_to_be_missing() {
    each_user(|lab| {
        let mut job = elusive(lab, "");
        let waited = lab.window_over(&mut job, "", &["waited 40 10"]);
        assert_near(waited.count("read-bytes"), 40 << 20, 0.01);
        assert!(cpu_ns(&waited) >= 380 * MS);
        assert_agrees(&waited);

        lab.window_over(&mut job, "", &["orphaned 40 10"]);
        lab.window_over(&mut job, "-F 0", &["ignored 40 10"]);
        for is_released in [false, true] {
            if is_released {
                rewrite_as_released(lab);
            }
            for window in &lab.report()[1..] {
                assert!(window.count("task-clock") >= 380 * MS);
                for name in ["user-time", "system-time", "read-bytes"] {
                    assert_eq!(window["counters"][name]["status"], "not-counted", "{name}");
                    assert!(window["counters"][name]["value"].is_null());
                }
                let place = format!("elusive (pid {})", job.pid);
                assert_says(&window.warnings(), &["/proc has only", &place, "no parent waited"]);
                assert!(!window.warnings().contains("% of the CPU time"), "{}", window.warnings());
            }
        }
    });
}

#[test]
fn a_recorded_commands_orphan_has_its_usage_counted() {
    let lab = Lab::new();
    lab.sh(&format!("echo orphaned 1 1200 | perftap record -o out --flush 20ms -- {}", host("elusive")));
    let window = lab.window("report out --json");
    assert!(cpu_ns(&window) >= 1000 * MS);
    assert_near(window.count("read-bytes"), 1 << 20, 0.05);
}

#[test]
fn threads_too_brief_to_sample_are_counted_and_said() {
    each_user(|lab| {
        let mut job = elusive(lab, "");
        let window = lab.window_over(&mut job, "", &["brief-threads 3000 100"]);
        assert_eq!((&window["process_count"], &window["thread_count"]), (&1.into(), &3001.into()));
        let place = format!("elusive (pid {})", job.pid);
        assert_says(
            &window.warnings(),
            &["samples stand for", &place, "3,000 were started", "less than a period"],
        );
        assert_says(&lab.sh("perftap report").out, &["3,001 threads"]);
        rewrite_as_released(lab);
        assert_says(&lab.report()[0].warnings(), &["samples stand for", "less than a period"]);
    });
}

#[test]
fn a_job_that_sampling_slows_at_each_switch_is_told() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("-- {}", host("thread_cost")));
    job.have_done("pair 0");
    for (options, is_told) in [("", true), ("-F 0", false)] {
        lab.start(options);
        job.ask("switch 0");
        let warnings = lab.stop().warnings();
        assert_eq!(warnings.contains("sampling slows each switch"), is_told, "{warnings}");
    }
}

#[test]
fn a_recorded_command_is_measured_from_its_exec() {
    each_user(|lab| {
        lab.sh("echo 'void _exit(int); void _start(void) { _exit(0); }' | cc -x c - -static -nostartfiles -o tiny");
        let record = |events: &str| lab.window(&format!("record --json -e {events} -- ./tiny"));
        let window = record("faults:u");
        assert_eq!(
            window.count("read-bytes"),
            lab.window("record --json -F 0 -- ./tiny").count("read-bytes")
        );
        let faults = window.count("page-faults:u");
        assert!((1..=6).contains(&faults), "{faults}");
        assert!((1..=6).contains(&record("'{task-clock,faults:u}'").count("page-faults:u")));
        if have_program("perf") {
            // A stack that begins at a random address may reach into one more page.
            let perfs = lab.sh("perf stat -x, -e faults:u ./tiny").err;
            assert!(
                perfs.split(',').next().unwrap().parse::<u64>().unwrap().abs_diff(faults) <= 1,
                "{perfs}"
            );
        }
        // The size of a program that ends at once may be unknown, but is not that of perftap.
        assert!(window["counters"]["resident-bytes"]["value"].as_u64().is_none_or(|bytes| bytes < 1 << 20));
    });
}

#[track_caller]
fn assert_is_idle(window: &Window) {
    assert_eq!(window.function("quarter", "total"), 0);
    assert_eq!(window["thread_count"], 1);
    assert!(
        window.count("page-faults") < 500 && window.count("context-switches") < 100,
        "{}",
        window["counters"]
    );
    assert!(cpu_ns(window) <= 40 * MS && window.count("write-bytes") < 100, "{}", window["counters"]);
    // The time that a virtual machine's host steals from the agent's thread cannot be subtracted.
    assert!(window.count("task-clock") < 150 * MS, "{}", window["counters"]);
}

#[test]
fn a_thread_of_another_agent_is_not_the_jobs() {
    each_user(|lab| {
        for options in ["", "-F 0", "--off-cpu"] {
            let mut job = elusive(lab, "--outside");
            assert_is_idle(&lab.window_over(&mut job, options, &["agent"]));
            assert_is_idle(&lab.window_over(&mut job, options, &["agent-again"]));
            lab.sh("perftap exit");
        }
    });
}

#[test]
fn another_sessions_window_costs_the_job_nothing() {
    let (lab, inner) = (Lab::new(), Lab::new());
    let line = format!("echo ready; read line; perftap run -s {} -- {}; true", inner.session, host("worker"));
    let mut job = lab.run(&format!("-- sh -c '{line}'"));
    lab.start("");
    assert_eq!(job.ask("now"), "ready");
    lab.stop();
    lab.start("");
    inner.start("");
    job.have_done("split 300");
    let window = lab.stop();
    assert_eq!(window["thread_count"], 2);
    assert!(window.count("write-bytes") < 100, "{}", window["counters"]);
    assert_eq!(lab.report()[0]["thread_count"], 2);
}

#[test]
fn rings_shrink_to_what_a_job_that_locks_its_memory_has_left() {
    let lab = Lab::new();
    let mut job = lab.launch(&format!("ulimit -l 2048; exec perftap run -- {}", host("elusive")));
    job.have_done("mlockall");
    let window = lab.window_over(&mut job, "", &[&format!("loop {MS} 200")]);
    assert!(window.function("rest", "total") > 0, "{}", window.warnings());
}

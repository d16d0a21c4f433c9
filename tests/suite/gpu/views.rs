//! The GPU in the summary, in `diff` and in the exports.

use perftap_tests::*;

use crate::exports::{read, slices};
use crate::page::{browse, have_browser};

/// Runs `test` on a recording of 30 busy steps, and of 10 stalled ones with a copy.
fn with_two_windows(test: impl Fn(&Lab, [Window; 2])) {
    each_runtime([Runtime::OpenCl], |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu");
        test(
            lab,
            [&["steps 30"][..], &["sleep 10", "copy 4096"]].map(|work| lab.window_over(&mut job, "", work)),
        );
    });
}

#[test]
fn the_summary_and_diff_answer_first_and_fit_a_terminal() {
    with_two_windows(|lab, [busy, stalled]| {
        let summary = lab.sh("perftap report -w 2").out;
        assert_says(summary.lines().nth(2).unwrap(), &["GPU 0 idle", "mostly while in `next_batch`"]);
        let titles = ["Top kernels", "stacks are sampled", "Copies", "Runtime calls", "Where the CPU waited"];
        assert_says(&summary, &titles);
        let diff = lab.sh("perftap diff 1 2").out;
        assert_says(&diff, &["GPU time", "idle", "long_kernel"]);
        assert!(
            summary.lines().chain(diff.lines()).all(|line| line.chars().count() <= 80),
            "{summary}{diff}"
        );

        let idle = &lab.json("perftap diff 1 2 --json")["gpu"]["shares"]["idle"];
        for (side, window) in [("a", busy), ("b", stalled)] {
            let share = window.device_ns("idle_ns") as f64 / window["duration_ns"].as_f64().unwrap();
            assert!((idle[side].as_f64().unwrap() - share).abs() < 0.001, "{idle}");
        }
    });
}

#[test]
fn stacks_can_be_weighed_by_device_time() {
    with_two_windows(|lab, [busy, _]| {
        let folded = lab.sh("perftap export --format folded --gpu -w 1").out;
        let weight_under = |frames: &str| -> u64 {
            let lines = folded.lines().filter(|line| line.contains(frames));
            lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
        };
        assert_near(weight_under("long_kernel "), busy.kernel_ns("long_kernel"), 0.01);
        assert_eq!(weight_under(";step;backward;"), weight_under("long_kernel "), "{folded}");
        if let Some(seen) = read(lab, "pprof", "--gpu -w 1") {
            assert_eq!(seen["self"]["short_kernel"], seen["total"]["forward"], "{seen}");
            assert!(seen["total"]["forward"].as_u64().unwrap() > 0);
        }
    });
}

#[test]
fn the_time_lines_have_every_kernel_and_the_cause_of_each_stall() {
    with_two_windows(|lab, windows| {
        for format in ["perfetto", "firefox"] {
            let Some(seen) = read(lab, format, "") else { continue };
            let kernels = slices(&seen, "long_kernel");
            assert_eq!(kernels.len(), 40, "{format}");
            let total_ns = kernels.iter().map(|slice| slice["ns"].as_u64().unwrap()).sum();
            assert_near(total_ns, windows.iter().map(|window| window.kernel_ns("long_kernel")).sum(), 0.001);
            // The job sleeps for 60 ms before each of its last ten steps.
            let mut stalls = slices(&seen, "idle: blocked in next_batch");
            stalls.retain(|stall| stall["ns"].as_u64() >= Some(55_000_000));
            assert!((8..=10).contains(&stalls.len()), "{format}: {}", seen["slices"]);
        }
    });
}

#[test]
fn a_filter_keeps_only_its_processes_work() {
    each_runtime([Runtime::CUDA], |lab, runtime| {
        let (variables, program) = runtime.job();
        lab.sh(&format!("{variables} perftap run --start --gpu -- {program} workers 5"));
        let pid = lab.report()[0].gpu_list("devices")[0]["pids"][0].clone();
        let window = lab.window(&format!("report --json --pid {pid}"));
        assert_eq!(window.kernel_calls("long_kernel"), 5);
    });
}

#[test]
fn the_page_has_the_same_answers() {
    with_two_windows(|lab, _| {
        if have_browser(lab) {
            lab.sh("perftap diff 1 2 --html diff.html && perftap report --gpu --html gpu.html");
            browse(lab, "Gpu");
        }
    });
}

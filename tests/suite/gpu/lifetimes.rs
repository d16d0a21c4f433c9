//! Tracing from a process's start to its end, however those come.

use std::fs;

use perftap_tests::*;

use super::assert_has_steps;

fn maps(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap()
}

#[test]
fn without_the_option_nothing_is_injected() {
    each_runtime(Runtime::ALL, |lab, runtime| {
        let mut job = runtime.run(lab, "", "");
        assert!(lab.window_over(&mut job, "", &["steps 2"])["gpu"].is_null());
        let environment = fs::read_to_string(format!("/proc/{}/environ", job.pid)).unwrap();
        for trace in ["libperftap-gpu", "libperftap-rocm"] {
            assert!(!maps(job.pid).contains(trace) && !environment.contains(trace), "{trace}");
        }
    });
}

#[test]
fn a_job_that_uses_no_gpu_loads_no_tracer_and_its_window_says_so() {
    let lab = Lab::new();
    let mut job = lab.worker("--gpu");
    let window = lab.window_over(&mut job, "", &["touch 10"]);
    assert!(!maps(job.pid).contains("libperftap-gpu") && !maps(job.pid).contains("cupti"));
    assert!(window["gpu"]["devices"].as_array().is_none_or(Vec::is_empty));
    assert_says(&window.warnings(), &["no GPU work was traced"]);
}

#[test]
fn forked_workers_are_covered_to_their_last_kernel() {
    each_runtime(Runtime::ALL, |lab, runtime| {
        let (variables, program) = runtime.job();
        // Builds that fill PoCL's cache at the same time can fail.
        lab.sh(&format!("{variables} {program} < /dev/null"));
        for (index, verb) in ["run --start", "run --start --outside", "record"].into_iter().enumerate() {
            lab.sh(&format!("{variables} COLD=1 perftap {verb} --gpu -o out{index} -- {program} workers 5"));
            let window = lab.window(&format!("report out{index} --json"));
            // Only the preloaded library learns of an `_exit`, and only OpenCL's work can be read after each wait.
            assert_eq!(window.warnings().contains("its last GPU work may be missing"), index > 0, "{verb}");
            if index > 0 && runtime != Runtime::OpenCl {
                continue;
            }
            assert_eq!(window.kernel_calls("long_kernel"), 20, "{verb}: {}", window.warnings());
            assert_eq!(window.gpu_list("devices")[0]["pids"].as_array().unwrap().len(), 4);
        }
    });
}

#[test]
fn a_job_that_exits_in_a_window_is_unharmed_and_has_all_its_kernels() {
    each_runtime(Runtime::ALL, |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu");
        lab.start("");
        // The copy comes well after the first work, and has the stand-in for CUDA register one more exit handler.
        job.have_all_done(&["sleep 3", "copy 64"]);
        assert_eq!(job.finish(), Ran { status: 0, out: String::new(), err: String::new() });
        assert_eq!(lab.report()[0].kernel_calls("long_kernel"), 3);
    });
}

#[test]
fn a_killed_job_keeps_what_was_flushed() {
    each_runtime(Runtime::ALL, |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu");
        lab.start("");
        job.have_done("steps 10");
        let calls = || {
            let report = lab.try_to("perftap report --json");
            let windows =
                serde_json::from_str(&report.out).map(|report| Window::all(&report)).unwrap_or_default();
            windows
                .first()
                .filter(|window| !window["gpu"].is_null())
                .map(|window| window.kernel_calls("long_kernel"))
        };
        wait_until("the kernels are on disk", || calls() == Some(10));
        job.kill();
        assert_eq!(calls(), Some(10));
    });
}

#[test]
fn the_flight_recorder_holds_kernels() {
    each_runtime(Runtime::ALL, |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu --last 60s");
        wait_until("the recorder runs", || {
            job.have_done("reduce");
            let window = lab.window("snapshot --json");
            !window["gpu"].is_null() && window.kernel_calls("nccl") > 0
        });
        job.ask("times");
        job.have_done("steps 12");
        let window = until("the recorder has them all", || {
            Some(lab.window("snapshot --json")).filter(|window| window.kernel_calls("long_kernel") >= 12)
        });
        assert!(window.kernel_calls("long_kernel") <= 13);
        assert_says(&window.kernel("long_kernel")["launched_from"].to_string(), &["backward"]);
    });
}

#[test]
fn the_tracer_is_no_part_of_the_jobs_figures_and_outlives_many_windows() {
    each_runtime(Runtime::ALL, |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu");
        let first = lab.window_over(&mut job, "", &["steps 2"]);
        assert!(!first["threads"].to_string().contains("perftap"));
        let descriptors = || fs::read_dir(format!("/proc/{}/fd", job.pid)).unwrap().count();
        let before = (job.threads().len(), descriptors());
        lab.sh("for i in $(seq 30); do perftap start && perftap stop || exit; done");
        assert_eq!((job.threads().len(), descriptors()), before);
        job.ask("times");
        let last = lab.window_over(&mut job, "", &["steps 3"]);
        assert_has_steps(&last, &mut job, 3);
    });
}

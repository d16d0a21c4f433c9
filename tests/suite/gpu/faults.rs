//! A vendor's library misbehaves, or another profiler has it. The job goes on, and no window shows a wrong number.

use perftap_tests::*;

use super::assert_has_steps;

fn assert_cpu_is_whole(window: &Window, mut job: Job) {
    window.assert_complete();
    assert!(window.count("task-clock") > 0);
    job.have_done("steps 1");
    assert_eq!(job.finish().status, 0);
}

fn idle_ns(window: &Window) -> u64 {
    let devices = window["gpu"]["devices"].as_array().into_iter().flatten();
    devices.map(|device| device["idle_ns"].as_u64().unwrap()).sum()
}

#[test]
fn late_and_foreign_buffers_and_another_clock_change_nothing() {
    for fault in ["late", "foreign", "clock"] {
        each_runtime([Runtime::CUDA, Runtime::Cuda("11.8")], |lab, runtime| {
            let mut job = runtime.run(lab, &format!("FAULT={fault}"), "--gpu");
            for _ in 0..2 {
                let window = lab.window_over(&mut job, "", &["steps 40"]);
                assert_has_steps(&window, &mut job, 40);
                assert_eq!(window.gpu_list("kernels").len(), 2, "{fault}");
            }
        });
    }
}

#[test]
fn a_runtime_that_cannot_be_traced_says_why() {
    for (runtime, variables, why) in [
        (Runtime::CUDA, "FAULT=subscriber", "another profiler has CUPTI"),
        (Runtime::CUDA, "FAULT=version", "version 140000"),
        (Runtime::CUDA, "PERFTAP_CUPTI=/missing.so", "correct PERFTAP_CUPTI"),
        (Runtime::Rocm, "FAULT=version", "needs that of ROCm 7"),
    ] {
        each_runtime([runtime], |lab, runtime| {
            let mut job = runtime.run(lab, variables, "--gpu");
            let window = lab.window_over(&mut job, "", &["steps 3"]);
            assert_says(&window.warnings(), &["was not traced", why]);
            assert_eq!(idle_ns(&window), 0);
            assert_cpu_is_whole(&window, job);
        });
    }
}

#[test]
fn another_profilers_variables_are_left_alone() {
    let lab = Lab::new();
    let variables = "CUDA_INJECTION64_PATH=/nsys.so ROCP_TOOL_LIBRARIES=/rocprof.so OPENCL_LAYERS=/layer.so";
    let echo = "echo $CUDA_INJECTION64_PATH $ROCP_TOOL_LIBRARIES $OPENCL_LAYERS";
    let ran = lab.sh(&format!("{variables} perftap run --gpu --start -- sh -c '{echo}'"));
    assert!(ran.out.starts_with("/nsys.so /rocprof.so /layer.so:/"), "{}", ran.out);
    assert_says(&lab.report()[0].warnings(), &["CUDA is not traced", "/nsys.so", "ROCm is not traced"]);
}

#[test]
fn launches_that_have_no_records_are_not_seen_and_never_idle() {
    each_runtime(Runtime::STAND_INS, |lab, runtime| {
        let mut job = runtime.run(lab, "FAULT=silent", "--gpu");
        let window = lab.window_over(&mut job, "", &["steps 10"]);
        assert_says(&window.warnings(), &["no record of 20", "not seen"]);
        assert_eq!(idle_ns(&window), 0);
    });
}

#[test]
fn work_that_was_launched_before_the_window_or_never_ends_is_not_idle_time() {
    each_runtime(Runtime::STAND_INS, |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu");
        job.have_done("gate");
        lab.start("");
        lab.sh("sleep 0.3");
        job.have_all_done(&["release", "steps 2", "gate"]);
        lab.sh("sleep 0.3");
        let window = lab.stop();
        assert!(window.device_ns("unseen_ns") > 600_000_000, "{}", window["gpu"]);
        assert_eq!(window.kernel_calls("long_kernel"), 2);
        assert_says(&window.warnings(), &["not seen"]);
        job.have_done("release");
        job.ask("times");
        let next = lab.window_over(&mut job, "", &["steps 2"]);
        assert_has_steps(&next, &mut job, 2);
    });
}

#[test]
fn dropped_records_are_reported() {
    each_runtime(Runtime::STAND_INS, |lab, runtime| {
        let mut job = runtime.run(lab, "FAULT=dropped", "--gpu");
        assert_says(&lab.window_over(&mut job, "", &["steps 2"]).warnings(), &["has dropped records"]);
    });
}

#[test]
fn a_hung_driver_costs_only_the_gpus_part_of_a_window() {
    each_runtime(Runtime::STAND_INS, |lab, runtime| {
        let mut job = runtime.run(lab, "FAULT=hang", "--gpu");
        for _ in 0..2 {
            let window = lab.window_over(&mut job, "", &["spin 2"]);
            window.assert_complete();
            assert!(window.function("preprocess", "total") > 0 && idle_ns(&window) == 0);
            assert_says(&window.warnings(), &["driver"]);
        }
        lab.sh("touch resume");
        wait_until("the tracer has recovered", || {
            let window = lab.window_over(&mut job, "", &["steps 4"]);
            !window["gpu"].is_null() && window.kernel_calls("long_kernel") == 4
        });
        // A job also ends while its driver hangs.
        lab.sh("rm resume");
        assert_cpu_is_whole(&lab.window_over(&mut job, "", &["steps 20"]), job);
    });
}

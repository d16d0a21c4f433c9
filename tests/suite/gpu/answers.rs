//! What a window says of a job whose answers are known.

use perftap_tests::*;
use serde_json::{Value, json};

use super::assert_has_steps;

#[test]
fn kernels_have_exact_counts_and_their_own_times_and_none_from_outside() {
    let older_versions = [Runtime::Cuda("11.8"), Runtime::Cuda("12")];
    each_runtime(Runtime::ALL.into_iter().chain(older_versions), |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu");
        for steps in [20, 1, 7] {
            job.have_done("steps 3");
            job.ask("times");
            let window = lab.window_over(&mut job, "", &[&format!("steps {steps}")]);
            assert_has_steps(&window, &mut job, steps);
            assert_eq!(window.gpu_list("kernels").len(), 2);
            let kernels_ns = window.kernel_ns("short_kernel") + window.kernel_ns("long_kernel");
            assert_near(window.device_ns("compute_ns"), kernels_ns, 0.001);
            let parts = ["compute_ns", "communication_ns", "copy_ns", "idle_ns", "unseen_ns"];
            let total_ns = parts.map(|part| window.device_ns(part)).iter().sum();
            assert_near(total_ns, window["duration_ns"].as_u64().unwrap(), 0.001);
            let launches =
                window.gpu_list("calls").iter().find(|call| call["name"].to_string().contains("Kernel"));
            assert_eq!(launches.unwrap()["calls"], 2 * steps);
        }
        assert_eq!(job.finish(), Ran { status: 0, out: String::new(), err: String::new() });
    });
}

#[test]
fn a_kernel_across_an_edge_is_clipped() {
    each_runtime([Runtime::OpenCl], |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu");
        job.have_done("gate");
        lab.start("");
        lab.sh("sleep 0.2");
        // The kernel spans the first window whole, and the start of the second.
        let spanned = lab.stop();
        assert_near(spanned.kernel_ns("gated_kernel"), spanned["duration_ns"].as_u64().unwrap(), 0.001);
        assert_eq!(spanned.device_ns("idle_ns"), 0);
        let ended = lab.window_over(&mut job, "", &["release", "sleep 2"]);
        assert_eq!(ended.kernel_calls("gated_kernel"), 1);
        assert!(ended.kernel_ns("gated_kernel") < ended["duration_ns"].as_u64().unwrap() - 120_000_000);

        lab.start("");
        job.have_all_done(&["sleep 2", "gate"]);
        lab.sh("sleep 0.1");
        let begun = lab.stop();
        let possible_ns = 100_000_000..begun["duration_ns"].as_u64().unwrap() - 120_000_000;
        assert!(possible_ns.contains(&begun.kernel_ns("gated_kernel")), "{}", begun["gpu"]);
        job.have_done("release");
    });
}

#[test]
fn copies_have_exact_bytes_and_collectives_are_communication() {
    each_runtime(Runtime::ALL, |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu");
        let window = lab.window_over(&mut job, "", &["copy 4000004", "reduce", "copy 4000"]);
        let bytes_of = |list, field: &str, name: &str| {
            let chosen =
                window.gpu_list(list).iter().filter(|item| item[field].as_str().unwrap().contains(name));
            chosen.map(|item| item["bytes"].as_u64().unwrap()).sum::<u64>()
        };
        let kinds = ["host-to-device", "device-to-device", "device-to-host"];
        assert_eq!(kinds.map(|kind| bytes_of("copies", "kind", kind)), [4_004_004, 2_002_002, 1_001_001]);
        // OpenCL's copy within the device does not block.
        let blocking = if runtime == Runtime::OpenCl { 5_005_005 } else { 7_007_007 };
        assert!(
            (blocking..=7_007_007).contains(&bytes_of("waits", "call", "")),
            "{}",
            window["gpu"]["waits"]
        );
        assert!(window.device_ns("copy_ns") > 0 && window.device_ns("compute_ns") == 0);
        assert_near(window.device_ns("communication_ns"), window.kernel_ns("nccl"), 0.001);
    });
}

#[test]
fn a_stall_on_or_off_the_cpu_is_named_as_the_cause_of_idle_time() {
    each_runtime(Runtime::ALL, |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu");
        for (command, function) in [("sleep 15", "next_batch"), ("spin 15", "preprocess")] {
            let window = lab.window_over(&mut job, "", &[command]);
            let causes = window.gpu_list("devices")[0]["idle_in"].as_array().unwrap();
            let cause = &causes[0];
            assert_eq!(
                [&cause["function"], &cause["blocked"]],
                [&json!(function), &json!(function == "next_batch")]
            );
            let stalls = causes.iter().filter(|cause| cause["function"] == function);
            let stalled_ns: u64 = stalls.map(|cause| cause["time_ns"].as_u64().unwrap()).sum();
            assert!(stalled_ns > 700_000_000 && stalled_ns <= window.device_ns("idle_ns"), "{causes:?}");
        }
    });
}

#[test]
fn each_kernel_has_the_stack_that_launched_it_on_any_thread() {
    each_runtime(Runtime::ALL, |lab, runtime| {
        let mut job = runtime.run(lab, "", "--gpu");
        // With ROCm, only the first of the two kernels is certain to get a stack at its first launch. So the
        // window lasts until the tracer has learned the rate of calls, and samples a hundred a second.
        let window = lab.window_over(&mut job, "", &["thread 150"]);
        let stack_of = |place: &Value| place["stack"].to_string();
        for (kernel, launcher) in [("short_kernel", "forward"), ("long_kernel", "backward")] {
            let stack = stack_of(&window.kernel(kernel)["launched_from"][0]);
            assert_says(&stack, &[&format!(r#""{launcher}","step","steps_on_thread""#)]);
            assert!(!stack.contains("perftap"), "{stack}");
        }
        let wait = &window.gpu_list("waits")[0];
        assert_says(&stack_of(wait), &[r#""step","steps_on_thread""#]);
        assert_eq!(wait["calls"], 150);
    });
}

#[test]
fn the_jobs_results_are_the_same() {
    each_runtime(Runtime::ALL, |lab, runtime| {
        let (variables, program) = runtime.job();
        let output = |launcher: &str| {
            let commands = r"printf 'steps 9\ncopy 4096\nreduce\nchecksum\n'";
            lab.sh(&format!("{commands} | {variables} UNPROFILED=1 {launcher} {program}")).out
        };
        assert_eq!(output("perftap run --gpu --start --"), output(""));
        assert_eq!(lab.report()[0].kernel_calls("long_kernel"), 9 + u64::from(runtime == Runtime::OpenCl));
    });
}

#[test]
fn the_rank_whose_device_differs_is_named() {
    if !Runtime::CUDA.is_installed() || !have_program("mpiexec.mpich") {
        return;
    }
    let (lab, (variables, program)) = (Lab::new(), Runtime::CUDA.job());
    let rank = "[ $PMI_RANK = 11 ] && echo sleep 16 || echo steps 130";
    let script = format!("({rank}) | {variables} perftap run --gpu --start -o out -- {program}");
    std::fs::write(lab.path("rank"), script).unwrap();
    lab.sh("mpiexec.mpich -n 16 sh rank");
    let window = lab.window("report out --json");
    assert_eq!(window.kernel_calls("long_kernel"), 15 * 130 + 16);
    let odd = &window.gpu_list("devices")[window["gpu"]["outlier"]["device"].as_u64().unwrap() as usize];
    assert_eq!((window.gpu_list("devices").len(), &odd["ranks"]), (16, &json!([11])));
    assert_says(&lab.sh("perftap report out").out, &["(rank 11) differs", "`next_batch`"]);
}

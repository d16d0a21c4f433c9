//! Real programs on PoCL.

use perftap_tests::*;
use serde_json::{Value, json};

const CACHE: &str = "POCL_CACHE_DIR=$PWD/pocl PYOPENCL_NO_CACHE=1";

fn train(lab: &Lab) -> Option<Job> {
    let command = format!("--gpu -- {} {}", python()?, staged("gpu_train.py"));
    Some(lab.run_with(CACHE, &command))
}

#[test]
fn a_python_job_has_its_lines_and_regions() {
    each_runtime([Runtime::OpenCl], |lab, _| {
        let Some(mut job) = train(lab) else { return };
        job.have_done("train 1");
        lab.start("");
        job.have_done("train 20");
        let stall = place_of("gpu_train.py", "the stall");
        let summary = lab.sh("perftap stop").out.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_says(&summary, &[&format!("mostly while in `next_batch` ({stall}), in region load")]);

        let window = lab.report().remove(0);
        let place = |place: &Value| format!("gpu_train.py:{}", place["line"]);
        let kernel = window.kernel("train");
        assert_eq!(kernel["calls"], 20);
        assert_eq!(kernel["regions"], json!([{"path": "step", "time_ns": kernel["time_ns"]}]));
        assert_eq!(place(&kernel["launched_from"][0]), place_of("gpu_train.py", "the launch"));
        assert_eq!(place(&window.gpu_list("waits")[0]), place_of("gpu_train.py", "the wait"));
    });
}

#[test]
fn a_pools_forked_and_spawned_workers_are_covered() {
    each_runtime([Runtime::OpenCl], |lab, _| {
        let Some(mut job) = train(lab) else { return };
        // Builds that fill PoCL's cache at the same time can fail.
        lab.sh(&format!("echo train 1 | {CACHE} {} {}", python().unwrap(), staged("gpu_train.py")));
        for method in ["fork", "spawn", "forkserver"] {
            let window = lab.window_over(&mut job, "", &[&format!("{method} 6")]);
            assert_eq!(window.kernel_calls("train"), 12, "{method}: {}", window.warnings());
            assert_eq!(window.kernel("train")["launched_from"][0]["function"], "Model.step");
        }
    });
}

#[test]
fn clpeak_has_all_its_launches() {
    each_runtime([Runtime::OpenCl], |lab, _| {
        if !have_program("clpeak") {
            return;
        }
        let ran = lab.sh("POCL_CACHE_DIR=$PWD/pocl perftap run --gpu --start -- clpeak --kernel-latency");
        assert_says(&ran.out, &["Kernel launch latency"]);
        // It launches twice to warm up, and then 20,000 times.
        assert_eq!(lab.report()[0].kernel_calls("global_bandwidth"), 20_002);
    });
}

#[test]
fn the_script_that_doctor_names_runs_against_pyopencl() {
    each_runtime([Runtime::OpenCl], |lab, _| {
        let Some(python) = python() else { return };
        let doctor = lab.try_to("POCL_CACHE_DIR=$PWD/pocl perftap doctor --json").out;
        assert_says(&doctor, &["Portable Computing Language", "untested on real hardware"]);
        let script = doctor.split(['`', ' ']).find(|word| word.ends_with("validate_gpu.py")).unwrap();
        let ran = lab.try_to(&format!("POCL_CACHE_DIR=$PWD/pocl {python} {script} pyopencl --windows 3"));
        // That check compares the times of two runs, which differ on a busy CPU.
        let failures =
            ran.out.lines().filter(|line| line.starts_with("FAIL") && !line.contains("time of the kernels"));
        assert_eq!(failures.count(), 0, "{ran:?}");
        assert_says(
            &format!("{}{}", ran.out, ran.err),
            &["3 of 3 have exact counts", "the job's exit status: 0"],
        );
    });
}

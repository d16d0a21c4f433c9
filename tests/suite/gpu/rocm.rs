//! What only ROCm has: the GPU's counters, and ROCTx's pause and resume.

use perftap_tests::*;
use serde_json::json;

#[test]
fn each_pmc_line_has_a_window_and_its_gpu_counters_are_per_kernel() {
    let lab = Lab::new();
    lab.sh(r"printf 'pmc: SQ_WAVES page-faults grbm_count\r\npmc: TCC_HIT_sum SQ_NO_SUCH\npmc: SQ_WAVES GRBM_COUNT TCC_HIT_sum' > in");
    let mut job = Runtime::Rocm.run(&lab, "", "--gpu -i in");
    let windows = [(); 3].map(|()| lab.window_over(&mut job, "", &["steps 4"]));
    let counters = windows.each_ref().map(|window| &window.kernel("long_kernel")["counters"]);
    let four_calls = |each: f64| json!({"calls": 4, "sum": 4.0 * each});
    assert_eq!(counters[0], &json!({"SQ_WAVES": four_calls(100.0), "GRBM_COUNT": four_calls(200.0)}));
    assert_eq!(counters[1], &json!({"TCC_HIT_sum": four_calls(300.0)}));
    assert!(counters[2].is_null());
    assert_says(&windows[0].warnings(), &["serialises"]);
    assert_says(&windows[1].warnings(), &["no counter SQ_NO_SUCH"]);
    assert_says(&windows[2].warnings(), &["split them"]);
}

#[test]
fn resume_opens_a_window_and_pause_closes_it() {
    let lab = Lab::new();
    let mut job = Runtime::Rocm.run(&lab, "", "--gpu");
    job.have_all_done(&["call 0", "steps 1", "call 1", "steps 2", "call 1", "steps 1", "call 0", "steps 4"]);
    job.have_all_done(&["call 1", "steps 5", "call 0"]);
    let calls: Vec<_> = lab.report().iter().map(|window| window.kernel_calls("long_kernel")).collect();
    assert_eq!(calls, [3, 5]);
}

#[test]
fn an_sdk_that_would_abort_the_job_is_not_named_to_it() {
    let lab = Lab::new();
    let launch = "perftap run --gpu -- sh -c 'echo ${ROCP_TOOL_LIBRARIES-unset}'";
    let ran = lab.sh(&format!("echo > librocprofiler-sdk.so.1; LD_LIBRARY_PATH=$PWD {launch}"));
    assert_eq!(ran.out, "unset\n");
    assert_says(&ran.err, &["ROCm is not traced", "cannot be used"]);
}

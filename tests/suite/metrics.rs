//! Derived metrics, and counters over time.

use perftap_tests::*;

#[test]
fn a_users_metric_brings_its_events_and_shows_its_formula() {
    let lab = Lab::new();
    let mut job =
        lab.worker("-e task-clock --metric 'kib = 4*minor_faults' --metric 'none=kib/major-faults'");
    lab.start("");
    job.have_done("touch 10000");
    let window = lab.stop();
    assert_eq!(window["metrics"]["kib"], 4.0 * window.count("minor-faults") as f64);
    assert_eq!(window["formulas"]["none"], "4 * minor-faults / major-faults");
    assert!(window["metrics"]["none"].is_null());
    let seconds = window["duration_ns"].as_f64().unwrap() / 1e9;
    let is =
        |name: &str, expected: f64| (window["metrics"][name].as_f64().unwrap() / expected - 1.0).abs() < 1e-9;
    assert!(is("minor-faults-per-second", window.count("minor-faults") as f64 / seconds));
    assert!(is("cpus", window.count("task-clock") as f64 / 1e9 / seconds));
    assert_says(&lab.sh("perftap report").out, &["= 4 * minor-faults", "none no value"]);

    let later = lab.window("report --json --metric 'twice=2*minor-faults' --metric 'absent=cs'");
    assert!(
        later["metrics"]["twice"] == 2.0 * window.count("minor-faults") as f64
            && later["metrics"]["absent"].is_null()
    );
}

#[test]
fn a_metric_of_a_gpu_that_is_not_read_says_why_it_has_no_value() {
    let lab = Lab::new();
    // A session that only `LD_PRELOAD` has begun has no monitor, even on a node with a GPU.
    let _job = lab.launch(&format!("LD_PRELOAD=$(perftap lib-path) exec {}", host("worker")));
    let summary = lab.sh("perftap record --for 10ms --metric 'watts=gpu-millijoules/1000/seconds'").out;
    assert_says(&summary, &["watts no value", "gpu-millijoules: no GPU's figures were read"]);
}

#[test]
fn a_series_says_when_in_the_window_things_happened() {
    let lab = Lab::new();
    let mut job = lab.worker("--interval 20ms -F 0");
    let faults = |window: &Window| -> Vec<u64> {
        window["series"][0]["counters"]["page-faults"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|n| n.as_u64().unwrap())
            .collect()
    };
    let wait_for_a_quiet_interval = || {
        let so_far = faults(&lab.report()[0]).len();
        wait_until("there are more readings", || faults(&lab.report()[0]).len() >= so_far + 3);
    };
    lab.start("");
    job.have_done("touch 10000");
    wait_for_a_quiet_interval();
    let split = faults(&lab.report()[0]).len();
    job.have_done("touch 30000");
    let window = lab.stop();
    let faults = faults(&window);
    assert_near(faults[..split].iter().sum(), 10_000, 0.01);
    assert_eq!((faults[split - 1], faults.iter().sum()), (0, window.count("page-faults")));
    assert_eq!(window["series"][0]["end_ns"][faults.len() - 1], window["duration_ns"]);
}

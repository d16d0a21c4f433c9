//! Every example runs.

use std::process::Command;

use perftap_tests::*;

#[test]
fn the_quickstart_takes_two_windows_and_reports_them() {
    if have_program("xz") {
        let mut script = Command::new(repository().join("examples/quickstart.sh"));
        let ran = Ran::of(script.env("PERFTAP", staged("perftap")), COMMAND_TIMEOUT);
        assert_eq!(ran.status, 0, "{}", ran.err);
        assert_says(&ran.out, &["label warm steady", "liblzma"]);
    }
}

#[test]
fn a_rust_program_carries_its_own_agent() {
    for launcher in ["", "perftap run --"] {
        let lab = Lab::new();
        let mut job = lab.spawn(&format!("exec {launcher} embedded"));
        assert_says(&job.line(), &["perftap record"]);
        assert_eq!(lab.agents(), [(job.pid, "idle".into())]);
        let window = lab.sample("", 200);
        assert!(window.share_under("embedded::longest_chain") > 0.8 && window.whole_share() > 0.99);
        assert_eq!(window.region_paths(), ["search"]);
        lab.start("");
        assert_eq!(job.finish().status, 0);
        lab.report()[1].assert_complete();
        assert!(!lab.board().exists());
    }
}

/// Copies an example into the lab, since its user may not be able to read the checkout.
fn bring(lab: &Lab, files: &[&str]) {
    for file in files.iter().map(|file| repository().join("examples").join(file)) {
        std::fs::copy(&file, lab.path(file.file_name().unwrap().to_str().unwrap())).unwrap();
    }
}

#[test]
fn a_c_program_takes_a_window_of_its_own() {
    let lab = Lab::new();
    bring(&lab, &["c/stencil.c"]);
    let ran = lab.sh("export PKG_CONFIG_PATH=$(perftap lib-path --include-dir)
        cc -O2 -g stencil.c $(pkg-config --cflags --libs perftap) -o stencil && ./stencil && perftap report");
    assert_says(&ran.out, &["degrees", "Window 1 \"heat\"", "step 100", "relax 100"]);
}

#[test]
fn a_python_program_reads_the_window_of_its_own_block() {
    let Some(python) = python() else { return };
    let lab = Lab::new();
    bring(&lab, &["python/block.py"]);
    let ran = lab.sh(&format!("{python} block.py"));
    assert_says(&ran.out, &["Window 1 \"primes\"", "block.py", ";is_prime", "task-clock"]);
}

#[test]
fn a_second_process_takes_a_window_on_a_numpy_training_loop() {
    let Some(python) = python() else { return };
    let lab = Lab::new();
    bring(&lab, &["python/train.py", "python/watch.py"]);
    let mut job = lab.spawn(&format!("exec {python} train.py"));
    assert_says(&job.line(), &["training"]);
    wait_until("a step has been seen", || {
        lab.sh(&format!("{python} watch.py")).out.contains("step/backward")
    });
    assert_eq!(
        lab.report().pop().unwrap().region_paths(),
        ["step", "step/backward", "step/forward", "step/load"]
    );
}

#[test]
fn each_window_reaches_a_stand_in_for_pyroscope_though_it_refuses_at_first() {
    if !have_program("curl") || !have_program("go") {
        return;
    }
    let lab = Lab::new();
    bring(&lab, &["pyroscope.sh"]);
    let mut server = lab.spawn(&format!("exec python3 {} 1", staged("ingest_server.py")));
    let port = server.line();
    let mut job = lab.worker("");
    let mut sender = lab.spawn(&format!(
        "exec ./pyroscope.sh http://127.0.0.1:{port}/ 'api{{env=a b&c}}' -s {}",
        lab.session
    ));
    for _ in 0..2 {
        lab.start("-F 500");
        job.have_done("split 200");
        let window = lab.stop();
        let request: serde_json::Value = serde_json::from_str(&server.line()).unwrap();
        let start_ns = window["start_unix_ns"].as_u64().unwrap();
        let end_ns = start_ns + window["duration_ns"].as_u64().unwrap();
        let query = serde_json::json!({
            "format": "pprof",
            "spyName": "perftap",
            "name": "api{env=a b&c}",
            "from": (start_ns / 1_000_000_000).to_string(),
            "until": end_ns.div_ceil(1_000_000_000).to_string(),
        });
        assert_eq!((request["path"].as_str(), &request["query"]), (Some("/ingest"), &query));
        let pprof = |options| lab.sh(&format!("go tool pprof {options} {}", request["file"])).out;
        assert_says(
            &pprof("-top -sample_index=0"),
            &[&format!("Total samples = {}", window.samples()), "heavy"],
        );
        let raw = pprof("-raw");
        assert_says(&raw, &["PeriodType: cpu nanoseconds", "Period: 2000000", "thread:"]);
        assert!(!raw.contains("window:"), "every window would be a new series");
    }
    job.finish();
    assert_eq!(sender.finish().status, 0);
}

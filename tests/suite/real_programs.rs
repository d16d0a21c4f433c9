//! Whole stacks and names on programs as Debian and their makers ship them.

use perftap_tests::programs::{self, Launcher};
use perftap_tests::*;

fn has_whole_stacks(launch: Launcher, share: f64, function: &str) {
    each_user(|lab| {
        let Some(_running) = launch(lab) else { return };
        let window = lab.sample("-F 999", 1500);
        assert!(window.whole_share() >= share, "as uid {}: {}", lab.uid, window.warnings());
        assert!(
            window.share_under(function) > 0.1,
            "{function} is not hot in:\n{}",
            lab.sh("perftap report").out
        );
        window.assert_complete();
    });
}

#[test]
fn xz() {
    has_whole_stacks(programs::xz, 0.99, "liblzma.so");
}

#[test]
fn redis_under_its_benchmark() {
    has_whole_stacks(programs::redis, 0.99, "aeMain");
}

#[test]
fn a_shell_pipeline() {
    has_whole_stacks(programs::pipeline, 0.99, "gzip+0x");
}

#[test]
fn node_with_its_perf_map() {
    has_whole_stacks(programs::node, 0.99, "fibonacci");
}

#[test]
fn python_with_its_perf_map() {
    has_whole_stacks(programs::python, 0.99, "py::fibonacci");
}

#[test]
fn numpy() {
    has_whole_stacks(programs::numpy, 0.85, "_PyEval_EvalFrameDefault");
}

#[test]
fn the_summary_shows_python_functions() {
    let lab = Lab::new();
    let Some(_running) = programs::python(&lab) else { return };
    lab.sample("-F 999", 300);
    assert_says(&lab.sh("perftap report").out, &["Hottest script functions", "fibonacci", "work.py"]);
}

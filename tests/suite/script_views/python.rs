//! Python's functions and lines, in every view.

use perftap_tests::*;
use serde_json::json;

use super::made_up::{Process, columns, folded, write_stacks, write_window};

const EVAL: &str = "python3!_PyEval_EvalFrameDefault";

/// Returns a stack in which `main` has called `callee` from this line.
fn under_main(line: u32, callee: &str) -> String {
    format!("python3!main;main@/src/work.py:20:{line};{EVAL};python3!_PyEval_Vector;{callee}")
}

/// Writes a window with 600 samples in `Model.heavy`, 200 in `light`, 100 unread, and 100 in a native thread.
fn write_job(lab: &Lab) {
    let stacks = [
        (&*under_main(21, &format!("Model.heavy@/src/work.py:4:5;{EVAL}")), 400),
        (&*under_main(21, &format!("Model.heavy@/src/work.py:4:6;{EVAL};libm.so!sin")), 200),
        (&*under_main(22, &format!("light@/src/work.py:10:11;{EVAL}")), 200),
        (&*format!("python3!main;unread;{EVAL}"), 100),
        ("libc.so!start_thread;libblas.so!dgemm", 100),
    ];
    write_stacks(lab, 1, &stacks);
}

#[test]
fn a_python_job_is_reported_by_its_functions_and_lines() {
    let lab = Lab::new();
    write_job(&lab);
    let window = lab.window("report --json");
    assert_eq!(
        columns(&window["script_functions"], &["name", "file", "line", "self", "total"]),
        json!([
            ["Model.heavy", "/src/work.py", 4, 600, 600],
            ["light", "/src/work.py", 10, 200, 200],
            ["[python not read]", null, null, 100, 100],
            ["main", "/src/work.py", 20, 0, 800],
        ])
    );
    assert_eq!(
        columns(&window["script_lines"], &["file", "line", "function", "self"]),
        json!([
            ["/src/work.py", 5, "Model.heavy", 400],
            ["/src/work.py", 6, "Model.heavy", 200],
            ["/src/work.py", 11, "light", 200]
        ])
    );
    assert_eq!(window["samples"]["python_not_read"], 100);
    assert_says(&window.warnings(), &["100 of 1,000 samples (10.0%) have no Python frames"]);

    let summary = lab.sh("perftap report").out;
    let (scripts, native) = summary.split_once("Hottest functions").unwrap();
    assert_says(scripts, &["60.0% 60.0% Model.heavy work.py:4", "40.0% 40.0% work.py:5 Model.heavy"]);
    assert_says(scripts, &["10.0% of the samples have no script frames", "60.0% from main"]);
    assert_says(native, &["70.0% 90.0% _PyEval_EvalFrameDefault"]);
    assert_says(&lab.sh("perftap report --by line").out, &["20.0% 20.0% work.py:11 light"]);
    assert_says(
        &lab.sh("perftap export --format csv").out,
        &["script line,Model.heavy,/src/work.py:6,self,200"],
    );
    let recording = perftap::Recording::open(lab.output()).unwrap();
    assert_eq!(recording.windows[0].script_lines[0].self_samples, 400);
}

#[test]
fn a_python_function_is_found_by_any_of_its_names_and_has_python_for_neighbours() {
    let lab = Lab::new();
    write_job(&lab);
    for name in ["heavy", "Model.heavy", "py::Model.heavy:/src/work.py", "heav"] {
        let text = lab.sh(&format!("perftap report -f {name}")).out;
        assert_says(&text, &["60.0% from main work.py:20", "20.0% 20.0% work.py:6"]);
    }
    // The interpreter has a `main` too.
    let main = &lab.window("report --json -f main")["function"];
    assert_eq!(
        columns(&main["callees"], &["name", "samples"]),
        json!([["py::Model.heavy:/src/work.py", 600], ["py::light:/src/work.py", 200]])
    );
    assert_eq!(columns(&main["script_lines"], &["line", "total"]), json!([[21, 600], [22, 200]]));
    assert_eq!(lab.window("report --json -f main --frames native")["function"]["samples"], 900);
    assert_says(&lab.sh("perftap report -f heavy --frames all").out, &["from _PyEval_Vector"]);
}

#[test]
fn the_choice_of_frames_keeps_every_sample() {
    let lab = Lab::new();
    write_job(&lab);
    assert_eq!(
        folded(&lab, "--frames script"),
        [
            "job41;[native code] 100",
            "job41;[python not read] 100",
            "job41;py::main:/src/work.py;py::Model.heavy:/src/work.py 600",
            "job41;py::main:/src/work.py;py::light:/src/work.py 200",
        ]
    );
    assert_eq!(
        folded(&lab, "--frames Native")[..2],
        [
            "job41;main;_PyEval_EvalFrameDefault 100",
            "job41;main;_PyEval_EvalFrameDefault;_PyEval_Vector;_PyEval_EvalFrameDefault 600"
        ]
    );
    assert_eq!(folded(&lab, ""), folded(&lab, "--frames all"));
    for view in ["firefox", "perfetto", "json", "csv", "pprof"] {
        let export =
            |frames| lab.sh(&format!("perftap export --format {view} --frames {frames} | gzip -dcf")).out;
        let [script, native] = ["script", "native"].map(export);
        assert!(script.contains("Model.heavy") && !script.contains("_PyEval"), "{view}");
        assert!(!native.contains("Model.heavy") && native.contains("_PyEval"), "{view}");
    }
    assert!(!lab.sh("perftap report --frames script").out.contains("_PyEval"));
    assert!(!lab.sh("perftap report --frames native").out.contains("work.py"));
    lab.fails("perftap report --frames python", 2, &["script, native, all"]);
}

#[test]
fn script_frames_keep_pytorchs_operators_and_are_whole_beyond_a_cut() {
    let lab = Lab::new();
    let linear =
        "torch!at::_ops::linear::call(T);torch!at::_ops::mm::call(T);torch!at::_ops::mm::redispatch(T)";
    let backward = "torch!torch::autograd::generated::MmBackward0::apply(T);torch!at::_ops::mm::call(T)";
    let stacks = [
        (&*format!("forward@/m.py:1:2;{EVAL};{linear};jit:jit_brgemm"), 30),
        (&*format!("step@/m.py:5:6;{EVAL};{backward};guess;mkl!sgemm"), 50),
        ("step@/m.py:5:6;no-rule;mkl!sgemm", 20),
    ];
    write_stacks(&lab, 1, &stacks);
    assert_eq!(
        folded(&lab, "--frames script"),
        [
            "job41;py::forward:/m.py;aten::linear;aten::mm 30",
            "job41;py::step:/m.py 20",
            "job41;py::step:/m.py;MmBackward0;[guessed];aten::mm 50",
        ]
    );
    assert_says(&lab.sh("perftap report").out, &["70% 70% step", "80% 80% aten::mm"]);
    assert_says(
        &lab.sh("perftap report -f aten::mm").out,
        &["50% from MmBackward0", "30% from aten::linear"],
    );
}

#[test]
fn a_trampoline_and_a_frame_that_was_read_are_one_function() {
    let lab = Lab::new();
    let stacks = [
        (&*format!("f@/a:1:2;{EVAL}"), 50),
        (&*format!("unread;jit:py::f:/a;{EVAL}"), 10),
        (&*format!("jit:py::f:/a;unread;{EVAL}"), 10),
        (&*format!("forward@/a:5:6;{EVAL}"), 20),
        (&*format!("forward@/a:9:10;{EVAL}"), 10),
    ];
    write_stacks(&lab, 1, &stacks);
    let window = lab.window("report --json");
    assert_eq!(
        columns(&window["script_functions"], &["symbol", "self", "total"]),
        json!([["py::f:/a", 70, 70], ["py::forward:/a:5", 20, 20], ["py::forward:/a:9", 10, 10]])
    );
    assert_eq!(window["samples"]["python_not_read"], 0);
    assert_eq!(folded(&lab, "--frames script")[0], "job41;py::f:/a 70");
}

#[test]
fn a_baseline_without_pythons_frames_shows_no_change() {
    let lab = Lab::new();
    let interpreter = "python3!_PyEval_EvalFrameDefault";
    write_stacks(&lab, 1, &[(interpreter, 1000)]);
    write_stacks(&lab, 2, &[(&*format!("f@/a:1:2;{interpreter}"), 1000)]);
    assert_says(
        &lab.sh("perftap diff 1 2 --fail-if 'significant > 0'").out,
        &["only one has Python's frames"],
    );
}

#[test]
fn a_diff_follows_functions_that_were_moved_and_allows_for_unread_samples() {
    let lab = Lab::new();
    let write = |number, file: &str, line: u32, [first, second, unread]: [u64; 3]| {
        let stack = |first_line| {
            format!("main@{file}:{0}:{0};Model.forward@{file}:{first_line}:{first_line};{EVAL}", line + 50)
        };
        write_stacks(
            &lab,
            number,
            &[(&stack(line), first), (&stack(line + 10), second), (&format!("unread;{EVAL}"), unread)],
        );
    };
    write(1, "/old/m.py", 1, [3000, 1000, 0]);
    write(2, "/old/m.py", 4, [3000, 1000, 0]);
    write(3, "/new/m.py", 1, [1800, 600, 1600]);
    write(4, "/new/m.py", 4, [1000, 3000, 0]);
    for same in [2, 3] {
        lab.sh(&format!("perftap diff 1 {same} --fail-if 'significant > 0'"));
    }
    assert_says(&lab.sh("perftap diff 1 3").out, &["not read in 0% of A's samples and in 40% of B's"]);
    let ran = lab.fails("perftap diff 1 4 --fail-if 'largest-gain > 49'", 1, &["50.00"]);
    assert_says(&ran.out, &["25.0% 75.0% Model.forward m.py:14"]);
    for name in ["forward", "Model.forward"] {
        lab.fails(
            &format!("perftap diff 1 3 --fail-if 'b.share:{name} < a.share:{name}'"),
            1,
            &["0.4500", "0.7500"],
        );
    }
}

#[test]
fn an_outlying_rank_is_blamed_on_its_python_function() {
    let lab = Lab::new();
    let (solve, pack) = (format!("solve@/w.py:1:2;{EVAL}"), format!("pack@/w.py:5:6;{EVAL}"));
    let (usual, slow) = ([(&*solve, 500)], [(&*solve, 500), (&*pack, 500)]);
    let rank = |number| Process {
        pid: 41 + number,
        rank: Some(number),
        hertz: 1000,
        stacks: if number == 2 { &slow } else { &usual },
    };
    write_window(&lab, 1, &[0, 1, 2, 3].map(rank));
    assert_says(
        &lab.sh("perftap report").out,
        &["rank 2 on n1 used 2.0x the median CPU, mostly in `pack (w.py)`"],
    );
    assert_says(&lab.sh("perftap report --frames native").out, &["mostly in `_PyEval_EvalFrameDefault`"]);
}

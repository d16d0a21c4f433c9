//! Stacks that are cut short, or that have guessed frames.

use perftap_tests::*;
use serde_json::json;

use super::made_up::{columns, folded, write_stacks};

#[test]
fn a_cut_is_explained_by_its_cause_and_its_module_and_is_no_function() {
    let lab = Lab::new();
    let stacks = [
        ("job!main;job!solve", 40),
        ("no-rule;libblas.so!dgemm", 30),
        ("no-rule;libfft.so!plan;job!solve", 10),
        ("stack-copy;job!recurse;job!solve", 15),
        ("bad-rule;libfiber.so!switch", 5),
    ];
    write_stacks(&lab, 1, &stacks);
    let window = lab.window("report --json");
    assert_eq!(window.list("warnings").len(), 3, "{}", window.warnings());
    assert_says(
        &window.warnings(),
        &[
            "15 of 100 stacks (15.0%) are cut short of their root where the sample's copy of the stack ends, in job; \
             raise --stack-size",
            "40 of 100 stacks (40.0%) are cut short of their root by code with no unwind rules, in libblas.so (30), \
             libfft.so (10); build that with -fasynchronous-unwind-tables",
            "5 of 100 stacks (5.0%) are cut short of their root by unwind rules that lead to no known code, in \
             libfiber.so",
        ],
    );
    assert_eq!(
        columns(&window["functions"], &["name"]),
        json!([["solve"], ["dgemm"], ["switch"], ["main"], ["recurse"], ["plan"]])
    );
    assert_eq!(folded(&lab, "")[0], "job41;[truncated];dgemm 30");
    for view in [
        "report -f dgemm",
        "export --format firefox",
        "export --format perfetto",
        "export --format pprof | gzip -d",
    ] {
        assert!(!lab.sh(&format!("perftap {view}")).out.contains("[unknown]"), "{view}");
    }
}

#[test]
fn guessed_frames_are_marked_wherever_stacks_are_shown() {
    let lab = Lab::new();
    write_stacks(&lab, 1, &[("job!main;job!solve;guess;libblas.so!dgemm", 30), ("job!main;job!solve", 70)]);
    let window = lab.window("export --format json");
    assert_eq!([&window["samples"]["whole"], &window["samples"]["guessed"]], [100, 30]);
    assert_says(&window.warnings(), &["30 of 100 stacks (30.0%) have guessed callers", "in libblas.so"]);
    assert_eq!(
        columns(&window["functions"], &["name", "total"]),
        json!([["solve", 100], ["dgemm", 30], ["main", 100]])
    );
    assert_eq!(
        columns(&window["stacks"], &["frames", "guessed", "guessed_from"]),
        json!([[[0, 2], false, null], [[1, 0, 2], true, 1]])
    );
    assert_eq!(folded(&lab, ""), ["job41;main;solve 70", "job41;main;solve;[guessed];dgemm 30"]);
    assert_says(&lab.sh("perftap report -f dgemm").out, &["from solve"]);
    assert_says(&lab.sh("perftap report --html -").out, &[r#"{"name":"[guessed]","module":"[guessed]"}"#]);
    assert_says(&lab.sh("perftap export --format firefox").out, &[r#""[guessed]""#]);
}

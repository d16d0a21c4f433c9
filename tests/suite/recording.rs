//! What is on disk.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use perftap_tests::*;

#[test]
fn can_be_read_while_its_window_is_open() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("");
    job.have_done("touch 10000");
    let open = until("the faults are flushed", || {
        lab.report()
            .pop()
            .filter(|window| window["counters"]["page-faults"]["value"].as_u64() >= Some(10_000))
    });
    assert_eq!(open["complete"], false);
    assert_says(&open.warnings(), &["has not been closed"]);
    lab.stop().assert_complete();
}

#[test]
fn is_private_whatever_the_umask() {
    let lab = Lab::new();
    let mut job = lab.spawn(&format!("umask 0; exec perftap run -- {}", host("worker")));
    job.expect("ready");
    lab.start("");
    job.have_done("split 20");
    lab.sh("umask 0; perftap stop");
    let files = [lab.files("rec"), lab.files("names")].concat();
    assert_eq!(files.len(), 2);
    for path in
        files.into_iter().chain([lab.output(), lab.output().join("window-0001"), lab.word(), lab.board()])
    {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    }
}

#[test]
fn a_second_run_into_the_same_directory_numbers_on() {
    let lab = Lab::new();
    lab.sh("perftap run --start --label first -- true");
    let first = lab.files("rec").pop().unwrap();
    let bytes = fs::read(&first).unwrap();
    lab.sh("perftap run --start --label second -- true");
    assert_eq!(fs::read(first).unwrap(), bytes);
    let windows: Vec<_> =
        lab.report().iter().map(|w| (w["index"].to_string(), w["label"].to_string())).collect();
    assert_eq!(windows, [("1".into(), "\"first\"".into()), ("2".into(), "\"second\"".into())]);
}

#[test]
fn two_sessions_in_one_directory_never_share_a_window() {
    let (lab, other) = (Lab::new(), Lab::new());
    let _jobs = [lab.worker("-o both"), other.worker(&format!("-o {}", lab.path("both").display()))];
    for session in [&lab, &other, &lab, &other] {
        assert_eq!(session.window("record --json --for 1ms").list("processes").len(), 1);
    }
    assert_eq!(lab.report().len(), 4);
}

#[test]
fn keeps_its_names_when_moved_away_from_the_program() {
    let lab = Lab::new();
    lab.sh(&format!("cp {} program && echo split 200 | perftap record -o here -- ./program", host("worker")));
    let before = lab.window("report here --json");
    assert!(before.share_under("heavy") > 0.5);
    lab.sh("rm program && mv here there");
    assert_eq!(lab.window("report there --json"), before);
}

#[test]
fn a_command_goes_by_its_own_name_with_samples_or_without() {
    let lab = Lab::new();
    for options in ["-F 0", "-F 1"] {
        assert_eq!(
            lab.window(&format!("record --json {options} -- sleep 0"))["processes"][0]["command"],
            "sleep"
        );
    }
}

#[test]
fn a_job_that_is_never_measured_leaves_nothing() {
    let lab = Lab::new();
    assert_eq!(lab.sh("perftap run -- ls -A").out, "");
    assert!(!lab.word().exists() && !lab.board().exists());
}

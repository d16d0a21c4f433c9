//! Every example runs.

use std::process::Command;

use perftap_tests::*;

#[test]
fn the_quickstart_takes_two_windows_and_reports_them() {
    if have_program("xz") {
        let mut script = Command::new(repository().join("examples/quickstart.sh"));
        let ran: Ran = script.env("PERFTAP", staged("perftap")).output().unwrap().into();
        assert_eq!(ran.status, 0, "{}", ran.err);
        assert_says(&ran.out, &["Window 1 \"warm\"", "Window 2 \"steady\"", "liblzma"]);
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
        lab.start("");
        assert_eq!(job.finish().status, 0);
        lab.report()[1].assert_complete();
        assert!(!lab.board().exists());
    }
}

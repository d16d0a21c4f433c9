//! The files of a recording: their numbering, their limits, and damage to them.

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
    let mut job = lab.launch(&format!("umask 0; exec perftap run -- {}", host("worker")));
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
fn a_second_run_into_the_same_directory_continues_the_numbering() {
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

/// Records two windows of `tests/hosts/worker.c`. The returned function runs a command with limited time and memory.
fn two_windows(lab: &Lab) -> impl Fn(&str) -> Ran {
    lab.sh(&format!(
        "for i in a b; do echo split 50 | perftap record -o out --label $i -- {}; done",
        host("worker")
    ));
    |arguments| lab.try_to(&format!("ulimit -d 2000000; timeout 50 perftap {arguments}"))
}

#[test]
fn a_stray_file_in_a_window_is_named_and_hides_nothing() {
    let lab = Lab::new();
    let perftap = two_windows(&lab);
    let sound = perftap("report out --json").windows();
    for make in
        ["mkfifo", "ln -s /dev/zero", "ln -s nowhere", "mkdir", "install -m 0 /dev/null", "truncate -s 100G"]
    {
        for name in ["stray.rec", "stray.names", "label"] {
            let path = format!("out/window-0002/{name}");
            lab.sh(&format!("{make} {path}"));
            let ran = perftap("report out --json");
            let windows = ran.windows();
            // Only damage to a window file makes the window incomplete.
            let status = i32::from(name == "stray.rec");
            assert_eq!((ran.status, &windows[0]), (status, &sound[0]), "{make} {name}");
            assert_eq!(
                (&windows[1]["functions"], &windows[1]["label"]),
                (&sound[1]["functions"], &sound[1]["label"])
            );
            // Stored names that are damaged are simply looked up again.
            if !(name == "stray.names" && make.starts_with("truncate")) {
                assert_says(&windows[1].warnings(), &[&path]);
            }
            for arguments in ["diff out a b", "export out --format folded"] {
                let ran = perftap(arguments);
                assert!(ran.status == status && ran.out.contains("heavy"), "{make} {name}: {ran:?}");
            }
            lab.sh(&format!("rm -rf {path}"));
        }
    }
}

#[test]
fn a_window_that_cannot_be_listed_hides_no_other() {
    let lab = Lab::new();
    let perftap = two_windows(&lab);
    let sound = perftap("report out --json").windows();
    for make in ["mkdir -m 0", "mkfifo", "touch", "ln -s nowhere"] {
        lab.sh(&format!("{make} out/window-0003"));
        let ran = perftap("report out --json");
        assert_eq!((ran.status, &ran.windows()[..2]), (1, &sound[..]));
        assert_says(&ran.err, &["out/window-0003 cannot be read"]);
        assert_says(&perftap("report out").out, &["heavy"]);
        assert_eq!(perftap("diff out a b").status, 0);
        lab.sh("rmdir out/window-0003 || rm out/window-0003");
    }
}

#[test]
fn a_file_with_a_huge_hole_at_its_end_is_read_up_to_there() {
    let lab = Lab::new();
    let perftap = two_windows(&lab);
    let sound = perftap("report out --json").windows();
    lab.sh("truncate -s 100G out/window-0002/*.rec out/window-0002/*.names");
    let ran = perftap("report out --json");
    assert_eq!((ran.status, &ran.windows()[1]["functions"]), (1, &sound[1]["functions"]));
    assert_says(&ran.err, &["is damaged at byte"]);
}

#[test]
fn a_label_that_is_also_a_windows_number_is_pointed_out() {
    let lab = Lab::new();
    lab.sh("for label in first 1 3 label=9 9; do perftap run --start --label $label -- true; done");
    let chosen = |wanted: &str| {
        let ran = lab.sh(&format!("perftap report --json -w {wanted}"));
        (ran.windows()[0]["index"].as_u64().unwrap(), ran.err)
    };
    let (index, notice) = chosen("1");
    assert_eq!(index, 1);
    assert_says(&notice, &["window 2 is labelled \"1\"", "label=1"]);
    for (wanted, index) in [("label=1", 2), ("2", 2), ("3", 3), ("label=first", 1), ("label=9", 4), ("9", 5)]
    {
        assert_eq!(chosen(wanted), (index, String::new()));
    }
    let diff = lab.json("perftap diff --json 1 label=1");
    assert_eq!([&diff["a"]["index"], &diff["b"]["index"]], [1, 2]);
}

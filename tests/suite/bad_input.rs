//! Each mistake gets its cause and its remedy, and costs nothing that was there.

use std::fs;

use perftap_tests::*;

#[test]
fn an_unknown_session() {
    let lab = Lab::new();
    for verb in ["start", "stop", "exit", "status", "record --for 1s", "report"] {
        lab.fails(&format!("perftap {verb}"), 3, &[&format!("no session {}", lab.session)]);
    }
}

#[test]
fn a_session_whose_job_has_ended() {
    let lab = Lab::new();
    lab.sh("perftap run --start -- true");
    lab.fails("perftap stop", 3, &["its job has ended", "perftap report"]);
    lab.worker("--start").kill();
    lab.fails("perftap start", 3, &["has ended", "perftap report", "perftap clean"]);
}

#[test]
fn a_name_that_no_segment_can_have() {
    let lab = Lab::new();
    lab.fails("perftap run -s a/b -- touch ran", 2, &["contains '/'", "choose up to 200 letters"]);
    lab.fails(&format!("perftap start -s {}", "x".repeat(300)), 2, &["too long"]);
    lab.fails("PERFTAP_SESSION=.. perftap status", 2, &["names a directory"]);
    assert!(!lab.path("ran").exists());
    // Without a launcher the job is already starting, so the agent prints the error and lets the job run.
    let ran = lab.sh("LD_PRELOAD=$(perftap lib-path) PERFTAP_SESSION=a/b /bin/echo ran");
    assert!(ran.out == "ran\n" && ran.err.contains("contains '/'"));
}

#[test]
fn wrong_options_leave_the_session_usable() {
    let lab = Lab::new();
    let _job = lab.worker("");
    let first = lab.window("record --json --for 10ms");
    for (options, phrases) in [
        ("start -e page-fualts", &["unknown event \"page-fualts\"", "page-faults"][..]),
        ("start -e cs:uu", &["given twice"]),
        ("start -e mem:main", &["mem:ADDRESS"]),
        ("start --sample-event cyckles", &["cycles"]),
        ("start -F fast", &["not a frequency"]),
        ("start --stack-size 1M", &["up to 64K"]),
        ("start --for soon", &["like 250ms"]),
        ("start --label ''", &["cannot be empty"]),
        ("record", &["--for TIME", "-- CMD"]),
        ("record --for 1s -o other", &["perftap run"]),
    ] {
        lab.fails(&format!("perftap {options}"), 2, phrases);
    }
    assert_eq!(lab.window("record --json --for 10ms")["index"], 2);
    assert_eq!(lab.report()[0], first);
    lab.fails("perftap report -w cold", 1, &["no window \"cold\"", "1, 2"]);
    lab.fails("perftap report nowhere", 1, &["no recording at nowhere"]);
}

#[test]
fn a_command_that_cannot_run_gives_a_shells_status_and_leaves_no_session() {
    let lab = Lab::new();
    lab.sh("echo > plain; echo '#!/no/such/shell' > script; chmod +x script");
    lab.fails("perftap run -- no-such-program", 127, &["command not found"]);
    lab.fails("perftap run -- ./plain", 126, &["chmod +x"]);
    lab.fails("perftap run -- ./script", 127, &["#! line"]);
    assert!(!lab.board().exists());
}

#[test]
fn an_output_that_cannot_be_written_at_launch_is_replaced_and_said() {
    let lab = Lab::new();
    let mut job = lab.launch(&format!("TMPDIR=$PWD exec perftap run -o /proc/nowhere -- {}", host("worker")));
    lab.window("record --json --for 10ms").assert_complete();
    assert_says(&job.finish().err, &["cannot write to /proc/nowhere", "-o DIR", "instead"]);
    lab.fails("perftap record -o /proc/nowhere -- touch ran", 1, &["cannot write to /proc/nowhere"]);
    assert!(!lab.path("ran").exists());
}

#[test]
fn an_output_that_stops_being_writable() {
    let lab = Lab::new();
    let _job = lab.worker("-o out --poll 5ms");
    let first = lab.window("record --json --for 10ms");
    lab.sh("chmod 500 out");
    lab.fails("perftap start", 1, &["cannot write to", "Permission denied", "can write"]);
    lab.sh(&format!("echo 4 > {}", lab.word().display()));
    wait_until("the bare start is refused", || lab.sh("perftap status").out.contains("cannot write to"));
    lab.sh("chmod 700 out");
    assert_eq!(lab.window("record --json --for 10ms")["index"], 2);
    assert_eq!(lab.report()[0], first);
}

#[test]
fn a_command_value_that_means_nothing() {
    let lab = Lab::new();
    let _job = lab.worker("--poll 5ms");
    lab.start("");
    lab.sh(&format!("printf '\\7\\0\\0\\0' > {}", lab.word().display()));
    wait_until("the agent has seen it", || lab.json("perftap status --json")["warnings"][0].is_string());
    assert_eq!(lab.agents()[0].1, "measuring");
    assert_says(&lab.sh("perftap stop").err, &["set to 7", "4 to start, 5 to stop or 6 to exit"]);
    assert!(!lab.sh("perftap start").err.contains("set to 7"));
}

#[test]
fn a_damaged_recording() {
    let lab = Lab::new();
    lab.sh(&format!("for i in 1 2; do echo split 500 | perftap record -- {}; done", host("worker")));
    let (first, file) = (lab.report().remove(0), lab.files("rec").pop().unwrap());
    let sound = fs::read(&file).unwrap();
    let mut flipped = sound.clone();
    *flipped.last_mut().unwrap() ^= 1;
    let later_version = [&sound[..8], &[9, 0, 0, 0], &sound[12..]].concat();
    for (bytes, phrases) in [
        (flipped, &["is damaged at byte", "restore it"][..]),
        (b"not a recording at all".to_vec(), &["does not begin as a perftap recording", "restore it"]),
        (later_version, &["format version 9", "upgrade perftap"]),
        (sound[..sound.len() - 3].to_vec(), &[]),
        (Vec::new(), &[]),
    ] {
        fs::write(&file, bytes).unwrap();
        // A file that merely ends early is what a killed job leaves, and no error.
        let ran = lab.fails("perftap report --json", i32::from(!phrases.is_empty()), phrases);
        let windows = ran.windows();
        assert_eq!(windows[0], first);
        assert!(windows[1]["complete"] == false && !windows[1].warnings().is_empty());
    }
    fs::write(&file, sound).unwrap();
    fs::write(lab.files("names").pop().unwrap(), "rubbish").unwrap();
    assert!(lab.report()[1].share_under("heavy") > 0.5);
}

//! Things that go wrong around a job end in a right result or a clear error.

use nix::sys::signal::Signal;
use perftap_tests::*;

/// Starts a shell in a mount namespace of its own, where a test can fill small file systems.
fn in_own_mounts(lab: &Lab, script: &str) -> Ran {
    let prelude = "set -e; export PERFTAP_LIBRARY_DIR=$PWD/library; mkfifo in out; ask() { echo $@ >&3; read answer <&4; }";
    std::fs::write(lab.path("script"), format!("{prelude}\n{}", script.replace("WORKER", &host("worker"))))
        .unwrap();
    lab.sh("unshare -Urm sh script")
}

const LAUNCH: &str =
    "perftap run -o disk/out --flush 10ms -- WORKER < in > out & exec 3> in 4< out; read ready <&4";

#[test]
fn a_disk_that_is_full_for_a_while_loses_nothing() {
    let lab = Lab::new();
    let script = format!(
        "mkdir disk; mount -t tmpfs -o size=256k none disk; {LAUNCH}
         perftap start; cat /dev/zero > disk/filler || true; ask split 1500; rm disk/filler; perftap stop --json"
    );
    let window = &in_own_mounts(&lab, &script).windows()[0];
    window.assert_complete();
    assert!(window.samples() > 1200);
}

#[test]
fn a_disk_that_stays_full_is_an_error_and_the_session_goes_on() {
    let lab = Lab::new();
    let script = format!(
        "mkdir disk; mount -t tmpfs -o size=256k none disk; {LAUNCH}
         perftap record --for 10ms > /dev/null; perftap start; cat /dev/zero > disk/filler || true; ask split 1500
         perftap stop > /dev/null || echo stop $? >&2; perftap start || echo start $? >&2
         rm disk/filler; perftap record --for 10ms > /dev/null; perftap report --json"
    );
    let ran = in_own_mounts(&lab, &script);
    assert_says(
        &ran.err,
        &["window 2 is not whole", "free some space there stop 1", "no window was opened", "start 1"],
    );
    let windows = ran.windows();
    assert_eq!(
        windows.iter().map(|window| window["complete"] == true).collect::<Vec<_>>(),
        [true, false, true]
    );
}

#[test]
fn a_full_dev_shm_harms_neither_a_live_session_nor_a_new_job() {
    let lab = Lab::new();
    let script = format!(
        "mount -t tmpfs -o size=256k none /dev/shm; {LAUNCH}
         cat /dev/zero > /dev/shm/filler || true; perftap record --for 10ms; perftap run -s second -- echo it ran; ls /dev/shm"
    );
    let ran = in_own_mounts(&lab, &script);
    assert_says(&ran.out, &["Window 1", "it ran"]);
    assert_says(&ran.err, &["/dev/shm is full", "perftap clean", "running the job with no agent"]);
    assert!(!ran.out.contains("second"));
}

#[test]
fn a_window_survives_the_removal_of_its_directory() {
    let lab = Lab::new();
    let mut job = lab.worker("-o out");
    lab.start("");
    job.have_done("touch 10000");
    lab.sh("rm -r out");
    job.have_done("touch 10000");
    let window = lab.stop();
    window.assert_complete();
    assert_near(window.count("page-faults"), 20_000, 0.01);
    lab.sh("rm -r out");
    lab.window("record --json --for 1ms").assert_complete();
}

#[test]
fn a_window_survives_whatever_happens_to_the_segments() {
    for mishap in [
        "rm WORD BOARD",
        "rm WORD",
        "rm BOARD",
        ": > WORD; : > BOARD",
        "head -c 99999 /dev/urandom 1<> BOARD",
    ] {
        let lab = Lab::new();
        let mut jobs = [lab.worker(""), lab.worker("")];
        lab.start("--label kept");
        lab.sh(&mishap
            .replace("WORD", lab.word().to_str().unwrap())
            .replace("BOARD", lab.board().to_str().unwrap()));
        for job in &mut jobs {
            job.have_done("touch 10000");
        }
        wait_until("the session is back", || lab.agents().len() == 2 && lab.word().exists());
        let window = lab.stop();
        assert!(
            window["label"] == "kept" && window["complete"] == true,
            "after {mishap}: {}",
            window.warnings()
        );
        assert_near(window.count("page-faults"), 20_000, 0.01);
        lab.sh(&format!("echo 4 > {}", lab.word().display()));
        lab.wait_for_state("measuring");
    }
}

#[test]
fn a_command_left_for_a_killed_job_does_not_reach_the_next() {
    let lab = Lab::new();
    lab.worker("--start").kill();
    lab.sh(&format!("echo 6 > {}", lab.word().display()));
    let _job = lab.worker("");
    assert_eq!(lab.window("record --json --for 1ms")["index"], 2);
}

#[test]
fn a_command_stored_before_the_job_is_obeyed() {
    let lab = Lab::new();
    lab.sh(&format!("umask 22; echo 4 > {}; perftap run -- true", lab.word().display()));
    lab.report()[0].assert_complete();
}

#[test]
fn controllers_that_race_get_one_window_between_them() {
    let lab = Lab::new();
    let _jobs = [lab.worker(""), lab.worker("")];
    for round in 1..=10 {
        let race = |line: &str| [(); 4].map(|()| lab.spawn(line)).map(|mut controller| controller.finish());
        let starts = race("perftap start --json");
        assert!(
            starts.iter().all(|ran| ran.status == 0 && ran.out.contains(&format!("\"window\": {round},"))),
            "{starts:?}"
        );
        assert_eq!(starts.iter().filter(|ran| ran.out.contains("\"opened\": true")).count(), 1);
        assert!(
            race("perftap stop --json")
                .iter()
                .all(|ran| ran.status == 0 && ran.out.contains("\"complete\": true"))
        );
    }
}

#[test]
fn a_stopped_job_is_named_and_catches_up() {
    let lab = Lab::new();
    let (stopped, _running) = (lab.worker(""), lab.worker(""));
    stopped.suspend();
    let remedy = format!("kill -CONT {}", stopped.pid);
    // The agent that is not stopped must answer within this timeout, even on a crowded machine.
    lab.fails("perftap start --timeout 2s", 4, &["no window was opened", "1 of 2 agents", &remedy]);
    signal(stopped.pid, Signal::SIGCONT);
    lab.wait_for_state("idle");

    lab.start("");
    stopped.suspend();
    lab.fails("perftap stop --timeout 0.3s", 4, &["will close when it runs again", &remedy]);
    signal(stopped.pid, Signal::SIGCONT);
    lab.stop().assert_complete();
    assert_eq!(lab.report().len(), 1);
}

#[test]
fn clean_removes_only_what_dead_jobs_left() {
    let lab = Lab::new();
    let script = format!(
        "mount -t tmpfs none /dev/shm; {LAUNCH}; live=$!; : > /dev/shm/bystander
         perftap run -s dead --start -- sh -c 'kill -9 $$' || true
         kill -STOP $live; perftap clean; kill -CONT $live; ls /dev/shm; ls perftap-dead; perftap record --for 1ms > /dev/null"
    );
    let word = format!("perftap.0.{}", lab.session);
    assert_eq!(
        in_own_mounts(&lab, &script).out,
        format!("removed perftap.0.dead\nbystander\nperftap-board.{word}\n{word}\nwindow-0001\n")
    );
}

//! Other users cannot command a session, read its recording or redirect its files.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};

use perftap_tests::*;

#[test]
fn a_segment_that_others_may_write_is_replaced_and_not_obeyed() {
    for (mode, command) in [("666", 4), ("664", 6)] {
        let lab = Lab::new();
        let word = lab.word().display().to_string();
        lab.sh(&format!("echo {command} > {word}; chmod {mode} {word}; ln {word} {word}.old"));
        let _job = lab.worker("");
        // Whoever has the old file open cannot reach the session through it.
        lab.sh(&format!("echo 4 > {word}.old; rm {word}.old"));
        assert_eq!(fs::metadata(&word).unwrap().permissions().mode() & 0o777, 0o600);
        assert_says(&lab.sh("perftap stop").err, &["other users could write", "umask 022", "no window"]);
        assert_eq!(lab.window("record --json --for 1ms")["index"], 1);
    }
}

#[test]
fn a_word_that_becomes_writable_is_no_longer_obeyed() {
    let lab = Lab::new();
    let job = lab.worker("--poll 1ms");
    let word = lab.word().display().to_string();
    lab.sh(&format!("chmod 666 {word}; echo 6 > {word}"));
    lab.fails("perftap start", 1, &["refusing", "other users may write it", "remove it"]);
    lab.sh(&format!("rm {word}"));
    lab.window("record --json --for 1ms").assert_complete();
    assert_eq!(lab.agents()[0].0, job.pid);
}

#[test]
fn a_segment_of_another_user_is_refused_even_by_root() {
    if !have_root() {
        return;
    }
    for planted in [Lab::word, Lab::board] {
        let lab = Lab::of(0);
        fs::write(planted(&lab), 4_u32.to_ne_bytes()).unwrap();
        chown(planted(&lab), Some(Lab::new().uid), None).unwrap();
        assert_says(&lab.sh("perftap run -- true").err, &["refusing", "another user (uid 65534) owns it"]);
        assert_eq!(fs::read(planted(&lab)).unwrap(), 4_u32.to_ne_bytes());
        assert!(!lab.output().exists());
    }
}

#[test]
fn a_link_in_a_segments_place_is_not_followed() {
    let lab = Lab::new();
    let ran = lab.sh(&format!(
        "echo precious > file; ln -s $PWD/file {}; perftap run -- true; cat file",
        lab.board().display()
    ));
    assert_says(&ran.err, &["refusing", "symbolic link"]);
    assert_eq!(ran.out, "precious\n");
}

#[test]
fn a_library_that_others_could_have_changed_is_never_loaded() {
    let lab = Lab::new();
    let lib_path = "PERFTAP_LIBRARY_DIR=$PWD/library perftap lib-path";
    let path = lab.sh(&format!("umask 77; {lib_path}")).out.trim().to_owned();
    let sound = fs::read(&path).unwrap();
    for tampering in ["chmod 666", "echo code >", "ln -sf /bin/true"] {
        lab.sh(&format!("{tampering} {path}; {lib_path}"));
        assert!(fs::read(&path).unwrap() == sound, "after {tampering}");
        assert_eq!(fs::symlink_metadata(&path).unwrap().permissions().mode() & 0o777, 0o644);
    }
    lab.fails(
        &format!("chmod 777 library; {lib_path}"),
        1,
        &["other users may write it", "PERFTAP_LIBRARY_DIR"],
    );
    if have_root() {
        lab.sh("chmod 755 library");
        let line = format!("PERFTAP_LIBRARY_DIR={} perftap lib-path", lab.path("library").display());
        Lab::of(0).fails(&line, 1, &["another user"]);
    }
}

#[test]
fn no_command_makes_an_agent_write_outside_its_directory() {
    let lab = Lab::new();
    let job = lab.worker("-o out");
    lab.sh("perftap record --for 1ms --label ../../escape");

    // While the agent is suspended, its next window's directory becomes a link.
    job.suspend();
    let mut controller = lab.spawn("perftap start --timeout 1m");
    wait_until("the directory is there", || lab.path("out/window-0002").exists());
    lab.sh("mkdir elsewhere; rmdir out/window-0002; ln -s ../elsewhere out/window-0002");
    signal(job.pid, nix::sys::signal::Signal::SIGCONT);
    assert_says(&controller.finish().err, &["no window was opened", "symbolic link"]);
    assert_eq!(lab.sh("ls . elsewhere").out, ".:\nelsewhere\nout\n\nelsewhere:\n");
}

#[test]
fn a_prolog_reaches_a_users_session_through_runuser() {
    if !have_root() {
        return;
    }
    let (lab, root) = (Lab::new(), Lab::of(0));
    let _job = lab.worker("");
    root.fails(&format!("perftap start -s {}", lab.session), 3, &["no session"]);
    let ran =
        root.sh(&format!("runuser -u nobody -- {} record -s {} --for 10ms", staged("perftap"), lab.session));
    assert_says(&ran.out, &["Window 1"]);
    lab.report()[0].assert_complete();
}

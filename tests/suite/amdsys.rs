//! perftap replaces AMDSYS's agent or controller, and works beside them.

use perftap_tests::*;

/// Returns a session name that no other test has, and the segment that AMD's controller derives from it.
fn amd_session() -> (String, String) {
    let letters = Lock::reserve("amd-name-length", std::process::id() % 1000 + 1);
    ("a".repeat(letters as usize), (111 * letters).to_string())
}

#[test]
fn amds_controller_drives_every_process_however_slowly_it_runs() {
    for (launcher, pause_ms) in [
        ("exec perftap run --rocsys NAME --", 0),
        ("ROCPROFILER_ENABLE_AMDSYS=SEGMENT exec perftap run --", 40),
        ("unset PERFTAP_SESSION; ROCPROFILER_ENABLE_ROCSYS=SEGMENT LD_PRELOAD=$(perftap lib-path) exec", 0),
    ] {
        let lab = Lab::new();
        let (name, segment) = amd_session();
        let launcher = launcher.replace("NAME", &name).replace("SEGMENT", &segment);
        let mut jobs =
            [(); 4].map(|()| lab.spawn(&format!("export PERFTAP_OUTPUT=out; {launcher} {}", host("worker"))));
        for job in &mut jobs {
            job.expect("ready");
        }
        let send = |command| lab.sh(&format!("{} send {segment} {command} {pause_ms}", host("amdsys")));
        let all_are = |state: &str| {
            wait_until(state, || {
                lab.sh(&format!("perftap status --json --rocsys {name}"))
                    .out
                    .matches(&format!("\"{state}\""))
                    .count()
                    == 4
            });
        };
        send(4);
        all_are("measuring");
        for job in &mut jobs {
            job.have_done("touch 5000");
        }
        send(5);
        all_are("idle");
        assert_near(lab.window("report out --json").count("page-faults"), 20_000, 0.01);
        send(6);
        wait_until("the agents have gone", || jobs.iter().all(|job| job.threads().len() == 1));
        assert!(jobs.iter_mut().all(|job| job.finish().status == 0));
    }
}

#[test]
fn amds_variables_count_where_ours_are_absent() {
    let lab = Lab::new();
    let amds = "ROCPROFILER_COUNTERS='pmc: SQ_WAVES minor-faults SomeGpuThing' ROCPROFILER_FLUSH_INTERVAL=5";
    let ran = lab
        .sh(&format!("{amds} perftap run --start -- sh -c 'sleep 0.15; echo $ROCPROFILER_FLUSH_INTERVAL'"));
    assert_says(&ran.err, &["ROCPROFILER_COUNTERS: passing over", "SQ_WAVES SomeGpuThing"]);
    assert_eq!(ran.out, "5\n");
    assert_eq!(lab.sh(&format!("{amds} perftap run --start -e cs --flush 1h -- sleep 0.05")).err, "");
    let windows = lab.report();
    let readings = |window: &Window| window["series"][0]["end_ns"].as_array().unwrap().len();
    assert!(
        windows[0].count("minor-faults") > 0
            && windows[0]["counters"].get("cycles").is_none()
            && readings(&windows[0]) > 2
    );
    assert!(windows[1]["counters"].get("minor-faults").is_none() && readings(&windows[1]) == 1);
}

#[test]
fn an_output_with_no_session_is_measured_from_load_to_exit() {
    let lab = Lab::new();
    let job = format!("sh -c 'echo touch 30000 | {0}; cd /; echo touch 20000 | {0}; true'", host("worker"));
    lab.sh(&format!("unset PERFTAP_SESSION; LD_PRELOAD=$(perftap lib-path) PERFTAP_OUTPUT=out {job}"));
    let window = lab.window("report out --json");
    window.assert_complete();
    assert_near(window.count("page-faults"), 50_000, 0.03);
}

#[test]
fn a_controller_forwards_its_own_commands() {
    let lab = Lab::new();
    let (_, segment) = amd_session();
    let _job = lab.worker("");
    let mut amds = lab.launch(&format!("exec {} agent {segment}", host("amdsys")));
    lab.sh(&format!("for i in $(seq 20); do for verb in start stop; do perftap $verb --forward-shm {segment} || exit; done; done"));
    lab.fails(&format!("perftap start --for 1s --forward-shm {segment}"), 2, &["perftap record --for"]);
    lab.sh(&format!(
        "perftap record --for 1ms --forward-shm {segment} && perftap exit --forward-shm {segment}"
    ));
    assert_eq!(amds.finish(), Ran { status: 0, out: "4\n5\n".repeat(21) + "6\n", err: String::new() });
}

#[test]
fn a_session_forwards_every_command_once_and_leaves_amds_segment_alone() {
    let lab = Lab::new();
    let (_, segment) = amd_session();
    let launch = format!(
        "ROCPROFILER_ENABLE_ROCSYS={segment} exec perftap run --poll 5ms --forward-shm {segment} -- {}",
        host("worker")
    );
    let mut jobs = [
        lab.spawn(&launch),
        lab.spawn(&launch),
        lab.spawn(&format!("exec {} agent {segment}", host("amdsys"))),
    ];
    for job in &mut jobs {
        job.expect("ready");
    }
    let amds = &mut jobs[2];
    lab.start("--for 50ms");
    assert_eq!([amds.line(), amds.line()], ["4", "5"]);
    lab.sh(&format!("perftap stop; echo 4 > {}", lab.word().display()));
    amds.expect("4");
    lab.sh("perftap exit");
    assert_eq!(amds.finish().out, "5\n6\n");
}

#[test]
fn a_command_that_nobody_takes_is_said_and_withdrawn() {
    let lab = Lab::new();
    let (_, segment) = amd_session();
    let _job = lab.worker("");
    lab.start("");
    let ran = lab.fails(
        &format!("perftap stop --timeout 1s --forward-shm {segment}"),
        4,
        &["no agent took command 5", "ROCPROFILER_ENABLE_ROCSYS"],
    );
    assert!(ran.out.starts_with("Window 1") && !std::path::Path::new("/dev/shm").join(segment).exists());
}

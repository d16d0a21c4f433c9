//! Today's controller, with jobs that the first release has launched.

use perftap_tests::*;

/// Starts `tests/hosts/worker.c` with an agent of the first release.
fn old_worker(lab: &Lab, options: &str) -> Option<Job> {
    let old = first_release(Build::Quick)?;
    let mut job = lab.spawn(&format!("exec {old} run {options} -- {}", host("worker")));
    job.expect("ready");
    Some(job)
}

/// The version of the format is the ninth byte of a window file.
fn formats(lab: &Lab) -> Vec<u8> {
    lab.files("rec").iter().map(|file| std::fs::read(file).unwrap()[8]).collect()
}

#[test]
fn its_agent_takes_windows_and_exits_on_command() {
    for options in ["", "--outside"] {
        let lab = Lab::new();
        let Some(mut job) = old_worker(&lab, options) else { return };
        assert_eq!(lab.agents(), [(job.pid, "idle".into())]);

        lab.start("--label faults");
        assert_eq!(lab.agents(), [(job.pid, "measuring".into())]);
        assert_says(&lab.sh("perftap status").out, &["faults"]);
        job.have_done("touch 5000");
        let stopped = lab.stop();
        assert_near(stopped.count("page-faults"), 5000, 0.01);

        // With short stacks the ring holds the whole burst of samples, however late the agent gets a CPU.
        lab.start("--label sampled --sample-event faults -c 100 --stack-size 4K");
        job.have_done("touch 5000");
        assert_near(lab.stop().function("touch", "total"), 50, 0.05);
        assert_eq!(lab.window("record --json --for 10ms")["index"], 3);

        lab.sh("perftap exit");
        wait_until("the session has gone", || !lab.board().exists() && job.threads().len() == 1);
        job.have_done("touch 1");
        assert_eq!(job.finish(), Ran { status: 0, out: String::new(), err: String::new() });

        assert_eq!(formats(&lab), [1, 1, 1]);
        let windows = lab.report();
        windows.iter().for_each(Window::assert_complete);
        assert_eq!([&windows[0]["label"], &windows[1]["label"]], ["faults", "sampled"]);
        assert_eq!(windows[0].count("page-faults"), stopped.count("page-faults"));
        assert!(windows[0]["counters"]["rss"]["value"].is_null());
    }
}

#[test]
fn its_agent_follows_a_schedule_and_saves_its_flight_recorder() {
    let lab = Lab::new();
    let Some(mut job) = old_worker(&lab, "") else { return };
    lab.sh("perftap record --every 200ms --for 10ms --count 3 --label routine");
    let windows = lab.report();
    assert_eq!(Vec::from_iter(windows.iter().map(|window| &window["label"])), ["routine"; 3]);
    windows.iter().for_each(Window::assert_complete);

    lab.start("--last 10m");
    job.have_done("touch 5000");
    assert_near(lab.window("snapshot --json").count("page-faults"), 5000, 0.01);
}

#[test]
fn its_agent_shares_a_window_with_one_of_today() {
    let lab = Lab::new();
    let Some(old) = old_worker(&lab, "") else { return };
    let mut jobs = [old, lab.worker("")];
    wait_until("both agents have joined", || lab.agents().len() == 2);
    lab.start("");
    jobs[0].have_done("touch 5000");
    jobs[1].have_done("touch 3000");
    let window = lab.stop();
    window.assert_complete();
    assert_near(window.count("page-faults"), 8000, 0.01);
    assert_eq!(formats(&lab).iter().filter(|format| **format == 1).count(), 1);
    // The memory of one process would pass for that of both.
    assert!(window["counters"]["rss"]["value"].is_null());
    assert_says(window["counters"]["rss"]["why"].as_str().unwrap(), &["older perftap"]);
}

#[test]
fn a_report_says_why_it_has_no_lines_of_python() {
    let lab = Lab::new();
    let Some(old) = first_release(Build::Quick) else { return };
    let _job =
        lab.launch(&format!("exec {old} run -- /usr/bin/python3 -uc 'print(\"ready\")\nwhile True: pass'"));
    let summary = lab.sh("perftap record --for 0.5s").out;
    assert_says(&summary, &["Python's lines were not read", "older perftap"]);
}

#[test]
fn what_its_agent_cannot_do_is_refused_and_the_session_goes_on() {
    let lab = Lab::new();
    let Some(mut job) = old_worker(&lab, "") else { return };
    let is_older = format!("pid {} is of an older perftap", job.pid);
    for options in ["-e faults:D", "--sample-event faults:pp", "--after 1h -e '{cs}:W'"] {
        lab.fails(
            &format!("perftap start {options}"),
            1,
            &[&is_older, "cannot measure", "launch the job again"],
        );
    }
    lab.start("--last 10s");
    lab.fails("perftap start --after 1h --for 1s", 1, &[&is_older, "cannot run a flight recorder beside"]);
    lab.sh("perftap stop");
    assert!(lab.files("rec").is_empty());

    lab.start("");
    job.have_done("touch 5000");
    assert_near(lab.stop().count("page-faults"), 5000, 0.01);
}

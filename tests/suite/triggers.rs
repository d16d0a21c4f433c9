//! Windows that open themselves, the flight recorder, and time off the CPU.

use perftap_tests::*;
use serde_json::Value;

fn status(lab: &Lab) -> Value {
    lab.json("perftap status --json")
}

fn wait_for_window(lab: &Lab, number: u32) {
    wait_until("the window has come and gone", || {
        let status = status(lab);
        status["last_window"].as_u64() >= Some(number.into())
            && status["agents"][0]["state"] != "measuring"
            && status["window"].is_null()
    });
}

#[test]
fn an_armed_window_counts_only_from_its_start() {
    each_user(|lab| {
        let mut job = lab.worker("");
        lab.sh("perftap arm -e page-faults,context-switches");
        assert_eq!(lab.agents(), [(job.pid, "armed".into())]);
        job.have_all_done(&["touch 9000", "threads 4", "split 300", "nap 2000"]);
        assert_eq!(lab.json("perftap start --json --label go")["window"], 1);
        job.have_all_done(&["touch-threads 1000", "descend 1"]);
        let window = lab.stop();
        assert_near(window.count("page-faults"), 4000, 0.01);
        assert!(window.count("context-switches") < 2000 && window.count("user-time") < 450_000_000);
        assert!(window["label"] == "go" && window["counters"]["task-clock"].is_null());
        assert!(window.share_under("descend") > 0.9);

        assert_says(&lab.sh("perftap arm && perftap stop").err, &["is armed", "no longer armed"]);
        assert!(lab.window("record --for 10ms --json")["index"] == 2 && lab.report().len() == 2);
    });
}

#[test]
fn what_changes_while_a_job_is_armed_is_known_at_its_start() {
    each_user(|lab| {
        let mut job = lab.worker("");
        let plugin = compile("plugin.c", "cc -shared -fPIC", "");
        for (options, changes) in
            [("-F 0 -e page-faults", ["child", "write 3"]), ("", ["name armed", &format!("load {plugin}")])]
        {
            lab.sh(&format!("perftap arm {options}"));
            job.have_all_done(&changes);
            job.have_done("touch-everywhere 5000");
            lab.start("");
            job.have_all_done(&["write 2", if options.is_empty() { "call 200" } else { "nap 1" }]);
            let window = lab.stop();
            assert_near(window.count("write-bytes"), 2 << 20, 0.001);
            assert!(window.count("page-faults") < 500, "{}", window["counters"]);
            assert!(!options.is_empty() || window.share_under("entry") > 0.8, "{}", window["functions"]);
        }
        assert_eq!(lab.report()[1]["processes"][0]["threads"][0]["name"], "armed");
    });
}

#[test]
fn a_condition_on_blocked_time_needs_no_other_option() {
    let lab = Lab::new();
    let _job = lab.worker("");
    lab.window("record --json --when 'blocked-time > 0.5e9' --for 10ms").assert_complete();
}

#[test]
fn a_window_opens_at_its_time_with_no_controller() {
    let lab = Lab::new();
    let _job = lab.worker("");
    let at = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 3;
    lab.start(&format!("--at @{at} --for 0.2s --label later"));
    wait_for_window(&lab, 1);
    let window = lab.report().remove(0);
    assert!(
        window["label"] == "later"
            && window["start_unix_ns"].as_u64().unwrap() >= at * 1_000_000_000 - 1_000_000
    );
    assert!(status(&lab)["pending"].is_null());
    lab.window("record --after 0.1s --for 0.2s --json").assert_complete();
}

#[test]
fn what_is_pending_is_shown_and_stop_or_a_bare_5_cancels_it() {
    let lab = Lab::new();
    let job = lab.worker("--after 1h --for 5s");
    assert_eq!(lab.agents(), [(job.pid, "waiting".into())]);
    assert_says(&lab.sh("perftap status").out, &["pending a window of 5.00 s in 59m"]);
    assert_says(&lab.sh("perftap start --after 2h").err, &["was waiting already"]);
    lab.window("record --for 10ms --json").assert_complete();
    assert_eq!(lab.agents(), [(job.pid, "waiting".into())]);
    assert_says(&lab.sh("perftap stop").err, &["cancelled"]);
    assert_eq!(lab.agents(), [(job.pid, "idle".into())]);

    lab.sh(&format!("perftap start --when 'cpus > 99'; echo 5 > {}", lab.word().display()));
    lab.wait_for_state("idle");
}

#[test]
fn a_duty_cycle_keeps_only_its_own_latest_windows() {
    let lab = Lab::new();
    let _jobs = [lab.worker(""), lab.worker("")];
    lab.sh("perftap record --for 10ms --label mine");
    lab.start("--every 0.3s --for 0.1s --count 6 --keep 2 --label cycle");
    wait_for_window(&lab, 7);
    lab.wait_for_state("idle");
    assert_eq!(
        lab.sh(&format!("ls {}", lab.output().display())).out,
        "window-0001\nwindow-0006\nwindow-0007\n"
    );
}

#[test]
fn a_condition_fires_once_for_each_time_that_it_comes_true() {
    let lab = Lab::new();
    let mut job = lab.worker("--flush 20ms");
    lab.start("--when 'page-faults > 2000' --for 0.1s --count 2");
    job.have_done("nap 1000");
    assert!(status(&lab)["last_window"].is_null());
    for number in 1..=2 {
        wait_until("it has fired", || {
            job.have_all_done(&["nap 500", "touch 20000"]);
            status(&lab)["last_window"] == number
        });
        wait_for_window(&lab, number);
    }
    assert_says(lab.report()[1]["trigger"].as_str().unwrap(), &["page-faults > 2000", &job.pid.to_string()]);
    assert!(status(&lab)["pending"].is_null());
}

#[test]
fn an_idle_launcher_fires_no_condition_and_a_stalled_rank_does() {
    let condition = "--when 'cpus < 0.001 for 0.5s' --for 10ms";
    let step = "SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1";
    for (variables, at_launch) in [("", false), (step, false), (step, true)] {
        let lab = Lab::new();
        let rank = "sh -c 'echo $$; while :; do sleep 0.01; done'";
        let options = if at_launch { condition } else { "" };
        let launcher = staged("launcher.py");
        let mut job = lab.spawn(&format!(
            "{variables} exec perftap run {options} --flush 50ms -- python3 {launcher} 2 {rank}"
        ));
        let pids = [job.line(), job.line()];
        let ranks = || {
            Value::from_iter(
                status(&lab)["agents"].as_array().unwrap().iter().map(|agent| agent["rank"].clone()),
            )
        };
        wait_until("the launcher is no rank", || ranks() == serde_json::json!([null, 0, 1]));
        if !at_launch {
            lab.start(condition);
        }
        lab.sh("sleep 1");
        assert!(status(&lab)["last_window"].is_null());

        // A signal to the rank would stop its agent too, so the test stops a child that the rank waits for.
        wait_until("a rank has stalled", || {
            lab.try_to(&format!("kill -STOP $(cat /proc/{0}/task/{0}/children)", pids[1]));
            status(&lab)["last_window"] == 1
        });
        wait_for_window(&lab, 1);
        let window = lab.report().remove(0);
        assert_says(window["trigger"].as_str().unwrap(), &["in rank", &format!("(pid {})", pids[1])]);
        let of_launcher = window.list("processes").iter().find(|process| process["pid"] == job.pid);
        assert!(of_launcher.unwrap()["rank"].is_null() && window["ranks"]["measured"] == 2);
    }
}

#[test]
fn a_stall_in_one_process_saves_what_led_up_to_it_in_all() {
    let lab = Lab::new();
    let (mut stalling, mut other) = (lab.worker(""), lab.worker(""));
    other.have_done("spin 1");
    lab.start("--last 1m --when 'cpus < 0.01 for 2s' --count 5 --label stall");
    stalling.have_all_done(&["touch 7000", "descend 1"]);
    wait_for_window(&lab, 1);
    let window = until("both have saved", || {
        lab.report().pop().filter(|w| w.list("processes").len() == 2 && w["complete"] == true)
    });
    assert!(window.function("descend", "total") > 200 && window["label"] == "stall");
    assert_near(window.count("page-faults"), 7000, 0.01);
    assert!(window["duration_ns"].as_u64().unwrap() >= 2_000_000_000);
    // The same stall does not fire again.
    stalling.have_done("nap 0");
    assert_eq!(lab.window("snapshot --json")["index"], 2);
}

#[test]
fn the_flight_recorder_keeps_only_the_latest_stretch() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("-- {}", linked_host("regions.c")));
    lab.fails("perftap snapshot", 1, &["no flight recorder is running"]);
    lab.start("--last 3s --keep 1");
    lab.fails("perftap start", 1, &["perftap snapshot"]);
    job.have_all_done(&["begin all", "nest", "split 300"]);
    assert!(!lab.output().exists());
    wait_until("that has dropped out", || lab.window("snapshot --json").region_paths() == ["all"]);
    job.have_all_done(&["steps 40", "split 200"]);
    let window = lab.window("snapshot --json --label now");
    window.assert_complete();
    assert_near(window.count("page-faults"), 4100, 0.05);
    assert!(window["duration_ns"].as_u64().unwrap() >= 3_000_000_000 && window.region("all")["calls"] == 1);
    let solve = lab.window("report --json --region solve");
    assert!(solve.function("heavy", "self") > 20 && solve.function("light", "self") == 0);
    assert_eq!(lab.report(), [window]);
}

#[test]
fn a_window_opens_exactly_at_the_nth_entry_of_a_region() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("--at-region step:100 -- {}", linked_host("regions.c")));
    job.have_all_done(&["nest", "steps 99"]);
    assert_eq!(lab.agents(), [(job.pid, "waiting".into())]);
    job.have_done("steps 3");
    let window = lab.stop();
    assert_eq!(window.region("step")["calls"], 3);
    assert_eq!(window.region("step")["counters"]["page-faults"]["value"], 5 + 10 + 15);
}

#[test]
fn each_threads_time_is_running_blocked_or_waiting() {
    each_user(|lab| {
        let mut job = lab.run(&format!("-- taskset -c 0 {}", host("worker")));
        job.have_all_done(&["threads 1", "spin 1"]);
        lab.start("--off-cpu");
        job.have_all_done(&["spin 1", "nap 300", "sleep 500", "split 300"]);
        let window = lab.stop();
        let duration = window["duration_ns"].as_u64().unwrap();
        let threads = window["processes"][0]["threads"].as_array().unwrap();
        let time = |thread: usize, name: &str| threads[thread]["counters"][name]["value"].as_u64().unwrap();
        let thread_of = |position: usize| {
            let mut tids = job.threads();
            tids.retain(|tid| threads.iter().any(|thread| thread["tid"] == *tid));
            threads.iter().position(|thread| thread["tid"] == tids[position]).unwrap()
        };
        let [main, sleeper, spinner, newborn] = [0, 1, 2, 3].map(thread_of);
        assert_eq!([time(sleeper, "blocked-time"), time(sleeper, "cpu-wait-time")], [duration, 0]);
        assert_near(
            time(spinner, "cpu-wait-time") + time(spinner, "task-clock") + time(spinner, "blocked-time"),
            duration,
            0.1,
        );
        // Three threads share one CPU while the main thread works for 300 ms.
        assert!([main, spinner, newborn].iter().all(|thread| time(*thread, "cpu-wait-time") > 300_000_000));
        assert!(time(newborn, "blocked-time") < duration / 10 && time(main, "blocked-time") > 520_000_000);

        let naps = window.list("blocked_in").iter().find(|function| function["name"] == "usleep");
        // An ordinary user's rounds are certain to meet the long wait, but may miss all the short ones.
        let times = if lab.uid == 0 { 251..=301 } else { 1..=301 };
        assert!(times.contains(&naps.unwrap()["times"].as_u64().unwrap()), "{naps:?}");
        assert_says(&lab.sh("perftap report").out, &["Off the CPU", "Longest blocked", "obey > usleep"]);
    });
}

#[test]
fn a_bad_time_or_condition_is_refused_with_its_cause() {
    let lab = Lab::new();
    let _job = lab.worker("");
    for (options, why) in [
        ("--after soon", "not a time"),
        ("--at 25:61", "not a time"),
        ("--at '2001-01-01 00:00'", "has passed"),
        ("--every 1s --for 2s", "shorter than --every"),
        ("--count 3", "fires again"),
        ("--keep 3", "several windows"),
        ("--when cpus", "needs one of"),
        ("--when 'cpsu < 1'", "unknown event"),
        ("--at-region step:0", "count from 1"),
        ("--last 1s --for 1s", "cannot be used with"),
        ("--off-cpu -a", "cannot be used with"),
    ] {
        lab.fails(&format!("perftap start {options}"), 2, &[why]);
    }
    lab.fails(
        "perftap start --when 'page-faults:k > 1'",
        1,
        &["the condition needs page-faults:k", "paranoid"],
    );
    assert!(lab.agents()[0].1 == "idle" && !lab.output().exists());
}

/// A session that the library has begun has no monitor, even on a node with a GPU.
#[test]
fn a_condition_on_gpus_says_if_their_figures_are_not_read() {
    let lab = Lab::new();
    let mut job = lab.spawn(&format!("LD_PRELOAD=$(perftap lib-path) exec {}", host("worker")));
    job.expect("ready");
    lab.fails("perftap start --when 'gpus-busy < 0.2'", 1, &["reads no GPU's figures", "perftap doctor"]);
}

#[test]
fn a_schedule_and_the_flight_recorder_run_together_in_either_order() {
    let options = ["--at-region step:11 --for 30m --count 0 --keep 100 -l routine", "--last 10m -l kept"];
    for order in [[0, 1], [1, 0]] {
        let lab = Lab::new();
        let mut job = lab.run(&format!("-- {}", linked_host("regions.c")));
        for index in order {
            let started = lab.json(&format!("perftap start {} --json", options[index]));
            assert_eq!(started["pending"]["label"], ["routine", "kept"][index]);
        }
        assert_says(&lab.sh("perftap start --last 5s").err, &["was waiting already", "in memory"]);
        job.have_done("steps 40");
        let shown = status(&lab);
        assert!(shown["pending"]["label"] == "routine" && shown["flight_recorder"]["label"] == "kept");
        assert_says(&lab.sh("perftap status").out, &["measuring window 1", "keeping 100", "in memory"]);

        let snapshot = lab.window("snapshot --json");
        snapshot.assert_complete();
        assert!(snapshot["index"] == 2 && snapshot["label"] == "kept");
        assert_eq!(snapshot.region("step")["calls"], 40);
        job.have_done("steps 5");
        let stopped = lab.sh("perftap stop --json");
        assert_eq!(stopped.err.matches("cancelled").count(), 2);
        let window = lab.report().remove(0);
        window.assert_complete();
        assert!(window["label"] == "routine" && window.region("step")["calls"] == 35);
        assert!(status(&lab)["pending"].is_null() && status(&lab)["flight_recorder"].is_null());
    }
}

#[test]
fn a_flight_recorder_can_be_started_at_any_moment_of_a_duty_cycle() {
    let lab = Lab::new();
    let _job = lab.worker("--every 0.2s --for 0.15s --keep 3 -l cycle");
    lab.wait_for_state("measuring");
    lab.start("--last 10m -l kept");
    let fired = || status(&lab)["pending"]["fired"].as_u64().unwrap();
    let fired_before = fired();
    wait_until("three more windows have closed", || fired() > fired_before + 3);
    let snapshot = lab.window("snapshot --json");
    snapshot.assert_complete();
    // Each window is a part of the snapshot, and so is the time after it.
    assert!(snapshot.list("series").len() >= 6);
    lab.sh("perftap stop");
    let labels: Vec<Value> = lab.report().iter().map(|window| window["label"].clone()).collect();
    assert_eq!((labels.len(), labels.iter().filter(|label| *label == "cycle").count()), (4, 3));
}

/// Opens a window that only the returned command can close, by an interrupt.
fn open_beside_recorder(lab: &Lab, options: &str) -> Job {
    let record = lab.spawn(&format!("exec perftap record --for 1h --json {options}"));
    lab.wait_for_state("measuring");
    record
}

fn close(mut record: Job) -> Window {
    signal(record.pid, nix::sys::signal::Signal::SIGINT);
    Window::all(&serde_json::from_str(&record.finish().out).unwrap()).remove(0)
}

#[test]
fn a_snapshot_adds_up_what_came_before_during_and_after_a_window() {
    each_user(|lab| {
        let mut job = lab.worker("--last 10m -F 500 --off-cpu");
        job.have_all_done(&["touch 1000", "split 300"]);
        let record = open_beside_recorder(lab, "-F 1000 -e task-clock,page-faults,minor-faults");
        job.have_all_done(&["touch 2000", "descend 1"]);
        assert_near(lab.window("snapshot --json").count("page-faults"), 3000, 0.03);
        let window = close(record);
        assert_near(window.count("minor-faults"), 2000, 0.03);
        job.have_done("touch 4000");

        let snapshot = lab.window("snapshot --json");
        snapshot.assert_complete();
        assert_near(snapshot.count("page-faults"), 7000, 0.03);
        assert_eq!(snapshot.function("descend", "total"), window.function("descend", "total"));
        // Each of the two has had 300 ms, at different rates.
        assert_near((100.0 * snapshot.share_under("descend")) as u64, 50, 0.25);
        assert!(snapshot.count("blocked-time") > 0 && snapshot.list("processes").len() == 1);
        for partial in ["minor-faults", "context-switches"] {
            assert!(snapshot["counters"][partial]["value"].is_null(), "{partial}");
        }
        assert_says(
            &snapshot.warnings(),
            &["each time that a window began or ended", "do not both count it"],
        );
    });
}

#[test]
fn the_recorders_trigger_fires_during_a_window_that_does_not_count_its_event() {
    let lab = Lab::new();
    let mut job = lab.worker("--flush 20ms --last 10m --when 'page-faults > 20000'");
    let record = open_beside_recorder(&lab, "-e task-clock");
    wait_until("it has fired", || {
        job.have_done("touch 20000");
        status(&lab)["last_window"] == 2
    });
    close(record).assert_complete();
    let snapshot = lab.report().remove(1);
    assert_says(snapshot["trigger"].as_str().unwrap(), &["page-faults > 20000"]);
    assert_eq!(lab.agents(), [(job.pid, "waiting".into())]);
}

#[test]
fn a_recorded_schedule_keeps_its_own_windows_and_leaves_the_recorder_running() {
    let lab = Lab::new();
    let mut jobs = [lab.worker("--last 10m --keep 1"), lab.worker("")];
    jobs[0].have_done("touch 5000");
    lab.sh("perftap snapshot && perftap record --every 0.2s --for 0.1s --count 4 --keep 2");
    let numbers = || Value::from_iter(lab.report().iter().map(|window| window["index"].clone()));
    assert_eq!(numbers(), serde_json::json!([1, 4, 5]));
    let snapshot = lab.window("snapshot --json");
    assert_near(snapshot.count("page-faults"), 5000, 0.05);
    assert_eq!((numbers(), snapshot.list("processes").len()), (serde_json::json!([4, 5, 6]), 2));

    lab.fails("perftap start --every 1h --for 1s -F 0", 1, &["must sample alike", "-F 0"]);
    lab.fails("perftap record --for 1s --sample-event page-faults", 1, &["--sample-event"]);
    assert_eq!(status(&lab)["pending"], status(&lab)["flight_recorder"]);
}

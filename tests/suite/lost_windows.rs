//! No window is lost, whatever fails around it.

use std::fs;
use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;
use perftap_tests::*;
use serde_json::Value;

fn status(lab: &Lab) -> Value {
    lab.json("perftap status --json")
}

/// Returns once a schedule has fired that many times more.
fn wait_for_firings(lab: &Lab, firings: u64) {
    let fired = || status(lab)["pending"]["fired"].as_u64().unwrap();
    let goal = fired() + firings;
    wait_until("the schedule has fired", || fired() >= goal);
}

/// Returns the numbers of the complete windows that have `label`.
fn whole(lab: &Lab, label: &str) -> Vec<u64> {
    // A window may be removed while the report reads it.
    let report =
        until("the report is read", || serde_json::from_str(&lab.try_to("perftap report --json").out).ok());
    let mut windows = Window::all(&report);
    windows.retain(|window| window["label"] == label && window["complete"] == true);
    windows.iter().map(|window| window["index"].as_u64().unwrap()).collect()
}

#[test]
fn firings_that_are_refused_their_cpu_remove_nothing() {
    if !have_root() {
        return;
    }
    let _turn = crate::per_cpu::take_turn();
    for agents in [1, 2] {
        let (lab, rival) = (Lab::of(0), Lab::of(0));
        let _jobs: Vec<Job> = (0..agents).map(|_| lab.worker("")).chain([rival.worker("")]).collect();
        lab.start("-C 0 -F 0 --every 250ms --for 10ms --keep 2 --label cycle");
        wait_until("two windows are whole", || whole(&lab, "cycle").len() >= 2);
        wait_until("the rival has the CPU", || rival.try_to("perftap start -C 0 -F 0").status == 0);
        wait_for_firings(&lab, 1);
        let good = whole(&lab, "cycle");
        assert_eq!(good.len(), 2);
        wait_until("there is a window by hand", || {
            lab.try_to("perftap record --for 1ms --label mine").status == 0
        });
        wait_for_firings(&lab, 4);
        assert_eq!((whole(&lab, "cycle"), whole(&lab, "mine").len()), (good.clone(), 1));

        rival.sh("perftap stop");
        wait_until("new windows have replaced the old", || whole(&lab, "cycle")[0] > good[1]);
        lab.sh("perftap stop");
        assert_eq!((whole(&lab, "cycle").len(), whole(&lab, "mine").len()), (2, 1));
        assert_eq!(lab.sh(&format!("ls {} | wc -l", lab.output().display())).out, "3\n");
    }
}

#[test]
fn windows_and_snapshots_that_find_the_disk_full_remove_nothing() {
    for options in ["--every 200ms --for 10ms", "--last 1s --every 200ms"] {
        let mut lab = Lab::new();
        let launch = "mount -t tmpfs -o size=1m none disk && exec perftap run -F 0 -o disk/out --";
        let job = lab.launch(&format!("mkdir disk; exec unshare -Urm sh -c '{launch} {}'", host("worker")));
        let enter = format!("nsenter -t {} -U -m -w --preserve-credentials", job.pid);
        let become_user = format!("setpriv --reuid {0} --regid {0} --keep-groups", lab.uid);
        let is_root = nix::unistd::geteuid().is_root();
        lab.entry =
            become_user.split(' ').filter(|_| is_root).chain(enter.split(' ')).map(String::from).collect();

        lab.start(&format!("{options} --keep 2 --label cycle"));
        wait_until("two windows are whole", || whole(&lab, "cycle").len() >= 2);
        // A window that was being written may yet replace an old one, and so free some space.
        for _ in 0..2 {
            lab.try_to("cat /dev/zero >> disk/filler");
            wait_for_firings(&lab, 2);
        }
        let good = whole(&lab, "cycle");
        assert_eq!(good.len(), 2, "{options}");
        lab.try_to("perftap snapshot");
        wait_for_firings(&lab, 3);
        assert_eq!(whole(&lab, "cycle"), good, "{options}");

        lab.sh("rm disk/filler");
        wait_until("new windows have replaced the old", || whole(&lab, "cycle")[0] > good[1]);
        lab.sh("perftap stop; perftap exit");
        assert_eq!(lab.sh("ls disk/out | wc -l").out, "2\n", "{options}");
    }
}

#[test]
fn a_snapshot_that_lacks_an_agent_replaces_none() {
    let lab = Lab::new();
    let jobs = [lab.worker("-F 0"), lab.worker("-F 0")];
    lab.sh("perftap start --last 1s --keep 1 --label cycle; perftap snapshot");
    // The agent that is not stopped must answer within this timeout, even on a crowded machine.
    jobs[1].while_suspended(|| drop(lab.fails("perftap snapshot --timeout 2s", 4, &["lacks some agents"])));
    assert_eq!(whole(&lab, "cycle").first(), Some(&1));
    lab.sh("perftap snapshot");
    assert_eq!(lab.sh(&format!("ls {}", lab.output().display())).out, "window-0003\n");
}

/// Suspends the job from the moment when its agent is armed and no longer reads commands, and stops the
/// pending window. On a crowded machine that may come too early or too late, which does no harm.
fn cancel_at_the_last_moment(lab: &Lab, job: &Job) {
    let due = SystemTime::now() + Duration::from_millis(300);
    let seconds = due.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64();
    lab.try_to(&format!("perftap start --at @{seconds:.3} --label cancelled"));
    let mut stop = lab.spawn("read go; exec perftap stop --timeout 1ms");
    let moment = due - Duration::from_millis(12);
    std::thread::sleep(moment.duration_since(SystemTime::now()).unwrap_or_default());
    signal(job.pid, Signal::SIGSTOP);
    stop.tell("go");
    stop.finish();
}

#[test]
fn a_window_that_is_cancelled_at_the_last_moment_shares_its_number_with_none() {
    each_user(|lab| {
        let job = lab.worker("-F 0 -o out");
        for _ in 0..3 {
            cancel_at_the_last_moment(lab, &job);
            let mut mine = lab.spawn("exec perftap record --for 50ms --label mine --json --timeout 1m");
            wait_until("the next window is ordered", || status(lab)["window"]["label"] == "mine");
            signal(job.pid, Signal::SIGCONT);
            let window = mine.finish().windows().remove(0);
            assert_eq!(window["label"], "mine");
            let number = window["index"].as_u64().unwrap();
            assert_eq!(lab.sh(&format!("ls out/window-{number:04}/*.rec | wc -l")).out, "1\n");
        }
    });
}

#[test]
fn a_window_that_is_stopped_before_its_instant_is_no_error_and_leaves_nothing() {
    let lab = Lab::new();
    let job = lab.worker("-F 0");
    // A schedule's window is ordered 100 ms ahead, so nearly every stop meets one.
    wait_until("a stop has met such a window", || {
        lab.start("--every 100ms --for 1ms");
        lab.sh("perftap stop").err.contains("no longer armed")
    });
    lab.window("record --for 1ms --json").assert_complete();
    assert!(lab.report().iter().all(|window| window["complete"] == true));
    assert_eq!(lab.sh("ls perftap-test-* | wc -l").out, format!("{}\n", lab.report().len()));
    assert_eq!(lab.agents(), [(job.pid, "idle".into())]);
}

#[test]
fn runs_that_share_a_directory_never_take_each_others_numbers() {
    let (lab, mut other) = (Lab::new(), Lab::new());
    other.session += "-other";
    let output = format!("-F 0 -o {}", lab.path("out").display());
    let (stopped, _other_job) = (lab.worker(&output), other.worker(&output));
    assert_eq!(other.window("record --for 1ms --json")["index"], 1);

    // Windows 2 and 3 are removed to make room for 4.
    lab.sh("perftap record --every 50ms --for 1ms --count 3 --keep 1");
    let kept = status(&lab)["last_window"].as_u64().unwrap();
    assert_eq!(other.window("record --for 1ms --json")["index"], kept + 1);

    // An agent that is stopped may have read the order, and write under its number at any time.
    stopped.while_suspended(|| drop(lab.fails("perftap start --timeout 0.1s", 4, &["no window was opened"])));
    assert_eq!(other.window("record --for 1ms --json")["index"], kept + 3);

    // An armed window keeps its number when one of the session's processes ends.
    let mut leaver = lab.worker(&output);
    lab.sh("perftap arm");
    leaver.finish();
    assert_eq!(other.window("record --for 1ms --json")["index"], kept + 5);
    assert_eq!(lab.window("record --for 1ms --json")["index"], kept + 4);
}

#[test]
fn an_exit_that_is_older_than_the_job_is_not_for_it() {
    each_user(|lab| {
        let word = lab.word().display().to_string();
        for (umask, launcher) in [
            ("22", "perftap run --"),
            ("2", "perftap run --"),
            ("22", "perftap run --outside --"),
            ("22", "env LD_PRELOAD=$library"),
        ] {
            let store = format!("{} send {} 6 0", host("amdsys"), word.trim_start_matches("/dev/shm/"));
            let line = format!(
                "library=$(perftap lib-path); umask {umask}; {store}; {launcher} {}; true",
                host("worker")
            );
            let mut job = lab.launch(&line);
            lab.sh(&format!("echo 4 > {word}"));
            lab.wait_for_state("measuring");
            job.have_done("touch 5000");
            assert_says(&lab.sh("perftap status").out, &["ignored"]);
            lab.sh(&store);
            wait_until("its own exit is obeyed", || !lab.board().exists());
            assert_near(lab.report().last().unwrap().count("page-faults"), 5000, 0.02);
            job.finish();
        }
    });
}

#[test]
fn an_exit_that_was_typed_before_a_slow_launch_is_not_for_it() {
    let lab = Lab::new();
    lab.sh(&format!("umask 22; echo 6 > {}", lab.word().display()));
    lab.sh("sleep 0.05; exec perftap run --start -- true");
    lab.report()[0].assert_complete();
}

#[test]
fn an_older_start_and_a_newer_exit_are_for_the_job() {
    let lab = Lab::new();
    let word = lab.word().display().to_string();
    lab.sh(&format!("umask 22; echo 4 > {word}; touch -d yesterday {word}"));
    lab.sh("perftap run -- true");
    lab.report()[0].assert_complete();

    // The job's process is there before it becomes `perftap run`.
    let mut job = lab.spawn(&format!("echo launched; read go; exec perftap run -- {}", host("worker")));
    job.expect("launched");
    let two_ticks_later = SystemTime::now() + Duration::from_millis(20);
    wait_until("the exit is plainly newer", || {
        lab.sh(&format!("umask 22; echo 6 > {word}"));
        fs::metadata(&word).unwrap().modified().unwrap() > two_ticks_later
    });
    assert_eq!(job.ask("go"), "ready");
    lab.fails("perftap start", 3, &["has ended with `perftap exit`"]);
}

#[test]
fn an_exit_that_is_older_than_attach_is_not_for_it() {
    let lab = Lab::new();
    let mut job = lab.launch(&format!("exec {}", host("worker")));
    job.have_done("nap 300");
    lab.sh(&format!("umask 22; echo 6 > {}; perftap attach {}", lab.word().display(), job.pid));
    lab.window("record --for 1ms --json").assert_complete();
}

/// Prefixes that run a command in a time namespace, for a user who needs no privilege for it.
fn time_namespaces(lab: &Lab) -> Vec<String> {
    let user = if lab.uid == 0 { "" } else { "--map-current-user --keep-caps" };
    let offsets = ["--monotonic 86400", "--boottime 86400", "--monotonic -5 --boottime -5"];
    let prefixes = offsets.map(|offsets| format!("unshare {user} --time {offsets} --fork"));
    let works = have(lab.try_to(&format!("{} true", prefixes[0])).status == 0, "time namespaces");
    prefixes.into_iter().filter(|_| works).collect()
}

#[track_caller]
fn assert_has_the_work(window: &Window, context: &str) {
    window.assert_complete();
    assert!(window.function("split", "total") > 60, "{context}: {} samples", window.samples());
    assert!(window["duration_ns"].as_u64().unwrap() < 600_000_000_000, "{context}");
}

#[test]
fn record_in_a_time_namespace_has_its_samples_and_switches() {
    each_user(|lab| {
        for unshare in time_namespaces(lab) {
            let job = format!("sh -c 'exec {} > /dev/null'", host("worker"));
            let line = format!("printf 'split 100\\nnap 50\\n' | {unshare} perftap record --json -- {job}");
            let window = Window::all(&lab.json(&line)).remove(0);
            assert_has_the_work(&window, &unshare);
            assert!(window.count("context-switches") >= 25, "{unshare}");
        }
    });
}

#[test]
fn job_agent_and_controller_may_each_be_in_a_time_namespace_of_its_own() {
    each_user(|lab| {
        let Some(unshare) = time_namespaces(lab).pop() else { return };
        let ahead = unshare.replace("-5", "86400");
        let program = linked_host("regions.c");
        for (launch, controller) in [
            (format!("{ahead} perftap run --"), ""),
            (format!("{unshare} perftap run --outside --"), &*ahead),
            (format!("perftap run --outside -- {ahead}"), &*unshare),
            (format!("perftap run -- {ahead}"), ""),
        ] {
            let mut job = lab.launch(&format!("exec {launch} {program}"));
            let perftap = |arguments: &str| lab.json(&format!("{controller} perftap {arguments} --json"));
            assert!(perftap("status")["agents"][0]["command"].is_string(), "{launch}");
            let timed = Window::all(&perftap("record --for 0.1s")).remove(0);
            assert!(timed["duration_ns"].as_u64().unwrap() >= 100_000_000, "{launch}");

            perftap("start");
            job.have_all_done(&["begin all", "split 100"]);
            let window = Window::all(&perftap("stop")).remove(0);
            assert_has_the_work(&window, &launch);
            let inside =
                Window::all(&perftap(&format!("report -w {} --region all", window["index"]))).remove(0);
            assert!(inside.function("split", "total") > 60, "{launch}");
            assert_eq!(job.finish().status, 0);
            wait_until("the session has ended", || !lab.board().exists());
        }
    });
}

//! The stacks of `--off-cpu`, and `--wall`.

use std::ops::RangeInclusive;

use perftap_tests::*;

use super::{DEBIAN_PYTHON, rows_of, start_postgres, stuck_python};

fn blocked_ns(window: &Window, name: &str) -> u64 {
    let function = window.list("blocked_in").iter().find(|function| function["name"] == name);
    function.map_or(0, |function| function["blocked_ns"].as_u64().unwrap())
}

/// Sums the weights of folded stacks that have `part`.
fn folded_weight(lab: &Lab, options: &str, part: &str) -> u64 {
    let folded = lab.sh(&format!("perftap export --format folded {options}")).out;
    let lines = folded.lines().filter(|line| line.contains(part));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum()
}

/// Returns the blocked time that the job's latest long naps can have in a window. On a crowded machine they take
/// longer than was asked for, and the agent may miss one of them.
fn long_naps_ns(job: &mut Job, asked_ns: u64) -> RangeInclusive<u64> {
    let taken_ns: u64 = job.ask("napped").parse().unwrap();
    job.expect("done");
    // In wall time, a sample that falls in a nap counts for its whole period.
    asked_ns * 7 / 10..=taken_ns * 21 / 20
}

#[test]
fn waits_that_outlast_a_window_have_their_stacks_and_all_add_up() {
    each_user(|lab| {
        let mut job = lab.run(&format!("-- {}", host("stuck")));
        job.have_all_done(&["deadlock", "pool 30"]);
        Dump::once_it_says(lab, "", &["deadlock"]);
        wait_until_blocked(job.pid, 34);
        lab.start("--off-cpu");
        job.have_done("naps 4 40000");
        let window = lab.stop();
        let duration_ns = window["duration_ns"].as_u64().unwrap();
        assert_eq!(
            [blocked_ns(&window, "audit"), blocked_ns(&window, "take_task")],
            [duration_ns, 30 * duration_ns]
        );
        let (napped_ns, expected_ns) = (blocked_ns(&window, "long_nap"), long_naps_ns(&mut job, 480_000_000));
        assert!(expected_ns.contains(&napped_ns), "{napped_ns} is not in {expected_ns:?}");
        assert_eq!(folded_weight(lab, "--off-cpu", ""), window.count("blocked-time"));
        assert_eq!(
            window["blocked_without_stack_ns"],
            folded_weight(lab, "--off-cpu", "[blocked, no stack]")
        );

        let summary = lab.sh("perftap report").out;
        assert_says(&summary, &["mostly off the CPU", "report --wall"]);
        let rows = rows_of(&summary, "Longest blocked");
        let position = |part: &str| rows.iter().position(|row| row.contains(part)).unwrap_or(usize::MAX);
        let order = ["long_nap > usleep", "audit", "take_task"].map(position);
        assert!(order[0] < order[1] && order[1] < order[2], "{summary}");
    });
}

#[test]
fn short_waits_are_divided_in_proportion() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("-- {}", host("stuck")));
    lab.start("--off-cpu");
    until("enough waits have been met", || {
        job.have_done("naps 200 1000");
        let window = lab.window("report --json");
        let naps = window.list("blocked_in").iter().find(|function| function["name"] == "usleep")?;
        (naps["times"].as_u64()? >= 300).then_some(())
    });
    let window = lab.stop();
    let [long_ns, short_ns] = ["long_nap", "short_nap"].map(|name| blocked_ns(&window, name));
    assert_near(long_ns, (long_ns + short_ns) * 3 / 4, 0.2);
    assert_says(&window.warnings(), &["waits of under 20 ms were sampled"]);
}

#[test]
fn waits_that_are_over_before_the_agent_learns_of_them_get_stacks_too() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("-- {}", host("stuck")));
    lab.start("--off-cpu -F 0");
    wait_until("the waits have been met", || {
        job.have_done("naps 1000 10");
        let window = lab.window("report --json");
        let naps = window.list("blocked_in").iter().find(|function| function["name"] == "usleep");
        naps.is_some_and(|naps| naps["times"].as_u64() >= Some(20))
    });
    let window = lab.stop();
    assert_eq!(folded_weight(&lab, "--off-cpu", ""), window.count("blocked-time"));
}

#[test]
fn wall_time_is_in_reports_diffs_and_exports() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("-- {}", host("stuck")));
    job.have_done("pool 5");
    assert_says(&lab.sh("perftap record --for 50ms").out, &["mostly blocked", "--off-cpu"]);
    lab.fails("perftap report --wall", 1, &["start the window with --off-cpu"]);
    lab.window_over(&mut job, "--off-cpu", &["naps 5 25000"]);
    let expected_ns = long_naps_ns(&mut job, 375_000_000);
    lab.window_over(&mut job, "--off-cpu", &["naps 2 25000", "relay 20000"]);
    let wall = lab.window("report -w 2 --wall --json");
    assert_near(wall["wall"]["time_ns"].as_u64().unwrap(), wall["duration_ns"].as_u64().unwrap(), 0.05);
    assert_near(wall["wall"]["idle_ns"].as_u64().unwrap(), 5 * wall["duration_ns"].as_u64().unwrap(), 0.05);
    let rows = rows_of(&lab.sh("perftap report -w 2 --wall").out, "Wall time").join(" ");
    assert_says(&rows, &["blocked stuck long_nap > usleep"]);
    assert_says(&lab.sh("perftap report -w 2 --wall -f usleep").out, &["long_nap", "short_nap"]);
    assert_says(&lab.sh("perftap diff 2 3 --wall").out, &["pass_on"]);
    let napped_ns = folded_weight(&lab, "-w 2 --wall", "long_nap");
    assert!(expected_ns.contains(&napped_ns), "{napped_ns} is not in {expected_ns:?}");
    assert!(folded_weight(&lab, "-w 3 --wall", ";pass_on ") > 0);
    lab.fails("perftap export --wall --format firefox", 2, &["--wall"]);
}

/// Returns the first row of a default window's wall time.
fn top_of_wall_time(lab: &Lab) -> String {
    lab.sh("perftap record --off-cpu --for 1.5s");
    let summary = lab.sh("perftap report --wall").out;
    println!("{summary}");
    rows_of(&summary, "Wall time")[0].into()
}

#[test]
fn a_sleep_that_blocks_an_event_loop_is_at_the_top_of_the_wall_time() {
    each_user(|lab| {
        let _job = lab.run(&format!("-- {}", stuck_python(DEBIAN_PYTHON, "event_loop")));
        assert_says(&top_of_wall_time(lab), &["blocked", &place_of("stuck.py", "blocks the loop")]);
        let options = "--wall --frames script";
        assert_eq!(
            folded_weight(lab, options, "[waiting for a CPU]"),
            folded_weight(lab, "--wall", "[waiting for a CPU]")
        );
    });
}

#[test]
fn a_training_loop_that_waits_for_its_loader_is_at_the_top_of_the_wall_time() {
    let Some(python) = conda_python("torch") else { return };
    let lab = Lab::new();
    let _job = lab.run_with("OMP_NUM_THREADS=1", &format!("-- {}", stuck_python(&python, "loader")));
    assert_says(&top_of_wall_time(&lab), &["blocked", &place_of("stuck.py", "waits for data")]);
}

#[test]
fn python_threads_have_the_time_that_they_waited_for_the_gil() {
    let lab = Lab::new();
    let _job = lab.run(&format!("-- {}", stuck_python(DEBIAN_PYTHON, "contention")));
    let window = lab.window("record --off-cpu --for 2s --json");
    for thread in window["processes"][0]["threads"].as_array().unwrap() {
        let [gil_ns, blocked_ns] =
            ["gil-wait-time", "blocked-time"].map(|name| thread["counters"][name]["value"].as_u64().unwrap());
        // The main thread reads its input, and the others block on nothing but the GIL.
        let share = gil_ns as f64 / blocked_ns as f64;
        assert!(
            if thread["tid"] == window["processes"][0]["pid"] { share < 0.1 } else { share > 0.6 },
            "{thread}"
        );
    }
    assert_says(&lab.sh("perftap report").out, &["blocked on the GIL"]);
}

#[test]
fn a_postgresql_backend_that_waits_for_a_table_lock_is_told_from_an_idle_one() {
    let lab = Lab::new();
    let Some((server, client)) = start_postgres(&lab) else { return };
    let mut holder = lab.spawn(&format!("exec {client}"));
    assert_eq!(holder.ask("begin; lock table t; select 'locked';"), "locked");
    let _waiter = lab.spawn(&format!("exec {client} -c 'select from t'"));
    wait_until("a backend waits for the lock", || lab.sh("perftap dump").out.contains("LockAcquire"));
    let text = lab.sh("perftap dump").out;
    let summary = lab.sh("perftap record --off-cpu --for 0.5s").out;
    signal(server.pid, nix::sys::signal::Signal::SIGQUIT);
    println!("{text}\n{summary}");
    assert_says(text.lines().next().unwrap(), &["epoll_wait < WaitEventSetWait < … < LockAcquire"]);
    let rows = rows_of(&summary, "Longest blocked");
    let of_lock = rows.iter().find(|row| row.contains("ProcSleep") || row.contains("Lock")).unwrap();
    assert_eq!(of_lock.split_whitespace().nth(2), Some("1"), "{summary}");
}

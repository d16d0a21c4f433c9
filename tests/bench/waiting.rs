//! Measures how long dumps take, and what `--off-cpu` costs a job.

use perftap_tests::*;

use crate::figures::{median_with_confidence, milliseconds, ratios, spread};
use crate::synthetic::{ODD_RANK, synthesize};

const DUMP_ROUNDS: usize = 7;
const COST_ROUNDS: usize = 15;
const RANKS: usize = 256;

fn time_line(lab: &Lab, line: &str) -> f64 {
    milliseconds(|| drop(lab.sh(&format!("exec {line}"))))
}

fn time_dumps(lab: &Lab, pid: u32) -> String {
    spread((0..DUMP_ROUNDS).map(|_| time_line(lab, &format!("perftap dump {pid}"))), 0)
}

pub fn dump() {
    let lab = Lab::new();
    let mut job = lab.spawn(&format!("exec {}", host("stuck")));
    job.expect("ready");
    job.have_done("pool 999");
    wait_until_blocked(job.pid, 1000);
    println!("  1,000 threads: {} ms", time_dumps(&lab, job.pid));
    drop(job);

    for (what, command) in [("are blocked", "deadlock"), ("each have a spinning thread", "spin")] {
        // Spinning threads have the lowest priority, since on a real node each has a CPU of its own.
        let rank = format!(
            "(echo 'pool 3\n{command}'; exec sleep 600) | PMI_RANK=$rank nice -n 19 {}",
            host("stuck")
        );
        let mut job = lab.spawn(&format!("for rank in $(seq 0 {}); do {rank} & done; wait", RANKS - 1));
        for _ in 0..3 * RANKS {
            job.line();
        }
        println!("  {RANKS} ranks that {what}: {} ms", time_dumps(&lab, job.pid));
        let dump = Dump::of(&lab, job.pid);
        let unread = dump.threads().iter().filter(|thread| thread["stack"][0].is_null()).count();
        println!("    {unread} of {} threads have no stack", dump.threads().len());
    }

    let conda = ["pythons/3.9", "pythons/3.13"].into_iter().filter_map(conda_python);
    for python in ["/usr/bin/python3".into()].into_iter().chain(conda) {
        let mut job = lab.spawn(&format!("exec {python} -B {} kinds", staged("stuck.py")));
        job.expect("ready");
        wait_until_blocked(job.pid, 7);
        let spy = format!("{}/numpy/bin/py-spy dump --native --pid {}", tools().display(), job.pid);
        let round = |_| (time_line(&lab, &format!("perftap dump {}", job.pid)), time_line(&lab, &spy));
        let (ours, theirs): (Vec<f64>, Vec<f64>) = (0..DUMP_ROUNDS).map(round).unzip();
        let ratio = ratios(&ours, &theirs, 2);
        println!("  {python}: {} ms, py-spy {} ms, ratio {ratio}", spread(&ours, 0), spread(&theirs, 0));
    }

    let lab = Lab::own();
    for rank in 0..10_000 {
        synthesize(&lab.output(), rank, 10_000, 0, true);
    }
    assert_says(&lab.sh("perftap report --dump").out, &["9,999 ranks", &format!("rank {ODD_RANK} on")]);
    let times = (0..3).map(|_| time_line(&lab, "perftap report --dump"));
    println!("  a recorded dump of 10,000 ranks: {} ms", spread(times, 0));
}

/// Each round times the same work in one process, first bare and then in a window.
pub fn off_cpu() {
    each_user(|lab| {
        let mut job = lab.run(&format!("-- {}", host("stuck")));
        let mut time_work = || milliseconds(|| job.have_done("relay 10000"));
        time_work();
        for options in ["-F 0 -e cs --off-cpu", "-F 0", "-F 0 --off-cpu", "", "--off-cpu"] {
            let (mut slowdowns, mut rates) = (Vec::new(), Vec::new());
            for _ in 0..COST_ROUNDS {
                let bare_ms = time_work();
                lab.start(options);
                let measured_ms = time_work();
                slowdowns.push(100.0 * (measured_ms / bare_ms - 1.0));
                rates.push(lab.stop().count("context-switches") as f64 / bare_ms * 1e3);
            }
            let [low, median, high] = median_with_confidence(&slowdowns);
            println!(
                "  as uid {:5}, start {options:20}: {median:.1}% slower (95% interval {low:.1} to {high:.1}) at a bare {} switches/s",
                lab.uid,
                spread(rates, 0)
            );
        }
    });
}

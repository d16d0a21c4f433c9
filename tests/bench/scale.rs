//! Measures perftap with many nodes and large recordings.

use std::time::Duration;

use perftap_tests::*;

use crate::figures::{milliseconds, spread, time_and_peak};
use crate::synthetic::synthesize;

pub fn skew() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.submit_idle();
    let rounds = (0..21).map(|_| {
        let window = cluster.lab.window("record --job 1 --for 0.1s --json");
        let plain = cluster.lab.sh("srun --jobid 1 --overlap --nodes 2 --ntasks-per-node 1 date +%s%N").out;
        let times: Vec<u64> = plain.lines().map(|line| line.parse().unwrap()).collect();
        let ms = |field: &str| window[field].as_f64().unwrap() / 1e6;
        (ms("start_skew_ns"), (ms("start_skew_doubt_ns"), times[0].abs_diff(times[1]) as f64 / 1e6))
    });
    let (ours, (doubt, plain)): (Vec<f64>, (Vec<f64>, Vec<f64>)) = rounds.unzip();
    println!(
        "  4 ranks on 2 nodes begin {} ms apart, by clocks that agree to {} ms",
        spread(ours, 3),
        spread(doubt, 3)
    );
    println!("  a plain srun's tasks: {} ms", spread(plain, 1));
}

/// Prints the controller's own CPU time and peak memory. The nodes are simulated, so the wall time means nothing.
pub fn nodes() {
    let lab = Lab::new();
    let _job = lab.worker("-F 0");
    for count in [100, 1000] {
        let path = simulate_nodes(&lab, count);
        for verb in ["status", "start", "stop"] {
            let usage = format!(
                "import resource, subprocess; \
                 subprocess.run(\"perftap {verb} --job 1 --timeout 30s\".split(), stdout=subprocess.DEVNULL, check=True); \
                 used = resource.getrusage(resource.RUSAGE_CHILDREN); \
                 print(f\"{{used.ru_utime + used.ru_stime:.2f}} s of CPU, {{used.ru_maxrss // 1024}} MiB\")"
            );
            let used = lab.sh(&format!("{path} python3 -c '{usage}'")).out;
            println!("  `{verb}` on {count:4} nodes × 128 ranks: {}", used.trim());
        }
    }
}

/// Prints the time and the peak memory of `perftap report`.
fn time_report(ranks: u32, samples: u64) {
    let lab = Lab::own();
    for rank in 0..ranks {
        synthesize(&lab.output(), rank, ranks, samples, false);
    }
    let (seconds, mib): (Vec<f64>, Vec<f64>) = (0..3).map(|_| time_and_peak(&lab, "report")).unzip();
    println!("  {ranks:4} ranks × {samples:8} samples: {} s, {:.0} MiB", spread(seconds, 2), mib[0]);
}

pub fn merging() {
    for (ranks, samples) in [(1024, 10_000), (4096, 10_000), (1, 1_000_000), (1, 10_000_000)] {
        time_report(ranks, samples);
    }
}

pub fn page() {
    let lab = Lab::own();
    synthesize(&lab.output(), 0, 1, 1_000_000, false);
    let writing = milliseconds(|| drop(lab.sh("exec perftap report --html page.html"))) / 1e3;
    let open = format!("{}/numpy/bin/python3 {} open page.html", tools().display(), staged("browse.py"));
    let seconds = (0..5).map(|_| lab.sh(&open).out.trim().parse::<f64>().unwrap());
    println!(
        "  a page of a million samples is written in {writing:.2} s, and opens in {} s",
        spread(seconds, 2)
    );
}

/// Counts how often `diff` reports a change in a steady job. Some false alarms are expected, so this cannot be a test.
pub fn alarms() {
    let programs: [(&str, programs::Launcher); 3] = [
        ("a steady 3:1 loop", |lab| {
            let mut job = lab.worker("");
            job.have_done("spin 1");
            Some(vec![job])
        }),
        ("redis", programs::redis),
        ("python", programs::python),
    ];
    for (name, launch) in programs {
        let lab = Lab::new();
        let Some(_running) = launch(&lab) else { continue };
        std::thread::sleep(Duration::from_secs(1));
        let is_alarm = |pair: &u32| {
            lab.sh("perftap record --for 1s && perftap record --for 1s");
            lab.try_to(&format!("perftap diff {} {} --fail-if 'significant > 0'", 2 * pair - 1, 2 * pair))
                .status
                != 0
        };
        println!("  {name}: {} of 20 pairs of like windows show a change", (1..=20).filter(is_alarm).count());
    }
}

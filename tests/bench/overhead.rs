//! Measures the CPU time, memory and descriptors that an agent costs its job.

use std::fs;
use std::time::Duration;

use perftap_tests::*;

use crate::figures::{compare, cpus, milliseconds, spread};

fn mib(kib: u64) -> f64 {
    kib as f64 / 1024.0
}

/// Compares an idle agent with a thread that only sleeps as often, since waking up is most of the cost, and differs
/// greatly between machines.
pub fn idle() {
    let cpu_ns = |task: &str| -> f64 {
        fs::read_to_string(format!("/proc/{task}/schedstat"))
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    for busy in [0, cpus()] {
        let lab = Lab::new();
        let mut job = lab.worker("");
        let agent =
            format!("{}/task/{}", job.pid, job.threads().into_iter().find(|tid| *tid != job.pid).unwrap());
        job.have_done(&format!("spin {busy}"));
        std::thread::sleep(Duration::from_secs(1));
        let round = |_| {
            let before = (cpu_ns(&agent), cpu_ns("thread-self"));
            let elapsed_ms = milliseconds(|| {
                for _ in 0..30 {
                    std::thread::sleep(Duration::from_millis(100));
                }
            });
            (
                (cpu_ns(&agent) - before.0) / elapsed_ms / 1e4,
                (cpu_ns("thread-self") - before.1) / elapsed_ms / 1e4,
            )
        };
        let (ours, floor): (Vec<f64>, Vec<f64>) = (0..5).map(round).unzip();
        compare(&format!("beside {busy} busy threads, % of a core against a bare sleep"), &ours, &floor, 3);
    }
}

pub fn script() {
    let lab = Lab::new();
    fs::write(lab.path("script"), "/bin/true\n".repeat(1000)).unwrap();
    lab.sh("perftap lib-path");
    for shell in ["dash", "bash"] {
        let time = |launcher| milliseconds(|| drop(lab.sh(&format!("exec {launcher} {shell} script"))));
        let ratios = (0..11).map(|_| time("perftap run --") / time(""));
        println!(
            "  1,000 commands in {shell} take {} times as long under an idle session",
            spread(ratios, 2)
        );
    }
}

pub fn real_programs() {
    println!("  10 s windows    uid  samples  whole %  lost  bytes each  agent CPU %  agent MiB  stop ms");
    each_user(|lab| {
        for (name, launch) in programs::ALL {
            let lab = Lab::of(lab.uid);
            let Some(running) = launch(&lab) else { continue };
            let take_window = |_| {
                lab.start("-F 999");
                std::thread::sleep(Duration::from_secs(10));
                milliseconds(|| drop(lab.sh("exec perftap stop")))
            };
            let stop_ms = spread((0..3).map(take_window), 0);
            let window = lab.report().remove(0);
            let bytes: u64 = lab.files("rec")[0].metadata().unwrap().len();

            // An agent's memory can be told from its job's only when it has a process of its own.
            lab.sh(&format!(
                "perftap exit && perftap attach {} && perftap start -F 999 && sleep 10",
                running[0].pid
            ));
            let agent = Footprint::of(running[0].outside_agent().unwrap());
            println!(
                "  {name:12} {:6} {:8} {:8.2} {:5} {:11.1} {:12.1} {:10.1}  {stop_ms}",
                lab.uid,
                window.samples(),
                100.0 * window.whole_share(),
                window["samples"]["lost"].as_u64().unwrap(),
                bytes as f64 / window.samples() as f64,
                100.0 * window["agent_cpu_ns"].as_f64().unwrap() / window["duration_ns"].as_f64().unwrap(),
                mib(agent.peak_kib + agent.ring_kib),
            );
        }
    });
}

pub fn kill() {
    let missing = (0..20).map(|round| {
        let lab = Lab::new();
        let mut job = lab.worker("--start");
        job.have_done("spin 2");
        std::thread::sleep(Duration::from_millis(400 + 11 * round));
        let killed = std::time::UNIX_EPOCH.elapsed().unwrap();
        job.kill();
        let window = lab.report().remove(0);
        (killed.as_nanos() as f64
            - window["start_unix_ns"].as_f64().unwrap()
            - window["duration_ns"].as_f64().unwrap())
            / 1e6
    });
    println!("  a killed job that filled every CPU lacks its last {} ms", spread(missing, 0));
}

pub fn amdsys() {
    let lab = Lab::new();
    let _jobs = [(); 4].map(|()| lab.worker(&format!("--shm {}", lab.session)));
    lab.sh(&format!("{} toggle {} 500 30", host("amdsys"), lab.session));
    lab.sh("perftap exit");
    // A window that an agent has opened and closed is two commands that have reached it.
    let windows = lab.report();
    let whole = windows.iter().filter(|window| window["complete"] == true);
    let arrived: usize = whole.map(|window| 2 * window.list("processes").len()).sum();
    println!("  of 500 commands 30 ms apart to each of 4 agents, {arrived} of 2000 arrived");
}

pub fn windows() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    job.have_done("threads 3");
    job.have_done("spin 1");
    let mut taken = 0;
    for total in [100, 1000, 5000, 10_000] {
        // `start` first applies the stop that is in the command word, which spares printing ten thousand summaries.
        let toggle = format!("perftap start 2> /dev/null; echo 5 > {}", lab.word().display());
        lab.sh(&format!("for i in $(seq {}); do {toggle}; done; perftap stop", total - taken));
        taken = lab.json("perftap status --json")["last_window"].as_u64().unwrap();
        std::thread::sleep(Duration::from_millis(200));
        let held = Footprint::of(job.pid);
        let (descriptors, mappings) = (held.descriptors, held.mappings);
        println!(
            "  after {taken:5} windows: {descriptors} descriptors, {mappings} mappings, {} KiB resident",
            held.resident_kib
        );
    }
}

/// Takes the samples of an hour on two busy CPUs, at a higher rate, with stacks that hardly ever repeat and
/// with threads that come and go.
pub fn hour() {
    const SAMPLES: u64 = 2 * 3600 * 999;
    const HERTZ: u64 = 25_000;
    let lab = Lab::new();
    let mut job = lab.worker("");
    job.have_all_done(&["wander 2", "churn"]);
    std::thread::sleep(Duration::from_millis(500));
    let before = Footprint::of(job.pid).resident_kib;
    lab.start(&format!("-F {HERTZ} --stack-size 2K"));
    let cpu_ticks = || -> u64 {
        let stat = |tid| fs::read_to_string(format!("/proc/{}/task/{tid}/stat", job.pid)).unwrap_or_default();
        let of_job = job.threads().into_iter().map(stat).filter(|stat| stat.contains("(worker)"));
        of_job.map(|stat| stat.split(' ').nth(13).unwrap().parse::<u64>().unwrap()).sum()
    };
    while cpu_ticks() < SAMPLES * 105 / HERTZ {
        std::thread::sleep(Duration::from_secs(1));
    }
    let held = Footprint::of(job.pid);
    lab.sh(&format!("echo 5 > {}", lab.word().display()));
    lab.wait_for_state("idle");
    job.kill();
    let samples = lab.report()[0].samples();
    println!(
        "  after {samples} samples the agent has used at most {:.1} MiB",
        mib(held.peak_kib - before + held.ring_kib)
    );
}

//! Compares perftap with perf and samply, which measure the same work alternately.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal;
use nix::time::clock_getcpuclockid;
use perftap::{Options, Session};
use perftap_tests::*;

use crate::figures::{compare, cpus, median_with_confidence, milliseconds, quantile, spread};
use crate::perf::{self, Controlled};

pub fn armed() {
    const ROUNDS: usize = 400;
    let pause = || sleep(Duration::from_millis(3));
    for busy in [0, cpus()] {
        for is_sampling in [true, false] {
            let lab = Lab::own();
            let mut job = lab.worker("");
            job.have_done(&format!("spin {busy}"));
            let events = "task-clock,page-faults";
            let (options, rival) = match is_sampling {
                true => (Options::new(), perf::whole_stacks(&lab, 32 << 10)),
                false => (Options::new().frequency(0).events(events), format!("perf stat -e {events}")),
            };
            // perf gets a second copy of the job, since it would otherwise measure the agent's threads too.
            let mut twin = lab.spawn(&format!("exec {}", host("worker")));
            twin.expect("ready");
            twin.have_done(&format!("spin {busy}"));
            let mut perf = Controlled::attach(&lab, &rival, twin.pid);
            let mut session = Session::open(&lab.session).unwrap();
            let (mut ours, mut theirs) = (Vec::new(), Vec::new());
            while ours.len() < ROUNDS {
                twin.while_suspended(|| {
                    for _ in 0..ROUNDS / 10 {
                        session.arm(&options).unwrap();
                        pause();
                        ours.push(1e3 * milliseconds(|| _ = session.start(&Options::new()).unwrap()));
                        session.stop().unwrap();
                    }
                });
                job.while_suspended(|| {
                    for _ in 0..ROUNDS / 10 {
                        pause();
                        theirs.push(1e3 * milliseconds(|| perf.tell("enable")));
                        perf.tell("disable");
                    }
                });
            }
            let [median, tail] = [0.5, 0.99].map(|share| {
                let (ours, theirs) = (quantile(&ours, share), quantile(&theirs, share));
                format!("{ours:.0} against {theirs:.0} µs, {:.2}×", ours / theirs)
            });
            let kind = if is_sampling { "sampling" } else { "counters only" };
            println!("  {kind}, beside {busy} busy threads: p50 {median}; p99 {tail}");
        }
    }
}

/// Starts Redis with an agent in a process of its own, whose CPU time can be told from the job's.
fn attached_redis(lab: &Lab) -> Option<programs::Running> {
    let running = programs::redis(lab)?;
    lab.sh(&format!("perftap exit && perftap attach {}", running[0].pid));
    Some(running)
}

pub fn answer() {
    each_user(|lab| {
        let Some(running) = programs::redis(lab) else { return };
        let overhead = |line: &str| milliseconds(|| drop(lab.sh(line))) - 500.0;
        let perf = format!(
            "{} -p {} -- sleep 0.5 && {}",
            perf::whole_stacks(lab, 8 << 10),
            running[0].pid,
            perf::REPORT
        );
        let (ours, theirs): (Vec<f64>, Vec<f64>) =
            (0..11).map(|_| (overhead("exec perftap record --for 0.5s"), overhead(&perf))).unzip();
        compare(&format!("uid {}, ms", lab.uid), &ours, &theirs, 1);
    });
}

fn children_cpu_ms() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    let time = usage.user_time() + usage.system_time();
    time.tv_sec() as f64 * 1e3 + time.tv_usec() as f64 / 1e3
}

/// Returns the command with which samply samples and names a process, if it is on the `PATH` and can work here.
fn samply(lab: &Lab, pid: u32, seconds: u32) -> Option<String> {
    // It never asks for user-space samples alone, which are all that an ordinary user gets by default.
    (lab.uid == 0 && lab.try_to("command -v samply").status == 0).then(|| {
        format!(
            "timeout --foreground --preserve-status -s INT {seconds} \
             samply record --save-only --presymbolicate -r 999 -p {pid} -o profile.json.gz"
        )
    })
}

fn file_bytes(path: &Path) -> f64 {
    path.metadata().unwrap().len() as f64
}

pub fn cost() {
    each_user(|lab| {
        let Some(running) = attached_redis(lab) else { return };
        let agent = nix::unistd::Pid::from_raw(running[0].outside_agent().unwrap().cast_signed());
        let agent_ms =
            || Duration::from(clock_getcpuclockid(agent).unwrap().now().unwrap()).as_secs_f64() * 1e3;
        let cpu_ms = |line: &str| {
            let before = children_cpu_ms() + agent_ms();
            lab.sh(line);
            children_cpu_ms() + agent_ms() - before
        };
        let perf = format!(
            "{} -z -p {} -- sleep 10 && {}",
            perf::whole_stacks(lab, 8 << 10),
            running[0].pid,
            perf::REPORT
        );
        let samply = samply(lab, running[0].pid, 10);
        let [mut our_cpu, mut perf_cpu, mut samply_cpu, mut our_bytes, mut perf_bytes] =
            [const { Vec::new() }; 5];
        for _ in 0..3 {
            our_cpu.push(cpu_ms("perftap record --for 10s"));
            perf_cpu.push(cpu_ms(&perf));
            samply_cpu.extend(samply.as_deref().map(cpu_ms));
            let samples = lab.window("report --json -w last").samples();
            our_bytes.push(file_bytes(&lab.files("rec").pop().unwrap()) / samples as f64);
            let samples: f64 =
                lab.sh("perf script -i perf.data -F tid | grep -c .").out.trim().parse().unwrap();
            perf_bytes.push(file_bytes(&lab.path("perf.data")) / samples);
        }
        compare(&format!("uid {}, ms of CPU against perf", lab.uid), &our_cpu, &perf_cpu, 1);
        if samply.is_some() {
            compare(&format!("uid {}, ms of CPU against samply", lab.uid), &our_cpu, &samply_cpu, 1);
        }
        compare(&format!("uid {}, bytes a sample against perf", lab.uid), &our_bytes, &perf_bytes, 1);
    });
}

/// Compares all the files of a closed window, whose names are stored, with samply's compressed profile.
pub fn size() {
    let lab = Lab::own();
    let Some(running) = programs::redis(&lab) else { return };
    let Some(samply) = samply(&lab, running[0].pid, 4) else {
        return println!("  this needs root, and samply on the PATH");
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for window in 1..=5 {
        lab.sh("perftap record --for 4s");
        let files = std::fs::read_dir(lab.output().join(format!("window-{window:04}"))).unwrap();
        ours.push(files.map(|file| file_bytes(&file.unwrap().path())).sum::<f64>() / 1e3);
        lab.sh(&samply);
        theirs.push(file_bytes(&lab.path("profile.json.gz")) / 1e3);
    }
    compare("KB", &ours, &theirs, 1);
}

/// The cases alternate in short turns, since the speed of a shared machine wanders by more than is to be measured.
pub fn slowdown() {
    const ROUNDS: usize = 101;
    const TURNS: usize = 8;
    let treadmill = host("treadmill");
    let bare = |lab: &Lab| {
        let mut job = lab.spawn(&format!("exec {treadmill}"));
        job.expect("ready");
        job
    };
    let labs = [(); 4].map(|()| Lab::new());
    // A job runs half of the time, so this flushes as often in its own time as the default does.
    let with_agent = |lab: usize, options| labs[lab].run(&format!("--flush 400ms {options} -- {treadmill}"));
    let mut alone = bare(&labs[0]);
    let under = |lab: &Lab, perf: &str| {
        let job = bare(lab);
        let mut perf = Controlled::attach(lab, perf, job.pid);
        perf.tell("enable");
        (job, perf)
    };
    let (with_stacks, _perf) = under(&labs[0], &perf::whole_stacks(&labs[0], 32 << 10));
    let (without_stacks, _perf) = under(&labs[1], perf::RECORD);
    let mut cases = [
        ("alone again", bare(&labs[0])),
        ("an idle agent", with_agent(1, "")),
        ("a window of counters", with_agent(2, "--start -F 0")),
        ("a window at 999 Hz", with_agent(3, "--start")),
        ("perf at 999 Hz", with_stacks),
        ("perf at 999 Hz, with no stacks", without_stacks),
    ];
    // Between its turns a job is suspended, so that no agent works in another job's time.
    for (_, job) in &cases {
        job.suspend();
    }
    let turn = |job: &mut Job| {
        let taken = milliseconds(|| {
            signal(job.pid, Signal::SIGCONT);
            job.ask("");
        });
        job.suspend();
        taken
    };
    let mut percents = cases.each_ref().map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((_, job), percents) in cases.iter_mut().zip(&mut percents) {
            // Work that became due while the other cases ran does not count for this round.
            turn(job);
            let turns = (0..TURNS).map(|_| (turn(&mut alone), turn(job)));
            let (alone, own) = turns.fold((0.0, 0.0), |sums, turn| (sums.0 + turn.0, sums.1 + turn.1));
            percents.push(100.0 * (own / alone - 1.0));
        }
    }
    for ((case, _), percents) in cases.iter().zip(&percents) {
        let [low, median, high] = median_with_confidence(percents);
        println!("  {case}: {median:+.1}% (95% confidence: {low:+.1} to {high:+.1})");
    }
    let [_, _, _, sampled, _, interrupted] = &percents;
    let excess = Vec::from_iter(sampled.iter().zip(interrupted).map(|(ours, theirs)| ours - theirs));
    let [low, median, high] = median_with_confidence(&excess);
    println!("  a window, less perf with no stacks: {median:+.1} points ({low:+.1} to {high:+.1})");
}

pub fn loss() {
    let lab = Lab::new();
    let mut job = lab.spawn(&format!("ulimit -l 8192; exec perftap run -- {}", host("worker")));
    job.expect("ready");
    job.have_done(&format!("spin {}", 16 * cpus()));
    let round = |_| {
        let window = lab.window("record --json --for 5s");
        let lost = window["samples"]["lost"].as_f64().unwrap();
        100.0 * lost / (lost + window.samples() as f64)
    };
    println!("  {} % of the samples are lost", spread((0..5).map(round), 3));
}

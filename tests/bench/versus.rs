//! Compares perftap and perf, which measure the same work alternately.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal;
use nix::time::clock_getcpuclockid;
use perftap::{Options, Session};
use perftap_tests::*;

use crate::figures::{cpus, median_with_confidence, milliseconds, quantile, ratios, spread};
use crate::perf::{self, Controlled};

/// Returns a lab of the calling user, because the library reaches only that user's sessions.
fn own_lab() -> Lab {
    Lab::of(nix::unistd::geteuid().as_raw())
}

pub fn armed() {
    const ROUNDS: usize = 400;
    let pause = || sleep(Duration::from_millis(3));
    for busy in [0, cpus()] {
        for is_sampling in [true, false] {
            let lab = own_lab();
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
        println!(
            "  uid {}: {} against {} ms, {}×",
            lab.uid,
            spread(&ours, 0),
            spread(&theirs, 0),
            ratios(&ours, &theirs, 3)
        );
    });
}

fn children_cpu_ms() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    let time = usage.user_time() + usage.system_time();
    time.tv_sec() as f64 * 1e3 + time.tv_usec() as f64 / 1e3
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
        let [mut our_cpu, mut their_cpu, mut our_bytes, mut their_bytes] = [const { Vec::new() }; 4];
        for _ in 0..3 {
            our_cpu.push(cpu_ms("perftap record --for 10s"));
            their_cpu.push(cpu_ms(&perf));
            let bytes = |path: &std::path::Path| path.metadata().unwrap().len() as f64;
            our_bytes
                .push(bytes(&lab.files("rec").pop().unwrap()) / lab.report().pop().unwrap().samples() as f64);
            let samples: f64 =
                lab.sh("perf script -i perf.data -F tid | grep -c .").out.trim().parse().unwrap();
            their_bytes.push(bytes(&lab.path("perf.data")) / samples);
        }
        for (what, ours, theirs) in
            [("ms of CPU", our_cpu, their_cpu), ("bytes a sample", our_bytes, their_bytes)]
        {
            println!(
                "  uid {}: {} against {} {what}, {}×",
                lab.uid,
                spread(&ours, 1),
                spread(&theirs, 1),
                ratios(&ours, &theirs, 3)
            );
        }
    });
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
}

pub fn unarmed() {
    let with_threads = |lab: &Lab, threads: u32| {
        let mut job = lab.spawn(&format!("ulimit -n 1024; exec perftap run -- {}", host("worker")));
        job.expect("ready");
        job.have_done(&format!("threads {}", threads - 1));
        job
    };
    let time = |lab: &Lab, start: &mut dyn FnMut()| {
        let round = |_| {
            sleep(Duration::from_millis(300));
            (milliseconds(&mut *start), lab.stop()).0
        };
        spread((0..11).map(round), 1)
    };
    for threads in [1, 100, 1000] {
        let (own, ordinary) = (own_lab(), Lab::new());
        let _jobs = [&own, &ordinary].map(|lab| with_threads(lab, threads));
        let mut session = Session::open(&own.session).unwrap();
        let call = time(&own, &mut || _ = session.start(&Options::new()).unwrap());
        let command = time(&ordinary, &mut || drop(ordinary.sh("exec perftap start")));
        println!(
            "  {threads} threads: the call takes {call} ms as uid {}; the whole command, {command} as uid {}",
            own.uid, ordinary.uid
        );
    }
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

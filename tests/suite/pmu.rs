//! Windows and samplers on a hardware PMU: the kernel's own driver, on an emulated Arm core.
//!
//! The PMU has a cycle counter and six others. Each instruction takes one cycle and one nanosecond.

use std::time::Duration;

use perftap_agent::sampler::Field;
use perftap_agent::{Error, Sampler};
use perftap_tests::*;

use crate::events::opens;

fn enter_guest() -> bool {
    Guest::pmu().hosts(&["instructions.c"]).enter()
}

fn start_job(lab: &Lab) -> Job {
    lab.run(&format!("-- {}", host("instructions")))
}

/// Returns different raw events that all count instructions, since the PMU ignores a code's upper bits.
fn raw_events(count: u64) -> Vec<String> {
    (0..count).map(|number| format!("r{:x}", number << 16 | 8)).collect()
}

fn measure(lab: &Lab, job: &mut Job, options: &str, instructions: u64) -> Window {
    lab.window_over(job, options, &[&format!("execute {instructions}")])
}

#[track_caller]
fn assert_exact(window: &Window, name: &str, instructions: u64) {
    assert_eq!(window["counters"][name]["status"], "ok", "{name}: {}", window["counters"][name]);
    println!("{name}: {} of {instructions}", window.count(name));
    assert_near(window.count(name), instructions, 0.0001);
}

#[track_caller]
fn assert_estimated(window: &Window, name: &str, instructions: u64) {
    assert_eq!(window["counters"][name]["status"], "scaled", "{name}: {}", window["counters"][name]);
    println!("{name}: about {} of {instructions}", window.count(name));
    assert_near(window.count(name), instructions, 0.01);
}

#[track_caller]
fn assert_missing(window: &Window, name: &str, status: &str, reason: &str) {
    let counter = &window["counters"][name];
    assert!(counter["status"] == status && counter["value"].is_null(), "{name}: {counter}");
    assert_says(counter["why"].as_str().unwrap(), &[reason]);
}

/// Takes this many of the PMU's counters from everyone else until it is dropped, as the NMI watchdog takes one.
fn occupy_counters(lab: &Lab, count: u64) -> Job {
    let events = raw_events(count).join(":D,");
    lab.launch(&format!("exec perf stat -a -e {events}:D sh -c 'echo ready; read line'"))
}

/// Returns a lab of root in which `path` has the contents of the lab's own file or directory `name`.
fn lab_with_mount(prepare: &str, name: &str, path: &str) -> Lab {
    let mut lab = Lab::of(0);
    lab.sh(prepare);
    let script = format!("mount --bind {name} {path} && exec \"$@\"");
    lab.entry = ["unshare", "-m", "sh", "-c", &script, "sh"].map(String::from).into();
    lab
}

#[test]
fn a_loops_instructions_are_exact_and_twelve_events_on_six_counters_are_estimates() {
    if !enter_guest() {
        return;
    }
    let lab = Lab::new();
    let mut job = start_job(&lab);
    // These are the default events, with the default sampling.
    let window = measure(&lab, &mut job, "", 100_000_000);
    assert_exact(&window, "instructions", 100_000_000);
    assert_exact(&window, "cycles", 100_000_000);
    assert!((window["metrics"]["ipc"].as_f64().unwrap() - 1.0).abs() < 0.001, "{}", window["metrics"]);

    let line = format!("echo execute 100000000 > work; %s {} < work > /dev/null", host("instructions"));
    let perfs = lab.sh(&line.replace("%s", "perf stat -x, -e instructions:u")).err;
    lab.sh(&line.replace("%s", "perftap record -s whole -o whole -F 0 -e instructions:u --"));
    let perfs = perfs.split(',').next().unwrap().parse().unwrap();
    assert_exact(&lab.window("report whole --json"), "instructions:u", perfs);

    let events = raw_events(12);
    let window = measure(&lab, &mut job, &format!("-F 0 -e {}", events.join(",")), 400_000_000);
    for event in &events {
        assert_estimated(&window, event, 400_000_000);
    }
    let text = lab.sh("perftap report -w 2").out;
    assert_eq!(
        text.lines().filter(|line| line.contains(" ~") && line.contains(" from ")).count(),
        12,
        "{text}"
    );
}

#[test]
fn samples_on_cycles_show_where_the_time_went() {
    if !enter_guest() {
        return;
    }
    let lab = Lab::new();
    let mut job = start_job(&lab);
    // The emulator delivers an overflow only at the kernel's tick, so the period is longer than that.
    let window = measure(&lab, &mut job, "-e cycles/period=8000000/uppD", 800_000_000);
    println!("{} samples, {} in heavy", window.samples(), window.function("heavy", "total"));
    assert_eq!(window["samples"]["event"], "cycles:uppD");
    assert_exact(&window, "cycles:uppD", 800_000_000);
    assert_near(window.samples(), 100, 0.03);
    assert_near(window.function("heavy", "total"), 75, 0.04);
    assert_near(window.function("main", "total"), window.samples(), 0.02);

    // A sampler takes the highest precision, reads its group, and says when it has lost its counter.
    let options = Sampler::options("{instructions/period=8000000/,cycles}:uPSD").fields(&[Field::Ip]);
    let mut sampler = options.batch(3).open().unwrap();
    assert_eq!(sampler.precision(), 3);
    sampler.start().unwrap();
    while !sampler.wait(Duration::ZERO).unwrap() {
        std::hint::black_box((0..100_000_u64).map(std::hint::black_box).sum::<u64>());
    }
    sampler.stop().unwrap();
    let batch = sampler.batch();
    let counts: Vec<u64> = batch.samples().nth(2).unwrap().read.unwrap().values.iter().collect();
    assert!((24_000_000..=28_100_000).contains(&counts[0]), "{counts:?}");
    assert_near(counts[1], counts[0], 0.001);
    drop(batch);

    sampler.start().unwrap();
    let root = Lab::of(0);
    let _rival = occupy_counters(&root, 6);
    assert!(matches!(sampler.stop(), Err(Error::Unavailable { why, .. }) if why.contains("pinned")));
    let window = measure(&lab, &mut job, "-e task-clock --sample-event instructions:D", 4);
    assert_says(&window.warnings(), &["found no free counter"]);
}

#[test]
fn a_group_runs_together_or_says_why_it_cannot() {
    if !enter_guest() {
        return;
    }
    let lab = Lab::new();
    let mut job = start_job(&lab);
    let events = raw_events(8);
    let options = format!("-F 0 -e 'a{{{}}},b{{{}}}'", events[..4].join(","), events[4..].join(","));
    let window = measure(&lab, &mut job, &options, 200_000_000);
    for group in events.chunks(4) {
        assert_estimated(&window, &group[0], 200_000_000);
        assert!(
            group
                .iter()
                .all(|event| window["counters"][event]["raw"] == window["counters"][&group[0]]["raw"])
        );
    }

    let seven = events[..7].join(",");
    let window = measure(&lab, &mut job, &format!("-F 0 -e '{{{seven}}}'"), 50_000_000);
    assert_exact(&window, &events[5], 50_000_000);
    assert_missing(&window, &events[6], "unsupported", "split the group, or add :W");
    let window = measure(&lab, &mut job, &format!("-F 0 -e '{{{seven}}}:W'"), 200_000_000);
    assert_estimated(&window, &events[6], 200_000_000);
    assert_says(&window.warnings(), &["counted apart"]);

    // This kernel has no NMI watchdog. A pinned event and a file stand in for it.
    assert_says(&lab.sh("perftap doctor").out, &["yes whole PMU"]);
    let lab = lab_with_mount("echo 1 > on", "on", "/proc/sys/kernel/nmi_watchdog");
    let _watchdog = occupy_counters(&lab, 1);
    assert_says(&lab.sh("perftap doctor").out, &["no whole PMU", "sysctl kernel.nmi_watchdog=0"]);
    let mut job = start_job(&lab);
    let window = measure(&lab, &mut job, &format!("-F 0 -e '{{{}}}'", events[..6].join(",")), 20_000_000);
    assert_missing(&window, &events[0], "not-counted", "never got a slot");
    assert_says(&window.warnings(), &["sysctl kernel.nmi_watchdog=0"]);
}

#[test]
fn a_pinned_event_is_exact_or_said_to_be_not_counted() {
    if !enter_guest() {
        return;
    }
    let (lab, root) = (Lab::new(), Lab::of(0));
    let mut job = start_job(&lab);
    let events = raw_events(8);
    lab.start(&format!("-F 0 -e '{{cycles,instructions}}:D,{}'", events.join(",")));
    job.have_all_done(&["execute 100000000", "hand-over", "execute 100000000"]);
    let window = lab.stop();
    assert_exact(&window, "instructions", 200_000_000);
    assert_exact(&window, "cycles", 200_000_000);
    assert_estimated(&window, &events[0], 200_000_000);

    let window = measure(&lab, &mut job, &format!("-F 0 -e {}:D", events[..7].join(":D,")), 50_000_000);
    assert_exact(&window, "r8:D", 50_000_000);
    assert_missing(&window, "r60008:D", "not-counted", "found no free counter");

    // The kernel may swap the events of a thread and its creator. So in one of these two jobs, the event that
    // loses its counter is an inherited copy, and the one that the agent reads is unharmed.
    let other_lab = Lab::new();
    let mut jobs = [(&lab, job, "sleeper"), (&other_lab, start_job(&other_lab), "hand-over")];
    for (lab, job, command) in &mut jobs {
        lab.start("-F 0 -e 'cycles:D,{instructions,faults}:D'");
        job.have_all_done(&[command, "execute 1000000"]);
    }
    let _rival = occupy_counters(&root, 6);
    for (lab, job, _) in &mut jobs {
        job.have_done("execute 200000000");
        let window = lab.stop();
        assert_missing(&window, "instructions", "not-counted", "found no free counter");
        assert_missing(&window, "page-faults", "not-counted", "found no free counter");
        assert_exact(&window, "cycles:D", 201_000_000);
    }
}

#[test]
fn hardware_spellings_mean_what_they_mean_to_perf() {
    if !enter_guest() {
        return;
    }
    let lab = Lab::of(0);
    opens::assert_counts_like_perf(
        &lab,
        "cycles:pp,cycles:P,instructions:h,r8:kp,cycles/period=1000/u,inst_retired,INST_RETIRED:u,\
         inst_retired/period=100/,armv8_pmuv3/cpu_cycles,name=x/,armv8_pmuv3/r8/,armv8_pmuv3/event=8,long/k,\
         mine{cycles,instructions}:ue,{r8:k,r10008}:uW",
    );
    let window = lab.window("record --json -F 0 -e cycles:I,cycles:G,cpu/instructions/H,cycles:H -- true");
    assert_missing(&window, "cycles:I", "unsupported", "remove :I");
    assert!(window.count("cpu/instructions/H") > 100_000);
    assert_eq!(window.count("cycles:G"), 0);

    // This kernel refuses a generic event that names its PMU. A tracepoint that never fires stands in for the
    // event of a second kind of core.
    let prepare = "mkdir -p devices/big devices/little/events && cd devices && \
                   for part in type cpus events format; do cp -r /sys/bus/event_source/devices/armv8_pmuv3/$part big; done && \
                   echo 1 > little/cpus && echo 2 > little/type && \
                   echo config=$(cat /sys/kernel/tracing/events/sched/sched_process_fork/id) > little/events/inst_retired";
    let lab = lab_with_mount(prepare, "devices", "/sys/bus/event_source/devices");
    let window =
        measure(&lab, &mut start_job(&lab), "-F 0 -e instructions:u,big/instructions/u,branches", 50_000_000);
    assert_exact(&window, "instructions:u", 50_000_000);
    assert_exact(&window, "big/instructions/u", 50_000_000);
    assert_missing(&window, "branches", "unsupported", "does not offer");
}

#[test]
fn debians_paranoid_level_asks_for_more_than_cap_perfmon() {
    if !Guest::pmu().sysctl("kernel.perf_event_paranoid", "3").enter() {
        return;
    }
    let lab = Lab::of(0);
    lab.sh("chmod 777 .");
    let doctor = |capability: &str| {
        let user = "--reuid 65534 --regid 65534 --clear-groups";
        lab.sh(&format!("setpriv {user} --inh-caps {capability} --ambient-caps {capability} perftap doctor"))
            .out
    };
    let remedies = [0, 1, 2].map(|level| format!("sysctl kernel.perf_event_paranoid={level}"));
    for capability in ["-all", "+perfmon"] {
        let said = doctor(capability);
        assert_says(&said, &["no hardware counters", "without CAP_SYS_ADMIN, even with CAP_PERFMON"]);
        assert_says(&said, &remedies.each_ref().map(String::as_str));
    }
    let all_work = ["yes hardware counters", "yes kernel code", "yes whole CPUs"];
    assert_says(&doctor("+sys_admin"), &all_work);
    set_sysctl("kernel.perf_event_paranoid", "2");
    assert_says(&doctor("+perfmon"), &all_work);
}

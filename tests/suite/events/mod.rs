//! Tests events in perf's syntax against perf itself.

pub mod opens;
mod spellings;

use opens::with_tracefs;
use perftap_tests::*;

#[test]
fn vendor_names_go_through_libpfm() {
    let lab = Lab::own();
    let variables = "LIBPFM_FORCE_PMU=amd64_fam17h_zen2";
    if have_root()
        && have_program("strace")
        && have(lab.json(&format!("{variables} perftap list --json zzz"))["libpfm"] == true, "libpfm4")
    {
        let command = format!("{variables} {}", opens::PERFTAP_COUNTING);
        let fields = &opens::counters(&opens::trace(&lab, &command, "RETIRED_INSTRUCTIONS:u").1)[0];
        assert_eq!((fields["type"], fields["config"], fields["exclude_kernel"]), (4, 0xc0, 1));
        assert!(lab.report()[0]["counters"].get("RETIRED_INSTRUCTIONS:u").is_some());
    }
}

#[test]
fn counts_what_perf_stat_counts() {
    if !(have_root() && have_program("perf")) {
        return;
    }
    let lab = Lab::of(0);
    lab.sh(&format!("cc -O2 -no-pie -pthread {} -o fixed", staged("worker.c")));
    lab.sh("printf 'touch 50000\\ngetppid 777\\npoke 4321\\n' > work");
    let breakpoint = format!("mem:{}:w:u", lab.sh("echo address | ./fixed | tail -n 1").out.trim());
    let events = format!("page-faults,syscalls:sys_enter_getppid,{breakpoint}");
    let perfs = lab.sh(&with_tracefs(&format!("perf stat -x, -e {events} ./fixed < work"))).err;
    let perfs: Vec<Option<u64>> = perfs.lines().map(|line| line.split(',').next()?.parse().ok()).collect();
    lab.sh(&with_tracefs(&format!("perftap record -F 0 -e {events} -- ./fixed < work")));
    let ours = &lab.report()[0];
    assert_near(ours.count("page-faults"), perfs[0].unwrap(), 0.005);
    assert_eq!([ours.count("syscalls:sys_enter_getppid"), ours.count(&breakpoint)].map(Some), perfs[1..3]);
    assert_eq!(perfs[1..3], [Some(777), Some(4321)]);
}

#[test]
fn samples_on_a_tracepoint_and_on_a_breakpoint() {
    if !have_root() {
        return;
    }
    let lab = Lab::of(0);
    let mut job = lab.worker("--stack-size 8K");
    lab.sh(&with_tracefs("perftap start --sample-event syscalls:sys_enter_getppid -c 100"));
    job.have_done("getppid 10000");
    assert_near(lab.stop().function("getppid", "total"), 100, 0.05);
    lab.start(&format!("--sample-event mem:{}:w -c 50", job.ask("address")));
    job.have_done("poke 5000");
    assert_near(lab.stop().function("main", "total"), 100, 0.05);
}

#[test]
fn a_group_counts_old_and_new_threads() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    job.have_all_done(&["child", "threads 4"]);
    lab.start("-e '{task-clock,page-faults,minor-faults}:u'");
    job.have_done("touch-everywhere 5000");
    let window = lab.stop();
    assert_near(window.count("page-faults:u"), 50_000, 0.01);
    assert_near(window.count("minor-faults:u"), 50_000, 0.01);
    assert_eq!(window["counters"]["minor-faults:u"]["status"], "ok");
}

#[test]
fn a_wildcard_counts_each_tracepoint_and_two_names_count_the_same() {
    if !have_root() {
        return;
    }
    let lab = Lab::of(0);
    // With short stacks the ring holds the whole burst of samples, however late the agent gets a CPU.
    let mut job = lab.worker("--stack-size 4K");
    lab.sh(&with_tracefs(
        "perftap start -e \"syscalls:sys_*_getppid,faults,page-faults,faults/name=x,period=50/D\"",
    ));
    job.have_all_done(&["getppid 777", "touch 5000"]);
    let window = lab.stop();
    assert_eq!(["enter", "exit"].map(|edge| window.count(&format!("syscalls:sys_{edge}_getppid"))), [777; 2]);
    assert_near(window.count("page-faults"), 5000, 0.01);
    assert_eq!([window.count("page-faults#2"), window.count("x")], [window.count("page-faults"); 2]);
    assert_near(window.function("touch", "total"), 100, 0.05);
}

/// The test's own sysfs has a PMU whose event is the kernel's page fault, with a scale and a unit.
#[test]
fn a_count_is_shown_in_the_unit_that_sysfs_gives() {
    if !have_root() {
        return;
    }
    let lab = Lab::of(0);
    lab.sh("mkdir -p devices/pages/events && cd devices/pages && echo 1 > type && cd events && \
            echo config=2 > touched && echo 3.90625e-3 > touched.scale && echo MiB > touched.unit");
    let mut job = lab.worker("");
    for options in ["", "--last 1m"] {
        let start = format!("perftap start -e pages/touched/ {options}");
        lab.sh(&format!("unshare -m sh -c 'mount --bind devices /sys/bus/event_source/devices && {start}'"));
        job.have_done("touch 5120");
        let window = if options.is_empty() { lab.stop() } else { lab.window("snapshot --json") };
        let converted = &window["counters"]["pages/touched/"]["converted"];
        assert_near(window.count("pages/touched/"), 5120, 0.002);
        assert_eq!(converted["value"], window.count("pages/touched/") as f64 / 256.0);
        assert_eq!((&converted["unit"], &converted["scale"]), (&"MiB".into(), &0.00390625.into()));
    }
    assert_says(&lab.sh("perftap report -w 1").out, &["pages/touched/ 20.0 MiB", "MiB/s"]);
}

#[test]
fn windows_take_the_sets_of_a_file_in_turn() {
    let lab = Lab::new();
    std::fs::write(
        lab.path("sets"),
        "# two sets\r\nPMC : Minor-Faults, SQ_WAVES\r\n\r\ngpu: 0\r\npmc: cs major-faults\r\n",
    )
    .unwrap();
    let mut job = lab.worker("-i sets");
    for options in ["", "", "-e task-clock", "", "-i sets"] {
        lab.sh(&format!("perftap record --for 1ms {options}"));
    }
    let first = |window: &Window| window["counters"].as_object().unwrap().keys().next().unwrap().clone();
    let firsts: Vec<String> = lab.report().iter().map(first).collect();
    assert_eq!(
        firsts,
        ["minor-faults", "context-switches", "task-clock", "minor-faults", "context-switches"]
    );
    assert_says(
        &job.finish().err,
        &["sets: passing over lines that are for a GPU: gpu:", "no CPU events: SQ_WAVES"],
    );
}

#[test]
fn mistakes_are_refused_before_anything_opens() {
    let lab = Lab::new();
    let _job = lab.worker("");
    lab.sh("printf 'pmc: faults\\npmc: cycels\\n' > typo; seq -f mem:%g 8 8 520 | paste -sd, > many");
    for (options, phrases) in [
        ("-i typo", &["typo: line 2", "nearest names are cycles"][..]),
        ("-i absent", &["absent: cannot read it"]),
        ("-i /dev/zero", &["larger than 1 MiB"]),
        ("-e $(cat many)", &["more than 64 events"]),
        ("-e L1-dcache-lod-misses", &["nearest names are L1-dcache-load-misses"]),
        ("-e nosuch/event=1/", &["no PMU \"nosuch\""]),
        ("-e sched:sched_switch", &["sched:sched_switch", "root"]),
        ("--metric 'x=faults/'", &["it ends where a name"]),
        ("--metric 'x=fualts/2'", &["unknown event \"fualts\""]),
        ("--metric x", &["NAME=FORMULA"]),
        ("-C 3-1", &["not a list of CPUs", "0,2-5"]),
        ("-C 8000", &["CPU 8000 is not online"]),
    ] {
        lab.fails(&format!("perftap start {options}"), 2, phrases);
    }
    assert!(!lab.output().exists());
}

#[test]
fn list_says_what_this_user_can_open() {
    let lab = Lab::new();
    let list = lab.json("perftap list --json");
    let entry = |kind: &str, name: &str| {
        list[kind].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
    };
    let cycles = lab.window("record --json -e cycles -- true")["counters"]["cycles"].clone();
    assert_eq!(entry("events", "page-faults")["status"], "ok");
    assert_eq!(entry("events", "cycles")["why"], cycles["why"]);
    assert_eq!(entry("metrics", "ipc")["formula"], "instructions / cycles");
    let text = lab.sh("perftap list").out;
    assert_says(&text, &["task-clock yes time on a CPU", "= instructions / cycles"]);
    assert!(!lab.sh("perftap list tlb").out.contains("task-clock"));
}

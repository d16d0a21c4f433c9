//! Tests events in perf's syntax against perf itself.

use std::collections::BTreeMap;

use perftap_tests::*;

/// Wraps a command line of root so that it runs with tracefs mounted, in a mount namespace of its own.
fn with_tracefs(line: &str) -> String {
    format!("exec unshare -m sh -c 'mount -t tracefs none /sys/kernel/tracing 2> /dev/null; {line}'")
}

type Fields = BTreeMap<&'static str, u64>;

const FIELDS: [&str; 7] =
    ["type", "config", "exclude_user", "exclude_kernel", "exclude_hv", "exclude_guest", "bp_type"];

/// Parses the fields whose text `value` returns. An absent field is 0. strace writes a cache event as `a<<16|b<<8|c`.
fn fields<'a>(value: impl Fn(&str) -> Option<&'a str>) -> Fields {
    let number = |text: &str| {
        text.strip_prefix("0x")
            .map_or_else(|| text.parse().unwrap(), |hex| u64::from_str_radix(hex, 16).unwrap())
    };
    let term = |text: &str| {
        text.split_once("<<").map_or_else(|| number(text), |(value, by)| number(value) << number(by))
    };
    FIELDS
        .into_iter()
        .map(|name| (name, value(name).map_or(0, |text| text.split('|').map(term).sum())))
        .collect()
}

/// Returns the attributes of perftap's first counting `perf_event_open`, as strace sees them.
fn our_fields(lab: &Lab, variables: &str, event: &str) -> Fields {
    let trace = "strace -f -qq -v -X raw -e trace=perf_event_open -o trace";
    lab.sh(&with_tracefs(&format!("{variables} {trace} perftap run --start -F 0 -e \"{event}\" -- true")));
    let trace = lab.sh("grep -m 1 \"read_format=0x3\" trace").out;
    fields(|name| {
        trace.split(['{', ',', ' ', '}']).find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
    })
}

#[test]
fn spellings_mean_what_they_mean_to_perf() {
    if !(have_root() && have_program("perf") && have_program("strace")) {
        return;
    }
    let lab = Lab::of(0);
    let spellings = "cycles cpu-cycles:u instructions:k branches:uk branch-misses cache-references ref-cycles \
        idle-cycles-frontend stalled-cycles-backend task-clock faults:u minor-faults cs migrations \
        L1-dcache-loads L1-dcache-load-misses l1d-store-miss L1-icache-prefetches LLC-stores dTLB-load-misses:u iTLB-loads \
        branch-load-misses node-prefetch-misses r1a8 rc0:k software/config=2/u {cycles,instructions}:u \
        mem:0x1000:w mem:0x1000/8:rw:u mem:0x1000:x sched:sched_switch syscalls:sys_enter_getppid";
    let of_this_machine = std::path::Path::new("/sys/bus/event_source/devices/msr")
        .exists()
        .then_some(["msr/tsc/", "msr/event=0x4/"]);
    for event in spellings.split_whitespace().chain(of_this_machine.into_iter().flatten()) {
        let verbose = lab.try_to(&with_tracefs(&format!("perf stat -vv -e \"{event}\" true"))).err;
        let first = verbose
            .split("perf_event_attr:")
            .nth(1)
            .unwrap_or_else(|| panic!("{verbose}"))
            .split("-----")
            .next()
            .unwrap();
        let perfs = fields(|name| {
            first
                .lines()
                .find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next())
        });
        let mut ours = our_fields(&lab, "", event);
        // Since 6.13 perf leaves this bit clear.
        if !verbose.contains("exclude_guest") {
            ours.insert("exclude_guest", 0);
        }
        assert_eq!(ours, perfs, "{event}");
    }
    for (pytorchs, perfs) in [
        ("pagefaults", "faults"),
        ("backend-stall-cycles", "idle-cycles-backend"),
        ("frontend-stall-cycles", "idle-cycles-frontend"),
    ] {
        assert_eq!(our_fields(&lab, "", pytorchs), our_fields(&lab, "", perfs));
    }
}

#[test]
fn vendor_names_go_through_libpfm() {
    let lab = Lab::of(nix::unistd::geteuid().as_raw());
    let variables = "LIBPFM_FORCE_PMU=amd64_fam17h_zen2";
    if have_root()
        && have_program("strace")
        && have(lab.json(&format!("{variables} perftap list --json zzz"))["libpfm"] == true, "libpfm4")
    {
        let fields = our_fields(&lab, variables, "RETIRED_INSTRUCTIONS:u");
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
    let events = format!("page-faults,syscalls:sys_enter_getppid,{breakpoint},instructions:u");
    let perfs = lab.sh(&with_tracefs(&format!("perf stat -x, -e {events} ./fixed < work"))).err;
    let perfs: Vec<Option<u64>> = perfs.lines().map(|line| line.split(',').next()?.parse().ok()).collect();
    lab.sh(&with_tracefs(&format!("perftap record -F 0 -e {events} -- ./fixed < work")));
    let ours = &lab.report()[0];
    assert_near(ours.count("page-faults"), perfs[0].unwrap(), 0.005);
    assert_eq!([ours.count("syscalls:sys_enter_getppid"), ours.count(&breakpoint)].map(Some), perfs[1..3]);
    assert_eq!(perfs[1..3], [Some(777), Some(4321)]);
    match perfs[3] {
        Some(instructions) => {
            let mut job = lab.run("-e instructions:u -F 0 -- ./fixed");
            lab.start("");
            job.have_done("poke 500000000");
            let perfs = lab.sh("echo poke 500000000 | perf stat -x, -e instructions:u ./fixed").err;
            assert!(instructions > 0);
            assert_near(
                lab.stop().count("instructions:u"),
                perfs.split(',').next().unwrap().parse().unwrap(),
                0.01,
            );
        }
        None => say_skipped("comparing instructions needs a hardware PMU"),
    }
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

//! Gives perf and perftap the same spellings, and compares what they accept and what they ask of the kernel.

use std::path::Path;

use perftap_tests::*;

use super::opens::*;

const NAMES: &str = "cycles cpu-cycles:u instructions:k branches:uk branch-misses cache-references ref-cycles \
    bus-cycles idle-cycles-frontend stalled-cycles-backend task-clock cpu-clock faults:u minor-faults major-faults \
    cs migrations alignment-faults cgroup-switches dummy bpf-output L1-dcache-loads L1-dcache-load-misses \
    l1d-store-miss L1-icache-prefetches LLC-stores dTLB-load-misses:u iTLB-loads branch-load-misses \
    node-prefetch-misses L1-dcache node LLC-misses L1-dcache-misses-load L1-dcache-speculative-read r1a8 r1A rc0:k \
    1:2 4:0x1a 1:2:u mem:0x1000:w mem:0x1000/8:rw:u mem:0x1000:x mem:4096 mem:0x1000/8 mem:0x1000:u \
    mem:0x1000:w:p sched:sched_switch syscalls:sys_enter_getppid sched:sched_switch:kp sched:sched_wak* \
    sched:sched_wak*:k sch*:sched_switch sched:sched_sw?tch";

const MODIFIERS: &str = "faults: faults:ku faults:h faults:uh faults:ukh faults:p faults:pp faults:ppp faults:kp \
    faults:P faults:pP faults:H faults:G faults:GH faults:uG faults:kG faults:kH faults:Gp faults:pH faults:I \
    faults:D faults:S faults:W faults:e faults:ukhGHpppPSDIW r1a:kp cycles:pp cycles:P cycles:H cycles:G cycles:D \
    cycles:S instructions:uI";

const TERMS: &str = "faults/period=1000/ faults/period=1000/u faults/name=x/ faults/name=x/k faults// faults//u \
    faults/config=5/ faults/config1=5/ faults/metric-id=a/ cycles/period=1000/ cycles/period=0x1000,name=x/upp \
    r1a/period=5/ L1-dcache-loads/name=x/ software/config=2/u software/r2/ software/r0x2/ software// \
    software/config=2,period=5/ software/config=2,name='a:b,c=d'/";

const LISTS: &str = "{faults} {faults,dummy} {cycles,instructions}:u mine{faults,dummy} mine{faults,dummy}:u {faults,dummy}:D \
    {faults:D,dummy} {faults,dummy}:e {faults,dummy}:S {faults,dummy}:W {faults,dummy}:G {faults:p,dummy}:p {faults:k,dummy}:u \
    {faults:G,dummy}:H {faults:u,dummy}:H {faults:k,dummy}:p {faults,dummy},{faults,minor-faults} {sched:sched_switch,faults}:k \
    {software/config=2/,dummy/name=x/}:I faults,faults faults,page-faults faults,software/config=2/ \
    faults/name=a/,faults/name=b/ faults:u,faults:k";

const OF_MSR: &str = "msr/tsc/ msr/TSC/ msr/event=0x0/ msr/tsc,name=x/ msr/tsc/u tsc TSC tsc/name=x/ tsc//";

const SAMPLED: &str = "faults faults:u faults:p faults:pp faults:ppp faults:P faults:D faults:e faults:I faults:G \
    faults/period=1000/ faults/period=1000/upp faults/freq=100/ faults/freq=100,period=7/ \
    faults/period=7,freq=100/ faults/call-graph=dwarf/ software/config=5,period=9/ mem:0x1000:w sched:sched_switch";

fn lab_with_perf() -> Option<Lab> {
    (have_root() && have_program("perf") && have_program("strace")).then(|| Lab::of(0))
}

fn assert_all_count_like_perf(spellings: &str) {
    let Some(lab) = lab_with_perf() else { return };
    for spelling in spellings.split_whitespace() {
        assert_counts_like_perf(&lab, spelling);
    }
}

#[test]
fn names_mean_what_they_mean_to_perf() {
    assert_all_count_like_perf(NAMES);
}

#[test]
fn modifiers_mean_what_they_mean_to_perf() {
    assert_all_count_like_perf(MODIFIERS);
}

#[test]
fn terms_mean_what_they_mean_to_perf() {
    assert_all_count_like_perf(TERMS);
    if Path::new("/sys/bus/event_source/devices/msr").exists() {
        assert_all_count_like_perf(OF_MSR);
        let window = Lab::new().window("record --json -e msr/tsc/u -- true");
        assert_says(window["counters"]["msr/tsc/u"]["why"].as_str().unwrap(), &["remove :u"]);
    }
}

#[test]
fn groups_and_repetitions_mean_what_they_mean_to_perf() {
    assert_all_count_like_perf(LISTS);
}

#[test]
fn sampled_events_mean_what_they_mean_to_perf_record() {
    let Some(lab) = lab_with_perf() else { return };
    for spelling in SAMPLED.split_whitespace() {
        let sampler = |command: &str| {
            let (ran, opens) = trace(&lab, command, spelling);
            let on_job = opens
                .into_iter()
                .rfind(|open| open.is_sampler && open.has_succeeded && open.fields.get("config") != Some(&9));
            let mut fields =
                on_job.unwrap_or_else(|| panic!("{command} with {spelling}: {}", ran.err)).fields;
            ignore_default_for_guests(spelling, &mut fields);
            fields
        };
        let perfs = sampler("perf record -B -N --no-bpf-event -c 77 -e \"$EVENTS\" true");
        assert_eq!(sampler("perftap record -c 77 --sample-event \"$EVENTS\" -- true"), perfs, "{spelling}");
        if spelling.contains("period=") {
            assert_eq!(sampler("perftap record -e \"$EVENTS\" -- true"), perfs, "{spelling}");
        }
    }
}

#[test]
fn what_perf_refuses_is_refused_with_the_right_reason() {
    let Some(lab) = lab_with_perf() else { return };
    for (spelling, reason) in [
        ("faults:pppp", "highest precision is ppp"),
        ("faults:uu", "given twice"),
        ("r1a:kz", "'z' is no modifier"),
        ("faults:u:k", "after one colon"),
        ("faults/event=1/", "page-faults has no \"event\""),
        ("faults/period=1k/", "not a number"),
        ("software/faults/", "software has no \"faults\""),
        ("nosuch/event=1/", "no PMU \"nosuch\""),
        ("{faults,{cs}}", "cannot hold another"),
        ("{faults,cs:D}", "for a whole group"),
        ("sched:nomatch*", "unknown event"),
        ("iTLB-stores", "unknown event"),
        ("mem:0x10:q", "not a breakpoint"),
    ] {
        let (perf, _) = trace(&lab, PERF_STAT, spelling);
        assert!(perf.status != 0 || perf.err.contains("<not supported>"), "perf takes {spelling}");
        let (perftap, _) = trace(&lab, PERFTAP_COUNTING, spelling);
        assert_eq!(perftap.status, 2, "{spelling}");
        assert_says(&perftap.err, &[reason]);
    }
}

#[test]
fn what_only_perf_can_do_is_refused_with_the_remedy() {
    let lab = Lab::new();
    for (options, remedy) in [
        ("-e faults:b", "leave it out"),
        ("-e faults/percore/", "a row for each CPU"),
        ("-e duration_time", "`seconds`"),
        ("-e faults/period=5/,cs/period=7/", "give -F 0 to only count"),
        ("--sample-event faults:S", "Sampler"),
        ("--sample-event '{faults,cs}:S'", "count the group with -e"),
        ("--sample-event faults/no-inherit/", "always follows new threads"),
        ("--sample-event faults/stack-size=4096/", "--stack-size"),
        ("--sample-event faults/call-graph=lbr/", "DWARF"),
        ("--sample-event faults/overwrite/", "--last"),
    ] {
        lab.fails(&format!("perftap record {options} -- true"), 2, &[remedy]);
    }
}

#[test]
fn spellings_that_perf_lacks_mean_the_obvious() {
    let Some(lab) = lab_with_perf() else { return };
    let ours = |spelling| counters(&trace(&lab, PERFTAP_COUNTING, spelling).1);
    for (spelling, plain) in [
        ("pagefaults", "faults"),
        ("backend-stall-cycles", "idle-cycles-backend"),
        ("frontend-stall-cycles", "idle-cycles-frontend"),
        ("Page_Faults:U", "faults:u"),
        ("llc-LOADS", "LLC-loads"),
        ("Sched:SCHED_Switch", "sched:sched_switch"),
        ("cpu/cycles,name=x/", "cycles"),
        ("mem:0x1000/8:w/name=x/u", "mem:0x1000/8:w:u"),
        ("duration_time,faults,user_time", "faults"),
    ] {
        let expected = ours(plain);
        assert_eq!((ours(spelling), expected.len()), (expected, 1), "{spelling}");
    }
}

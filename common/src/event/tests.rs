//! Tests of the parser, on a machine whose sysfs and tracefs are files of the test.

use perf_event_open_sys::bindings as sys;

use super::syntax::matches_pattern;
use super::*;

/// Returns the catalog of a machine with AMD's layout of event numbers, and with these further files.
fn machine_with(more: &[(&str, &str)]) -> (tempfile::TempDir, Catalog) {
    let root = tempfile::tempdir().unwrap();
    let files = [
        ("devices/cpu/type", "4\n"),
        ("devices/cpu/format/event", "config:0-7,32-35\n"),
        ("devices/cpu/format/umask", "config:8-15\n"),
        ("devices/cpu/format/inv", "config:23\n"),
        ("devices/cpu/format/ldlat", "config1:0-15\n"),
        ("devices/cpu/events/mem-loads", "event=0xcd,umask=0x1,ldlat=3\n"),
        ("devices/power/type", "11\n"),
        ("devices/power/format/event", "config:0-7\n"),
        ("devices/power/events/energy-pkg", "event=0x02\n"),
        ("devices/power/events/energy-pkg.scale", "2.3283064365386962890625e-10\n"),
        ("devices/power/events/energy-pkg.unit", "Joules\n"),
        ("devices/uncore_imc_0/type", "12\n"),
        ("devices/uncore_imc_1/type", "13\n"),
        ("devices/uncore_imc_free_running_0/type", "14\n"),
        ("tracing/events/sched/enable", "0\n"),
        ("tracing/events/sched/sched_switch/id", "301\n"),
        ("tracing/events/sched/sched_waking/id", "302\n"),
        ("tracing/events/btrfs/btrfs_COW_block/id", "400\n"),
    ];
    for (path, text) in files.iter().chain(more) {
        std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
        std::fs::write(root.path().join(path), text).unwrap();
    }
    let catalog = Catalog {
        devices: root.path().join("devices"),
        tracefs: vec![root.path().join("tracing")],
        look_up_in_libpfm: |name| match name {
            "L2_LINES_IN" => Some(EventCode::of(sys::PERF_TYPE_RAW, 0x07f1)),
            "L2_LINES_IN:S" => Some(EventCode::of(sys::PERF_TYPE_RAW, 0x02f1)),
            _ => None,
        },
    };
    (root, catalog)
}

fn names(text: &str) -> String {
    let (_root, catalog) = machine_with(&[]);
    let events = catalog.parse_sets(text).unwrap().concat();
    events.into_iter().map(|event| event.name).collect::<Vec<_>>().join(" ")
}

#[test]
fn reports_get_a_plain_and_distinct_name_for_each_event() {
    for (list, expected) in [
        (" Page_Faults, cs  cycles:U,", "page-faults context-switches cycles:u"),
        ("faults,page-faults", "page-faults page-faults#2"),
        (
            "{cycles,instructions},{cycles,r1a},cpu/event=0x1a/",
            "cycles instructions cycles#2 r1a cpu/event=0x1a/",
        ),
        ("cycles:ppu,r1a:kp,cs:", "cycles:upp r1a:kp context-switches"),
        ("ipc{cycles,instructions:k}:uDW", "cycles:u instructions:uk"),
        ("cycles/period=1000/u,cycles/config1=1/u,cpu/cycles,name=x/k", "cycles:u cycles/config1=1/u x"),
        ("mem-loads/ldlat=30/P,mem:8/8:w/name=x,period=2/", "cpu/mem-loads,ldlat=30/P x"),
        ("sched:*,*:btrfs_cow_?lock:k", "sched:sched_switch sched:sched_waking btrfs:btrfs_COW_block:k"),
        ("imc/config=4/", "uncore_imc_0/config=4/ uncore_imc_1/config=4/"),
        ("duration_time,LLC,L1-dcache-misses-store", "LLC-loads L1-dcache-store-misses"),
    ] {
        assert_eq!(names(list), expected);
    }
}

#[test]
fn reads_breakpoints() {
    let code = parse_event("mem:0x1000/8:w:u").unwrap().code;
    assert_eq!((code.config1, code.config2, code.breakpoint_access), (0x1000, 8, sys::HW_BREAKPOINT_W));
    for spelling in ["mem:", "mem:0x10/3", "mem:0x10:q", "mem:main"] {
        assert!(matches!(parse_event(spelling), Err(EventError::Breakpoint(_))), "{spelling}");
    }
}

#[test]
fn suggests_the_nearest_name_first() {
    let Err(EventError::Unknown { nearest, .. }) = parse_event("pagefualts") else { panic!() };
    assert_eq!(nearest[0], "page-faults");
}

#[test]
fn refuses_too_many_and_none() {
    let many: Vec<String> = (0..=MAX_EVENTS).map(|n| format!("mem:{}", n * 8)).collect();
    assert_eq!(parse_list(&many.join(",")), Err(EventError::TooMany));
    assert_eq!(parse_list(" , "), Err(EventError::Empty));
}

#[test]
fn reads_terms_and_names_from_sysfs() {
    let (_root, catalog) = machine_with(&[]);
    for (spelling, name, kind, config, config1) in [
        ("cpu/event=0x1c2,umask=2,inv/u", "cpu/event=0x1c2,umask=2,inv/u", 4, 0x1_0080_02c2, 0),
        ("cpu/mem-loads,ldlat=30,name=slow/", "slow", 4, 0x1cd, 30),
        ("MEM-LOADS:k", "cpu/mem-loads/:k", 4, 0x1cd, 3),
        ("cpu/r1a8/", "cpu/r1a8/", 4, 0x1a8, 0),
        ("cpu/instructions/", "cpu/instructions/", 0, 1, 0),
        ("Sched:Sched_Switch", "sched:sched_switch", 2, 301, 0),
        ("L2_LINES_IN:S", "L2_LINES_IN:S", 4, 0x02f1, 0),
        ("L2_LINES_IN:pp", "L2_LINES_IN:pp", 4, 0x07f1, 0),
    ] {
        let Event { name: found, code, .. } = catalog.parse_event(spelling).unwrap();
        assert_eq!((found.as_str(), code.kind, code.config, code.config1), (name, kind, config, config1));
    }
    let joules = Some(Scale { factor: 0.5_f64.powi(32), unit: "Joules".into() });
    for spelling in ["energy-pkg", "power/energy-pkg,name=x/"] {
        assert_eq!(catalog.parse_event(spelling).unwrap().scale, joules);
    }
    assert_eq!(catalog.parse_event("power/event=2/").unwrap().scale, None);
}

#[test]
fn a_generic_event_can_be_restricted_to_one_kind_of_core() {
    let (_root, catalog) =
        machine_with(&[("devices/cpu_atom/type", "10\n"), ("devices/cpu_atom/cpus", "8-15\n")]);
    let code = catalog.parse_event("cpu_atom/instructions/").unwrap().code;
    assert_eq!((code.kind, code.config, code.core_kind()), (0, 10 << 32 | 1, Some(10)));
}

#[test]
fn each_mistake_gets_its_own_reason_even_without_tracefs() {
    let (_root, mut catalog) = machine_with(&[]);
    let refusal = |catalog: &Catalog, spelling| catalog.parse_list(spelling).unwrap_err().to_string();
    assert!(refusal(&catalog, "sched:sched_swich").contains("nearest names are sched:sched_switch"));
    assert!(refusal(&catalog, "sched:sched_switch:z").contains("'z' is no modifier"));
    assert!(catalog.parse_event("sched:*").unwrap_err().to_string().contains("stands for 2"));
    catalog.tracefs.clear();
    for (spelling, phrase) in [
        ("cpu/umask=256/", "does not fit umask"),
        ("cpu/evnt=1/", "the nearest are event"),
        ("cycles/perod=1/", "the nearest are period"),
        ("power/cycles/", "power has no \"cycles\""),
        ("gpu/event=1/", "it has cpu"),
        ("cpu/event=1", "closing /"),
        ("r1a:kz", "'z' is no modifier"),
        ("mem-loads:z", "'z' is no modifier"),
        ("cycles:pppp", "highest precision"),
        ("{cycles:pp}:pp", "highest precision"),
        ("cycles:u:k", "after one colon"),
        ("r1a:k:p", "after one colon"),
        ("cycels:pp", "nearest names are cycles"),
        ("cycles/period=0/", "takes no samples"),
        ("cycles/stack-size=8192/", "--stack-size"),
        ("cycles/scale=nan/", "not a scale"),
        ("iTLB-stores", "unknown event"),
        ("{cycles,faults", "not closed"),
        ("{cycles,{faults}}", "cannot hold another"),
        ("{cycles,faults:D}", "whole group"),
        ("user_time", "user-time"),
        ("sched:sched_switch:p", "tracefs is not mounted"),
    ] {
        let refusal = refusal(&catalog, spelling);
        assert!(refusal.contains(phrase), "{spelling}: {refusal}");
    }
}

#[test]
fn any_list_can_be_spelled_for_an_agent_that_has_no_tables() {
    let (_root, catalog) = machine_with(&[]);
    let text = "{cycles, cpu/event=1,inv/k}:uDe mem:0x10/8:w,{r1a8:hGHIpppPSW};\
                sched:*,energy-pkg,cs/freq=9/,cs/period=9/";
    let sets = catalog.parse_sets(text).unwrap();
    let groups: Vec<_> = sets[0].iter().map(|event| event.group).collect();
    assert_eq!(groups, [Some(0), Some(0), None, Some(1)]);
    assert_eq!(parse_sets(&spell(&sets)), Ok(sets));
}

#[test]
fn wildcards_match_as_in_a_shell() {
    for pattern in ["*", "sys_*", "*_READ", "s?s*r*d", "*e*e*", "sys_enter_read**"] {
        assert!(matches_pattern(pattern, "sys_enter_read"), "{pattern}");
    }
    for pattern in ["", "sys_", "*_rea", "sys_enter_read?", "*x*"] {
        assert!(!matches_pattern(pattern, "sys_enter_read"), "{pattern}");
    }
}

//! Regions and `Counters` on the kernel's real PMU driver, against loops whose instructions are known.
//!
//! The guest's PMU has six counters and a cycle counter, and every instruction takes one cycle.

use perftap_tests::*;
use serde_json::Value;

const HOST: &str = "pmu_regions.c";
const MILLION: u64 = 1_000_000;

/// The instructions in one call of the host's region "step".
const STEP: u64 = 10_000;

fn guest() -> Guest {
    Guest::pmu().linked_hosts(&[HOST]).sysctl("kernel.perf_user_access", "1")
}

fn host_alone(lab: &Lab) -> Job {
    lab.launch(&format!("exec {}", linked_host(HOST)))
}

fn host_with_agent(lab: &Lab, options: &str) -> Job {
    lab.run(&format!("{options} -- {}", linked_host(HOST)))
}

/// Pins two events on the CPU for as long as the returned job lives.
fn leave_five_counters_free(root: &Lab) -> Job {
    let mut job = host_alone(root);
    job.have_done("pin 1");
    job
}

/// Returns the names of that many different events, all of which count instructions.
fn instruction_events(count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("r{number:x}0008")).collect()
}

#[track_caller]
fn numbers<const N: usize>(job: &mut Job, line: &str) -> [u64; N] {
    let answer = job.ask(line);
    println!("{line}: {answer}");
    let numbers: Vec<u64> = answer.split(' ').map(|word| word.parse().expect(&answer)).collect();
    numbers.try_into().unwrap()
}

/// Asserts that a count is no estimate, and exceeds `expected` by at most `excess`.
#[track_caller]
fn assert_exact(counter: &Value, expected: u64, excess: u64) {
    println!("{counter} for {expected}");
    assert_eq!(counter["status"], "ok", "{counter}");
    assert!(
        (expected..=expected + excess).contains(&counter["value"].as_u64().unwrap()),
        "{counter} for {expected}"
    );
}

#[track_caller]
fn assert_estimate(counter: &Value, expected: u64, tolerance: f64) {
    println!("{counter} for {expected}");
    assert_eq!(counter["status"], "scaled", "{counter}");
    assert_near(counter["value"].as_u64().unwrap(), expected, tolerance);
}

/// Returns the cells of the row that begins with `name`, in the first table of regions.
#[track_caller]
fn row<'a>(report: &'a str, name: &str) -> Vec<&'a str> {
    let mut lines = report.lines().skip_while(|line| !line.starts_with("Regions"));
    let line = lines.find(|line| line.trim_start().starts_with(name)).expect(report);
    line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect()
}

#[test]
fn on_five_free_counters_regions_and_their_window_are_both_exact() {
    if !guest().enter() {
        return;
    }
    let (root, lab) = (Lab::of(0), Lab::new());
    let _pinned = leave_five_counters_free(&root);
    let mut job = host_with_agent(&lab, "");

    // The job's first region comes when the window is already open.
    lab.start("");
    job.have_all_done(&["nest 50", "nest-in-thread 50"]);
    let window = lab.stop();
    for event in ["cycles", "instructions"] {
        assert_exact(&window["counters"][event], 400 * MILLION, 4 * MILLION);
        assert_exact(&window.region("outer")["counters"][event], 400 * MILLION, 40_000);
        assert_exact(&window.region("outer/inner")["counters"][event], 300 * MILLION, 30_000);
    }
    assert_eq!(window.region("outer")["ipc_status"], "ok");
    assert!((window.region("outer")["ipc"].as_f64().unwrap() - 1.0).abs() < 1e-4);
    let report = lab.sh("perftap report").out;
    println!("{report}");
    assert!(row(&report, "region").ends_with(&["cycles", "instructions", "IPC"]), "{report}");
    let [.., cycles, instructions, ipc] = row(&report, "inner")[..] else { panic!("{report}") };
    assert!(cycles.starts_with("300,0") && instructions.starts_with("300,0") && ipc == "1.00", "{report}");

    // Four events that fit leave regions one counter, and five leave them none.
    for (count, in_regions) in [(4, 1), (5, 0)] {
        let events = instruction_events(count);
        lab.start(&format!("-F 0 -e {}", events.join(",")));
        job.have_done("nest 50");
        let window = lab.stop();
        for (index, event) in events.iter().enumerate() {
            assert_exact(&window["counters"][event], 200 * MILLION, 400_000);
            let counter = &window.region("outer")["counters"][event];
            if index < in_regions {
                assert_exact(counter, 200 * MILLION, 20_000);
            } else {
                assert!(counter["status"] == "not-counted" && counter["value"].is_null(), "{counter}");
            }
        }
        let left_out = format!("{} in regions: the PMU has no counter left", events[in_regions..].join(", "));
        assert_says(&window.warnings(), &[&left_out, "name fewer events"]);
    }
}

#[test]
fn with_twelve_events_regions_have_them_all_and_mark_them_as_estimates() {
    if !guest().enter() {
        return;
    }
    let (root, lab) = (Lab::of(0), Lab::new());
    let _pinned = leave_five_counters_free(&root);
    let mut job = host_with_agent(&lab, "");
    let mut events = instruction_events(10);
    events.extend(["cycles", "instructions"].map(String::from));
    job.have_done("nest 1");
    lab.start(&format!("-F 0 -e {}", events.join(",")));
    job.have_all_done(&["nest 150", "steps 1"]);
    let window = lab.stop();
    for event in &events {
        assert_estimate(&window["counters"][event], 600 * MILLION, 0.01);
        assert_estimate(&window.region("outer")["counters"][event], 600 * MILLION, 0.01);
    }
    assert_eq!(window.region("outer")["ipc_status"], "scaled");
    assert!(window.list("scaled_metrics").contains(&"ipc".into()));

    // One step is shorter than a turn on the PMU, so at most one of the three groups has counted it.
    let counters = window.region("step")["counters"].as_object().unwrap().values();
    assert!(counters.filter(|counter| counter["status"] == "not-counted").count() >= 8);
    assert_says(&window.warnings(), &["in some regions: it never got a slot of the PMU"]);

    let report = lab.sh("perftap report --by region").out;
    println!("{report}");
    assert!(row(&report, "outer")[4..].iter().all(|cell| cell.starts_with('~')), "{report}");
    assert_says(&report, &events.iter().map(String::as_str).collect::<Vec<_>>());
    assert_says(&report, &["A ~ marks an estimate"]);
}

#[test]
fn a_busy_thread_reads_its_regions_in_user_space_until_it_may_not() {
    if !guest().enter() {
        return;
    }
    let lab = Lab::of(0);
    let mut job = host_with_agent(&lab, "-F 0 -e cycles:u,instructions:u");
    job.have_done("nest 1");
    lab.start("");
    job.have_done("steps 100");
    assert_eq!(numbers(&mut job, "pages"), [0]);
    job.have_done("steps 100");
    assert_eq!(numbers(&mut job, "pages"), [2]);
    let [before] = numbers(&mut job, "reads");
    job.have_all_done(&["steps 5000", "nest 50"]);
    let [after] = numbers(&mut job, "reads");
    assert!(after - before < 100, "{before} reads have become {after}");
    job.have_all_done(&["steps-in-child 400", "steps-losing-access 200"]);
    let window = lab.stop();
    for event in ["cycles:u", "instructions:u"] {
        assert_exact(&window.region("outer")["counters"][event], 200 * MILLION, 20_000);
        assert_exact(&window.region("step")["counters"][event], 6000 * STEP, 6000 * 3000);
    }

    // The thread still has its pages, but their events must have left the PMU.
    set_sysctl("kernel.perf_user_access", "1");
    let events = instruction_events(6);
    lab.start(&format!("-e {}", events.join(",")));
    numbers::<1>(&mut job, "pages");
    let window = lab.stop();
    assert!(events.iter().all(|event| window["counters"][event]["status"] == "ok"), "{}", window["counters"]);

    // Each window's end preempts the thread somewhere in a region's edge, and disables its events.
    let lab = Lab::of(0);
    let mut job = host_with_agent(&lab, "-F 0 -e cycles:u,instructions:u");
    job.have_all_done(&["step-for-ever", "windows 20"]);
    job.kill();
}

#[test]
fn counters_are_read_in_user_space_and_never_harm_the_program() {
    if !guest().enter() {
        return;
    }
    let (root, lab) = (Lab::of(0), Lab::new());
    let mut job = host_alone(&lab);
    job.have_done("open 1");
    // The longer loop passes the point at which the kernel reloads a register of 32 bits.
    for instructions in [100 * MILLION, 2200 * MILLION] {
        let [counted, reads] = numbers(&mut job, &format!("count {instructions}"));
        assert!((instructions..instructions + instructions / 10_000).contains(&counted) && reads == 0);
    }
    job.have_all_done(&["misuse-in-thread", "misuse-in-child", "close"]);
    assert_eq!(numbers(&mut job, "pages"), [0]);

    // The pages take at most an eighth of the memory that the process may lock.
    let mut limited = lab.launch(&format!("ulimit -l 32; exec {}", linked_host(HOST)));
    limited.have_done("open 1");
    assert_eq!(numbers(&mut limited, "pages"), [1]);
    assert_eq!(numbers::<2>(&mut limited, "count 1000")[1], 2);

    let mut job = host_alone(&root);
    job.have_done("open 1");
    let [fewest, most] = numbers(&mut job, "count-toggling-access 20000");
    assert!(fewest > 0 && most < 5000);
    let [counted, reads] = numbers(&mut job, "count-losing-access 10000000");
    assert!((10 * MILLION..10 * MILLION + 5000).contains(&counted) && reads == 2);
}

#[test]
fn instructions_and_whole_cpus_are_counted_in_every_language() {
    if !guest().enter() {
        return;
    }
    let (root, lab) = (Lab::of(0), Lab::new());
    for user_access in ["0", "1"] {
        set_sysctl("kernel.perf_user_access", user_access);
        let mut in_c = host_alone(&lab);
        let mut in_rust = lab.launch(&format!("exec {}", staged("regions-rs")));
        for job in [&mut in_c, &mut in_rust] {
            assert!((1..50).contains(&numbers::<1>(job, "instructions 0")[0]));
        }
        assert!((MILLION..MILLION + 50).contains(&numbers::<1>(&mut in_c, "instructions 1000000")[0]));
    }

    let [counted] = numbers(&mut host_alone(&root), "count-cpu 100000000");
    assert!((100 * MILLION..101 * MILLION).contains(&counted));
    assert_says(&host_alone(&lab).ask("count-cpu 1000"), &["CPU 0", "needs root, CAP_PERFMON"]);

    install_python_package(&root);
    root.sh(&format!(
        "cp \"$(perftap lib-path)\" perftap/ && PYTHONPATH=. python3 -B {}",
        staged("test_pmu.py")
    ));
}

/// Writes the package's modules to the lab's directory, since a guest has neither the wheel nor the source.
fn install_python_package(lab: &Lab) {
    std::fs::create_dir(lab.path("perftap")).unwrap();
    macro_rules! install {
        ($($module:literal)*) => {$(
            let source = include_str!(concat!("../../agent/python/perftap/", $module, ".py"));
            std::fs::write(lab.path(concat!("perftap/", $module, ".py")), source).unwrap();
        )*};
    }
    install!("__init__" "_command" "_counters" "_decorating" "_errors" "_frames" "_inside" "_library");
    install!("_recording" "_regions" "_session" "instruction_counter");
    install!("_block" "_compiling" "_dump" "_source" "_stacks");
}

#[test]
fn the_tests_that_take_another_branch_with_a_pmu_pass_on_one() {
    Guest::pmu().hosts(&["worker.c"]).run(&[
        "counting::a_missing_pmu_is_said_and_a_present_one_counts",
        "libraries::instructions_are_counted_or_the_error_names_the_pmu",
    ]);
}

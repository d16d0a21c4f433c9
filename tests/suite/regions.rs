//! Regions and embedding, from C, Rust and Python.

use perftap_tests::*;

/// Returns the command lines of the same host in C, Rust and Python.
fn hosts() -> Vec<String> {
    let in_python = python().map(|python| format!("{python} {}", staged("regions.py")));
    [linked_host("regions.c"), staged("regions-rs")].into_iter().chain(in_python).collect()
}

fn c_host(lab: &Lab) -> Job {
    lab.run(&format!("-- {}", linked_host("regions.c")))
}

fn without_launcher(lab: &Lab, host: &str) -> Job {
    lab.launch(&format!("unset PERFTAP_SESSION; exec {host}"))
}

/// Has the host do something in a window that counts its page faults and its stores to one word.
fn measure(lab: &Lab, job: &mut Job, lines: &[&str]) -> Window {
    let address = job.ask("address");
    lab.window_over(job, &format!("-e page-faults,task-clock,mem:{address}/8:w"), lines)
}

/// Asserts a region's calls, and its inclusive and exclusive pages.
#[track_caller]
fn assert_region(window: &Window, path: &str, calls: u64, pages: [u64; 2]) {
    let region = window.region(path);
    assert_eq!(region["calls"], calls, "{path}");
    for (counters, pages) in ["counters", "self_counters"].into_iter().zip(pages) {
        let counters = region[counters].as_object().unwrap();
        let faults = counters["page-faults"]["value"].as_u64().unwrap();
        // A new thread or process also faults in its stack and its code.
        assert!(
            (pages..=pages + pages / 100 + 20).contains(&faults),
            "{path}: {faults} faults for {pages} pages"
        );
        for (_, stores) in counters.iter().filter(|(name, _)| name.starts_with("mem:")) {
            assert_eq!(stores["value"], pages / 5, "{path}");
        }
    }
}

#[track_caller]
fn assert_nested(window: &Window, times: u64) {
    assert_region(window, "outer", 3 * times, [12_750 * times, 3000 * times]);
    assert_region(window, "outer/inner", 6 * times, [9750 * times, 6750 * times]);
    assert_region(window, "outer/inner/leaf", 6 * times, [3000 * times; 2]);
}

#[test]
fn nested_regions_have_their_known_counts_in_every_language() {
    each_user(|lab| {
        for host in hosts() {
            let mut job = lab.run(&format!("-- {host}"));
            for _ in 0..2 {
                let window = measure(lab, &mut job, &["nest"]);
                assert_nested(&window, 1);
                assert_eq!(window.region_paths(), ["outer", "outer/inner", "outer/inner/leaf"]);
                let wall = |path| window.region(path)["wall_ns"].as_u64().unwrap();
                assert!(
                    wall("outer/inner") < wall("outer")
                        && wall("outer") < window["duration_ns"].as_u64().unwrap()
                );
            }
            job.finish();
        }
    });
}

#[test]
fn a_region_is_not_charged_for_our_own_page_faults() {
    let lab = Lab::new();
    let mut job = c_host(&lab);
    job.have_done("nest");
    let window = measure(&lab, &mut job, &["nest"]);
    assert_eq!(window.region("outer")["counters"]["page-faults"]["value"], 12_750);
}

#[test]
fn threads_and_children_count_however_they_end() {
    let lab = Lab::new();
    let mut job = c_host(&lab);
    let window = measure(&lab, &mut job, &["threads 4", "threads 2", "thread-leaves-open", "killed-child"]);
    assert_nested(&window, 7);
    assert_region(&window, "left open", 2, [1000; 2]);

    lab.start("");
    job.have_done(&format!("system echo nest | {} > /dev/null", staged("regions-rs")));
    assert_nested(&lab.stop(), 1);
    assert_eq!(lab.agents().len(), 1);
}

#[test]
fn workers_of_a_python_pool_count_with_no_launcher() {
    let Some(python) = python() else { return };
    let lab = Lab::new();
    let mut job = without_launcher(&lab, &format!("{python} {}", staged("regions.py")));
    job.have_done(&format!("init {}", lab.session));
    for method in ["fork", "spawn"] {
        lab.start("");
        job.have_done(&format!("pool {method}"));
        let window = lab.stop();
        assert_eq!(window.region("outer/inner")["calls"], 12);
        // The interpreter of a forked child copies the pages that it first writes to.
        assert_near(
            window.region("outer")["counters"]["page-faults"]["value"].as_u64().unwrap(),
            25_500,
            0.02,
        );
    }
}

#[test]
fn a_region_is_clipped_to_the_window() {
    let lab = Lab::new();
    let mut job = c_host(&lab);
    job.have_all_done(&["begin outer", "begin inner", "work 5000"]);
    let untouched = measure(&lab, &mut job, &["work 1000"]);
    assert_region(&untouched, "outer", 1, [1000, 0]);
    assert_region(&untouched, "outer/inner", 1, [1000; 2]);
    assert!(untouched.region("outer")["wall_ns"].as_u64() <= untouched["duration_ns"].as_u64());

    job.have_done("work 5000");
    let crossed = measure(&lab, &mut job, &["work 3000", "end", "work 2000", "begin last", "work 500"]);
    job.have_all_done(&["work 5000", "end", "end"]);
    assert_region(&crossed, "outer", 1, [5500, 2000]);
    assert_region(&crossed, "outer/inner", 1, [3000; 2]);
    assert_region(&crossed, "outer/last", 1, [500; 2]);
    assert_eq!(measure(&lab, &mut job, &["work 100"]).region_paths(), [""; 0]);
}

#[test]
fn a_panic_or_an_exception_leaves_the_tree_right() {
    for host in hosts().into_iter().skip(1).chain([linked_host("guard.cpp")]) {
        let lab = Lab::new();
        let mut job = lab.run(&format!("--start -- {host}"));
        job.have_all_done(&["unwind", "unwind"]);
        let window = lab.stop();
        assert_eq!(window.region_paths(), ["outer", "outer/after", "outer/doomed", "outer/doomed/forgotten"]);
        assert!(window.list("regions").iter().all(|region| region["calls"] == 2), "{host}");
    }
}

#[test]
fn python_tasks_and_generators_have_regions_and_windows_of_their_own() {
    let Some(python) = python() else { return };
    each_user(|lab| _ = lab.sh(&format!("{python} -B {}", staged("test_coroutines.py"))));
}

#[test]
fn recursion_is_followed_to_the_limit_and_then_folded() {
    let lab = Lab::new();
    let mut job = c_host(&lab);
    let window = measure(&lab, &mut job, &["recurse 1100", "nest"]);
    assert_nested(&window, 1);
    assert_region(&window, &["again"; 1024].join("/"), 1, [77 * 5; 2]);
    assert_says(&window.warnings(), &["a depth of 1024"]);
}

#[test]
fn a_million_names_meet_the_limit_and_a_warning() {
    let lab = Lab::new();
    let mut job = c_host(&lab);
    job.have_all_done(&["begin all", "names 1000000"]);
    let before = Footprint::of(job.pid).peak_kib;
    lab.start("-F 0 -e page-faults");
    job.have_done("names 1000000");
    let window = lab.stop();
    assert_eq!(window.list("regions").len(), 4096);
    assert_says(&window.warnings(), &["limit of 4096 distinct paths", "reads of counters in read-bytes"]);
    assert!(Footprint::of(job.pid).peak_kib < before + 16 * 1024);
}

#[test]
fn the_regions_own_share_of_read_bytes_is_said() {
    let lab = Lab::new();
    let mut job = c_host(&lab);
    lab.start("-F 0");
    job.have_done("names 1000");
    assert_says(&lab.stop().warnings(), &["read-bytes includes the regions' reads"]);
}

#[test]
fn null_and_broken_arguments_are_harmless() {
    let lab = Lab::new();
    let mut job = c_host(&lab);
    job.have_done("abuse");
    let window = measure(&lab, &mut job, &["abuse", "nest"]);
    assert_nested(&window, 1);
    assert_eq!(window.region(&format!("(null)/\u{fffd}\u{fffd}//{}", "x".repeat(255)))["calls"], 1);
    assert_eq!(job.finish().err, "");
}

#[test]
fn the_job_may_close_our_descriptors_and_use_their_numbers() {
    let lab = Lab::new();
    let mut job = c_host(&lab);
    let lines = [
        "begin all",
        "work 1000",
        "first-descriptor",
        "reuse-descriptors",
        "reuse-descriptors",
        "work 1000",
        "end",
    ];
    let window = measure(&lab, &mut job, &lines);
    assert_region(&window, "all", 1, [3000, 2000]);
    assert_region(&window, "all/reused", 2, [1000; 2]);
}

#[test]
fn samples_can_be_chosen_by_region() {
    let lab = Lab::new();
    let mut job = c_host(&lab);
    lab.start("");
    job.have_done("split 1500");
    let whole = lab.stop();
    let within = |region| lab.window(&format!("report --json --region {region}"));
    let (solve, write) = (within("solve"), within("step/write"));
    assert_eq!([solve.function("light", "self"), write.function("heavy", "self")], [0, 0]);
    // On a crowded machine the agent can fall behind, and then says how many it could not place.
    if !whole.warnings().contains("in no region") {
        assert_eq!(solve.function("heavy", "self"), whole.function("heavy", "self"));
    }
    assert!(solve.samples() > 100 && write.samples() > 100);
    assert_eq!(whole.region("step")["samples"], within("step").samples());
    assert_says(
        &lab.sh("perftap report --region solve").out,
        &["in region solve", "Regions", "step", "solve"],
    );
    lab.fails("perftap report --region olve", 1, &["no region olve"]);
}

#[test]
fn an_outside_agent_gets_regions_too() {
    let host = linked_host("regions.c");
    let lab = Lab::new();
    let mut job = lab.run(&format!("--outside -- {host}"));
    assert_nested(&measure(&lab, &mut job, &["nest"]), 1);

    let lab = Lab::new();
    lab.sh(&format!("printf 'init other\\nnest\\n' | perftap record -- {host}"));
    assert_nested(&lab.report()[0], 1);

    let lab = Lab::new();
    let mut job = without_launcher(&lab, &host);
    job.have_all_done(&["begin before", "start-fails"]);
    lab.sh(&format!("perftap attach {} && perftap start", job.pid));
    wait_until("the job has found its agent", || {
        job.have_done("recurse 1");
        lab.report()[0].region_paths() == ["before", "before/again"]
    });
}

#[test]
fn a_program_starts_its_agent_and_takes_its_own_windows() {
    for host in hosts() {
        let lab = Lab::new();
        let mut job = without_launcher(&lab, &host);
        let init = format!("init {}", lab.session);
        job.have_all_done(&[
            &init,
            "window first",
            "start second",
            "window ignored",
            "nest",
            "stop",
            "stop",
            "shutdown",
        ]);
        assert!(!lab.board().exists());
        job.have_all_done(&["nest", &init, "start last", "nest"]);
        assert_eq!(job.finish().status, 0);
        let windows = lab.report();
        assert_eq!(windows.len(), 3);
        for (window, (label, times)) in windows.iter().zip([("first", 1), ("second", 2), ("last", 1)]) {
            assert_eq!(window["label"], label);
            window.assert_complete();
            assert_nested(window, times);
        }
    }
}

#[test]
fn a_program_that_is_also_preloaded_has_one_agent() {
    for host in hosts() {
        let lab = Lab::new();
        let mut job = lab.run(&format!("-- {host}"));
        job.have_all_done(&[&format!("init {}-other", lab.session), "shutdown"]);
        job.have_done(&format!("init {}", lab.session));
        assert_eq!(job.threads().len(), 2, "{host}");
        job.have_done("window own");
        assert_nested(&lab.report()[0], 1);
    }
}

#[test]
fn a_linked_agent_comes_back_after_unshare() {
    if have_root() {
        let lab = Lab::of(0);
        let mut job = without_launcher(&lab, &linked_host("regions.c"));
        job.have_all_done(&[&format!("init {}", lab.session), "nest", "unshare"]);
        assert_nested(&measure(&lab, &mut job, &["nest"]), 1);
    }
}

#[test]
fn nvtx_annotations_become_regions_unless_another_tool_wants_them() {
    let Some(python) = python() else { return };
    let lab = Lab::new();
    let mut job = lab.run(&format!("-- {python} {}", staged("regions.py")));
    job.have_done("annotate");
    let window = measure(&lab, &mut job, &["annotate"]);
    assert_region(&window, "outer", 1, [3000, 1000]);
    assert_region(&window, "outer/inner", 1, [2000; 2]);
    assert_region(&window, "outer/inner/here", 1, [0; 2]);
    assert_region(&window, "transfer", 1, [2500; 2]);
    lab.sh(&format!("echo annotate | perftap record -s other -- {python} {}", staged("regions.py")));
    assert_eq!(lab.window("report -s other --json").region_paths(), window.region_paths());
    let theirs = lab.sh("NVTX_INJECTION64_PATH=/opt/tool.so perftap run -- printenv NVTX_INJECTION64_PATH");
    assert_eq!(theirs.out, "/opt/tool.so\n");
}

#[test]
fn roctx_annotations_become_regions_and_still_reach_roctx() {
    let lab = Lab::new();
    let source = staged("roctx.c");
    lab.sh(&format!(
        "cc -shared -fPIC -DLIBRARY {source} -Wl,-soname,libroctx64.so.4 -o libroctx64.so.4 &&
         cc {source} -pthread libroctx64.so.4 -Wl,-rpath,$PWD -o program &&
         cc -shared -fPIC {source} -pthread libroctx64.so.4 -Wl,-rpath,$PWD -o module.so"
    ));
    for program in ["./program", "python3 -c 'import ctypes; ctypes.CDLL(\"./module.so\").annotated()'"] {
        assert_eq!(lab.sh(&format!("perftap run --start -- {program}")), lab.sh(program));
        let window = lab.report().pop().unwrap();
        assert_eq!(window.region_paths(), ["outer", "outer/inner", "outer/inner/here", "transfer"]);
    }
}

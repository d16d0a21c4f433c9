//! Names are right or absent, never wrong.

use perftap_tests::*;

fn build_plugin(lab: &Lab, name: &str, flags: &str) {
    let source = staged("plugin.c");
    lab.sh(&format!(
        "cc -O2 -g -fno-toplevel-reorder -shared -fPIC -DNAME={name} {flags} {source} -o {name}.so"
    ));
}

/// Takes a window while the job works in a library.
fn call(lab: &Lab, job: &mut Job) -> Window {
    lab.window_over(job, "", &["call 200"])
}

#[test]
fn demangles_cpp() {
    let lab = Lab::new();
    if have_program("c++") {
        lab.sh(&format!("c++ -O2 {} -o shapes", staged("shapes.cpp")));
        assert!(
            lab.window("record --json -- ./shapes").share_under("void geometry::grind<long>(long)") > 0.8
        );
    }
}

#[test]
fn stripped_code_is_one_function_and_not_its_neighbour() {
    let lab = Lab::new();
    build_plugin(&lab, "secret", "");
    let symbols = lab.sh("nm secret.so && strip secret.so").out;
    let address =
        symbols.lines().find(|line| line.ends_with(" secret")).unwrap()[..16].trim_start_matches('0');
    let mut job = lab.worker("");
    job.have_done("load ./secret.so");
    let window = call(&lab, &mut job);
    assert!(window.share_under(&format!("secret.so+0x{address}")) > 0.9 && window.share_under("entry") > 0.9);
    assert_eq!(window.function("exported_neighbour", "total"), 0);
}

#[test]
fn code_after_a_symbol_within_a_function_is_still_that_functions() {
    let lab = Lab::new();
    build_plugin(&lab, "outer", "-DHOLDS_A_SYMBOL -g0 -fno-asynchronous-unwind-tables");
    let mut job = lab.worker("");
    job.have_done("load ./outer.so");
    assert!(call(&lab, &mut job).function("outer", "self") > 150);
}

/// Clang writes no `.debug_aranges` unless it is asked to.
#[test]
fn finds_lines_in_debug_information_that_has_no_index_of_addresses() {
    let lab = Lab::new();
    build_plugin(&lab, "alpha", "");
    lab.sh("objcopy --remove-section .debug_aranges alpha.so");
    let mut job = lab.worker("");
    job.have_done("load ./alpha.so");
    assert_says(&call(&lab, &mut job)["lines"][0].to_string(), &["plugin.c", "alpha"]);
}

#[test]
fn finds_a_separate_debug_file_and_refuses_another_builds() {
    let lab = Lab::new();
    build_plugin(&lab, "alpha", "");
    build_plugin(&lab, "beta", "");
    lab.sh("objcopy --only-keep-debug --compress-debug-sections alpha.so alpha.debug && strip alpha.so");
    lab.sh("objcopy --add-gnu-debuglink=alpha.debug alpha.so");
    let mut job = lab.worker("");
    job.have_done("load ./alpha.so");
    assert!(call(&lab, &mut job).function("alpha", "self") > 150);

    lab.sh("id=$(readelf -n alpha.so | sed -n 's/.*Build ID: //p'); at=debug/.build-id/$(echo $id | cut -c-2); mkdir -p $at
            mv alpha.debug $at/$(echo $id | cut -c3-).debug; objcopy --only-keep-debug beta.so alpha.debug");
    let window = call(&lab, &mut job);
    assert_eq!(window.function("alpha", "total") + window.function("beta", "total"), 0);

    lab.sh("rm perftap-*/window-0002/*.names");
    let by_build_id = Window::all(&lab.json("PERFTAP_DEBUG_DIRS=debug perftap report --json -w 2"));
    assert!(by_build_id[0].function("alpha", "self") > 150);
}

#[test]
fn tells_apart_libraries_that_take_turns_at_one_address() {
    let lab = Lab::new();
    build_plugin(&lab, "alpha", "");
    build_plugin(&lab, "beta", "");
    let mut job = lab.worker("");
    lab.start("");
    for _ in 0..10 {
        job.have_all_done(&["load ./alpha.so", "call 60", "unload", "load ./beta.so", "call 20", "unload"]);
    }
    let window = lab.stop();
    assert!((window.function("alpha", "self") as f64 / window.samples() as f64 - 0.75).abs() < 0.08);
    assert!((window.function("beta", "self") as f64 / window.samples() as f64 - 0.25).abs() < 0.08);
}

#[test]
fn a_library_that_is_replaced_on_disk_never_gets_the_new_ones_names() {
    for flags in ["", "-Wl,--build-id=none"] {
        each_user(|lab| {
            build_plugin(lab, "alpha", flags);
            build_plugin(lab, "beta", flags);
            let mut job = lab.worker("");
            job.have_done("load ./alpha.so");
            lab.sh("mv beta.so alpha.so");
            let window = call(lab, &mut job);
            assert_eq!(window.function("beta", "total"), 0);
            // The library's unwind rules are still in the job's memory, and root can still reach the file.
            assert!(window.whole_share() > 0.99 && window.share_under("main") > 0.99);
            match lab.uid {
                0 => assert!(window.function("alpha", "self") > 150),
                _ => assert_says(&window.warnings(), &["alpha.so has no names"]),
            }
        });
    }
}

#[test]
fn a_library_that_is_rewritten_in_place_never_gets_the_new_ones_names() {
    let lab = Lab::new();
    build_plugin(&lab, "alpha", "");
    build_plugin(&lab, "beta", "");
    // With rare samples and no flush, nothing is read until the file has changed.
    let mut job = lab.worker("--flush 1h -F 20");
    lab.start("");
    job.have_all_done(&["load ./alpha.so", "call 200", "unload", "system cp -p beta.so alpha.so"]);
    let window = lab.stop();
    assert!(window.samples() > 0);
    assert_eq!(window.function("beta", "total"), 0);
}

#[test]
fn a_library_that_is_truncated_does_not_harm_the_job() {
    let lab = Lab::new();
    build_plugin(&lab, "alpha", "");
    // With no flush, the agent does not copy the library's symbols before the file is emptied.
    let mut job = lab.worker("--flush 1h");
    lab.start("");
    job.have_all_done(&["load ./alpha.so", "call 100", "unload", "system : > alpha.so", "split 100"]);
    assert_says(&lab.stop().warnings(), &["alpha.so has no names"]);
    assert_eq!(job.finish().status, 0);
}

#[test]
fn packed_debug_information_reads_the_same_from_its_kept_copy() {
    let lab = Lab::new();
    lab.sh(&format!("cc -O2 -g3 -gz -pthread -fno-eliminate-unused-debug-types -include linux/bpf.h -include linux/nl80211.h {} -o job -ldl", staged("worker.c")));
    lab.sh("export PERFTAP_LIBRARY_DIR=$PWD/own; echo split 200 | perftap record -- ./job");
    let report = || lab.json("rm perftap-*/*/*.names; PERFTAP_LIBRARY_DIR=$PWD/own perftap report --json");
    let from_copy = report();
    assert_says(&from_copy["windows"][0]["lines"].to_string(), &["worker.c", "inlined_loop"]);
    lab.sh("truncate -c -s 100 own/inflated/* && ls own/inflated/*");
    assert_eq!(report(), from_copy);
}

#[test]
fn a_program_that_was_deleted_keeps_its_names_while_it_runs() {
    let lab = Lab::new();
    lab.sh(&format!("cp {} gone", host("worker")));
    let mut job = lab.run("-- ./gone");
    lab.sh("rm gone");
    lab.start("");
    job.have_done("split 200");
    assert!(lab.stop().share_under("heavy") > 0.5);
}

/// `tests/hosts/jit.c` in an open window, and its perf map, which is removed at the end.
struct Jit<'a> {
    lab: &'a Lab,
    job: Job,
    map: String,
    /// The addresses of its two pieces of code.
    code: Vec<String>,
}

impl<'a> Jit<'a> {
    fn new(lab: &'a Lab) -> Self {
        let mut job = lab.run(&format!("--start --flush 20ms -- {}", host("jit")));
        let code = job.line().split(' ').map(String::from).collect();
        Self { lab, map: format!("/tmp/perf-{}.map", job.pid), job, code }
    }

    /// Runs a shell line in which `$map` is the map, and `$a` and `$b` begin a line for each piece.
    fn sh(&self, line: &str) {
        self.lab.sh(&format!("map={}; a='{} 100'; b='{} 100'; {line}", self.map, self.code[0], self.code[1]));
    }

    /// Runs a piece for 200 ms of CPU time, and waits until its samples are in the recording.
    fn run(&mut self, piece: usize) {
        self.job.have_done(&format!("{piece} 200"));
        let length = || self.lab.report()[0]["duration_ns"].as_u64();
        for _ in 0..2 {
            let before = length();
            wait_until("the window is flushed", || length() > before);
        }
    }
}

impl Drop for Jit<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.map);
    }
}

#[test]
fn a_perf_map_that_is_rewritten_gives_the_new_names() {
    const PADDING: &str = "seq -f '%.0f0 8 padding' 1000 4000";
    let long = |first, last| format!("(echo $a {first}; {PADDING}; {last}) > $map");
    let cases = [
        ("echo $a first > $map", "echo $a later > $map", 0),
        ("echo $a first > $map", "echo $a later 1<> $map", 0),
        ("echo $a first > $map", "(echo $a later; echo 10 8 more) > $map", 0),
        ("(echo 10 8 more; echo $a first) > $map", "echo $a later > $map", 0),
        ("echo $a first > $map", "echo $a later > $map.new; mv $map.new $map", 0),
        ("echo $a first > $map", "rm $map; (echo $a later; echo 10 8 more) > $map", 0),
        ("(echo $a first; echo $b later) > $map", "(echo $b later; echo $a first; echo 10 8 more) > $map", 1),
        (&long("first", "true"), &long("later", "echo 10 8 more"), 0),
    ];
    for (before, rewrite, piece) in cases {
        let lab = Lab::new();
        let mut jit = Jit::new(&lab);
        jit.sh(before);
        jit.run(0);
        jit.sh(rewrite);
        jit.run(piece);
        let window = lab.stop();
        let [first, later] = ["first", "later"].map(|name| window.share_under(name));
        assert!(
            (0.4..0.6).contains(&first) && (0.3..0.6).contains(&later),
            "after `{rewrite}` the shares are {first} and {later}"
        );
    }
}

#[test]
fn a_perf_map_that_is_emptied_gives_no_names() {
    let lab = Lab::new();
    let mut jit = Jit::new(&lab);
    jit.sh("echo $a first > $map");
    jit.run(0);
    jit.sh(": > $map");
    jit.run(0);
    assert!((0.4..0.6).contains(&lab.stop().share_under("first")));
}

#[test]
fn only_the_end_of_a_huge_perf_map_is_read() {
    each_user(|lab| {
        let mut jit = Jit::new(lab);
        jit.sh("echo $a first > $map; truncate -s 20G $map; (echo; echo $b later) >> $map");
        jit.run(0);
        jit.run(1);
        let window = lab.stop();
        window.assert_complete();
        assert!(window.function("first", "total") == 0 && window.share_under("later") > 0.4);
        assert_says(&window.warnings(), &[&jit.map, "only the functions in its last 32 MiB have names"]);
        assert!(Footprint::of(jit.job.pid).peak_kib < 32 << 10);
    });
}

#[test]
fn functions_past_the_limit_of_perf_maps_are_said_to_have_no_names() {
    let lab = Lab::new();
    let mut jit = Jit::new(&lab);
    jit.sh("(echo $a first; seq -f '%.0f0 8 padding' 200000; echo $b later) > $map");
    jit.run(0);
    jit.run(1);
    let window = lab.stop();
    assert!(window.function("first", "total") > 0, "{}", window.warnings());
    assert_eq!(window.function("later", "total"), 0);
    assert_says(&window.warnings(), &[&jit.map, "past 200000 functions"]);
}

//! Names are right or absent, never wrong.

use perftap_tests::*;

fn build_plugin(lab: &Lab, name: &str, flags: &str) {
    let source = staged("plugin.c");
    lab.sh(&format!(
        "cc -O2 -g -fno-toplevel-reorder -shared -fPIC -DNAME={name} {flags} {source} -o {name}.so"
    ));
}

/// A window over a library's work.
fn call(lab: &Lab, job: &mut Job) -> Window {
    lab.start("");
    job.have_done("call 200");
    lab.stop()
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

/// Clang writes no such index unless it is asked to.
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
            // Its unwind rules are still in the job's memory, and root can still reach the file.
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
    let mut job = lab.worker("");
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

//! Tests which symbols, libraries and resources the agent brings into a job, and that it leaks none.

use std::collections::BTreeSet;

use perftap_tests::*;

fn assert_needs_only_libc_and(lab: &Lab, library: &str, others: &[&str]) {
    let needed = lab.sh(&format!("readelf -d {library} | grep NEEDED")).out;
    let allowed = [&["[libc.", "[ld-", "[libdl.", "[libpthread.", "[librt."], others].concat();
    assert!(needed.lines().all(|line| allowed.iter().any(|name| line.contains(name))), "{needed}");
}

#[test]
fn the_library_exports_only_its_hooks_and_its_header_and_needs_only_libc() {
    let lab = Lab::new();
    let exports = lab.sh("nm -D --defined-only -j $(perftap lib-path)").out;
    let hooks = "_Exit _exit capset daemon execl execle execlp execv execve execveat execvp execvpe fexecve \
                 initgroups setegid seteuid setgid setgroups setregid setresgid setresuid setreuid setuid \
                 mlockall quick_exit setns setsid unshare InitializeInjectionNvtx2 PerftapGpuHooks \
                 roctxProfilerPause roctxProfilerResume roctxMarkA roctxRangePop roctxRangePushA roctxRangeStartA roctxRangeStop";
    let declared =
        lab.sh("grep -o 'perftap_[a-z_]*(' $(perftap lib-path --include-dir)/perftap.h | tr -d '('").out;
    let expected: BTreeSet<&str> = hooks.split(' ').chain(declared.lines()).collect();
    assert_eq!(exports.lines().collect::<BTreeSet<_>>(), expected);
    assert_needs_only_libc_and(&lab, "$(perftap lib-path)", &[]);
    assert!(lab.sh("stat -c %s $(perftap lib-path)").out.trim().parse::<u64>().unwrap() < 2 << 20);
}

#[test]
fn the_tracers_export_only_what_their_runtimes_look_for_and_link_no_vendors_library() {
    let lab = Lab::new();
    let tracers = "InitializeInjection clDeinitLayer clGetLayerInfo clInitLayer clInitLayerWithProperties \
                   perftap_rocm_configure";
    for (name, expected) in [("gpu", tracers), ("rocm", "rocprofiler_configure")] {
        let library = format!("$(dirname $(perftap lib-path))/libperftap-{name}.so");
        let exports = lab.sh(&format!("nm -D --defined-only -j {library}")).out;
        assert_eq!(exports.lines().collect::<BTreeSet<_>>(), expected.split(' ').collect());
        // Every GPU runtime has loaded libgcc_s already.
        assert_needs_only_libc_and(&lab, &library, &["[libgcc_s."]);
    }
}

#[test]
fn the_agent_has_few_dependencies() {
    let mut tree = std::process::Command::new(env!("CARGO"));
    tree.args([
        "tree",
        "--locked",
        "-p",
        "perftap-agent",
        "-e",
        "normal",
        "--depth",
        "1",
        "--prefix",
        "none",
    ]);
    let tree = Ran::of(tree.current_dir(repository()), BUILD_TIMEOUT).out;
    let names: BTreeSet<&str> = tree.lines().skip(1).filter_map(|line| line.split(' ').next()).collect();
    let expected = "dlmalloc env_logger foldhash gimli libc log nix object parking_lot perf-event-open-sys perftap-common thiserror";
    assert_eq!(names, expected.split(' ').collect());
}

#[test]
fn a_covered_child_has_no_thread_of_ours() {
    let lab = Lab::new();
    assert_eq!(
        lab.sh(
            "perftap run -- sh -c 'ls /proc/self/task | wc -l; sh -c \"ls /proc/self/task; true\" | wc -l'"
        )
        .out,
        "1\n1\n"
    );
}

#[test]
fn windows_leave_no_descriptors_threads_or_mappings_behind() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    job.have_done("spin 1");
    let toggle = |times| {
        lab.sh(&format!(
            "for i in $(seq {times}); do perftap start; echo 5 > {}; done; perftap stop",
            lab.word().display()
        ))
    };
    let held = || {
        wait_until("the last window is gone", || {
            job.threads().len() == 3 && Footprint::of(job.pid).ring_kib == 0
        });
        let footprint = Footprint::of(job.pid);
        (footprint.descriptors, footprint.mappings)
    };
    toggle(20);
    let before = held();
    toggle(200);
    wait_until("no more is held than before", || {
        let now = held();
        now.0 <= before.0 && now.1 <= before.1 + 2
    });
}

//! Names outlive the files that they come from.

use std::fs;

use perftap_tests::*;

/// Builds `tests/hosts/worker.c` as `name`, with its function `heavy` called `function`.
fn build(lab: &Lab, name: &str, function: &str, flags: &str) {
    lab.sh(&format!("cc -O2 -g -pthread -Dheavy={function} {} -o {name} -ldl {flags}", staged("worker.c")));
}

fn build_library(lab: &Lab, function: &str) {
    lab.sh(&format!("cc -O2 -g -shared -fPIC -DNAME={function} {} -o {function}.so", staged("plugin.c")));
}

fn build_id(lab: &Lab, file: &str) -> String {
    lab.sh(&format!("readelf -n {file} | sed -n 's/.*Build ID: //p'")).out.trim().into()
}

/// Lists the files that any thread of a process has open. An agent's threads have tables of their own.
fn open_files(lab: &Lab, pid: u32) -> String {
    lab.try_to(&format!("ls -l /proc/{pid}/task/*/fd")).out
}

/// Copies a program under another build id, which is all that tells a new release from the old.
fn rebuild(lab: &Lab, from: &str, to: &str, release: u8) {
    lab.sh(&format!(
        "objcopy --dump-section .note.gnu.build-id=note {from} {to}
         printf '\\{release:03o}new' | dd of=note bs=1 seek=16 conv=notrunc status=none
         objcopy --update-section .note.gnu.build-id=note {to}"
    ));
}

/// Returns where the session's recording would have the copy of `file`.
fn copy_of(lab: &Lab, file: &str) -> std::path::PathBuf {
    lab.output().join(format!(".modules/{}.elf", build_id(lab, file)))
}

/// Takes a window over one command of the job. It uses no controller, since that would store the names.
fn bare_window(lab: &Lab, job: &mut Job, command: &str) {
    lab.sh(&format!("echo 4 > {}", lab.word().display()));
    lab.wait_for_state("measuring");
    job.have_done(command);
    lab.sh(&format!("echo 5 > {}", lab.word().display()));
    lab.wait_for_state("idle");
}

#[track_caller]
fn assert_named(window: &Window, function: &str) {
    assert!(window.function(function, "total") > 0, "no {function}: {}", window.warnings());
    assert!(!window.warnings().contains("has no names"), "{}", window.warnings());
}

#[test]
fn a_window_that_ended_with_its_job_is_the_same_after_any_deploy() {
    for flags in ["", "-Wl,--build-id=none", "-static -w", "-gz", "-s"] {
        let lab = Lab::new();
        build(&lab, "old", "old_work", flags);
        lab.sh("cp old server; echo split 100 | perftap run --start -o out -- ./server");
        let report = || lab.window("report --json out");
        let before = report();
        assert_named(&before, before["functions"][0]["name"].as_str().unwrap());
        assert_eq!(before.share_under("old_work") > 0.5, flags != "-s");
        let new = host("worker");
        for deploy in ["strip server".into(), format!("cp {new} server"), "rm server".into()] {
            lab.sh(&format!("rm out/*/*.names; {deploy}"));
            assert_eq!(report(), before, "built with {flags:?}, after `{deploy}`");
        }
    }
}

#[test]
fn windows_that_agents_close_keep_their_names() {
    let schedules = ["--for 200ms", "--every 300ms --for 200ms", "--last 5s --when 'cpus > 0.01'"];
    for (schedule, agent) in schedules.into_iter().zip(["", "--outside", ""]) {
        each_user(|lab| {
            lab.sh(&format!("cp {} server", host("worker")));
            let (copy, mut job) = (copy_of(lab, "server"), lab.run(&format!("{agent} -- ./server")));
            job.have_done("spin 1");
            lab.start(schedule);
            wait_until("the program has its copy", || copy.exists());
            job.kill();
            assert!(lab.files("names").is_empty());
            lab.sh("rm server");
            let windows = lab.report();
            assert_named(windows.iter().max_by_key(|window| window.samples()).unwrap(), "split");
        });
    }
}

#[test]
fn a_program_and_its_library_may_be_replaced_before_the_first_window() {
    each_user(|lab| {
        build_library(lab, "alpha");
        build_library(lab, "beta");
        build(lab, "server", "old_work", "-Wl,--no-as-needed ./alpha.so");
        let mut job = lab.run("-- ./server");
        wait_until("the agent holds the library", || open_files(lab, job.pid).contains("alpha.so"));
        job.have_done("load ./alpha.so");
        lab.sh(&format!("mv beta.so alpha.so; cp {} new; mv new server", host("worker")));
        bare_window(lab, &mut job, "split 100");
        bare_window(lab, &mut job, "call 100");
        job.finish();
        let windows = lab.report();
        assert_named(&windows[0], "old_work");
        assert_named(&windows[1], "alpha");
    });
}

#[test]
fn a_library_that_the_job_may_unload_is_not_held_between_windows() {
    let lab = Lab::new();
    build_library(&lab, "alpha");
    let mut job = lab.worker("");
    job.have_done("load ./alpha.so");
    bare_window(&lab, &mut job, "call 100");
    wait_until("only linked libraries are held", || {
        let held = open_files(&lab, job.pid);
        held.contains("libc.so") && !held.contains("alpha.so")
    });
    // The library's copy also serves the windows that are taken after the library is deleted.
    lab.sh("rm alpha.so");
    bare_window(&lab, &mut job, "call 100");
    for window in lab.report() {
        assert_named(&window, "alpha");
    }
}

#[test]
fn a_flight_recorder_names_a_library_that_went_before_the_snapshot() {
    let lab = Lab::new();
    build_library(&lab, "alpha");
    let mut job = lab.worker("");
    lab.start("--last 100s");
    job.have_all_done(&["load ./alpha.so", "call 100"]);
    wait_until("its samples have been unwound", || open_files(&lab, job.pid).contains("alpha.so"));
    job.have_all_done(&["unload", "system rm alpha.so"]);
    assert_named(&lab.window("snapshot --json"), "alpha");
}

#[test]
fn a_program_that_is_removed_as_it_ends_keeps_its_names() {
    for flags in ["", "-Wl,--build-id=none"] {
        let lab = Lab::new();
        build(&lab, "job", "brief_work", flags);
        // So few samples fill no ring, and nothing is flushed. Only the news of the program can wake the agent.
        let script = "cp job x; echo split 300 | ./x; rm x";
        lab.sh(&format!("perftap record -F 40 --flush 1h -- sh -c '{script}'"));
        assert_named(&lab.report()[0], "brief_work");
    }
}

#[test]
fn a_library_that_is_removed_before_its_first_sample_keeps_its_names() {
    let lab = Lab::new();
    build_library(&lab, "alpha");
    let mut job = lab.worker("--start");
    job.have_done("load ./alpha.so");
    wait_until("the agent has seen the library", || open_files(&lab, job.pid).contains("alpha.so"));
    fs::remove_file(lab.path("alpha.so")).unwrap();
    job.have_done("call 100");
    assert_named(&lab.stop(), "alpha");
}

#[test]
fn go_run_keeps_its_names() {
    if !have_program("go") {
        return;
    }
    let lab = Lab::new();
    let source = "package main\n//go:noinline\nfunc grind(x int) int {\n\
                  for i := 0; i < 3e8; i++ { x = x*31 + i }\nreturn x\n}\nfunc main() { println(grind(1)) }";
    fs::write(lab.path("m.go"), source).unwrap();
    lab.sh("perftap record -- go run m.go");
    assert_named(&lab.report()[0], "main.grind");
}

#[test]
fn a_program_or_a_library_in_a_memfd_has_its_names() {
    let lab = Lab::new();
    build_library(&lab, "alpha");
    let record = |arguments: &str| {
        lab.sh(&format!("echo split 150 | perftap record -- {} {arguments}", host("from_memory")));
        lab.report().pop().unwrap()
    };
    assert_named(&record(&format!("program {}", host("worker"))), "heavy");
    assert_named(&record("library alpha.so"), "alpha");
}

/// Runs `command` in a mount namespace whose root is an overlay, of which nothing is left afterwards. It has
/// the lab's `server` and libraries, and its own copy of libc.
fn in_container(lab: &Lab, command: &str) -> String {
    let script = format!(
        "mkdir -p lower scratch root; mount -t tmpfs none lower; mount -t tmpfs none scratch
         cp server *.so lower; cp --parents /bin/sh /bin/cp $(ldd server /bin/sh /bin/cp | grep -o '/[^ ]*so[^ ]*') lower
         mkdir scratch/upper scratch/work
         mount -t overlay -o lowerdir=lower,upperdir=scratch/upper,workdir=scratch/work,xino=on none root
         cd root; mkdir old; pivot_root . old; exec {command}"
    );
    fs::write(lab.path("container.sh"), script).unwrap();
    "unshare -Urm sh -e container.sh".into()
}

#[test]
fn a_container_that_has_ended_keeps_its_names() {
    for flags in ["", "-Wl,--build-id=none"] {
        let lab = Lab::new();
        build(&lab, "server", "contained_work", flags);
        build_library(&lab, "alpha");
        let container = in_container(&lab, "/server");
        lab.sh(&format!(
            "printf 'split 100\\nload /alpha.so\\ncall 100\\n' | perftap record --flush 1h -- {container}; rm server *.so"
        ));
        let window = lab.report().remove(0);
        assert!(window.function("contained_work", "total") > 0 && window.function("alpha", "total") > 0);
    }
}

#[test]
fn programs_with_one_path_and_inode_number_in_two_containers_keep_their_own_names() {
    let lab = Lab::new();
    build(&lab, "first", "first_work", "");
    build(&lab, "second", "second_work", "");
    let script = "mount -t tmpfs none disk; cp $0 disk/job; echo split 100 | disk/job";
    fs::write(
        lab.path("job.sh"),
        format!("for job in first second; do unshare -Urm sh -ec '{script}' $job; done"),
    )
    .unwrap();
    lab.sh("mkdir disk; perftap record -- sh job.sh");
    let window = lab.report().remove(0);
    assert_named(&window, "first_work");
    assert_named(&window, "second_work");
}

#[test]
fn a_removed_program_is_closed_once_nothing_runs_it() {
    let lab = Lab::new();
    let script =
        "cp /bin/sh removed; ./removed -c \"rm removed; echo ready; read line\"; echo ended; read line";
    let mut job = lab.run(&format!("--outside --start -F 1 -- sh -c '{script}'"));
    let agent = job.outside_agent().unwrap();
    wait_until("the agent holds the file", || open_files(&lab, agent).contains("removed (deleted)"));
    assert_eq!(job.ask(""), "ended");
    wait_until("the agent has closed the file", || !open_files(&lab, agent).contains("removed (deleted)"));
}

#[test]
fn a_library_that_is_overwritten_on_an_overlay_never_gets_the_new_ones_names() {
    let lab = Lab::new();
    build(&lab, "server", "work", "");
    build_library(&lab, "alpha");
    build_library(&lab, "beta");
    let mut job = lab.run(&format!("--outside -- {}", in_container(&lab, "/server")));
    // The file is copied up, so the job keeps the old bytes although the inode number stays the same.
    job.have_all_done(&["load /alpha.so", "system /bin/cp /beta.so /alpha.so"]);
    lab.start("");
    job.have_done("call 100");
    let window = lab.stop();
    assert!(
        window.function("beta", "total") == 0 && window.share_under("main") > 0.9,
        "{}",
        window.warnings()
    );
}

#[test]
fn a_change_of_metadata_takes_no_names() {
    for change in ["touch $file", "chmod 700 $file", "ln $file $file.$$"] {
        let lab = Lab::new();
        build(&lab, "server", "steady_work", "-Wl,--build-id=none");
        lab.sh(&format!(
            "cc -O2 -shared -fPIC -DNAME=alpha -Wl,--build-id=none {} -o alpha.so",
            staged("plugin.c")
        ));
        let change = || lab.sh(&format!("for file in server alpha.so; do {change}; done"));
        let mut job = lab.run("--flush 1h -- ./server");
        job.have_done("load ./alpha.so");
        // The files change before their first samples, and again before their symbols are copied.
        lab.start("");
        change();
        job.have_all_done(&["split 100", "call 100"]);
        wait_until("its samples have been unwound", || open_files(&lab, job.pid).contains("alpha.so"));
        change();
        let window = lab.stop();
        assert_named(&window, "steady_work");
        assert_named(&window, "alpha");
    }
}

/// Builds a program with `mebibytes` more of debug information.
fn build_large(lab: &Lab, mebibytes: u32) {
    lab.sh(&format!(
        "truncate -s {mebibytes}M zeros; objcopy --add-section .debug_addr=zeros {} server",
        host("worker")
    ));
}

#[test]
fn ranks_make_one_copy_between_them_and_it_is_not_the_jobs_io() {
    let lab = Lab::new();
    build_large(&lab, 24);
    let mut ranks: Vec<Job> =
        (0..8).map(|rank| lab.run_with(&format!("PMI_RANK={rank}"), "-- ./server")).collect();
    lab.start("");
    for rank in &mut ranks {
        rank.tell("split 30");
    }
    for rank in &mut ranks {
        rank.expect("done");
    }
    let copy = copy_of(&lab, "server");
    wait_until("the program has its copy", || copy.exists());
    let window = lab.stop();
    assert!(window.count("read-bytes") + window.count("write-bytes") < 64 << 10, "{}", window["counters"]);

    let written = |rank: &Job| -> u64 {
        lab.sh(&format!("sed -n 's/wchar: //p' /proc/{}/io", rank.pid)).out.trim().parse().unwrap()
    };
    assert_eq!(ranks.iter().map(written).sum::<u64>() / (24 << 20), 1);
    for rank in &mut ranks {
        rank.finish();
    }
    assert!(lab.files("tmp").is_empty() && lab.files("lock").is_empty());
    lab.sh("rm server perftap-*/*/*.names");
    assert_eq!(lab.report()[0]["lines"], window["lines"]);
}

#[test]
fn what_a_killed_agent_left_does_not_keep_a_module_from_its_copy() {
    let lab = Lab::new();
    let copy = copy_of(&lab, &host("worker"));
    let stem = copy.with_extension("").display().to_string();
    lab.sh(&format!(
        "mkdir -p $(dirname {stem}); touch -d '1 minute ago' {stem}.elf {stem}.lock {stem}.host-1.tmp"
    ));
    lab.sh(&format!("echo split 50 | perftap run --start -- {}", host("worker")));
    assert_says(&lab.sh(&format!("nm {}", copy.display())).out, &["heavy"]);
    assert!(lab.files("tmp").is_empty() && lab.files("lock").is_empty());
}

#[test]
fn large_debug_information_is_left_out_and_the_report_says_so() {
    let lab = Lab::new();
    build_large(&lab, 33);
    lab.sh("echo split 100 | perftap run --start -- ./server");
    assert!(fs::metadata(copy_of(&lab, "server")).unwrap().len() < 64 << 10);
    lab.sh("mv server elsewhere");
    let window = lab.report().remove(0);
    assert_named(&window, "heavy");
    assert_says(&window.warnings(), &["server has no source lines or inlined functions"]);
    lab.sh("mv elsewhere server");
    assert_says(&lab.report()[0]["lines"].to_string(), &["worker.c"]);
}

#[test]
fn a_copy_leads_to_the_separate_debug_file() {
    let lab = Lab::new();
    lab.sh(&format!(
        "objcopy --only-keep-debug {0} server.debug; objcopy --strip-all --add-gnu-debuglink=server.debug {0} server
         echo split 100 | perftap run --start -- ./server; rm server",
        host("worker")
    ));
    assert_named(&lab.report()[0], "heavy");
}

#[test]
fn copies_leave_a_nearly_full_disk_to_the_windows() {
    let lab = Lab::new();
    build_large(&lab, 1);
    let script = "mkdir disk; mount -t tmpfs -o size=4m none disk; export PERFTAP_LIBRARY_DIR=$PWD/library
        echo split 100 | perftap run --start -o disk -- ./server > /dev/null
        ls disk/.modules >&2; rm server; perftap report --json disk";
    let ran = lab.sh(&format!("unshare -Urm sh -ec '{script}'"));
    let window = &ran.windows()[0];
    window.assert_complete();
    assert_eq!(ran.err, "");
    assert_says(&window.warnings(), &["server has no names", "no copy of its symbols"]);
}

#[test]
fn a_copy_goes_once_no_window_uses_it() {
    let lab = Lab::new();
    let mut copies = Vec::new();
    for release in 1..=4 {
        rebuild(&lab, &host("worker"), "server", release);
        copies.push(copy_of(&lab, "server"));
        let mut job = lab.run("-- ./server");
        bare_window(&lab, &mut job, "split 50");
        job.finish();
        // The first window is kept for good, and the others go as they would with `--keep`.
        if release == 2 || release == 3 {
            lab.sh("rm -r perftap-*/window-000[2-9]");
        }
    }
    assert_eq!(copies.iter().map(|copy| copy.exists()).collect::<Vec<_>>(), [true, false, false, true]);
    lab.sh("rm server");
    for window in lab.report() {
        assert_named(&window, "heavy");
    }
}

/// The commands of "A long-running service" in `docs/recipes.md`, with shorter times.
#[test]
fn the_service_recipe_holds_through_a_deploy_of_redis() {
    if !have_program("redis-server") {
        return;
    }
    each_user(|lab| {
        let serve = || {
            let server = lab.spawn(
                "exec perftap run -o windows --every 400ms --for 200ms --keep 144 --label routine \
                 -- ./redis-server --port 0 --unixsocket redis.sock --save '' > log",
            );
            wait_until("redis answers", || lab.try_to("redis-cli -s redis.sock ping").status == 0);
            let load = "exec redis-benchmark -s redis.sock -t set -n 500000000 -P 64 -q > /dev/null";
            (server, lab.spawn(load))
        };
        // A report stores names, so it is made from a copy of the recording. This returns a closed window of requests.
        let busy_window_after = |after: u64| {
            until("the schedule has taken a window under load", || {
                let ran = lab.try_to("rm -rf twin; cp -r windows twin; perftap report --json twin");
                let windows = Window::all(&serde_json::from_str(&ran.out).ok()?);
                windows.into_iter().find(|window| {
                    window["index"].as_u64() > Some(after)
                        && window["complete"] == true
                        && window.function("processCommand", "total") > 0
                })
            })
        };
        let latest = || lab.sh("ls windows | tail -1").out.trim()["window-".len()..].parse::<u64>().unwrap();

        lab.sh("cp $(command -v redis-server) redis-server");
        let (mut server, _load) = serve();
        let before = busy_window_after(0);
        rebuild(lab, "redis-server", "new", 2);
        lab.sh("mv new redis-server");
        let during = busy_window_after(latest());
        lab.sh("redis-cli -s redis.sock shutdown");
        assert_eq!(server.finish().status, 0);

        let last_old = latest();
        let _running = serve();
        let after = busy_window_after(last_old);
        assert_eq!(lab.try_to("ls windows/*/*.names").out, "");
        for window in [&before, &during, &after] {
            let now = lab.window(&format!("report --json -w {}", window["index"]));
            assert_eq!(now["functions"], window["functions"]);
        }
        // A routine window that is open has to close first.
        wait_until("a window can be taken", || {
            lab.try_to("perftap record --for 200ms --label slow").status == 0
        });
        lab.sh("perftap stop");
        for sides in ["routine slow".into(), format!("{} routine", before["index"])] {
            assert_eq!(lab.json(&format!("perftap diff --json {sides}"))["a"]["label"], "routine");
        }
        for window in lab.report() {
            assert!(!window.warnings().contains("redis-server has no names"));
        }
    });
}

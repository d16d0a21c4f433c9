//! Nodes with many CPUs and many ranks: who is sampled, what is said of the rest, and where the agent runs.

use std::collections::BTreeSet;
use std::fs;

use perftap_common::cpus::{parse_list, spell};
use perftap_common::process::field;
use perftap_tests::*;
use serde_json::json;

fn allowed_cpus(task: &str) -> BTreeSet<u32> {
    let status = fs::read_to_string(format!("/proc/{task}/status")).unwrap();
    parse_list(field(&status, "Cpus_allowed_list").unwrap()).unwrap()
}

/// Returns `tests/hosts/openmp.c`, linked with the library.
fn linked_openmp_host() -> String {
    let _ = std::os::unix::fs::symlink("openmp.c", staged("openmp-linked.c"));
    let libraries =
        "$(PKG_CONFIG_PATH=$(./perftap lib-path --include-dir) pkg-config --cflags --libs perftap)";
    compile("openmp-linked.c", "cc -fopenmp -DLINKED", libraries)
}

#[test]
fn the_agent_has_the_cpus_that_the_job_was_launched_with_and_not_the_openmp_masters() {
    let all = allowed_cpus("thread-self");
    if !have(all.len() > 1, "two CPUs") {
        return;
    }
    let openmp = compile("openmp.c", "cc -fopenmp", "");
    for given in [all.clone(), all.iter().copied().skip(1).collect()] {
        let taskset = format!("taskset -c {}", spell(&given));
        for command in [
            format!("{taskset} perftap run -- {openmp}"),
            format!("perftap run -- {taskset} {openmp}"),
            format!("{taskset} env LD_PRELOAD=$(perftap lib-path) {openmp}"),
            format!("{taskset} {}", linked_openmp_host()),
        ] {
            let lab = Lab::new();
            let job = lab.launch(&format!("OMP_PROC_BIND=true exec {command}"));
            lab.start("");
            assert_eq!(allowed_cpus(&job.pid.to_string()).len(), 1, "{command}");
            let agents: Vec<u32> = job.threads().into_iter().filter(|tid| *tid != job.pid).collect();
            assert!(agents.len() >= 2, "{command}: {agents:?}");
            for tid in agents {
                assert_eq!(allowed_cpus(&format!("{}/task/{tid}", job.pid)), given, "{command}");
            }
        }
    }
}

/// Starts `program` as each rank of a job, after the shell commands that `setup` gives for that rank.
fn start_ranks(lab: &Lab, count: u32, program: &str, setup: impl Fn(u32) -> String) -> Vec<Job> {
    let start = |rank| {
        let variables = format!("export OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={count}");
        lab.launch(&format!("{variables}; {} perftap run -- {program}", setup(rank)))
    };
    (0..count).map(start).collect()
}

/// Returns the one line of `text` that says what is not sampled.
#[track_caller]
fn warning_in(text: &str) -> &str {
    let warnings: Vec<&str> = text.lines().filter(|line| line.contains(" not sampled (")).collect();
    let [warning] = warnings[..] else { panic!("there is not one warning in:\n{text}") };
    warning.trim_start_matches("perftap: ")
}

/// Returns the start of a command whose `perf_event_open` is refused, as in a container.
fn without_perf_events() -> String {
    format!("{} perf_event_open=1 --", host("confine"))
}

#[test]
fn every_verb_names_the_ranks_that_are_not_sampled_in_one_warning() {
    let lab = Lab::new();
    let setup = |rank| {
        if [1, 3, 4].contains(&rank) { format!("exec {}", without_perf_events()) } else { "exec".into() }
    };
    let mut ranks = start_ranks(&lab, 5, &host("worker"), setup);
    let armed = lab.sh("perftap arm").err;
    let warning = warning_in(&armed);
    assert_says(warning, &["3 of 5 ranks are not sampled (ranks 1,3-4): ", "seccomp"]);
    assert_eq!(lab.json("perftap start --json")["warnings"], json!([warning]));
    assert_eq!(lab.json("perftap status --json")["warnings"], json!([warning]));
    ranks[0].have_done("split 50");

    let window = lab.stop();
    assert_eq!(warning_in(&window.warnings()), warning);
    let [unsampled] = window.list("unsampled") else { panic!("{}", window["unsampled"]) };
    assert_eq!((&unsampled["rank_count"], &unsampled["ranks"]), (&json!(3), &json!([1, 3, 4])));
    assert_says(&lab.sh("perftap report").out, &[warning, "heavy"]);
    assert_eq!(lab.json("perftap status --json")["warnings"], json!([]));

    // An agent tells of its unsampled threads only while its window is open.
    for verb in ["record --for 2s", "start", "start --last 1s"] {
        assert_eq!(warning_in(&lab.sh(&format!("perftap {verb}")).err), warning);
        lab.sh("perftap stop");
    }
    assert_eq!(lab.json("perftap start --json -F 0")["warnings"], json!([]));
    assert!(lab.stop().list("unsampled").is_empty());
}

#[test]
fn a_recorded_command_that_is_not_sampled_is_told_so_before_it_runs() {
    let line = format!("PMI_RANK=7 {} perftap record -- sh -c 'echo running >&2'", without_perf_events());
    let said = Lab::new().sh(&line).err;
    assert!(said.starts_with("perftap: rank 7 is not sampled: "), "{said}");
}

#[test]
fn the_unsampled_ranks_of_all_nodes_are_named_in_one_warning() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    let rank = format!(
        "case $SLURM_PROCID in 1|2) set -- {};; esac; exec \"$@\" perftap run -- sleep 600",
        without_perf_events()
    );
    fs::write(lab.path("rank.sh"), rank).unwrap();
    cluster.submit("--wrap 'echo ready; srun sh rank.sh'");
    cluster.wait_for_ranks("--job 1", 4);
    for nodes in ["--job 1 --timeout 30s", "--hosts n1,n2 -s slurm-1 --timeout 30s"] {
        for verb in ["arm", "start", "record --for 2s"] {
            let said = lab.sh(&format!("perftap {verb} {nodes}")).err;
            assert_says(warning_in(&said), &["2 of 4 ranks are not sampled (ranks 1-2): ", "seccomp"]);
            if verb == "start" {
                assert_eq!(
                    warning_in(&lab.window(&format!("stop --json {nodes}")).warnings()),
                    warning_in(&said)
                );
            }
        }
    }
}

/// Opens a window in a guest, whose agents are slow to answer, and returns the warnings.
fn start(lab: &Lab) -> String {
    lab.sh("perftap start --json --timeout 4m").err
}

fn stop(lab: &Lab) -> Window {
    lab.window("stop --json --timeout 4m")
}

fn guest_with_cpus(cpus: usize) -> Guest {
    Guest::x86_64().cpus(cpus).compile("openmp", "openmp.c", "-fopenmp")
}

/// Returns the start of a command that has an ordinary user's limits.
fn with_limits(lockable_kib: u32) -> String {
    format!("ulimit -n 1024; ulimit -l {lockable_kib}; export PERFTAP_POLL=1m; exec")
}

/// Starts unpinned ranks of one thread each, whose `ulimit -l` is what `lockable_kib` gives.
fn start_serial_ranks(lab: &Lab, count: u32, lockable_kib: impl Fn(u32) -> u32) -> Vec<Job> {
    let setup = |rank| format!("export OMP_NUM_THREADS=1; {}", with_limits(lockable_kib(rank)));
    start_ranks(lab, count, &staged("openmp"), setup)
}

#[track_caller]
fn assert_team_is_sampled(window: &Window) {
    assert_eq!(window["unsampled"], json!([]));
    assert!(window.share_under("work_in_team") > 0.8, "{}", window["functions"]);
    assert!(window.whole_share() > 0.9, "{}", window.warnings());
}

fn assert_every_rank_is_sampled(count: u32, lockable_kib: u32) {
    let lab = Lab::new();
    let mut ranks = start_serial_ranks(&lab, count, |_| lockable_kib);
    // The first parallel region also sets libgomp up, which is slow in a guest.
    for rank in &mut ranks {
        rank.have_done("0");
    }
    assert_eq!(start(&lab), "");
    // The agents' timers take most of the emulator's time, so the ranks work at once to keep the window short.
    for rank in &mut ranks {
        rank.tell("10");
    }
    for rank in &mut ranks {
        rank.expect("done");
    }
    let window = stop(&lab);
    window.assert_complete();
    let fewest = &window["ranks"]["spread"]["samples"]["min"];
    println!("{count} ranks have {}, and the fewest samples are {fewest}", window["samples"]);
    assert_eq!(window["ranks"]["measured"], count);
    assert!(fewest.as_u64().is_some_and(|samples| samples > 0), "{fewest}: {}", window.warnings());
    assert_team_is_sampled(&window);
}

#[test]
fn every_one_of_32_unpinned_ranks_on_64_cpus_is_sampled() {
    if guest_with_cpus(64).enter() {
        assert_every_rank_is_sampled(32, 8192);
    }
}

#[test]
fn every_one_of_16_ranks_is_sampled_with_the_lockable_memory_of_linux_5_10() {
    if guest_with_cpus(32).oldest_kernel().enter() {
        assert_every_rank_is_sampled(16, 64);
    }
}

/// These cases share one guest, because booting it takes longer than they do.
#[test]
fn on_32_cpus_bound_workers_are_sampled_io_uring_works_and_a_lack_of_memory_is_named() {
    if !guest_with_cpus(32).hosts(&["worker.c", "io_uring.c"]).enter() {
        return;
    }
    bound_workers_that_are_born_in_the_window_are_sampled();
    many_threads_leave_memory_for_io_uring();
    many_ranks_leave_memory_for_io_uring();
    // Without the user's allowance, each process has only its own `ulimit -l`.
    set_sysctl("kernel.perf_event_mlock_kb", "0");
    ranks_without_lockable_memory_are_named();
    threads_without_lockable_memory_are_counted();
}

fn bound_workers_that_are_born_in_the_window_are_sampled() {
    let lab = Lab::new();
    let variables = "export OMP_PROC_BIND=true OMP_WAIT_POLICY=passive";
    let mut job = lab.launch(&format!("{variables}; {} perftap run -- openmp", with_limits(8192)));
    assert_eq!(start(&lab), "");
    assert_eq!(allowed_cpus(&job.pid.to_string()).len(), 1);
    for tid in job.threads().into_iter().filter(|tid| *tid != job.pid) {
        assert_eq!(allowed_cpus(&format!("{}/task/{tid}", job.pid)).len(), 32);
    }
    // A guest runs its busy CPUs in turn, for far longer than a real one would keep the agent waiting. So the
    // team rests after its birth, until the agent has mapped two rings for each thread.
    job.have_done("0");
    wait_until("the workers have rings", || {
        fs::read_to_string(format!("/proc/{}/maps", job.pid)).unwrap().matches("[perf_event]").count()
            >= 2 * 32
    });
    job.have_done("10");
    let window = stop(&lab);
    let threads = window["processes"][0]["threads"].as_array().unwrap();
    let samples: Vec<u64> = threads.iter().map(|thread| thread["samples"].as_u64().unwrap()).collect();
    println!("the team's threads have {samples:?} of {}: {}", window["samples"], window.warnings());
    assert!(samples.len() == 32 && samples.iter().all(|samples| *samples > 0), "{samples:?}");
    assert_team_is_sampled(&window);
}

/// Has a process of the job register a buffer, and returns whether the kernel has taken it.
fn can_register(lab: &Lab, job: &mut Job, kib: u32) -> bool {
    job.have_done(&format!("system io_uring {kib} 2> /dev/null; echo $? > status"));
    fs::read_to_string(lab.path("status")).unwrap() == "0\n"
}

/// Opens a window, in which `job` must still be able to register 2 MiB of its 8.
fn assert_window_leaves_memory(lab: &Lab, job: &mut Job) {
    assert!(can_register(lab, job, 7680));
    assert_eq!(start(lab), "");
    // An emulated CPU's clock runs on while the other CPUs have their turns, so 20 ms can pass with no work.
    wait_until("the job's work has been sampled", || {
        job.have_done("split 20");
        lab.window("report --json").function("heavy", "total") > 0
    });
    assert!(can_register(lab, job, 2048));
    assert!(!can_register(lab, job, 7680), "this kernel does not charge perf's rings to io_uring's limit");
    let window = stop(lab);
    println!("beside io_uring, the samples are {}: {}", window["samples"], window.warnings());
    assert!(window.function("heavy", "total") > 0, "{}", window["functions"]);
}

fn many_threads_leave_memory_for_io_uring() {
    let lab = Lab::new();
    let mut job = lab.launch(&format!("{} perftap run -- worker", with_limits(8192)));
    job.have_done("threads 64");
    assert_window_leaves_memory(&lab, &mut job);
}

fn many_ranks_leave_memory_for_io_uring() {
    let lab = Lab::new();
    let mut ranks = start_ranks(&lab, 16, "worker", |_| with_limits(8192));
    assert_window_leaves_memory(&lab, &mut ranks[0]);
}

fn ranks_without_lockable_memory_are_named() {
    let lab = Lab::new();
    let _ranks = start_serial_ranks(&lab, 5, |rank| if rank < 2 { 8192 } else { 0 });
    let said = start(&lab);
    assert_says(warning_in(&said), &["3 of 5 ranks are not sampled (ranks 2-4): ", "raise `ulimit -l`"]);
    let window = stop(&lab);
    println!("{said}{}", window.warnings());
    assert_eq!(warning_in(&window.warnings()), warning_in(&said));
    assert_eq!(window["unsampled"][0]["ranks"], json!([2, 3, 4]));
}

fn threads_without_lockable_memory_are_counted() {
    let lab = Lab::new();
    let mut ranks = start_ranks(&lab, 2, "worker", |_| with_limits(200));
    for rank in &mut ranks {
        rank.have_done("threads 19");
    }
    let said = start(&lab);
    let window = stop(&lab);
    println!("{said}{}", window.warnings());
    let threads = window["unsampled"][0]["threads"].as_u64().unwrap();
    assert!((20..40).contains(&threads), "{threads}");
    let count = format!("{threads} of 40 threads in 2 of 2 ranks are not sampled (ranks 0-1): ");
    assert_says(warning_in(&said), &[&count, "raise `ulimit -l`"]);
    assert_eq!(warning_in(&window.warnings()), warning_in(&said));
}

//! One command for a whole job, on real Slurm, MPI and sshd.

use perftap_tests::*;
use serde_json::{Value, json};

/// On a crowded test machine, `srun` alone can take longer than the default.
const JOB: &str = "--job 1 --timeout 30s";

/// Returns the rank, host and state of each agent that has a rank.
fn ranks(status: &Value) -> Vec<String> {
    let agents = status["agents"].as_array().unwrap().iter().filter(|agent| !agent["rank"].is_null());
    agents
        .map(|agent| {
            format!(
                "{} {} {}",
                agent["rank"],
                agent["host"].as_str().unwrap(),
                agent["state"].as_str().unwrap()
            )
        })
        .collect()
}

fn all_are(state: &str) -> Vec<String> {
    ["0 n1", "1 n1", "2 n2", "3 n2"].map(|rank| format!("{rank} {state}")).into()
}

fn status(lab: &Lab) -> Value {
    lab.json(&format!("perftap status {JOB} --json"))
}

/// Waits until all four ranks are in `state`. `status` fails while a node has no session yet.
#[track_caller]
fn wait_until_all_are(lab: &Lab, state: &str) {
    wait_until(&format!("every rank is {state}"), || {
        let ran = lab.try_to(&format!("perftap status {JOB} --json"));
        ran.status == 0 && ranks(&serde_json::from_str(&ran.out).unwrap()) == all_are(state)
    });
}

fn signal_rank(cluster: &Cluster, rank: usize, signal: &str) {
    let pid = &status(&cluster.lab)["agents"][rank]["pid"];
    cluster.on("head", &format!("kill -{signal} {pid}"));
    let state = || {
        cluster
            .on("head", &format!("cat /proc/{pid}/task/*/stat 2> /dev/null | cut -d\" \" -f3 | sort -u"))
            .out
    };
    wait_until("the signal has acted", || {
        state()
            == match signal {
                "STOP" => "T\n",
                "KILL" => "",
                _ => "S\n",
            }
    });
}

fn report(lab: &Lab) -> Vec<Window> {
    Window::all(&lab.json("perftap report perftap-slurm-1 --json"))
}

#[test]
fn the_report_names_the_slow_rank_and_its_function() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit(&format!("--wrap 'srun --mpi=pmix perftap run -- {} 2'", solver("openmpi")));
    assert_says(&lab.sh(&format!("perftap status {JOB}")).out, &["4 ranks on 2 nodes, idle"]);
    assert_eq!(ranks(&status(lab)), all_are("idle"));

    let label = "slow; $(touch hacked) 'x";
    lab.sh(&format!("perftap start {JOB} --label \"slow; \\$(touch hacked) 'x\""));
    assert_eq!(ranks(&status(lab)), all_are("measuring"));
    wait_until("there are enough samples", || report(lab)[0].function("relax", "self") > 600);
    let summary = lab.sh(&format!("perftap stop {JOB}")).out;
    assert_says(
        &summary,
        &["4/4 ranks on 2 nodes, start skew", "rank 2 on n2 used", "mostly in `pack_halo`", "Across ranks"],
    );

    let second = lab.window(&format!("record {JOB} --for 0.3s -F 0 --json"));
    let windows = report(lab);
    assert_eq!((&windows[0]["label"], &windows[1], &second["index"]), (&json!(label), &second, &json!(2)));
    assert!(
        windows.iter().all(|window| window["complete"] == true && window["start_skew_doubt_ns"].is_u64())
    );
    assert_eq!(windows[0]["ranks"]["outliers"][0]["rank"], 2);
    assert!(!lab.path("hacked").exists());

    lab.sh(&format!("perftap exit {JOB}"));
    lab.fails(&format!("perftap status {JOB}"), 3, &["has ended with `perftap exit`"]);
    assert!(cluster.is_running(1));
}

#[test]
fn ranks_of_mpirun_in_an_allocation_are_numbered_by_mpi() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.submit(&format!(
        "--wrap 'mpirun.openmpi --bind-to none perftap run -s named -- {} 0'",
        solver("openmpi")
    ));
    assert_eq!(ranks(&status(&cluster.lab)), all_are("idle"));
}

#[test]
fn ranks_below_perftap_run_get_agents_of_their_own() {
    for (mpi, options) in [("openmpi", "--oversubscribe --bind-to none --mca btl vader,self"), ("mpich", "")]
    {
        if !have_program(&format!("mpicc.{mpi}")) {
            continue;
        }
        for start in ["", "--start"] {
            let lab = Lab::new();
            let mut job = lab.run(&format!("{start} -- mpirun.{mpi} {options} -np 3 {} 1", solver(mpi)));
            let numbers: Vec<Value> = lab.json("perftap status --json")["agents"]
                .as_array()
                .unwrap()
                .iter()
                .map(|a| a["rank"].clone())
                .collect();
            assert_eq!(numbers, [json!(null), json!(0), json!(1), json!(2)], "{mpi}");
            // The launcher's agent measures the window that was open when the ranks started. It still tells the ranks apart.
            lab.start("");
            wait_until("every rank is in the window", || lab.report()[0]["ranks"]["measured"] == 3);
            lab.stop().assert_complete();
            lab.sh(": > done");
            assert_eq!(job.finish().status, 0);
        }
    }
}

#[test]
fn a_task_that_starts_ranks_is_a_launcher_and_a_wrapper_is_its_rank() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    // A worker is listed only if it has samples, and has a rank only if it lives until a flush. It then rests, so
    // that its page faults do not depend on how long the window stays open.
    let work = format!("(echo touch 20000; echo split 50; sleep 600) | {}; true", host("worker"));
    std::fs::write(lab.path("rank.sh"), work).unwrap();
    std::fs::write(lab.path("wrapper.sh"), format!("python3 {} 2 sh rank.sh; true", staged("launcher.py")))
        .unwrap();
    cluster.submit("--wrap 'srun --ntasks 2 --ntasks-per-node 1 perftap run --start -- sh wrapper.sh'");
    wait_until_all_are(lab, "measuring");
    assert_eq!(status(lab)["agents"].as_array().unwrap().len(), 6);
    wait_until("all have worked", || lab.sh("grep -c done slurm-1.out || true").out == "8\n");

    // Each wrapper's agent has opened a window of its own at launch. The ranks' agents measure the third window.
    lab.sh(&format!("perftap stop {JOB}; perftap record {JOB} --for 0.1s"));
    let windows = report(lab);
    assert_eq!(windows.len(), 3);
    for (window, nodes) in windows.iter().zip([1, 1, 2]) {
        let faults = window.count("page-faults");
        assert!(nodes == 2 || (40_000..60_000).contains(&faults), "{faults} page faults");
        let seen =
            window.list("processes").iter().map(|one| json!([one["pid"], one["command"], one["rank"]]));
        assert_eq!(
            window["ranks"]["measured"],
            2 * nodes,
            "{}\n{}",
            Value::from_iter(seen),
            window.warnings()
        );
        let processes = window.list("processes").iter();
        let launchers: Vec<&Value> = processes.filter(|process| process["command"] == "python3").collect();
        assert!(launchers.len() == nodes && launchers.iter().all(|launcher| launcher["rank"].is_null()));
    }
}

#[test]
fn a_window_by_hand_and_a_schedules_never_share_a_number() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit_idle();
    lab.sh(&format!("perftap start {JOB} --every 1s --for 0.1s --keep 1 --label cycle"));
    let by_hand = until("one node has a window by hand", || {
        let ran = lab.try_to("perftap record --hosts n2 --timeout 30s --for 0.1s --label mine --json");
        let window = Window::all(&serde_json::from_str(&ran.out).ok()?).pop()?;
        window["index"].as_u64()
    });
    wait_until("the schedule has gone on", || status(lab)["last_window"].as_u64() >= Some(by_hand + 3));
    lab.sh(&format!("perftap stop {JOB}"));
    let found: Vec<_> = report(lab).iter().map(|w| json!([w["label"], w["ranks"]["measured"]])).collect();
    assert_eq!(found, [json!(["mine", 2]), json!(["cycle", 4])]);
}

#[test]
fn a_stopped_rank_rolls_all_back_unless_partial() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit_idle();
    signal_rank(&cluster, 3, "STOP");
    lab.fails("perftap start --job 1", 4, &["no window was opened", "rank 3 on n2", "is stopped"]);
    assert_eq!(ranks(&status(lab)), all_are("idle"));
    assert_eq!(lab.sh("ls perftap-slurm-1").out, "");

    assert_says(&lab.sh("perftap start --job 1 --partial").err, &["going on", "rank 3 on n2"]);
    let stop = lab.fails("perftap stop --job 1", 4, &["rank 3 on n2", "is stopped"]);
    assert_says(&stop.out, &["Window 1", "3/4 ranks", "rank 3 of 4"]);
    signal_rank(&cluster, 3, "CONT");
    assert_eq!(lab.window(&format!("record {JOB} --for 0.1s --json"))["ranks"]["measured"], 4);
}

#[test]
fn a_rank_that_refuses_is_named_with_its_reason() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit_idle();
    lab.sh("mkdir perftap-slurm-1");
    cluster.on(
        "n2",
        &format!(
            "mount -t tmpfs -o size=4k tmpfs {0}; head -c 4096 /dev/zero > {0}/filler",
            lab.path("perftap-slurm-1").display()
        ),
    );
    lab.fails(&format!("perftap start {JOB}"), 1, &["no window was opened", "on n2", "No space left"]);
    assert_eq!(ranks(&status(lab)), all_are("idle"));
    assert_eq!(lab.sh("ls perftap-slurm-1").out, "");
}

#[test]
fn a_killed_rank_is_named_and_what_it_had_is_kept() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit_idle();
    lab.sh(&format!("perftap start {JOB}"));
    wait_until("all have flushed", || report(lab)[0]["counters"]["task-clock"]["status"] == "ok");
    signal_rank(&cluster, 1, "KILL");
    let stop = lab.fails(&format!("perftap stop {JOB}"), 4, &["rank 1 on n1", "was killed"]);
    assert_says(&stop.out, &["(incomplete)", "4/4 ranks", "the recording of rank 1 on n1"]);
    lab.fails(&format!("perftap start {JOB}"), 4, &["rank 1 on n1", "was killed", "--partial"]);
    assert_eq!(ranks(&status(lab)), ["0 n1 idle", "2 n2 idle", "3 n2 idle"]);
    assert_eq!(lab.window(&format!("record {JOB} --for 0.1s --partial --json"))["ranks"]["measured"], 3);
}

#[test]
fn a_lost_node_is_named_and_the_rest_are_stopped() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit_idle();
    lab.sh(&format!("perftap start {JOB}"));
    cluster.on("head", "ip link set to-n2 down");
    let stop = lab.fails("perftap stop --job 1", 4, &["n2: ", "srun"]);
    assert_says(&stop.out, &["Window 1", "(incomplete)"]);
    lab.fails("perftap start --hosts n[1-2] -s slurm-1", 4, &["no window was opened", "n2: ", "ssh"]);
    assert_eq!(ranks(&lab.json("perftap status --hosts n1 --json")), all_are("idle")[..2]);

    cluster.on("head", "ip link set to-n2 up");
    wait_until("the node is back", || lab.try_to("perftap status --hosts n2").status == 0);
    lab.fails(&format!("perftap start {JOB}"), 1, &["only n2 is measuring"]);
    lab.window(&format!("stop {JOB} --json")).assert_complete();
}

#[test]
fn a_cancelled_job_keeps_its_window_as_far_as_it_got() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit_idle();
    let mut recorder = lab.spawn(&format!("perftap record {JOB} --for 10m"));
    wait_until("all have flushed", || {
        lab.try_to("perftap report perftap-slurm-1").out.contains("task-clock")
    });
    lab.sh("scancel 1");
    let ran = recorder.finish();
    assert_eq!(ran.status, 3, "{ran:?}");
    assert_says(&(ran.out + &ran.err), &["(incomplete)", "4/4 ranks", "job 1 has ended"]);
    wait_until("the job has gone", || !cluster.is_running(1));
    lab.fails("perftap stop --job 1", 3, &["job 1 has ended (CANCELLED)"]);
    lab.fails("perftap stop --job 77", 3, &["no job 77"]);
    assert_eq!(
        lab.json("perftap clean --hosts n[1-2] --timeout 30s --json")["removed"].as_array().unwrap().len(),
        2
    );
}

#[test]
fn over_ssh_with_no_shared_disk_the_copies_read_as_one() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit("--wrap \"srun perftap run -o /dev/shm/own -- sh -c 'echo ready; exec sleep 600'\"");
    let hosts = "--hosts 'n[1-2]' --timeout 30s";
    cluster.wait_for_ranks(hosts, 4);
    // A window on one node alone puts that node's numbering ahead of the other's.
    lab.sh("perftap record --hosts n2 --timeout 30s --for 0.1s");
    lab.sh(&format!("perftap arm {hosts} -e page-faults"));
    assert_eq!(ranks(&lab.json(&format!("perftap status {hosts} --json"))), all_are("armed"));
    assert_says(
        &lab.sh(&format!("perftap record {hosts} --for 0.1s --label both")).err,
        &["copy those into one"],
    );
    lab.sh("for node in n1 n2; do ssh $node tar -C /dev/shm -c own | tar -x; done");
    let window = lab.window("report own -w both --json");
    assert_eq!((&window["index"], &window["ranks"]["measured"]), (&json!(2), &json!(4)));
    assert!(window["counters"]["task-clock"].is_null());
    window.assert_complete();
    assert_eq!(
        lab.json(&format!("perftap ls {hosts} --json"))["sessions"][0]["agents"].as_array().unwrap().len(),
        4
    );
}

#[test]
fn schedules_and_snapshots_reach_every_node() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit_idle();
    lab.fails(&format!("perftap start {JOB} --when 'cpsu < 1'"), 2, &["cpsu"]);
    lab.sh(&format!("perftap start {JOB} --last 1s"));
    assert_eq!(ranks(&status(lab)), all_are("waiting"));
    assert_eq!(lab.window(&format!("snapshot {JOB} --label then --json"))["ranks"]["measured"], 4);
    assert_says(&lab.sh(&format!("perftap stop {JOB}")).err, &["cancelled"]);

    let windows =
        Window::all(&lab.json(&format!("perftap record {JOB} --every 2s --for 1s --count 2 --json")));
    assert_eq!(windows.iter().map(|window| &window["ranks"]["measured"]).collect::<Vec<_>>(), [4, 4]);
    assert_eq!(ranks(&status(lab)), all_are("idle"));
}

#[test]
fn a_schedule_and_a_flight_recorder_run_together_on_every_node() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit_idle();
    lab.sh(&format!("perftap start {JOB} --last 10m"));
    let mut windows = vec![lab.window(&format!("record {JOB} --for 0.5s --json"))];
    windows.extend(Window::all(
        &lab.json(&format!("perftap record {JOB} --every 2s --for 1s --count 2 --json")),
    ));
    lab.sh(&format!("perftap start {JOB} --every 1h --for 30m"));
    wait_until_all_are(lab, "measuring");
    windows.push(lab.window(&format!("snapshot {JOB} --json")));
    windows.push(lab.window(&format!("stop {JOB} --json")));
    assert_eq!(windows.iter().map(|window| &window["index"]).collect::<Vec<_>>(), [1, 2, 3, 5, 4]);
    for window in &windows {
        window.assert_complete();
        assert_eq!(window["ranks"]["measured"], 4);
    }
    assert!(windows[3]["duration_ns"].as_u64() > Some(3_500_000_000));
    assert_eq!(ranks(&status(lab)), all_are("idle"));
}

#[test]
fn the_sbatch_example_samples_its_job() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    std::fs::copy(repository().join("examples/slurm/job.sbatch"), lab.path("job.sbatch")).unwrap();
    cluster.submit(&format!("--export=ALL,SLURM_MPI_TYPE=pmix job.sbatch {} 2", solver("openmpi")));
    wait_until("its first window has closed", || {
        lab.try_to("perftap report perftap-slurm-1 --json").out.contains("\"complete\": true")
    });
    assert_says(&lab.sh(&format!("perftap status {JOB}")).out, &["every 10m 00s"]);
    lab.sh(": > done");
    wait_until("the job has ended", || !cluster.is_running(1));
    assert_eq!(
        (&report(lab)[0]["label"], &report(lab)[0]["ranks"]["measured"]),
        (&json!("routine"), &json!(4))
    );
}

#[test]
fn a_sites_prolog_and_epilog_count_a_job_that_knows_nothing_of_them() {
    let Some(cluster) = Cluster::new() else { return };
    for hook in ["prolog.sh", "task-prolog.sh", "epilog.sh"] {
        std::fs::copy(repository().join("examples/slurm").join(hook), cluster.site.path(hook)).unwrap();
    }
    let script = format!("echo touch 20000 | {}; until [ -e done ]; do sleep 0.1; done", host("worker"));
    cluster.submit(&format!("--wrap \"srun true; srun sh -c '{script}'\""));
    wait_until_all_are(&cluster.lab, "measuring");
    cluster.lab.sh(": > done");
    for node in ["n1", "n2"] {
        let text = until("the epilog has run", || {
            std::fs::read(cluster.site.path(&format!("recordings/1/{node}.json"))).ok()
        });
        let window = Window::all(&serde_json::from_slice(&text).unwrap()).remove(0);
        assert!(window.count("page-faults") >= 40_000 && window["ranks"]["measured"] == 2);
        wait_until("the session has gone", || cluster.on(node, "ls /dev/shm").out.is_empty());
    }
}

#[test]
fn a_bad_job_or_list_of_hosts_is_refused_before_anything_starts() {
    let lab = Lab::new();
    for (options, why) in [
        ("--job '1; touch ran'", "not a Slurm job's id"),
        ("--job 99999999999", "not a Slurm job's id"),
        ("--hosts 'n[1-'", "not closed"),
        ("--hosts 'n1;touch ran'", "cannot be part of a host's name"),
        ("--hosts=-oProxyCommand=x", "cannot begin with '-'"),
        ("--hosts 'n[1-99999999]'", "more than 16384"),
        ("--hosts n1 --job 1", "cannot be used with"),
        ("--hosts n1 --when 'cpus <'", "it ends where"),
        ("--hosts n1 --every 1s", "add --for"),
    ] {
        lab.fails(&format!("PERFTAP_SSH='touch ran' perftap start {options}"), 2, &[why]);
    }
    assert!(!lab.path("ran").exists());
}

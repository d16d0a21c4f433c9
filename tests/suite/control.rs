//! Tests the verbs that command a session, and the command word.

use nix::sys::signal::Signal;
use perftap_tests::*;

#[test]
fn the_main_job_as_the_readme_has_it() {
    each_user(|lab| {
        let mut job = lab.spawn(&format!("exec perftap run -- {}", host("worker")));
        // The test does not wait, because `start` has to cope with a job that has only just been launched.
        lab.start("--label warm");
        job.expect("ready");
        assert_eq!(lab.agents(), [(job.pid, "measuring".into())]);
        job.have_done("split 100");
        assert_says(&lab.sh("perftap stop").out, &["Window 1 \"warm\"", "task-clock", "heavy"]);
        assert_eq!(lab.agents(), [(job.pid, "idle".into())]);

        lab.sh("perftap exit");
        assert!(!lab.word().exists() && !lab.board().exists());
        wait_until("the agent's thread has ended", || job.threads().len() == 1);
        job.have_done("split 10");
        assert_eq!(job.finish(), Ran { status: 0, out: String::new(), err: String::new() });
    });
}

#[test]
fn status_and_ls_describe_the_session() {
    let lab = Lab::new();
    let job = lab.worker("-o elsewhere");
    let status = lab.json("perftap status --json");
    assert_eq!(status["schema"], 1);
    assert_eq!(status["session"], lab.session);
    assert_eq!(status["segment"], format!("perftap.{}.{}", lab.uid, lab.session));
    assert_eq!(status["output"], lab.path("elsewhere").to_str().unwrap());
    assert!(status["agents"][0]["pid"] == job.pid && status["agents"][0]["rank"].is_null());
    assert!(lab.json("perftap ls --json")["sessions"].as_array().unwrap().contains(&status));
    assert_says(&lab.sh("perftap ls").out, &[&format!("{} 1 idle", lab.session)]);
    assert_eq!(std::fs::metadata(lab.word()).unwrap().len(), 1024);
}

#[test]
fn with_no_name_the_verbs_take_the_only_session() {
    if !have_root() {
        return;
    }
    // No other test has sessions of this user.
    let lab = Lab::of(Lock::reserve("uid", 60_000 + std::process::id() % 1000));
    let unnamed = |line: &str| format!("unset PERFTAP_SESSION; {line}");
    lab.fails(&unnamed("perftap stop"), 3, &["no live session", "perftap run"]);
    let mut first = lab.launch(&unnamed(&format!("exec perftap run -- {}", host("worker"))));
    assert_eq!(lab.json(&unnamed("perftap record --json --for 10ms"))["session"], "worker");

    let mut second = lab.launch(&unnamed(&format!("SLURM_JOB_ID=42 exec perftap run -- {}", host("worker"))));
    lab.fails(&unnamed("perftap start"), 2, &["several sessions (slurm-42, worker)", "-s NAME"]);
    assert_eq!((first.finish().status, second.finish().status), (0, 0));
    assert_eq!(lab.json(&unnamed("perftap report --json"))["session"], "worker");
}

#[test]
fn hundreds_of_ranks_that_come_and_go_at_once_all_have_agents() {
    let lab = Lab::new();
    let launch =
        |rank| lab.spawn(&format!("read go; PMI_RANK={rank} exec perftap run -- {}", host("worker")));
    let mut ranks: Vec<Job> = (0..256).map(launch).collect();
    for rank in &mut ranks {
        rank.tell("go");
    }
    for rank in &mut ranks {
        rank.expect("ready");
    }
    lab.start("-F 0 -e task-clock --timeout 60s");
    assert_eq!(lab.agents().iter().filter(|(_, state)| state == "measuring").count(), 256);
    std::thread::scope(|scope| {
        for rank in &mut ranks {
            scope.spawn(|| assert_eq!(rank.finish().err, ""));
        }
    });
    assert!(!lab.board().exists());
    assert_eq!(lab.report()[0]["ranks"]["measured"], 256);
}

#[test]
fn commands_are_idempotent() {
    let lab = Lab::new();
    let _job = lab.worker("");
    assert_eq!(lab.json("perftap stop --json")["windows"], serde_json::json!([]));
    assert_eq!(lab.json("perftap start --json --label first")["opened"], true);
    let again = lab.json("perftap start --json --label second");
    assert!(again["opened"] == false && again["window"] == 1 && again["label"] == "first");
    assert_eq!(lab.stop(), lab.stop());
    assert_eq!(lab.report().len(), 1);
    lab.sh("perftap exit && perftap exit");
}

#[test]
fn exit_closes_an_open_window_and_holds_for_children_and_exec() {
    let lab = Lab::new();
    let mut job = lab.worker("--start");
    lab.window("exit --json").assert_complete();
    job.have_done("system setsid true; sh -c 'perftap status 2> /dev/null || : > refused'");
    assert!(lab.path("refused").exists());
    assert_eq!(job.ask(&format!("exec {}", host("worker"))), "ready");
    assert!(job.threads().len() == 1 && !lab.board().exists());
    lab.fails("perftap start", 3, &["has ended with `perftap exit`", "perftap attach"]);
}

#[test]
fn a_bare_store_of_the_number_is_a_command() {
    let stores: [fn(&Lab, u32) -> String; 3] = [
        |lab, number| format!("printf '\\{number}\\0\\0\\0' > {}", lab.word().display()),
        |lab, number| format!("echo {number} > {}", lab.word().display()),
        // This writer unlinks the segment as it ends.
        |lab, number| {
            let name = lab.word().file_name().unwrap().to_str().unwrap().to_owned();
            format!(
                "python3 -c 'from multiprocessing.shared_memory import SharedMemory as S; m = S(\"{name}\"); m.buf[0] = {number}; m.unlink()'"
            )
        },
    ];
    for store in stores {
        let lab = Lab::new();
        let mut jobs = [lab.worker("--poll 5ms"), lab.worker("--poll 5ms")];
        let send = |number| {
            wait_until("the word is back", || std::fs::metadata(lab.word()).is_ok_and(|word| word.len() > 0));
            lab.sh(&store(&lab, number));
        };
        send(4);
        lab.wait_for_state("measuring");
        for job in &mut jobs {
            job.have_done("touch 5000");
        }
        send(5);
        lab.wait_for_state("idle");
        assert_near(lab.report()[0].count("page-faults"), 10_000, 0.01);
        send(6);
        wait_until("the agents have gone", || jobs.iter().all(|job| job.threads().len() == 1));
    }
}

#[test]
fn bare_and_native_commands_mix() {
    let lab = Lab::new();
    let _job = lab.worker("--poll 5ms");
    let word = lab.word();
    for _ in 0..2 {
        lab.start("");
        assert_eq!(std::fs::read(&word).unwrap()[..4], 4_u32.to_ne_bytes());
        lab.sh(&format!("echo 5 > {}", word.display()));
        lab.wait_for_state("idle");
        // The controller first applies the start that is in the command word, whether or not an agent has seen it.
        lab.sh(&format!("echo 4 > {}", word.display()));
        lab.sh("perftap stop");
    }
    assert_eq!(lab.json("perftap status --json")["last_window"], 4);
}

#[test]
fn a_window_that_no_agent_saw_is_said_to_be_empty() {
    let lab = Lab::new();
    let job = lab.worker("");
    job.suspend();
    lab.fails(&format!("echo 4 > {}; perftap stop --timeout 0.1s", lab.word().display()), 4, &[]);
    signal(job.pid, Signal::SIGCONT);
    let window = lab.stop();
    assert!(window["complete"] == false && window["duration_ns"].is_null());
    assert_says(&window.warnings(), &["no agent recorded this window"]);
}

#[test]
fn the_controller_wakes_an_agent_that_hardly_ever_polls() {
    let lab = Lab::new();
    let _job = lab.worker("--poll 1h");
    lab.window("record --json --for 10ms").assert_complete();
}

#[test]
fn the_agent_closes_a_timed_window_when_its_controller_has_died() {
    let lab = Lab::new();
    let _job = lab.worker("");
    let mut controller = lab.spawn("exec perftap record --for 1.5s");
    wait_until("the window has opened", || !lab.files("rec").is_empty());
    controller.kill();
    wait_until("the window has closed", || lab.json("perftap status --json")["window"].is_null());
    let window = &lab.report()[0];
    window.assert_complete();
    assert!(window["duration_ns"].as_u64().unwrap() >= 1_500_000_000);
}

#[test]
fn an_interrupted_record_prints_what_it_has() {
    let lab = Lab::new();
    let _job = lab.worker("");
    let mut controller = lab.spawn("exec perftap record --for 1h");
    lab.wait_for_state("measuring");
    lab.fails("perftap record --for 1s", 1, &["window 1 is open already", "perftap stop"]);
    signal(controller.pid, Signal::SIGINT);
    assert_says(&controller.finish().out, &["Window 1"]);
    lab.wait_for_state("idle");
}

#[test]
fn record_prints_its_window_when_the_job_ends_first() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    let mut controller = lab.spawn("exec perftap record --for 1h");
    lab.wait_for_state("measuring");
    job.finish();
    let ran = controller.finish();
    assert!(ran.status == 0 && ran.out.starts_with("Window 1") && !ran.out.contains("incomplete"), "{ran:?}");
}

#[test]
fn run_with_start_measures_from_main_to_exit() {
    for ending in ["exit 3", "_exit 3"] {
        let lab = Lab::new();
        lab.fails(
            &format!(
                "printf 'touch 50000\\n{ending}\\n' | perftap run --start --label all -- {}",
                host("worker")
            ),
            3,
            &[],
        );
        let window = lab.window("report --json -w all");
        window.assert_complete();
        assert_near(window.count("page-faults"), 50_000, 0.01);
        assert!(!lab.word().exists() && !lab.board().exists());
    }
}

#[test]
fn record_over_a_command_gives_its_status_and_all_its_work() {
    each_user(|lab| {
        let line = format!(
            "printf 'touch 50000\\nwrite 2\\nexit 9\\n' | perftap record --json -- sh -c 'exec {} > /dev/null'",
            host("worker")
        );
        let window = &lab.fails(&line, 9, &[]).windows()[0];
        window.assert_complete();
        assert_near(window.count("page-faults"), 50_000, 0.01);
        assert_near(window.count("write-bytes"), 2 << 20, 0.001);
        lab.fails("perftap record -- sh -c 'kill -TERM $$'", 128 + 15, &[]);
    });
}

#[test]
fn record_over_a_command_passes_signals_on_and_outlives_them() {
    let real_time = 40;
    for number in [Signal::SIGTERM as i32, Signal::SIGUSR1 as i32, Signal::SIGALRM as i32, real_time] {
        let lab = Lab::new();
        let mut recorder = lab.spawn("exec perftap record --json -- sh -c 'echo $$; exec cat'");
        let command: u32 = recorder.line().parse().unwrap();
        lab.sh(&format!("kill -{number} {}", recorder.pid));
        wait_until(&format!("signal {number} has ended the command"), || !is_running(command));
        let ran = recorder.finish();
        assert_eq!(ran.status, 128 + number);
        ran.windows()[0].assert_complete();
    }
}

#[test]
fn a_second_stop_succeeds_even_if_it_cannot_print_the_last_window() {
    let lab = Lab::new();
    let _job = lab.worker("");
    lab.start("");
    lab.fails("perftap stop > /dev/full", 1, &["No space left"]);
    lab.fails("perftap stop > /dev/full", 0, &["the last one was 1", "No space left"]);
}

#[test]
fn a_signal_that_the_command_sends_its_parent_does_not_come_back() {
    let lab = Lab::new();
    // SIGUSR1 has the lower number, so the command would get it before SIGTERM if perftap sent it back.
    let mut recorder = lab.spawn("exec perftap record -- sh -c 'kill -USR1 $PPID; echo $$; exec cat'");
    let command: u32 = recorder.line().parse().unwrap();
    signal(recorder.pid, Signal::SIGTERM);
    wait_until("the command has ended", || !is_running(command));
    assert_eq!(recorder.finish().status, 128 + 15);
}

#[test]
fn a_window_goes_on_across_every_kind_of_exec() {
    let lab = Lab::new();
    let _job = lab.spawn(&format!("exec perftap run --start -- {} execs 18", host("hazards")));
    wait_until("the last program is waiting", || lab.path("waiting").exists());
    let window = lab.stop();
    window.assert_complete();
    assert_says(&window.warnings(), &["(18×)"]);
}

#[test]
fn a_window_goes_on_across_exec() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("");
    job.have_done("touch 20000");
    assert_eq!((job.ask("exec /no/such/program"), job.line()), ("failed".into(), "done".into()));
    assert_eq!(job.ask(&format!("exec {}", host("worker"))), "ready");
    job.have_done("touch 30000");
    let window = lab.stop();
    window.assert_complete();
    assert_near(window.count("page-faults"), 50_000, 0.01);
    assert_says(&window.warnings(), &["while the agent started anew"]);
}

#[test]
fn works_with_no_launcher() {
    let lab = Lab::new();
    let line = format!(
        "LD_PRELOAD=$(perftap lib-path) PERFTAP_OUTPUT=out PERFTAP_LOG=log exec sh -c '{}; true'",
        host("worker")
    );
    let mut job = lab.launch(&line);
    assert_eq!(lab.agents(), [(job.pid, "idle".into())]);
    lab.start("");
    job.have_done("touch 10000");
    lab.stop();
    assert_near(lab.window("report out --json").count("page-faults"), 10_000, 0.01);
    assert_says(&std::fs::read_to_string(lab.path("log")).unwrap(), &["INFO opened window 1"]);
}

#[test]
fn a_segment_can_be_named_verbatim() {
    let lab = Lab::new();
    let mut job = lab.worker(&format!("--shm /{}", lab.session));
    lab.sh(&format!("echo 4 > /dev/shm/{0} && perftap stop --shm {0}", lab.session));
    assert_eq!(job.finish().status, 0);
    assert!(lab.output().join("window-0001").exists());
}

#[test]
fn a_closed_pipe_is_no_error() {
    let lab = Lab::new();
    lab.sh("perftap record -- true");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let child =
        lab.shell("exec perftap report").stdout(writer).stderr(std::process::Stdio::piped()).spawn().unwrap();
    let ran = Ran::wait_for(child, COMMAND_TIMEOUT);
    assert_eq!((ran.status, ran.err.as_str()), (0, ""));
}

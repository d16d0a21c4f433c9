//! What `perftap dump` says of one process.

use perftap_tests::*;
use serde_json::json;

use super::{DEBIAN_PYTHON, launch, stuck_python};

/// The threads of `stuck.c` after `block`.
const BLOCKED_THREADS: usize = 11;

#[test]
fn a_deadlock_comes_first_with_both_holders_and_an_idle_pool_last() {
    each_user(|lab| {
        let mut job = launch(lab, &host("stuck"));
        job.have_all_done(&["pool 12", "late 8", "deadlock", "spin"]);
        let [transfer, audit] = ["transfer", "audit"].map(|name| {
            format!("pthread_mutex_lock < {name} ({})", place_of("stuck.c", &format!("{name} waits")))
        });
        let dump = Dump::once_it_says(lab, job.pid, &["deadlock", &transfer, &audit]);
        for [waiter, holder] in [["transfer", "audit"], ["audit", "transfer"]] {
            let awaited = &dump.thread(waiter)["waits_for"];
            assert!(awaited["kind"] == "mutex" && awaited["tid"] == dump.thread(holder)["tid"], "{awaited}");
        }
        assert_eq!(dump["deadlocks"].as_array().unwrap().len(), 1);
        assert!(dump.thread("spin")["state"] == "running" && dump.stack("spin").starts_with("spin < "));
        assert_eq!((dump.threads().len(), dump.warnings()), (24, String::new()));

        let text = lab.sh(&format!("perftap dump {}", job.pid)).out;
        assert!(text.starts_with(&format!("deadlock in pid {}:", job.pid)), "{text}");
        assert_says(
            text.split_once("Idle (20 threads)").unwrap().1,
            &["20 pool pthread_cond_wait < take_task"],
        );
    });
}

#[test]
fn a_caller_has_its_line_although_the_lock_is_inlined_into_it() {
    for (name, flags) in [("guarded", ""), ("guarded-split", "-gsplit-dwarf"), ("guarded-4", "-gdwarf-4")] {
        let _ = std::os::unix::fs::symlink("guarded.cpp", staged(&format!("{name}.cpp")));
        let lab = Lab::new();
        let job = launch(&lab, &compile(&format!("{name}.cpp"), "c++", flags));
        let line = place_of("guarded.cpp", "waits here").replace("guarded", name);
        Dump::once_it_says(
            &lab,
            job.pid,
            &["a mutex that it holds itself, in std::", &format!(" < main ({line})")],
        );
    }
}

#[test]
fn a_blocked_thread_shows_its_call_and_what_it_waits_for_but_none_of_its_memory() {
    let lab = Lab::new();
    let mut job = launch(&lab, &host("stuck"));
    job.have_done("block");
    wait_until_blocked(job.pid, BLOCKED_THREADS);
    let dump = until("the child sleeps", || {
        let dump = Dump::of(&lab, job.pid);
        dump.threads().iter().any(|thread| thread["name"] == "sleep").then_some(dump)
    });
    let awaited = |name: &str| &dump.thread(name)["waits_for"];
    let file = |name: &str| awaited(name)["files"][0].as_str().unwrap();
    assert!(dump.thread("in_read")["system_call"] == "read" && file("in_read").starts_with("pipe:["));
    assert_eq!(file("in_poll"), file("in_read"));
    assert_says(file("in_accept"), &["stuck.sock"]);
    assert_eq!(awaited("in_waitpid")["pid"], dump.thread("sleep")["pid"]);
    assert_eq!(awaited("in_join")["tid"], dump.thread("in_sleep")["tid"]);
    assert!(awaited("in_semaphore").is_null() && dump["deadlocks"] == json!([]));
    assert_eq!(dump.stack("with_depth").matches("read_at_depth").count(), 101);
    let text = lab.sh(&format!("perftap dump {}", job.pid)).out;
    assert!(!format!("{text}{}", dump.0).contains("hunter2"));
}

#[test]
fn a_dump_wakes_no_thread_and_works_in_a_window_and_on_a_stopped_job() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("-- {}", host("stuck")));
    job.have_all_done(&["deadlock", "pool 3"]);
    Dump::once_it_says(&lab, "", &["deadlock"]);
    wait_until_blocked(job.pid, 7);
    lab.start("");
    assert_eq!(Dump::of(&lab, "").threads().len(), 6);
    let window = lab.stop();
    window.assert_complete();
    assert_eq!(window.count("context-switches"), 0);

    job.have_done("spin");
    Dump::once_it_says(&lab, "", &["deadlock"]);
    job.while_suspended(|| {
        let dump = Dump::of(&lab, format!("-s {}", lab.session));
        assert!(dump.threads().iter().all(|thread| thread["state"] == "stopped"), "{:#}", dump.0);
        assert_says(&dump.stack("spin"), &["spin < "]);
        assert_says(&dump.stack("audit"), &["pthread_mutex_lock < audit"]);
    });
    job.have_done("naps 1 1");
}

#[test]
fn a_window_that_a_trigger_fires_holds_a_dump() {
    for options in ["--for 10ms", "--last 5s"] {
        let lab = Lab::new();
        let mut job = lab.run(&format!("--flush 20ms -- {}", host("stuck")));
        job.have_done("deadlock");
        Dump::once_it_says(&lab, "", &["deadlock"]);
        lab.start(&format!("--when 'cpus < 0.01 for 0.1s' {options}"));
        wait_until("the window is there", || {
            lab.try_to("perftap report --json").out.contains("\"complete\": true")
        });
        job.kill();
        let line = place_of("stuck.c", "audit waits");
        assert_says(&Dump(lab.report()[0]["dump"].clone()).summary(), &["deadlock", &line]);
        assert_says(&lab.sh("perftap report").out, &["Where the threads were", "deadlock"]);
        assert_says(&lab.sh("perftap report --dump").out, &["deadlock", &line, "fgets"]);
    }
}

#[test]
fn python_threads_have_their_names_and_lines_and_the_gil_its_holder() {
    let conda =
        ["3.9", "3.10", "3.12", "3.13", "3.14"].map(|version| conda_python(&format!("pythons/{version}")));
    for python in conda.into_iter().flatten().chain([DEBIAN_PYTHON.into()]) {
        let lab = Lab::new();
        let job = launch(&lab, &stuck_python(&python, "kinds"));
        wait_until("the thread sleeps", || {
            let text = lab.sh(&format!("perftap dump {}", job.pid)).out;
            assert!(!text.contains("hunter2"));
            text.contains("\"in_sleep\"") && text.contains(&place_of("stuck.py", "sleeps here"))
        });

        let job = launch(&lab, &stuck_python(&python, "gil"));
        let phrases = ["2 threads wait for the GIL", &place_of("stuck.py", "keeps the GIL")];
        let dump = Dump::once_it_says(&lab, job.pid, &phrases);
        assert_eq!(dump.threads()[0]["holds_gil"], true);
        assert_eq!(dump.thread("poll")["waits_for"]["tid"], job.pid);
    }
}

#[test]
fn the_libraries_take_dumps() {
    let lab = Lab::own();
    let mut job = lab.run(&format!("-- {}", host("stuck")));
    job.have_done("deadlock");
    let printed = Dump::once_it_says(&lab, "", &["deadlock"]);
    for dump in [perftap::dump(job.pid), perftap::Session::open(&lab.session).unwrap().dump()] {
        let dump = dump.unwrap();
        assert_eq!(dump.summary.join("\n"), printed.summary());
        let thread = &dump.threads[dump.deadlocks[0][0]];
        assert!(thread.stack.iter().any(|frame| frame.name == thread.name && frame.line.is_some()));
    }
    assert!(matches!(perftap::dump(u32::MAX), Err(perftap::Error::NoSession(_))));

    let Some(python) = python() else { return };
    let script = format!(
        "import perftap; print(perftap.dump({})); \
         print(sorted(thread[\"name\"] for thread in perftap.Session().dump().deadlocks()[0])); \
         print(perftap.dump().threads()[0][\"stack\"] != [])",
        job.pid
    );
    assert_eq!(
        lab.sh(&format!("{python} -c '{script}'")).out,
        format!("{}\n['audit', 'transfer']\nTrue\n", printed.summary())
    );
}

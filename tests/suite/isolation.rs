//! The agent uses none of the job's resources, and its own failures do not reach the job.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsFd;

use nix::fcntl::{FcntlArg, fcntl};
use perftap_tests::*;

#[test]
fn a_job_may_have_any_amount_of_static_tls() {
    let lab = Lab::new();
    for kib in [448, 500, 1024, 65_536] {
        lab.sh(&format!("cc -DTLS_BYTES={} {} -o job", kib * 1024, staged("large_tls.c")));
        let mut job = lab.run("--start -- ./job");
        lab.stop().assert_complete();
        assert_eq!(job.finish().status, 0);
    }
}

/// The low limit on files makes the agent start descriptor holder threads, and the libraries make each thread's table of
/// TLS blocks grow. With no launcher, the library comes by `dlopen`, and its own TLS is allocated late.
#[test]
fn the_agents_threads_never_call_the_jobs_allocator() {
    let lab = Lab::new();
    lab.sh("echo '__thread int word; int *get(void) { return &word; }' | cc -shared -fPIC -x c - -o tls.so");
    let library = lab.sh("perftap lib-path").out;
    for (position, launcher) in
        [("-fPIE -pie", "perftap run --"), ("-fno-PIE -no-pie", "perftap run --"), ("", "")]
    {
        lab.sh(&format!("cc -O1 -fno-builtin {position} {} -o job -ldl", staged("own_malloc.c")));
        let mut job = lab.launch(&format!("ulimit -n 32; PERFTAP_LOG=log exec {launcher} ./job"));
        job.have_done(library.trim());
        lab.start("");
        for copy in 0..40 {
            lab.sh(&format!("cp tls.so tls-{copy}.so"));
            job.have_done(&format!("./tls-{copy}.so"));
        }
        assert!(lab.stop().samples() > 0);
        lab.start("--off-cpu -e cs,faults,task-clock,cpu-clock,minor-faults,major-faults");
        assert!(job.threads().len() > 4, "there is no descriptor holder thread");
        lab.sh("perftap stop; perftap record --every 50ms --for 10ms --count 3 --keep 1");
        lab.sh("perftap start --last 1s; perftap snapshot; perftap stop");
        lab.try_to("chmod 500 perftap-*/; perftap start; chmod 700 perftap-*/");
        lab.sh("perftap exit");
        wait_until("the agent has ended", || job.threads().len() == 1);
        assert_eq!(job.ask(""), "0", "{position} {launcher}");
        assert_eq!(job.finish().status, 0);
    }
}

/// A function that is new to this list must be known not to allocate, or be wrapped.
#[test]
fn the_library_calls_no_function_of_libc_that_is_known_to_allocate() {
    let imports =
        Lab::new().sh("nm -D --undefined-only --without-symbol-versions -j $(perftap lib-path)").out;
    let imports: BTreeSet<&str> = imports.lines().collect();
    assert!(imports.contains("pthread_create"));
    let allocating = "malloc calloc realloc memalign aligned_alloc strdup opendir fdopendir scandir glob qsort fopen \
                      getaddrinfo getpwuid_r getgrgid_r strerror __xpg_strerror_r pthread_getattr_np setenv localtime_r";
    let found: Vec<&str> = allocating.split(' ').filter(|name| imports.contains(name)).collect();
    assert!(found.is_empty(), "{found:?}");
}

#[test]
fn a_window_adds_little_to_the_jobs_address_space() {
    let lab = Lab::new();
    let kib = |pid: u32| {
        let statm = std::fs::read_to_string(format!("/proc/{pid}/statm")).unwrap();
        4 * statm.split(' ').next().unwrap().parse::<u64>().unwrap()
    };
    let bare = lab.launch("exec sh -c 'echo ready; read line'");
    let job = lab.run("--start -- sh -c 'echo ready; read line'");
    lab.stop();
    wait_until("the window is gone", || job.threads().len() == 2 && Footprint::of(job.pid).ring_kib == 0);
    let library_kib: u64 =
        lab.sh("du -k --apparent-size $(perftap lib-path) | cut -f1").out.trim().parse().unwrap();
    let added = kib(job.pid) - kib(bare.pid) - library_kib;
    assert!(added < 3 * 1024, "{added} KiB");
}

#[test]
fn a_panic_on_any_thread_is_told_in_the_window_the_status_and_the_log() {
    for thread in ["", "BAD_CLOCK_HELPERS=1"] {
        let lab = Lab::new();
        lab.sh(&format!("cc -shared -fPIC {} -o clock.so", staged("bad_clock.c")));
        let variables = format!("{thread} BAD_CLOCK=$PWD/bad LD_PRELOAD=$PWD/clock.so PERFTAP_LOG=log");
        let mut job = lab.run_with(&variables, &format!("--start -- {}", host("worker")));
        job.have_done("touch 5000");
        wait_until("the faults are on disk", || {
            lab.report()[0]["counters"]["page-faults"]["value"].as_u64() >= Some(5000)
        });
        lab.sh(": > bad");
        wait_until("the agent has panicked", || {
            job.have_done("split 20");
            lab.sh("cat log").out.contains("panicked")
        });
        let says = ["the agent panicked at ", ".rs:"];
        assert_says(&lab.sh("cat log").out, &says);
        wait_until("the slot is given up", || lab.agents().is_empty());
        let status = lab.try_to("perftap status");
        assert_says(&(status.out + &status.err), &[says[0], says[1], "perftap attach"]);
        let window = lab.report().remove(0);
        assert_says(&window.warnings(), &says);
        assert!(window["complete"] == false && window.count("page-faults") >= 5000);
        assert!(!window.warnings().contains("killed"), "{}", window.warnings());
        job.have_done("split 1");
        assert_eq!(job.finish(), Ran { status: 0, out: String::new(), err: String::new() });
    }
}

/// The test stands in for a rank that holds the session's lock and gets no CPU.
#[test]
fn ranks_that_miss_the_lock_join_late() {
    let lab = Lab::new();
    let _first = lab.worker("--start");
    let board = File::options().read(true).write(true).open(lab.board()).unwrap();
    let lock =
        nix::libc::flock { l_type: nix::libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 1, l_pid: 0 };
    wait_until("the lock is ours", || fcntl(board.as_fd(), FcntlArg::F_OFD_SETLK(&lock)).is_ok());
    let launchers =
        ["exec perftap run --", "LD_PRELOAD=$(perftap lib-path) exec", "exec perftap run --outside --"];
    let launch = |rank: usize| {
        lab.spawn(&format!("export PMI_RANK={rank}; {} {}", launchers[rank % 3], host("worker")))
    };
    let mut ranks: Vec<Job> = (0..16).map(launch).collect();
    for rank in &mut ranks {
        rank.expect("ready");
    }
    assert_eq!(lab.agents().len(), 1);

    let unlock = nix::libc::flock { l_type: nix::libc::F_UNLCK as _, ..lock };
    fcntl(board.as_fd(), FcntlArg::F_OFD_SETLK(&unlock)).unwrap();
    wait_until("every rank has an agent", || lab.agents().len() == 17);
    lab.wait_for_state("measuring");
    assert_eq!(lab.stop().list("processes").len(), 17);
    for mut rank in ranks {
        assert!(!rank.finish().err.contains("kill -CONT"));
    }
}

#[test]
fn a_window_ends_early_and_says_why_when_the_address_space_runs_out() {
    let lab = Lab::new();
    let mut job = lab.worker("--start --flush 1h -F 10k");
    let pid = job.pid;
    let limit = |bytes: &str| lab.sh(&format!("prlimit --pid {pid} --as={bytes}:"));
    limit("1");
    // The samples pile up in memory, since the flush is far off.
    job.have_done("split 1000");
    limit("unlimited");
    wait_until("the status tells of it", || lab.sh("perftap status --json").out.contains("no more memory"));
    let window = lab.report().remove(0);
    assert_says(&window.warnings(), &["could get no more memory", "ulimit -v"]);
    assert_eq!(window["complete"], false);
    lab.try_to("perftap stop");
    lab.start("");
    job.have_done("touch 5000");
    assert_near(lab.stop().count("page-faults"), 5000, 0.01);
}

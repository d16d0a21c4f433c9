//! A job behaves under perftap as it does without it, while windows open and close.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use perftap_tests::*;

/// What can be expected of the session after the host's hazardous call.
#[derive(Clone, Copy, PartialEq)]
enum Session {
    Answers,
    /// The session answers only with `--outside`. `docs/limits.md` lists this limit.
    AnswersFromOutside,
}
use Session::*;

/// Closes a window and opens the next. In a guest, where starting a program is dear, bare commands do that.
fn toggle(lab: &Lab) {
    if !is_in_guest() {
        lab.try_to("perftap stop --timeout 0.2s; perftap start --timeout 0.2s; sleep 0.01");
        return;
    }
    for command in [5_u32, 4] {
        if let Ok(mut word) = std::fs::File::options().write(true).open(lab.word()) {
            word.write_all(&command.to_ne_bytes()).unwrap();
        }
        std::thread::sleep(Duration::from_millis(40));
    }
}

/// Returns how often a host repeats its work, which is less often in a guest.
fn repetitions(count: u32) -> u32 {
    if is_in_guest() { count / 25 } else { count }
}

/// Toggles windows for as long as `work` lasts.
fn while_toggling<T>(lab: &Lab, work: impl FnOnce() -> T) -> T {
    struct Raise<'a>(&'a AtomicBool);
    impl Drop for Raise<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                toggle(lab);
            }
        });
        let _raise = Raise(&is_done);
        work()
    })
}

/// Runs a host until it waits for the test, and then to its end. `{}` in `line` stands for the launcher.
fn observe(lab: &Lab, line: &str, launcher: &str, must_answer: bool) -> Ran {
    std::fs::set_permissions(lab.path(""), std::fs::Permissions::from_mode(0o777)).unwrap();
    // An agent must look at the command word often enough to see each bare command.
    let run = if is_in_guest() { "run --poll 20ms" } else { "run" };
    let mut job = lab.spawn(&line.replace("{}", &launcher.replace("run", run)));
    let reach_gate = || wait_until("the host is at its gate", || lab.path("waiting").exists());
    if launcher.is_empty() {
        reach_gate()
    } else {
        while_toggling(lab, reach_gate)
    }
    let commands = if is_in_guest() {
        "perftap stop; perftap record --for 1ms --json"
    } else {
        "perftap start && perftap stop && perftap start && perftap stop --json"
    };
    let answer = must_answer.then(|| lab.try_to(commands));
    lab.sh(": > go");
    let ran = job.finish();
    if let Some(answer) = answer {
        assert!(answer.status == 0 && answer.out.contains("\"complete\": true"), "{launcher}: {answer:?}");
    }
    ran
}

fn behaves_alike(uid: Option<u32>, line: &str, session: Session) {
    let lab = || uid.map_or_else(Lab::new, Lab::of);
    let line = line.replace("HAZARD", &host("hazards")).replace("HOSTS/", &staged(""));
    let line = line.replace("FORKS", &repetitions(3000).to_string());
    let bare = observe(&lab(), &line, "", false);
    assert_eq!(observe(&lab(), &line, "perftap run --start --", session == Answers), bare);
    assert_eq!(observe(&lab(), &line, "perftap run --start --outside --", true), bare);
}

macro_rules! hosts {
    ($($name:ident: $uid:expr, $line:literal, $session:expr;)*) => {$(
        #[test]
        fn $name() {
            let uid: Option<u32> = $uid;
            if uid.is_none() || have_root() {
                behaves_alike(uid, $line, $session);
            }
        }
    )*};
}

const ANYONE: Option<u32> = None;
const ROOT: Option<u32> = Some(0);

hosts! {
    signals_limits_and_descriptors: ANYONE, "exec {} HAZARD nothing", Answers;
    what_the_parent_left: ANYONE, "trap '' PIPE INT CHLD; ulimit -Sn 200; umask 27; exec {} HAZARD nothing 0<&- 2>&- 9< /dev/null", Answers;
    thousands_of_forks: ANYONE, "exec {} HAZARD forks FORKS", Answers;
    every_kind_of_exec: ANYONE, "exec {} HAZARD execs", Answers;
    closing_every_descriptor: ANYONE, "exec {} HAZARD close-everything", Answers;
    running_out_of_descriptors: ANYONE, "exec {} HAZARD use-up-descriptors", Answers;
    closing_stdio: ANYONE, "exec {} HAZARD close-stdio", Answers;
    sigwait: ANYONE, "exec {} HAZARD sigwait", Answers;
    sleeping_in_epoll: ANYONE, "exec {} HAZARD epoll", Answers;
    a_daemon: ANYONE, "exec {} HAZARD daemon", Answers;
    a_daemon_that_forks_twice: ANYONE, "exec {} HAZARD double-fork", Answers;
    a_daemon_under_a_script: ANYONE, "exec {} sh -c 'HAZARD double-fork; true'", Answers;
    the_setsid_command: ANYONE, "exec {} setsid -f HAZARD nothing", Answers;
    an_orphan: ANYONE, "exec {} sh -c 'HAZARD nothing & exit'", Answers;
    pthread_exit_from_main: ANYONE, "exec {} HAZARD pthread-exit", AnswersFromOutside;
    exit_from_a_signal_handler: ANYONE, "exec {} HAZARD exit-from-a-handler", Answers;
    a_crash: ANYONE, "ulimit -c 0; exec {} HAZARD crash", Answers;
    chdir_and_umask: ANYONE, "exec {} HAZARD chdir", Answers;
    unsharing_the_user_namespace: ANYONE, "exec {} HAZARD unshare", Answers;
    the_unshare_command: ANYONE, "exec {} unshare -Ur HAZARD nothing", Answers;
    a_new_pid_namespace: ANYONE, "exec {} unshare -Urpf --mount-proc HAZARD nothing", AnswersFromOutside;
    dropping_privileges: ROOT, "exec {} HAZARD setuid", AnswersFromOutside;
    the_setpriv_command: ROOT, "exec {} setpriv --reuid 65534 --regid 65534 --clear-groups HAZARD nothing", AnswersFromOutside;
    the_capsh_command: ROOT, "exec {} capsh --secbits=4 --uid=65534 --gid=65534 -- -c 'exec HAZARD nothing'", AnswersFromOutside;
    setgid_after_a_raw_capset: ROOT, "exec {} HAZARD raw-capset", Answers;
    a_capset_that_must_fail: ANYONE, "exec {} HAZARD capset", Answers;
    locking_all_memory: ANYONE, "ulimit -l 8192; exec {} HAZARD mlockall", Answers;
    running_out_of_address_space: ANYONE, "exec {} HAZARD use-up-address-space", AnswersFromOutside;
    the_exit_system_call: ANYONE, "exec {} HAZARD raw-exit", Answers;
    the_exit_system_call_in_main_first: ANYONE, "exec {} HAZARD raw-exit-of-main-first", Answers;
    being_killed_by_strict_seccomp: ANYONE, "exec {} HAZARD killed-by-seccomp", Answers;
    a_shell_script: ANYONE, "exec {} sh HOSTS/script.sh", Answers;
    a_bash_script: ANYONE, "exec {} bash HOSTS/script.sh", Answers;
    python_multiprocessing: ANYONE, "exec {} python3 HOSTS/pool.py", Answers;
}

#[test]
fn the_users_own_preload_is_kept() {
    let lab = Lab::new();
    lab.sh(&format!("cc -shared -fPIC {} -o greeter.so", staged("greeter.c")));
    let line = |launcher| {
        format!("LD_PRELOAD=$PWD/greeter.so exec {launcher} bash -c '(true); echo ${{LD_PRELOAD%%:*}}'")
    };
    let bare = lab.sh(&line(""));
    assert_says(&bare.out, &["the user's fork"]);
    assert_eq!(lab.sh(&line("perftap run --start --")), bare);
}

#[test]
fn redis_serves_saves_and_daemonizes() {
    if !have_program("redis-server") {
        return;
    }
    let lab = Lab::new();
    let cli = |command: &str| lab.try_to(&format!("redis-cli -s redis.sock {command}")).out;
    lab.sh("perftap run -- redis-server --port 0 --unixsocket $PWD/redis.sock --daemonize yes --pidfile $PWD/pid");
    wait_until("redis answers", || cli("ping") == "PONG\n");
    let requests = repetitions(50_000);
    let counted = while_toggling(&lab, || {
        lab.sh(&format!("redis-benchmark -s redis.sock -t incr -n {requests} -q"));
        cli("bgsave");
        wait_until("redis has saved", || lab.path("dump.rdb").exists());
        cli("get counter:__rand_int__")
    });
    let (agents, pid) = (lab.agents(), lab.sh("cat pid").out);
    cli("shutdown nosave");
    assert_eq!(counted, format!("{requests}\n"));
    assert_eq!(agents.iter().map(|agent| agent.0.to_string()).collect::<Vec<_>>(), [pid.trim()]);
    wait_until("the session has gone with redis", || !lab.board().exists());
}

#[test]
fn nginx_serves_and_reloads_with_its_workers_measured() {
    if !have_program("nginx") {
        return;
    }
    each_user(|lab| {
        let port = programs::free_port();
        let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"))
            .concat();
        let server = format!("server {{ listen 127.0.0.1:{port}; return 200 'served'; }}");
        let configuration = format!(
            "pid pid; worker_processes 2; events {{}} http {{ access_log off; {temporary} {server} }}"
        );
        std::fs::write(lab.path("nginx.conf"), configuration).unwrap();
        let nginx = "nginx -p $PWD -c nginx.conf -e errors";
        let fetch = |_| {
            let (mut connection, mut answer) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
            connection
                .write_all(b"GET / HTTP/1.0\r\n\r\n")
                .and_then(|()| connection.read_to_string(&mut answer))
                .ok()?;
            answer.ends_with("served").then_some(())
        };
        lab.sh(&format!("perftap run -- {nginx}"));
        wait_until("nginx has written its pid", || lab.try_to("test -s pid").status == 0);
        let served = while_toggling(lab, || {
            let before = (0..500).filter_map(fetch).count();
            lab.try_to(&format!("{nginx} -s reload"));
            before + (0..500).filter_map(fetch).count()
        });
        let window = lab.try_to("perftap stop > /dev/null; perftap record --json --for 10ms");
        lab.sh(&format!("{nginx} -s stop"));
        assert_eq!(served, 1000);
        assert_eq!(window.status, 0, "{}", window.err);
        assert!(window.windows()[0].list("processes").len() >= 3);
        wait_until("the session has gone with nginx", || !lab.board().exists());
        assert_eq!(lab.try_to("grep -v notice errors").out, "");
    });
}

/// Runs the tests of `hosts` in a guest. If `PERFTAP_TEST_ALL_HOSTS` is set it runs all of them, which takes
/// minutes, except the two that need a compiler or nginx.
///
/// The guest's clock counts instructions, so that perftap's timeouts do not depend on this machine's load.
fn run_in(guest: Guest, hosts: &[&str]) {
    let hosts = if std::env::var_os("PERFTAP_TEST_ALL_HOSTS").is_some() { &[""] } else { hosts };
    let filters: Vec<String> = hosts.iter().map(|host| format!("harmless::{host}")).collect();
    let filters: Vec<&str> = filters.iter().map(String::as_str).collect();
    guest.icount().hosts(&["hazards.c"]).skip(&["the_users_own_preload", "nginx"]).run(&filters);
}

/// These hosts go through the hooks, or depend on the sizes of stacks and mappings.
#[test]
fn the_hosts_are_unharmed_on_aarch64() {
    let hosts = [
        "a_daemon_under_a_script",
        "dropping_privileges",
        "exit_from_a_signal_handler",
        "locking_all_memory",
        "pthread_exit_from_main",
        "unsharing_the_user_namespace",
    ];
    run_in(Guest::aarch64(), &hosts);
}

/// These hosts depend on how the kernel treats descriptor tables, locked memory and the ends of threads.
#[test]
fn the_hosts_are_unharmed_on_the_oldest_kernel() {
    let hosts = [
        "a_daemon_under_a_script",
        "being_killed_by_strict_seccomp",
        "closing_every_descriptor",
        "running_out_of_descriptors",
        "the_exit_system_call_in_main_first",
        "unsharing_the_user_namespace",
    ];
    run_in(Guest::x86_64().oldest_kernel(), &hosts);
}

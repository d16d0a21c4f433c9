//! Tests `attach --cgroup`, on cgroups that each test makes below its own.

use std::fs;

use nix::sys::signal::Signal;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol};
use perftap_tests::*;

const PAGES: u64 = 10_000;

fn as_user(test: impl Fn(&CgroupLab, &Lab)) {
    in_hierarchy(Lab::new(), Hierarchy::V2, &test);
}

fn as_user_and_root(hierarchy: Hierarchy, test: impl Fn(&CgroupLab, &Lab)) {
    in_hierarchy(Lab::new(), hierarchy, &test);
    if have_root() {
        in_hierarchy(Lab::of(0), hierarchy, &test);
    }
}

fn in_hierarchy(lab: Lab, hierarchy: Hierarchy, test: &impl Fn(&CgroupLab, &Lab)) {
    if let Some(cgroups) = CgroupLab::new(lab, hierarchy) {
        test(&cgroups, &cgroups.lab);
    }
}

fn attach(cgroups: &CgroupLab) -> Ran {
    cgroups.lab.sh(&format!("perftap attach --cgroup {}", cgroups.service.display()))
}

/// Starts a worker in the service's cgroup. Every worker has the same addresses.
fn worker(cgroups: &CgroupLab) -> Job {
    let mut job = cgroups.spawn_inside(&format!("setarch -R {}", host("worker")));
    job.expect("ready");
    job
}

fn lists(window: &Window, pid: u32) -> bool {
    window.list("processes").iter().any(|process| process["pid"] == pid)
}

/// Waits until the open window has something to say that contains `phrase`.
fn wait_for_warning(lab: &Lab, phrase: &str) {
    wait_until(&format!("the window says {phrase:?}"), || {
        lab.report().last().unwrap().warnings().contains(phrase)
    });
}

fn wait_until_measured(lab: &Lab, pid: u32) {
    wait_until("the process is measured", || lists(lab.report().last().unwrap(), pid));
}

/// Returns the number that comes before `phrase` in the window's warnings.
fn number_before(window: &Window, phrase: &str) -> u64 {
    let warnings = window.warnings();
    let (before, _) = warnings.split_once(phrase).unwrap_or_else(|| panic!("no {phrase:?} in {warnings}"));
    before.split_whitespace().last().unwrap().replace(',', "").parse().unwrap()
}

/// Returns the page faults of a process's whole life, as the kernel counts them.
fn lifetime_faults(pid: u32) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields.skip(7).take(4).map(|field| field.parse::<u64>().unwrap()).sum()
}

fn start_redis(cgroups: &CgroupLab) -> Job {
    let redis =
        cgroups.spawn_inside("setarch -R redis-server --port 0 --unixsocket redis.sock --save '' > log");
    wait_until("redis answers", || cgroups.lab.try_to("redis-cli -s redis.sock ping").status == 0);
    redis
}

/// Returns an event that counts the ECHO commands of this and any later Redis.
fn echo_breakpoint(redis: &Job) -> String {
    let program = fs::read(format!("/proc/{}/exe", redis.pid)).unwrap();
    let elf = ElfFile64::<Endianness>::parse(&*program).unwrap();
    let symbol = elf.dynamic_symbols().find(|symbol| symbol.name() == Ok("echoCommand")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{}/maps", redis.pid)).unwrap();
    let base = u64::from_str_radix(maps.split_once('-').unwrap().0, 16).unwrap();
    format!("mem:{:#x}:x", base + symbol.address())
}

/// `rings` is a value of `PERFTAP_RINGS`.
fn a_window_spans_restarts_of_redis(hierarchy: Hierarchy, rings: &str) {
    if !have_program("redis-server") {
        return;
    }
    as_user_and_root(hierarchy, |cgroups, lab| {
        let echo = |times: u64| lab.sh(&format!("redis-benchmark -s redis.sock -n {times} -P 10 -q echo x"));
        let mut redis = start_redis(cgroups);
        let event = echo_breakpoint(&redis);
        echo(700);
        lab.sh(&format!("PERFTAP_RINGS={rings} perftap attach --cgroup {}", cgroups.service.display()));
        lab.start(&format!("-F 4000 -e {event},task-clock"));
        let mut pids = vec![redis.pid];
        for times in [1000, 2000] {
            echo(times);
            signal(redis.pid, Signal::SIGTERM);
            redis.finish();
            cgroups.recreate_service();
            redis = start_redis(cgroups);
            wait_until_measured(lab, redis.pid);
            pids.push(redis.pid);
        }
        echo(4000);
        lab.sh("redis-cli -s redis.sock eval 'for i = 1, 10000000 do end' 0");
        let window = lab.stop();
        window.assert_complete();
        assert_eq!(window.count(&event), 1000 + 2000 + 4000, "{}", window.warnings());
        assert!(pids.iter().all(|pid| lists(&window, *pid)) && window.list("processes").len() == 3);
        // The script takes 50 ms or more. Its share would depend on what a breakpoint costs on this machine.
        assert!(window.function("evalGenericCommand", "total") > 80, "{}", window["functions"]);
        assert!(window.whole_share() > 0.9, "{}", window.warnings());
        assert_says(
            &window.warnings(),
            &[&format!("pid {} (", pids[2]), "appeared in the cgroup", "ended in the window"],
        );

        let agent = lab.agents()[0].0;
        lab.sh("perftap exit");
        wait_until("the agent has gone", || !is_running(agent) && !lab.board().exists());
        assert_eq!(lab.sh("redis-cli -s redis.sock ping").out, "PONG\n");
    });
}

#[test]
fn a_window_spans_restarts_of_redis_in_v2() {
    a_window_spans_restarts_of_redis(Hierarchy::V2, "cpu");
}

#[test]
fn a_window_spans_restarts_of_redis_with_rings_for_each_thread() {
    a_window_spans_restarts_of_redis(Hierarchy::V2, "thread");
}

#[test]
fn what_a_new_process_did_before_it_was_measured_is_said_exactly() {
    as_user_and_root(Hierarchy::V2, |cgroups, lab| {
        let mut service = worker(cgroups);
        service.have_all_done(&["child", "threads 4"]);
        attach(cgroups);
        lab.start("");
        service.have_done(&format!("touch-everywhere {PAGES}"));

        let mut guest = lab.launch(&format!("exec {}", host("worker")));
        guest.have_all_done(&["touch 3000", "split 300"]);
        guest.suspend();
        let faults_before = lifetime_faults(guest.pid);
        lab.sh(&format!(
            "mkdir {0}/below && echo {1} > {0}/below/cgroup.procs",
            cgroups.service.display(),
            guest.pid
        ));
        wait_until_measured(lab, guest.pid);
        signal(guest.pid, Signal::SIGCONT);
        guest.have_done(&format!("touch {PAGES}"));
        service.have_done(&format!("touch-everywhere {PAGES}"));

        let window = lab.stop();
        window.assert_complete();
        assert_near(window.count("page-faults"), 21 * PAGES, 0.002);
        assert_eq!(number_before(&window, "page faults from before"), faults_before);
        assert_eq!(lab.files("rec").len(), 2, "children that inherit the events need no new file");
        let process = window.list("processes").iter().find(|process| process["pid"] == guest.pid).unwrap();
        assert!(process["counters"]["user-time"]["value"].as_u64().unwrap() < 200_000_000, "{process}");
        assert_says(&window.warnings(), &["nothing was measured for", "(1×)"]);
    });
}

#[test]
fn breakpoints_that_do_not_fit_twice_survive_a_new_process() {
    as_user(|cgroups, lab| {
        let mut first = worker(cgroups);
        let address = first.ask("address");
        let events = [8, 4, 2].map(|length| format!("mem:{address}/{length}:w"));
        attach(cgroups);
        lab.start(&format!("-e {}", events.join(",")));
        first.have_done("poke 100");
        let mut second = worker(cgroups);
        wait_until_measured(lab, second.pid);
        first.have_done("poke 20");
        second.have_done("poke 3");
        let window = lab.stop();
        assert_eq!(events.map(|event| window.count(&event)), [123; 3]);
    });
}

#[test]
fn an_orphan_is_counted_once() {
    as_user(|cgroups, lab| {
        let mut service = worker(cgroups);
        let orphan = format!("mkfifo in; (exec 3<> in; {} <&3 > out & echo $! > pid)", host("worker"));
        service.have_done(&format!("system {orphan}"));
        wait_until("the orphan is ready", || {
            fs::read_to_string(lab.path("out")).is_ok_and(|out| out == "ready\n")
        });
        attach(cgroups);
        attach(cgroups);
        assert_eq!(lab.agents().len(), 1);
        lab.start("");
        service.have_done(&format!("touch {PAGES}"));
        lab.sh(&format!("echo touch {PAGES} > in"));
        wait_until("the orphan is done", || fs::read_to_string(lab.path("out")).unwrap().contains("done"));
        assert_near(lab.stop().count("page-faults"), 2 * PAGES, 0.002);
    });
}

#[test]
fn a_process_that_leaves_is_no_longer_counted() {
    as_user(|cgroups, lab| {
        let (mut stays, mut leaves) = (worker(cgroups), worker(cgroups));
        attach(cgroups);
        lab.start("");
        leaves.have_done(&format!("touch {PAGES}"));
        lab.sh(&format!("echo {} > {}/login/cgroup.procs", leaves.pid, cgroups.top.display()));
        wait_for_warning(lab, &format!("pid {} (worker) left the cgroup", leaves.pid));
        leaves.have_done(&format!("touch {}", 5 * PAGES));
        stays.have_done(&format!("touch {PAGES}"));
        assert_near(lab.stop().count("page-faults"), 2 * PAGES, 0.002);

        // A child that leaves at once, as a login does that sshd has forked, is never seen in the cgroup.
        lab.start("");
        let child =
            format!("echo $$ > {}/login/cgroup.procs; exec {}", cgroups.top.display(), host("worker"));
        assert_eq!(stays.ask(&format!("system {child}")), "ready");
        wait_for_warning(lab, "left the cgroup");
        stays.have_done(&format!("touch {PAGES}"));
        assert!(lab.stop().count("page-faults") < PAGES / 10);
        lab.start("");
        stays.have_done(&format!("touch {PAGES}"));
        assert!(lab.stop().count("page-faults") < 10);
    });
}

#[test]
fn an_empty_cgroup_is_not_measured_until_a_process_comes() {
    as_user_and_root(Hierarchy::V2, |cgroups, lab| {
        assert_says(&attach(cgroups).err, &["the cgroup is empty at present"]);
        fs::remove_dir(&cgroups.service).unwrap();
        let window = lab.window("record --json --for 30ms");
        for counter in ["task-clock", "page-faults", "user-time", "resident-bytes"] {
            assert_eq!(window["counters"][counter]["status"], "not-counted");
        }
        assert_says(&window.warnings(), &["samples, ", "the cgroup had no process to measure"]);

        lab.start("");
        lab.sh(&format!("mkdir {}", cgroups.service.display()));
        let mut job = worker(cgroups);
        wait_until_measured(lab, job.pid);
        job.have_done(&format!("touch {PAGES}"));
        let window = lab.stop();
        assert_near(window.count("page-faults"), PAGES, 0.03);
        assert_says(&window.warnings(), &["the cgroup had no process to measure for about"]);
        for format in ["folded", "pprof", "csv", "perfetto", "firefox"] {
            lab.sh(&format!("perftap export -w 2 --format {format} -o exported.{format}"));
        }
        lab.sh("perftap report --html page.html && perftap report && perftap report -w 1");
    });
}

#[test]
fn work_that_the_agent_never_saw_is_said() {
    as_user(|cgroups, lab| {
        let _service = worker(cgroups);
        attach(cgroups);
        let used_ms = || -> u64 {
            let stat = fs::read_to_string(cgroups.service.join("cpu.stat")).unwrap();
            stat.lines().find_map(|line| line.strip_prefix("usage_usec ")).unwrap().parse::<u64>().unwrap()
                / 1000
        };
        let before_ms = used_ms();
        lab.start("");
        while_suspended(lab.agents()[0].0, || {
            let mut job = worker(cgroups);
            job.have_done("split 300");
            job.finish();
        });
        let window = lab.stop();
        let charged_ms = number_before(&window, "ms of CPU time, of which the window has");
        assert!(charged_ms >= 300, "{}", window.warnings());
        assert_near(charged_ms, used_ms() - before_ms, 0.05);
    });
}

#[test]
fn an_armed_window_and_a_schedule_measure_the_processes_of_their_time() {
    as_user(|cgroups, lab| {
        let first = worker(cgroups);
        attach(cgroups);
        lab.sh("perftap arm");
        drop(first);
        let mut second = worker(cgroups);
        lab.start("");
        wait_until_measured(lab, second.pid);
        second.have_done(&format!("touch {PAGES}"));
        assert_near(lab.stop().count("page-faults"), PAGES, 0.002);

        lab.start("--when 'cpus > 0.05' --for 100ms");
        drop(second);
        cgroups.recreate_service();
        let mut third = worker(cgroups);
        third.have_done("spin 1");
        wait_until("the trigger has fired", || {
            lab.report().get(1).is_some_and(|window| lists(window, third.pid))
        });
    });
}

#[test]
fn the_flight_recorder_keeps_what_came_before_a_restart() {
    as_user_and_root(Hierarchy::V2, |cgroups, lab| {
        lab.sh(&format!("cp {} deployed", host("worker")));
        let mut first = cgroups.spawn_inside("./deployed");
        first.expect("ready");
        attach(cgroups);
        lab.start("--last 10m");
        first.have_all_done(&[&format!("touch {PAGES}"), "descend 1"]);
        first.finish();
        fs::remove_file(lab.path("deployed")).unwrap();
        cgroups.recreate_service();
        let mut second = worker(cgroups);
        wait_until("the process is measured", || lists(&lab.window("snapshot --json"), second.pid));
        second.have_done(&format!("touch {}", 2 * PAGES));
        let window = lab.window("snapshot --json");
        window.assert_complete();
        assert_near(window.count("page-faults"), 3 * PAGES, 0.01);
        assert!(
            lists(&window, first.pid) && window.function("descend", "total") > 100,
            "{}",
            window.warnings()
        );

        lab.sh("perftap stop");
        lab.start("--last 300ms");
        second.finish();
        let window = until("the process has expired", || {
            Some(lab.window("snapshot --json")).filter(|window| !lists(window, second.pid))
        });
        assert_eq!(window["counters"]["task-clock"]["status"], "not-counted");
    });
}

#[test]
fn an_agent_inside_the_cgroup_leaves_itself_out() {
    as_user(|cgroups, lab| {
        let mut job = worker(cgroups);
        let attached =
            lab.sh(&cgroups.inside("exec perftap attach --cgroup \"$(grep ^0: /proc/self/cgroup)\""));
        assert_says(&attached.err, &["the agent is in the cgroup itself", "attach from outside"]);
        lab.start("");
        job.have_done(&format!("touch {PAGES}"));
        let window = lab.stop();
        assert_near(window.count("page-faults"), PAGES, 0.002);
        assert!(lists(&window, job.pid) && window.list("processes").len() == 1);
    });
}

#[test]
fn a_process_with_an_agent_of_its_own_is_counted_once() {
    as_user(|cgroups, lab| {
        let run = || {
            let mut job = cgroups.spawn_inside(&format!("perftap run -- {}", host("worker")));
            job.expect("ready");
            job
        };
        let (mut bare, mut early) = (worker(cgroups), run());
        attach(cgroups);
        lab.start("");
        let mut late = run();
        wait_until_measured(lab, late.pid);
        for job in [&mut bare, &mut early, &mut late] {
            job.have_done(&format!("touch {}", 5 * PAGES));
        }
        assert_near(lab.stop().count("page-faults"), 15 * PAGES, 0.02);
    });
}

#[test]
fn a_container_is_measured_from_the_host_and_from_within() {
    if !have_root() {
        return;
    }
    in_hierarchy(Lab::of(0), Hierarchy::V2, &|cgroups, lab| {
        let service = cgroups.service.display();
        let setup = format!("mount -t tmpfs none image && cp {} image/app && exec image/app", host("worker"));
        lab.sh("mkdir image mounted");
        let mut container = cgroups.spawn_inside(&format!("unshare -mpfC --mount-proc sh -c '{setup}'"));
        container.expect("ready");
        let init = fs::read_to_string(format!("/proc/{0}/task/{0}/children", container.pid)).unwrap();
        let init: u32 = init.trim().parse().unwrap();
        attach(cgroups);
        lab.start("");
        container.have_all_done(&["split 200", &format!("touch {PAGES}")]);
        let mut exec =
            cgroups.spawn_inside(&format!("nsenter -t {init} -m -p -C {}", lab.path("image/app").display()));
        exec.expect("ready");
        wait_until_measured(lab, exec.pid);
        exec.have_done(&format!("touch {PAGES}"));
        exec.finish();
        container.finish();
        let window = lab.window("exit --json");
        assert_near(window.count("page-faults"), 2 * PAGES, 0.03);
        assert!(lists(&window, init) && window.function("heavy", "total") > 80, "{}", window.warnings());

        // In a cgroup namespace the container's own cgroup is the root, and the host's processes have no pid.
        let _of_host = worker(cgroups);
        let script = "mount -t cgroup2 none mounted && perftap attach --cgroup / && \
                      perftap record --json --for 30ms && perftap exit";
        let within = lab.json(&cgroups.inside(&format!("exec unshare -mpfC --mount-proc sh -c '{script}'")));
        let window = Window::all(&within).remove(0);
        assert!(lists(&window, 1));
        assert_says(&window.warnings(), &["outside the agent's pid namespace"]);
        let from_elsewhere = format!("unshare -pf --mount-proc perftap attach --cgroup {service}");
        lab.fails(&from_elsewhere, 1, &["outside this pid namespace", "attach from the host"]);
    });
}

#[test]
fn a_threaded_cgroup_is_measured_through_its_domain() {
    as_user(|cgroups, lab| {
        let service = cgroups.service.display();
        let mut job = worker(cgroups);
        job.have_done("threads 1");
        let thread = job.threads().into_iter().find(|tid| *tid != job.pid).unwrap();
        lab.sh(&format!(
            "cd {service}; mkdir io; echo threaded > io/cgroup.type; echo {thread} > io/cgroup.threads"
        ));
        let remedy = format!("attach to its domain, {service},");
        lab.fails(&format!("perftap attach --cgroup {service}/io"), 2, &["is a threaded cgroup", &remedy]);
        attach(cgroups);
        lab.start("");
        job.have_done(&format!("touch-threads {PAGES}"));
        assert_near(lab.stop().count("page-faults"), PAGES, 0.002);
    });
}

#[test]
fn the_processes_of_another_user_are_named_until_they_become_ours() {
    as_user(|cgroups, lab| {
        let root = Lab::of(0);
        let mut roots = root.launch(&cgroups.inside(&format!("exec {}", host("worker"))));
        let command = format!("perftap attach --cgroup {}", cgroups.service.display());
        lab.fails(&command, 1, &["belong to another user (uid 0)", "as root"]);

        let mut ours = worker(cgroups);
        attach(cgroups);
        lab.start("");
        ours.have_done(&format!("touch {PAGES}"));
        roots.have_done(&format!("touch {PAGES}"));
        // A service manager's child enters the cgroup as root, and only then takes the service's user.
        let drop_rights =
            format!("exec setpriv --reuid {0} --regid {0} --clear-groups {1}", lab.uid, host("worker"));
        root.sh(&format!("printf '#!/bin/sh\\n{drop_rights}\\n' > script && chmod +x script"));
        assert_eq!(roots.ask("exec ./script"), "ready");
        wait_until_measured(lab, roots.pid);
        roots.have_done(&format!("touch {PAGES}"));
        let window = lab.stop();
        assert_near(window.count("page-faults"), 2 * PAGES, 0.01);
        assert_says(&window.warnings(), &[&format!("pid {} in the cgroup could not be measured", roots.pid)]);
    });
}

fn takes_a_path_as_people_type_it(hierarchy: Hierarchy) {
    in_hierarchy(Lab::new(), hierarchy, &|cgroups, lab| {
        let job = worker(cgroups);
        let (directory, line) = (cgroups.service.display().to_string(), &cgroups.line);
        let path = line.splitn(3, ':').nth(2).unwrap();
        let mut spellings = vec![directory.clone(), format!("{directory}/"), path.into(), path[1..].into()];
        spellings.extend([
            format!("{}/", &path[1..]),
            format!("/sys/fs/cgroup{path}"),
            format!("' {line}\n'"),
        ]);
        spellings.push(format!("\"$(grep -F {path} /proc/{}/cgroup; echo 0::/)\"", job.pid));
        for spelling in spellings {
            let status = lab.json(&format!("perftap attach --json --cgroup {spelling}"));
            assert_eq!(status["agents"].as_array().unwrap().len(), 1, "{spelling}");
            assert_eq!(status["agents"][0]["cgroup"], directory, "{spelling}");
        }
        assert_says(&lab.sh("perftap status").out, &[&format!("cgroup {directory}")]);
        assert_says(&lab.sh("perftap ls").out, &["records in cgroup", &directory]);

        // In a cgroup namespace, these paths name the container that the tests run in.
        let is_on_host = fs::read_link("/proc/self/ns/cgroup").unwrap().as_os_str() == "cgroup:[4026531835]";
        for root in ["/", "/sys/fs/cgroup", "/sys/fs/cgroup/"].iter().filter(|_| is_on_host) {
            lab.fails(&format!("perftap attach --cgroup {root}"), 2, &["is the root cgroup", "attach -a"]);
        }
        for unknown in [&format!("{path}.typo"), &format!("{directory}/cgroup.procs"), "/tmp", "9:none:/a"] {
            lab.fails(
                &format!("perftap attach --cgroup {unknown}"),
                3,
                &["there is no cgroup", "/proc/PID/cgroup"],
            );
        }
        lab.fails("perftap attach --cgroup ''", 2, &["is empty"]);
        lab.fails(&format!("perftap attach --cgroup {path} -a"), 2, &["either them or --cgroup"]);
        lab.fails(&format!("perftap attach --cgroup {path} 1"), 2, &["cannot be used with"]);
        lab.fails(&format!("perftap attach --cgroup {path}/.."), 1, &["already", "another session with -s"]);

        let named = cgroups.top.join(format!("{}-db.service", lab.session));
        let unnamed = format!(
            "unset PERFTAP_SESSION; mkdir {0} && perftap attach --json --cgroup {0}",
            named.display()
        );
        assert_eq!(lab.json(&unnamed)["session"], format!("{}-db", lab.session));
        lab.sh(&format!("perftap exit -s {}-db", lab.session));
    });
}

#[test]
fn takes_a_path_as_people_type_it_in_v2() {
    takes_a_path_as_people_type_it(Hierarchy::V2);
}

/// Most machines have only v2, so a guest mounts v1. A machine that has v1 is tested as well.
#[test]
fn v1_works_too_and_on_the_oldest_kernel() {
    if Guest::x86_64().oldest_kernel().hosts(&["worker.c"]).enter() {
        Lab::of(0).sh("mkdir /tmp/cpuacct && busybox mount -t cgroup -o cpuacct none /tmp/cpuacct");
    } else if !Hierarchy::V1.is_mounted() {
        return;
    }
    a_window_spans_restarts_of_redis(Hierarchy::V1, "auto");
    takes_a_path_as_people_type_it(Hierarchy::V1);
}

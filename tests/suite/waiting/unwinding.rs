//! Compares the stacks of blocked threads with those that elfutils finds by ptrace.

use std::collections::BTreeMap;

use perftap_tests::*;
use serde_json::Value;

use super::{DEBIAN_PYTHON, stuck_python};

/// Returns each thread's instruction addresses as offsets in their files. Generated code has none.
fn read_with_elfutils(lab: &Lab, pid: u64) -> BTreeMap<u64, Vec<u64>> {
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap();
    let mut mappings = Vec::new();
    for line in std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines() {
        let fields = Vec::from_iter(line.split_whitespace());
        let (start, end) = fields[0].split_once('-').unwrap();
        if fields.len() > 5 {
            mappings.push((hex(start)..hex(end), hex(fields[2])));
        }
    }
    let (mut stacks, mut tid) = (BTreeMap::<u64, Vec<u64>>::new(), 0);
    for line in lab.try_to(&format!("eu-stack --quiet -n 0 --pid {pid}")).out.lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["TID", number] => tid = number.trim_end_matches(':').parse().unwrap(),
            [frame, address] if frame.starts_with('#') => {
                let mapping = mappings.iter().find(|(range, _)| range.contains(&hex(address)));
                let offset = mapping.map(|(range, offset)| hex(address) - range.start + offset);
                stacks.entry(tid).or_default().extend(offset);
            }
            _ => {}
        }
    }
    stacks
}

/// Returns the threads whose stacks differ. perftap's addresses lie in the call, and elfutils' after it.
fn find_differences(lab: &Lab, dump: &Dump) -> Vec<String> {
    let mut differences = Vec::new();
    for threads in dump.threads().chunk_by(|one, other| one["pid"] == other["pid"]) {
        let truths = read_with_elfutils(lab, threads[0]["pid"].as_u64().unwrap());
        for thread in threads {
            let frames = thread["stack"].as_array().unwrap();
            let ours = Vec::from_iter(frames.iter().map(|frame| &frame["offset"]).filter_map(Value::as_u64));
            let truth = &truths[&thread["tid"].as_u64().unwrap()];
            if ours.len() != truth.len()
                || ours.iter().zip(truth).any(|(ours, truth)| ours.abs_diff(*truth) > 2)
            {
                differences.push(format!("{ours:x?} is not {truth:x?} in {thread}"));
            }
        }
    }
    differences
}

/// Returns a dump that a later one has repeated, so that the job has settled.
fn dump_at_rest(lab: &Lab, job: &Job, threads: usize) -> Dump {
    until("the job is at rest", || {
        let dump = Dump::of(lab, job.pid);
        std::thread::sleep(std::time::Duration::from_millis(200));
        let are_blocked = dump.threads().iter().all(|thread| thread["state"] == "blocked");
        (dump.threads().len() >= threads && are_blocked && Dump::of(lab, job.pid).0 == dump.0).then_some(dump)
    })
}

#[test]
fn blocked_stacks_equal_those_of_eu_stack() {
    if !["eu-stack", "redis-server", "nginx", "node"].into_iter().all(have_program) {
        return;
    }
    let in_c = |name: &str, flags: &str| {
        let _ = std::os::unix::fs::symlink("stuck.c", staged(&format!("{name}.c")));
        compile(&format!("{name}.c"), "cc", flags)
    };
    let nginx = "pid pid; daemon off; worker_processes 2; events {}";
    let mut programs = vec![
        (in_c("stuck-O0", "-O0"), 16),
        (in_c("stuck-O2", ""), 16),
        (in_c("stuck-framed", "-fno-omit-frame-pointer"), 16),
        (staged("stuck-rs"), 7),
        ("redis-server --port 0 --unixsocket redis.sock --save '' --hz 1".into(), 4),
        ("nginx -p $PWD -c nginx.conf -e errors".into(), 3),
        ("bash -c 'f() { sleep 100000 | cat; }; f; exit'".into(), 3),
        ("node -e 'setTimeout(() => {}, 1e9)'".into(), 6),
        (stuck_python(DEBIAN_PYTHON, "kinds"), 7),
    ];
    programs.extend(conda_python("pythons/3.14").map(|python| (stuck_python(&python, "kinds"), 7)));
    for (program, threads) in programs {
        let lab = Lab::new();
        lab.sh(&format!("echo '{nginx}' > nginx.conf"));
        let mut job = lab.spawn(&format!("exec {program}"));
        // Only the program in C obeys its input.
        job.tell("block\ndeadlock\npool 2");
        // A thread may be caught while a timer has woken it, but not each time.
        let mut differences = Vec::new();
        for _ in 0..3 {
            let dump = dump_at_rest(&lab, &job, threads);
            differences = find_differences(&lab, &dump);
            let guessed = dump.threads().iter().filter(|thread| thread["guessed"] == true).count();
            println!(
                "{program}: {} threads, {} differ, {guessed} guessed",
                dump.threads().len(),
                differences.len()
            );
            if differences.is_empty() {
                break;
            }
        }
        assert!(differences.is_empty(), "{program}: {differences:#?}");
    }
}

//! The unwinder and the hooks on aarch64.

use std::collections::BTreeMap;

use perftap_tests::*;

/// Every call from one function of `tests/hosts/callers.c` to another.
const CALLS: [[&str; 2]; 14] = [
    ["main", "outer"],
    ["in_thread", "outer"],
    ["outer", "via_a"],
    ["outer", "via_b"],
    ["via_a", "leaf"],
    ["via_b", "leaf"],
    ["main", "await_signal"],
    ["await_signal", "interrupted_leaf"],
    ["interrupted_leaf", "on_signal"],
    ["on_signal", "leaf"],
    ["main", "read_clock"],
    ["main", "call_assembly"],
    ["call_assembly", "assembly_leaf"],
    ["main", "call_generated"],
];

/// The samples of one run of `callers.c`, by their folded stacks.
struct Profile(BTreeMap<String, u64>);

impl Profile {
    #[track_caller]
    fn record(command: &str, options: &str, expected_output: &str) -> Self {
        let lab = Lab::new();
        let recorded = lab.sh(&format!("perftap record -F 5000 {options} -o out -- {command}"));
        assert!(recorded.out.lines().any(|line| line == expected_output), "{recorded:?}");
        let mut stacks = BTreeMap::new();
        for line in lab.sh("perftap export out --format folded").out.lines() {
            let (stack, samples) = line.rsplit_once(' ').unwrap();
            stacks.insert(stack.to_owned(), samples.parse().unwrap());
        }
        Self(stacks)
    }

    fn samples_with(&self, frames: &str) -> u64 {
        self.0.iter().filter(|(stack, _)| stack.contains(frames)).map(|(_, samples)| samples).sum()
    }

    /// Checks that no stack skips or repeats one of the program's functions, and that a whole stack begins
    /// where its thread does.
    #[track_caller]
    fn assert_only_true_calls(&self) {
        for stack in self.0.keys() {
            let own: Vec<&str> =
                stack.split(';').filter(|name| CALLS.as_flattened().contains(name)).collect();
            let is_true = own.windows(2).all(|call| CALLS.iter().any(|known| known == call));
            let begins_well = own.first().is_none_or(|first| ["main", "in_thread"].contains(first));
            assert!(is_true && (begins_well || stack.contains("[truncated]")), "{stack}");
        }
    }

    #[track_caller]
    fn assert_has(&self, stacks: &[&str]) {
        for frames in stacks {
            assert!(self.samples_with(frames) >= 10, "too few samples have {frames}: {:#?}", self.0);
        }
    }

    #[track_caller]
    fn assert_right_and_whole(&self) {
        self.assert_only_true_calls();
        self.assert_has(&[
            ";main;outer;via_a;leaf",
            ";main;outer;via_b;leaf",
            ";in_thread;outer;via_a;leaf",
            ";on_signal;leaf",
            ";main;read_clock;clock_gettime;",
            ";main;call_assembly;assembly_leaf",
            ";main;call_generated;[unknown]",
        ]);
        let (all, truncated) = (self.samples_with(""), self.samples_with("[truncated]"));
        println!("{truncated} of {all} stacks are truncated");
        assert!(truncated * 100 <= all, "{:#?}", self.0);
    }
}

/// With its instructions counted, a guest is interrupted at any of them, and not only at branches.
#[test]
fn finds_the_right_callers_with_and_without_frame_pointers_signatures_and_cfi() {
    const SIGNED: &str = "-mbranch-protection=standard";
    let builds = [
        ("framed", "-fno-omit-frame-pointer".to_owned()),
        ("unframed", "-fomit-frame-pointer".to_owned()),
        ("framed-signed", format!("-fno-omit-frame-pointer {SIGNED}")),
        ("unframed-signed", format!("-fomit-frame-pointer {SIGNED}")),
        (
            "bare-signed",
            format!("-fomit-frame-pointer -fno-asynchronous-unwind-tables -fno-unwind-tables {SIGNED}"),
        ),
    ];
    let mut guest = Guest::aarch64().icount().pointer_authentication();
    for (name, flags) in &builds {
        guest = guest.compile(name, "callers.c", flags);
    }
    if !guest.enter() {
        return;
    }
    for (name, flags) in &builds {
        let output = if flags.contains(SIGNED) { "signed" } else { "not signed" };
        Profile::record(&staged(name), "", output).assert_right_and_whole();
    }
    // With this variable, every call of a library's function passes through the dynamic linker's resolver.
    let unbound = Profile::record(&format!("env LD_BIND_NOT=1 {}", staged("unframed")), "", "not signed");
    unbound.assert_right_and_whole();
    unbound.assert_has(&[";main;read_clock;ld-linux"]);
    // With so short a copy, the link register and the kernel's chain have to give the stack.
    for size in ["0", "16"] {
        let profile = Profile::record(&staged("framed-signed"), &format!("--stack-size {size}"), "signed");
        profile.assert_only_true_calls();
        profile.assert_has(&[";main;outer;via_a;leaf", ";in_thread;outer;via_a;leaf"]);
    }
}

/// Checks a window on one of Debian's programs, most of whose samples must be below `function`.
#[track_caller]
fn assert_nearly_all_whole(window: &Window, function: &str) {
    println!("{:.2}% of {} stacks are whole", 100.0 * window.whole_share(), window.samples());
    assert!(window.samples() >= 500 && window.whole_share() >= 0.99, "{}", window.warnings());
    assert!(window.share_under(function) > 0.5, "{:?}", window.list("functions"));
    window.assert_complete();
}

#[test]
fn debians_xz_and_redis_have_whole_stacks() {
    if !Guest::aarch64().icount().enter() {
        return;
    }
    let lab = Lab::new();
    lab.sh(&format!("head -c 400K {} > input", staged("perftap")));
    assert_nearly_all_whole(&lab.window("record --json -F 5000 -o xz -- xz -T2 input"), "liblzma.so");

    let _server =
        lab.spawn("exec perftap run -- redis-server --port 0 --unixsocket redis.sock --save '' > log");
    wait_until("redis listens", || lab.path("redis.sock").exists());
    lab.start("-F 10k");
    lab.sh("redis-benchmark -s redis.sock -t set,get -r 10000 -n 20000 -P 16 -q");
    assert_nearly_all_whole(&lab.stop(), "aeMain");
}

/// The first test covers `execl`, `execle` and `execlp`. In the second, the library runs as a program.
#[test]
fn a_window_goes_on_across_exec_and_passes_to_a_daemon() {
    Guest::aarch64().icount().hosts(&["hazards.c"]).run(&[
        "control::a_window_goes_on_across_every_kind_of_exec",
        "daemons::a_window_that_began_with_the_job_passes_on",
    ]);
}

/// Each library makes every thread's table of TLS blocks grow, and libc calls `free` when a thread ends.
#[test]
fn the_agents_threads_never_call_the_jobs_allocator() {
    let guest = Guest::aarch64()
        .icount()
        .compile("own_malloc", "own_malloc.c", "-O1 -fno-builtin -ldl")
        .compile("tls.so", "large_tls.c", "-shared -fPIC -DTLS_BYTES=8");
    if !guest.enter() {
        return;
    }
    let lab = Lab::new();
    let mut job = lab.run(&format!("--start -- {}", staged("own_malloc")));
    for copy in 0..20 {
        std::fs::copy(staged("tls.so"), lab.path(&format!("tls-{copy}.so"))).unwrap();
        job.have_done(&format!("./tls-{copy}.so"));
    }
    assert!(lab.stop().samples() > 0);
    lab.sh("perftap exit");
    wait_until("the agent has ended", || job.threads().len() == 1);
    assert_eq!(job.ask(""), "0");
}

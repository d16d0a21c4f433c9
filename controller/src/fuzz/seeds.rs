//! Lists the fuzz targets, each with valid inputs that a fuzzer can start from.

use std::fs;
use std::path::Path;

use super::{binaries, cluster, libraries, options, windows};

/// An entry point, and its seeds.
pub struct FuzzTarget {
    /// The name of its file in `fuzz/fuzz_targets`, and of its corpus.
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Returns the seeds. Some need a checkout of the repository, a C compiler, binutils and xz.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// All of the controller's fuzz targets.
pub const TARGETS: [FuzzTarget; 9] = [
    FuzzTarget { name: "window", run: windows::window, seeds: recorded_windows },
    FuzzTarget { name: "elf", run: binaries::elf, seeds: libraries::all },
    FuzzTarget { name: "symbol_name", run: binaries::symbol_name, seeds: || to_bytes(&SYMBOL_NAMES) },
    FuzzTarget { name: "kallsyms", run: binaries::kallsyms, seeds: || to_bytes(&KALLSYMS) },
    FuzzTarget { name: "command_line", run: options::command_line, seeds: command_lines },
    FuzzTarget { name: "counter_file", run: options::counter_file, seeds: || to_bytes(&COUNTER_FILES) },
    FuzzTarget { name: "selection", run: options::selection, seeds: || to_bytes(&SELECTIONS) },
    FuzzTarget { name: "slurm", run: cluster::slurm, seeds: || to_bytes(&SLURM_TEXTS) },
    FuzzTarget {
        name: "cluster_message",
        run: cluster::cluster_message,
        seeds: || to_bytes(&CLUSTER_MESSAGES),
    },
];

const SYMBOL_NAMES: [&str; 4] = [
    "__solver.sweeps_MOD_relax._omp_fn.0",
    "_QMsolverFrelaxPinner..omp_par",
    "solver_mp_relax_",
    "_ZN4grid5relaxEl.cold@V1",
];

const KALLSYMS: [&str; 1] =
    ["10 T first\n20 t second.cold\n30 T _etext\n40 D data\nffffffffc0000000 t probe\t[module]\n"];

const COMMAND_LINES: [&str; 8] = [
    "start -e {cycles:u,instructions},task-clock -F 999 --stack-size 16k --metric f=page-faults/seconds -l warm --for 1m",
    "start --every 10m --for 5s --keep 100 --count 3 --after 2s -c 100000 --sample-event page-faults",
    "start --last 30s --when cpus<0.5 --off-cpu --hosts n[01-04,7],login",
    "start --at 14:30 --at-region step:100 -C 0 -i counters.txt --job 42_7",
    "record --at @4000000000.5 --for 250ms --interval 100ms -- make -j2",
    "report perftap-demo -w warm --by thread,rank --rank 0,2-5 --cpu 0-3 --region step/solve --top 5",
    "report -w 3-9,last --since 14:30 --until 2h --merge --from 1.5s --to -2s",
    "export perftap-demo --format folded -o stacks.txt --timeout 1h",
];

const COUNTER_FILES: [&str; 3] = [
    "# A comment.\npmc: task-clock page-faults SQ_WAVES\npmc: {cycles,instructions}\nrange: 0:1\ngpu: 0\n",
    r#"{"jobs": [{"pmc": ["task-clock"], "pmc_groups": [["cycles:u"], "page-faults"], "kernel_include_regex": "a"}]}"#,
    "jobs:\n  - pmc: &usual [task-clock, page-faults]\n    output_format: [csv]\n  - pmc: *usual\n",
];

const SELECTIONS: [&str; 3] = ["warm\nwarm\nslow\nwarm", "2\n2\nslow", "label=1\nfirst\n1\nlabel=1"];

const SLURM_TEXTS: [&str; 5] = [
    "login,n[01-04,7] rack[1-2]-gpu[0-3]",
    "42_7",
    "43|RUNNING|n[08-10],login|1000\n",
    "43|PENDING|\n",
    "43|RUNNING|n1|0\n44|COMPLETED|n2|0\n",
];

const CLUSTER_MESSAGES: [&str; 3] = [
    r#"{"version":"0.1.0","serial":1,"ask":{"Open":{"session":"demo","timeout":{"secs":5,"nanos":0},
        "grace":{"secs":0,"nanos":1}}}}"#,
    r#"{"version":"0.1.0","serial":2,"ask":{"Prepare":{
        "what":{"events":["task-clock"],"metrics":["f=page-faults/seconds"],"frequency":999,"stack_size":8192,
                "off_cpu":false,"all_cpus":false},
        "when":{"label":"warm","duration":{"secs":5,"nanos":0},"after":{"secs":1,"nanos":0},
                "every":{"secs":60,"nanos":0},"count":3,"keep":2},
        "window":1,"is_partial":false,"is_arming":false,"clocks":[["n1",{"ahead_ns":-5,"doubt_ns":7}]]}}}"#,
    r#"{"node":"n1","serial":2,"notices":[],"outcome":{"Ok":{"unix_ns":1,"next_window":2,"removed":["old"],
        "views":[{"schema":1,"session":"demo","segment":"demo","output":"/out","armed":false,"ranks_expected":4,
            "window":{"index":1,"label":"warm","elapsed_ns":5000,"duration_ns":9000},
            "pending":{"description":"a window in 5 s","fired":0,"next_unix_ns":9},
            "agents":[{"host":"n1","pid":7,"rank":0,"state":"measuring","command":"job","outside":false}],
            "warnings":["pid 7 is stopped"]}]}}}"#,
];

/// Recorded windows that reach particular readers: a recording, a window's number, and flags of `perftap diff`.
const WINDOWS: [(&str, u32, &str); 8] = [
    ("recordings/format-2", 3, ""),
    ("recordings/format-2", 4, "--wall"),
    ("golden/train", 2, "--from\n50ms\n--to\n-50ms"),
    ("recordings/format-1", 1, "--from\n0.1"),
    ("golden/service", 2, "--from\n0.1\n--to\n2"),
    ("recordings/format-2", 4, "--from\n30ms"),
    ("golden/train", 2, ""),
    ("golden/train", 3, "--gpu"),
];

/// The flags of `perftap diff` that the first windows of two recordings are given, in turn.
const DIFF_FLAGS: [&str; 3] = [
    "--fail-if\nb.cpus / a.cpus > 1.1\n--fail-if\nlargest-gain > 5\n--fail-if\nb.share:solve > a.seconds",
    "--rank\n0,2-5\n--cpu\n0-1\n--fail-if\nsignificant > 0",
    "--region\nsolving\n--fail-if\nb.page-faults/s > 2 * a.ipc",
];

fn to_bytes(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().to_vec()).collect()
}

fn command_lines() -> Vec<Vec<u8>> {
    COMMAND_LINES.iter().map(|line| line.replace(' ', "\n").into_bytes()).collect()
}

/// Returns an input for each window of the recordings that the black-box tests use.
fn recorded_windows() -> Vec<Vec<u8>> {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests");
    let mut windows = WINDOWS.to_vec();
    for recording in ["recordings/format-1", "golden/mixed"] {
        windows.extend((1..).zip(DIFF_FLAGS).map(|(number, flags)| (recording, number, flags)));
    }
    let mut seeds = Vec::new();
    for (recording, number, flags) in windows {
        let entries = fs::read_dir(tests.join(format!("{recording}/window-{number:04}")));
        let mut paths: Vec<_> =
            entries.expect("this is a checkout").flatten().map(|entry| entry.path()).collect();
        paths.sort();
        let files: Vec<Vec<u8>> = paths.iter().filter_map(|path| fs::read(path).ok()).collect();
        seeds.push(windows::encode_input(flags, &files));
    }
    seeds
}

//! Tests the counter files, quantities and flags that people know from perf and from AMD's tools.

use std::fs;

use perftap_tests::*;

/// Returns the events that successive windows count under `-i`, and what the command said of the file.
fn sets_of(lab: &Lab, file: &str, text: &str, windows: usize) -> (Vec<String>, String) {
    fs::write(lab.path(file), text).unwrap();
    let mut job = lab.worker(&format!("-F 0 -i {file}"));
    let events = |_| {
        let window = lab.window("record --json --for 1ms");
        let names = window["counters"].as_object().unwrap().keys().map(String::as_str);
        names.take_while(|name| *name != "user-time").collect::<Vec<_>>().join(" ")
    };
    ((0..windows).map(events).collect(), job.finish().err)
}

const LINES: &str = "\
pmc:
pmc: minor-faults OccupancyPercent TCC_HIT[0], task-clock
pmc : SQ_WAVES SQ_CYCLES:device=1
kernels: scale<float>(float*, int)
sqtt: MASK = 0x0F00
// The trace of one compute unit.
att: TARGET_CU=2
SE_MASK=0x3 // two engines
KERNEL=solver::scale
pmc: cs
";

const YAML: &str = "\
# Two passes, and a trace.
---
jobs:
  - &first
    pmc:
      - minor-faults  # a comment
      - MfmaUtil
      - task-clock
    kernel_include_regex: 'scale.*'
    kernel_iteration_range: [1, [4-6]]
  - sys_trace: True
    pmc:
  - pmc: [SQ_WAVES]
  - <<: *first
    pmc: cs
";

const JSON: &str = r#"{"jobs": [
    {"pmc": [], "output_format": ["csv"]},
    {"pmc_groups": [["minor-faults", "SQ_WAVES", "task-clock"], ["GRBM_COUNT"], ["cs"]], "pmc_group_interval": 4}
]}"#;

#[test]
fn every_form_of_amds_files_gives_its_cpu_events_in_turn() {
    each_user(|lab| {
        for (file, text, passed_over) in [
            ("input.txt", LINES, &["att: kernels: sqtt:", "OccupancyPercent SQ_CYCLES:device=1"][..]),
            ("lines.yaml", LINES, &["TCC_HIT[0]"]),
            ("input.yml", YAML, &["kernel_iteration_range sys_trace", "MfmaUtil SQ_WAVES"]),
            ("unnamed", &YAML.replace('\n', "\r\n"), &["MfmaUtil"]),
            ("input.json", JSON, &["output_format pmc_group_interval", "GRBM_COUNT SQ_WAVES"]),
            ("flow.yaml", &JSON.replace('"', ""), &["GRBM_COUNT SQ_WAVES"]),
        ] {
            let (sets, said) = sets_of(lab, file, text, 3);
            assert_eq!(
                sets,
                ["minor-faults task-clock", "context-switches", "minor-faults task-clock"],
                "{file}"
            );
            assert_says(&said, passed_over);
        }
    });
}

#[test]
fn a_file_with_no_cpu_event_gives_the_usual_ones_and_says_so() {
    let lab = Lab::new();
    for text in
        ["pmc:\n\ngpu:\nrange:\nkernel:\n", "att: TARGET_CU=0\nSIMD_SELECT=0x3", "jobs:\n- hip_trace: true"]
    {
        let (sets, said) = sets_of(&lab, "input", text, 1);
        assert!(sets[0].starts_with("task-clock page-faults context-switches"), "{sets:?}");
        assert_says(&said, &["has no CPU event, so the usual ones are counted"]);
    }
}

#[test]
fn a_mistake_in_yaml_or_json_is_placed_and_refused() {
    let lab = Lab::new();
    let doubled = |level: u32| format!("k{}: &a{0} [*a{level}, *a{level}]\n", level + 1);
    let vast = format!("k0: &a0 x\n{}jobs:\n- x: *a60", (0..60).map(doubled).collect::<String>());
    for (text, phrases) in [
        ("jobs:\n- pmc: [faults]\n- pmc: [cycels]", &["job 2", "nearest names are cycles"][..]),
        ("jobs:\n- pmc: [faults]\n- pmc: {a: b}", &["YAML", "names of counters", "line 3"]),
        ("jobs:\n- pmc: [faults]\n  pmc: [cs]", &["YAML", "duplicate", "line 3"]),
        ("jobs: []", &["list of jobs is empty"]),
        ("{\"jobs\": [\n{\"pmc\": [\"faults\",]}]}", &["JSON", "trailing comma at line 2"]),
        ("{\"pmc\": [\"faults\"]}", &["JSON", "missing field `jobs`"]),
        (&format!("jobs:\n{}", "- pmc: [faults]\n".repeat(17)), &["job 17", "more than 16 sets"]),
        (&format!("jobs:\n- x: {}", "[".repeat(1_000_000)), &["YAML"]),
        (&vast, &["YAML"]),
    ] {
        fs::write(lab.path("input"), text).unwrap();
        lab.fails("perftap run -i input -- touch ran", 2, phrases);
    }
    assert!(!lab.path("ran").exists());
}

#[test]
fn periods_and_frequencies_are_read_alike_in_flags_and_variables() {
    let lab = Lab::new();
    let rate = |line: &str, field: &str| {
        lab.sh(&format!("{line} --start -- true"));
        lab.report().pop().unwrap()["samples"][field].as_u64().unwrap()
    };
    assert_eq!(rate("perftap run -c 1M", "period"), 1_000_000);
    assert_eq!(rate("perftap run -c 2G", "period"), 2_000_000_000);
    assert_eq!(rate("PERFTAP_PERIOD=2.5M perftap run", "period"), 2_500_000);
    assert_eq!(rate("PERFTAP_FREQUENCY=0.5k perftap run", "frequency"), 500);
    // The kernel lowers its limit by itself when samples take long.
    let limit = || -> u64 {
        let limit = fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate").unwrap();
        limit.trim().parse::<u64>().unwrap().min(100_000)
    };
    for line in ["perftap run -F max", "PERFTAP_FREQUENCY=MAX perftap run"] {
        let (before, hertz) = (limit(), rate(line, "frequency"));
        assert!((limit()..=before).contains(&hertz), "{line}: {hertz}");
    }
    lab.fails("perftap run -c 1.0005k -- true", 2, &["not a period", "1M"]);
}

#[test]
fn rocprofv2s_flags_name_the_segment_that_amds_controller_writes() {
    // The segment's name follows from the name's length, and the other tests of AMD's controller use shorter names.
    let letters = Lock::reserve("letters", 30_000);
    let (name, segment) = ("a".repeat(letters as usize), 111 * letters);
    for option in [format!("--roc-sys {segment}"), format!("--amd-sys {segment}"), format!("--amdsys {name}")]
    {
        let lab = Lab::new();
        let mut job = lab.worker(&format!("-o out {option}"));
        lab.sh(&format!("umask 022; {} send {segment} 4 0", host("amdsys")));
        wait_until("it measures", || {
            lab.json(&format!("perftap status --json {option}"))["agents"][0]["state"] == "measuring"
        });
        job.have_done("touch 5000");
        assert_near(lab.window(&format!("stop --json --rocsys {name}")).count("page-faults"), 5000, 0.01);
        job.finish();
    }
}

/// Page faults are exact, so each level has one right count: those in the program, those in the kernel, or all.
#[test]
fn a_groups_level_adds_to_its_members_as_in_perf() {
    if !(have_root() && have_program("perf")) {
        return;
    }
    let lab = Lab::of(0);
    // The program writes to 1,024 fresh pages itself, and has the kernel write to 2,048.
    let source = "#include <fcntl.h>\n#include <sys/mman.h>\n#include <unistd.h>\n\
        int main(void) {\n\
            char *pages = mmap(0, 3072 << 12, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);\n\
            madvise(pages, 3072 << 12, MADV_NOHUGEPAGE);\n\
            for (int page = 0; page < 1024; page++) pages[page << 12] = 1;\n\
            return read(open(\"/dev/zero\", O_RDONLY), pages + (1024 << 12), 2048 << 12) < 0;\n\
        }\n";
    fs::write(lab.path("faults.c"), source).unwrap();
    lab.sh("cc faults.c -o faults");
    for member in ["", ":u", ":k", ":uk"] {
        for group in ["", ":u", ":k", ":uk"] {
            let events = format!("-e '{{faults{member},cs}}{group}'");
            let perfs = lab.sh(&format!("perf stat -x, {events} ./faults")).err;
            let perfs: u64 = perfs.split(',').next().unwrap().parse().unwrap();
            let ours = lab.window(&format!("record --json -F 0 {events} -- ./faults"));
            let levels: String =
                ['u', 'k'].into_iter().filter(|l| member.contains(*l) || group.contains(*l)).collect();
            let ours = ours.count(format!("page-faults:{levels}").trim_end_matches(':'));
            let pages = match levels.as_str() {
                "u" => 1024,
                "k" => 2048,
                _ => 3072,
            };
            assert_eq!([ours / 1024 * 1024, perfs / 1024 * 1024], [pages; 2], "{events}: {ours} and {perfs}");
            assert_near(ours, perfs, 0.1);
        }
    }
}

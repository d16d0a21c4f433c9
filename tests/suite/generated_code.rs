//! Code that is generated at run time gets its names, wherever and whenever its runtime writes them.

use std::fs;

use perftap_tests::*;

const MAP_AT_EXIT: &str = "-XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit";
const QUICK_TOOL: &str = "-J-XX:TieredStopAtLevel=1 -J-XX:+UseSerialGC";

/// Runs a command with its own pids, as a container has, in its own `/tmp`, which has a copy of the lab's files.
fn in_container(command: &str) -> String {
    format!(
        "unshare -Urmpf --mount-proc sh -ec 'mount -t tmpfs none /tmp; cp ?plit.* /tmp; cd /tmp; exec {command}'"
    )
}

/// Removes a perf map or a jitdump when it is dropped.
struct RuntimeFile(String);

impl RuntimeFile {
    fn map_of(pid: impl std::fmt::Display) -> Self {
        Self(format!("/tmp/perf-{pid}.map"))
    }
}

impl Drop for RuntimeFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Compiles `tests/hosts/Split.java`, and returns its command line. The JVM then compiles each method only once.
fn java(lab: &Lab, options: &str) -> Option<String> {
    have_program("javac").then(|| {
        lab.sh(&format!("javac {QUICK_TOOL} -d . {}", staged("Split.java")));
        format!(
            "java -Xbatch -XX:-TieredCompilation -XX:CompileThreshold=500 -XX:-Inline -XX:+UseSerialGC \
             -XX:+PreserveFramePointer {options} Split"
        )
    })
}

/// Checks that at least 200 samples are split 3:1 between two functions.
#[track_caller]
fn assert_split(window: &Window, heavy: &str, light: &str) {
    let samples_in = |part: &str| {
        let named = window.list("functions").iter().filter(|f| f["name"].as_str().unwrap().contains(part));
        named.map(|function| function["total"].as_f64().unwrap()).sum::<f64>()
    };
    let (heavy, light) = (samples_in(heavy), samples_in(light));
    assert!(
        heavy + light >= 200.0 && (heavy / (heavy + light) - 0.75).abs() < 0.15,
        "{heavy} and {light} of {} samples: {}",
        window.samples(),
        window.warnings()
    );
}

#[track_caller]
fn assert_java_split(window: &Window) {
    assert_split(window, "long Split.heavy(long)", "long Split.light(long)");
    assert!(
        window.function("void Split.work(long)", "total") + window.function("Interpreter", "total") >= 200
    );
}

#[test]
fn a_jvm_that_writes_its_map_as_it_exits_has_its_methods_named() {
    let lab = Lab::new();
    let Some(java) = java(&lab, MAP_AT_EXIT) else { return };
    for launch in ["perftap record --", "perftap run --start --", ""] {
        let mut job = lab.launch(&format!("exec {launch} {java}"));
        if launch.is_empty() {
            lab.sh(&format!("perftap attach {}; perftap start", job.pid));
        }
        let map = RuntimeFile::map_of(lab.agents()[0].0);
        job.have_done("400");
        assert_eq!(job.finish().status, 0);
        wait_until("the agent has ended", || lab.agents().is_empty());
        // The names must be in the recording itself.
        fs::remove_file(&map.0).unwrap();
        let window = lab.report().pop().unwrap();
        assert_java_split(&window);
        assert!(!window.warnings().contains("after the window"), "{}", window.warnings());
    }

    lab.sh(&format!("echo 400 | perftap record -- {}", in_container(&java)));
    assert_java_split(&lab.report().pop().unwrap());
}

#[test]
fn a_jvm_may_be_asked_for_its_map_before_or_after_the_stop() {
    let lab = Lab::new();
    let Some(java) = java(&lab, "") else { return };
    let mut job = lab.run(&format!("-- {java}"));
    let map = RuntimeFile::map_of(job.pid);
    let jcmd = format!("jcmd {QUICK_TOOL} {} Compiler.perfmap", job.pid);
    lab.start("");
    job.have_done("400");
    // The dot keeps out the JIT compiler's own `PhaseChaitin::Split`.
    assert_eq!(lab.stop().share_under("Split."), 0.0);
    lab.start("");
    job.have_done("400");
    lab.sh(&jcmd);
    let second = lab.stop();
    assert_java_split(&second);
    assert!(!second.warnings().contains("after the window"), "{}", second.warnings());

    let first = lab.window("report --json -w 1");
    assert_java_split(&first);
    assert_says(&first.warnings(), &["was written after the window"]);
    drop(map);
    assert_eq!(lab.window("report --json -w 1"), first);
}

fn node(lab: &Lab, options: &str) -> Option<String> {
    lab.sh(&format!("cp {} .", staged("split.js")));
    have_program("node").then(|| format!("node --no-turbo-inlining {options} split.js"))
}

#[test]
fn node_has_its_functions_named_in_a_container_and_from_a_jitdump() {
    for option in ["--perf-basic-prof", "--perf-prof"] {
        let lab = Lab::new();
        let Some(node) = node(&lab, &format!("{option} --interpreted-frames-native-stack")) else { return };
        lab.sh(&format!("echo 400 | perftap record -- {}", in_container(&node)));
        assert_split(&lab.report()[0], "heavy /", "light /");
    }
}

#[test]
fn a_perf_map_that_two_pid_namespaces_write_gives_no_names() {
    let lab = Lab::new();
    let Some(node) = node(&lab, "--perf-basic-prof") else { return };
    let one = format!("echo 600 | unshare -pf {node}");
    fs::write(lab.path("split.sh"), format!("{one} & {one}; wait")).unwrap();
    lab.sh(&format!("perftap record -- {}", in_container("sh split.sh")));
    assert_says(&lab.report()[0].warnings(), &["several pid namespaces write /tmp/perf-1.map"]);
}

#[test]
fn a_jitdump_names_the_open_and_the_closed_windows_of_a_running_node() {
    let lab = Lab::new();
    let Some(node) = node(&lab, "--perf-prof --interpreted-frames-native-stack") else { return };
    // The jitdump's times are those of the job's own clock.
    let mut job = lab.run(&format!("--outside -- unshare -UrT --monotonic 1000 -f {node}"));
    lab.start("");
    job.have_done("400");
    wait_until("the open window has names", || lab.report()[0].share_under("heavy /") > 0.0);
    lab.stop();
    job.finish();
    assert_split(&lab.report()[0], "heavy /", "light /");
    lab.sh("rm jit-*.dump");
    assert_split(&lab.report()[0], "heavy /", "light /");
}

#[test]
fn node_on_huge_pages_has_the_same_names_and_stacks() {
    let lab = Lab::new();
    let Some(node) = node(&lab, "--use-largepages=on") else { return };
    let huge_pages = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    if !have(huge_pages.contains("[always]") || huge_pages.contains("[madvise]"), "transparent huge pages") {
        return;
    }
    let take = |options: &str, command: &str| {
        let mut job = lab.run(&format!("{options} -- {command}"));
        if options.is_empty() {
            lab.start("");
        }
        job.have_done("500");
        let window = lab.stop();
        job.finish();
        window
    };
    let plain = take("", &node.replace("=on", "=off"));
    // The code is moved before the first window, and during the second.
    for window in [take("", &node), take("--start", &node)] {
        for function in ["JsonParser<unsigned char>::ParseJsonValue", "Builtins_ArrayTimSort", "node::Start"]
        {
            assert!(plain.share_under(function) > 0.1 && window.share_under(function) > 0.05, "{function}");
        }
        assert!(window.whole_share() > plain.whole_share() - 0.05, "{}", window.warnings());
    }
}

#[test]
fn a_jitdump_of_python_adds_no_second_frame_for_a_function() {
    let Some(python) = conda_python("pythons/3.13") else { return };
    let lab = Lab::new();
    let job = lab.run(&format!("-- {python} -X perf_jit {} pure", staged("work.py")));
    let _dump = RuntimeFile(format!("/tmp/jit-{}.dump", job.pid));
    lab.sample("", 50);
    let stacks = lab.sh("perftap export --format folded --frames all").out;
    let most = stacks.lines().map(|stack| stack.matches("py::pure:").count()).max();
    assert_eq!(most, Some(1), "{stacks}");
}

/// `tests/hosts/jit.c`, and its perf map.
struct Jit<'a> {
    lab: &'a Lab,
    job: Job,
    map: RuntimeFile,
    /// The addresses of its two pieces of code.
    code: Vec<String>,
}

impl<'a> Jit<'a> {
    fn new(lab: &'a Lab, options: &str, memory: &str) -> Self {
        let mut job = lab.run(&format!("{options} -- {} {memory}", host("jit")));
        let code = job.line().split(' ').map(String::from).collect();
        Self { lab, map: RuntimeFile::map_of(job.pid), job, code }
    }

    fn write_map(&self) {
        let [first, second] = &self.code[..] else { panic!("{:?}", self.code) };
        self.lab.sh(&format!("printf '{first} 100 first\\n{second} 100 second\\n' > {}", self.map.0));
    }

    fn wait_for_flush(&self) {
        let length = || self.lab.report()[0]["duration_ns"].as_u64();
        for _ in 0..2 {
            let before = length();
            wait_until("the window is flushed", || length() > before);
        }
    }
}

#[test]
fn a_late_map_does_not_give_samples_the_name_of_code_that_came_after_them() {
    for stops_first in [false, true] {
        let lab = Lab::new();
        let mut jit = Jit::new(&lab, "--outside --start --flush 20ms", "");
        jit.job.have_all_done(&["0 100", "1 100"]);
        jit.wait_for_flush();
        jit.job.have_done("0 0");
        if stops_first {
            lab.stop();
        }
        jit.write_map();
        let window = if stops_first { lab.report().remove(0) } else { lab.stop() };
        assert_eq!(window.function("first", "total"), 0);
        assert!(window.share_under("second") > 0.3, "{}", window.warnings());
    }
}

#[test]
fn a_late_map_for_code_that_cannot_be_read_has_a_caveat() {
    let lab = Lab::new();
    let mut jit = Jit::new(&lab, "--flush 20ms", "secret");
    lab.start("");
    jit.job.have_done("0 100");
    jit.wait_for_flush();
    jit.write_map();
    let window = lab.stop();
    assert!(window.share_under("first") > 0.5);
    assert_says(&window.warnings(), &["memory could not be read", "successor's name"]);
}

#[test]
fn a_flight_recorder_gives_its_samples_the_names_that_come_before_the_snapshot() {
    let lab = Lab::new();
    let mut jit = Jit::new(&lab, "", "");
    lab.start("--last 100s");
    jit.job.have_done("0 300");
    jit.write_map();
    let window = lab.window("snapshot --json");
    assert!(
        window.share_under("first") > 0.9 && !window.warnings().contains("after the window"),
        "{}",
        window.warnings()
    );
}

#[test]
fn generated_code_in_a_memfd_or_in_shared_memory_has_its_names() {
    for memory in ["memfd", "shared"] {
        let lab = Lab::new();
        let mut jit = Jit::new(&lab, "", memory);
        jit.write_map();
        lab.start("");
        jit.job.have_done("0 100");
        assert!(lab.stop().share_under("first") > 0.8, "in {memory}");
    }
}

//! Stacks are whole through code that has no ordinary unwind rules, and say so where they are not.

use perftap_tests::*;

/// The stacks of a lab's one window, each as its frames from the root on, with semicolons between them.
struct Stacks(Vec<(String, u64)>);

impl Stacks {
    fn of(lab: &Lab) -> Self {
        let folded = lab.sh("perftap export --format folded").out;
        let lines = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
        Self(lines.map(|(stack, count)| (stack.into(), count.parse().unwrap())).collect())
    }

    fn count(&self, is_counted: impl Fn(&str) -> bool) -> u64 {
        self.0.iter().filter(|(stack, _)| is_counted(stack)).map(|(_, count)| count).sum()
    }

    /// Asserts that some stacks end in `leaf`, and that at least `share` of them contain `path`.
    #[track_caller]
    fn assert_path(&self, leaf: &str, path: &str, share: f64) {
        let all = self.count(|stack| stack.ends_with(leaf));
        let right = self.count(|stack| stack.ends_with(leaf) && stack.contains(path));
        assert!(
            all >= 10 && right as f64 >= share * all as f64,
            "{right} of {all} have {path}: {:#?}",
            self.0
        );
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn assembly_and_generated_code_have_their_true_callers_whatever_their_frames_hold() {
    let lab = Lab::new();
    let _job = lab.run(&format!("-- {}", host("kernels")));
    let window = lab.sample("", 1500);
    let stacks = Stacks::of(&lab);
    // In their first instructions, these two have a rule or a frame pointer that leads to the decoy.
    let can_mislead = |stack: &str| stack.contains(";wrong_rules") || stack.contains(";hopeless");
    let is_wrong_or_cut = |stack: &str| stack.contains("decoy") || stack.contains("[truncated]");
    assert_eq!(stacks.count(|stack| is_wrong_or_cut(stack) && !can_mislead(stack)), 0, "{:#?}", stacks.0);
    for kernel in ["pushed", "aligned_by_register", "aligned_by_word", "empty_rules"] {
        stacks.assert_path(&format!(";{kernel}"), &format!(";main;call_{kernel};{kernel}"), 1.0);
    }
    stacks.assert_path(";callee", ";main;call_calling;[guessed];calling;callee", 1.0);
    // The generated kernel has no name, so it is known as what `call_generated` calls.
    assert!(stacks.count(|stack| stack.contains(";main;call_generated;")) >= 10, "{:#?}", stacks.0);
    // These have other stacks in their first or last instructions.
    stacks.assert_path(";wrong_rules", ";main;call_wrong_rules;wrong_rules", 0.9);
    stacks.assert_path(";switching", ";main;call_switching;[guessed];switching", 0.9);
    stacks.assert_path(";hopeless", "kernels;[truncated];hopeless", 0.9);
    assert_says(&window.warnings(), &["by code with no unwind rules, in kernels", "guessed callers"]);
}

#[test]
fn debug_frame_gives_whole_stacks_with_no_guess() {
    let lab = Lab::new();
    let flags = "-O2 -g -fno-asynchronous-unwind-tables -fno-unwind-tables -fomit-frame-pointer -pthread";
    lab.sh(&format!("cc {flags} {} -o job", staged("worker.c")));
    let mut job = lab.run("-- ./job");
    lab.start("");
    job.have_done("split 300");
    let window = lab.stop();
    assert!(window.whole_share() > 0.99 && !window.warnings().contains("guessed"), "{}", window.warnings());
    Stacks::of(&lab).assert_path(";heavy;inlined_loop", ";main;obey;split;heavy", 1.0);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_program_with_no_usable_rules_at_all_has_whole_stacks_that_are_marked_as_guessed() {
    let lab = Lab::new();
    lab.sh(&format!("cc -O2 -g -gz -fno-asynchronous-unwind-tables -pthread {} -o job", staged("worker.c")));
    let mut job = lab.run("-- ./job");
    lab.start("");
    job.have_done("split 300");
    let window = lab.stop();
    assert!(window.whole_share() > 0.95 && window.share_under("main") > 0.95, "{}", window.warnings());
    assert_says(&window.warnings(), &["guessed callers"]);
}

#[test]
fn a_page_of_the_stack_that_was_never_touched_cuts_only_the_first_samples() {
    for agent in ["", "--outside"] {
        let lab = Lab::new();
        lab.sh(&format!("cc -O1 -fno-stack-clash-protection -pthread {} -o job", staged("sparse_frame.c")));
        let _job = lab.run(&format!("{agent} -- ./job"));
        assert_says(&lab.sample("", 100).warnings(), &["cut short"]);
        assert_eq!(lab.sample("", 100).whole_share(), 1.0);
    }
}

/// Builds `cgo_calls.go` with `go_build`, and samples it. Each of its calls takes much longer than a sample
/// waits to be unwound.
#[cfg(target_arch = "x86_64")]
fn sample_go(lab: &Lab, go_build: &str) -> Window {
    lab.sh(&format!("cp {} . && {go_build} -o job cgo_calls.go", staged("cgo_calls.go")));
    let _job = lab.run("-- ./job 80000000");
    lab.sample("", 2500)
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_stripped_go_program_has_whole_stacks_through_c_with_frame_pointers_and_back() {
    if !have_program("go") {
        return;
    }
    let lab = Lab::new();
    let window = sample_go(&lab, "CGO_CFLAGS='-O2 -fno-omit-frame-pointer' go build -ldflags='-s -w'");
    assert!(window.whole_share() > 0.98, "{}", window.warnings());
    for caller in ["main.callLeaf", "main.callWithResult", "main.callWithoutResult", "main.callBack"] {
        assert!(window.share_under(caller) > 0.01, "{caller}: {:#?}", Stacks::of(&lab).0);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn go_has_the_true_callers_of_a_leaf_of_a_callback_and_of_c_without_frame_pointers() {
    if !have_program("go") {
        return;
    }
    let lab = Lab::new();
    sample_go(&lab, "go build -ldflags=-w");
    let stacks = Stacks::of(&lab);
    stacks.assert_path(";main.callback;main.leaf", ";main.main;main.callBack;", 1.0);
    let is_in_leaf = |stack: &str| stack.ends_with(";main.leaf") && !stack.contains(";main.callback;");
    let under_caller = stacks.count(|stack| stack.ends_with(";main.main;main.callLeaf;main.leaf"));
    assert!(under_caller > 0 && under_caller == stacks.count(is_in_leaf), "{:#?}", stacks.0);
    for (leaf, caller) in
        [(";with_result;spin", ";main.callWithResult;"), (";without_result;spin", ";main.callWithoutResult;")]
    {
        stacks.assert_path(leaf, caller, 0.5);
        let is_wrong =
            |stack: &str| stack.ends_with(leaf) && !stack.contains(caller) && !stack.contains("[truncated]");
        assert_eq!(stacks.count(is_wrong), 0, "{:#?}", stacks.0);
    }
}

/// OpenBLAS's `dgemm` for AVX2 has a frame of about 28 KiB.
#[test]
fn numpy_has_whole_stacks_through_openblas() {
    let lab = Lab::new();
    let Some(_running) = programs::numpy(&lab) else { return };
    let window = lab.sample("-F 999", 1000);
    assert!(window.whole_share() >= 0.97 && window.share_under("gemm") > 0.0, "{}", window.warnings());
}

#[test]
fn pytorch_has_whole_stacks_through_mkl_and_onednn() {
    let Some(python) = conda_python("torch") else { return };
    let lab = Lab::new();
    let _job = lab.run_with("OMP_NUM_THREADS=1", &format!("-- {python} {} bfloat16", staged("train.py")));
    let window = lab.sample("-F 999", 1000);
    assert!(window.whole_share() >= 0.9, "{}", window.warnings());
}

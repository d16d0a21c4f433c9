//! `top`, in a real terminal.

use perftap_tests::*;

/// A tmux server of the lab's own, whose one pane runs `perftap top` and then says how that ended.
struct Terminal<'a>(&'a Lab);

impl<'a> Terminal<'a> {
    fn open(lab: &'a Lab) -> Option<Self> {
        Self::open_with(lab, "")
    }

    fn open_with(lab: &'a Lab, options: &str) -> Option<Self> {
        have_program("tmux").then(|| {
            let terminal = Self(lab);
            terminal
                .tmux(&format!("-f /dev/null new-session -d -x 100 -y 30 'perftap top {options}; echo ended with $?; exec cat'"));
            terminal
        })
    }

    fn tmux(&self, arguments: &str) -> String {
        self.0.sh(&format!("SHELL=/bin/sh LC_ALL=C.UTF-8 tmux -S tmux.sock {arguments}")).out
    }

    fn press(&self, keys: &str) {
        self.tmux(&format!("send-keys {keys}"));
    }

    /// Waits until the screen has all of `phrases`.
    #[track_caller]
    fn shows(&self, phrases: &[&str]) -> String {
        until(&format!("the screen has {phrases:?}"), || {
            Some(self.tmux("capture-pane -p"))
                .filter(|screen| phrases.iter().all(|phrase| screen.contains(phrase)))
        })
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        eprintln!(
            "{}",
            self.0.try_to("tmux -S tmux.sock capture-pane -p; tmux -S tmux.sock kill-server").out
        );
    }
}

#[test]
fn shows_what_a_cgroup_uses_across_a_restart() {
    let Some(cgroups) = CgroupLab::new(Lab::new(), Hierarchy::V2) else { return };
    cgroups.lab.sh(&format!("perftap attach --cgroup {}", cgroups.service.display()));
    let Some(terminal) = Terminal::open(&cgroups.lab) else { return };
    terminal.shows(&["idle"]);
    for mebibytes in [100, 200] {
        let holder = format!("python3 -c 'held = b\"x\" * ({mebibytes} << 20); input()'");
        let _service = cgroups.spawn_inside(&holder);
        until("the screen has the service's memory", || {
            let screen = terminal.shows(&[" MiB"]);
            let shown: f64 = screen.split(" MiB").next()?.split_whitespace().last()?.parse().ok()?;
            (0.0..30.0).contains(&(shown - f64::from(mebibytes))).then_some(())
        });
    }
}

#[test]
fn keys_take_label_and_compare_windows() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    let Some(terminal) = Terminal::open(&lab) else { return };
    terminal.shows(&[&lab.session, "idle", "Space opens a window"]);
    for (number, work) in [(1, "split 1000"), (2, "tilt 1000")] {
        terminal.press("Space");
        lab.wait_for_state("measuring");
        job.have_done(work);
        terminal.shows(&[&format!("Window {number}: open"), "task-clock", "heavy", "light"]);
        terminal.press("Space");
        terminal.shows(&[&format!("Window {number}: closed")]);
    }
    terminal.press("l s l o x BSpace w Enter");
    terminal.shows(&["Window 2 \"slow\": closed"]);
    terminal.press("d");
    terminal.shows(&["shares have changed", "heavy"]);

    terminal.press("Space");
    lab.wait_for_state("measuring");
    terminal.press("q");
    terminal.shows(&["closed window 3", "ended with 0"]);
    for window in lab.report() {
        window.assert_complete();
    }
    assert_eq!(lab.window("report --json -w slow")["index"], 2);
}

#[test]
fn it_outlasts_any_size_and_the_job() {
    let lab = Lab::new();
    let mut job = lab.worker("--start");
    job.have_done("split 300");
    let Some(terminal) = Terminal::open(&lab) else { return };
    terminal.shows(&["heavy"]);
    for (columns, lines, phrase) in [(1, 1, ""), (12, 4, "space"), (45, 16, "heavy"), (200, 60, "q quit")] {
        terminal.tmux(&format!("resize-window -x {columns} -y {lines}"));
        terminal.shows(&[phrase]);
    }
    assert_eq!(job.finish().status, 0);
    terminal.shows(&["its job has ended", "Window 1: closed", "heavy"]);
    terminal.press("C-c");
    assert!(!terminal.shows(&["ended with 0"]).contains("heavy"), "the screen is given back");
}

#[test]
fn a_sessions_load_is_that_of_its_whole_job() {
    let lab = Lab::new();
    // The agent is in a shell that sleeps. The work and the memory are in its child, and in an orphan.
    let work = "dd if=/dev/zero of=/dev/null bs=100M";
    let _job = lab.run(&format!("-- sh -c '({work} &); echo ready; {work}; :'"));
    let Some(terminal) = Terminal::open(&lab) else { return };
    wait_until("the session is busy, and holds 200 MiB", || {
        let screen = terminal.shows(&[&lab.session]);
        // Other tests' sessions are listed too.
        let row = screen.lines().find(|line| line.starts_with("> ")).unwrap_or_default();
        let numbers: Vec<f64> = row.split_whitespace().filter_map(|cell| cell.parse().ok()).collect();
        matches!(numbers[..], [1.0, (0.05..), 200.0..230.0]) && row.contains("MiB")
    });
}

#[test]
fn it_closes_its_window_and_ends_when_the_terminal_goes() {
    let lab = Lab::new();
    let _job = lab.worker("");
    let Some(terminal) = Terminal::open(&lab) else { return };
    terminal.shows(&["Space opens a window"]);
    terminal.press("Space");
    terminal.shows(&["Window 1: open"]);
    let shell = terminal.tmux("display-message -p '#{pane_pid}'");
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", shell.trim())).unwrap();
    drop(terminal);
    wait_until("top has ended", || !is_running(children.trim().parse().unwrap()));
    lab.wait_for_state("idle");
    lab.report()[0].assert_complete();
}

#[test]
fn it_refuses_a_pipe() {
    Lab::new().fails("perftap top", 2, &["needs a terminal"]);
}

#[test]
fn shows_and_toggles_a_whole_slurm_job() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit_idle();
    let Some(terminal) = Terminal::open_with(lab, "--job 1") else { return };
    terminal.shows(&["slurm-1", "idle"]);
    terminal.press("Space");
    terminal.shows(&["measuring window 1"]);
    terminal.press("Space");
    terminal.shows(&["closed window 1", "idle after window 1"]);
    terminal.press("Space");
    terminal.shows(&["measuring window 2"]);
    terminal.press("q");
    terminal.shows(&["closed window 2", "ended with 0"]);
    for window in Window::all(&lab.json("perftap report --job 1 --json")) {
        window.assert_complete();
        assert_eq!(window["ranks"]["measured"], 4);
    }
}

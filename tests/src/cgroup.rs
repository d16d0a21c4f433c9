//! A subtree of cgroups that a test has made below its own, and has delegated to a lab's user.

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{CONDITION_TIMEOUT, Job, Lab, have, have_root, wait_until};

/// The name of the cgroup that stands for a service.
const SERVICE: &str = "cache.service";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hierarchy {
    V2,
    /// The v1 hierarchy that has the controller `cpuacct`.
    V1,
}

/// A lab whose commands run in the cgroup `login` of the subtree, beside the cgroup of a service.
pub struct CgroupLab {
    pub lab: Lab,
    /// The directory of the subtree.
    pub top: PathBuf,
    /// The directory of the service's cgroup.
    pub service: PathBuf,
    /// The line of `/proc/PID/cgroup` that a process of the service has.
    pub line: String,
}

impl Hierarchy {
    /// Returns this process's line of `/proc/self/cgroup`, and the directory of that cgroup.
    fn own_cgroup(self) -> Option<(String, PathBuf)> {
        let is_v1 = |list: &str| list.split(',').any(|controller| controller == "cpuacct");
        let lines = fs::read_to_string("/proc/self/cgroup").ok()?;
        let line = lines.lines().find(|line| match self {
            Self::V2 => line.starts_with("0::"),
            Self::V1 => line.split(':').nth(1).is_some_and(is_v1),
        })?;
        let mounts = fs::read_to_string("/proc/self/mounts").ok()?;
        let mut mounts = mounts.lines().map(|mount| mount.split(' ').collect::<Vec<_>>());
        let mount = mounts.find(|fields| match self {
            Self::V2 => fields[2] == "cgroup2",
            Self::V1 => fields[2] == "cgroup" && is_v1(fields[3]),
        })?;
        let line = line.trim_end_matches('/');
        Some((line.into(), format!("{}{}", mount[1], line.splitn(3, ':').nth(2)?).into()))
    }

    pub fn is_mounted(self) -> bool {
        self.own_cgroup().is_some()
    }
}

impl CgroupLab {
    /// Returns `None` if the test must be skipped.
    pub fn new(mut lab: Lab, hierarchy: Hierarchy) -> Option<Self> {
        let name = format!("perftap-{}.slice", lab.session);
        let own =
            hierarchy.own_cgroup().filter(|(_, own)| have_root() && fs::create_dir(own.join(&name)).is_ok());
        have(own.is_some(), &format!("a writable cgroup file system, {hierarchy:?}"));
        let (own_line, own) = own?;
        let top = own.join(&name);
        for delegated in [top.clone(), top.join("cgroup.procs")] {
            chown(delegated, Some(lab.uid), None).unwrap();
        }
        lab.sh(&format!("mkdir {0}/login {0}/{SERVICE}", top.display()));
        let enter = format!(
            "echo $$ > {}/login/cgroup.procs && exec setpriv --reuid {1} --regid {1} --clear-groups \"$@\"",
            top.display(),
            lab.uid
        );
        lab.entry = ["/bin/sh", "-c", &enter, "sh"].map(String::from).to_vec();
        Some(Self { lab, service: top.join(SERVICE), top, line: format!("{own_line}/{name}/{SERVICE}") })
    }

    /// Returns a shell line that enters the service's cgroup and runs `line`.
    pub fn inside(&self, line: &str) -> String {
        format!("echo $$ > {}/cgroup.procs && {line}", self.service.display())
    }

    /// Starts a process in the service's cgroup, as a service manager or `docker exec` does.
    pub fn spawn_inside(&self, command: &str) -> Job {
        self.lab.spawn(&self.inside(&format!("exec {command}")))
    }

    /// Removes the service's cgroup and makes it again, as systemd does at a restart.
    pub fn recreate_service(&self) {
        wait_until("the cgroup is removed", || fs::remove_dir(&self.service).is_ok());
        self.lab.sh(&format!("mkdir {}", self.service.display()));
    }
}

impl Drop for CgroupLab {
    /// Kills what the test has left in the subtree, such as the agent, and removes the subtree.
    fn drop(&mut self) {
        let deadline = Instant::now() + CONDITION_TIMEOUT;
        while !kill_and_remove(&self.top) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn kill_and_remove(cgroup: &Path) -> bool {
    let pids = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for pid in pids.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid > 0) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    for entry in fs::read_dir(cgroup).into_iter().flatten().flatten() {
        if entry.path().is_dir() {
            kill_and_remove(&entry.path());
        }
    }
    fs::remove_dir(cgroup).is_ok()
}

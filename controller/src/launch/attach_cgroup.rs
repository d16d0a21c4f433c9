//! Gives a cgroup an outside agent, as `perftap attach --cgroup` does.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};
use nix::unistd::geteuid;
use perftap_common::cgroup::{Cgroup, CgroupProcesses};
use perftap_common::control::Session;
use perftap_common::name::SessionName;
use perftap_common::process::Pid;

use super::cgroup_path;
use super::outside_agent::{self, Target};
use super::plan::{LaunchOptions, LaunchPlan};
use crate::support::console;
use crate::support::failure::Failure;

/// The length to which container runtimes shorten an id.
const SHORT_ID_LENGTH: usize = 12;

/// Starts an agent for the cgroup that the user has named with `path`, and returns its session.
pub fn attach(path: &OsStr, options: &LaunchOptions) -> Result<Session> {
    if options.measure.cpus().is_some() {
        let message =
            "-a and -C measure all that runs on the CPUs, whatever its cgroup; give either them or --cgroup";
        return Err(Failure::usage(message).into());
    }
    let cgroup = cgroup_path::resolve(path)?;
    let processes = cgroup.processes();
    check_access(&cgroup, &processes)?;
    let mut plan = LaunchPlan::new(options, default_name(cgroup.directory()))?;
    match measured_cgroup(&plan) {
        Some(measured) if measured == cgroup => plan.prepare_output()?,
        // Two cgroups can share processes, which would then be counted twice.
        Some(measured) => bail!(
            "session {} measures the cgroup {measured} already; name another session with -s",
            plan.settings.session
        ),
        None => {
            plan.prepare_output()?;
            plan.start_gpu_monitor();
            outside_agent::spawn(&plan.variables, &Target::Cgroup(cgroup))?;
            tell_limits(&processes);
        }
    }
    Ok(Session::read(&plan.settings.segment)?)
}

/// Returns the cgroup that the planned session has an agent for already.
fn measured_cgroup(plan: &LaunchPlan) -> Option<Cgroup> {
    let session = Session::read(&plan.settings.segment).ok().filter(|session| !session.wanted.exit)?;
    session.members.iter().filter(|member| member.is_live()).find_map(|member| Cgroup::of_agent(&member.slot))
}

/// Checks that this user can measure something in the cgroup. Who owns an empty one does not matter, since a
/// service's cgroup belongs to root whichever user the service runs as.
fn check_access(cgroup: &Cgroup, processes: &CgroupProcesses) -> Result<()> {
    if processes.unreadable.as_deref() == Some(cgroup.directory()) {
        bail!("this user may not read the cgroup {cgroup}; attach as its owner or as root");
    }
    if processes.pids.is_empty() && processes.has_invisible {
        bail!("the processes of the cgroup {cgroup} are outside this pid namespace; attach from the host");
    }
    let owner_of = |pid: &Pid| Some(std::fs::metadata(format!("/proc/{pid}")).ok()?.uid());
    let owners: Vec<u32> = processes.pids.iter().filter_map(owner_of).collect();
    if let Some(owner) = owners.first()
        && !owners.contains(&geteuid().as_raw())
        && !geteuid().is_root()
    {
        bail!(
            "the processes of the cgroup {cgroup} belong to another user (uid {owner}); attach as that user \
             or as root"
        );
    }
    Ok(())
}

fn tell_limits(processes: &CgroupProcesses) {
    if processes.pids.contains(&Pid::current()) {
        console::tell(
            "the agent is in the cgroup itself, as this command is, so whatever kills the cgroup's processes \
             ends it too; attach from outside for it to outlive a restart",
        );
    } else if processes.pids.is_empty() {
        console::tell("the cgroup is empty at present; its processes will be measured when they come");
    }
}

/// Names a session as people name the service or container: `redis` for `redis.service`, and
/// `docker-0123456789ab` for a scope with the container's whole id.
fn default_name(directory: &Path) -> SessionName {
    let unit = directory.file_name().unwrap_or_default().to_string_lossy().replace("\\x2d", "-");
    let name = [".service", ".scope"].iter().find_map(|suffix| unit.strip_suffix(suffix)).unwrap_or(&unit);
    let id_length = name.bytes().rev().take_while(u8::is_ascii_hexdigit).count();
    let excess = if id_length >= 32 { id_length - SHORT_ID_LENGTH } else { 0 };
    SessionName::after_program(Path::new(&name[..name.len() - excess]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_is_named_after_the_service_or_container() {
        let id = "0123456789abcdef".repeat(4);
        for (directory, name) in [
            ("/system.slice/redis-server.service".into(), "redis-server"),
            ("/system.slice/system-db.slice/db@a\\x2db.service".into(), "db_a-b"),
            (format!("/system.slice/docker-{id}.scope"), "docker-0123456789ab"),
            (format!("/docker/{id}"), "0123456789ab"),
            ("/user.slice".into(), "user.slice"),
            ("/.service".into(), "job"),
        ] {
            assert_eq!(default_name(Path::new(&directory)).as_str(), name);
        }
    }
}

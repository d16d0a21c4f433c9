//! Finds the cgroup that a user means by a path.
//!
//! The path is that of a directory, or is relative to the root of a hierarchy, or is a line of
//! `/proc/PID/cgroup`. A machine has one hierarchy with cgroup v2, and several with v1.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use perftap_common::cgroup::Cgroup;

use crate::support::failure::Failure;

const USUAL_MOUNT_POINT: &str = "/sys/fs/cgroup";

const HOW_TO_FIND: &str = "`cat /proc/PID/cgroup` shows that of a process, and `systemctl show -P ControlGroup \
                           UNIT` that of a running service";

/// A mounted hierarchy.
#[derive(Debug, PartialEq)]
struct Mount {
    /// The cgroup that is at the mount point. In a container it may be below the hierarchy's root.
    root: PathBuf,
    point: PathBuf,
    /// The mount options of a v1 hierarchy, which include its controllers. It is `None` for v2.
    controllers: Option<Vec<String>>,
}

/// A path within a hierarchy.
#[derive(Debug, PartialEq)]
struct NamedPath<'a> {
    /// The controllers of a line of `/proc/PID/cgroup`. They are empty for v2, and `None` for a bare path.
    controllers: Option<&'a str>,
    path: &'a Path,
}

/// Returns the cgroup that `typed` names. It must exist, and must not be a root or threaded.
pub fn resolve(typed: &OsStr) -> Result<Cgroup, Failure> {
    let typed = typed.as_bytes().trim_ascii();
    if typed.is_empty() {
        return Err(Failure::Usage(format!("the cgroup's path is empty; {HOW_TO_FIND}")));
    }
    let mounts = parse_mounts(&fs::read("/proc/self/mountinfo").unwrap_or_default());
    if mounts.is_empty() {
        let message = "no cgroup file system is mounted here; attach from the host, or to a PID";
        return Err(Failure::NoSession(message.into()));
    }
    // All of `/proc/PID/cgroup` may have been given, in which only some hierarchies tell services apart.
    let mut found = Vec::new();
    for line in typed.split(|byte| *byte == b'\n') {
        found.extend(find_directories(line, &mounts));
    }
    let has_root = found.iter().any(|(_, directory)| is_root(directory));
    found.retain(|(_, directory)| !is_root(directory));
    // The same path may be in several hierarchies. Those of v2 and `cpuacct` also tell its CPU time.
    let preference = |(mount, directory): &(&Mount, PathBuf)| {
        let is_empty = Cgroup::at(directory.clone()).processes().pids.is_empty();
        (is_empty, mount.controllers.is_some(), !mount.has("cpuacct"), !mount.has("name=systemd"))
    };
    let shown = String::from_utf8_lossy(typed);
    match found.into_iter().min_by_key(preference) {
        Some((_, directory)) => refuse_threaded(&directory).map(|()| Cgroup::at(directory)),
        None if has_root => Err(Failure::Usage(format!(
            "{shown:?} is the root cgroup, which holds every process; name a cgroup below it, or measure the \
             whole machine with `perftap attach -a`"
        ))),
        None => Err(Failure::NoSession(format!("there is no cgroup {shown:?}; {HOW_TO_FIND}"))),
    }
}

/// Returns the directories of the existing cgroups that `line` may mean.
fn find_directories<'a>(line: &[u8], mounts: &'a [Mount]) -> Vec<(&'a Mount, PathBuf)> {
    let as_cgroup = |directory: &Path| {
        let directory = directory.canonicalize().ok().filter(|directory| directory.is_dir())?;
        let mount = mounts.iter().rfind(|mount| directory.starts_with(&mount.point))?;
        Some((mount, directory))
    };
    let NamedPath { controllers, path } = parse_line(line);
    if controllers.is_none()
        && let Some(found) = as_cgroup(path)
    {
        return vec![found];
    }
    // A script for v2 names a directory that is one level deeper where v1 is mounted too.
    let path = Path::new("/").join(path.strip_prefix(USUAL_MOUNT_POINT).unwrap_or(path));
    let mut found = Vec::new();
    for mount in mounts.iter().filter(|mount| controllers.is_none_or(|controllers| mount.is_of(controllers)))
    {
        if let Ok(below_root) = path.strip_prefix(&mount.root) {
            found.extend(as_cgroup(&mount.point.join(below_root)));
        }
    }
    found
}

/// Splits `ID:CONTROLLERS:PATH`. Any other text is a bare path, which may have colons too.
fn parse_line(line: &[u8]) -> NamedPath<'_> {
    let as_path = |bytes| Path::new(OsStr::from_bytes(bytes));
    let fields: Vec<&[u8]> = line.splitn(3, |byte| *byte == b':').collect();
    match fields[..] {
        [id, controllers, path] if !id.is_empty() && id.iter().all(u8::is_ascii_digit) => {
            NamedPath { controllers: str::from_utf8(controllers).ok(), path: as_path(path) }
        }
        _ => NamedPath { controllers: None, path: as_path(line) },
    }
}

/// Whether this is the root of the whole machine. The root of a container's cgroup namespace is not.
fn is_root(directory: &Path) -> bool {
    let has = |file| directory.join(file).exists();
    has("release_agent") || (has("cgroup.controllers") && !has("cgroup.events"))
}

/// A threaded cgroup holds some threads of a process, and the kernel does not list its processes.
fn refuse_threaded(directory: &Path) -> Result<(), Failure> {
    let is_threaded = |directory: &Path| {
        fs::read_to_string(directory.join("cgroup.type")).is_ok_and(|kind| kind == "threaded\n")
    };
    match directory.ancestors().find(|ancestor| !is_threaded(ancestor)) {
        Some(domain) if domain != directory => Err(Failure::Usage(format!(
            "{} is a threaded cgroup, and perftap measures whole processes; attach to its domain, {}, and \
             choose threads with `report --thread`",
            directory.display(),
            domain.display()
        ))),
        _ => Ok(()),
    }
}

impl Mount {
    fn has(&self, controller: &str) -> bool {
        self.controllers.iter().flatten().any(|option| option == controller)
    }

    /// Whether a line of `/proc/PID/cgroup` with these `controllers` is about this hierarchy.
    fn is_of(&self, controllers: &str) -> bool {
        match controllers {
            "" => self.controllers.is_none(),
            _ => controllers.split(',').all(|controller| self.has(controller)),
        }
    }
}

/// Returns the cgroup hierarchies in the text of `/proc/PID/mountinfo`.
fn parse_mounts(mountinfo: &[u8]) -> Vec<Mount> {
    let parse = |line: &[u8]| {
        let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
        let separator = fields.iter().position(|field| *field == b"-")?;
        let options = String::from_utf8_lossy(fields.get(separator + 3)?);
        let controllers = match fields[separator + 1] {
            b"cgroup2" => None,
            b"cgroup" => Some(options.split(',').map(String::from).collect()),
            _ => return None,
        };
        Some(Mount { root: unescape(fields.get(3)?), point: unescape(fields.get(4)?), controllers })
    };
    mountinfo.split(|byte| *byte == b'\n').filter_map(parse).collect()
}

/// Decodes the octal escapes, such as `\040`, in a path of `mountinfo`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let digits = rest.get(..3).filter(|_| *first == b'\\').and_then(|digits| str::from_utf8(digits).ok());
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(escaped.unwrap_or(*first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_before_the_first_colon_makes_a_line_of_proc() {
        for (line, controllers, path) in [
            ("0::/a.slice/b:c.scope", Some(""), "/a.slice/b:c.scope"),
            ("3:cpu,cpuacct:/docker/1", Some("cpu,cpuacct"), "/docker/1"),
            ("pod.slice:cri-containerd:1", None, "pod.slice:cri-containerd:1"),
        ] {
            assert_eq!(parse_line(line.as_bytes()), NamedPath { controllers, path: Path::new(path) });
        }
    }

    #[test]
    fn a_path_is_found_below_the_root_of_a_containers_mount() {
        let scratch = tempfile::tempdir().unwrap();
        let point = scratch.path().canonicalize().unwrap().join("cpu acct");
        fs::create_dir_all(point.join("web")).unwrap();
        let escaped = point.display().to_string().replace(' ', "\\040");
        let mountinfo = format!(
            "1 0 0:1 / / rw - ext4 /dev/vda rw\n2 1 0:2 /docker/1 {escaped} rw master:7 - cgroup cgroup rw,cpu,cpuacct\n"
        );
        let mounts = parse_mounts(mountinfo.as_bytes());
        let find =
            |line: &str| find_directories(line.as_bytes(), &mounts).pop().map(|(_, directory)| directory);
        assert_eq!(find("3:cpu,cpuacct:/docker/1/web"), Some(point.join("web")));
        assert_eq!(find("docker/1"), Some(point.clone()));
        for line in ["0::/docker/1", "4:memory:/docker/1", "/docker/2", "/docker/1/.."] {
            assert_eq!(find(line), None, "{line}");
        }
    }
}

//! The disk that brings a stage into a guest, with the suite and its arguments.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::machine::{Architecture, script};
use crate::stage::{self, LIBRARY_DIRECTORY, Stage};
use crate::{COMMAND_TIMEOUT, Ran};

static CROSS_COMPILED: LazyLock<Stage> =
    LazyLock::new(|| Stage::new("aarch64", &mut Command::new(script("cross-cargo"))));

/// A program to compile for a guest.
#[derive(Clone, Hash)]
pub struct Host {
    pub name: String,
    pub file: String,
    pub flags: String,
}

/// The path by which other processes of this user can open a file that has no name.
pub fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// Returns an ext4 image. It has no name, so that a killed test does not leave it behind.
pub fn make(architecture: Architecture, hosts: &[Host], arguments: &[&str]) -> File {
    let stage: &Stage = match architecture {
        Architecture::Aarch64 => &CROSS_COMPILED,
        Architecture::X86_64 => &stage::NATIVE,
    };
    let directory = tempfile::tempdir_in(&stage.directory).unwrap();
    let tree = directory.path();
    stage::create_public_directory(tree);
    stage::create_public_directory(&tree.join(LIBRARY_DIRECTORY));
    for file in &stage.files {
        fs::hard_link(stage.directory.join(file), tree.join(file)).unwrap();
    }
    for host in hosts {
        fs::hard_link(compile(stage, architecture, host), tree.join(&host.name)).unwrap();
    }
    if architecture == Architecture::X86_64 {
        let this_suite = format!("/proc/{}/exe", std::process::id());
        stage::install(Path::new(&this_suite), &tree.join("suite"));
    }
    make_of(tree, arguments)
}

/// Returns an image of the directory `tree`, to which this adds the files that start its program `suite`.
pub fn make_of(tree: &Path, arguments: &[&str]) -> File {
    stage::install(&script("init"), &tree.join("init"));
    fs::write(tree.join("arguments"), arguments.join("\n") + "\n").unwrap();

    let image = tempfile::tempfile().unwrap();
    let mut format = Command::new("/sbin/mke2fs");
    format.args(["-qF", "-t", "ext4", "-O", "^has_journal", "-d"]).arg(tree).args([&path_of(&image), "1G"]);
    let formatted = Ran::of(&mut format, COMMAND_TIMEOUT);
    assert_eq!(formatted.status, 0, "{}", formatted.err);
    image
}

fn compile(stage: &Stage, architecture: Architecture, host: &Host) -> PathBuf {
    // Two tests may give one name to programs with different flags.
    let unique_name = format!("{}-{}", host.name, stage::hash(host));
    let driver = if host.file.ends_with(".cpp") { "g++" } else { "gcc" };
    let compiler = format!("{}-linux-gnu-{driver}", architecture.name());
    stage.compile(&unique_name, &host.file, &compiler, &host.flags);
    stage.directory.join(unique_name)
}

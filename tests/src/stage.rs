//! The stage: a directory with the built product and the hosts, where any user can run them.
//!
//! Each state of the checkout has its own stage, which all test processes share. So one run of the
//! tests can go on while another rebuilds the product.

use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::deadline::{BUILD_TIMEOUT, COMMAND_TIMEOUT, Ran};
use crate::lock::Lock;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

struct Stage {
    directory: PathBuf,
    /// A shared lock, which keeps other processes from removing the directory.
    _in_use: Lock,
}

static STAGE: LazyLock<Stage> = LazyLock::new(|| {
    let checkout = hash((repository(), nix::unistd::geteuid().as_raw()));
    let stages = std::env::temp_dir().join(format!("perftap-stage-{checkout}"));
    create_public_directory(&stages);
    let _alone = Lock::exclusive(&stages);

    let mut files = build_programs();
    files.extend(files_in(&repository().join("tests/hosts")));
    // The wheel is built into the stage, so a change to the Python package needs a new one too.
    let package = files_in(&repository().join("agent/python/perftap"));
    let mut versions = Vec::new();
    for file in files.iter().chain(&package) {
        versions.push((file, fs::metadata(file).unwrap().modified().unwrap()));
    }
    versions.sort();
    let directory = stages.join(hash(versions));

    create_public_directory(&directory);
    let in_use = Lock::try_shared(&directory).expect("only the holder of `stages` locks a stage exclusively");
    remove_unused_stages(&stages);
    once_in(&directory, "files", || {
        for file in &files {
            install(file, &directory.join(file.file_name().unwrap()));
        }
    });
    Stage { directory, _in_use: in_use }
});

fn hash(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:x}", hasher.finish())
}

fn create_public_directory(path: &Path) {
    fs::create_dir_all(path).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

fn files_in(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_file()).collect()
}

/// Makes a release build, since that is what users run, and returns its executables.
fn build_programs() -> Vec<PathBuf> {
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--release", "--locked", "--message-format=json-render-diagnostics"]);
    build.args(["-p", "perftap", "-p", "perftap-examples", "-p", "perftap-hosts"]);
    let built = Ran::of(build.current_dir(repository()), BUILD_TIMEOUT);
    assert_eq!(built.status, 0, "{}", built.err);
    let messages = serde_json::Deserializer::from_str(&built.out).into_iter::<serde_json::Value>();
    messages.flatten().filter_map(|message| message["executable"].as_str().map(PathBuf::from)).collect()
}

fn remove_unused_stages(stages: &Path) {
    for entry in fs::read_dir(stages).unwrap() {
        let stage = entry.unwrap().path();
        if let Some(_unused) = Lock::try_exclusive(&stage) {
            let _ = fs::remove_dir_all(&stage);
        }
    }
}

/// Copies a file with a process of its own. If this process held the copy open for writing while
/// another test forked, running the copy would fail with ETXTBSY.
fn install(from: &Path, to: &Path) {
    let copied = Ran::of(Command::new("install").args(["-m", "755"]).args([from, to]), COMMAND_TIMEOUT);
    assert_eq!(copied.status, 0, "{}", copied.err);
}

/// Calls `make` unless some test process has already made `name` in this stage.
pub fn once(name: &str, make: impl FnOnce()) {
    once_in(&STAGE.directory, name, make);
}

fn once_in(stage: &Path, name: &str, make: impl FnOnce()) {
    let _alone = Lock::exclusive(&stage.join(format!(".{name}.lock")));
    let done = stage.join(format!(".{name}.done"));
    if !done.exists() {
        make();
        fs::write(done, "").unwrap();
    }
}

/// The `PATH` of the tests' commands, which finds the stage's programs first.
pub fn search_path() -> String {
    format!("{}:/usr/sbin:/usr/bin:/sbin:/bin:{}", STAGE.directory.display(), std::env::var("PATH").unwrap())
}

/// The path of a built program, or of a file of `tests/hosts`.
pub fn staged(name: &str) -> String {
    STAGE.directory.join(name).to_str().unwrap().into()
}

/// Compiles `tests/hosts/NAME.c`, once, as distributions do: optimized, with no frame pointers.
pub fn host(name: &str) -> String {
    compile(&format!("{name}.c"), "cc", "-ldl")
}

/// Compiles a C or C++ host that uses `perftap.h`, with the strictest options that a user might choose.
pub fn linked_host(file: &str) -> String {
    let compiler = if file.ends_with(".c") { "cc -std=c11 -pedantic" } else { "c++ -std=c++11 -pedantic" };
    compile(
        file,
        compiler,
        "$(PKG_CONFIG_PATH=$(./perftap lib-path --include-dir) pkg-config --cflags --libs perftap)",
    )
}

/// Compiles a file of `tests/hosts` once, and returns the program's path.
pub fn compile(file: &str, compiler: &str, libraries: &str) -> String {
    let (name, _) = file.rsplit_once('.').unwrap();
    let program = staged(name);
    once(name, || {
        let line = format!("{compiler} -O2 -g -Wall -Wextra -Werror -pthread {file} -o {name} {libraries}");
        let compiled =
            Ran::of(Command::new("sh").args(["-c", &line]).current_dir(&STAGE.directory), COMMAND_TIMEOUT);
        assert_eq!(compiled.status, 0, "{}", compiled.err);
        fs::set_permissions(&program, Permissions::from_mode(0o755)).unwrap();
    });
    program
}

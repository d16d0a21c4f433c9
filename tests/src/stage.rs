//! The stage: a directory with the built product and the hosts, where any user can run them.
//!
//! Each state of the checkout has its own stage, which all test processes share. So one run of the
//! tests can go on while another rebuilds the product.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::deadline::{BUILD_TIMEOUT, COMMAND_TIMEOUT, Ran};
use crate::is_in_guest;
use crate::lock::Lock;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Where a guest has its stage, which was built before it booted.
const IN_GUEST: &str = "/stage";

/// The subdirectory of a stage that has `libperftap.so` and its header.
pub const LIBRARY_DIRECTORY: &str = "library";

pub struct Stage {
    pub directory: PathBuf,
    /// The names of the files that the stage has from the start: the built programs, and `tests/hosts`.
    pub files: Vec<PathBuf>,
    /// A shared lock, which keeps other processes from removing the directory.
    _in_use: Lock,
}

/// The stage of this machine's architecture. It has a release build, since that is what users run.
pub static NATIVE: LazyLock<Stage> = LazyLock::new(|| {
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--release", "--locked", "--message-format=json-render-diagnostics"]);
    build.args(["-p", "perftap", "-p", "perftap-examples", "-p", "perftap-hosts"]);
    Stage::new("native", &mut build)
});

impl Stage {
    /// Stages what `build` makes. That command prints Cargo's messages as JSON.
    pub fn new(kind: &str, build: &mut Command) -> Self {
        let checkout = hash((repository(), kind, nix::unistd::geteuid().as_raw()));
        let stages = std::env::temp_dir().join(format!("perftap-stage-{checkout}"));
        create_public_directory(&stages);
        let _alone = Lock::exclusive(&stages);

        let mut sources = run_build(build);
        for file in files_in(&repository().join("tests/hosts")) {
            sources.insert(file.file_name().unwrap().into(), file);
        }
        // The wheel is built into the stage, so a change to the Python package needs a new one too.
        let package = files_in(&repository().join("agent/python/perftap"));
        let mut versions = Vec::new();
        for file in sources.values().chain(&package) {
            versions.push((file, fs::metadata(file).unwrap().modified().unwrap()));
        }
        versions.sort();
        let directory = stages.join(hash(versions));

        create_public_directory(&directory);
        let in_use =
            Lock::try_shared(&directory).expect("only the holder of `stages` locks a stage exclusively");
        remove_unused_stages(&stages);
        let stage = Self { directory, files: sources.keys().cloned().collect(), _in_use: in_use };
        stage.once("files", || {
            create_public_directory(&stage.directory.join(LIBRARY_DIRECTORY));
            for (name, source) in &sources {
                install(source, &stage.directory.join(name));
            }
        });
        stage
    }

    /// Calls `make` unless some test process has already made `name` in this stage.
    pub fn once(&self, name: &str, make: impl FnOnce()) {
        let name = name.replace('/', "-");
        let _alone = Lock::exclusive(&self.directory.join(format!(".{name}.lock")));
        let done = self.directory.join(format!(".{name}.done"));
        if !done.exists() {
            make();
            fs::write(done, "").unwrap();
        }
    }

    /// Compiles a file of `tests/hosts` into the program `name`, once.
    pub fn compile(&self, name: &str, file: &str, compiler: &str, flags: &str) {
        self.once(name, || {
            let line = format!("{compiler} -O2 -g -Wall -Wextra -Werror -pthread {file} -o {name} {flags}");
            let compiled =
                Ran::of(Command::new("sh").args(["-c", &line]).current_dir(&self.directory), COMMAND_TIMEOUT);
            assert_eq!(compiled.status, 0, "{}", compiled.err);
            fs::set_permissions(self.directory.join(name), Permissions::from_mode(0o755)).unwrap();
        });
    }
}

pub fn hash(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:x}", hasher.finish())
}

pub fn create_public_directory(path: &Path) {
    fs::create_dir_all(path).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

fn files_in(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_file()).collect()
}

/// Runs Cargo, and returns the executables and the library that it has built, by their names in a stage.
fn run_build(build: &mut Command) -> BTreeMap<PathBuf, PathBuf> {
    let built = Ran::of(build.current_dir(repository()), BUILD_TIMEOUT);
    assert_eq!(built.status, 0, "{}", built.err);
    let mut files = BTreeMap::new();
    for message in serde_json::Deserializer::from_str(&built.out).into_iter::<serde_json::Value>().flatten() {
        if let Some(executable) = message["executable"].as_str() {
            files.insert(message["target"]["name"].as_str().unwrap().into(), executable.into());
        }
        if let Some(output) = message["out_dir"].as_str().map(Path::new)
            && output.join("libperftap.so").exists()
        {
            for name in ["libperftap.so", "perftap.h"] {
                files.insert(Path::new(LIBRARY_DIRECTORY).join(name), output.join(name));
            }
        }
    }
    files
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
pub fn install(from: &Path, to: &Path) {
    let copied = Ran::of(Command::new("install").args(["-m", "755"]).args([from, to]), COMMAND_TIMEOUT);
    assert_eq!(copied.status, 0, "{}", copied.err);
}

fn directory() -> &'static Path {
    if is_in_guest() { Path::new(IN_GUEST) } else { &NATIVE.directory }
}

/// The `PATH` of the tests' commands, which finds the stage's programs first.
pub fn search_path() -> String {
    format!("{}:/usr/sbin:/usr/bin:/sbin:/bin:{}", directory().display(), std::env::var("PATH").unwrap())
}

/// The path of a built program, or of a file of `tests/hosts`.
pub fn staged(name: &str) -> String {
    directory().join(name).to_str().unwrap().into()
}

/// Returns the number of the first line that has `text`, in a file of `tests/hosts`.
#[track_caller]
pub fn line_with(file: &str, text: &str) -> u32 {
    let source = std::fs::read_to_string(staged(file)).unwrap();
    let index = source.lines().position(|line| line.contains(text));
    index.unwrap_or_else(|| panic!("no line of {file} has {text:?}")) as u32 + 1
}

/// Compiles `tests/hosts/NAME.c`, once, as distributions do: optimized, with no frame pointers.
pub fn host(name: &str) -> String {
    compile(&format!("{name}.c"), "cc", "-ldl")
}

/// The strictest options that a user of `perftap.h` might choose for `file`.
pub fn strict_options(file: &str) -> &'static str {
    if file.ends_with(".c") { "-std=c11 -pedantic" } else { "-std=c++11 -pedantic" }
}

/// Compiles a C or C++ host that uses `perftap.h`.
pub fn linked_host(file: &str) -> String {
    let compiler = if file.ends_with(".c") { "cc" } else { "c++" };
    compile(
        file,
        &format!("{compiler} {}", strict_options(file)),
        "$(PKG_CONFIG_PATH=$(./perftap lib-path --include-dir) pkg-config --cflags --libs perftap)",
    )
}

/// Compiles a file of `tests/hosts` once, and returns the program's path.
pub fn compile(file: &str, compiler: &str, libraries: &str) -> String {
    let (name, _) = file.rsplit_once('.').unwrap();
    let program = staged(name);
    if is_in_guest() {
        assert!(Path::new(&program).exists(), "a guest has no compiler; name {file} in `Guest::hosts`");
    } else {
        NATIVE.compile(name, file, compiler, libraries);
    }
    program
}

//! Builds the product and the hosts, and puts them where any user can run them.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A release build, since that is what users run.
static STAGE: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut checkout = DefaultHasher::new();
    (repository(), nix::unistd::geteuid().as_raw()).hash(&mut checkout);
    let stage = std::env::temp_dir().join(format!("perftap-stage-{:x}", checkout.finish()));
    let _ = fs::remove_dir_all(&stage);
    fs::create_dir(&stage).unwrap();

    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--release", "--locked", "--message-format=json-render-diagnostics"]);
    let built = build
        .args(["-p", "perftap", "-p", "perftap-examples", "-p", "perftap-hosts"])
        .current_dir(repository())
        .output()
        .unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let messages =
        serde_json::Deserializer::from_slice(&built.stdout).into_iter::<serde_json::Value>().flatten();
    let programs = messages.filter_map(|message| message["executable"].as_str().map(PathBuf::from));
    let sources = fs::read_dir(repository().join("tests/hosts")).unwrap().map(|entry| entry.unwrap().path());
    for file in programs.chain(sources).filter(|path| path.is_file()) {
        install(&file, &stage.join(file.file_name().unwrap()));
    }
    fs::set_permissions(&stage, Permissions::from_mode(0o755)).unwrap();
    stage
});

/// By a process of its own: a descriptor that another test's fork held open for writing would make
/// running the copy fail with ETXTBSY.
pub fn install(from: &Path, to: &Path) {
    assert!(Command::new("install").args(["-m", "755"]).args([from, to]).status().unwrap().success());
}

pub fn directory() -> &'static Path {
    &STAGE
}

/// The path of a built program, or of a file of `tests/hosts`.
pub fn staged(name: &str) -> String {
    STAGE.join(name).to_str().unwrap().into()
}

/// Compiles `tests/hosts/NAME.c`, once, as distributions do: optimized, with no frame pointers.
pub fn host(name: &str) -> String {
    compile(&format!("{name}.c"), "cc", "-ldl")
}

/// The same for a file of C or C++ that uses `perftap.h`, as strictly as a user might.
pub fn linked_host(file: &str) -> String {
    let compiler = if file.ends_with(".c") { "cc -std=c11 -pedantic" } else { "c++ -std=c++11 -pedantic" };
    compile(
        file,
        compiler,
        "$(PKG_CONFIG_PATH=$(./perftap lib-path --include-dir) pkg-config --cflags --libs perftap)",
    )
}

pub fn compile(file: &str, compiler: &str, libraries: &str) -> String {
    static BUILT: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);
    let (name, _) = file.rsplit_once('.').unwrap();
    let (program, mut built) = (staged(name), BUILT.lock().unwrap());
    if built.insert(name.into()) {
        let line = format!("{compiler} -O2 -g -Wall -Wextra -Werror -pthread {file} -o {name} {libraries}");
        assert!(Command::new("sh").args(["-c", &line]).current_dir(directory()).status().unwrap().success());
        fs::set_permissions(&program, Permissions::from_mode(0o755)).unwrap();
    }
    program
}

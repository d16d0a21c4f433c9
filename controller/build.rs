//! Builds the library that `perftap run` preloads, for the binary to embed.
//!
//! `cargo install` installs no shared library, and a crate cannot depend on another's. So this
//! writes a one-line `cdylib` crate around the agent and has Cargo build it, offline, from the
//! sources that it has already fetched for us.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const LINK_ARGUMENTS: [&str; 6] = [
    "-Wl,-soname,libperftap.so",
    // The agent's thread and its exit handlers must outlive any `dlclose`.
    "-Wl,-z,nodelete",
    "-Wl,--as-needed",
    // The dynamic linker can run the library as an outside agent; see the agent's `cdylib/preload/successor.rs`.
    "-Wl,--entry=perftap_successor",
    // The agent's `cdylib/preload/no_backtrace.rs` replaces one of libgcc's functions.
    "-Wl,--allow-multiple-definition",
    // These call the job's allocator; the agent's `cdylib/preload/isolation/wrapped.rs` has the replacements.
    "-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=free,\
     --wrap=opendir,--wrap=fdopendir,--wrap=readdir64,--wrap=dirfd,--wrap=closedir,\
     --wrap=__xpg_strerror_r,--wrap=__cxa_thread_atexit_impl",
];

/// Even when it optimizes for size, LLVM inlines large functions that are marked `#[inline]`, as most of the
/// standard library's are. This gives them the limit that other functions have.
const LESS_INLINING: &str = "-Cllvm-args=-inlinehint-threshold=50";

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}")).into()
}

fn main() {
    let (agent, common) = (variable("DEP_PERFTAP_AGENT_DIR"), variable("DEP_PERFTAP_COMMON_DIR"));
    let (out, target) = (variable("OUT_DIR"), variable("TARGET"));
    fs::copy(agent.join("include/perftap.h"), out.join("perftap.h")).expect("the agent has its header");
    // No fuzz target launches a job, and a sanitizer's flags would break the library's build.
    if env::var_os("CARGO_CFG_FUZZING").is_some() {
        fs::write(out.join("libperftap.so"), "").expect("the build directory is writable");
        return;
    }
    let root = env::var_os("PERFTAP_LIBRARY_BUILD_DIR").map_or_else(|| out.join("preload"), PathBuf::from);
    for source in [&agent.join("src"), &agent.join("include"), &agent.join("Cargo.toml"), &common] {
        println!("cargo::rerun-if-changed={}", source.display());
    }

    fs::create_dir_all(&root).expect("the build directory is writable");
    write_if_changed(&root.join("Cargo.toml"), &manifest(&agent, &common));
    // Loading libgcc_s would make every `exec` in a preloaded job a sixth slower.
    write_if_changed(
        &root.join("lib.rs"),
        "use perftap_agent as _;\n#[link(name = \"gcc_eh\", kind = \"static\", modifiers = \"-bundle\")]\nunsafe extern \"C\" {}\n",
    );
    // A package has the lock file beside its manifest, and a checkout has it one level up.
    let package = variable("CARGO_MANIFEST_DIR");
    if let Some(lock) = package.ancestors().take(2).map(|at| at.join("Cargo.lock")).find(|lock| lock.exists())
    {
        println!("cargo::rerun-if-changed={}", lock.display());
        fs::write(root.join("Cargo.lock"), fs::read(lock).expect("the lock file is readable"))
            .expect("the build directory is writable");
    }

    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--release", "--offline", "--quiet", "--target"])
        .arg(&target)
        .arg("--manifest-path")
        .arg(root.join("Cargo.toml"))
        .arg("--target-dir")
        .arg(root.join("target"))
        .arg("--")
        .args(LINK_ARGUMENTS.map(|argument| format!("-Clink-arg={argument}")))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_ENCODED_RUSTFLAGS", compiler_flags())
        // With `abort`, a panic in the agent would take the job with it.
        .env("CARGO_PROFILE_RELEASE_PANIC", "unwind")
        .status()
        .expect("Cargo can be run");
    assert!(status.success(), "the preloaded library did not build");
    let built = root.join("target").join(target).join("release/libperftap.so");
    fs::copy(built, out.join("libperftap.so")).expect("the library was built");
}

/// Returns the user's flags for the compiler, with ours added.
fn compiler_flags() -> String {
    let users = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let flags: Vec<&str> =
        users.split('\x1f').filter(|flag| !flag.is_empty()).chain([LESS_INLINING]).collect();
    flags.join("\x1f")
}

fn manifest(agent: &Path, common: &Path) -> String {
    format!(
        r#"[package]
name = "perftap-preload"
version = "0.0.0"
edition = "2024"

[lib]
name = "perftap"
path = "lib.rs"
crate-type = ["cdylib"]

[dependencies]
perftap-agent = {{ path = {agent:?}, features = ["preload"] }}

[patch.crates-io]
perftap-common = {{ path = {common:?} }}

[profile.release]
lto = true
# Every process of a job maps the library, and `mlockall` locks all of it.
opt-level = "s"
codegen-units = 1
strip = true

# No sample passes through this crate's loops.
[profile.release.package.perftap-common]
opt-level = "z"

[workspace]
"#
    )
}

/// Leaves an unchanged file alone, because a new modification time would make Cargo rebuild the library.
fn write_if_changed(path: &Path, text: &str) {
    if fs::read_to_string(path).ok().as_deref() != Some(text) {
        fs::write(path, text).expect("the build directory is writable");
    }
}

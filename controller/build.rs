//! Builds the libraries that perftap loads into a job, for the binary to embed.
//!
//! `cargo install` installs no shared library, and a crate cannot depend on another's. So this writes a workspace with
//! a small `cdylib` crate for each, and has Cargo build it, offline, from the sources that it has already fetched for us.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// One of the crates that this script writes.
struct SharedLibrary {
    /// The file is `libNAME.so`.
    name: &'static str,
    source: String,
    dependencies: String,
    link_arguments: Vec<String>,
}

const AGENT_LINK_ARGUMENTS: [&str; 3] = [
    // The dynamic linker can run the library as an outside agent; see the agent's `cdylib/preload/successor.rs`.
    "-Wl,--entry=perftap_successor",
    // The agent's `cdylib/preload/no_backtrace.rs` replaces one of libgcc's functions.
    "-Wl,--allow-multiple-definition",
    // These call the job's allocator; the agent's `cdylib/preload/isolation/wrapped.rs` has the replacements.
    "-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=free,\
     --wrap=opendir,--wrap=fdopendir,--wrap=readdir64,--wrap=dirfd,--wrap=closedir,\
     --wrap=__xpg_strerror_r,--wrap=__cxa_thread_atexit_impl",
];

/// Loading libgcc_s would make every `exec` in a preloaded job a sixth slower.
const STATIC_UNWINDER: &str =
    "#[link(name = \"gcc_eh\", kind = \"static\", modifiers = \"-bundle\")]\nunsafe extern \"C\" {}\n";

/// Even when it optimizes for size, LLVM inlines large functions that are marked `#[inline]`, as most of the
/// standard library's are. This gives them the limit that other functions have.
const LESS_INLINING: &str = "-Cllvm-args=-inlinehint-threshold=50";

/// This variable names the C compiler that links the libraries, in place of the one that Cargo would choose.
/// `release/build` sets it. Cargo's own setting would have every dependency compiled again.
const LINKER_VARIABLE: &str = "PERFTAP_LIBRARY_LINKER";

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}")).into()
}

fn main() {
    let [agent, common, gpu] =
        ["AGENT", "COMMON", "GPU"].map(|name| variable(&format!("DEP_PERFTAP_{name}_DIR")));
    let (out, target) = (variable("OUT_DIR"), variable("TARGET"));
    fs::copy(agent.join("include/perftap.h"), out.join("perftap.h")).expect("the agent has its header");
    let libraries = libraries(&agent, &gpu);
    // No fuzz target launches a job, and a sanitizer's flags would break the libraries' build.
    if env::var_os("CARGO_CFG_FUZZING").is_some() {
        for library in &libraries {
            fs::write(out.join(format!("lib{}.so", library.name)), "")
                .expect("the build directory is writable");
        }
        return;
    }
    let root = env::var_os("PERFTAP_LIBRARY_BUILD_DIR").map_or_else(|| out.join("preload"), PathBuf::from);
    for source in [&agent.join("src"), &agent.join("include"), &agent.join("Cargo.toml"), &common, &gpu] {
        println!("cargo::rerun-if-changed={}", source.display());
    }
    println!("cargo::rerun-if-env-changed={LINKER_VARIABLE}");
    write_workspace(&root, &libraries, &common);
    for library in &libraries {
        build(&root, library, &target);
        let built = root
            .join("target")
            .join(&target)
            .join(format!("release/lib{}.so", library.name.replace('-', "_")));
        fs::copy(built, out.join(format!("lib{}.so", library.name))).expect("the library was built");
    }
}

fn libraries(agent: &Path, gpu: &Path) -> [SharedLibrary; 3] {
    [
        SharedLibrary {
            name: "perftap",
            source: format!("use perftap_agent as _;\n{STATIC_UNWINDER}"),
            dependencies: format!("perftap-agent = {{ path = {agent:?}, features = [\"preload\"] }}"),
            link_arguments: AGENT_LINK_ARGUMENTS.map(String::from).into(),
        },
        SharedLibrary {
            name: "perftap-gpu",
            source: format!("use tracers as _;\n{STATIC_UNWINDER}"),
            dependencies: format!(
                "tracers = {{ package = \"perftap-gpu\", path = {gpu:?}, features = [\"exports\"] }}"
            ),
            link_arguments: Vec::new(),
        },
        SharedLibrary {
            name: "perftap-rocm",
            source: fs::read_to_string(gpu.join("rocm_tool.rs")).expect("the tracers' crate has this file"),
            dependencies: String::new(),
            link_arguments: Vec::new(),
        },
    ]
}

fn write_workspace(root: &Path, libraries: &[SharedLibrary], common: &Path) {
    for SharedLibrary { name, source, dependencies, .. } in libraries {
        let (directory, crate_name) = (root.join(name), name.replace('-', "_"));
        fs::create_dir_all(&directory).expect("the build directory is writable");
        write_if_changed(&directory.join("lib.rs"), source);
        let manifest = format!(
            r#"[package]
name = "lib{name}"
version = "0.0.0"
edition = "2024"

[lib]
name = "{crate_name}"
path = "lib.rs"
crate-type = ["cdylib"]

[dependencies]
{dependencies}
"#
        );
        write_if_changed(&directory.join("Cargo.toml"), &manifest);
    }
    let members: Vec<&str> = libraries.iter().map(|library| library.name).collect();
    write_if_changed(&root.join("Cargo.toml"), &workspace_manifest(&members, common));
    // A package has the lock file beside its manifest, and a checkout has it one level up.
    let package = variable("CARGO_MANIFEST_DIR");
    if let Some(lock) = package.ancestors().take(2).map(|at| at.join("Cargo.lock")).find(|lock| lock.exists())
    {
        println!("cargo::rerun-if-changed={}", lock.display());
        fs::write(root.join("Cargo.lock"), fs::read(lock).expect("the lock file is readable"))
            .expect("the build directory is writable");
    }
}

fn build(root: &Path, library: &SharedLibrary, target: &Path) {
    // A library's threads and its exit handlers must outlive any `dlclose`.
    let shared_arguments = format!("-Wl,-soname,lib{}.so,-z,nodelete,--as-needed", library.name);
    let link_arguments = library.link_arguments.iter().chain([&shared_arguments]);
    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--release", "--offline", "--quiet", "--target"])
        .arg(target)
        .arg("--manifest-path")
        .arg(root.join(library.name).join("Cargo.toml"))
        .arg("--target-dir")
        .arg(root.join("target"))
        .arg("--")
        .args(link_arguments.map(|argument| format!("-Clink-arg={argument}")))
        .args(env::var(LINKER_VARIABLE).map(|linker| format!("-Clinker={linker}")))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_ENCODED_RUSTFLAGS", compiler_flags())
        // With `abort`, a panic in a library would take the job with it.
        .env("CARGO_PROFILE_RELEASE_PANIC", "unwind")
        .status()
        .expect("Cargo can be run");
    assert!(status.success(), "lib{}.so did not build", library.name);
}

/// Returns the user's flags for the compiler, with ours added.
fn compiler_flags() -> String {
    let users = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let flags: Vec<&str> =
        users.split('\x1f').filter(|flag| !flag.is_empty()).chain([LESS_INLINING]).collect();
    flags.join("\x1f")
}

fn workspace_manifest(members: &[&str], common: &Path) -> String {
    format!(
        r#"[workspace]
resolver = "3"
members = {members:?}

[patch.crates-io]
perftap-common = {{ path = {common:?} }}

[profile.release]
lto = true
# Every process of a job maps the agent's library, and `mlockall` locks all of it.
opt-level = "s"
codegen-units = 1
strip = true

# No sample passes through this crate's loops.
[profile.release.package.perftap-common]
opt-level = "z"
"#
    )
}

/// Leaves an unchanged file alone, because a new modification time would make Cargo rebuild the library.
fn write_if_changed(path: &Path, text: &str) {
    if fs::read_to_string(path).ok().as_deref() != Some(text) {
        fs::write(path, text).expect("the build directory is writable");
    }
}

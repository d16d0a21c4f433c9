//! Tells the controller's build script where this crate's source is, to build its libraries from it.

fn main() {
    // Cargo reuses this script and its output for another copy of the workspace that shares the target
    // directory, such as pip's. So the path is read at run time, and the watched file is named by its
    // absolute path, which makes the output stale for any other copy.
    let directory = std::env::var("CARGO_MANIFEST_DIR").expect("Cargo sets CARGO_MANIFEST_DIR");
    println!("cargo::metadata=dir={directory}");
    println!("cargo::rerun-if-changed={directory}/build.rs");
}

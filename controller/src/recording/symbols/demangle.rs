//! Demangles the symbol names of Rust and C++.

/// Returns the demangled name, or `None` if `name` is not a mangled one. Rust's hash is left out.
pub fn demangle(name: &str) -> Option<String> {
    if let Ok(rust_name) = rustc_demangle::try_demangle(name) {
        return Some(format!("{rust_name:#}"));
    }
    // Without this check, a C function called `f` would be read as the type `float`.
    if !name.starts_with("_Z") {
        return None;
    }
    cpp_demangle::Symbol::new(name).ok()?.demangle().ok()
}

//! Recognises CPython by the name of a file.

/// Whether a path is named like the interpreter or its library, as `/usr/bin/python3.11` is.
pub fn is_interpreter_name(path: &[u8]) -> bool {
    let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    let version = name.strip_prefix(b"lib").unwrap_or(name).strip_prefix(b"python");
    // RHEL's own scripts run under the last of these.
    version.is_some_and(|version| version.first().is_none_or(u8::is_ascii_digit))
        || name.starts_with(b"platform-python")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_interpreter_is_named_like_it() {
        for name in
            ["python", "/v/bin/python3", "python3.14t", "/l/libpython3.9.so.1.0", "platform-python3.6"]
        {
            assert!(is_interpreter_name(name.as_bytes()), "{name}");
        }
        for name in ["/python3/bin/pip", "libtorch_python.so", "pythonic", "_json.cpython-311.so", ""] {
            assert!(!is_interpreter_name(name.as_bytes()), "{name}");
        }
    }
}

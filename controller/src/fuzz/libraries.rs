//! Builds small libraries for the `elf` target to start from, with symbols in each form that is read.

use std::fs;
use std::process::Command;

/// A library with inlined functions, an alias, a cold part and a call through the PLT.
const C_SOURCE: &str = "
    int outside(int);
    static inline int square(int x) { return outside(x) * x; }
    static inline int twice(int x) { return square(x) + square(x + 1); }
    int work(int x) { if (x < 0) __builtin_trap(); return twice(x) + 1; }
    int __work(int) __attribute__((alias(\"work\")));
    int mangled(int) __asm__(\"_ZN5outer5innerIiEEiT_\");
    int mangled(int x) { return twice(x + 2); }
";

/// The tables of a Go program with one function, in the layout of Go 1.`MINOR`. Its second half is on line 11,
/// and is inlined. In a real program, few changes would fall on the bytes that are read.
const GO_SOURCE: &str = r#"
    .text
    code: .fill 16, 1, 0
    end:
    .section .go.buildinfo, "aw"
    .byte 0
    .section .gopclntab, "aw"
    .balign 8
    #if MINOR == 16
    table: .quad 0x08010000fffffffa, 1, 1
    #elif MINOR == 18
    table: .quad 0x08010000fffffff0, 1, 1, 0
    #else
    table: .quad 0x08010000fffffff1, 1, 1, 0
    #endif
    .quad names - table, units - table, files - table, lists - table, index - table
    units: .long 0
    names: .asciz "main.outer"
    inner: .asciz "main.inner"
    files: .asciz "main.go"
    lists: .byte 0
    file_list: .byte 2, 16, 0
    line_list: .byte 22, 8, 2, 8, 0
    inline_list: .byte 0, 8, 2, 8, 0
    .balign 8
    #if MINOR == 16
    index: .quad code, record - index, end
    record: .quad code
    #else
    index: .long 0, record - index, end - code
    record: .long 0
    #endif
    .long 0, 0, 0, 0, file_list - lists, line_list - lists, 3, 0
    #if MINOR >= 20
    .long 9
    #endif
    .long 4 << 24, 0, 0, inline_list - lists
    #if MINOR == 16
    .quad 0, 0, 0, tree
    #else
    .long -1, -1, -1, 0
    #endif
    #if MINOR >= 20
    tree: .long 0, inner - names, 0, 0
    #else
    tree: .long 0, 0, 0, inner - names, 0
    #endif
    #if MINOR >= 26
    .section .go.module, "aw"
    #else
    .section .noptrdata, "aw"
    #endif
    .balign 8
    .quad table, names
    .fill 19, 8, 0
    .quad end, code
    .fill 15, 8, 0
    #if MINOR >= 20
    .quad 0, 0
    #endif
    .quad tree
"#;

/// Copies the sections of the package into the library, which the target takes for its own package.
const SPLIT_DWARF: &str = "
    cc -O2 -fPIC -gdwarf-4 -gsplit-dwarf -c seed.c; $link seed.o; dwp seed.dwo -o seed.dwp
    for name in info.dwo abbrev.dwo line.dwo loc.dwo str.dwo str_offsets.dwo cu_index; do
        objcopy --dump-section .debug_$name=section seed.dwp scratch
        objcopy --add-section .debug_$name=section a.out
    done";

const MINI_DEBUG_INFO: &str = "
    $link seed.c; objcopy --only-keep-debug a.out symbols; xz -0 symbols
    objcopy --strip-all --add-section .gnu_debugdata=symbols.xz a.out";

/// Returns a script's first line, and libraries with DWARF in several forms, stripped, and of Go.
pub fn all() -> Vec<Vec<u8>> {
    let mut seeds = vec![b"#! /usr/bin/env python3\n".to_vec()];
    for flags in ["-gdwarf-5", "-gdwarf-4", "-g -gz", "-s"] {
        seeds.push(build(&format!("$link {flags} seed.c")));
    }
    seeds.extend([SPLIT_DWARF, MINI_DEBUG_INFO].map(build));
    seeds.extend(of_go());
    seeds
}

fn of_go() -> [Vec<u8>; 4] {
    [16, 18, 20, 26].map(|minor| build(&format!("$link -s -DMINOR={minor} seed.S")))
}

/// Runs a script that makes `a.out`, and returns that file.
fn build(script: &str) -> Vec<u8> {
    // Without padding, most changes fall on something that is parsed.
    const LINK: &str = "cc -O2 -fPIC -shared -nostdlib -Wl,--build-id=none,-z,noseparate-code,-z,norelro";
    let directory = tempfile::tempdir().expect("there is a temporary directory");
    for (name, source) in [("seed.c", C_SOURCE), ("seed.S", GO_SOURCE)] {
        fs::write(directory.path().join(name), source).expect("the directory is writable");
    }
    let status = Command::new("sh").args(["-ec", script]).env("link", LINK).current_dir(&directory).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "this needs a C compiler, binutils and xz: {script}"
    );
    fs::read(directory.path().join("a.out")).expect("the compiler has written its output")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::binaries::symbolize_code;

    #[test]
    fn the_seeds_reach_the_readers_that_they_are_for() {
        for seed in of_go() {
            let (_, last) = symbolize_code(&seed).pop_last().unwrap();
            assert_eq!(last.functions, ["main.inner", "main.outer"]);
            assert_eq!(last.line.map(|line| (line.file, line.number)), Some(("main.go".into(), 11)));
        }
        assert!(symbolize_code(&build(SPLIT_DWARF)).values().any(|info| info.functions.len() == 3));
    }
}

//! Looks at a program before it is launched: where it is, and whether it can be preloaded.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use object::read::ReadCache;
use object::read::elf::{Dyn, ElfFile64, ProgramHeader};
use object::{Endianness, Object};

use crate::support::failure::Failure;

/// As deep as the kernel follows `#!` lines.
const MOST_INTERPRETERS: usize = 5;

pub fn locate(command: &OsStr) -> Result<PathBuf, Failure> {
    // With no PATH, `execvp` searches these.
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    which::which_in(command, Some(path), ".").map_err(|_| {
        let name = command.display();
        if command.as_bytes().contains(&b'/') && Path::new(command).exists() {
            Failure::NotExecutable(format!("{name} is not executable; try `chmod +x {name}`"))
        } else {
            Failure::NotFound(format!("{name}: command not found; check its spelling and PATH"))
        }
    })
}

/// Why the library cannot, or had better not, go into this program.
pub fn obstacle_to_preloading(program: &Path) -> Option<&'static str> {
    let scripts = std::iter::successors(Some(program.to_path_buf()), |path| interpreter(path));
    let executable = scripts.take(MOST_INTERPRETERS).last()?;
    let Ok(file) = File::open(&executable) else {
        // A missing interpreter is for `exec` to report.
        return executable.exists().then_some("cannot be read");
    };
    if changes_rights(&executable, &file) {
        return Some("gains privileges when it starts");
    }
    let cache = ReadCache::new(file);
    match ElfFile64::<Endianness, _>::parse(&cache) {
        Ok(elf) => obstacle_in(&elf),
        Err(_) => matches!(object::FileKind::parse(&cache), Ok(object::FileKind::Elf32))
            .then_some("is a 32-bit program"),
    }
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(256).read_to_end(&mut start).ok()?;
    let name = start.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    Some(OsStr::from_bytes(name).into())
}

/// The loader ignores `LD_PRELOAD` for such a program.
fn changes_rights(path: &Path, file: &File) -> bool {
    let (uid, gid) = (nix::unistd::getuid(), nix::unistd::getgid());
    let sets_id = file.metadata().is_ok_and(|found| {
        (found.mode() & libc::S_ISUID != 0 && found.uid() != uid.as_raw())
            || (found.mode() & libc::S_ISGID != 0 && found.gid() != gid.as_raw())
    });
    sets_id
        || (!uid.is_root()
            && xattr::get_deref(path, "security.capability").is_ok_and(|found| found.is_some()))
}

fn obstacle_in<'a>(elf: &ElfFile64<'a, Endianness, &'a ReadCache<File>>) -> Option<&'static str> {
    let (endian, data) = (elf.endian(), elf.data());
    if elf.section_by_name(".go.buildinfo").or_else(|| elf.section_by_name(".note.go.buildid")).is_some() {
        return Some("is a Go program");
    }
    let Some(loader) =
        elf.elf_program_headers().iter().find_map(|segment| segment.interpreter(endian, data).ok()?)
    else {
        return Some("is statically linked");
    };
    if String::from_utf8_lossy(loader).contains("musl") {
        return Some("is linked with musl");
    }
    // A sanitizer's runtime aborts unless it is the first library, and supervises every thread.
    let (entries, names) = elf.elf_section_table().dynamic(endian, data).ok()??;
    let names = elf.elf_section_table().strings(endian, data, names).ok()?;
    let mut needed = entries
        .iter()
        .filter(|entry| entry.d_tag(endian) == object::elf::DT_NEEDED)
        .filter_map(|e| e.string(endian, names).ok());
    let is_sanitizer = |name: &[u8]| {
        [&b"libasan."[..], b"libtsan.", b"libclang_rt."].iter().any(|prefix| name.starts_with(prefix))
    };
    needed.any(is_sanitizer).then_some("is built with a sanitizer")
}

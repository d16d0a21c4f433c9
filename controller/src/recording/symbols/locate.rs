//! Finds a module's file and its debug files, and checks that each is the right one.
//!
//! The check is made on the mapping that is then read, so a file cannot be swapped between the two.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use memmap2::{Mmap, MmapMut};
use object::{Object, ObjectSection};
use perftap_common::process::Pid;
use perftap_common::recording::copies;
use perftap_common::recording::frame::{Identity, Module};
use perftap_common::settings;

use super::debuginfod::{Artifact, Client};
use super::types::{NoCode, SymbolError, to_hex};
use crate::recording::merge::ModuleKey;
use crate::support::files;

/// The contents of a module's file, wherever they were found.
pub struct ModuleFile {
    /// The path at which the job had the module. A debug link is relative to this.
    pub path: PathBuf,
    pub bytes: Mmap,
}

/// Finds the module's own file, or else the copy of its symbols that an agent has left in one of `recordings`,
/// or else the file that a debuginfod server has.
pub fn find_module(
    module: &ModuleKey,
    mapped_by: &BTreeSet<Pid>,
    recordings: &BTreeSet<PathBuf>,
    debuginfod: &Client<'_>,
) -> Result<ModuleFile, SymbolError> {
    let identity = &module.identity;
    if *identity == Identity::Unknown {
        return Err(SymbolError::Unidentified);
    }
    let path = PathBuf::from(OsStr::from_bytes(&module.path));
    let bytes = if path == Path::new(Module::VDSO) {
        read_own_vdso().filter(|bytes| matches!(identity, Identity::BuildId(id) if has_build_id(bytes, id)))
    } else {
        let through_processes = mapped_by.iter().flat_map(|pid| paths_through_process(*pid, &path));
        let mut candidates = std::iter::once(path.clone()).chain(through_processes);
        let find_copy = || recordings.iter().find_map(|recording| open_copy(recording, identity));
        match candidates.find_map(|candidate| open_if_identical(&candidate, identity)) {
            // Stripping a file leaves its build id as it was, so the copy may have symbols that it has lost.
            Some(own) if !has_symbol_table(&own) => {
                find_copy().filter(|copy| has_symbol_table(copy)).or(Some(own))
            }
            own => own.or_else(find_copy),
        }
    };
    let from_server = || match identity {
        Identity::BuildId(id) => find_on_server(id, Artifact::Executable, debuginfod),
        _ => None,
    };
    match bytes.or_else(from_server) {
        Some(bytes) => Ok(ModuleFile { path, bytes }),
        None if path.exists() => Err(SymbolError::Replaced),
        None => Err(SymbolError::Absent),
    }
}

/// Finds a file that has the module's machine code, which neither an agent's copy nor a debug file has.
pub fn find_executable(module: &ModuleKey, debuginfod: &Client<'_>) -> Result<ModuleFile, NoCode> {
    let identity = &module.identity;
    let path = PathBuf::from(OsStr::from_bytes(&module.path));
    let open = |candidate: &Path| open_if_identical(candidate, identity).filter(|bytes| has_code(bytes));
    let in_debug_directory = || {
        let name = path.file_name()?;
        debug_directories().iter().find_map(|directory| open(&directory.join(name)))
    };
    let bytes = match identity {
        Identity::BuildId(id) if path == Path::new(Module::VDSO) => {
            read_own_vdso().filter(|bytes| has_build_id(bytes, id))
        }
        Identity::BuildId(id) => open(&path)
            .or_else(in_debug_directory)
            .or_else(|| find_on_server(id, Artifact::Executable, debuginfod)),
        _ => open(&path),
    };
    match bytes {
        Some(bytes) => Ok(ModuleFile { path, bytes }),
        None if !matches!(identity, Identity::BuildId(_)) => Err(NoCode::Unidentified),
        None if !path.exists() => Err(NoCode::Absent),
        None if map(&path).is_none() => Err(NoCode::Unreadable),
        None => Err(NoCode::Replaced),
    }
}

/// Returns when the module's own file was written, if it is still at its path.
pub fn modified_time(module: &ModuleKey) -> Option<SystemTime> {
    let path = Path::new(OsStr::from_bytes(&module.path));
    open_if_identical(path, &module.identity)?;
    path.metadata().ok()?.modified().ok()
}

/// Finds the separate debug file of the module at `path`. A server is asked only if no file here has its DWARF.
pub fn find_debug_file(module: &object::File<'_>, path: &Path, debuginfod: &Client<'_>) -> Option<Mmap> {
    let installed = find_installed_debug_file(module, path);
    let parsed = installed.as_deref().and_then(|bytes| object::File::parse(bytes).ok());
    if has_dwarf(module) || parsed.as_ref().is_some_and(has_dwarf) {
        return installed;
    }
    let build_id = module.build_id().ok().flatten();
    build_id.and_then(|id| find_on_server(id, Artifact::DebugInfo, debuginfod)).or(installed)
}

/// Returns the header of the file's `.debug_info`. An agent's copy keeps it even if it leaves out the contents.
pub fn debug_info_section<'a, 'f>(file: &'f object::File<'a>) -> Option<object::Section<'a, 'f>> {
    [".debug_info", ".zdebug_info"].into_iter().find_map(|name| file.section_by_name(name))
}

pub fn has_dwarf(file: &object::File<'_>) -> bool {
    debug_info_section(file).is_some_and(|section| section.file_range().is_some())
}

/// Finds a debug file on this machine, by the module's build id or its `.gnu_debuglink`.
fn find_installed_debug_file(module: &object::File<'_>, path: &Path) -> Option<Mmap> {
    let build_id = module.build_id().ok().flatten();
    if let Some(bytes) = build_id.and_then(find_by_build_id) {
        return Some(bytes);
    }
    let (name, checksum) = module.gnu_debuglink().ok()??;
    let directories = directories_of_debug_files(path.parent()?);
    let is_right = |bytes: &Mmap| match build_id {
        Some(id) => has_build_id(bytes, id),
        None => crc32fast::hash(bytes) == checksum,
    };
    let candidates = directories.iter().map(|directory| directory.join(OsStr::from_bytes(name)));
    candidates
        .filter(|candidate| candidate != path)
        .filter_map(|candidate| Some(map(&candidate)?.1))
        .find(is_right)
}

/// Finds the supplementary file, to which `dwz` has moved what the debug files of a package have in common.
pub fn find_supplement(debug_file: &object::File<'_>, debuginfod: &Client<'_>) -> Option<Mmap> {
    let (path, build_id) = debug_file.gnu_debugaltlink().ok()??;
    open_if_identical(Path::new(OsStr::from_bytes(path)), &Identity::BuildId(build_id.into()))
        .or_else(|| find_by_build_id(build_id))
        .or_else(|| find_on_server(build_id, Artifact::DebugInfo, debuginfod))
}

/// Finds the `.dwp` file of the module at `path`. Each of its units has an id, which is checked when it is read.
pub fn find_package(path: &Path) -> Option<Mmap> {
    let mut name = path.file_name()?.to_owned();
    name.push(".dwp");
    places_of_split_file(path, &name).find_map(|candidate| Some(map(&candidate)?.1))
}

/// Maps the files that may be a `.dwo` file of the module at `path`, which the compiler wrote as `written`.
pub fn find_split_objects(path: &Path, written: &Path) -> Vec<Mmap> {
    let moved = places_of_split_file(path, written.file_name().unwrap_or_default());
    let candidates = std::iter::once(written.to_path_buf()).chain(moved);
    candidates.filter_map(|candidate| Some(map(&candidate)?.1)).collect()
}

/// Returns the paths that a file of split DWARF may have: beside its module, or below a debug directory.
fn places_of_split_file(module: &Path, name: &OsStr) -> impl Iterator<Item = PathBuf> {
    directories_of_debug_files(module.parent().unwrap_or(module))
        .into_iter()
        .map(move |directory| directory.join(name))
}

/// Returns the directories in which a debug file is looked for by name, for a module in `parent`.
fn directories_of_debug_files(parent: &Path) -> Vec<PathBuf> {
    let mut directories = vec![parent.to_path_buf(), parent.join(".debug")];
    for root in debug_directories() {
        directories.extend([root.join(parent.strip_prefix("/").unwrap_or(parent)), root]);
    }
    directories
}

fn find_on_server(build_id: &[u8], artifact: Artifact, debuginfod: &Client<'_>) -> Option<Mmap> {
    let identity = Identity::BuildId(build_id.into());
    debuginfod.find(build_id, artifact, |path| open_if_identical(path, &identity))
}

/// Returns the paths through which a running process may give a file that is deleted or in a container.
fn paths_through_process(pid: Pid, path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    let in_its_root = process.join("root").join(path.strip_prefix("/").unwrap_or(path));
    let mapped = fs::read_dir(process.join("map_files")).into_iter().flatten().flatten();
    [in_its_root, process.join("exe")].into_iter().chain(mapped.map(|entry| entry.path()))
}

fn find_by_build_id(build_id: &[u8]) -> Option<Mmap> {
    let hex = to_hex(build_id);
    let relative = format!(".build-id/{}/{}.debug", hex.get(..2)?, hex.get(2..)?);
    let identity = Identity::BuildId(build_id.into());
    debug_directories().iter().find_map(|root| open_if_identical(&root.join(&relative), &identity))
}

/// Returns the roots under which debug files are looked for: the user's, and then the system's.
fn debug_directories() -> Vec<PathBuf> {
    let chosen = std::env::var_os(settings::DEBUG_DIRS).unwrap_or_default();
    std::env::split_paths(&chosen).filter(|path| path.is_dir()).chain(["/usr/lib/debug".into()]).collect()
}

/// Maps the file at `path`, if it has that identity.
fn open_if_identical(path: &Path, identity: &Identity) -> Option<Mmap> {
    let (file, bytes) = map(path)?;
    let is_identical = match identity {
        Identity::BuildId(id) => has_build_id(&bytes, id),
        _ => Identity::of_file(&file.metadata().ok()?) == *identity,
    };
    is_identical.then_some(bytes)
}

/// Maps the copy of a module's symbols that an agent has left in a recording.
fn open_copy(recording: &Path, identity: &Identity) -> Option<Mmap> {
    let path = copies::directory(recording).join(copies::file_name(identity)?);
    match identity {
        Identity::BuildId(_) => open_if_identical(&path, identity),
        // Without a build id, only the copy's name says which file it is a copy of.
        _ => map(&path).map(|(_, bytes)| bytes),
    }
}

fn map(path: &Path) -> Option<(File, Mmap)> {
    let file = files::open_regular(path).ok()?.into_inner();
    // SAFETY: a file that is rewritten meanwhile gives a parser wrong bytes, which it checks, and a
    // truncated one gives a SIGBUS. That is accepted in the controller, where it cannot harm a job.
    let bytes = unsafe { Mmap::map(&file) }.ok()?;
    Some((file, bytes))
}

fn has_code(bytes: &[u8]) -> bool {
    let Ok(file) = object::File::parse(bytes) else { return false };
    file.sections()
        .any(|section| section.kind() == object::SectionKind::Text && section.file_range().is_some())
}

fn has_symbol_table(bytes: &[u8]) -> bool {
    object::File::parse(bytes).is_ok_and(|file| file.symbol_table().is_some())
}

fn has_build_id(bytes: &[u8], id: &[u8]) -> bool {
    object::File::parse(bytes).is_ok_and(|file| file.build_id().is_ok_and(|found| found == Some(id)))
}

/// Copies this process's vDSO. The vDSO has no file, but all processes under one kernel have the same.
fn read_own_vdso() -> Option<Mmap> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().find(|line| line.ends_with(Module::VDSO))?;
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
    let mut bytes = MmapMut::map_anon((end - start) as usize).ok()?;
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, start).ok()?;
    bytes.make_read_only().ok()
}

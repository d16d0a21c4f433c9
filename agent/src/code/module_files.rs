//! Opens the very file behind a mapping, whatever has happened to its path since it was mapped.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use perftap_common::clock;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Identity, changed_unix_ns};

use super::address_space::{MappedFile, Mapping, VDSO, parse_maps};
use crate::kernel::Kernel;
use crate::proc::Address;
use crate::unwind::IndexedImage;
use crate::unwind::image::{Image, ImageSource};

/// What was found behind a mapping.
pub enum MappedContents {
    Elf(IndexedImage, Identity),
    /// The file is not an ELF file. Some runtimes keep their generated code in such a file.
    NotElf,
    /// The bytes that were mapped cannot be read any more.
    Unavailable,
}

/// Opens what `mapping` maps: by its path, else through the process's links in `/proc`, else in its memory.
pub fn open_mapped(kernel: &dyn Kernel, pid: Pid, mapping: &Mapping, file: &MappedFile) -> MappedContents {
    if file.path == VDSO {
        // The vDSO is the same in every process, and our own can always be read.
        // SAFETY: the call only reads a value that the kernel gave this process at its start.
        let header = Address(unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) });
        return from_memory(kernel, "/proc/thread-self/mem", header, None);
    }
    let seen_unix_ns = clock::unix_ns().saturating_sub(clock::monotonic_ns().saturating_sub(file.seen_ns));
    for path in paths_to(pid, &file.path) {
        if let Some((opened, metadata)) = open_inode(path, file.inode) {
            // A later change means that the file was rewritten in place, or that a new file has the
            // old inode number. Either way the mapped bytes are gone.
            if changed_unix_ns(&metadata) > seen_unix_ns {
                return MappedContents::Unavailable;
            }
            return from_file(opened, &metadata);
        }
    }
    // The path leads to another file now, but the process still holds the old one.
    let map_file = format!("/proc/{pid}/map_files/{:x}-{:x}", mapping.start.0, mapping.end.0);
    for link in [format!("/proc/{pid}/exe"), map_file] {
        if let Some((opened, metadata)) = open_inode(link.into(), file.inode) {
            return from_file(opened, &metadata);
        }
    }
    match find_mapped_header(kernel, pid, mapping, file) {
        Some(header) => from_memory(kernel, &format!("/proc/{pid}/mem"), header, Some(mapping)),
        None => MappedContents::Unavailable,
    }
}

/// Returns the address of the file's ELF header in the process, if `mapping` is still in place.
fn find_mapped_header(
    kernel: &dyn Kernel,
    pid: Pid,
    mapping: &Mapping,
    file: &MappedFile,
) -> Option<Address> {
    let maps = kernel.read(&format!("/proc/{pid}/maps")).ok()?;
    let lines: Vec<_> =
        parse_maps(&maps).filter(|line| line.inode == file.inode && line.start <= mapping.start).collect();
    if mapping.start >= lines.last()?.end {
        return None;
    }
    lines.iter().rfind(|line| line.offset == FileOffset(0)).map(|line| line.start)
}

/// Returns the two ways to a path that a process has mapped: below our root, and below the process's.
pub fn paths_to(pid: Pid, path: &[u8]) -> [PathBuf; 2] {
    let path = OsStr::from_bytes(path);
    let mut below_its_root = OsString::from(format!("/proc/{pid}/root"));
    below_its_root.push(path);
    [path.into(), below_its_root.into()]
}

/// Opens `path` if it is a regular file with that inode number.
pub fn open_inode(path: PathBuf, inode: u64) -> Option<(File, Metadata)> {
    open_if(path, |metadata| metadata.ino() == inode)
}

/// Opens `path` if it is a regular file that passes `is_wanted`.
pub fn open_if(path: PathBuf, is_wanted: impl Fn(&Metadata) -> bool) -> Option<(File, Metadata)> {
    let is_wanted_file = |metadata: &Metadata| metadata.is_file() && is_wanted(metadata);
    // The path is checked before it is opened too, because opening a device or a FIFO can have effects.
    path.metadata().ok().filter(is_wanted_file)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let metadata = file.metadata().ok().filter(is_wanted_file)?;
    Some((file, metadata))
}

fn from_file(file: File, metadata: &Metadata) -> MappedContents {
    identify(Image::open(ImageSource::File(Arc::new(file))), Identity::of_file(metadata))
}

/// Opens the image whose ELF header can be read at `header`, and to which `code` belongs if it is given.
fn from_memory(
    kernel: &dyn Kernel,
    memory_path: &str,
    header: Address,
    code: Option<&Mapping>,
) -> MappedContents {
    let Ok(memory) = kernel.open(memory_path) else { return MappedContents::Unavailable };
    let mut image = Image::open(ImageSource::Memory { memory, header });
    if let (Some(image), Some(code)) = (&mut image, code) {
        image.place_by_code(code.start, code.offset);
    }
    identify(image, Identity::Unknown)
}

/// Indexes an image, whose identity is its build id if it has one, and otherwise `fallback`.
fn identify(image: Option<Image>, fallback: Identity) -> MappedContents {
    let Some(image) = image else { return MappedContents::NotElf };
    let identity = image.build_id().map_or(fallback, Identity::BuildId);
    MappedContents::Elf(IndexedImage::new(image), identity)
}

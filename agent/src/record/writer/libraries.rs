//! Holds open the libraries that a program is linked with. Once a deploy has replaced one, an
//! ordinary user has no other way to its file.
//!
//! Libraries from `dlopen` are not held. The job may unload those, and a descriptor would then
//! keep it from unmounting their file system.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use perftap_common::process::Pid;

use crate::code::address_space::parse_maps;
use crate::code::module_files::{open_if, open_inode, paths_to};
use crate::kernel::Kernel;
use crate::perf::descriptor_pool::spare_descriptors;
use crate::unwind::image::{Image, ImageSource, Linkage};

/// Only this many of a process's executable mappings are examined.
const MAX_MAPPINGS: usize = 1024;

#[derive(Default)]
pub struct Libraries {
    /// The program that the libraries belong to.
    program: Option<FileId>,
    held: Vec<HeldLibrary>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct FileId {
    device: u64,
    inode: u64,
}

struct HeldLibrary {
    path: Vec<u8>,
    file: Arc<File>,
}

impl Libraries {
    /// Opens the libraries of the program that `pid` runs. If that is the same program as at the last call,
    /// this costs only a `stat`.
    pub fn hold(&mut self, kernel: &dyn Kernel, pid: Pid) {
        let id = |metadata: &Metadata| Some(FileId { device: metadata.dev(), inode: metadata.ino() });
        let is_new = |metadata: &Metadata| id(metadata) != self.program;
        let Some((program, metadata)) = open_if(format!("/proc/{pid}/exe").into(), is_new) else { return };
        *self = Self { program: id(&metadata), held: Vec::new() };

        let maps = kernel.read(&format!("/proc/{pid}/maps")).unwrap_or_default();
        let open = |path, inode| paths_to(pid, path).into_iter().find_map(|path| open_inode(path, inode));
        let code = parse_maps(&maps).filter(|line| line.is_executable && line.file.inode != 0);
        let mut mapped = Vec::new();
        for line in code.take(MAX_MAPPINGS) {
            if let Some((file, _)) = open(line.path, line.file.inode) {
                mapped.push((line, read_linkage(file)));
            }
        }

        // The search is breadth first, so that the limit leaves out the most indirect libraries.
        let (mut needed, mut next) = (read_linkage(program).needed, 0);
        let max_held = spare_descriptors(kernel) / 4;
        while next < needed.len() && self.held.len() < max_held {
            let name = &needed[next];
            next += 1;
            let Some(at) = mapped.iter().position(|(line, linkage)| match &linkage.soname {
                Some(soname) => soname == name,
                None => file_name(line.path) == file_name(name),
            }) else {
                continue;
            };
            let (line, linkage) = mapped.swap_remove(at);
            needed.extend(linkage.needed);
            if let Some((file, _)) = open(line.path, line.file.inode) {
                self.held.push(HeldLibrary { path: line.path.into(), file: Arc::new(file) });
            }
        }
    }

    /// Returns the file that `path` named when the libraries were opened.
    pub fn file(&self, path: &[u8]) -> Option<Arc<File>> {
        self.held.iter().find(|library| library.path == path).map(|library| Arc::clone(&library.file))
    }
}

/// Reads a file's soname and the libraries that it needs.
fn read_linkage(file: File) -> Linkage {
    Image::open(ImageSource::File(Arc::new(file))).and_then(|image| image.linkage()).unwrap_or_default()
}

fn file_name(path: &[u8]) -> Option<&[u8]> {
    path.rsplit(|byte| *byte == b'/').next()
}

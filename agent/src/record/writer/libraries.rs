//! Holds open the libraries that a program is linked with. Once a deploy has replaced one, an
//! ordinary user has no other way to its file.
//!
//! Libraries from `dlopen` are not held. The job may unload those, and our descriptor would then
//! keep it from unmounting their file system.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use perftap_common::process::Pid;

use crate::code::modules::{open_if, open_inode, paths_to};
use crate::code::space::parse_maps;
use crate::kernel::Kernel;
use crate::sources::cpu::spare_descriptors;
use crate::unwind::image::{Image, Linkage, Source};

/// Only so many of a process's mappings are examined.
const MOST_MAPPINGS: usize = 1024;

#[derive(Default)]
pub struct Libraries {
    /// The device and inode of the program that they belong to.
    program: Option<(u64, u64)>,
    /// Each with its path.
    held: Vec<(Vec<u8>, Arc<File>)>,
}

impl Libraries {
    /// Does nothing more than a `stat` unless the process has another program than at the last call.
    pub fn hold(&mut self, kernel: &dyn Kernel, pid: Pid) {
        let id = |metadata: &Metadata| Some((metadata.dev(), metadata.ino()));
        let is_new = |metadata: &Metadata| id(metadata) != self.program;
        let Some((program, metadata)) = open_if(format!("/proc/{pid}/exe").into(), is_new) else { return };
        *self = Self { program: id(&metadata), held: Vec::new() };

        let maps = kernel.read(&format!("/proc/{pid}/maps")).unwrap_or_default();
        let open = |path, inode| paths_to(pid, path).into_iter().find_map(|path| open_inode(path, inode));
        let code = parse_maps(&maps).filter(|line| line.is_executable && line.inode != 0);
        let mut mapped = Vec::new();
        for line in code.take(MOST_MAPPINGS) {
            if let Some((file, _)) = open(line.path, line.inode) {
                mapped.push((line, linkage(file)));
            }
        }

        // The search is breadth first, so that the limit leaves out the most indirect libraries.
        let (mut needed, mut next) = (linkage(program).needed, 0);
        while next < needed.len() && self.held.len() < spare_descriptors(kernel) / 4 {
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
            if let Some((file, _)) = open(line.path, line.inode) {
                self.held.push((line.path.into(), Arc::new(file)));
            }
        }
    }

    /// The file that `path` had when it was opened.
    pub fn file(&self, path: &[u8]) -> Option<Arc<File>> {
        self.held.iter().find(|(held, _)| held == path).map(|(_, file)| Arc::clone(file))
    }
}

fn linkage(file: File) -> Linkage {
    Image::without_index(Source::File(Arc::new(file))).and_then(|image| image.linkage()).unwrap_or_default()
}

fn file_name(path: &[u8]) -> Option<&[u8]> {
    path.rsplit(|byte| *byte == b'/').next()
}

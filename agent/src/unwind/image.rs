//! An ELF file, read piece by piece with `pread`.
//!
//! Nothing is mapped, since a mapped file that someone truncates would be a SIGBUS in the job, and
//! next to nothing is kept, so a library of any size costs the same.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{Dyn, FileHeader, NoteIterator, ProgramHeader, SectionHeader};
use object::{NativeEndian as Native, Pod};
use perftap_common::recording::frame::FileOffset;

use super::Index;
use crate::code::Address;

/// No header table, note or unwind entry of a sound file is longer.
const LONGEST_PIECE: u64 = 1 << 20;
const LONGEST_LIBRARY_NAME: u64 = 1024;

/// An address as the file itself gives it, before the loader moves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkAddress(pub u64);

pub enum Source {
    File(Arc<File>),
    /// A process's memory, for a file that is no longer on disk.
    Memory {
        memory: File,
        header: Address,
    },
    #[cfg(any(test, fuzzing))]
    Bytes(Vec<u8>),
}

pub struct Image {
    source: Source,
    pub header: FileHeader64<Native>,
    pub segments: Vec<ProgramHeader64<Native>>,
    pub index: Option<Index>,
}

pub struct Sections {
    pub headers: Vec<SectionHeader64<Native>>,
    names: Vec<u8>,
}

impl Sections {
    pub fn name(&self, section: &SectionHeader64<Native>) -> &[u8] {
        until_nul(self.names.get(section.sh_name(Native) as usize..).unwrap_or_default())
    }
}

/// What the dynamic section says of libraries.
#[derive(Default)]
pub struct Linkage {
    pub soname: Option<Vec<u8>>,
    pub needed: Vec<Vec<u8>>,
}

impl Image {
    /// `None` unless it is a 64-bit ELF file of this machine's byte order.
    pub fn new(source: Source) -> Option<Self> {
        let mut image = Self::without_index(source)?;
        image.index = Index::of(&image);
        Some(image)
    }

    /// Reads the headers alone, since indexing a static program takes a read for each function.
    pub fn without_index(source: Source) -> Option<Self> {
        let header = *read_table::<FileHeader64<Native>>(&source, 0, 1)?.first()?;
        if !header.is_supported() || header.endian().is_err() {
            return None;
        }
        let segments = read_table(&source, header.e_phoff(Native), header.e_phnum(Native).into())?;
        Some(Self { source, header, segments, index: None })
    }

    pub fn file(&self) -> Option<&Arc<File>> {
        if let Source::File(file) = &self.source { Some(file) } else { None }
    }

    pub fn entry(&self) -> LinkAddress {
        LinkAddress(self.header.e_entry(Native))
    }

    fn loads(&self) -> impl Iterator<Item = &ProgramHeader64<Native>> {
        self.segments.iter().filter(|segment| segment.p_type(Native) == elf::PT_LOAD)
    }

    pub fn link_address(&self, offset: FileOffset) -> Option<LinkAddress> {
        self.loads().find_map(|load| {
            let within =
                offset.0.checked_sub(load.p_offset(Native)).filter(|at| *at < load.p_filesz(Native))?;
            load.p_vaddr(Native).checked_add(within).map(LinkAddress)
        })
    }

    /// Reads up to `length` bytes, fewer where their segment ends.
    pub fn read(&self, address: LinkAddress, length: u64) -> Option<Vec<u8>> {
        let (load, within) = self.loads().find_map(|load| {
            Some((
                load,
                address.0.checked_sub(load.p_vaddr(Native)).filter(|at| *at < load.p_filesz(Native))?,
            ))
        })?;
        let position = match self.source {
            Source::Memory { .. } => address.0.checked_sub(self.link_address(FileOffset(0))?.0)?,
            _ => load.p_offset(Native).checked_add(within)?,
        };
        self.source.read(position, length.min(load.p_filesz(Native) - within))
    }

    pub fn build_id(&self) -> Option<Vec<u8>> {
        self.segments.iter().filter(|segment| segment.p_type(Native) == elf::PT_NOTE).find_map(|segment| {
            let bytes = self.read(LinkAddress(segment.p_vaddr(Native)), segment.p_filesz(Native))?;
            let notes =
                NoteIterator::<FileHeader64<Native>>::new(Native, segment.p_align(Native), &bytes).ok()?;
            notes
                .map_while(Result::ok)
                .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(Native) == elf::NT_GNU_BUILD_ID)
                .map(|note| note.desc().to_vec())
        })
    }

    pub fn eh_frame_hdr(&self) -> Option<LinkAddress> {
        let segment = self.segments.iter().find(|segment| segment.p_type(Native) == elf::PT_GNU_EH_FRAME)?;
        Some(LinkAddress(segment.p_vaddr(Native)))
    }

    /// Where `.eh_frame` is, and its length.
    pub fn eh_frame(&self) -> Option<(LinkAddress, u64)> {
        let sections = self.sections()?;
        let section = sections.headers.iter().find(|section| sections.name(section) == b".eh_frame")?;
        Some((LinkAddress(section.sh_addr(Native)), section.sh_size(Native)))
    }

    /// Only a file has section headers.
    pub fn sections(&self) -> Option<Sections> {
        if matches!(self.source, Source::Memory { .. }) {
            return None;
        }
        let headers: Vec<SectionHeader64<Native>> =
            read_table(&self.source, self.header.e_shoff(Native), self.header.e_shnum(Native).into())?;
        let names = headers.get(usize::from(self.header.e_shstrndx(Native).0))?;
        let names = self.source.read(names.sh_offset(Native), names.sh_size(Native))?;
        Some(Sections { headers, names })
    }

    /// `None` for a static program.
    pub fn linkage(&self) -> Option<Linkage> {
        let segment = self.segments.iter().find(|segment| segment.p_type(Native) == elf::PT_DYNAMIC)?;
        let bytes = self.read(LinkAddress(segment.p_vaddr(Native)), segment.p_filesz(Native))?;
        let entries: &[Dyn64<Native>] = object::slice_from_all_bytes(&bytes).ok()?;
        let values = |tag| entries.iter().filter(move |e| e.tag(Native) == tag).map(|e| e.val(Native));
        let strings = values(elf::DT_STRTAB).next()?;
        let string = |offset| {
            let bytes = self.read(LinkAddress(strings.checked_add(offset)?), LONGEST_LIBRARY_NAME)?;
            Some(until_nul(&bytes).to_vec())
        };
        Some(Linkage {
            soname: values(elf::DT_SONAME).find_map(string),
            needed: values(elf::DT_NEEDED).filter_map(string).collect(),
        })
    }
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}

impl Source {
    fn read(&self, position: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (length <= LONGEST_PIECE).then_some(length as usize)?];
        match self {
            Self::File(file) => file.read_exact_at(&mut bytes, position).ok()?,
            Self::Memory { memory, header } => {
                memory.read_exact_at(&mut bytes, header.0.checked_add(position)?).ok()?
            }
            #[cfg(any(test, fuzzing))]
            Self::Bytes(all) => bytes.copy_from_slice(all.get(position as usize..)?.get(..length as usize)?),
        }
        Some(bytes)
    }
}

fn read_table<T: Pod>(source: &Source, position: u64, count: usize) -> Option<Vec<T>> {
    let bytes = source.read(position, (count * size_of::<T>()) as u64)?;
    object::slice_from_all_bytes(&bytes).ok().map(<[T]>::to_vec)
}

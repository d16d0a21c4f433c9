//! Reads an ELF file piece by piece, with `pread`.
//!
//! Nothing is mapped, because a mapped file that someone truncates would raise SIGBUS in the job.
//! Only the file header and the program headers are kept, so a library of any size costs the same memory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{Dyn, FileHeader, NoteIterator, ProgramHeader, SectionHeader};
use object::{NativeEndian as Native, Pod};
use perftap_common::recording::frame::FileOffset;

use crate::proc::Address;

/// No header table, note or CFI entry of a well-formed file is longer than this.
const MAX_READ_BYTES: u64 = 1 << 20;
const MAX_LIBRARY_NAME_BYTES: u64 = 1024;

/// A virtual address as the ELF file states it, before the loader adds its bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkAddress(pub u64);

/// Where the bytes of an image are read from.
pub enum ImageSource {
    File(Arc<File>),
    /// A process's memory, for the vDSO or a file that is no longer on disk.
    Memory {
        /// The process's `/proc/PID/mem`.
        memory: File,
        /// The address at which the ELF header is mapped.
        header: Address,
    },
    #[cfg(any(test, feature = "fuzzing"))]
    Bytes(Vec<u8>),
}

/// An open ELF file.
pub struct Image {
    source: ImageSource,
    pub header: FileHeader64<Native>,
    pub segments: Vec<ProgramHeader64<Native>>,
}

/// The section headers of an image, with their string table.
pub struct Sections {
    pub headers: Vec<SectionHeader64<Native>>,
    names: Vec<u8>,
}

impl Sections {
    pub fn name(&self, section: &SectionHeader64<Native>) -> &[u8] {
        until_nul(self.names.get(section.sh_name(Native) as usize..).unwrap_or_default())
    }

    pub fn find(&self, name: &[u8]) -> Option<&SectionHeader64<Native>> {
        self.headers.iter().find(|section| self.name(section) == name)
    }
}

/// The `DT_SONAME` and `DT_NEEDED` entries of a dynamic section.
#[derive(Default)]
pub struct Linkage {
    pub soname: Option<Vec<u8>>,
    pub needed: Vec<Vec<u8>>,
}

impl Image {
    /// Reads the headers. Returns `None` unless the source is a 64-bit ELF file of this machine's byte order.
    pub fn open(source: ImageSource) -> Option<Self> {
        let header = *read_array::<FileHeader64<Native>>(&source, 0, 1)?.first()?;
        if !header.is_supported() || header.endian().is_err() {
            return None;
        }
        let segments = read_array(&source, header.e_phoff(Native), header.e_phnum(Native).into())?;
        Some(Self { source, header, segments })
    }

    /// Corrects the address of an image in memory, given that the code from `offset` on is mapped at `start`.
    ///
    /// Several segments can begin in a file's first page, above all with pages of 64 KiB. The mapping of each
    /// of them then shows the ELF header, but only the first is at the image's address.
    pub fn place_by_code(&mut self, start: Address, offset: FileOffset) {
        let code = self.load_segments().find(|segment| {
            let end = segment.p_offset(Native).saturating_add(segment.p_filesz(Native));
            segment.p_flags(Native).0 & elf::PF_X.0 != 0 && offset.0 < end
        });
        let (Some(code), Some(first)) = (code, self.link_address(FileOffset(0))) else { return };
        let linked_start = code.p_vaddr(Native).wrapping_sub(code.p_offset(Native)).wrapping_add(offset.0);
        if let ImageSource::Memory { header, .. } = &mut self.source {
            *header = Address(start.0.wrapping_sub(linked_start).wrapping_add(first.0));
        }
    }

    pub fn entry_point(&self) -> LinkAddress {
        LinkAddress(self.header.e_entry(Native))
    }

    fn load_segments(&self) -> impl Iterator<Item = &ProgramHeader64<Native>> {
        self.segments.iter().filter(|segment| segment.p_type(Native) == elf::PT_LOAD)
    }

    /// Translates an offset in the file. Returns `None` if no segment loads that offset.
    pub fn link_address(&self, offset: FileOffset) -> Option<LinkAddress> {
        self.load_segments().find_map(|segment| {
            let within = offset.0.checked_sub(segment.p_offset(Native))?;
            if within >= segment.p_filesz(Native) {
                return None;
            }
            segment.p_vaddr(Native).checked_add(within).map(LinkAddress)
        })
    }

    /// Reads `length` bytes, or fewer if their segment ends sooner.
    pub fn read(&self, address: LinkAddress, length: u64) -> Option<Vec<u8>> {
        let (segment, within) = self.load_segments().find_map(|segment| {
            let within = address.0.checked_sub(segment.p_vaddr(Native))?;
            (within < segment.p_filesz(Native)).then_some((segment, within))
        })?;
        let position = match self.source {
            ImageSource::Memory { .. } => address.0.checked_sub(self.link_address(FileOffset(0))?.0)?,
            _ => segment.p_offset(Native).checked_add(within)?,
        };
        self.source.read(position, length.min(segment.p_filesz(Native) - within))
    }

    /// Returns the contents of the GNU build id note.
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

    /// Returns the address of `.eh_frame_hdr`.
    pub fn eh_frame_hdr(&self) -> Option<LinkAddress> {
        let segment = self.segments.iter().find(|segment| segment.p_type(Native) == elf::PT_GNU_EH_FRAME)?;
        Some(LinkAddress(segment.p_vaddr(Native)))
    }

    /// Reads exactly `length` bytes of a section that is not loaded.
    pub fn read_from_file(&self, position: u64, length: u64) -> Option<Vec<u8>> {
        self.source.read(position, length)
    }

    /// Reads the section headers. An image in memory has none, because they are not loaded.
    pub fn sections(&self) -> Option<Sections> {
        if matches!(self.source, ImageSource::Memory { .. }) {
            return None;
        }
        let headers: Vec<SectionHeader64<Native>> =
            read_array(&self.source, self.header.e_shoff(Native), self.header.e_shnum(Native).into())?;
        let names = headers.get(usize::from(self.header.e_shstrndx(Native).0))?;
        let names = self.source.read(names.sh_offset(Native), names.sh_size(Native))?;
        Some(Sections { headers, names })
    }

    /// Reads the dynamic section. Returns `None` for a static program.
    pub fn linkage(&self) -> Option<Linkage> {
        let segment = self.segments.iter().find(|segment| segment.p_type(Native) == elf::PT_DYNAMIC)?;
        let bytes = self.read(LinkAddress(segment.p_vaddr(Native)), segment.p_filesz(Native))?;
        let entries: &[Dyn64<Native>] = object::slice_from_all_bytes(&bytes).ok()?;
        let values =
            |tag| entries.iter().filter(move |entry| entry.tag(Native) == tag).map(|entry| entry.val(Native));
        let string_table = values(elf::DT_STRTAB).next()?;
        let read_string = |offset| {
            let bytes = self.read(LinkAddress(string_table.checked_add(offset)?), MAX_LIBRARY_NAME_BYTES)?;
            Some(until_nul(&bytes).to_vec())
        };
        Some(Linkage {
            soname: values(elf::DT_SONAME).find_map(read_string),
            needed: values(elf::DT_NEEDED).filter_map(read_string).collect(),
        })
    }
}

pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

pub fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    bytes.get(offset..)?.first_chunk().copied().map(u64::from_ne_bytes)
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}

impl ImageSource {
    fn read(&self, position: u64, length: u64) -> Option<Vec<u8>> {
        if length > MAX_READ_BYTES {
            return None;
        }
        let mut bytes = vec![0; length as usize];
        match self {
            Self::File(file) => file.read_exact_at(&mut bytes, position).ok()?,
            Self::Memory { memory, header } => {
                memory.read_exact_at(&mut bytes, header.0.checked_add(position)?).ok()?
            }
            #[cfg(any(test, feature = "fuzzing"))]
            Self::Bytes(all) => bytes.copy_from_slice(all.get(position as usize..)?.get(..length as usize)?),
        }
        Some(bytes)
    }
}

fn read_array<T: Pod>(source: &ImageSource, position: u64, count: usize) -> Option<Vec<T>> {
    let bytes = source.read(position, (count * size_of::<T>()) as u64)?;
    object::slice_from_all_bytes(&bytes).ok().map(<[T]>::to_vec)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// The file is laid out as by lld, whose code segment begins in the same page of the file as its headers.
    #[test]
    fn an_image_in_memory_is_placed_by_its_code_when_two_mappings_show_its_header() {
        const PAGE_BYTES: u64 = 64 << 10;
        let segment =
            |flags: u64, offset, address| [1 | flags << 32, offset, address, address, 0x200, 0x200, 0];
        let mut words = vec![0x0001_0102_464c_457f, 0, 0x0001_00b7_0003, 0, 64, 0, 0x0038_0040 << 32, 2];
        words.extend(segment(4, 0, 0));
        words.extend(segment(5, 0x200, PAGE_BYTES + 0x200));
        let mut page: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        page.resize(0x200, 0);
        page.extend(b"code");
        page.resize(PAGE_BYTES as usize, 0);
        let mut memory = tempfile::tempfile().unwrap();
        memory.write_all(&page.repeat(2)).unwrap();

        let mut image = Image::open(ImageSource::Memory { memory, header: Address(PAGE_BYTES) }).unwrap();
        image.place_by_code(Address(PAGE_BYTES), FileOffset(0));
        assert_eq!(image.read(LinkAddress(PAGE_BYTES + 0x200), 4).unwrap(), b"code");
    }
}

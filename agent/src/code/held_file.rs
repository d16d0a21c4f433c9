//! An open file of a module, with the means to tell later whether it still has the bytes that were mapped.

use std::fs::{File, Metadata};
use std::hash::{BuildHasher, Hasher};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use perftap_common::recording::frame::{Identity, changed_unix_ns};

use crate::unwind::image::{Image, ImageSource};

/// A file with no build id is recognised by its length and by this much at each of its ends. A linker puts
/// the dynamic symbols at the start, and the symbol table and the section headers at the end.
const HASHED_BYTES: u64 = 512 << 10;
const CHUNK_BYTES: u64 = 32 << 10;

#[derive(Clone)]
pub struct HeldFile {
    pub file: Arc<File>,
    /// This is the build id if the file has one.
    pub identity: Identity,
    length: u64,
    changed_unix_ns: u64,
    /// The hash of the file's ends, if it has no build id.
    hash: Option<u64>,
}

impl HeldFile {
    /// Returns `None` unless it is an ELF file. `metadata` must have been read before this call.
    pub fn identify(file: Arc<File>, metadata: &Metadata) -> Option<Self> {
        let build_id = Image::open(ImageSource::File(Arc::clone(&file)))?.build_id();
        let hash = if build_id.is_none() { hash_ends(&file, metadata.len()) } else { None };
        Some(Self {
            file,
            identity: build_id.map_or(Identity::of_file(metadata), Identity::BuildId),
            length: metadata.len(),
            changed_unix_ns: changed_unix_ns(metadata),
            hash,
        })
    }

    pub fn image(&self) -> Option<Image> {
        Image::open(ImageSource::File(Arc::clone(&self.file)))
    }

    /// Whether the file has the bytes that it had when it was identified. Its times cannot tell, since `touch`,
    /// `chmod`, a new link and its removal all change them, and `cp -p` sets the mtime back.
    pub fn is_intact(&self) -> bool {
        let Some(now) = self.file.metadata().ok().filter(|now| now.len() == self.length) else {
            return false;
        };
        if changed_unix_ns(&now) == self.changed_unix_ns {
            return true;
        }
        match &self.identity {
            Identity::BuildId(id) => self.image().and_then(|image| image.build_id()).as_ref() == Some(id),
            _ => self.hash.is_some() && hash_ends(&self.file, self.length) == self.hash,
        }
    }
}

fn hash_ends(file: &File, length: u64) -> Option<u64> {
    let mut hasher = foldhash::quality::FixedState::default().build_hasher();
    let mut buffer = vec![0; CHUNK_BYTES as usize];
    let mut offset = 0;
    while offset < length {
        let chunk = &mut buffer[..CHUNK_BYTES.min(length - offset) as usize];
        file.read_exact_at(chunk, offset).ok()?;
        hasher.write(chunk);
        offset += CHUNK_BYTES;
        if offset == HASHED_BYTES {
            offset = offset.max(length.saturating_sub(HASHED_BYTES));
        }
    }
    Some(hasher.finish())
}

//! Decompresses debug sections, and caches the results between runs.
//!
//! Decompressing the sections of libc's debug file takes ten times as long as all else in a `stop`.

use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use object::{CompressionFormat, Object, ObjectSection};
use perftap_common::private;

use super::types::to_hex;
use crate::support::cache::{self, BOOT_ID};
use crate::support::files;

/// The sizes of the sections that are cached. A smaller one is decompressed as quickly as it is looked
/// for, and a larger one would evict all others.
const CACHED_SECTION_BYTES: Range<u64> = 64 << 10..64 << 20;
const MAX_CACHE_BYTES: u64 = 256 << 20;

/// A section that claims to grow more than zlib can make it grow, or past this size, is not decompressed.
const MAX_RATIO: u64 = 1100;
const MAX_SECTION_BYTES: u64 = 16 << 30;

/// The contents of a section: borrowed from its file, decompressed into memory, or mapped from the cache.
pub type SectionBytes<'a> = Box<dyn AsRef<[u8]> + Send + Sync + 'a>;

/// Returns the decompressed contents of the section with that name.
pub fn load_section<'a>(file: &object::File<'a>, name: &str) -> Option<SectionBytes<'a>> {
    let section = file.section_by_name(name)?.compressed_data().ok()?;
    if section.uncompressed_size
        > (section.data.len() as u64).saturating_mul(MAX_RATIO).min(MAX_SECTION_BYTES)
    {
        return None;
    }
    let is_cacheable = section.format != CompressionFormat::None
        && CACHED_SECTION_BYTES.contains(&section.uncompressed_size);
    let path = if is_cacheable { cache_path(file, section.data) } else { None };
    if let Some(cached) = path.as_deref().and_then(cache::map_file)
        && cached.len() as u64 == section.uncompressed_size
    {
        return Some(Box::new(cached));
    }
    let bytes = section.decompress().ok()?;
    if let Some(path) = path
        && let Err(error) = store(&path, &bytes)
    {
        log::info!("cannot keep {name} inflated: {error}");
    }
    Some(Box::new(bytes))
}

/// Returns the path at which a compressed section of `file` is cached.
///
/// The build id is not enough, since one build can have several debug files, as after `dwz`. Their sections
/// differ in length, or at the end of the compressed data, where zlib has its checksum. The boot id is in
/// the name because a crash can leave a file of the right length that holds only zeros.
fn cache_path(file: &object::File<'_>, compressed: &[u8]) -> Option<PathBuf> {
    static DIRECTORY: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let directory = cache::directory()?.join("inflated");
        private::create_directories(&directory).ok()?;
        Some(directory)
    });
    let build_id = file.build_id().ok()??;
    let build_id = to_hex(&build_id[..build_id.len().min(32)]);
    let tail_hash = crc32fast::hash(compressed.rchunks(4096).next()?);
    Some(DIRECTORY.as_ref()?.join(format!("{build_id}-{}-{tail_hash:08x}-{}", compressed.len(), *BOOT_ID)))
}

fn store(path: &Path, bytes: &[u8]) -> io::Result<()> {
    evict_oldest(path.parent().unwrap_or(path), MAX_CACHE_BYTES - bytes.len() as u64)?;
    files::replace(path, bytes, files::PRIVATE)
}

/// Removes the oldest files of a directory, until the rest take at most `max_bytes`.
fn evict_oldest(directory: &Path, max_bytes: u64) -> io::Result<()> {
    let describe = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let mut oldest_first: Vec<_> = fs::read_dir(directory)?.flatten().filter_map(describe).collect();
    oldest_first.sort();
    let mut room = max_bytes;
    for (_, length, path) in oldest_first.into_iter().rev() {
        if length <= room {
            room -= length;
        } else {
            // This fails if another perftap has removed the file first, which is just as good.
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn the_oldest_files_are_evicted_first() {
        let directory = tempfile::tempdir().unwrap();
        for (name, seconds) in [("middle", 2), ("new", 3), ("old", 1)] {
            let file = fs::File::create(directory.path().join(name)).unwrap();
            file.set_len(10)
                .and_then(|()| file.set_modified(UNIX_EPOCH + Duration::from_secs(seconds)))
                .unwrap();
        }
        evict_oldest(directory.path(), 25).unwrap();
        assert_eq!(
            ["old", "middle", "new"].map(|name| directory.path().join(name).exists()),
            [false, true, true]
        );
    }
}

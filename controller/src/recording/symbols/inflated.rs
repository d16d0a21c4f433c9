//! Keeps debug sections inflated between runs. Inflating libc's takes ten times as long as all else in a `stop`.

use std::borrow::Cow;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use object::{CompressionFormat, Object, ObjectSection};
use perftap_common::private;

use super::locate::hex;
use crate::support::cache::{self, BOOT_ID};
use crate::support::files;

/// A smaller section is inflated as quickly as it is looked for, and a larger one would push out all others.
const KEPT_BYTES: std::ops::Range<u64> = 64 << 10..64 << 20;
const ALL_BYTES: u64 = 256 << 20;

pub type Bytes<'a> = Box<dyn AsRef<[u8]> + Send + Sync + 'a>;

pub fn section<'a>(file: &object::File<'a>, name: &str) -> Option<Bytes<'a>> {
    let packed = file.section_by_name(name)?.compressed_data().ok()?;
    let is_kept = packed.format != CompressionFormat::None && KEPT_BYTES.contains(&packed.uncompressed_size);
    let path = is_kept.then(|| place(file.build_id().ok()??, packed.data)).flatten();
    if let Some(kept) =
        path.as_deref().and_then(cache::map).filter(|kept| kept.len() as u64 == packed.uncompressed_size)
    {
        return Some(Box::new(kept));
    }
    let bytes: Cow<'a, [u8]> = packed.decompress().ok()?;
    if let Some(Err(error)) = path.map(|path| keep(&path, &bytes)) {
        log::info!("cannot keep {name} inflated: {error}");
    }
    Some(Box::new(bytes))
}

/// Its name has the boot in it, since a crash can leave a file of the right length that holds zeros.
///
/// One build can have several debug files, as after `dwz`. They differ in length or at the end of
/// what is packed, where zlib has its checksum.
fn place(build_id: &[u8], packed: &[u8]) -> Option<PathBuf> {
    static DIRECTORY: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let directory = cache::directory()?.join("inflated");
        private::create_directories(&directory).ok().map(|()| directory)
    });
    let (build, end) =
        (hex(&build_id[..build_id.len().min(32)]), crc32fast::hash(packed.rchunks(4096).next()?));
    Some(DIRECTORY.as_ref()?.join(format!("{build}-{}-{end:08x}-{}", packed.len(), *BOOT_ID)))
}

fn keep(path: &Path, bytes: &[u8]) -> io::Result<()> {
    make_room(path.parent().unwrap_or(path), ALL_BYTES - bytes.len() as u64)?;
    files::replace(path, bytes, files::PRIVATE)
}

/// Removes the oldest files until at most `room` bytes are left.
fn make_room(directory: &Path, mut room: u64) -> io::Result<()> {
    let describe = |entry: fs::DirEntry| {
        let found = entry.metadata().ok()?;
        Some((found.modified().ok()?, found.len(), entry.path()))
    };
    let mut files: Vec<_> = fs::read_dir(directory)?.flatten().filter_map(describe).collect();
    files.sort();
    for (_, bytes, path) in files.into_iter().rev() {
        match room.checked_sub(bytes) {
            Some(left) => room = left,
            // Another perftap may have removed it first.
            None => drop(fs::remove_file(path)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn the_oldest_go_first() {
        let directory = tempfile::tempdir().unwrap();
        for (name, seconds) in [("middle", 2), ("new", 3), ("old", 1)] {
            let file = fs::File::create(directory.path().join(name)).unwrap();
            file.set_len(10)
                .and_then(|()| file.set_modified(UNIX_EPOCH + Duration::from_secs(seconds)))
                .unwrap();
        }
        make_room(directory.path(), 25).unwrap();
        assert_eq!(
            ["old", "middle", "new"].map(|name| directory.path().join(name).exists()),
            [false, true, true]
        );
    }
}

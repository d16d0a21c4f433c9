//! Finds and reads a source file, and judges whether it is still the one that the job's code was made from.

use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use super::types::SourceOrigin;
use crate::support::files;

/// The largest sources that people read, such as SQLite's in one file, have under a third of this.
const MAX_SOURCE_BYTES: u64 = 32 << 20;

pub struct SourceFile {
    /// The path at which it was found.
    pub path: PathBuf,
    pub freshness: Freshness,
    bytes: Vec<u8>,
    /// The offset at which each line begins, and then the length of the file.
    line_starts: Vec<u32>,
}

/// What is known of whether a source file has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// It has the checksum that the compiler recorded.
    SameChecksum,
    OtherChecksum,
    /// There is no checksum, and the file was last modified before the code was made from it, as far as is known.
    NotModifiedLater,
    ModifiedLater,
}

/// Why a source file cannot be shown. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
pub enum NoSource {
    #[error("is not here; --source-dir names a directory that has it")]
    Absent,
    #[error("is not a file: Python compiled this code from memory")]
    NotAFile,
    #[error("cannot be read at {}: {error}; --source-dir names a directory that has it", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
}

impl SourceFile {
    pub fn new(path: PathBuf, bytes: Vec<u8>, freshness: Freshness) -> Self {
        let mut line_starts = vec![0];
        let mut end = 0;
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            end += line.len() as u32;
            line_starts.push(end);
        }
        Self { path, freshness, bytes, line_starts }
    }

    pub fn line_count(&self) -> u32 {
        self.line_starts.len() as u32 - 1
    }

    /// Returns a line without its end. The first has the number 1.
    pub fn line(&self, number: u32) -> Option<String> {
        let end = *self.line_starts.get(number as usize)?;
        let start = self.line_starts[number.checked_sub(1)? as usize];
        let text = String::from_utf8_lossy(&self.bytes[start as usize..end as usize]);
        Some(text.trim_start_matches('\u{feff}').trim_end().into())
    }
}

/// Finds the file that the debug information or the interpreter calls `recorded`: below each of `directories`, and
/// then at its own path. `compiled_by` is the latest time at which the code can have been made from it.
pub fn find_source(
    recorded: &str,
    origin: Option<&SourceOrigin>,
    directories: &[PathBuf],
    compiled_by: Option<SystemTime>,
) -> Result<SourceFile, NoSource> {
    if recorded.starts_with('<') && recorded.ends_with('>') {
        return Err(NoSource::NotAFile);
    }
    let own_path = origin.map_or(Path::new(""), |origin| &origin.compilation_directory).join(recorded);
    let mut outcome = Err(NoSource::Absent);
    for path in candidates(&own_path, directories) {
        let (bytes, modified) = match read(&path) {
            Ok(file) => file,
            Err(error) => {
                let is_absent =
                    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory);
                if !is_absent && matches!(outcome, Err(NoSource::Absent)) {
                    outcome = Err(NoSource::Unreadable { path, error });
                }
                continue;
            }
        };
        let freshness = match origin.and_then(|origin| origin.md5) {
            Some(md5) if has_checksum(&bytes, md5) => Freshness::SameChecksum,
            Some(_) => Freshness::OtherChecksum,
            None if compiled_by.is_some_and(|time| modified > time) => Freshness::ModifiedLater,
            None => Freshness::NotModifiedLater,
        };
        // A later candidate may have the right checksum.
        if freshness != Freshness::OtherChecksum {
            return Ok(SourceFile::new(path, bytes, freshness));
        }
        if outcome.is_err() {
            outcome = Ok(SourceFile::new(path, bytes, freshness));
        }
    }
    outcome
}

/// Returns the paths to try: each ending of `path` below each directory, the longest first, and then `path` itself.
fn candidates(path: &Path, directories: &[PathBuf]) -> Vec<PathBuf> {
    let mut names = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => names.push(name),
            Component::ParentDir => _ = names.pop(),
            _ => {}
        }
    }
    let mut candidates = Vec::new();
    for first in 0..names.len() {
        let ending = PathBuf::from_iter(&names[first..]);
        candidates.extend(directories.iter().map(|directory| directory.join(&ending)));
    }
    candidates.push(path.components().collect());
    candidates
}

/// The GNU assembler writes a checksum as a little-endian number, which reverses its bytes.
fn has_checksum(bytes: &[u8], recorded: [u8; 16]) -> bool {
    let actual = md5::compute(bytes).0;
    actual == recorded || actual.iter().eq(recorded.iter().rev())
}

fn read(path: &Path) -> io::Result<(Vec<u8>, SystemTime)> {
    let mut file = files::open_regular(path)?;
    if file.limit() > MAX_SOURCE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_SOURCE_BYTES >> 20)));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok((bytes, file.get_ref().metadata()?.modified()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moved_file_is_looked_for_by_the_longest_ending_of_its_path_first() {
        let found = candidates(Path::new("/old/build/../src/./a.c"), &["new".into()]);
        let expected = ["new/old/src/a.c", "new/src/a.c", "new/a.c", "/old/build/../src/a.c"];
        assert_eq!(found, expected.map(PathBuf::from));
    }

    #[test]
    fn a_checksum_matches_in_either_order_of_its_bytes() {
        let of_abc = 0x9001_5098_3cd2_4fb0_d696_3f7d_28e1_7f72_u128;
        assert!(has_checksum(b"abc", of_abc.to_be_bytes()) && has_checksum(b"abc", of_abc.to_le_bytes()));
        assert!(!has_checksum(b"abd", of_abc.to_be_bytes()));
    }

    #[test]
    fn lines_are_counted_from_one_whatever_ends_them() {
        let file = SourceFile::new("a.c".into(), b"one\r\n\nthree".into(), Freshness::SameChecksum);
        let lines = [0, 1, 2, 3, 4].map(|number| file.line(number));
        assert_eq!(lines, [None, Some("one".into()), Some(String::new()), Some("three".into()), None]);
        assert_eq!(file.line_count(), 3);
    }
}

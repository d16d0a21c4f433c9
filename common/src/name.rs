//! Names of sessions and of their shared-memory segments.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where Linux keeps POSIX shared memory.
pub const SHM_DIRECTORY: &str = "/dev/shm";

const BOARD_PREFIX: &str = "perftap-board.";

/// With the prefixes that are put before it, a name must fit a file name's 255 bytes.
const MAX_NAME_BYTES: usize = 200;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{name:?} cannot name a shared-memory segment, because {fault}; \
     choose up to {MAX_NAME_BYTES} letters, digits, '.', '_' or '-'"
)]
pub struct BadName {
    name: String,
    fault: &'static str,
}

fn check(name: &str) -> Result<(), BadName> {
    let fault = match name {
        "" => "it is empty",
        "." | ".." => "it names a directory",
        _ if name.len() > MAX_NAME_BYTES => "it is too long",
        _ if name.contains('/') => "it contains '/'",
        _ if name.contains(char::is_control) => "it contains a control character",
        _ => return Ok(()),
    };
    Err(BadName { name: name.chars().take(60).collect(), fault })
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SessionName(String);

impl SessionName {
    /// The name of a session that is called after its program.
    pub fn after_program(program: &Path) -> Self {
        let base = program.file_name().unwrap_or_default().to_string_lossy();
        let plain = |c: char| if c.is_ascii_alphanumeric() || "._-+".contains(c) { c } else { '_' };
        let name: String = base.chars().map(plain).take(64).collect();
        name.parse().unwrap_or_else(|_| Self("job".into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Where the session records unless it is told otherwise, relative to where it is launched.
    pub fn default_output(&self) -> PathBuf {
        format!("perftap-{self}").into()
    }
}

impl FromStr for SessionName {
    type Err = BadName;

    fn from_str(name: &str) -> Result<Self, BadName> {
        let name = name.trim();
        check(name).map(|()| Self(name.into()))
    }
}

impl fmt::Display for SessionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The name of the segment that holds a session's command word.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment(String);

impl Segment {
    pub fn of(uid: u32, session: &SessionName) -> Self {
        Self(format!("perftap.{uid}.{session}"))
    }

    /// The segment that AMD's controller uses for `--session NAME`.
    pub fn of_rocsys(name: &str) -> Self {
        let letters = name.bytes().filter(u8::is_ascii_alphabetic);
        Self(
            (111 * letters.map(|letter| u64::from(letter.to_ascii_lowercase() - b'a' + 1)).sum::<u64>())
                .to_string(),
        )
    }

    /// The segment whose board has this name in `/dev/shm`, if it is a board's name.
    pub fn from_board_name(file_name: &str) -> Option<Self> {
        file_name.strip_prefix(BOARD_PREFIX).map(|name| Self(name.into()))
    }

    pub fn board_name(&self) -> String {
        format!("{BOARD_PREFIX}{self}")
    }

    pub fn word_path(&self) -> PathBuf {
        Path::new(SHM_DIRECTORY).join(&self.0)
    }

    pub fn board_path(&self) -> PathBuf {
        Path::new(SHM_DIRECTORY).join(self.board_name())
    }
}

impl FromStr for Segment {
    type Err = BadName;

    /// Takes the name verbatim, but for the leading slash that `shm_open` allows.
    fn from_str(name: &str) -> Result<Self, BadName> {
        let name = name.strip_prefix('/').unwrap_or(name);
        check(name).map(|()| Self(name.into()))
    }
}

impl fmt::Display for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_names_that_no_segment_can_have() {
        for name in ["", "  ", "a/b", "..", "a\nb", "a\0b", &"x".repeat(201)] {
            assert!(name.parse::<SessionName>().is_err(), "{name:?}");
        }
    }

    #[test]
    fn derives_amds_names() {
        assert_eq!(
            ["abc", "test", "A-b_C 1"].map(|name| Segment::of_rocsys(name).to_string()),
            ["666", "7104", "666"]
        );
    }

    #[test]
    fn the_longest_name_still_fits_its_board() {
        let name = "x".repeat(MAX_NAME_BYTES).parse().unwrap();
        assert!(Segment::of(u32::MAX, &name).board_name().len() <= 255);
    }

    #[test]
    fn names_a_session_after_any_program() {
        let name = |program: &str| SessionName::after_program(Path::new(program)).to_string();
        assert_eq!(name("/usr/bin/python3.12"), "python3.12");
        assert_eq!(name("./my job"), "my_job");
        assert_eq!(name("/"), "job");
    }
}

//! The names of sessions and of their shared-memory segments.
//!
//! A session has two files in `/dev/shm`. The *segment* holds the command word, which other tools may
//! write too. The *board* holds the rest of the control state, and is named after the segment.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The directory in which Linux keeps POSIX shared memory.
pub const SHM_DIRECTORY: &str = "/dev/shm";

const BOARD_PREFIX: &str = "perftap-board.";

/// With the prefixes that are put before it, a name must fit a file name's 255 bytes.
const MAX_NAME_BYTES: usize = 200;

/// The error for a name that no file in `/dev/shm` can have.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{name:?} cannot name a shared-memory segment, because {reason}; \
     choose up to {MAX_NAME_BYTES} letters, digits, '.', '_' or '-'"
)]
pub struct BadName {
    name: String,
    reason: &'static str,
}

fn validate(name: &str) -> Result<(), BadName> {
    let reason = match name {
        "" => "it is empty",
        "." | ".." => "it names a directory",
        _ if name.len() > MAX_NAME_BYTES => "it is too long",
        _ if name.contains('/') => "it contains '/'",
        _ if name.contains(char::is_control) => "it contains a control character",
        _ => return Ok(()),
    };
    Err(BadName { name: name.chars().take(60).collect(), reason })
}

/// The name by which users refer to a session.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SessionName(String);

impl SessionName {
    /// Returns the default name of a session that runs `program`.
    pub fn after_program(program: &Path) -> Self {
        let base = program.file_name().unwrap_or_default().to_string_lossy();
        let sanitize = |c: char| if c.is_ascii_alphanumeric() || "._-+".contains(c) { c } else { '_' };
        let name: String = base.chars().map(sanitize).take(64).collect();
        name.parse().unwrap_or_else(|_| Self("job".into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the default directory of the recording, relative to where the session is launched.
    pub fn default_output(&self) -> PathBuf {
        format!("perftap-{self}").into()
    }
}

impl FromStr for SessionName {
    type Err = BadName;

    fn from_str(name: &str) -> Result<Self, BadName> {
        let name = name.trim();
        validate(name).map(|()| Self(name.into()))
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
    /// Returns the default segment of a user's session.
    pub fn of(uid: u32, session: &SessionName) -> Self {
        Self(format!("perftap.{uid}.{session}"))
    }

    /// Returns the uid and the session's name, if this is a default segment.
    pub fn user_and_session(&self) -> Option<(u32, &str)> {
        let (uid, session) = self.0.strip_prefix("perftap.")?.split_once('.')?;
        Some((uid.parse().ok()?, session))
    }

    /// Returns the segment that AMD's controller uses for `--session NAME`. Its name is 111 times the
    /// sum of the letters' positions in the alphabet.
    pub fn of_rocsys(name: &str) -> Self {
        let letters = name.bytes().filter(u8::is_ascii_alphabetic);
        let sum: u64 = letters.map(|letter| u64::from(letter.to_ascii_lowercase() - b'a' + 1)).sum();
        Self((111 * sum).to_string())
    }

    /// Returns the segment whose board has this name in `/dev/shm`, or `None` if it is not a board's name.
    pub fn from_board_name(file_name: &str) -> Option<Self> {
        file_name.strip_prefix(BOARD_PREFIX).map(|name| Self(name.into()))
    }

    pub fn board_name(&self) -> String {
        format!("{BOARD_PREFIX}{self}")
    }

    /// Returns the path of the segment itself, which holds the command word.
    pub fn word_path(&self) -> PathBuf {
        Path::new(SHM_DIRECTORY).join(&self.0)
    }

    pub fn board_path(&self) -> PathBuf {
        Path::new(SHM_DIRECTORY).join(self.board_name())
    }
}

impl FromStr for Segment {
    type Err = BadName;

    /// Takes the name verbatim, except for the leading slash that `shm_open` allows.
    fn from_str(name: &str) -> Result<Self, BadName> {
        let name = name.strip_prefix('/').unwrap_or(name);
        validate(name).map(|()| Self(name.into()))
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

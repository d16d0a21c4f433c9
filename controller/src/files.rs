//! Files that another process may be reading while we write them.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

/// In one step, so that a reader has the old contents or the new.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(contents)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    Ok(file.persist(path).map(drop)?)
}

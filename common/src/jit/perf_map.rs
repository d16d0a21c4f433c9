//! Parses a *perf map*: the file `/tmp/perf-PID.map`, each of whose lines is `START SIZE NAME`.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, Read};
use std::os::unix::fs::MetadataExt;

use super::{MAX_NAME_BYTES, Naming};
use crate::private;
use crate::process::Pid;

/// A line is truncated to this length, which has room for its two numbers.
pub const MAX_LINE_BYTES: usize = MAX_NAME_BYTES + 40;

/// Returns the path of a map in `directory`, which is some process's `/tmp`.
pub fn path(directory: &str, pid: Pid) -> String {
    format!("{directory}/perf-{pid}.map")
}

/// Opens a map. Anyone can write to `/tmp`, so it must belong to our user or to the process's, which is `uid`.
pub fn open(path: &str, uid: u32) -> Option<(File, Metadata)> {
    let file = private::options().write(false).open(path).ok()?;
    let metadata = file.metadata().ok().filter(Metadata::is_file)?;
    [uid, nix::unistd::geteuid().as_raw()].contains(&metadata.uid()).then_some((file, metadata))
}

pub struct MapLine<'a> {
    pub start: u64,
    pub length: u32,
    pub name: &'a [u8],
}

/// Parses a line without its end. The numbers are hexadecimal.
pub fn parse_line(line: &[u8]) -> Option<MapLine<'_>> {
    let mut fields = line.splitn(3, |byte| *byte == b' ');
    let mut number =
        || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?.trim_start_matches("0x"), 16).ok();
    let (start, length) = (number()?, u32::try_from(number()?).ok().filter(|length| *length > 0)?);
    Some(MapLine { start, length, name: fields.next()? })
}

/// Gives `naming` the complete lines of a map.
pub fn read(mut map: &mut dyn BufRead, naming: &mut Naming<'_>) -> io::Result<()> {
    let mut line = Vec::new();
    loop {
        line.clear();
        (&mut map).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") && map.skip_until(b'\n')? == 0 {
            return Ok(());
        }
        if let Some(MapLine { start, length, name }) = parse_line(line.trim_ascii_end()) {
            naming.add(start, length.into(), Some(name), None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::frame::GeneratedCode;

    #[test]
    fn an_address_that_two_functions_have_had_gets_no_name() {
        let long = "x".repeat(5000);
        let map =
            format!("10 8 same\n0x10 0x8 same\n20 8 old\n24 8 new\n30 8 {long}\n40 8 after\n50 8 unfini");
        let code = [0x10, 0x18, 0x20, 0x24, 0x30, 0x40, 0x50].map(|address| GeneratedCode {
            pid: Pid(1),
            address,
            time_ns: 0,
        });
        let mut naming = Naming::new(&code);
        read(&mut map.as_bytes(), &mut naming).unwrap();
        let names: Vec<_> = (0..code.len()).map(|index| naming.name(index)).collect();
        let truncated = &long[..MAX_LINE_BYTES - "30 8 ".len()];
        assert_eq!(names, [Some("same"), None, Some("old"), None, Some(truncated), Some("after"), None]);
    }
}

//! Parses a *jitdump*: the file `jit-PID.dump`, whose records say when each function was put where.
//!
//! Linux specifies it in `tools/perf/Documentation/jitdump-specification.txt`. A runtime announces the file by
//! mapping it as executable.

use std::io::{self, BufRead, Read};

use super::{MAX_NAME_BYTES, Naming};

const MAGIC: u32 = 0x4a69_5444;
const FILE_HEADER_BYTES: usize = 40;
/// With this flag, the times are in the CPU's own ticks, and cannot be compared with those of samples.
const ARCH_TIMESTAMP: u64 = 1;

/// A record begins with its kind (4 bytes), its whole length (4) and its time (8).
const RECORD_HEADER_BYTES: usize = 16;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;

/// The offsets of fields after a record's header.
const LOAD_ADDRESS: usize = 16;
const LOAD_LENGTH: usize = 24;
const LOAD_NAME: usize = 40;
const MOVE_ADDRESS: usize = 24;
const MOVE_LENGTH: usize = 32;

/// Whether a mapped file is a jitdump, which perf too tells by its name.
pub fn is_path_of_one(path: &[u8]) -> bool {
    let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    name.starts_with(b"jit-") && name.ends_with(b".dump")
}

/// Gives `naming` the functions of a jitdump, up to its end or its first malformed record. Its clock is
/// `clock_offset_ns` ahead of that of the samples.
pub fn read(dump: &mut dyn BufRead, clock_offset_ns: i64, naming: &mut Naming<'_>) -> io::Result<()> {
    let mut bytes = Vec::new();
    read_up_to(dump, FILE_HEADER_BYTES, &mut bytes)?;
    let (Some(MAGIC), Some(header_length), Some(flags)) =
        (u32_at(&bytes, 0), u32_at(&bytes, 8), u64_at(&bytes, 32))
    else {
        return Ok(());
    };
    skip(dump, (header_length as usize).saturating_sub(FILE_HEADER_BYTES))?;
    loop {
        read_up_to(dump, RECORD_HEADER_BYTES, &mut bytes)?;
        let length = u32_at(&bytes, 4).and_then(|length| (length as usize).checked_sub(RECORD_HEADER_BYTES));
        let (Some(kind), Some(length), Some(time)) = (u32_at(&bytes, 0), length, u64_at(&bytes, 8)) else {
            return Ok(());
        };
        let loaded_ns =
            (flags & ARCH_TIMESTAMP == 0).then(|| time.wrapping_sub(clock_offset_ns.cast_unsigned()));
        // A runtime writes through a buffer, so its latest record may have a name and lack the rest.
        read_up_to(dump, length.min(LOAD_NAME + MAX_NAME_BYTES), &mut bytes)?;
        add_record(kind, &bytes, loaded_ns, naming);
        skip(dump, length - bytes.len())?;
    }
}

fn add_record(kind: u32, body: &[u8], loaded_ns: Option<u64>, naming: &mut Naming<'_>) -> Option<()> {
    match kind {
        CODE_LOAD => {
            let text = body.get(LOAD_NAME..)?;
            let is_truncated = text.len() == MAX_NAME_BYTES;
            let end = text.iter().position(|byte| *byte == 0).or(is_truncated.then_some(text.len()));
            let name = end.map(|end| &text[..end]);
            naming.add(u64_at(body, LOAD_ADDRESS)?, u64_at(body, LOAD_LENGTH)?, name, loaded_ns);
        }
        // The record has no name, but it shows that the function which was at this address has gone.
        CODE_MOVE => naming.add(u64_at(body, MOVE_ADDRESS)?, u64_at(body, MOVE_LENGTH)?, None, loaded_ns),
        _ => {}
    }
    Some(())
}

fn read_up_to(dump: &mut dyn BufRead, length: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
    bytes.clear();
    dump.take(length as u64).read_to_end(bytes).map(drop)
}

fn skip(dump: &mut dyn BufRead, mut length: usize) -> io::Result<()> {
    while length > 0 {
        let step = dump.fill_buf()?.len().min(length);
        if step == 0 {
            break;
        }
        dump.consume(step);
        length -= step;
    }
    Ok(())
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..)?.first_chunk().copied().map(u64::from_ne_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::Pid;
    use crate::recording::frame::GeneratedCode;

    fn record(kind: u32, time: u64, words: &[u64], rest: &[u8]) -> Vec<u8> {
        let length = (RECORD_HEADER_BYTES + size_of_val(words) + rest.len()) as u32;
        let mut bytes = [kind.to_ne_bytes(), length.to_ne_bytes()].concat();
        bytes.extend([time].iter().chain(words).flat_map(|word| word.to_ne_bytes()));
        bytes.extend(rest);
        bytes
    }

    fn load(time: u64, address: u64, name: &str) -> Vec<u8> {
        record(CODE_LOAD, time, &[0, address, address, 16, 0], &[name.as_bytes(), &[0; 17]].concat())
    }

    /// Returns a dump whose clock is 1,000 ns ahead.
    fn dump(flags: u64) -> Vec<u8> {
        let header = [MAGIC, 1, 48, 0, 0, 0, 0, 0].map(u32::to_ne_bytes).concat();
        let parts = [
            header,
            [flags, 0].map(u64::to_ne_bytes).concat(),
            load(1100, 0x100, "first"),
            record(2, 1100, &[0x100; 500], b""),
            load(1100, 0x200, "overwritten"),
            load(1200, 0x100, "second"),
            record(CODE_MOVE, 1200, &[0, 0x200, 0x900, 0x200, 16, 0], b""),
            load(1200, 0x300, "last"),
        ];
        parts.concat()
    }

    /// Returns the names of some samples, with a dash for each that has none.
    fn names(mut dump: &[u8]) -> String {
        let code =
            [(0x100, 99), (0x100, 100), (0x100, 200), (0x110, 200), (0x20f, 199), (0x20f, 200), (0x300, 200)]
                .map(|(address, time_ns)| GeneratedCode { pid: Pid(1), address, time_ns });
        let mut naming = Naming::new(&code);
        read(&mut dump, 1000, &mut naming).unwrap();
        (0..code.len()).map(|index| naming.name(index).unwrap_or("-")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_sample_gets_the_name_of_what_was_there_at_its_time() {
        assert_eq!(names(&dump(0)), "- first second - overwritten - last");
    }

    #[test]
    fn without_comparable_times_a_reused_address_has_no_name() {
        assert_eq!(names(&dump(ARCH_TIMESTAMP)), "- - - - - - last");
    }

    #[test]
    fn a_record_that_is_cut_short_counts_once_its_name_is_whole() {
        let dump = dump(0);
        for length in 0..dump.len() {
            let expected = if length >= dump.len() - 16 { " last" } else { " -" };
            assert!(names(&dump[..length]).ends_with(expected), "after {length} bytes");
        }
    }
}

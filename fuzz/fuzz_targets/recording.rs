//! Fuzzes the reader of window files.
#![no_main]

use perftap_common::recording::codec;
use perftap_common::recording::window_file::WindowFile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = WindowFile::read(bytes);

    // A fuzzer would never find a valid checksum. So the bytes are also taken for recording frames that
    // have only a kind, a length and a payload, and the checksums are added here.
    let (mut file, mut rest) = (codec::header(), bytes);
    while let [kind, length, after @ ..] = rest {
        let (payload, after) = after.split_at(after.len().min((*length).into()));
        let frame = [&(payload.len() as u32).to_le_bytes()[..], &[*kind], payload].concat();
        file.extend(crc32fast::hash(&frame).to_le_bytes().into_iter().chain(frame));
        rest = after;
    }
    if let Ok(contents) = WindowFile::read(&file) {
        for sample in &contents.profile.samples {
            assert!(
                contents
                    .profile
                    .stack(sample.node)
                    .all(|location| (location as usize) < contents.profile.locations.len())
            );
        }
    }
});

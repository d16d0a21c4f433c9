//! The recording's reader.
#![no_main]

use perftap_common::recording::codec;
use perftap_common::recording::part::Part;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Part::read(bytes);

    // The same bytes again as frames with sound checksums, which a fuzzer would never find: a
    // kind, a length and a payload.
    let (mut file, mut rest) = (codec::header(), bytes);
    while let [kind, length, after @ ..] = rest {
        let (payload, after) = after.split_at(after.len().min((*length).into()));
        let frame = [&(payload.len() as u32).to_le_bytes()[..], &[*kind], payload].concat();
        file.extend(crc32fast::hash(&frame).to_le_bytes().into_iter().chain(frame));
        rest = after;
    }
    if let Ok(part) = Part::read(&file) {
        for sample in &part.profile.samples {
            assert!(
                part.profile
                    .stack(sample.node)
                    .all(|location| (location as usize) < part.profile.locations.len())
            );
        }
    }
});

//! Everything that users type, and `/proc/PID/stat`.
#![no_main]

use perftap_common::name::{Segment, SessionName};
use perftap_common::process::Stat;
use perftap_common::settings::Launch;
use perftap_common::{clock, event, spec};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    Stat::parse(bytes);
    let Ok(text) = str::from_utf8(bytes) else { return };
    let _ = (clock::parse_duration(text), text.parse::<Launch>(), text.parse::<Segment>());
    let _ = (spec::parse_hertz(text), spec::parse_period(text), spec::parse_stack_bytes(text));
    if let Ok(name) = text.parse::<SessionName>() {
        assert!(Segment::of(0, &name).board_path().parent() == Some("/dev/shm".as_ref()));
    }
    // Names travel to the agent as text.
    for event in event::parse_list(text).unwrap_or_default() {
        assert_eq!(event::parse_event(&event.name), Ok(event));
    }
});

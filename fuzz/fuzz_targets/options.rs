//! Fuzzes the parsers in `perftap-common` of what users type, and of `/proc/PID/stat`.
#![no_main]

use perftap_common::cpus::Cpus;
use perftap_common::event::pmc;
use perftap_common::formula::Formula;
use perftap_common::name::{Segment, SessionName};
use perftap_common::process::Stat;
use perftap_common::settings::Launch;
use perftap_common::{clock, event, metric, spec};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    Stat::parse(bytes);
    let Ok(text) = str::from_utf8(bytes) else { return };
    let _ = (clock::parse_duration(text), text.parse::<Launch>(), text.parse::<Segment>());
    let _ = (spec::parse_hertz(text), spec::parse_period(text), spec::parse_stack_bytes(text));
    if let Ok(name) = text.parse::<SessionName>() {
        assert!(Segment::of(0, &name).board_path().parent() == Some("/dev/shm".as_ref()));
    }
    // Events, formulas and CPU lists travel to the agent as text, so each must survive a round trip.
    if let Ok(sets) = event::parse_sets(text) {
        assert_eq!(event::parse_sets(&event::spell(&sets)), Ok(sets));
    }
    for metric in metric::parse(text, &[]).unwrap_or_default() {
        assert_eq!(
            Formula::parse_verbatim(&metric.formula).map(|formula| formula.to_string()),
            Ok(metric.formula)
        );
    }
    if let Ok(cpus) = Cpus::parse(text) {
        assert_eq!(Cpus::parse(&cpus.spelling()), Ok(cpus));
    }
    let _ = pmc::parse(text, &event::Catalog::default(), pmc::SkipPolicy::GpuNames);
});

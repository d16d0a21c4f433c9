//! Feeds arbitrary bytes to each of the agent's parsers, for `fuzz/` and for the property tests.
//! Each function panics only if it has found a fault.

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::FileOffset;

use crate::code::Address;
use crate::code::jit::Functions;
use crate::code::space::Space;
use crate::perf::raw_record::Layout;
use crate::perf::record::{Front, Record, Sample, Task};
use crate::perf::ring_bytes::{Backlog, Words};
use crate::unwind::image::{Image, Source};
use crate::unwind::{self, Code, Place, Step};

/// The first bytes choose the layout and where the ring wraps.
pub fn ring(bytes: &[u8]) {
    let [low, high, registers, wrap, bytes @ ..] = bytes else { return };
    let fields = u16::from_le_bytes([*low, *high]).into();
    let layout = Layout { fields, registers: (*registers).into(), fixed_period: None };
    let (mut wrap, mut rest, mut scratch) = (usize::from(*wrap) * 8, bytes, Vec::new());
    loop {
        let backlog = Backlog(rest.split_at(wrap.min(rest.len())).into());
        assert!(backlog.unwrapped(&mut scratch).iter().map(|run| run.len()).sum::<usize>() <= rest.len());
        let Some(front) = Front::of(backlog, layout) else { break };
        let record = backlog.bytes(front.length, &mut scratch);
        assert_eq!(record, &rest[..front.length]);
        Record::decode(record, layout);
        (wrap, rest) = (wrap.saturating_sub(front.length), &rest[front.length..]);
    }
}

/// `/proc/PID/maps`, and a perf map.
pub fn text(bytes: &[u8]) {
    let addresses = || Words(bytes.as_chunks().0).iter().map(|word| Address(word % 0x10000));
    let space = Space::from_maps(bytes, 0, 1, Pid(1));
    for (address, mapping) in addresses().filter_map(|address| Some((address, space.find(address)?))) {
        assert!((mapping.start..mapping.end).contains(&address));
    }
    let mut functions = Functions::default();
    assert!(functions.add_lines(bytes, 0, 0, 100) <= bytes.len());
    for address in addresses() {
        assert!(functions.find(address, 0).is_none_or(|(function, within)| within < function.length.into()));
    }
}

/// The bytes are an ELF file, and also the registers and the stack of a sample in it.
pub fn module(bytes: &[u8]) {
    struct Everywhere(Image, u64);

    impl Code for Everywhere {
        fn place(&mut self, address: Address) -> Option<Place> {
            Some(Place { location: 0, step: Step::at(&self.0, FileOffset(address.0 % self.1)) })
        }

        fn unknown(&mut self) -> u32 {
            0
        }
    }

    let Some(image) = Image::new(Source::Bytes(bytes.into())) else { return };
    image.build_id();
    let words = bytes.as_chunks().0;
    let last = Words(&words[words.len().saturating_sub(17)..]);
    let task = Task { pid: Pid(1), tid: Tid(1) };
    let sample = Sample {
        task,
        period: 0,
        event: None,
        kernel_chain: last,
        user_chain: last,
        registers: last,
        stack: bytes,
    };
    unwind::unwind(&sample, &mut Everywhere(image, bytes.len() as u64), &mut Vec::new());
}

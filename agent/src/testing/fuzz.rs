//! Feeds arbitrary bytes to each of the agent's parsers, for `fuzz/` and for the property tests.
//! Each function panics only if it has found a fault.

use perftap_common::jit::{Naming, jitdump, perf_map};
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{FileOffset, GeneratedCode, JitName, Mark};

use crate::code::address_space::AddressSpace;
use crate::code::jit::functions::JitFunctions;
use crate::perf::raw_record::SampleLayout;
use crate::perf::record::{PerfRecord, PerfSample, RecordHeader, Task};
use crate::perf::ring_bytes::{Backlog, Words};
use crate::proc::Address;
use crate::proc::system_call::BlockedRegisters;
use crate::unwind::image::{Image, ImageSource};
use crate::unwind::{self, Arch, CodeLookup, CodePoint, IndexedImage, Inferences, Step};

/// Reads the bytes as the contents of a ring. The first four choose the sample layout and where the
/// ring wraps.
pub fn ring(bytes: &[u8]) {
    let [low, high, registers, wrap, bytes @ ..] = bytes else { return };
    let fields = u16::from_le_bytes([*low, *high]).into();
    let layout = SampleLayout { fields, registers: (*registers).into(), fixed_period: None };
    let (mut wrap, mut rest, mut scratch) = (usize::from(*wrap) * 8, bytes, Vec::new());
    loop {
        let backlog = Backlog(rest.split_at(wrap.min(rest.len())).into());
        assert!(backlog.unwrapped(&mut scratch).iter().map(|run| run.len()).sum::<usize>() <= rest.len());
        let Some(header) = RecordHeader::of(backlog, layout) else { break };
        let record = backlog.bytes(header.length, &mut scratch);
        assert_eq!(record, &rest[..header.length]);
        PerfRecord::decode(record, layout);
        (wrap, rest) = (wrap.saturating_sub(header.length), &rest[header.length..]);
    }
}

/// Reads the bytes as `/proc/PID/maps`, as a perf map and as the records of a jitdump, and looks up addresses in each.
pub fn text(bytes: &[u8]) {
    let addresses = || Words(bytes.as_chunks().0).iter().map(|word| Address(word % 0x10000));
    let space = AddressSpace::from_maps(bytes, 0, 1, Pid(1));
    for address in addresses() {
        assert!(space.find(address).is_none_or(|mapping| (mapping.start..mapping.end).contains(&address)));
    }
    let mut functions = JitFunctions::default();
    assert!(functions.add_lines(bytes, 0, 0, 100) <= bytes.len());
    for address in addresses() {
        assert!(functions.find(address, 0).is_none_or(|(function, offset)| offset < function.length.into()));
    }

    let code = [0, 1, 0x100, 0x100, u64::MAX].map(|address| GeneratedCode {
        pid: Pid(1),
        address,
        time_ns: 1 << 32,
    });
    let mut naming = Naming::new(&code);
    perf_map::read(&mut &*bytes, &mut naming).unwrap();
    let magic = 0x4a69_5444_u32.to_ne_bytes();
    for header in [&magic[..], &[&magic[..], &[0; 36]].concat()] {
        jitdump::read(&mut &*[header, bytes].concat(), -1, &mut naming).unwrap();
    }
    for index in 0..code.len() {
        assert!(naming.name(index).is_none_or(|name| name.len() <= JitName::MAX_BYTES));
    }
}

/// Reads the bytes as an ELF file, and unwinds a sample in it whose registers and stack are the same bytes. That
/// reaches the readers of `.eh_frame`, `.debug_frame` and Go's table, and both decoders of instructions.
pub fn module(bytes: &[u8]) {
    /// An address space that maps one file over and over.
    struct RepeatedModule<'a> {
        arch: Arch,
        module: &'a IndexedImage,
        bytes: &'a [u8],
        inferences: Inferences,
    }

    impl CodeLookup for RepeatedModule<'_> {
        fn look_up(&mut self, address: Address) -> Option<CodePoint> {
            let offset = address.0 % self.bytes.len() as u64;
            Some(CodePoint {
                location: offset as u32,
                step: Step::in_module(self.arch, self.module, FileOffset(offset)),
            })
        }

        fn unknown_location(&mut self) -> u32 {
            0
        }

        fn mark(&mut self, _mark: Mark) -> u32 {
            0
        }

        fn read(&mut self, address: Address, length: u64) -> Option<Vec<u8>> {
            let rest = &self.bytes[address.0 as usize % self.bytes.len()..];
            Some(rest[..rest.len().min(length as usize)].to_vec())
        }

        fn inferences(&mut self) -> &mut Inferences {
            &mut self.inferences
        }
    }

    let Some(module) = Image::open(ImageSource::Bytes(bytes.into())).map(IndexedImage::new) else { return };
    module.image.build_id();
    let words = bytes.as_chunks().0;
    let last_words = Words(&words[words.len().saturating_sub(33)..]);
    let task = Task { pid: Pid(1), tid: Tid(1) };
    let sample = PerfSample {
        task,
        period: 0,
        event_id: None,
        kernel_chain: last_words,
        user_chain: last_words,
        registers: last_words,
        stack: bytes,
    };
    for arch in [Arch::X86_64, Arch::Aarch64] {
        let mut code = RepeatedModule { arch, module: &module, bytes, inferences: Inferences::default() };
        let _ = unwind::unwind(arch, &sample, &mut code, &mut Vec::new());
        let program_counter = last_words.iter().next().unwrap_or(0);
        let blocked = BlockedRegisters { call: None, stack_pointer: 0x1000, program_counter };
        let _ = unwind::unwind_blocked(arch, task.pid, &blocked, bytes, &mut code, &mut Vec::new());
    }
}

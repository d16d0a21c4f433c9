//! Property tests of the ring reader and the parsers.

use perf_event_open_sys::bindings as sys;
use perftap_common::process::{Pid, Tid};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fuzz;
use crate::perf::raw_record::SampleLayout;
use crate::perf::record::{PerfRecord, RecordHeader, Task};
use crate::perf::ring_bytes::Backlog;

/// Returns a configuration with a fixed seed, so that a failure can be repeated.
pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

const FIELDS: u32 = sys::PERF_SAMPLE_TID
    | sys::PERF_SAMPLE_TIME
    | sys::PERF_SAMPLE_CALLCHAIN
    | sys::PERF_SAMPLE_REGS_USER
    | sys::PERF_SAMPLE_STACK_USER;

/// Encodes a sample as perf_event_open(2) lays it out. The kernel has filled `used` bytes of `stack`.
fn encode_sample(time: u64, kernel: &[u64], user: &[u64], stack: &[u64], used: usize) -> Vec<u8> {
    let chain = [&[sys::PERF_CONTEXT_KERNEL], kernel, &[sys::PERF_CONTEXT_USER], user].concat();
    let copied: &[u64] = if stack.is_empty() { &[] } else { &[used as u64] };
    let abi = sys::PERF_SAMPLE_REGS_ABI_64.into();
    let words =
        [&[time, chain.len() as u64], &chain[..], &[abi, 11, 22, 8 * stack.len() as u64], stack, copied]
            .concat();
    let length = (16 + 8 * words.len()) as u16;
    let prefix = [
        &sys::PERF_RECORD_SAMPLE.to_ne_bytes()[..],
        &[0, 0],
        &length.to_ne_bytes(),
        &7_u32.to_ne_bytes(),
        &8_u32.to_ne_bytes(),
    ];
    prefix.concat().into_iter().chain(words.into_iter().flat_map(u64::to_ne_bytes)).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_sample_reads_the_same_wherever_the_ring_wraps(
        time: u64,
        kernel in vec(0..1_u64 << 60, 0..5),
        user in vec(0..1_u64 << 47, 0..5),
        stack in vec(any::<u64>(), 0..20),
        used: prop::sample::Index,
        wrap: prop::sample::Index,
    ) {
        let used = used.index(8 * stack.len() + 1);
        let bytes = encode_sample(time, &kernel, &user, &stack, used);
        let backlog = Backlog(bytes.split_at(8 * wrap.index(bytes.len() / 8 + 1)).into());
        let (header, mut scratch) = (RecordHeader::of(backlog, SampleLayout::default()).unwrap(), Vec::new());
        prop_assert_eq!((header.time_ns, header.length), (time, bytes.len()));
        let layout = SampleLayout { fields: FIELDS.into(), registers: 0b11, fixed_period: None };
        let record = PerfRecord::decode(backlog.bytes(header.length, &mut scratch), layout);
        let Some(PerfRecord::Sample(sample)) = record else { panic!("{record:?}") };
        prop_assert_eq!(sample.task, Task { pid: Pid(7), tid: Tid(8) });
        prop_assert_eq!(sample.kernel_chain.iter().collect::<Vec<_>>(), kernel);
        prop_assert_eq!(sample.user_chain.iter().collect::<Vec<_>>(), user);
        prop_assert_eq!(sample.registers.iter().collect::<Vec<_>>(), [11, 22]);
        let stack: Vec<u8> = stack.into_iter().flat_map(u64::to_ne_bytes).take(used).collect();
        prop_assert_eq!(sample.stack, stack);
    }

    #[test]
    fn an_incomplete_record_is_not_read(cut in 1..11_usize) {
        let bytes = encode_sample(1, &[1], &[2], &[3], 8);
        prop_assert_eq!(RecordHeader::of(Backlog([&bytes[..bytes.len() - 8 * cut], &[]]), SampleLayout::default()), None);
    }

    #[test]
    fn only_the_record_across_the_wrap_is_copied(wrap in 0..=36_usize) {
        let record = encode_sample(1, &[1], &[2], &[], 0);
        let (bytes, mut scratch) = (record.repeat(3), Vec::new());
        let runs = Backlog(bytes.split_at(8 * wrap).into()).unwrapped(&mut scratch);
        prop_assert_eq!(runs[1].len(), if 8 * wrap % record.len() == 0 { 0 } else { record.len() });
        prop_assert!(runs.iter().all(|run| run.len() % record.len() == 0));
        prop_assert_eq!(&runs.concat(), &bytes);
    }

    #[test]
    fn a_damaged_ring_causes_no_panic(choices: [u8; 2], damage in vec(any::<(prop::sample::Index, u8)>(), 0..6)) {
        let mut bytes = [&(FIELDS as u16).to_le_bytes()[..], &choices[..], &encode_sample(1, &[1], &[2, 3], &[4, 5], 9).repeat(3)].concat();
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = byte;
        }
        fuzz::ring(&bytes);
    }

    #[test]
    fn no_text_makes_a_parser_of_maps_panic(text in "(([0-9a-f]{1,17}[- ,]){1,3}(r-xp 0 0:0 7 /)?[ -~]{0,5}\n){0,8}") {
        fuzz::text(text.as_bytes());
    }

    #[test]
    fn a_damaged_module_causes_no_panic(damage in vec((0..1024_usize, any::<u8>()), 0..8), registers in vec(any::<u8>(), 136)) {
        let mut bytes = std::fs::read("/bin/true").unwrap();
        for (index, byte) in damage {
            bytes[index] = byte;
        }
        bytes.extend(registers);
        fuzz::module(&bytes);
    }
}

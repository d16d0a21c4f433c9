//! Writes the recordings of jobs that are larger than this machine can run.

use std::path::Path;

use perftap_common::process::{Pid, ProcessId, Tid};
use perftap_common::rank::Rank;
use perftap_common::recording::dump::{Dump, DumpedProcess, DumpedStack, DumpedThread, ThreadState};
use perftap_common::recording::frame::*;
use perftap_common::recording::{WindowNumber, codec, directory};
use perftap_common::spec::Rate;

const STACKS: u32 = 4096;

/// The rank whose dump differs from the others'.
pub const ODD_RANK: u32 = 137;

/// Writes one rank's window file. Its samples fall on 4,096 stacks of 32 frames, the lower the number the more often.
pub fn synthesize(output: &Path, rank: u32, ranks: u32, samples: u64, has_dump: bool) {
    let (pid, host) = (Pid(1000 + rank % 64), format!("n{}", rank / 64));
    let process = ProcessId { pid, started: 1 };
    let begin = Begin {
        session: "synthetic".into(),
        window: WindowNumber(1),
        label: None,
        host: host.clone(),
        process,
        writer: process,
        rank: Some(rank),
        start_unix_ns: 1,
        joined_late: false,
        counters: vec![Counter {
            name: "task-clock".into(),
            unit: Unit::Nanoseconds,
            source: Ok(Source::Perf),
        }],
        sampling: Some(Sampling {
            event: "cpu-clock".into(),
            rate: Rate::Hertz(999),
            source: Ok(Source::Perf),
        }),
        metrics: Vec::new(),
        is_per_cpu: false,
        start_span_ns: 0,
    };
    // All stacks share 20 outer frames, and the inner ones form a binary tree.
    let trunk = (0..20).map(|depth| StackNode { caller_distance: depth.min(1), location: depth });
    let tree = (1..2 * STACKS).map(|n| StackNode { caller_distance: n - n / 2, location: 20 + n % 2000 });
    let tables = Profile {
        threads: vec![ThreadEntry { pid, tid: Tid(pid.0), name: "solver".into() }],
        locations: (0..2020).map(|n| Location::Jit(format!("function_{n}"))).collect(),
        nodes: trunk.chain(tree).collect(),
        ..Profile::default()
    };
    let mut file = codec::header();
    let heading = [
        Frame::Begin(Box::new(begin)),
        Frame::Ranks(vec![(pid, Rank { number: rank, of: Some(ranks) })]),
        Frame::Profile(if samples > 0 { tables } else { Profile::default() }),
    ];
    for frame in &heading {
        frame.append_to(&mut file);
    }
    if has_dump {
        Frame::Dump(Box::new(dump_of(pid, rank))).append_to(&mut file);
    }
    let mut random = u64::from(rank);
    for flush in 1..=samples / 200 {
        let sample = |_| {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let stack = ((random >> 52) * (random >> 40 & 0xfff)) as u32 / STACKS;
            Sample {
                after_us: 1000,
                thread: 0,
                cpu: rank % 64,
                node: 19 + STACKS + stack,
                whole: true,
                weight: 0,
            }
        };
        Frame::Profile(Profile { samples: (0..200).map(sample).collect(), ..Profile::default() })
            .append_to(&mut file);
        let rows = vec![Row {
            scope: Scope::Thread(pid, Tid(pid.0)),
            counter: 0,
            reading: Reading::exact(flush * 200_000_000),
        }];
        Frame::Counts(Counts { elapsed_ns: flush * 200_000_000, rows, ..Counts::default() })
            .append_to(&mut file);
    }
    Frame::End(Ending::Stopped).append_to(&mut file);
    let (path, _) = directory::create_window_file(output, WindowNumber(1), &host, pid).unwrap();
    std::fs::write(path, file).unwrap();
}

/// Returns a dump of 8 threads with 32 frames each.
fn dump_of(pid: Pid, rank: u32) -> Dump {
    const DEPTH: u32 = 32;
    let mut tables = Profile::default();
    let mut threads = Vec::new();
    for thread in 0..8 {
        for depth in 0..DEPTH {
            let is_odd = (rank, thread, depth) == (ODD_RANK, 0, DEPTH - 1);
            let name = if is_odd { "write_checkpoint".into() } else { format!("function_{thread}_{depth}") };
            tables
                .nodes
                .push(StackNode { caller_distance: depth.min(1), location: tables.locations.len() as u32 });
            tables.locations.push(Location::Jit(name));
        }
        threads.push(DumpedThread {
            tid: Tid(pid.0 + 100 * thread),
            name: "solver".into(),
            state: ThreadState::Blocked,
            stacks: vec![DumpedStack { node: tables.nodes.len() as u32 - 1, whole: true }],
            system_call: Some("futex".into()),
            awaited: None,
            has_kept_waiting: false,
            holds_gil: false,
        });
    }
    let process = DumpedProcess {
        pid,
        parent: Pid(1),
        name: "solver".into(),
        rank: Some(rank),
        threads,
        refusal: None,
    };
    Dump { tables, processes: vec![process], caveats: Vec::new() }
}

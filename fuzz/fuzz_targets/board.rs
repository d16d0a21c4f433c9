//! Fuzzes the readers of the board and of the command word, on real segments that the input overwrites.
#![no_main]

use std::os::unix::fs::FileExt;

use perftap_common::control::{Board, InitialContents, Shm, Slot, WantedState};
use perftap_common::name::Segment;
use perftap_common::process::ProcessId;
use perftap_common::settings::{self, Settings, Variables};

libfuzzer_sys::fuzz_target!(|input: ([u8; 4], Vec<(u8, u8, u8)>)| {
    let (word, damage) = input;
    let mut variables = Variables::default();
    // No window can be reserved there, so a start leaves nothing behind.
    variables.set(settings::OUTPUT, "/dev/null/output");
    let settings =
        Settings::new(format!("fuzz-{}", std::process::id()).parse().unwrap(), &variables).unwrap();
    let segment: &Segment = &settings.segment;
    let board = Board::new(Shm::open_or_create(segment).unwrap());
    let initial = InitialContents { wanted: WantedState::new(&settings), slots: Vec::new() };
    board.join(&initial, &mut Slot::new(ProcessId::current().unwrap(), false)).unwrap();

    std::fs::write(segment.word_path(), word).unwrap();
    let file = std::fs::File::options().write(true).open(segment.board_path()).unwrap();
    // The header, the two states and the first slots lie in the first 18 pages, each at the start of one.
    for (page, offset, byte) in damage {
        file.write_all_at(&[byte], u64::from(page % 18) * 4096 + u64::from(offset)).unwrap();
    }
    let _ =
        board.header().and_then(|header| board.import_bare_command(&header)).and_then(|()| board.members());
    // The input may have stored an exit or a false slot, so the next one needs fresh segments.
    let _ = std::fs::remove_file(segment.word_path());
    let _ = std::fs::remove_file(segment.board_path());
});

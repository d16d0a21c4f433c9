//! The readers of the board and of the command word, on real segments that the input overwrites.
#![no_main]

use std::os::unix::fs::FileExt;

use perftap_common::control::{Board, Medium, Remains, Shm, Slot, Wanted};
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
    let first = Remains { wanted: Wanted::new(&settings), members: Vec::new() };
    board.join(&first, &mut Slot::new(ProcessId::current().unwrap(), false)).unwrap();

    std::fs::write(segment.word_path(), word).unwrap();
    let file = std::fs::File::options().write(true).open(segment.board_path()).unwrap();
    for (page, at, byte) in damage {
        file.write_all_at(&[byte], u64::from(page % 18) * 4096 + u64::from(at)).unwrap();
    }
    let _ = board.header().and_then(|header| board.promote(&header)).and_then(|()| board.members());
    board.medium.unlink_word();
    board.medium.unlink_board();
});

//! Reads `.debug_frame` and Go's table from small files, whole and damaged.

use perftap_common::recording::frame::FileOffset;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::testing::fuzz;
use crate::testing::properties::seeded;
use crate::unwind::image::{Image, ImageSource};
use crate::unwind::rule::Cfa;
use crate::unwind::{Arch, IndexedImage, Step};

/// The code begins here, and the sections follow it at multiples of this.
const TEXT: u32 = 0x100;

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Returns an ELF file that is loaded whole at address 0.
fn elf_file(sections: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let names = format!("\0{}\0", sections.iter().map(|(name, _)| *name).collect::<Vec<_>>().join("\0"));
    let (mut file, mut headers) = (vec![0xcc; 2 * TEXT as usize], Vec::new());
    for (name, contents) in sections.iter().chain(&[("", names.clone().into_bytes())]) {
        let (name, start) = (names.find(name).unwrap() as u32, file.len() as u32);
        headers.extend(words(&[
            name,
            1,
            0,
            0,
            start,
            0,
            start,
            0,
            contents.len() as u32,
            0,
            0,
            0,
            1,
            0,
            0,
            0,
        ]));
        file.extend(contents);
        file.resize((start + TEXT) as usize, 0);
    }
    let (length, count) = (file.len() as u32, sections.len() as u32);
    let mut header = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    header.extend(words(&[
        0x003e_0003,
        1,
        0,
        0,
        64,
        0,
        length,
        0,
        0,
        0x0038_0040,
        0x0040_0001,
        count << 16 | (count + 1),
    ]));
    header.extend(words(&[1, 5, 0, 0, 0, 0, 0, 0, length, 0, length, 0, 4, 0]));
    file[..header.len()].copy_from_slice(&header);
    [file, headers].concat()
}

/// The file has one function of 16 bytes, which pushes a word in its first byte, and the entry of a discarded one.
fn with_debug_frame(version: u8) -> Vec<u8> {
    let mut section = words(&[20, u32::MAX]);
    section.extend(if version == 4 { &[4, 0, 8, 0][..] } else { &[1, 0] });
    section.extend([1, 0x78, 16, 0x0c, 7, 8, 0x90, 1]);
    section.resize(24, 0);
    section.extend(words(&[24, 0, TEXT, 0, 16, 0, 0x0010_0e41]));
    section.extend(words(&[20, 0, 0, 0, 0x1000, 0]));
    elf_file(&[(".debug_frame", section)])
}

/// The file has four functions of 16 bytes. Each has a frame of 0 bytes for 4 bytes, and then one of 200.
fn with_go_table(minor_version: u32, section_name: &str) -> Vec<u8> {
    let (magic, text) = match minor_version {
        18 => (0xffff_fff0, TEXT),
        20 => (0xffff_fff1, TEXT),
        _ => (0xffff_fff1, 0),
    };
    let mut table = words(&[magic, 0x0801_0000, 4, 0, 0, 0, text, 0, 72, 0, 0, 0, 0, 0, 88, 0, 96, 0]);
    table.extend(b"f\0runtime.mcall\0");
    table.extend([0, 2, 4, 0x90, 3, 12, 0, 0]);
    // The descriptions overlap where nothing reads them, so that the table stays small.
    table.extend(words(&[0, 32, 16, 60, 32, 88, 48, 116]));
    table.resize(TEXT as usize, 0);
    for (index, (name, flags)) in [(0, 0), (0, 1), (0, 2), (2, 2)].into_iter().enumerate() {
        let description = &mut table[128 + 28 * index..];
        (description[4], description[16]) = (name, 1);
        description[if minor_version == 18 { 37 } else { 41 }] = flags;
    }
    let module = [vec![0; 22 * 8], words(&[TEXT, 0])].concat();
    elf_file(&[(".go.buildinfo", Vec::new()), (section_name, table), (".go.module", module)])
}

fn step_at(file: &[u8], offset: u32) -> Step {
    let module = IndexedImage::new(Image::open(ImageSource::Bytes(file.into())).unwrap());
    Step::in_module(Arch::X86_64, &module, FileOffset((TEXT + offset).into()))
}

#[test]
fn reads_the_rules_of_gcc_and_of_clang_from_debug_frame() {
    for version in [1, 4] {
        let cfa_at = |offset| match step_at(&with_debug_frame(version), offset) {
            Step::Rule(rule) => {
                [8, 16].into_iter().find(|&offset| rule.cfa == Cfa::Offset { register: 7, offset })
            }
            _ => None,
        };
        assert_eq!([0, 1, 15, 16].map(cfa_at), [Some(8), Some(16), Some(16), None]);
    }
}

#[test]
fn reads_each_version_of_gos_table() {
    for (version, section) in
        [(18, ".gopclntab"), (20, ".gopclntab"), (20, ".data.rel.ro"), (26, ".gopclntab")]
    {
        let file = with_go_table(version, section);
        let steps = [3, 4, 15, 16, 32, 36, 52].map(|offset| format!("{:?}", step_at(&file, offset)));
        let switches = [false, true].map(|has_record| format!("{:?}", Step::GoStackSwitch { has_record }));
        assert_eq!(
            steps,
            ["GoFrame(0)", "GoFrame(200)", "GoFrame(200)", "Root", &switches[0], &switches[1], "Root"]
        );
        assert!(matches!(step_at(&file, 64), Step::FramePointer { .. }));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_table_causes_no_panic(
        mut file in prop::sample::select(vec![with_debug_frame(4), with_go_table(26, ".gopclntab"), with_go_table(20, ".data.rel.ro")]),
        damage in vec(any::<(prop::sample::Index, u8)>(), 0..40),
        registers in vec(u64::from(TEXT)..u64::from(TEXT) + 64, 33),
    ) {
        for (index, byte) in damage {
            *index.get_mut(&mut file[TEXT as usize..]) = byte;
        }
        file.extend(registers.into_iter().flat_map(u64::to_ne_bytes));
        fuzz::module(&file);
    }
}

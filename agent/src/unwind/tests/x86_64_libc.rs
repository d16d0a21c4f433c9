//! Compares the rules that are inferred from the C library's instructions with the library's own CFI.

use object::NativeEndian as Native;

use crate::unwind::image::{Image, ImageSource, LinkAddress};
use crate::unwind::rule::{Cfa, CfiRow};
use crate::unwind::x86_64::{Inference, MAX_INSTRUCTIONS, decode, infer};
use crate::unwind::{Arch, IndexedImage};

const PLACES: u64 = 2000;

#[derive(Debug, Default)]
struct Tally {
    compared: u64,
    different: u64,
}

/// Returns the first instruction from `place` on, with its CFA. Returns `None` for padding, which never runs.
fn instruction_near(module: &IndexedImage, place: u64) -> Option<(u64, Cfa)> {
    let entry = module.find_in_eh_frame(LinkAddress(place))?;
    let fde = entry.parse()?.fde;
    let code = module.image.read(LinkAddress(fde.initial_address()), fde.len())?;
    let mut offset = 0;
    while fde.initial_address() + (offset as u64) < place {
        offset += decode(&code[offset..])?.length;
    }
    let is_padding =
        matches!(code[offset..], [0x90, ..] | [0x0f, 0x1f, ..] | [0x66, 0x90 | 0x66 | 0x2e | 0x0f, ..]);
    let address = fde.initial_address() + offset as u64;
    match CfiRow::find(Arch::X86_64, &entry, LinkAddress(address))? {
        CfiRow::Rule(rule) if !is_padding => Some((address, rule.cfa)),
        _ => None,
    }
}

#[test]
fn the_inferred_rules_are_those_of_the_compiler() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let path =
        maps.split_whitespace().find(|word| word.contains("/libc.so") || word.contains("/libc-")).unwrap();
    let module = IndexedImage::new(Image::open(ImageSource::Bytes(std::fs::read(path).unwrap())).unwrap());
    let text = *module.image.sections().unwrap().find(b".text").unwrap();
    let (start, length) = (text.sh_addr.get(Native), text.sh_size.get(Native));
    let (mut proved, mut guessed) = (Tally::default(), Tally::default());
    for place in (start..start + length).step_by((length / PLACES) as usize) {
        let mut read = |address, length| module.image.read(LinkAddress(address), length);
        if let Some((address, Cfa::Offset { register, offset })) = instruction_near(&module, place)
            && let Some(Inference { rule, is_proved }) =
                infer(&mut read, address, false, &mut { MAX_INSTRUCTIONS })
            && let Cfa::Offset { register: inferred_register, offset: inferred_offset } = rule.cfa
            && inferred_register == register
        {
            let tally = if is_proved { &mut proved } else { &mut guessed };
            tally.compared += 1;
            tally.different += u64::from(inferred_offset != offset);
        }
    }
    // Some of glibc's assembly has wrong CFI, so even a proved rule may differ.
    assert!(proved.compared > PLACES / 4 && proved.different <= proved.compared / 200, "{proved:?}");
    assert!(guessed.compared > PLACES / 8 && guessed.different <= guessed.compared / 20, "{guessed:?}");
}

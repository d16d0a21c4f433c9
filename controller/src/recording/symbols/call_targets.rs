//! Names the functions that a module's calls and jumps lead to, also through its PLT and its GOT.

use std::collections::{BTreeMap, BTreeSet};

use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

use super::demangle::source_name;
use super::disassembler::{InstructionSet, Target};
use super::elf::ElfFiles;

/// Returns the name of each target that has one. `executable` is the module with its machine code.
pub fn name_targets(
    files: &ElfFiles<'_>,
    executable: &object::File<'_>,
    instruction_set: InstructionSet,
    targets: &BTreeSet<Target>,
) -> BTreeMap<Target, String> {
    let mut by_address = Vec::new();
    let mut by_slot: BTreeMap<u64, Vec<Target>> = BTreeMap::new();
    for &target in targets {
        match target {
            Target::Slot(slot) => by_slot.entry(slot).or_default().push(target),
            Target::Code(address) => {
                let stub = read_stub(executable, address);
                match stub.and_then(|stub| instruction_set.slot_of_stub(stub, address)) {
                    Some(slot) => by_slot.entry(slot).or_default().push(target),
                    None => by_address.push((target, address)),
                }
            }
        }
    }

    let mut names = BTreeMap::new();
    let dynamic_symbols = executable.dynamic_symbol_table();
    for (slot, relocation) in executable.dynamic_relocations().into_iter().flatten() {
        for &target in by_slot.get(&slot).into_iter().flatten() {
            match (relocation.target(), &dynamic_symbols) {
                (RelocationTarget::Symbol(index), Some(symbols)) => {
                    let name = symbols.symbol_by_index(index).and_then(|symbol| symbol.name());
                    names.extend(name.map(|name| (target, source_name(name))));
                }
                // A relative relocation has the address of one of the module's own functions as its addend.
                _ => by_address.push((target, relocation.addend() as u64)),
            }
        }
    }

    let functions = files.find_functions(&by_address.iter().map(|(_, address)| *address).collect());
    for (target, address) in by_address {
        names.extend(functions.get(&address).and_then(|function| Some((target, function.name.clone()?))));
    }
    names
}

/// Returns the code from `address` on, if that is in the PLT.
fn read_stub<'a>(executable: &object::File<'a>, address: u64) -> Option<&'a [u8]> {
    let mut plts =
        executable.sections().filter(|section| section.name().is_ok_and(|name| name.starts_with(".plt")));
    plts.find_map(|section| {
        let within = usize::try_from(address.checked_sub(section.address())?).ok()?;
        section.data().ok()?.get(within..).filter(|code| !code.is_empty())
    })
}

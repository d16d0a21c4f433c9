//! Finds what the instructions of x86-64 show about a frame, from the cache or by a bounded search.

use std::sync::Arc;

use perftap_common::process::Pid;

use super::arch::Arch;
use super::frame::Frame;
use super::inference_cache::{Entry, Key, SIGNATURE_BYTES};
use super::lookup::CodeLookup;
use super::step::Step;
use super::x86_64::{self, FrameSize, Inference, MAX_INSTRUCTIONS};
use crate::proc::Address;

/// A cache that reaches its limit is emptied.
const MAX_ENTRIES: usize = 50_000;

/// Each frame that asks for a rule pays for following this many instructions. Searches may run ahead of that
/// by `MAX_DEBT`, as they do until a job's kernels are in the cache.
const INSTRUCTIONS_PER_FRAME: usize = 1000;
const MAX_DEBT: usize = 10_000_000;

/// A read of code is a system call, which takes as long as following this many instructions.
const INSTRUCTIONS_PER_READ: usize = 100;
const MAX_READS: usize = MAX_INSTRUCTIONS / INSTRUCTIONS_PER_READ;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;

/// The longest usual call has this length. A caller's signature begins that far before its return address.
const CALL_BYTES: usize = 8;

/// Returns the rule that the instructions give for a frame of process `pid`.
pub fn infer(pid: Pid, frame: &Frame, code: &mut impl CodeLookup) -> Option<Arc<Inference>> {
    let inferences = code.inferences();
    inferences.debt = inferences.debt.saturating_sub(INSTRUCTIONS_PER_FRAME);
    let can_search = inferences.debt < MAX_DEBT;
    let known = entry(pid, frame, code)?;
    if known.has_searched || !can_search {
        return known.inference.clone();
    }
    let is_return_address = !frame.is_interrupted;
    let start = frame.address.0.wrapping_add(is_return_address.into());
    let mut instructions_left = MAX_INSTRUCTIONS;
    let mut reads = 0;
    let mut read = |address, length| {
        if reads == MAX_READS {
            return None;
        }
        reads += 1;
        code.read(Address(address), length)
    };
    let inference = x86_64::infer(&mut read, start, is_return_address, &mut instructions_left).map(Arc::new);
    let inferences = code.inferences();
    inferences.debt += MAX_INSTRUCTIONS - instructions_left + reads * INSTRUCTIONS_PER_READ;
    let entry = inferences.entries.get_mut(&key_of(pid, frame))?;
    (entry.has_searched, entry.inference) = (true, inference.clone());
    inference
}

/// Returns what the prologue of a frame's function says about its size.
pub fn frame_size(pid: Pid, frame: &Frame, code: &mut impl CodeLookup) -> Option<FrameSize> {
    let Step::Rule(rule) = &frame.point.step else { return None };
    if let Some(known) = entry(pid, frame, code)?.frame_size {
        return Some(known);
    }
    let length = Some(rule.function_bytes.into()).filter(|length| *length <= MAX_FUNCTION_BYTES)?;
    let size = x86_64::frame_size(&code.read(Address(frame.function_start()?), length)?);
    code.inferences().entries.get_mut(&key_of(pid, frame))?.frame_size = Some(size);
    Some(size)
}

/// Whether a caller's address is one that a function can return to.
pub fn is_return_address(pid: Pid, caller: &Frame, code: &mut impl CodeLookup) -> bool {
    match &caller.point.step {
        // The kernel and `makecontext` put these return addresses on the stack themselves.
        Step::Rule(rule) if rule.is_signal_frame => true,
        Step::Root => true,
        _ => entry(pid, caller, code).is_some_and(|entry| entry.has_call),
    }
}

fn key_of(pid: Pid, frame: &Frame) -> Key {
    if frame.point.step.is_in_module() {
        Key::Location(frame.point.location)
    } else {
        Key::Generated(pid, frame.address.0)
    }
}

/// Returns the entry for the code that is at a frame's address now.
fn entry<'a>(pid: Pid, frame: &Frame, code: &'a mut impl CodeLookup) -> Option<&'a Entry> {
    let key = key_of(pid, frame);
    // Most runtimes keep frame pointers. Their callers would be unwound that way in any case, and are too many
    // to read at each sample.
    let is_settled = code.inferences().entries.get(&key).is_some_and(|entry| {
        let has_record =
            |inference: &Arc<Inference>| inference.rule.frame_record_offset(Arch::X86_64).is_some();
        let follows_frame_pointer = entry.has_searched && entry.inference.as_ref().is_none_or(has_record);
        matches!(key, Key::Location(_)) || (follows_frame_pointer && !frame.is_interrupted)
    });
    if !is_settled && let Some(signature) = read_signature(frame, code) {
        let entries = &mut code.inferences().entries;
        if entries.get(&key).is_none_or(|entry| entry.signature != signature) {
            if entries.len() >= MAX_ENTRIES {
                entries.clear();
            }
            let has_call = x86_64::ends_with_call(&signature[..CALL_BYTES]);
            entries.insert(
                key,
                Entry { signature, has_call, has_searched: false, inference: None, frame_size: None },
            );
        }
    }
    code.inferences().entries.get(&key)
}

fn read_signature(frame: &Frame, code: &mut impl CodeLookup) -> Option<[u8; SIGNATURE_BYTES]> {
    let before = if frame.is_interrupted { 0 } else { CALL_BYTES as u64 - 1 };
    let mut signature = [0; SIGNATURE_BYTES];
    let bytes = code.read(Address(frame.address.0.wrapping_sub(before)), SIGNATURE_BYTES as u64)?;
    signature.get_mut(..bytes.len())?.copy_from_slice(&bytes);
    Some(signature)
}

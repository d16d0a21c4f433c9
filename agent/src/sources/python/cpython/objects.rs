//! Decodes the few kinds of Python object that are needed: `str`, `bytes`, and an instance's attributes.

use super::layout::Layout;
use super::memory::Memory;

/// A longer name or path is cut.
const MAX_CHARACTERS: u64 = 500;

/// An attribute is looked for among this many of an instance's first ones.
const MAX_ATTRIBUTES: u64 = 64;

/// `Py_TPFLAGS_UNICODE_SUBCLASS`.
const IS_STRING_TYPE: u64 = 1 << 28;

/// From 3.14 on, the low bits of a reference in a frame are a tag.
pub const UNTAGGED: u64 = !3;

pub fn type_of(memory: &mut Memory, layout: &Layout, object: u64) -> Option<u64> {
    memory.word(object, layout.header - 8)
}

/// Replaces `text` with a `str`. A surrogate, as in a path that is no UTF-8, becomes U+FFFD.
pub fn read_string(memory: &mut Memory, layout: &Layout, object: u64, text: &mut String) -> Option<()> {
    let length = memory.word(object, layout.header)?.min(MAX_CHARACTERS) as usize;
    // The bits for interning come first. Free-threaded 3.14 gives them a whole byte.
    let interning_bits = if layout.is_free_threaded && layout.minor >= 14 { 8 } else { 2 };
    let state = memory.u32(object, layout.header + 16)? >> interning_bits;
    let (width, is_compact, is_ascii) = ((state & 7) as usize, state & 8 != 0, state & 16 != 0);
    if !matches!(width, 1 | 2 | 4) {
        return None;
    }
    let (ascii_bytes, compact_bytes) = if layout.minor >= 12 { (24, 40) } else { (32, 56) };
    let data = match (is_compact, is_ascii) {
        (true, true) => object.wrapping_add(layout.header + ascii_bytes),
        (true, false) => object.wrapping_add(layout.header + compact_bytes),
        (false, _) => memory.word(object, layout.header + compact_bytes)?,
    };
    let mut bytes = vec![0; length * width];
    memory.read(data, &mut bytes)?;
    text.clear();
    for unit in bytes.chunks(width) {
        let number = unit.iter().rev().fold(0, |number, byte| number << 8 | u32::from(*byte));
        text.push(char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER));
    }
    Some(())
}

/// Returns the contents of a `bytes`, unless it is longer than `max_length`.
pub fn read_bytes(memory: &mut Memory, layout: &Layout, object: u64, max_length: u64) -> Option<Vec<u8>> {
    let length = memory.word(object, layout.header).filter(|length| *length <= max_length)?;
    let mut bytes = vec![0; length as usize];
    memory.read(object.wrapping_add(layout.header + 16), &mut bytes)?;
    Some(bytes)
}

/// Returns the attribute `name` of an instance of a Python class, if it is a `str`.
pub fn read_text_attribute(memory: &mut Memory, layout: &Layout, object: u64, name: &str) -> Option<String> {
    let Attributes { keys, values } = find_attributes(memory, layout, object)?;
    let entries = find_entries(memory, layout, keys)?;
    let mut text = String::new();
    for index in 0..entries.count.min(MAX_ATTRIBUTES) {
        let entry = entries.first_key.wrapping_add(index * entries.stride);
        let key = memory.word(entry, 0)?;
        if read_string(memory, layout, key, &mut text).is_none() || text != name {
            continue;
        }
        let value = match values {
            0 => memory.word(entry, 8)?,
            // From 3.13 on, the values begin with their sizes.
            _ => memory.word(values, 8 * index + if layout.minor >= 13 { 8 } else { 0 })?,
        };
        let value_type = type_of(memory, layout, value)?;
        memory.word(value_type, layout.header + 152).filter(|flags| flags & IS_STRING_TYPE != 0)?;
        read_string(memory, layout, value, &mut text)?;
        return Some(text);
    }
    None
}

/// Where an instance keeps its attributes.
struct Attributes {
    /// The `PyDictKeysObject`.
    keys: u64,
    /// The array of values if the class's instances share the keys, and otherwise 0.
    values: u64,
}

fn find_attributes(memory: &mut Memory, layout: &Layout, object: u64) -> Option<Attributes> {
    let class = type_of(memory, layout, object)?;
    let mut word_before = |bytes: u64| memory.word(object, bytes.wrapping_neg());
    // From 3.11 on, an instance has no dictionary until something asks for it.
    let (dictionary, values) = match layout.minor {
        ..=10 => {
            let tp_dictoffset = memory.word(class, layout.header + 272)?;
            (memory.word(object, tp_dictoffset)?, 0)
        }
        11 => (word_before(24)?, word_before(32)?),
        12 => match word_before(24)? {
            values if values & 1 != 0 => (0, values.wrapping_add(1)),
            dictionary => (dictionary, 0),
        },
        _ => (word_before(if layout.is_free_threaded { 8 } else { 24 })?, object.wrapping_add(layout.header)),
    };
    if dictionary == 0 {
        let ht_cached_keys = layout.header + if layout.minor >= 12 { 864 } else { 856 };
        return Some(Attributes { keys: memory.word(class, ht_cached_keys)?, values });
    }
    Some(Attributes {
        keys: memory.word(dictionary, layout.header + 16)?,
        values: memory.word(dictionary, layout.header + 24)?,
    })
}

/// The entries of a `PyDictKeysObject`. Each has its value right after its key.
struct Entries {
    first_key: u64,
    stride: u64,
    count: u64,
}

fn find_entries(memory: &mut Memory, layout: &Layout, keys: u64) -> Option<Entries> {
    let (indices, index_bytes, has_hashes, count) = if layout.minor >= 11 {
        (
            32,
            1_u64.checked_shl(memory.byte(keys, 9)?.into())?,
            memory.byte(keys, 10)? == 0,
            memory.word(keys, 24)?,
        )
    } else {
        let size = memory.word(keys, 8).filter(|size| *size <= 0xffff)?;
        (40, if size <= 0xff { size } else { 2 * size }, true, memory.word(keys, 32)?)
    };
    let hash_bytes = if has_hashes { 8 } else { 0 };
    let first_key = keys.wrapping_add(index_bytes).wrapping_add(indices + hash_bytes);
    Some(Entries { first_key, stride: 16 + hash_bytes, count })
}

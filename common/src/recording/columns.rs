//! Packs columns of numbers into bits, with an exponential-Golomb code that is fitted to each column.
//!
//! A checkpoint has a few hundred samples, which are too few for a general compressor to gain much, and the
//! agent has no room for one. `docs/recording.md` specifies the bits.

/// In place of a code's order, this says that all values of the column are equal.
const CONSTANT: u32 = 127;
/// In place of a code's order, this says that the values' lowest bits are all 0, and are left out.
const SHIFTED: u32 = 126;
const ORDER_BITS: u32 = 7;

/// Returns the difference of two numbers, such that a small one of either sign is a small number.
pub fn difference(value: u64, previous: u64) -> u64 {
    let signed = value.wrapping_sub(previous).cast_signed();
    ((signed << 1) ^ (signed >> 63)).cast_unsigned()
}

/// Undoes [`difference`].
pub fn add_difference(previous: u64, difference: u64) -> u64 {
    previous.wrapping_add((difference >> 1) ^ (difference & 1).wrapping_neg())
}

fn bit_length(value: u64) -> u32 {
    u64::BITS - value.leading_zeros()
}

/// Returns the fewest bits in which `values` can be written, and the order of the code that does so.
fn fit_code(values: &[u64]) -> (u64, u32) {
    let mut counts_by_length = [0_u64; u64::BITS as usize + 1];
    let mut longest = 0;
    for value in values {
        counts_by_length[bit_length(*value) as usize] += 1;
        longest = longest.max(bit_length(*value));
    }
    let mut best = (u64::MAX, 0);
    for order in 0..=longest {
        let mut bits = 0;
        for (length, count) in (0..=longest).zip(counts_by_length) {
            bits += count * u64::from(order + (2 * length.saturating_sub(order)).max(1));
        }
        best = best.min((bits, order));
    }
    best
}

#[derive(Default)]
pub struct ColumnWriter {
    bytes: Vec<u8>,
    /// The bits that do not fill a byte yet, and their number.
    pending: u128,
    pending_bits: u32,
}

impl ColumnWriter {
    /// Appends the values, or their differences if those are shorter. The reader must know how many there are.
    pub fn write(&mut self, values: &[u64]) {
        let Some(&first) = values.first() else { return };
        if values.iter().all(|value| *value == first) {
            self.write_bits(CONSTANT.into(), ORDER_BITS);
            return self.write_number(first, 0);
        }
        let shift = values.iter().fold(0, |all, value| all | value).trailing_zeros();
        if shift > 0 {
            self.write_bits(SHIFTED.into(), ORDER_BITS);
            self.write_number(shift.into(), 0);
        }
        let values = Vec::from_iter(values.iter().map(|value| value >> shift));
        let mut differences = Vec::with_capacity(values.len());
        let mut previous = 0;
        for &value in &values {
            differences.push(difference(value, previous));
            previous = value;
        }
        let (of_values, of_differences) = (fit_code(&values), fit_code(&differences));
        let has_differences = of_differences < of_values;
        let (numbers, (_, order)) =
            if has_differences { (differences, of_differences) } else { (values, of_values) };
        self.write_bits(order.into(), ORDER_BITS);
        self.write_bits(has_differences.into(), 1);
        for number in numbers {
            self.write_number(number, order);
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.write_bits(0, 7);
        self.bytes
    }

    fn write_number(&mut self, number: u64, order: u32) {
        let excess = bit_length(number).saturating_sub(order);
        self.write_bits(0, excess);
        self.write_bits(1, 1);
        // The highest bit of a number that exceeds the order is known to be set.
        self.write_bits(number, order + excess.saturating_sub(1));
    }

    /// Appends the lowest `count` bits.
    fn write_bits(&mut self, bits: u64, count: u32) {
        self.pending |= (u128::from(bits) & ((1 << count) - 1)) << self.pending_bits;
        self.pending_bits += count;
        while self.pending_bits >= 8 {
            self.bytes.push(self.pending as u8);
            self.pending >>= 8;
            self.pending_bits -= 8;
        }
    }
}

pub struct ColumnReader<'a> {
    bytes: &'a [u8],
    /// The number of bits that have been read.
    position: usize,
}

impl<'a> ColumnReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    /// Reads a column of `count` values. Returns `None` if the bits end too soon, or are no column.
    pub fn read(&mut self, count: usize) -> Option<Vec<u64>> {
        if count == 0 {
            return Some(Vec::new());
        }
        let (mut order, mut shift) = (self.read_bits(ORDER_BITS)? as u32, 0);
        if order == CONSTANT {
            return Some(vec![self.read_number(0)?; count]);
        }
        if order == SHIFTED {
            shift = self.read_number(0).filter(|shift| *shift < u64::BITS.into())?;
            order = self.read_bits(ORDER_BITS)? as u32;
        }
        let has_differences = self.read_bits(1)? == 1;
        let mut values = Vec::with_capacity(count);
        let mut value = 0;
        for _ in 0..count {
            let number = self.read_number(order)?;
            value = if has_differences { add_difference(value, number) } else { number };
            values.push(value << shift);
        }
        Some(values)
    }

    #[inline]
    fn read_number(&mut self, order: u32) -> Option<u64> {
        let excess = self.peek().trailing_zeros();
        if order + excess > u64::BITS {
            return None;
        }
        self.position += excess as usize + 1;
        if excess == 0 {
            return self.read_bits(order);
        }
        let low_bits = order + excess - 1;
        Some(self.read_bits(low_bits)? | 1 << low_bits)
    }

    #[inline]
    fn read_bits(&mut self, count: u32) -> Option<u64> {
        let bits = self.peek() & ((1 << count) - 1);
        self.position += count as usize;
        (self.position <= 8 * self.bytes.len()).then_some(bits as u64)
    }

    /// Returns the next 120 bits or more, with zeros past the end.
    #[inline]
    fn peek(&self) -> u128 {
        let rest = self.bytes.get(self.position / 8..).unwrap_or_default();
        let bytes = rest.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 16];
            padded[..rest.len()].copy_from_slice(rest);
            padded
        });
        u128::from_le_bytes(bytes) >> (self.position % 8)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn pack(columns: &[Vec<u64>]) -> Vec<u8> {
        let mut writer = ColumnWriter::default();
        for column in columns {
            writer.write(column);
        }
        writer.finish()
    }

    /// The format is released, so these bytes must never change their meaning.
    #[test]
    fn the_bits_are_as_the_manual_says() {
        // Order 0 without differences, and then 1, 01, 1 and 0011.
        assert_eq!(pack(&[vec![0, 1, 0, 3]]), [0, 0b1100_1101]);
        // A constant, and then 000100 for the number 4.
        assert_eq!(pack(&[vec![4; 1000]]), [0b0111_1111, 0b0000_0100]);
        // A shift, 0011 for 3 bits, and then the first column again.
        assert_eq!(pack(&[vec![0, 8, 0, 24]]), [0b0111_1110, 0b0000_0110, 0b0110_1000, 0b0000_0110]);
        let steady = Vec::from_iter((0..800).map(|index| 1000 + index % 2));
        assert!(pack(&[steady]).len() < 320);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_column_is_read_as_it_was_written(
            columns in vec(vec(prop_oneof![Just(0), Just(u64::MAX), (any::<u64>(), 0..64).prop_map(|(bits, shift)| bits >> shift)], 0..6), 0..6),
        ) {
            let bytes = pack(&columns);
            let mut reader = ColumnReader::new(&bytes);
            for column in &columns {
                prop_assert_eq!(&reader.read(column.len()).unwrap(), column);
            }
            if let Some((_, cut)) = bytes.split_last() {
                let mut reader = ColumnReader::new(cut);
                prop_assert!(columns.iter().any(|column| reader.read(column.len()).is_none()));
            }
        }

        #[test]
        fn any_bytes_give_the_whole_column_or_none(bytes in vec(any::<u8>(), 0..40), count in 0..20_usize) {
            prop_assert!(ColumnReader::new(&bytes).read(count).is_none_or(|values| values.len() == count));
        }
    }
}

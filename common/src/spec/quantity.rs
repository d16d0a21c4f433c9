//! Parses the frequencies, periods and stack sizes that users type.

const MAX_HERTZ: u64 = 100_000;

const MAX_SAMPLE_RATE_PATH: &str = "/proc/sys/kernel/perf_event_max_sample_rate";

/// The kernel copies no more stack than this, because a record's length has 16 bits.
pub(super) const MAX_STACK_BYTES: u64 = 65_528;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("{0:?} is not a frequency; give 1 to {MAX_HERTZ} samples a second, max, or 0 for counters only")]
    Frequency(String),
    #[error("max needs {MAX_SAMPLE_RATE_PATH}, which cannot be read; give a number of samples a second")]
    UnknownMaxFrequency,
    #[error("{0:?} is not a period; give the number of events between samples, 1 or more, as in 5000 or 1M")]
    Period(String),
    #[error("{0:?} is not a stack size; give up to 64K, as in 8192 or 32K")]
    StackSize(String),
}

/// Parses a sampling frequency. `max` is the highest that the kernel allows, and 0 means no sampling.
pub fn parse_hertz(text: &str) -> Result<u64, QuantityError> {
    if text.trim().eq_ignore_ascii_case("max") {
        return read_max_hertz().ok_or(QuantityError::UnknownMaxFrequency);
    }
    parse_quantity(text, 1000, &["hz"])
        .filter(|hertz| *hertz <= MAX_HERTZ)
        .ok_or_else(|| QuantityError::Frequency(text.into()))
}

fn read_max_hertz() -> Option<u64> {
    let limit: u64 = std::fs::read_to_string(MAX_SAMPLE_RATE_PATH).ok()?.trim().parse().ok()?;
    Some(limit.clamp(1, MAX_HERTZ))
}

/// Parses the number of events between two samples.
pub fn parse_period(text: &str) -> Result<u64, QuantityError> {
    parse_quantity(text, 1000, &[])
        .filter(|period| (1..1 << 63).contains(period))
        .ok_or_else(|| QuantityError::Period(text.into()))
}

/// Parses how much stack each sample copies, and rounds that to a size that the kernel accepts.
pub fn parse_stack_bytes(text: &str) -> Result<u32, QuantityError> {
    parse_quantity(text, 1024, &["ib", "b"])
        .filter(|bytes| *bytes <= 64 * 1024)
        .map(|bytes| bytes.next_multiple_of(8).min(MAX_STACK_BYTES) as u32)
        .ok_or_else(|| QuantityError::StackSize(text.into()))
}

/// Parses a number with an optional K, M or G, which are powers of `kilo`, and then an optional unit.
/// With one of those prefixes it may have a fraction, as in 1.5M, if the result is a whole number.
fn parse_quantity(text: &str, kilo: u64, units: &[&str]) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let text = units.iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(&text);
    let split_prefix = |(prefix, power)| Some((text.strip_suffix(prefix)?, kilo.pow(power)));
    let Some((number, scale)) = [('k', 1), ('m', 2), ('g', 3)].into_iter().find_map(split_prefix) else {
        // A fraction is refused here, since 1.000 is a thousand in many countries.
        return text.trim().parse().ok();
    };
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let amount = format!("{whole}{fraction}").parse::<u64>().ok()?.checked_mul(scale)?;
    let divisor = 10_u64.checked_pow(fraction.len().try_into().ok()?)?;
    amount.is_multiple_of(divisor).then_some(amount / divisor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_quantities_as_people_type_them() {
        assert_eq!(["999", "4k", "99 Hz", "2kHz"].map(|t| parse_hertz(t).unwrap()), [999, 4000, 99, 2000]);
        assert_eq!(
            ["32K", "8 KiB", "64k", "13"].map(|t| parse_stack_bytes(t).unwrap()),
            [32768, 8192, 65528, 16]
        );
        assert_eq!(
            ["1M", "2.5m", "10 K", "3G", "0.001k"].map(|t| parse_period(t).unwrap()),
            [1_000_000, 2_500_000, 10_000, 3_000_000_000, 1]
        );
        for text in ["M", ".k", "1.000", "1.0005k", "1.2.3M", "1kM", "-1M", "99999999999G"] {
            assert!(parse_period(text).is_err(), "{text}");
        }
        assert!(parse_hertz("-1").is_err() && parse_hertz("1000000").is_err());
        assert!(parse_period("0").is_err() && parse_stack_bytes("1M").is_err());
    }
}

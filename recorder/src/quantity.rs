//! Numbers as people type them: `4096`, `0x1000`, `1_000`, `4K`, `1.5ms`.

const SIZE_UNITS: &[(&str, u64)] =
    &[("k", 1 << 10), ("m", 1 << 20), ("g", 1 << 30), ("t", 1 << 40)];

const TIME_UNITS: &[(&str, u64)] =
    &[("ns", 1), ("us", 1_000), ("µs", 1_000), ("ms", 1_000_000), ("s", 1_000_000_000)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    None,
    /// The suffix was a power of 1024, such as `K`.
    Size,
    /// The suffix was a unit of time, and the value is in nanoseconds.
    Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("is not a number; write it like 4096, 0x1000, 1_000, 4K or 10ms")]
    Malformed,
    #[error("does not fit in 64 bits; use a smaller number")]
    TooLarge,
    #[error("is not a whole number; use a smaller unit")]
    Fractional,
}

pub fn parse(text: &str) -> Result<(u64, Unit), Error> {
    if !text.strip_prefix('.').unwrap_or(text).starts_with(|c: char| c.is_ascii_digit()) {
        return Err(Error::Malformed);
    }
    let text = text.to_ascii_lowercase().replace('_', "");
    if let Some(digits) = text.strip_prefix("0x") {
        return Ok((whole(digits, 16)?, Unit::None));
    }
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(digits);
    if suffix.is_empty() {
        return Ok((scaled(number, 1)?, Unit::None));
    }
    let find = |units: &[(&str, u64)], name| units.iter().find(|unit| unit.0 == name).map(|u| u.1);
    let size_name = suffix.strip_suffix("ib").or(suffix.strip_suffix('b')).unwrap_or(suffix);
    let (scale, unit) = match (find(TIME_UNITS, suffix), find(SIZE_UNITS, size_name)) {
        (Some(scale), _) => (scale, Unit::Time),
        (_, Some(scale)) => (scale, Unit::Size),
        _ => return Err(Error::Malformed),
    };
    Ok((scaled(number, scale)?, unit))
}

/// A number without a unit, in decimal or hexadecimal.
pub fn integer(text: &str) -> Option<u64> {
    parse(text).ok().filter(|(_, unit)| *unit == Unit::None).map(|(value, _)| value)
}

/// A decimal number, with or without a fraction, times `scale`. The product must be whole.
pub fn scaled(number: &str, scale: u64) -> Result<u64, Error> {
    let (integer, fraction) = number.split_once('.').unwrap_or((number, "0"));
    let integer = if number.starts_with('.') { "0" } else { integer };
    let denominator = 10u128.checked_pow(fraction.len() as u32).ok_or(Error::Fractional)?;
    let fraction = u128::from(whole(fraction, 10)?) * u128::from(scale);
    if fraction % denominator != 0 {
        return Err(Error::Fractional);
    }
    let total = u128::from(whole(integer, 10)?) * u128::from(scale) + fraction / denominator;
    total.try_into().map_err(|_| Error::TooLarge)
}

fn whole(digits: &str, radix: u32) -> Result<u64, Error> {
    if digits.is_empty() || !digits.chars().all(|c| c.is_digit(radix)) {
        return Err(Error::Malformed);
    }
    u64::from_str_radix(digits, radix).map_err(|_| Error::TooLarge)
}

/// Parses a number with a unit of time, up to days. A number without a unit is in seconds.
pub fn duration(text: &str) -> Option<std::time::Duration> {
    let in_unit = |(suffix, seconds): (&str, u64)| {
        scaled(text.strip_suffix(suffix)?, seconds * 1_000_000_000).ok()
    };
    let nanoseconds = match parse(text) {
        Ok((nanoseconds, Unit::Time)) => Some(nanoseconds),
        _ => [("", 1), ("m", 60), ("min", 60), ("h", 3600), ("d", 86400)]
            .into_iter()
            .find_map(in_unit),
    };
    nanoseconds.map(std::time::Duration::from_nanos)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings() {
        assert_eq!(parse("010"), Ok((10, Unit::None)));
        assert_eq!(parse("0XfF_00"), Ok((0xff00, Unit::None)));
        assert_eq!(parse("4KiB"), Ok((4096, Unit::Size)));
        assert_eq!(parse("1.5M"), Ok((3 << 19, Unit::Size)));
        assert_eq!(parse("1.5ms"), Ok((1_500_000, Unit::Time)));
        assert_eq!(parse(".5s"), Ok((500_000_000, Unit::Time)));
        assert_eq!(parse("18446744073709551616"), Err(Error::TooLarge));
        assert_eq!(parse("16777216T"), Err(Error::TooLarge));
        assert_eq!(parse("1.5"), Err(Error::Fractional));
        for bad in ["", "-1", "0x", "1e3", "1.", ".", "..5", "1.2.3", "4b", "0x+1"] {
            assert_eq!(parse(bad), Err(Error::Malformed), "{bad}");
        }
    }
}

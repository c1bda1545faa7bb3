//! Formats text for people: names from untrusted sources, counts, sizes and times.

use std::borrow::Cow;

/// `name` with everything that a terminal would act on, and invalid UTF-8, written as `\xNN`.
pub fn printable(name: &[u8]) -> Cow<'_, str> {
    let is_harmless = |c: char| {
        let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        !(c.is_control()
            || reorders_text
            || matches!(c, '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}'))
    };
    if let Some(text) = str::from_utf8(name).ok().filter(|text| text.chars().all(is_harmless)) {
        return text.into();
    }
    let escaped = |bytes: &[u8]| bytes.iter().map(|b| format!("\\x{b:02x}")).collect::<String>();
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_harmless(c) {
                text.push(c);
            } else {
                text += &escaped(c.encode_utf8(&mut [0; 4]).as_bytes());
            }
        }
        text += &escaped(chunk.invalid());
    }
    text.into()
}

/// [`printable`] text as XML and HTML have it, in an element or between double quotes.
pub struct Markup<'a>(pub &'a str);

impl std::fmt::Display for Markup<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
        out.write_str(
            &entities.iter().fold(self.0.to_owned(), |text, (c, entity)| text.replace(*c, entity)),
        )
    }
}

/// A count, followed by `one` if the count is 1 and by `many` otherwise.
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// "once", or "N times".
pub fn how_often(count: u64) -> String {
    if count == 1 { "once".into() } else { format!("{count} times") }
}

/// `[name]`: a binary's name, as it is shown in place of an unknown function.
pub fn bracketed(name: &[u8]) -> Cow<'_, [u8]> {
    match name {
        [b'[', .., b']'] => name.into(),
        _ => [b"[", name, b"]"].concat().into(),
    }
}

/// `[binary+0x1234]`: the name shown for a function without a symbol that starts at offset `start`.
pub fn nameless_function(binary: &[u8], start: u64) -> Vec<u8> {
    let label = bracketed(binary);
    [&label[..label.len() - 1], format!("+{start:#x}]").as_bytes()].concat()
}

/// The first few names, and how many more there are.
pub fn first_few<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let first =
        Vec::from_iter(names.by_ref().take(3).map(|name| name.as_ref().to_owned())).join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// Shortens text by replacing its middle with `…`, since the ends of a name say the most.
pub fn shortened(text: &str, max_chars: usize) -> Cow<'_, str> {
    let letters = text.chars().count();
    if letters <= max_chars {
        return text.into();
    }
    let (front, back) = (max_chars / 2, max_chars.saturating_sub(1) / 2);
    text.chars().take(front).chain(['…']).chain(text.chars().skip(letters - back)).collect()
}

/// A size in B, KiB, MiB or GiB: the largest of these units in which it is at least 1.
pub fn byte_size(bytes: u64) -> String {
    match bytes {
        ..0x400 => format!("{bytes} B"),
        0x400..0x10_0000 => format!("{:.0} KiB", bytes as f64 / 1024.0),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

/// A time in seconds, to the millisecond, or with more digits if it would otherwise round to zero.
pub fn seconds(ns: u64) -> String {
    let digits = match ns {
        0 => 0,
        1..500 => 9,
        500..500_000 => 6,
        _ => 3,
    };
    format!("{:.digits$} s", ns as f64 / 1e9)
}

/// A time to three significant digits with its unit, in the form that flags accept, such as
/// `1.25us`.
pub fn short_time(ns: u64) -> String {
    let units = [(999_500_000, 1e9, "s"), (999_500, 1e6, "ms"), (1_000, 1e3, "us")];
    let (_, size, unit) = units.into_iter().find(|unit| ns >= unit.0).unwrap_or((0, 1.0, "ns"));
    let amount = ns as f64 / size;
    let digits = usize::from(amount < 100.0) + usize::from(amount < 10.0);
    let number = format!("{amount:.digits$}");
    let number =
        if digits > 0 { number.trim_end_matches('0').trim_end_matches('.') } else { &number };
    format!("{number}{unit}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_codes_line_breaks_and_bad_utf8_become_text() {
        assert_eq!(printable(b"a\x1b[2J\n\xff\xc2\x9b"), r"a\x1b[2J\x0a\xff\xc2\x9b");
        assert_eq!(printable("größe".as_bytes()), "größe");
    }

    #[test]
    fn times_have_three_digits_at_most() {
        let times = [0, 100, 1_250, 20_000_000, 999_999_999, 150_400_000_000].map(short_time);
        assert_eq!(times, ["0ns", "100ns", "1.25us", "20ms", "1s", "150s"]);
    }

    #[test]
    fn long_names_lose_their_middle() {
        assert_eq!(
            [9, 8, 5].map(|most| shortened("größe::mal", most + 1)),
            ["größe::mal", "größ…:mal", "grö…al"]
        );
    }
}

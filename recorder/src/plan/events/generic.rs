//! The events that need no sysfs: software, hardware, cache, raw and breakpoint.

use anyhow::{Context, Result, ensure};

use crate::format::attr::{Attr, pmu};
use crate::format::event_name::{ALLOC, HEAP};
use crate::format::event_name::{
    CACHE_OPERATIONS, CACHE_RESULTS, CACHES, HARDWARE, SOFTWARE, WAITS, cache_name,
};
use crate::quantity::integer;

/// The attr of the generic event with this name, if there is one.
pub fn named(name: &str) -> Option<Attr> {
    let listed = |kind, table| match strip_listed(name, table)? {
        (config, "") => Some(Attr::new(kind, config)),
        _ => None,
    };
    listed(pmu::HARDWARE, HARDWARE)
        .or_else(|| name.eq_ignore_ascii_case(WAITS).then(Attr::of_waits))
        .or_else(|| listed(pmu::SOFTWARE, SOFTWARE))
        .or_else(|| cache(name))
        .or_else(|| raw(name))
}

/// The names of all generic events.
pub fn names() -> impl Iterator<Item = String> {
    let simple =
        HARDWARE.iter().chain(SOFTWARE).flat_map(|names| names.iter().map(|&name| name.into()));
    let caches = (0..CACHES.len() as u64)
        .flat_map(|cache| (0..6).map(move |n| cache | (n / 2) << 8 | (n % 2) << 16));
    simple.chain([WAITS, ALLOC, HEAP].map(String::from)).chain(caches.filter_map(cache_name))
}

/// Finds the longest name in `table` that `text` starts with. Returns its row, and the text after
/// the dash that follows it.
fn strip_listed<'a>(text: &'a str, table: &[&[&str]]) -> Option<(u64, &'a str)> {
    let rows =
        table.iter().enumerate().flat_map(|(row, names)| names.iter().map(move |name| (row, name)));
    let matches = rows.filter_map(|(row, name)| {
        let (head, tail) = text.split_at_checked(name.len())?;
        let tail = if tail.is_empty() {
            tail
        } else {
            tail.strip_prefix('-').filter(|t| !t.is_empty())?
        };
        head.eq_ignore_ascii_case(name).then_some((row as u64, tail))
    });
    matches.min_by_key(|(_, tail)| tail.len())
}

/// `CACHE[-OPERATION][-RESULT]`. Loads and accesses are the defaults.
fn cache(name: &str) -> Option<Attr> {
    let (cache, rest) = strip_listed(name, CACHES)?;
    let (operation, rest) = strip_listed(rest, CACHE_OPERATIONS).unwrap_or((0, rest));
    let (result, rest) = strip_listed(rest, CACHE_RESULTS).unwrap_or((0, rest));
    rest.is_empty().then(|| Attr::new(pmu::CACHE, cache | operation << 8 | result << 16))
}

fn raw(name: &str) -> Option<Attr> {
    let digits = name.strip_prefix('r')?;
    let config = integer(&format!("0x{}", digits.strip_prefix("0x").unwrap_or(digits)))?;
    Some(Attr::new(pmu::RAW, config))
}

/// Parses `ADDRESS[/LENGTH][:ACCESS][:MODIFIERS]`. Returns the attr and the modifiers.
pub fn breakpoint(text: &str) -> Result<(Attr, &str)> {
    const READ_WRITE: u32 = 3;
    const EXECUTE: u32 = 4;
    let (place, rest) = text.split_once(':').unwrap_or((text, ""));
    let (access, modifiers) =
        rest.split_at(rest.find(|c| !"rwx".contains(c)).unwrap_or(rest.len()));
    let bits =
        "rwx".chars().enumerate().filter(|(_, c)| access.contains(*c)).map(|(bit, _)| 1 << bit);
    let access = if access.is_empty() { READ_WRITE } else { bits.sum() };
    ensure!(access <= EXECUTE, "a breakpoint watches execution (x) or data (r, w), not both");
    let (address, length) = match place.split_once('/') {
        Some((address, length)) => {
            (address, integer(length).filter(|length| (1..=8).contains(length)))
        }
        None if access == EXECUTE && cfg!(target_arch = "x86_64") => (place, Some(8)),
        None => (place, Some(4)),
    };
    let attr = Attr {
        breakpoint_type: access,
        config1: integer(address).context("expected an address, as in mem:0x1000/8:w")?,
        config2: length.context("a breakpoint's length is 1, 2, 4 or 8")?,
        ..Attr::new(pmu::BREAKPOINT, 0)
    };
    Ok((attr, modifiers.trim_start_matches(':')))
}

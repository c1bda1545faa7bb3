//! `evlist`: the events of a recording, as perf lists them.

use std::io::{self, Write};

use crate::format::Header;
use crate::format::attr::{Attr, Flags};
use crate::format::events::Event;
use crate::text::printable;

#[derive(Clone, Copy)]
pub enum Detail {
    Names,
    Rates,
    Attrs,
    Groups,
}

pub fn write(out: &mut impl Write, header: &Header, detail: Detail) -> io::Result<()> {
    let name = |event: &Event| printable(event.name.as_bytes()).into_owned();
    let mut rest = &header.events[..];
    while let Some(event @ Event { attr, group_size, .. }) = rest.first() {
        let len = if matches!(detail, Detail::Groups) {
            (*group_size as usize).clamp(1, rest.len())
        } else {
            1
        };
        let rate = if attr.has(Flags::FREQ) { "sample_freq" } else { "sample_period" };
        if len > 1 {
            writeln!(out, "{{{}}}", Vec::from_iter(rest[..len].iter().map(name)).join(","))?;
        } else {
            match detail {
                Detail::Names | Detail::Groups => writeln!(out, "{}", name(event)),
                Detail::Rates => writeln!(out, "{}: {rate}={}", name(event), attr.period_or_freq),
                Detail::Attrs => writeln!(out, "{}: {}", name(event), describe(attr)),
            }?;
        }
        rest = &rest[len..];
    }
    Ok(())
}

/// The main fields of a `perf_event_attr`, followed by its other fields that are not zero.
fn describe(attr: &Attr) -> String {
    let fields = attr.sample_type.iter_names();
    let counters = attr.read_format.iter_names();
    let mut parts = vec![
        format!("type: {}", attr.kind),
        format!("config: {:#x}", attr.config),
        format!("{{ sample_period, sample_freq }}: {}", attr.period_or_freq),
        format!("sample_type: {}", Vec::from_iter(fields.map(|field| field.0)).join("|")),
        format!("read_format: {}", Vec::from_iter(counters.map(|counter| counter.0)).join("|")),
    ];
    parts.extend(attr.flags.iter_names().map(|(name, _)| format!("{}: 1", name.to_lowercase())));
    let numbers = [
        ("precise_ip", attr.precision().into()),
        ("sample_stack_user", attr.user_stack_bytes),
        ("clockid", attr.clock_id as u32),
    ];
    let masks = [
        ("config1", attr.config1),
        ("config2", attr.config2),
        ("config3", attr.config3),
        ("sample_regs_user", attr.user_regs),
        ("sample_regs_intr", attr.intr_regs),
    ];
    parts.extend(numbers.iter().filter(|it| it.1 != 0).map(|(name, it)| format!("{name}: {it}")));
    parts.extend(masks.iter().filter(|it| it.1 != 0).map(|(name, it)| format!("{name}: {it:#x}")));
    parts.join(", ")
}

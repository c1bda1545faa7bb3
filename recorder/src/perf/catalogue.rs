//! The events that this machine has, for `list`.

use super::event::{EventFd, Subject};
use crate::format::attr::{Attr, Flags, pmu};
use crate::host::cpus::CpuList;
use crate::plan::capabilities::is_unsupported;
use crate::plan::events::{self, Pmus, Tracefs};

pub struct Listed {
    pub name: String,
    pub kind: &'static str,
}

/// Returns the kind of the event, if the kernel has it and it is worth listing. An event that only
/// lacks permission counts as present.
fn exists(name: &str, pmus: &Pmus) -> Option<&'static str> {
    let spec = events::parse(name, pmus).ok()?.remove(0).remove(0);
    let cpu = spec.cpus.or(CpuList::online().ok())?.iter().next()?;
    let attr = Attr { flags: Flags::DISABLED | Flags::EXCLUDE_KERNEL, ..spec.attr };
    let is_absent = EventFd::open(&attr, Subject::ThisThread, cpu, None).is_err_and(is_unsupported);
    let kind = match attr.kind {
        pmu::SOFTWARE => "software",
        pmu::CACHE => "cache",
        _ => "hardware",
    };
    (!is_absent && !attr.is_dummy() && name != "bpf-output").then_some(kind)
}

pub fn list_events() -> Vec<Listed> {
    let pmus = Pmus::of_this_machine();
    let mut listed: Vec<_> = events::generic_names()
        .filter_map(|name| Some(Listed { kind: exists(&name, &pmus)?, name }))
        .collect();
    listed.extend(pmus.event_names().map(|name| Listed { name, kind: "pmu" }));
    if pmus.named("breakpoint").is_some() {
        listed.push(Listed { name: "mem:ADDR[/LEN][:rwx]".into(), kind: "breakpoint" });
    }
    match Tracefs::open() {
        Ok(tracefs) => {
            listed.extend(tracefs.names(|_| true).iter().map(|(system, name)| Listed {
                name: format!("{system}:{name}"),
                kind: "tracepoint",
            }));
        }
        Err(error) => log::info!("{error}"),
    }
    listed
}

//! Reads the kernel's tracepoints and their formats from tracefs.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::pmu::file_names;
use crate::format::Header;
use crate::format::attr::pmu;
use crate::format::events::Event;
use crate::format::features::Feature;
use crate::format::tracing::{Preamble, Tracepoint, encode_section};
use crate::glob::Glob;
use crate::host::privileges::remedy;
use crate::near_misses::nearest;

pub struct Tracefs {
    root: PathBuf,
    /// A detached mount, if tracefs was not readable. No other process sees it, and it ends with
    /// ours.
    _private: Option<OwnedFd>,
}

fn mount_privately() -> rustix::io::Result<OwnedFd> {
    let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)
}

/// Reads through a large buffer, because tracefs's header files report end of file after the first
/// read, however small that was.
fn read_whole(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    BufReader::new(fs::File::open(path)?).read_until(0, &mut bytes)?;
    Ok(bytes)
}

impl Tracefs {
    pub fn open() -> Result<Self> {
        let root = Path::new("/sys/kernel/tracing");
        if fs::File::open(root.join("events/header_page")).is_ok() {
            return Ok(Self { root: root.into(), _private: None });
        }
        let mount = mount_privately().with_context(|| format!("tracepoints need tracefs, which is not readable here; mount /sys/kernel/tracing so \
                 that you may read it, or {}", remedy("CAP_SYS_ADMIN")))?;
        Ok(Self {
            root: format!("/proc/self/fd/{}", mount.as_raw_fd()).into(),
            _private: Some(mount),
        })
    }

    /// The system and name of each tracepoint in the systems that `is_wanted` accepts.
    pub fn names(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<(String, String)> {
        let events = self.root.join("events");
        let systems = file_names(&events)
            .into_iter()
            .filter(|system| system != "ftrace" && is_wanted(system));
        let of_system = |system: String| {
            let names = file_names(&events.join(&system))
                .into_iter()
                .filter(|name| !matches!(&name[..], "enable" | "filter"));
            names.map(move |name| (system.clone(), name))
        };
        systems.flat_map(of_system).collect()
    }

    /// The tracepoints that match `system` and `name`, both of which may be globs.
    pub fn matching(&self, system: &str, name: &str) -> Result<Vec<Tracepoint>> {
        let [systems, names] =
            [system, name].map(|text| Glob::new(text).map_err(|why| anyhow!(why)));
        let (systems, names) = (systems?, names?);
        let found = self.names(|system| systems.matches(system.as_bytes())).into_iter();
        let read = |(system, name): (String, String)| {
            let text = fs::read(self.root.join(format!("events/{system}/{name}/format"))).ok()?;
            Tracepoint::parse(&system, &text, false)
        };
        let found: Vec<_> =
            found.filter(|(_, name)| names.matches(name.as_bytes())).filter_map(read).collect();
        if found.is_empty() {
            let all =
                self.names(|_| true).into_iter().map(|(system, name)| format!("{system}:{name}"));
            let hint = nearest(&format!("{system}:{name}"), all)
                .map(|near| format!("did you mean `{near}`?"));
            return Err(anyhow!(
                "unknown event `{system}:{name}`; {}",
                hint.unwrap_or("tracefs lists no such tracepoint".into())
            ));
        }
        Ok(found)
    }

    pub fn tracing_data(&self, tracepoints: &[&Tracepoint]) -> Result<Vec<u8>> {
        let read = |name| {
            read_whole(&self.root.join(name)).with_context(|| {
                format!("cannot read {name} in tracefs; {}", remedy("CAP_DAC_READ_SEARCH"))
            })
        };
        let preamble = Preamble {
            page_bytes: rustix::param::page_size() as u32,
            header_page: read("events/header_page")?,
            header_event: read("events/header_event")?,
            printk_formats: read("printk_formats").unwrap_or_default(),
        };
        Ok(encode_section(&preamble, tracepoints))
    }
}

/// Adds missing tracing data to a header, from this host. perf writes that section last, and cannot
/// read a recording of tracepoints without it. The result is right as long as the host that made
/// the recording has not been rebooted.
pub fn restore_tracing_data(header: &mut Header) -> Result<()> {
    let is_tracepoint = |event: &Event| event.attr.kind == pmu::TRACEPOINT;
    if header.features.opaque.contains_key(&Feature::TRACING_DATA)
        || !header.events.iter().any(is_tracepoint)
    {
        return Ok(());
    }
    let tracefs = Tracefs::open()?;
    let all = tracefs.matching("*", "*")?;
    let mut used = Vec::new();
    for index in 0..header.events.len() {
        if !is_tracepoint(&header.events[index]) {
            continue;
        }
        let id = header.events[index].attr.config;
        let tracepoint = (all.iter().find(|tracepoint| tracepoint.id == id))
            .with_context(|| format!("this kernel has no tracepoint number {id}; repair the file on the machine that made it"))?;
        header.events.rename(index, format!("{}:{}", tracepoint.system, tracepoint.name));
        used.push(tracepoint);
    }
    log::warn!(
        "the tracepoints' formats were missing and are taken from this machine; they are wrong if it was restarted since"
    );
    header.features.opaque.insert(Feature::TRACING_DATA, tracefs.tracing_data(&used)?);
    Ok(())
}

//! A function or an SDT marker that the user asked to probe, and the outcome of the search for it.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use log::info;

use crate::host::programs::find_binary;
use crate::near_misses::NearMisses;
use crate::plan::events::ProbePoint;
use crate::source::allocations::AllocatorSearch;
use crate::source::files::MappedFile;
use crate::source::labels::sites::SiteLabels;
use crate::symbols::sites::{CallCode, Marker, Role, Site, SiteFinder};
use crate::text::printable;

pub struct Request {
    pub point: ProbePoint,
    /// [`Role::Entry`] stands for all the sites that following a function's calls needs.
    role: Role,
    /// The index of the set of probes that its sites belong to.
    pub set: usize,
    /// If the request names a binary: the file that this name resolves to, as a path or in `PATH`.
    pub named_file: Option<PathBuf>,
    pub is_found: bool,
    /// Why a binary that has the function or marker could not be probed.
    pub refusal: Option<String>,
    /// Set if the request is for allocations.
    pub allocations: Option<AllocatorSearch>,
}

/// If the function `name` may be async, or the body of an async function: the name of the function
/// that is polled.
fn async_body(binary: &SiteFinder, name: &str) -> Option<String> {
    const ENDINGS: [&str; 5] = ["::{{closure}}", "::{closure#0}", "::poll", ".resume", ".actor"];
    if ENDINGS.iter().any(|ending| name.ends_with(ending)) {
        return Some(name.into());
    }
    let mut bodies = ENDINGS[..2].iter().map(|ending| format!("{name}{ending}"));
    bodies.find(|body| binary.entries(body, Role::Entry).is_ok_and(|sites| !sites.is_empty()))
}

impl Request {
    pub fn new(point: &ProbePoint, role: Role, set: usize) -> Self {
        let named_file = match point {
            ProbePoint::Function { binary: Some(name), .. } => find_binary(name),
            _ => None,
        };
        Self {
            point: point.clone(),
            role,
            set,
            named_file,
            is_found: false,
            refusal: None,
            allocations: None,
        }
    }

    pub fn of_allocations(point: &ProbePoint, search: AllocatorSearch, set: usize) -> Self {
        let named_file = search.preloaded.clone();
        Self { named_file, allocations: Some(search), ..Self::new(point, Role::Sample, set) }
    }

    fn is_named_file(&self, file: &MappedFile) -> bool {
        let named = self.named_file.as_ref().and_then(|path| path.metadata().ok());
        named.is_some_and(|it| (it.dev(), it.ino()) == (file.version.device, file.version.inode))
    }

    /// Whether `file` is the binary that the request names, or the request names none. The name
    /// `libc` matches `libc.so.6` and `libc-2.31.so`.
    pub fn may_be_in(&self, file: &MappedFile) -> bool {
        let ProbePoint::Function { binary: Some(binary), .. } = &self.point else { return true };
        let rest = file.name().strip_prefix(binary.as_bytes());
        let is_version = |rest: &[u8]| matches!(rest, [] | [b'.', ..] | [b'-', b'0'..=b'9', ..]);
        self.is_named_file(file) || file.path == binary.as_bytes() || rest.is_some_and(is_version)
    }

    /// The sites in a binary, and for the calls of a function, its code.
    pub fn sites_in(
        &mut self,
        file: &MappedFile,
        binary: &SiteFinder,
        labels: Option<&SiteLabels>,
    ) -> Result<(Vec<Site>, Option<CallCode>)> {
        if let Some(search) = &mut self.allocations {
            return Ok((search.sites_in(file, binary)?, None));
        }
        let (mut sites, code) = self.find_sites(binary)?;
        if let Some(labels) = labels {
            labels.publish(binary, &mut sites, matches!(self.point, ProbePoint::Marker { .. }))?;
        }
        Ok((sites, code))
    }

    fn find_sites(&self, binary: &SiteFinder) -> Result<(Vec<Site>, Option<CallCode>)> {
        match &self.point {
            ProbePoint::Function { name, .. } if self.role == Role::Entry => {
                let (bounds, code) = binary.call_boundaries(name)?.unzip();
                if bounds.is_some()
                    && let Some(body) = async_body(binary, name)
                {
                    info!(
                        "if `{name}` is async, a call of `{body}` is one poll, and none is a whole task"
                    );
                }
                Ok(([bounds.unwrap_or_default(), binary.catch_sites()].concat(), code))
            }
            ProbePoint::Function { name, .. } => Ok((binary.entries(name, self.role)?, None)),
            ProbePoint::Marker { provider, name } => {
                let is_requested = |it: &Marker| {
                    it.name == *name && provider.as_ref().is_none_or(|named| *named == it.provider)
                };
                let site = |it: Marker| Site {
                    semaphore: it.semaphore,
                    ..Site::at(it.offset, self.role, it.trap)
                };
                Ok((binary.markers().into_iter().filter(is_requested).map(site).collect(), None))
            }
            ProbePoint::Tracepoint { .. } | ProbePoint::Allocations { .. } => {
                Ok((Vec::new(), None))
            }
        }
    }

    pub fn refuse(&mut self, file: &MappedFile, why: &anyhow::Error) {
        let point = &self.point;
        let binary = printable(file.name());
        self.refusal = Some(format!("cannot probe the {point} in {binary}: {why}"));
    }

    /// The error for a request that none of the target's binaries satisfies. It suggests similar
    /// names from `files`, which are some of those binaries. `runtime` is a language whose runtime
    /// is among them.
    pub fn not_found(&self, files: &[MappedFile], runtime: Option<&str>) -> anyhow::Error {
        let (ProbePoint::Function { name, .. }
        | ProbePoint::Marker { name, .. }
        | ProbePoint::Tracepoint { name, .. }) = &self.point
        else {
            return anyhow!(
                "no process of the target has a sampler{}; start it under recorder, or preload what \
                 `recorder sampler` writes",
                match &self.allocations {
                    Some(search) if search.is_system_wide =>
                        ", and allocators are probed only with -p",
                    _ => " or a malloc that can be found",
                }
            );
        };
        let mut near = NearMisses::new(name);
        let is_function = matches!(self.point, ProbePoint::Function { .. });
        for binary in files.iter().filter(|it| self.may_be_in(it)).filter_map(MappedFile::search) {
            if is_function {
                binary.offer_functions(&mut near);
            } else {
                for marker in &binary.markers() {
                    near.offer(marker.name.as_bytes());
                }
            }
        }
        let near = near.quoted();
        let hint = if is_function && let Some(runtime) = runtime {
            format!(
                "only native functions can be probed, and those of {runtime} are not supported; to \
                 keep what happens under one, record with --runtimes --filter 'stack == {name}', \
                 and add --wall for its waits"
            )
        } else if !near.is_empty() {
            format!("did you mean {}?", near.join(" or "))
        } else if is_function {
            "it may be inlined, or its binary may lack its debug symbols".into()
        } else {
            "`recorder list PATH` shows those of a binary".into()
        };
        let binary = match &self.point {
            ProbePoint::Function { binary: Some(binary), .. } => &format!("`{binary}`"),
            _ => "binary",
        };
        anyhow!("the target has mapped no {binary} with the {}; {hint}", self.point)
    }
}

//! One thing that is to be probed, and what has come of looking for it.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use log::info;

use super::files::MappedFile;
use crate::host::programs::find_program;
use crate::near_misses::NearMisses;
use crate::plan::events::Point;
use crate::symbols::sites::{Marker, Role, Searched, Site};
use crate::text::printable;

pub struct Request {
    pub point: Point,
    /// [`Role::Entry`] stands for all that a function's calls take.
    role: Role,
    pub programs: Vec<(Role, OwnedFd)>,
    /// The file that its binary's name means here, if any.
    pub named_file: Option<PathBuf>,
    pub is_found: bool,
    /// Why a binary that has it could not be probed.
    pub refusal: Option<String>,
}

/// What is polled, if a function may be an async one or the body of one.
fn async_body(binary: &Searched, name: &str) -> Option<String> {
    const ENDINGS: [&str; 5] = ["::{{closure}}", "::{closure#0}", "::poll", ".resume", ".actor"];
    if ENDINGS.iter().any(|ending| name.ends_with(ending)) {
        return Some(name.into());
    }
    let mut bodies = ENDINGS[..2].iter().map(|ending| format!("{name}{ending}"));
    bodies.find(|body| binary.entries(body, Role::Entry).is_ok_and(|sites| !sites.is_empty()))
}

impl Request {
    pub fn new(point: &Point, role: Role, programs: Vec<(Role, OwnedFd)>) -> Self {
        let named_file = match point {
            Point::Function { binary: Some(name), .. } if name.contains('/') => Some(name.into()),
            Point::Function { binary: Some(name), .. } => find_program(name.as_ref()).ok(),
            _ => None,
        };
        let named_file = named_file.filter(|path: &PathBuf| path.is_file());
        Self { point: point.clone(), role, programs, named_file, is_found: false, refusal: None }
    }

    fn is_named_file(&self, file: &MappedFile) -> bool {
        let named = self.named_file.as_ref().and_then(|path| path.metadata().ok());
        named.is_some_and(|it| (it.dev(), it.ino()) == (file.version.device, file.version.inode))
    }

    /// `libc` stands for `libc.so.6` and `libc-2.31.so`.
    pub fn may_be_in(&self, file: &MappedFile) -> bool {
        let Point::Function { binary: Some(binary), .. } = &self.point else { return true };
        let rest = file.name().strip_prefix(binary.as_bytes());
        let is_version = |rest: &[u8]| matches!(rest, [] | [b'.', ..] | [b'-', b'0'..=b'9', ..]);
        self.is_named_file(file) || file.path == binary.as_bytes() || rest.is_some_and(is_version)
    }

    pub fn sites_in(&self, binary: &Searched) -> Result<Vec<Site>> {
        match &self.point {
            Point::Function { name, .. } if self.role == Role::Entry => {
                let bounds = binary.bounds(name)?;
                if let Some(body) = (!bounds.is_empty()).then(|| async_body(binary, name)).flatten()
                {
                    info!(
                        "if `{name}` is async, a call of `{body}` is one poll, and none is a whole task"
                    );
                }
                Ok([bounds, binary.catches()].concat())
            }
            Point::Function { name, .. } => binary.entries(name, self.role),
            Point::Marker { provider, name } => {
                let is_meant = |it: &Marker| {
                    it.name == *name && provider.as_ref().is_none_or(|named| *named == it.provider)
                };
                let site = |it: Marker| Site {
                    role: self.role,
                    offset: it.offset,
                    semaphore: it.semaphore,
                };
                Ok(binary.markers().into_iter().filter(is_meant).map(site).collect())
            }
            Point::Tracepoint { .. } => Ok(Vec::new()),
        }
    }

    pub fn refuse(&mut self, file: &MappedFile, why: &anyhow::Error) {
        let (point, binary) = (&self.point, printable(file.name()));
        self.refusal = Some(format!("cannot probe the {point} in {binary}: {why}"));
    }

    /// For one that none of the target's binaries has. `files` are some of those.
    pub fn not_found(&self, files: &[MappedFile]) -> anyhow::Error {
        let (Point::Function { name, .. }
        | Point::Marker { name, .. }
        | Point::Tracepoint { name, .. }) = &self.point;
        let (mut near, is_function) =
            (NearMisses::new(name), matches!(self.point, Point::Function { .. }));
        for binary in files.iter().filter(|it| self.may_be_in(it)).filter_map(MappedFile::search) {
            match is_function {
                true => binary.offer_functions(&mut near),
                false => binary.markers().iter().for_each(|it| near.offer(it.name.as_bytes())),
            }
        }
        let hint = match near.quoted() {
            near if !near.is_empty() => format!("did you mean {}?", near.join(" or ")),
            _ if is_function => {
                "it may be inlined, or its binary may lack its debug symbols".into()
            }
            _ => "`recorder list PATH` shows those of a binary".into(),
        };
        let binary = match &self.point {
            Point::Function { binary: Some(binary), .. } => &format!("`{binary}`"),
            _ => "binary",
        };
        anyhow!("the target has mapped no {binary} with the {}; {hint}", self.point)
    }
}

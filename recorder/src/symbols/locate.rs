//! Where on this machine a recorded binary and its debug file may be.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object::Object;

use super::budget::Budget;
use super::debuginfod::{Artifact, Debuginfod};
use super::description::Inode;
use super::identity::{FileVersion, Provenance};
use super::image::{Image, open_regular};
use super::split::SplitFiles;
use crate::format::Pid;
use crate::format::side_band::BuildId;

const DELETED: &[u8] = b" (deleted)";

/// The user's choice of where symbols come from.
#[derive(Debug, Default)]
pub struct Sources {
    /// The folder that stands for `/`.
    pub symfs: Option<PathBuf>,
    pub kallsyms: Option<PathBuf>,
    pub vmlinux: Option<PathBuf>,
    pub debuginfod: Option<Debuginfod>,
    /// Whether there are none but the recording, so that no file is opened.
    pub is_sealed: bool,
    /// For what is made from the binaries of other users.
    pub budget: Budget,
}

/// A process through which a binary may be in reach: it may see files that we do not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub pid: Pid,
    /// Where it has the binary. Empty if it only shares its mounts with one that has.
    pub addresses: Range<u64>,
}

impl User {
    /// Leads to the very file, even a deleted one, for as long as it is mapped.
    pub fn mapped_file(&self) -> PathBuf {
        let Range { start, end } = self.addresses;
        format!("/proc/{}/map_files/{start:x}-{end:x}", self.pid.0).into()
    }

    /// Its descriptors of a file that has lost its name. Unlike its mappings, they take no privilege.
    fn descriptors_of(&self, path: &[u8]) -> impl Iterator<Item = PathBuf> {
        const MAX_DESCRIPTORS: usize = 1024;
        let is_deleted = path.ends_with(DELETED) && !self.addresses.is_empty();
        let folder = is_deleted.then(|| std::fs::read_dir(format!("/proc/{}/fd", self.pid.0)).ok());
        let links = folder.flatten().into_iter().flatten().take(MAX_DESCRIPTORS).flatten();
        links.map(|link| link.path()).filter(move |link| {
            link.read_link().is_ok_and(|target| target.as_os_str().as_bytes() == path)
        })
    }

    pub fn still_maps_a_file(&self) -> bool {
        !self.addresses.is_empty() && self.mapped_file().read_link().is_ok()
    }
}

/// A binary as a recording describes it.
pub struct Wanted<'a> {
    pub path: &'a [u8],
    pub build_id: Option<BuildId>,
    pub inode: Option<Inode>,
    pub users: &'a [User],
    pub provenance: Provenance,
}

impl Wanted<'_> {
    fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(self.path.strip_suffix(DELETED).unwrap_or(self.path)))
    }
}

#[derive(Clone, Default)]
pub struct Found {
    pub binary: Option<Arc<Image>>,
    /// Where only its inode says that the binary is the right one.
    pub version: Option<FileVersion>,
    /// A file of the right name was passed over for being another.
    pub saw_another: bool,
}

pub fn open_image(path: &Path) -> Option<Image> {
    Image::new(&open_regular(path).ok()?)
}

pub fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn by_build_id(id: BuildId) -> String {
    let id = id.to_string();
    format!(".build-id/{}/{}", &id[..2], &id[2..])
}

impl Sources {
    fn root(&self) -> &Path {
        self.symfs.as_deref().unwrap_or(Path::new("/"))
    }

    /// The places that stand for `/`: that of this machine, then those of live processes.
    fn roots(&self, users: &[User]) -> Vec<PathBuf> {
        let live = users
            .iter()
            .filter(|_| self.symfs.is_none())
            .map(|user| format!("/proc/{}/root", user.pid.0).into());
        [self.root().to_owned()]
            .into_iter()
            .chain(live.filter(|root: &PathBuf| root.exists()))
            .collect()
    }

    /// Where a binary may be, by its name first. Each place may hold another file by now.
    fn places(&self, wanted: &Wanted) -> impl Iterator<Item = PathBuf> {
        let users = wanted.users.iter().rev().filter(|_| self.symfs.is_none());
        let through_descriptors = users.clone().flat_map(|user| user.descriptors_of(wanted.path));
        let through_users = users.flat_map(|user| {
            let process = PathBuf::from(format!("/proc/{}", user.pid.0));
            let mapped =
                (!user.addresses.is_empty()).then(|| [user.mapped_file(), process.join("exe")]);
            [under(&process.join("root"), wanted.path())]
                .into_iter()
                .chain(mapped.into_iter().flatten())
        });
        [under(self.root(), wanted.path())]
            .into_iter()
            .chain(through_users)
            .chain(through_descriptors)
    }

    /// The file that has a binary's inode now.
    pub fn with_inode(&self, wanted: &Wanted) -> Option<(File, FileVersion)> {
        self.places(wanted).find_map(|place| {
            let file = open_regular(&place).ok()?;
            let version = FileVersion::of(&file, wanted.inode?, wanted.provenance)?;
            Some((file, version))
        })
    }

    /// A build's entry in perf's cache: a folder, or in old caches the file itself.
    pub fn cache_entry(&self, id: BuildId) -> Option<PathBuf> {
        let cache = match (&self.symfs, std::env::var_os("PERF_BUILDID_DIR")) {
            (Some(symfs), _) => symfs.join(".debug"),
            (None, Some(dir)) => dir.into(),
            (None, None) => std::env::home_dir()?.join(".debug"),
        };
        Some(cache.join(by_build_id(id)))
    }

    /// Nothing is asked of a server before this is iterated.
    fn fetched(&self, id: BuildId, artifact: Artifact) -> impl Iterator<Item = PathBuf> {
        self.debuginfod.iter().filter_map(move |server| server.fetch(id, artifact.clone()))
    }

    /// A source file of that build. `open_local` opens those that do not come from a server.
    pub fn source(
        &self,
        path: &str,
        id: Option<BuildId>,
        mut open_local: impl FnMut(&Path) -> Option<File>,
    ) -> Option<File> {
        let mut local =
            self.symfs.iter().map(|root| under(root, path.as_ref())).chain([path.into()]);
        local.find_map(|path| open_local(&path)).or_else(|| {
            self.fetched(id?, Artifact::Source(path.into())).find_map(|it| open_regular(&it).ok())
        })
    }

    pub fn split_files(&self, wanted: &Wanted) -> SplitFiles {
        SplitFiles::new(self.roots(wanted.users), wanted.path().into(), self.budget.clone())
    }

    /// The file of that build among `candidates`, or in the folders that are indexed by build id.
    pub fn with_build_id(
        &self,
        id: BuildId,
        candidates: impl IntoIterator<Item = PathBuf>,
    ) -> Option<Image> {
        let indexed =
            under(self.root(), Path::new("/usr/lib/debug")).join(by_build_id(id) + ".debug");
        let cached = self.cache_entry(id).map(|entry| entry.join("debug"));
        let mut images = [indexed]
            .into_iter()
            .chain(cached)
            .chain(candidates)
            .chain(self.fetched(id, Artifact::DebugFile))
            .filter_map(|path| open_image(&path));
        images.find(|image| image.build_id() == Some(id))
    }

    pub fn name_the_kernel(&self) -> bool {
        self.kallsyms.is_some() || self.vmlinux.is_some()
    }

    pub fn given_vmlinux(&self) -> Option<Image> {
        open_image(self.vmlinux.as_ref()?)
    }

    pub fn vmlinux(&self, id: BuildId, release: &str) -> Option<Image> {
        let paths = [
            format!("/usr/lib/debug/boot/vmlinux-{release}"),
            format!("/usr/lib/debug/lib/modules/{release}/vmlinux"),
            format!("/boot/vmlinux-{release}"),
            format!("/lib/modules/{release}/build/vmlinux"),
        ];
        let cached = self.cache_entry(id).map(|entry| entry.join("elf"));
        self.with_build_id(
            id,
            paths.map(|path| under(self.root(), Path::new(&path))).into_iter().chain(cached),
        )
    }

    /// The binary, as `read` makes it of its file.
    pub fn find(&self, wanted: &Wanted, read: impl Fn(&File) -> Option<Image>) -> Found {
        let open = |path: &Path| read(&open_regular(path).ok()?);
        let by_name = under(self.root(), wanted.path());
        let can_check_inode = self.symfs.is_none() && wanted.provenance.is_this_host();
        let mut version = None;
        let binary = match (wanted.build_id, wanted.inode) {
            (Some(id), _) => {
                let cached =
                    self.cache_entry(id).into_iter().flat_map(|entry| [entry.join("elf"), entry]);
                let places =
                    self.places(wanted).chain(cached).chain(self.fetched(id, Artifact::Binary));
                places.filter_map(|path| open(&path)).find(|image| image.build_id() == Some(id))
            }
            (None, Some(_)) if can_check_inode => {
                self.with_inode(wanted).and_then(|(file, found)| {
                    version = Some(found);
                    read(&file)
                })
            }
            // Elsewhere the name is all that there is to go by.
            (None, _) => match self.with_inode(wanted) {
                Some((file, _)) => read(&file),
                None => (!wanted.path.ends_with(DELETED)).then(|| open(&by_name)).flatten(),
            },
        };
        let saw_another = binary.is_none() && open_image(&by_name).is_some();
        Found { binary: binary.map(Arc::new), version, saw_another }
    }

    /// Without the binary, only its build id can lead to it.
    pub fn debug_file(&self, wanted: &Wanted, binary: Option<&Image>) -> Option<Image> {
        let (path, roots) = (wanted.path(), self.roots(wanted.users));
        let id = binary.map_or(wanted.build_id, Image::build_id);
        let link = binary.and_then(|binary| binary.elf()?.gnu_debuglink().ok()?);
        let (folder, global) = (path.parent()?, Path::new("/usr/lib/debug"));
        let beside = path.with_added_extension("debug");
        let mut paths = vec![under(global, &beside), under(global, path), beside];
        paths.extend(id.map(|id| global.join(by_build_id(id) + ".debug")));
        if let Some(name) =
            link.and_then(|(name, _)| Path::new(OsStr::from_bytes(name)).file_name())
        {
            let folders = [folder.to_owned(), folder.join(".debug"), under(global, folder)];
            paths.extend(
                folders.map(|folder| folder.join(name)).into_iter().filter(|linked| linked != path),
            );
        }
        let candidates = roots.iter().flat_map(|root| paths.iter().map(|path| under(root, path)));
        match id {
            Some(id) => self.with_build_id(id, candidates),
            None => {
                let checksum = link?.1;
                candidates
                    .filter_map(|path| open_image(&path))
                    .find(|image| image.checksum() == checksum)
            }
        }
    }
}
